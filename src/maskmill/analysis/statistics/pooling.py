"""A weighted sum of cells' means, with an error that covers both seeds and test images.

docs/statistics.md gives the method.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from maskmill.analysis.statistics.estimates import (
    BOTH_NOISES,
    FINETUNING_NOISE,
    IMAGE_NOISE,
    ONE_RUN,
    Estimate,
)
from maskmill.errors import InputError

CELL = ["strategy", "rate", "task", "split", "metric"]
RUN = [*CELL, "pretrain_seed", "finetune_seed"]
NO_NUMBER = -1.0  # for the rate of an imported model, and the finetuning seed of a zero-shot run
ONLY_THESE_MODELS = "for these pretrained models only"


@dataclass(frozen=True)
class Pooled(Estimate):
    seed_variance: float = 0.0
    seed_df: float = 0.0
    image_variance: float = 0.0
    images: int = 0  # 0: the error leaves the choice of test images out
    by_seed: dict[int, float] = field(default_factory=dict)  # if all runs are paired

    @property
    def coverage(self) -> str:
        """Say in a sentence or two what the interval allows for."""
        images = f"the choice of {self.images:,} test images"
        if self.noise == ONE_RUN:
            return "There is no interval, as a cell has one run and no outcomes."
        if self.noise == IMAGE_NOISE:
            told = f"The interval covers only {images}, and no noise from training."
        else:
            stage = "pretraining" if self.noise == BOTH_NOISES else "finetuning"
            seeds = f"{self.n} {stage} seeds" + (", paired," if self.paired else ",")
            rest = f"and {images}" if self.images else "and leaves out the choice of test images"
            told = f"The interval covers {seeds} {rest}."
        if self.noise == BOTH_NOISES:
            return told
        return f"With one pretraining seed, this holds {ONLY_THESE_MODELS}. {told}"


def joint_df(seed_variance: float, seed_df: float, image_variance: float, images: int) -> float:
    """The harmonic mean of the two parts' degrees of freedom, weighted by their variances.

    Satterthwaite's formula trusts three seeds too far when they happen to agree: its intervals
    cover as little as 92%, where these cover 94 to 96%.
    """
    parts = [(seed_variance, seed_df), (image_variance, images - 1)]
    spread = sum(variance / df for variance, df in parts if variance > 0)
    return (seed_variance + image_variance) / spread if spread else max(seed_df, images - 1)


def _refuse_repeats(table: pd.DataFrame, repeated: NDArray[np.bool_]) -> None:
    if repeated.any():
        row = table.iloc[int(repeated.argmax())]
        named = ", ".join(f"{key} {row[key]}" for key in RUN if row[key] != NO_NUMBER)
        raise InputError(
            f"The table has the same measurement twice: {named}. Remove one, or name the column "
            "in which they differ."
        )


def _plain(runs: pd.DataFrame) -> pd.DataFrame:
    """Categories suit a table of millions of queries, and only get in the way in one of runs."""
    names = [name for name, kind in runs.dtypes.items() if isinstance(kind, pd.CategoricalDtype)]
    return runs.astype(dict.fromkeys(names, str)) if names else runs


def by_run(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each run and metric.

    A table of outcomes, whose `image` must be categorical, also gives `deviation`: how far each
    image moves that score. The sum of its squares is the score's variance over sets of images.
    """
    if "deviation" in table:
        return table
    keys = [*RUN, *(name for name in ("family", "pretrain_run") if name in table)]
    if "image" not in table:
        _refuse_repeats(table, table.duplicated(keys).to_numpy())
        return _plain(table)
    run_of = table.groupby(keys, dropna=False, observed=True, sort=False).ngroup().to_numpy()
    image_of = table["image"].cat.codes.to_numpy()
    if "query" in table:
        queries = pd.DataFrame({"run": run_of, "image": image_of, "query": table["query"].array})
        _refuse_repeats(table, queries.duplicated().to_numpy())
    shape = (run_of.max() + 1, len(table["image"].cat.categories))
    sums, counts = (
        sparse.coo_array((values, (run_of, image_of)), shape).toarray()
        for values in (table["value"].to_numpy(float), np.ones(len(table)))
    )
    total, images = counts.sum(axis=1, keepdims=True), (counts > 0).sum(axis=1, keepdims=True)
    scores = sums.sum(axis=1, keepdims=True) / total
    deviations = (sums - counts * scores) / total * np.sqrt(images / np.maximum(1, images - 1))
    runs = table.iloc[np.unique(run_of, return_index=True)[1]][keys].reset_index(drop=True)
    return _plain(runs).assign(
        value=scores.ravel(), images=images.ravel(), deviation=list(deviations)
    )


class _Run(NamedTuple):
    row: int
    weight: float  # of its cell
    strategy: str
    rate: float
    task: str
    pretrain_seed: float
    finetune_seed: float


def _cells(runs: pd.DataFrame) -> list[list[_Run]]:
    keys = zip(*(runs[name].tolist() for name in ("term", *CELL)), strict=True)
    columns = (runs[name].tolist() for name in _Run._fields[1:])
    cells: dict[tuple, list[_Run]] = {}
    for key, *values in zip(keys, range(len(runs)), *columns, strict=True):
        cells.setdefault(key, []).append(_Run(*values))
    return list(cells.values())


