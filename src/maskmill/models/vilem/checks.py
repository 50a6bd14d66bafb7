"""What a study that uses ViLEM must get right."""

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


def _training(place: Place, settings: VilemPretrainSection, study: Study) -> Problems:
    yield from training_problems(place, settings, study)
    if settings.augment and study.vilem and study.vilem.image.frozen:
        yield (*place, "augment"), "a frozen encoder's states are computed once. Set it to false."


def problems(study: Study, arms: list[str]) -> Problems:
    if not (vilem := study.vilem):
        yield ("vilem",), "ViLEM and `rerank` need this section. Extend a shipped study, or add it."
        return
    image, text = vilem.image, vilem.text
    yield from heads_problems(("vilem", "image"), image.width, image.heads)
    yield from heads_problems(("vilem", "text"), text.width, text.heads)
    yield from size_problems(("vilem", "image"), image.size, image.patch)
    yield from _training(("vilem", "pretrain"), vilem.pretrain, study)
    yield from snapshot_problems(study, vilem.pretrain.steps) if arms else ()
    if len(vilem.depths) > text.layers:
        yield ("vilem", "fusion_layers"), f"the text has {text.layers} layers. Use no more."
    if vilem.raw_states and image.width != text.width:
        yield ("vilem", "raw_states"), "the two encoders differ in width. Set it to false."
    if image.frozen and not image.init:
        yield ("vilem", "image", "frozen"), "it would stay random. Name its weights in `init`."
    if text.init and study.text.tokenizer == "scenes":
        yield ("vilem", "text", "init"), "it needs its own vocabulary. Name it in text.tokenizer."
    if not vilem.more_data and any(arm.endswith(MORE_DATA_SUFFIX) for arm in arms):
        yield ("vilem", "more_data"), "the grid has an arm with more data. Name that data here."
    yield from caption_problems(("vilem", "more_data"), vilem.more_data, study)
    for n, name in enumerate(vilem.more_data):
        if name in study.pretrain.data:
            yield ("vilem", "more_data", n), f"{name} is in pretrain.data already. Remove one."
    for name, task in study.tasks.items():
        if task.vilem:
            place, size = ("tasks", name, "vilem"), task.vilem.size or image.size
            yield from _training(place, task.vilem, study)
            yield from size_problems(place, size, image.patch) if task.vilem.size else ()
            if image.frozen and size != image.size:
                yield (*place, "size"), "a frozen encoder keeps its size. Remove this."
