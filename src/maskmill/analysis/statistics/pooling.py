"""A weighted sum of cells' means, with an error that covers both seeds and test images.

A cell is one strategy at one rate, scored on one task, split and metric.
docs/statistics.md gives the method.
"""

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from maskmill.analysis.measures import is_setting
from maskmill.analysis.statistics.estimates import (
    BOTH_NOISES,
    ENOUGH_SEEDS,
    FINETUNING_NOISE,
    IMAGE_NOISE,
    ONE_RUN,
    Estimate,
)
from maskmill.core.errors import InputError

CELL = ["strategy", "rate", "task", "split", "metric"]
RUN = [*CELL, "pretrain_seed", "finetune_seed"]
NO_NUMBER = -1.0  # for the rate of an imported model, and the finetuning seed of a zero-shot run
_FACTS = ["family", "pretrain_run", "realised_rate", "scorer", "flops", "examples", "code"]
_FACTS += ["status", "realised_image_rate"]


def facts_among(table: pd.DataFrame) -> list[str]:
    """Return the table's columns that say how a run was made, its settings included."""
    return [name for name in table.columns if name in _FACTS or is_setting(name)]


def _refuse_duplicates(table: pd.DataFrame, is_duplicate: NDArray[np.bool_]) -> None:
    if is_duplicate.any():
        row = table.iloc[int(is_duplicate.argmax())]
        named = ", ".join(f"{key} {row[key]}" for key in RUN if row[key] != NO_NUMBER)
        raise InputError(
            f"The table has the same measurement twice: {named}. Remove one, or name the column "
            "in which they differ."
        )


def _categories_to_strings(runs: pd.DataFrame) -> pd.DataFrame:
    """Categorical columns save memory for millions of queries, but complicate a table of runs."""
    names = [name for name, kind in runs.dtypes.items() if isinstance(kind, pd.CategoricalDtype)]
    return runs.astype(dict.fromkeys(names, str)) if names else runs


def deviations_of(sums: NDArray, counts: NDArray) -> NDArray:
    """Return (..., images): how far each image moves a score, given its queries' sum and count.

    The sum of the squares is the score's variance over sets of images.
    """
    total = counts.sum(axis=-1, keepdims=True)
    images = np.count_nonzero(counts, axis=-1, keepdims=True)
    scores = sums.sum(axis=-1, keepdims=True) / total
    return (sums - counts * scores) / total * np.sqrt(images / np.maximum(1, images - 1))


