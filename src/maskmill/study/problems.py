"""Checks that several sections of a study share.

A check yields problems. Each is a place (the keys that lead to a value) and a message.
"""

from collections.abc import Iterator
from typing import Protocol

from maskmill.core.errors import InputError, suggest
from maskmill.data.sources import SOURCES
from maskmill.data.stream import BatchSplit
from maskmill.study.schema import Study

Place = tuple[str | int, ...]
Problems = Iterator[tuple[Place, str]]


class TrainingSection(Protocol):
    """The keys that `pretrain` and each task have in common."""

    @property
    def steps(self) -> int | None: ...

    @property
    def epochs(self) -> int | None: ...

    @property
    def batch_size(self) -> int: ...

    @property
    def devices(self) -> int | None: ...

    @property
    def micro_batch(self) -> int | None: ...


def within(prefix: Place, problems: Problems) -> Problems:
    """Put `prefix` before the place of each problem."""
    for place, message in problems:
        yield (*prefix, *place), message


def repeats(place: Place, values: tuple) -> Problems:
    """Yield a problem for each value that is listed a second time."""
    for n, value in enumerate(values):
        if value in values[:n]:
            yield (*place, n), f"{value} is listed twice. Remove one."


def training_problems(place: Place, settings: TrainingSection, study: Study) -> Problems:
    """Check that training has a length, and that its batch divides among the devices."""
    if not (settings.steps or settings.epochs or getattr(settings, "flops", None)):
        yield (*place, "steps"), "neither steps nor epochs is set. Set one."
    try:
        devices = settings.devices or study.compute.devices
        BatchSplit(settings.batch_size, devices, settings.micro_batch or study.compute.micro_batch)
    except InputError as error:
        yield (*place, "batch_size"), str(error)


def snapshot_problems(study: Study, steps: int | None) -> Problems:
    """Check that no snapshot comes after the last of the pretraining `steps`."""
    for n, step in enumerate(study.pretrain.snapshots):
        if steps and step > steps:
            message = f"pretraining ends at step {steps}, before {step}. Name an earlier step."
            yield ("pretrain", "snapshots", n), message


def caption_sets(study: Study) -> list[str]:
    """Return the names of the study's data sets that hold captions."""
    return [
        name
        for name, dataset in study.datasets.items()
        if SOURCES[dataset.source].kind == "captions"
    ]


def caption_problems(place: Place, names: tuple[str, ...], study: Study) -> Problems:
    """Check that `names` are distinct data sets of captions."""
    yield from repeats(place, names)
    valid = caption_sets(study)
    for n, name in enumerate(names):
        if name not in valid:
            yield (*place, n), f"{name!r} is not a data set of captions. {suggest(name, valid)}"
