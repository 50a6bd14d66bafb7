"""Merging arms that have the same recipe. Their run is reported once, with a note on why."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from maskmill.masking.strategies import NO_MLM
from maskmill.study.experiments import Experiment
from maskmill.study.recipes.planner import Cell
from maskmill.study.variants import SECTIONS, flattened


@dataclass(frozen=True)
class Merged:
    """A study's cells after merging, and the notes that explain the merges."""

    cells: list[Cell]  # one for each task and run
    kept_for: list[tuple[Cell, Cell]]  # each arm's cell, and the cell that it is reported as
    notes: list[str]
    swept: dict[tuple[str, str], dict[str, Any]]  # by task and run: its values of the swept keys


def _settings(experiment: Experiment) -> dict[str, object]:
    return dict(flattened(experiment.study.model_dump(include=set(SECTIONS))))


def _why_identical(dropped: Experiment, kept: Experiment) -> str:
    """Say which difference between two arms turned out not to change the run."""
    if dropped.baseline:
        return "both name the same checkpoint"
    ours = _settings(dropped)
    theirs = _settings(kept)
    causes = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if dropped.can_overshoot != kept.can_overshoot and dropped.matched and kept.matched:
        return "both keep to the rate, unless pretrain.literal_rates is true"
    if dropped.arm != kept.arm:
        causes.insert(0, "the choice of strategy")
    if causes:
        return f"{' and '.join(causes)} {'has' if len(causes) == 1 else 'have'} no effect on it"
    given = dropped.loaded.variants.get(dropped.variant)
    keys = [key for key, _ in flattened(given)] if given else []
    keys = keys or [part.partition("=")[0] for part in dropped.variant.split("+")]
    return f"setting {' and '.join(keys)} has no effect, as the study has that value already"


def _rate_notes(cells: list[Cell]) -> Iterator[str]:
    """Yield a note for each arm that is expected to use `grid.rates` and does not."""
    for name, experiment in {cell.strategy: cell.experiment for cell in cells}.items():
        has_rate = experiment.arm != NO_MLM and experiment.arm not in experiment.family.arms
        if has_rate and not experiment.is_helper and not experiment.uses_masks:
            yield (
                f"grid.rates has no effect on {name}, as none of its objectives reads the masks. "
                "It is one run, listed at the rate 0."
            )


def _swept_values(pairs: list[tuple[Cell, Cell]]) -> dict[tuple[str, str], dict[str, Any]]:
    """Return each kept cell's value of each swept key, unless another value gives the same run."""
    by_arm: dict[str, dict[str, Any]] = {}
    for cell, _ in pairs:
        arm = cell.experiment
        if cell.strategy not in by_arm:
            keys = (
                [] if arm.is_helper else [key for key in arm.loaded.grid.sweep if key != "family"]
            )
            weights = dict(flattened(arm.objectives, "pretrain.objectives"))
            values = _settings(arm) | weights if keys else {}
            # A loss that an arm lacks has the weight 0.
            by_arm[cell.strategy] = {
                k: values.get(k, 0 if ".objectives." in k else None) for k in keys
            }
    swept: dict[tuple[str, str], dict[str, Any]] = {}
    for cell, kept in pairs:
        known = swept.get((kept.task, kept.recipe.name), by_arm[kept.strategy])
        alike = {k: value for k, value in known.items() if by_arm[cell.strategy].get(k) == value}
        swept[kept.task, kept.recipe.name] = alike
    return swept


def merge(cells: list[Cell]) -> Merged:
    """Keep one cell for each task and run: the first, and a plain arm's before any variant's."""
    kept_by_run: dict[tuple[str, str], Cell] = {}
    for cell in sorted(cells, key=lambda cell: bool(cell.experiment.variant)):
        kept_by_run.setdefault((cell.task, cell.recipe.name), cell)
    pairs = [(cell, kept_by_run[cell.task, cell.recipe.name]) for cell in cells]
    remaining = [cell for cell, kept in pairs if cell is kept]
    merges: dict[tuple[str, str], list[tuple[Cell, Cell]]] = {}  # by the two arms' names
    for cell, kept in pairs:
        if cell.strategy != kept.strategy:
            merges.setdefault((cell.strategy, kept.strategy), []).append((cell, kept))
    notes = list(_rate_notes([cell for cell in remaining if not cell.recipe.shuffled]))
    for (name, other), merged in merges.items():
        tasks = ", ".join(dict.fromkeys(cell.task for cell, _ in merged))
        where = f"On {tasks}, " if any(cell.strategy == name for cell in remaining) else ""
        dropped, kept = merged[0]
        reason = _why_identical(dropped.experiment, kept.experiment)
        notes.append(
            f"{where}{name} is the same run as {other}: {reason}. It is reported as {other} alone."
        )
    return Merged(remaining, pairs, notes, _swept_values(pairs))
