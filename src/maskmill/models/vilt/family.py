"""The `Family` that describes ViLT. This module loads no torch."""

from maskmill.core.settings import ImageSettings, ModelSettings, TextSettings
from maskmill.models.api import Family, Faults
from maskmill.models.shapes import heads_faults, tokenizer_faults

VILT = Family(
    build="maskmill.models.vilt.build:build",
    objectives={"mlm": 1.0, "itm": 1.0, "alignment": 0.1},
    offers=("fuse", "embed", "patch_states"),
    weights_format="weights",
    restore="maskmill.models.vilt.build:restore",
    check="maskmill.models.vilt.family:check",
)


def check(model: ModelSettings, images: ImageSettings, text: TextSettings) -> Faults:
    """Yield the faults of a study's `model` section."""
    yield from heads_faults(("model",), model.width, model.heads)
    yield from tokenizer_faults(("model", "text_init"), model.text_init, text)
    if images.backbone and model.init:
        fix = "Remove model.init or images.backbone"
        yield ("model", "init"), f"a pretrained ViT takes pixels, not features. {fix}."
    if model.init and model.text_init:
        fix = "Set one of them to null"
        yield ("model", "text_init"), f"`text_init` and `init` both fill the blocks. {fix}."
