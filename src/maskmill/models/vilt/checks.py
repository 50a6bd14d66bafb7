"""Checks of a study's ViLT settings."""

from maskmill.study.problems import Problems, heads_problems
from maskmill.study.schema import Study


def problems(study: Study, _arms: list[str]) -> Problems:
    """Yield the place and message of each fault in the study's `model` section."""
    model = study.model
    yield from heads_problems(("model",), model.width, model.heads)
    if study.images.backbone and model.init:
        yield (
            ("model", "init"),
            "a pretrained ViT takes pixels, not features. Remove model.init or images.backbone.",
        )
    if model.init and model.text_init:
        yield (
            ("model", "text_init"),
            "`text_init` and `init` both fill the blocks. Set one of them to null.",
        )
    if model.text_init and study.text.tokenizer == "scenes":
        yield (
            ("model", "text_init"),
            "this model needs its own tokenizer. Name that in text.tokenizer.",
        )