def by_run(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each run and metric, given a table of scores or of outcomes.

    A table of outcomes must have a categorical `image` column. Its result has the number of
    `images`, and each run's `deviation`, from `deviations_of`.
    """
    if "deviation" in table:
        return table
    keys = [*RUN, *(name for name in ("family", "pretrain_run") if name in table)]
    if "image" not in table:
        _refuse_duplicates(table, table.duplicated(keys).to_numpy())
        return _categories_to_strings(table)
    run_of = table.groupby(keys, dropna=False, observed=True, sort=False).ngroup().to_numpy()
    image_of = table["image"].cat.codes.to_numpy()
    if "query" in table:
        queries = pd.DataFrame({"run": run_of, "image": image_of, "query": table["query"].array})
        _refuse_duplicates(table, queries.duplicated().to_numpy())

    def sum_by_run_and_image(values: NDArray) -> NDArray:
        shape = (run_of.max() + 1, len(table["image"].cat.categories))
        return sparse.coo_array((values, (run_of, image_of)), shape).toarray()

    sums = sum_by_run_and_image(table["value"].to_numpy(float))
    counts = sum_by_run_and_image(np.ones(len(table)))
    _, first_rows = np.unique(run_of, return_index=True)
    runs = table.iloc[first_rows][[*RUN, *facts_among(table)]]
    return _categories_to_strings(runs.reset_index(drop=True)).assign(
        value=sums.sum(axis=1) / counts.sum(axis=1),
        images=np.count_nonzero(counts, axis=1),
        deviation=list(deviations_of(sums, counts)),
    )


class _Run(NamedTuple):
    row: int
    weight: float  # of its cell
    strategy: str
    rate: float
    task: str
    pretrain_seed: float
    finetune_seed: float


def _group_into_cells(runs: pd.DataFrame) -> list[list[_Run]]:
    """Group the runs by cell. A cell that is in two terms of the sum is listed twice."""
    keys = zip(*(runs[name].tolist() for name in ("term", *CELL)), strict=True)
    columns = [runs[name].tolist() for name in _Run._fields[1:]]
    cells: dict[tuple, list[_Run]] = {}
    for key, *values in zip(keys, range(len(runs)), *columns, strict=True):
        cells.setdefault(key, []).append(_Run(*values))
    return list(cells.values())


def _replicates(cells: list[list[_Run]], models: int, has_images: bool) -> tuple[str, str | None]:
    """Return the noise that can be measured, and the column whose seeds are its replicates.

    Two pretraining seeds say too little about their own noise, so the models are then taken as
    given, as one is. Without outcomes there may be no other noise to measure, so they still serve.
    """
    if models >= (ENOUGH_SEEDS if has_images else 2):
        return BOTH_NOISES, "pretrain_seed"
    finetuned = [cell for cell in cells if cell[0].finetune_seed != NO_NUMBER]
    if finetuned and all(len({run.finetune_seed for run in cell}) > 1 for cell in finetuned):
        return FINETUNING_NOISE, "finetune_seed"
    return IMAGE_NOISE if has_images else ONE_RUN, None


def _image_sets(runs: pd.DataFrame, has_images: bool) -> str:
    """Name the images that were scored, as in "100 and 300 dev images"."""
    splits = " and ".join(name for name in runs["split"].unique() if name != "unstated") or "test"
    sizes = sorted(set(runs["images"])) if has_images else []
    return f"{' and '.join(f'{size:,.0f}' for size in sizes)} {splits} images".strip()


def _paired_blocks(
    cells: list[list[_Run]], seed_column: str | None, paired: bool
) -> list[dict[int, NDArray]]:
    """Group the cells into blocks, within which the runs can be paired seed by seed.

    A block maps each seed to a (runs,) array of weights. The runs' scores, weighted by that array,
    sum to the seed's replicate of the block's part of the total.
    """
    blocks: dict[Hashable, dict[int, NDArray]] = {}
    run_count = sum(len(cell) for cell in cells)
    for cell in cells:
        seeds = [int(getattr(run, seed_column)) if seed_column else 0 for run in cell]
        finetunes = Counter(run.pretrain_seed for run in cell)
        # Even without `paired`, two cells are paired if they score the same trained model.
        task = "" if seed_column == "pretrain_seed" else cell[0].task
        model = None if paired else (cell[0].strategy, cell[0].rate, task)
        block = blocks.setdefault((frozenset(seeds), model), {})
        for run, seed in zip(cell, seeds, strict=True):
            share = run.weight / (len(finetunes) * finetunes[run.pretrain_seed])
            block.setdefault(seed, np.zeros(run_count))[run.row] = share * len(set(seeds))
    return list(blocks.values())


def _seed_df(variances: list[tuple[float, int]], share_seeds: bool) -> float:
    """Return the seeds' degrees of freedom, given each block's variance and number of seeds.

    Independent blocks of one size get Welch's. For others, such as three seeds and five, his give
    p < 0.005 up to four times too often, so those get the harmonic mean, as in `joint_df`.
    """
    is_balanced = len({count for _, count in variances}) == 1
    power = 2 if is_balanced and not share_seeds else 1
    denominator = sum(variance**power / (count - 1) for variance, count in variances)
    return sum(variance for variance, _ in variances) ** power / denominator if denominator else 0.0


def pool(runs: pd.DataFrame, paired: bool) -> Estimate:
    """Return the weighted sum of the cells' means, with its standard error.

    runs: rows of `by_run`, each with its cell's `weight` and the `term` of the sum that it is in.
    paired: whether runs with equal seeds share their initial weights and their data order.
    """
    has_images = "deviation" in runs and bool((runs["images"].to_numpy() > 1).all())
    cells = _group_into_cells(runs)
    # A public model that is scored as it is has no seeds, and no noise from them.
    seeded = [c for c in cells if {c[0].pretrain_seed, c[0].finetune_seed} != {NO_NUMBER}]
    models = min(len({run.pretrain_seed for run in cell}) for cell in seeded or cells)
    noise, seed_column = _replicates(cells, models, has_images)
    blocks = _paired_blocks(cells, seed_column, paired)

    # (runs, 1 + images): column 0 has each run's score, and the rest how far each image moves it.
    deviations = np.stack(runs["deviation"].tolist()) if has_images else np.zeros((len(runs), 1))
    measured = np.column_stack([runs["value"].to_numpy(float), deviations])
    total = np.zeros(measured.shape[1])
    by_seed: dict[int, float] = {}
    block_variances: list[tuple[float, int]] = []
    seed_effects: dict[Hashable, NDArray] = {}  # how far each seed moves the total
    for block_number, block in enumerate(blocks):
        replicates = np.stack(list(block.values())) @ measured  # (seeds, 1 + images)
        count = len(block)
        total += replicates.mean(axis=0)
        if count > 1:
            block_variances.append((replicates[:, 0].var(ddof=1) / count, count))
            by_seed = dict(zip(block, replicates[:, 0].tolist(), strict=True))
            effects = (replicates - replicates.mean(axis=0)) / math.sqrt(count * (count - 1))
            for seed, effect in zip(block, effects, strict=True):
                key = seed if paired else (block_number, seed)
                seed_effects[key] = seed_effects.get(key, 0) + effect

    seed_count = min((count for _, count in block_variances), default=1)
    interaction = float(sum(effect[1:] @ effect[1:] for effect in seed_effects.values()))
    share_seeds = len(seed_effects) < sum(count for _, count in block_variances)
    is_paired = len(blocks) == 1 and seed_column is not None and len(cells) > 1
    return Estimate(
        value=float(total[0]),
        noise=noise,
        n=seed_count,
        models=models,
        paired=is_paired,
        seed_variance=float(sum(effect[0] ** 2 for effect in seed_effects.values())),
        seed_df=_seed_df(block_variances, share_seeds) or seed_count - 1,
        interaction=interaction,
        # The seeds' part already includes the interaction of seeds and images.
        image_variance=max(0.0, float(total[1:] @ total[1:]) - interaction),
        images=int(runs["images"].min()) if has_images else 0,
        image_sets=_image_sets(runs, has_images),
        by_seed=dict(sorted(by_seed.items())) if is_paired else {},
    )
