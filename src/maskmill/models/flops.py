"""Counting the FLOPs of a model's forward passes."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from numpy.typing import NDArray

from maskmill.core.settings import ImageSettings, TextSettings

Count = TypeVar("Count", float, NDArray)


class _Encoder(Protocol):
    @property
    def width(self) -> int: ...

    @property
    def mlp_ratio(self) -> int: ...


@dataclass(frozen=True)
class Shape:
    """The sizes of an average example, from which a family works out its `PassCosts`."""

    tokens: float
    patches: float
    patch_width: int
    vocabulary: int
    text: TextSettings
    images: ImageSettings


@dataclass(frozen=True)
class PassCosts:
    """The FLOPs of one forward pass of an example, and the model's size."""

    pair: float  # a text and an image, fused
    text: float  # a text on its own
    image: float  # an image on its own
    per_patch: float  # embedding one patch, which is done once for all pairs with that image
    width: int  # the hidden size
    parameters: float
    scored_pair: float | None = None  # if scoring a pair takes less than `pair`


def block_flops(encoder: _Encoder, tokens: Count) -> Count:
    """Return the forward FLOPs of one transformer block on `tokens` tokens, without padding."""
    return tokens * encoder.width * ((8 + 4 * encoder.mlp_ratio) * encoder.width + 4 * tokens)
