"""Checks of a study's settings for the two built-in families."""

from maskmill.models.vilem.family import MORE_DATA_SUFFIX
from maskmill.models.vilem.settings import VilemPretrainSection
from maskmill.study.problems import (
    Place,
    Problems,
    caption_problems,
    heads_problems,
    size_problems,
    snapshot_problems,
    training_problems,
)
from maskmill.study.schema import Study


def vilt_problems(study: Study) -> Problems:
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


def _training_problems(place: Place, settings: VilemPretrainSection, study: Study) -> Problems:
    yield from training_problems(place, settings, study)
    if settings.augment and study.vilem and study.vilem.image.frozen:
        yield (
            (*place, "augment"),
            "a frozen image encoder sees each image only once. Set `augment` to false.",
        )


def vilem_problems(study: Study, arms: list[str]) -> Problems:
    """Yield the place and message of each fault. `arms` are the grid's arms that use ViLEM."""
    vilem = study.vilem
    if not vilem:
        yield ("vilem",), "ViLEM and `rerank` need this section. Extend a shipped study, or add it."
        return
    image = vilem.image
    text = vilem.text
    yield from heads_problems(("vilem", "image"), image.width, image.heads)
    yield from heads_problems(("vilem", "text"), text.width, text.heads)
    yield from size_problems(("vilem", "image"), image.size, image.patch)
    yield from _training_problems(("vilem", "pretrain"), vilem.pretrain, study)
    if arms:
        yield from snapshot_problems(study, vilem.pretrain.steps)
    if len(vilem.depths) > text.layers:
        yield (
            ("vilem", "fusion_layers"),
            f"the text encoder has {text.layers} layers. Use {text.layers} or fewer.",
        )
    if vilem.raw_states and image.width != text.width:
        yield (
            ("vilem", "raw_states"),
            "the two encoders differ in width. Set `raw_states` to false.",
        )
    if image.frozen and not image.init:
        yield (
            ("vilem", "image", "frozen"),
            "a frozen encoder without `init` would stay random. Name its weights in `init`.",
        )
    if text.init and study.text.tokenizer == "scenes":
        yield (
            ("vilem", "text", "init"),
            "this model needs its own tokenizer. Name that in text.tokenizer.",
        )
    if not vilem.more_data and any(arm.endswith(MORE_DATA_SUFFIX) for arm in arms):
        yield ("vilem", "more_data"), "the grid has an arm with more data. Name that data here."
    yield from caption_problems(("vilem", "more_data"), vilem.more_data, study)
    for index, name in enumerate(vilem.more_data):
        if name in study.pretrain.data:
            yield ("vilem", "more_data", index), f"{name} is in pretrain.data already. Remove one."
    for name, task in study.tasks.items():
        if task.vilem:
            place = ("tasks", name, "vilem")
            size = task.vilem.size or image.size
            yield from _training_problems(place, task.vilem, study)
            if task.vilem.size:
                yield from size_problems(place, size, image.patch)
            if image.frozen and size != image.size:
                yield (
                    (*place, "size"),
                    "a frozen image encoder keeps its image size. Remove `size`.",
                )
