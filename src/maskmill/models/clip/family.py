"""The `Family` of CLIP and SigLIP checkpoints. This module loads no torch."""

from dataclasses import dataclass

from maskmill.core.settings import ImageSettings, TextSettings
from maskmill.models.api import Family, Faults


@dataclass(frozen=True)
class ClipSettings:
    """What `model.checkpoint` brings with it, so that the model can be built without its files."""

    checkpoint: str | None = None
    config: str = ""  # the content of its config.json
    # Both normalise pixels that run from 0 to 1.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @property
    def pretrained(self) -> tuple[str | None, ...]:
        """The names of the networks that the model starts from."""
        return (self.checkpoint,)


CLIP = Family(
    build="maskmill.models.clip.model:Clip",
    objectives={"contrastive": 1.0},
    settings=ClipSettings,
    offers=("embed", "encode_patches"),
    image_form="squares",
    schedule="cosine",
    objective_overrides={"contrastive": "maskmill.models.clip.model:OwnLoss"},
    check="maskmill.models.clip.family:check",
)


def check(settings: ClipSettings, _images: ImageSettings, _text: TextSettings) -> Faults:
    """Yield the faults of a study's `model` section."""
    if not (settings.checkpoint and settings.config):
        fix = "Name a CLIP or a SigLIP here, or set `family` to another"
        yield ("model", "checkpoint"), f"the family clip starts from a checkpoint. {fix}."