def _noise(cells: list[list[_Run]], has_images: bool) -> tuple[str, str | None]:
    """Return the noise that can be measured, and the column whose seeds are its replicates."""
    pretrained = [len({run.pretrain_seed for run in cell}) for cell in cells]
    if min(pretrained) > 1:
        return BOTH_NOISES, "pretrain_seed"
    if max(pretrained) > 1:
        thin = cells[pretrained.index(1)][0]
        raise InputError(
            f"{thin.strategy} at {thin.rate:g} has one pretraining seed on {thin.task}, and "
            f"another cell has {max(pretrained)}, so its noise is unknown. Train more seeds, or "
            "name one pretrain_seed on both sides to compare those models only."
        )
    finetuned = [len(cell) for cell in cells if cell[0].finetune_seed != NO_NUMBER]
    if finetuned and min(finetuned) > 1:
        return FINETUNING_NOISE, "finetune_seed"
    return IMAGE_NOISE if has_images else ONE_RUN, None


def _blocks(cells: list[list[_Run]], unit: str | None, paired: bool) -> list[dict[int, NDArray]]:
    """Group the cells that have the same seeds, and whose runs go together seed by seed.

    Each maps a seed to the weights, one for each run, that give its replicate of the group's sum.
    """
    blocks: dict[Hashable, dict[int, NDArray]] = {}
    size = sum(map(len, cells))
    for cell in cells:
        seeds = [int(getattr(run, unit)) if unit else 0 for run in cell]
        finetunes = Counter(run.pretrain_seed for run in cell)
        # Unpaired cells still go together where they score one pretrained model.
        owner = (cell[0].strategy, cell[0].rate, "" if unit == "pretrain_seed" else cell[0].task)
        block = blocks.setdefault((frozenset(seeds), None if paired else owner), {})
        for run, seed in zip(cell, seeds, strict=True):
            share = run.weight / (len(finetunes) * finetunes[run.pretrain_seed])
            block.setdefault(seed, np.zeros(size))[run.row] = share * len(set(seeds))
    return list(blocks.values())


def _welch_df(variances: list[tuple[float, int]]) -> float:
    """Each variance is of a mean of so many values."""
    spread = sum(variance**2 / (count - 1) for variance, count in variances)
    return sum(variance for variance, _ in variances) ** 2 / spread if spread else 0.0


def pool(runs: pd.DataFrame, paired: bool) -> Pooled:
    """`runs` has rows of `by_run`, each with its cell's `weight` and the `term` that it is in.

    paired: runs with equal seeds share their first weights and their data order.
    """
    has_images = "deviation" in runs and bool((runs["images"].to_numpy() > 1).all())
    noise, unit = _noise(cells := _cells(runs), has_images)
    blocks, values = _blocks(cells, unit, paired), runs["value"].to_numpy(float)
    deviations = np.stack(runs["deviation"].tolist()) if has_images else np.zeros((len(runs), 1))
    # Column 0 has each run's score, and the others how far each image moves it.
    measured = np.column_stack([values, deviations])
    total, by_seed = np.zeros(measured.shape[1]), dict[int, float]()
    block_variances: list[tuple[float, int]] = []
    moved_by: dict[Hashable, NDArray] = {}  # how far each seed moves the total
    for number, block in enumerate(blocks):
        replicates, count = np.stack(list(block.values())) @ measured, len(block)
        total += replicates.mean(axis=0)
        if count > 1:
            block_variances.append((replicates[:, 0].var(ddof=1) / count, count))
            by_seed = dict(zip(block, replicates[:, 0].tolist(), strict=True))
            moves = (replicates - replicates.mean(axis=0)) / math.sqrt(count * (count - 1))
            for seed, move in zip(block, moves, strict=True):
                key = seed if paired else (number, seed)
                moved_by[key] = moved_by.get(key, 0) + move
    if noise == ONE_RUN:
        return Pooled(float(total[0]), math.nan, 0, 1, noise)

    seeds_count = min((count for _, count in block_variances), default=1)
    seed_variance = float(sum(move[0] ** 2 for move in moved_by.values()))
    seed_df = _welch_df(block_variances) or seeds_count - 1
    # What a seed and an image do together is in the seeds' variance already.
    together = sum(move[1:] @ move[1:] for move in moved_by.values())
    image_variance = max(0.0, float(total[1:] @ total[1:] - together))
    images = int(runs["images"].min()) if has_images else 0
    se = math.sqrt(seed_variance + image_variance)
    is_paired = len(blocks) == 1 and unit is not None and len(cells) > 1
    return Pooled(
        float(total[0]),
        se if se > 1e-10 else 0.0,  # Differences that are equal but for rounding have no spread.
        joint_df(seed_variance, seed_df, image_variance, images),
        seeds_count,
        noise,
        is_paired,
        seed_variance,
        seed_df,
        image_variance,
        images,
        dict(sorted(by_seed.items())) if is_paired else {},
    )
