"""The arithmetic of a model's passes."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from numpy.typing import NDArray

from maskmill.settings import ImageSettings, TextSettings

Count = TypeVar("Count", float, NDArray)


class _Encoder(Protocol):
    @property
    def width(self) -> int: ...

    @property
    def mlp_ratio(self) -> int: ...


@dataclass(frozen=True)
class Shape:
    """An average example."""

    tokens: float
    patches: float
    patch_width: int
    vocabulary: int
    text: TextSettings
    images: ImageSettings


@dataclass(frozen=True)
class PassCosts:
    """The FLOPs of one forward pass of an example, and the model's size."""

    pair: float
    text: float  # on its own
    image: float  # on its own
    per_patch: float  # of embedding one, which an image's pairs share
    width: int
    parameters: float
    scored_pair: float | None = None  # if scoring a pair takes less than `pair`


def block_flops(encoder: _Encoder, tokens: Count) -> Count:
    """Of a sequence through one transformer block, with no padding."""
    return tokens * encoder.width * ((8 + 4 * encoder.mlp_ratio) * encoder.width + 4 * tokens)
