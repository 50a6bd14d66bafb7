"""Build ViLEM's dual encoder, from a pretrained ViT and BERT if the study names them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from numpy.typing import NDArray
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from maskmill.core.errors import InputError
from maskmill.core.settings import from_plain
from maskmill.core.tensors import State, load_strictly
from maskmill.data.fetch.hub import read_config
from maskmill.data.images.squares import to_squares
from maskmill.data.text.bert import load_bert
from maskmill.models.api import TEXT_OBJECTIVES, Setup
from maskmill.models.vilem.model import DualEncoder, ImageEncoder, VilemBlueprint, resized_positions
from maskmill.models.vilem.settings import ImageEncoderSettings, VilemSettings
from maskmill.models.vilt.vit import read_vit


def _require_heads(folder: Path, pretrained: int, configured: int, encoder: str) -> None:
    """Raise if the numbers of attention heads differ. `encoder` is "image" or "text"."""
    if pretrained != configured:
        raise InputError(
            f"{folder}: this model has {pretrained} heads. "
            f"Set vilem.{encoder}.heads to {pretrained}."
        )


def pretrained_image_encoder(
    image: ImageEncoderSettings, depths: tuple[int, ...], models: Path, raw: bool = False
) -> tuple[ImageEncoder, bool]:
    """Load the ViT that `image.init` names from the folder `models`.

    The encoder also gives the states after each block in `depths`. `raw` skips their final norm.
    Return the encoder in evaluation mode, and whether its blocks have LayerScale, as DINOv2's do.
    """
    folder = models / str(image.init)
    vit, heads = read_vit(folder, "vilem.image.init")
    _require_heads(folder, heads, image.heads, "image")
    vit["pos_embed"] = resized_positions(vit["pos_embed"], image.grid)

    config = read_config(folder)
    normalisation = config.get("pretrained_cfg", {})
    if config.get("model_type") == "dinov2":
        normalisation = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    state = {name: torch.tensor(normalisation.get(name, (0.5,) * 3)) for name in ("mean", "std")}

    layer_scale = "blocks.0.ls1.gamma" in vit
    encoder = ImageEncoder(image, depths, layer_scale, raw)
    load_strictly(encoder, state | {f"vit.{name}": value for name, value in vit.items()}, folder)
    return encoder.eval(), layer_scale


def _load_text(model: DualEncoder, folder: Path) -> None:
    """Copy the BERT in `folder` into the text encoder, and any MLM head into the corrector."""
    pretrained, has_head = load_bert(folder, "vilem.text.init", needs_head=False)
    blueprint = model.blueprint
    _require_heads(
        folder, pretrained.config.num_attention_heads, blueprint.model.text.heads, "text"
    )
    state: State = pretrained.bert.state_dict()
    positions = "embeddings.position_embeddings.weight"
    state[positions] = state[positions][: blueprint.text.max_tokens]
    load_strictly(model.bert, state, folder)
    if has_head and blueprint.edits:
        head = pretrained.cls.predictions
        # The correction head is an nn.Sequential, whose layers have numbers in place of names.
        head_state = {
            re.sub("^dense", "0", re.sub("^LayerNorm", "2", name)): tensor
            for name, tensor in head.transform.state_dict().items()
        }
        load_strictly(model.errors.correction, head_state, folder)
        model.errors.correction_bias.data.copy_(head.bias)


def new_model(blueprint: VilemBlueprint, seed: int, models: Path | None) -> DualEncoder:
    """Build a model from `seed`, and load its pretrained parts from the folder `models`, if any."""
    settings = blueprint.model
    encoder = None
    if models and settings.image.init:
        encoder, layer_scale = pretrained_image_encoder(
            settings.image, settings.depths, models, settings.raw_states
        )
        blueprint = replace(blueprint, layer_scale=layer_scale)
    elif settings.image.init:  # A trial of `freeze` must find every name that the ViT may have.
        blueprint = replace(blueprint, layer_scale=True)
    model = DualEncoder(blueprint).initialise(seed)
    model.image_encoder = encoder or model.image_encoder
    if models and settings.text.init:
        _load_text(model, models / settings.text.init)
    return model


def build(setup: Setup[VilemSettings]) -> DualEncoder:
    """Build a new model for a run, with only the layers that its objectives train."""
    edits = any(name in setup.objectives for name in TEXT_OBJECTIVES)
    blueprint = VilemBlueprint(setup.settings, setup.text, setup.vocabulary, edits)
    if edits and "edit_detection" not in setup.objectives:
        blueprint = replace(blueprint, detects=False)
    return new_model(blueprint, setup.seed, setup.models)


def restore(blueprint: dict[str, object], _family: object) -> DualEncoder:
    """Rebuild a model from the blueprint in a weights file. The caller loads the weights."""
    return DualEncoder(from_plain(VilemBlueprint, blueprint))


def frozen_encoder(
    image: ImageEncoderSettings,
    depths: tuple[int, ...],
    models: Path,
    raw: bool = False,
    device: str = "cpu",
) -> Callable[[Sequence[Image.Image]], NDArray]:
    """Return the function that fills the cache of a frozen image encoder's states.

    The function maps images to (images, tokens, width) in fp16, as `ImageEncoder.forward` lays them
    out.
    """
    encoder = pretrained_image_encoder(image, depths, models, raw)[0].to(device)

    @torch.inference_mode()
    def states(images: Sequence[Image.Image]) -> NDArray:
        squares = torch.from_numpy(to_squares(images, image.size)).to(device)
        return encoder(squares).half().cpu().numpy()

    return states
