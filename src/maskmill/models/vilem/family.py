"""The `Family` that describes ViLEM, and its arms. This module loads no torch."""

from maskmill.core.settings import ImageSettings, TextSettings
from maskmill.models.api import MORE_DATA_SUFFIX, Family, Faults
from maskmill.models.shapes import heads_faults, size_faults, tokenizer_faults
from maskmill.models.vilem.settings import VilemSettings

_ARMS = {
    "vilem": {},
    "vilem_no_function_words": {"function_words": False},
    "vilem_no_synonyms": {"synonyms": False},
    "vilem_baseline": None,
}

VILEM = Family(
    build="maskmill.models.vilem.build:build",
    objectives={"contrastive": 1.0, "edit_detection": 1.0},
    settings=VilemSettings,
    offers=("embed", "encode_patches"),
    image_form="squares",
    schedule="cosine",
    weights_format="dual_weights",
    restore="maskmill.models.vilem.build:restore",
    objective_overrides={
        "contrastive": "maskmill.objectives.vilem:MomentumContrastive",
        "edit_detection": "maskmill.objectives.vilem:TwoPathEditDetection",
        "mlm": "maskmill.objectives.vilem:TwoPathMaskedWords",
    },
    check="maskmill.models.vilem.family:check",
    in_training="maskmill.models.vilem.momentum:WithMomentum",
    section="vilem",
    arms=_ARMS | {name + MORE_DATA_SUFFIX: options for name, options in _ARMS.items()},
)


def check(settings: VilemSettings, _images: ImageSettings, text: TextSettings) -> Faults:
    """Yield the faults of a study's `vilem` section."""
    image = settings.image
    layers = settings.text.layers
    yield from heads_faults(("vilem", "image"), image.width, image.heads)
    yield from heads_faults(("vilem", "text"), settings.text.width, settings.text.heads)
    yield from size_faults(("vilem", "image"), image.size, image.patch)
    yield from tokenizer_faults(("vilem", "text", "init"), settings.text.init, text)
    if len(settings.depths) > layers:
        message = f"the text encoder has {layers} layers. Use {layers} or fewer."
        yield ("vilem", "fusion_layers"), message
    if settings.raw_states and image.width != settings.text.width:
        message = "the two encoders differ in width. Set `raw_states` to false."
        yield ("vilem", "raw_states"), message
    if image.frozen and not image.init:
        message = "a frozen encoder without `init` would stay random. Name its weights in `init`."
        yield ("vilem", "image", "frozen"), message
