"""Checks of a model's settings that several families share. This module loads no torch."""

from maskmill.core.settings import TextSettings
from maskmill.models.api import Faults


def heads_faults(place: tuple[str, ...], width: int, heads: int) -> Faults:
    """Check that the number of attention heads divides the width."""
    if width % heads:
        fitting = [n for n in range(1, width + 1) if width % n == 0]
        nearest = min(fitting, key=lambda n: abs(n - heads))
        yield (*place, "heads"), f"{heads} does not divide width {width}. Use {nearest}."


def size_faults(place: tuple[str, ...], size: int, patch: int) -> Faults:
    """Check that an image's size is a multiple of the patch size."""
    if size % patch:
        nearest = max(1, round(size / patch)) * patch
        yield (*place, "size"), f"{size} is no multiple of the patch size. Use {nearest}."


def tokenizer_faults(place: tuple[str, ...], pretrained: str | None, text: TextSettings) -> Faults:
    """Check that a pretrained text model does not get the tokenizer of the generated scenes."""
    if pretrained and text.tokenizer == "scenes":
        yield place, "this model needs its own tokenizer. Name that in text.tokenizer."
