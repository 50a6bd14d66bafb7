"""What a study that uses ViLT must get right."""

from maskmill.study.problems import Problems, heads_problems
from maskmill.study.schema import Study


def problems(study: Study, _arms: list[str]) -> Problems:
    model = study.model
    yield from heads_problems(("model",), model.width, model.heads)
    if study.images.backbone and model.init:
        yield ("model", "init"), "a ViT's weights take pixels. Remove this, or images.backbone."
    if model.init and model.text_init:
        yield ("model", "text_init"), "this and `init` both fill the blocks. Set one to null."
    if model.text_init and study.text.tokenizer == "scenes":
        yield ("model", "text_init"), "it needs its own vocabulary. Name it in text.tokenizer."
