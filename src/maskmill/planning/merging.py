"""Arms that come to the same run. The run is reported once, and the reader is told why."""

from collections.abc import Iterator
from dataclasses import dataclass

from maskmill.masking.strategies import NO_MLM
from maskmill.planning.planner import Cell
from maskmill.study.experiments import Experiment
from maskmill.study.variants import SECTIONS


@dataclass(frozen=True)
class Merged:
    cells: list[Cell]  # one for each task and run
    kept_for: list[tuple[Cell, Cell]]  # each arm's cell, and the one that stands for it
    notes: list[str]


def _flat(values: object, place: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(values, dict):
        for key, value in values.items():
            yield from _flat(value, f"{place}.{key}" if place else key)
    else:
        yield place, values


def _settings(experiment: Experiment) -> dict[str, object]:
    return dict(_flat(experiment.study.model_dump(include=set(SECTIONS))))


def _reason(dropped: Experiment, kept: Experiment) -> str:
    ours, theirs = _settings(dropped), _settings(kept)
    causes = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if dropped.arm != kept.arm:
        causes.insert(0, "the choice of strategy")
    if causes:
        return f"{' and '.join(causes)} {'has' if len(causes) == 1 else 'have'} no effect on it"
    given = dropped.loaded.variants.get(dropped.variant)
    keys = [key for key, _ in _flat(given)] if given else []
    keys = keys or [part.partition("=")[0] for part in dropped.variant.split("+")]
    return f"setting {' and '.join(keys)} has no effect, as the study has that value already"


def _rate_notes(cells: list[Cell]) -> Iterator[str]:
    """An arm such as no_mlm has no rate by its name. Any other is expected to use its rate."""
    for name, experiment in {cell.strategy: cell.experiment for cell in cells}.items():
        has_rate = experiment.arm != NO_MLM and experiment.arm not in experiment.family.arms
        if has_rate and not experiment.is_helper and not experiment.uses_masks:
            yield (
                f"grid.rates has no effect on {name}, as none of its objectives reads the masks. "
                "It is one run, listed at the rate 0."
            )


def merge(cells: list[Cell]) -> Merged:
    """Keep the first arm of each run, and a plain arm before any variant."""
    kept: dict[tuple[str, str], Cell] = {}
    for cell in sorted(cells, key=lambda cell: bool(cell.experiment.variant)):
        kept.setdefault((cell.task, cell.recipe.name), cell)
    pairs = [(cell, kept[cell.task, cell.recipe.name]) for cell in cells]
    remaining = [cell for cell, stands in pairs if cell is stands]
    shared: dict[tuple[str, str], list[tuple[Cell, Cell]]] = {}
    for cell, stands in pairs:
        if cell.strategy != stands.strategy:
            shared.setdefault((cell.strategy, stands.strategy), []).append((cell, stands))
    notes = list(_rate_notes([cell for cell in remaining if not cell.recipe.shuffled]))
    for (name, other), found in shared.items():
        tasks = ", ".join(dict.fromkeys(cell.task for cell, _ in found))
        where = f"On {tasks}, " if any(cell.strategy == name for cell in remaining) else ""
        reason = _reason(found[0][0].experiment, found[0][1].experiment)
        notes.append(
            f"{where}{name} is the same run as {other}: {reason}. It is reported as {other} alone."
        )
    return Merged(remaining, pairs, notes)
