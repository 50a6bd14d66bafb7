"""The definition of a model family, and the inputs that its model gets.

Importing this module loads no torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, Protocol, TypeVar

from maskmill.core.settings import ImageSettings, ModelSettings, TextSettings, opt_in

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["Embeds", "Family", "Fuses", "Images", "Setup", "Texts"]

# The abilities that a model can have, each with the words that error messages use for it.
ABILITIES = {
    "fuse": "reads a text and an image together (`fuse`)",
    "embed": "embeds a text and an image apart (`embed_texts` and `embed_images`)",
    "patch_states": "gives the state of each patch too (`fuse`, with `patch_states = True`)",
    "encode_patches": "gives its patches' states (`encode_patches`, or `patch_states = True`)",
}
ImageForm = Literal["patches", "squares"]
Faults = Iterator[tuple[tuple[str, ...], str]]  # the keys that lead to a value, and what is wrong
TEXT_OBJECTIVES = ("mlm", "edit_detection")  # the built-in objectives that read a corrupted text
MORE_DATA_SUFFIX = "_more_data"  # marks an arm that also pretrains on its section's `more_data`
S = TypeVar("S")


class Texts(NamedTuple):
    """A batch of captions, each from [CLS] to [SEP], padded to the longest."""

    ids: Tensor  # (texts, tokens)
    mask: Tensor  # (texts, tokens): False at padding


class Images(NamedTuple):
    """A batch of images as patches, padded to the largest, or as squares of pixels.

    The family's `image_form` decides which. Patches that image masking hides are not among them.
    """

    # (images, patches, patch_width): uint8 pixels, or a frozen backbone's features.
    # As squares: (images, size, size, 3). The two fields below then list the patches that image
    # masking leaves visible, and are empty if images are whole.
    values: Tensor
    mask: Tensor  # (images, patches): False at padding
    positions: Tensor  # (images, patches, 2): row and column, from 0 at the first to 1 at the last

    def floats(self) -> Tensor:
        """Return the values in fp32, with pixels scaled to run from -1 to 1."""
        values = self.values
        return values.float() if values.is_floating_point() else values / 127.5 - 1

    def visible(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """For squares: drop the hidden patches from `tokens` (images, all patches, width).

        Return the rest, and their mask, which is False at padding, or None if images are whole.
        """
        if not self.mask.shape[1]:
            return tokens, None
        side = math.isqrt(tokens.shape[1])
        rows, columns = (self.positions * (side - 1)).round().long().unbind(dim=2)
        return tokens.take_along_dim((rows * side + columns)[:, :, None], dim=1), self.mask


class Fuses(Protocol):
    """A model that reads a text and an image together. maskmill adds the heads."""

    width: int

    def fuse(self, texts: Texts, images: Images) -> Tensor:
        """Return (pairs, tokens, width). The first token's state stands for the whole pair.

        With `patch_states = True` on the class, return (pairs, tokens + patches, width).
        """


class Embeds(Protocol):
    """A model that embeds a text and an image separately. maskmill normalises the embeddings."""

    def embed_texts(self, texts: Texts) -> Tensor:
        """Return (texts, embedding)."""

    def embed_images(self, images: Images) -> Tensor:
        """Return (images, embedding)."""


@dataclass(frozen=True)
class Heads:
    """The output layers that a run trains on top of its model."""

    mlm: bool = False  # masked language modelling
    mlm_tokens: tuple[int, ...] = ()  # the ids that MLM can predict; if empty, all
    itm: bool = False  # image-text matching
    rank: bool = False  # the retrieval head, which gives each pair one score
    answers: tuple[str, ...] = ()  # the question head's classes; if empty, there is no such head
    statement_images: int = 0  # images per true-or-false statement; if 0, there is no such head
    text_only: bool = False  # finetuned with no patches, as a baseline
    embed: bool = opt_in(False)  # an objective trains the embeddings of a text and an image


@dataclass(frozen=True)
class Setup(Generic[S]):
    """The argument of a family's `build`, with everything that is needed to create the model."""

    settings: S  # an instance of the family's `settings`
    vocabulary: int  # the number of token ids
    patch_width: int  # the number of values in a patch
    text: TextSettings  # with max_tokens
    images: ImageSettings  # with size, patch and grid
    heads: Heads = field(default_factory=Heads)
    objectives: tuple[str, ...] = ()  # the names of the losses that the run trains with
    seed: int = 0  # for the initial weights
    models: Path | None = None  # the folder of pretrained parts; if None, those parts stay random


@dataclass(frozen=True)
class Family:
    """A kind of model. A study names one as `family: module:name`.

    build: the model's class, or a function or `module:function`, which takes a `Setup`.
    objectives: the family's default losses, and their weights.
    settings: a dataclass. Its fields are filled from the study's `model` and `model.options`.
    offers: any of "fuse", "embed" and "patch_states". If `build` is a class, this can be left out,
        and is then inferred from the class's methods.
    image_form: with "squares", a model that only embeds gets images of `images.size` as pixels.
    schedule: how the learning rate falls to 0 after its warm-up.

    A user's family can leave out all the other fields. Those that refer to code name it as
    `module:name`, so that planning imports no torch.
    """

    build: str | Callable[..., nn.Module]
    objectives: Mapping[str, float]
    settings: type = ModelSettings
    offers: Collection[str] | None = None
    image_form: ImageForm = "patches"
    schedule: Literal["linear", "cosine"] = "linear"

    weights_format: str = "family_weights"  # the name of its weights file's format
    restore: str = "maskmill.models.adapter:restore"  # builds the model of a weights file
    # Classes that replace built-in objectives for this family, by the objective's name.
    objective_overrides: Mapping[str, str] = field(default_factory=dict)
    check: str | None = None  # takes its settings, `images` and `text`, and yields `Faults`
    # Wraps the model in state that only training needs. It takes the model, the sizes of the
    # training set and of the batch, and whether the run finetunes.
    in_training: str | None = None
    # The key, in a study and in its tasks, of a section that configures this family. That section
    # then takes the place of `model`, `images` and the keys that say how to train.
    section: str | None = None
    # Names in `grid.strategies` that stand for this family, with their options for `Editing`. A
    # family with arms edits words in place of masking them. A masking strategy takes the first
    # arm's options, and the arm with None edits nothing.
    arms: Mapping[str, Mapping[str, bool] | None] = field(default_factory=dict)

    @property
    def abilities(self) -> frozenset[str]:
        """The names in `offers`, or else the abilities that the `build` class has."""
        detected = {
            "fuse": hasattr(self.build, "fuse"),
            "embed": hasattr(self.build, "embed_texts") and hasattr(self.build, "embed_images"),
            "patch_states": getattr(self.build, "patch_states", False),
            "encode_patches": hasattr(self.build, "encode_patches"),
        }
        names = {name for name in detected if detected[name]}
        names = names if self.offers is None else set(self.offers)
        return frozenset(names | {"encode_patches"} if "patch_states" in names else names)
