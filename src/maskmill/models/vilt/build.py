"""Build a ViLT: a new one for a run, or an empty one to load a weights file into."""

from maskmill.core.settings import ModelSettings, from_plain
from maskmill.models.api import Setup
from maskmill.models.vilt.importing import load_checkpoint
from maskmill.models.vilt.model import Vilt, ViltBlueprint
from maskmill.models.vilt.text_init import load_text_model
from maskmill.models.vilt.vit import load_vit


def build(setup: Setup[ModelSettings]) -> Vilt:
    """Build a new model, and load any pretrained model that its settings name."""
    settings = setup.settings
    blueprint = ViltBlueprint(
        settings, setup.images, setup.text, setup.vocabulary, setup.patch_width, setup.heads
    )
    model = Vilt(blueprint).initialise(setup.seed)
    if setup.models and settings.init:
        load_vit(model, setup.models / settings.init)
    if setup.models and settings.text_init:
        load_text_model(model, setup.models / settings.text_init)
    if setup.models and settings.checkpoint:
        load_checkpoint(model, setup.models / settings.checkpoint)
    return model


def restore(blueprint: dict[str, object], _family: object) -> Vilt:
    """Rebuild a model from the blueprint in a weights file. The caller loads the weights."""
    return Vilt(from_plain(ViltBlueprint, blueprint))
