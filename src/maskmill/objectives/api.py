"""The types that an objective takes and returns. Importing this module loads no torch.

An objective is an nn.Module, so that it can own a head. It is of one of two kinds:

- `PerExample`: its loss is a sum over examples, on pairs that the model fuses, or on the states of
  an image's patches.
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

    An image is identified by a number, which is equal for the captions of one image.
    """

    @property
    def step(self) -> int:
        """The number of the optimiser step, from 0."""

    @property
    def size(self) -> int:
        """The number of examples in the global batch."""

    @property
    def token_ids(self) -> Ints:
        """(examples, tokens): the clean texts."""

    @property
    def lengths(self) -> Ints:
        """(examples,): the number of tokens in each text, with [CLS] and [SEP]."""

    @property
    def captions(self) -> Captions:
        """The clean texts in the form that a masking strategy gets."""

    @property
    def has_masks(self) -> bool:
        """Whether the run masks at all. It is False if no step of the run selects a token."""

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
        """(examples,): True for a random half of the examples."""

    def other_texts(self, count: int) -> tuple[Ints, Ints]:
        """Return (examples, count, tokens) of random texts of other images, and their lengths."""

    def values(self, column: str) -> list:
        """Return each example's value in a column of its store, such as "text"."""


@dataclass(frozen=True)
class View:
    """Pairs of a text and an image that an objective wants fused. It covers the whole step.

    name: views with the same name must hold the same pairs, which the model fuses only once.
        Anything after a slash is ignored in this comparison, so with "mine" and "mine/other" one
        objective can read the same pairs in two ways.
    token_ids: (examples, tokens). With (examples, texts, tokens), each of an example's texts is
        paired with its image.
    images: (examples,), or (examples, 2) for a text with each of two. None gives no image.
    read: "first" for each pair's [CLS], "all" for every token and patch, or booleans of the shape
        of `token_ids` for some of the text's tokens.
    targets: anything with a row per example. If `read` is booleans, it has that shape too, and the
        loss gets its values at the tokens that are read.
    lengths: the number of tokens in each text of `token_ids`. None takes the clean texts' lengths.
    """

    name: str
    token_ids: NDArray[np.integer]
    images: NDArray[np.integer] | None
    read: Literal["first", "all"] | NDArray[np.bool_] = "first"
    targets: NDArray | None = None
    lengths: NDArray[np.integer] | None = None


@dataclass(frozen=True)
class Output:
    """The model's output for one view, in one micro-batch.

    states: (pairs, width) for "first", (tokens read, width) for booleans, and (pairs, columns,
        width) for "all". The first `text_width` columns are the text's. The image's class token
        follows, and then its patches.
    targets: the view's targets for this micro-batch.
    mask: for "all", (pairs, columns) with False at padding.
    """

    states: Tensor
    targets: Tensor
    mask: Tensor
    text_width: int


@dataclass(frozen=True)
class Outputs:
    """The output of each of an objective's views, as in `outputs["mine"].states`, and the model.

    patch_states: call it for (images, patches, image_width), the final state of each patch that
        `batch.images` lists. The objective's `needs` must have "encode_patches".
    """

    model: Model
    views: Mapping[str, Output]
    patch_states: Callable[[], Tensor]
    shared: dict[str, object] = field(default_factory=dict)  # the cache that `once` fills

    def __getitem__(self, name: str) -> Output:
        return self.views[name]

    def once(self, key: str, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached under `key` for all the objectives of this micro-batch."""
        if key not in self.shared:
            self.shared[key] = compute()
        return cast(T, self.shared[key])


@runtime_checkable
class PerExample(Protocol):
    """An objective whose loss is a sum over examples.

    A user's objective must also have `views` (see `HasViews`), or need "encode_patches". `arrays`
    is optional.
    """

    def count(self, step: StepData) -> int:
        """Return the number that the whole step's summed loss is divided by."""

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Return the loss summed over this micro-batch.

        To log other sums too, return a dict of them that has the loss under "loss".
        """


@runtime_checkable
class HasViews(Protocol):
    """An objective that asks the model to fuse pairs."""

    def views(self, step: StepData, draws: Draws) -> list[View]:
        """Return the pairs to fuse, for the whole step."""


@runtime_checkable
class HasArrays(Protocol):
    """An objective that prepares arrays of its own in the data loader."""

    def arrays(self, step: StepData, rows: slice) -> dict[str, NDArray]:
        """Return arrays for the micro-batch that holds these `rows` of the step.

        The loss gets them as tensors in `batch.arrays`, under the objective's name.
        """


@runtime_checkable
class OverEmbeddings(Protocol):
    """An objective whose loss compares all the embeddings of a step."""

    def step_loss(self, images: Tensor, texts: Tensor, same_image: Tensor) -> Tensor:
        """Return the mean loss of a whole step, however it is split into ranks and micro-batches.

        images, texts: (examples, embedding), unit vectors.
        same_image: (examples, examples), True where two examples have the same image.
        """
