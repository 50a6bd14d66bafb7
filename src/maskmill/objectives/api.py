"""What an objective is given, and what it returns. Importing this module loads no torch.

An objective is an nn.Module, so that it can own a head. It is of one of two kinds:

- `PerExample`: its loss is a sum over examples, on pairs that the model fuses.
- `OverEmbeddings`: its loss compares all the embeddings of a step, as a contrastive loss does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from maskmill.masking import Captions, Draws
from maskmill.masking.editing import Edited

if TYPE_CHECKING:
    from torch import Tensor

    from maskmill.models.base import Model
    from maskmill.models.packing import Batch

Ints = NDArray[np.int64]
T = TypeVar("T")


class StepData(Protocol):
    """One global batch, before any image is read. Every array has a row per example.

    An image is a number, which is equal for the captions of one image.
    """

    @property
    def step(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def token_ids(self) -> Ints:
        """(examples, tokens): the clean texts."""

    @property
    def lengths(self) -> Ints:
        """(examples,): their tokens, with [CLS] and [SEP]."""

    @property
    def captions(self) -> Captions:
        """What a masking strategy is given."""

    @property
    def has_masks(self) -> bool:
        """False in a run that selects no token at any step."""

    @property
    def selected(self) -> NDArray[np.bool_]:
        """(examples, tokens): the tokens that the masking strategy selected."""

    @property
    def corrupted(self) -> Ints:
        """(examples, tokens): the texts with the selected tokens masked, replaced or kept."""

    @property
    def edited(self) -> Edited:
        """The texts with the selected words swapped for the editor's wrong ones."""

    @property
    def images(self) -> Ints:
        """(examples,): each text's own image. For pairs of images, (examples, 2)."""

    @property
    def other_images(self) -> Ints:
        """(examples,): a random image that is not the text's own."""

    @property
    def matches(self) -> NDArray[np.bool_]:
        """(examples,): True for a random half of them."""

    def other_texts(self, count: int) -> tuple[Ints, Ints]:
        """Return (examples, count, tokens) of random texts of other images, and their lengths."""

    def values(self, column: str) -> list:
        """Return each example's value in a column of its store, such as "text"."""


@dataclass(frozen=True)
class View:
    """Pairs of a text and an image that an objective wants fused. It covers the whole step.

    name: views of the same name are the same pairs, and the model fuses them once. So are
        "mine" and "mine/other", which lets one objective read the same pairs in two ways.
    token_ids: (examples, tokens). With (examples, texts, tokens), each text meets the image.
    images: (examples,), or (examples, 2) for a text with each of two. None gives no image.
    read: "first" for each pair's [CLS], "all" for every token and patch, or booleans of the shape
        of `token_ids` for some of the text's tokens.
    targets: anything with a row per example. If `read` is booleans, it has that shape too, and the
        loss gets its values at the tokens that are read.
    lengths: those of `token_ids`, if they are not the clean texts'.
    """

    name: str
    token_ids: NDArray[np.integer]
    images: NDArray[np.integer] | None
    read: Literal["first", "all"] | NDArray[np.bool_] = "first"
    targets: NDArray | None = None
    lengths: NDArray[np.integer] | None = None


@dataclass(frozen=True)
class Output:
    """What the model made of one view, for one micro-batch.

    states: (pairs, width) for "first", (tokens read, width) for booleans, and (pairs, columns,
        width) for "all". The first `text_width` columns are the text's. The image's class token
        follows, and then its patches.
    mask: for "all", (pairs, columns) with False at padding.
    """

    states: Tensor
    targets: Tensor
    mask: Tensor
    text_width: int


@dataclass(frozen=True)
class Outputs:
    """An objective's views by name, as in `outputs["mine"].states`, and the model."""

    model: Model
    views: Mapping[str, Output]
    shared: dict[str, object] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Output:
        return self.views[name]

    def once(self, key: str, compute: Callable[[], T]) -> T:
        """Compute something for the first objective of this micro-batch that asks for it."""
        if key not in self.shared:
            self.shared[key] = compute()
        return cast(T, self.shared[key])


@runtime_checkable
class PerExample(Protocol):
    """It may also have `arrays(step, rows)`, whose dict comes back as `batch.arrays[its name]`."""

    def count(self, step: StepData) -> int:
        """Return what the whole step's summed loss is divided by."""

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Return the sum over this micro-batch. A dict has it as "loss", and more sums to log."""


@runtime_checkable
class HasViews(Protocol):
    def views(self, step: StepData, draws: Draws) -> list[View]: ...


@runtime_checkable
class HasArrays(Protocol):
    def arrays(self, step: StepData, rows: slice) -> dict[str, NDArray]: ...


@runtime_checkable
class OverEmbeddings(Protocol):
    def step_loss(self, images: Tensor, texts: Tensor, same_image: Tensor) -> Tensor:
        """Return the mean loss of a whole step, whatever its ranks and micro-batches.

        images, texts: (examples, embedding) unit vectors. same_image: (examples, examples), True
        where a text is of that image.
        """
