"""Building a dual encoder: from a pretrained ViT and BERT where the study names them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from numpy.typing import NDArray
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from maskmill.data.fetch.hub import read_config
from maskmill.data.images.squares import to_squares
from maskmill.data.text.bert import load_bert
from maskmill.errors import InputError
from maskmill.models.api import Setup
from maskmill.models.vilem.model import Blueprint, DualEncoder, ImageEncoder, resized_positions
from maskmill.models.vilem.settings import ImageEncoderSettings, VilemSettings
from maskmill.models.vilt.vit import read_vit
from maskmill.settings import from_plain
from maskmill.tensors import State, load_strictly


def _require_heads(folder: Path, theirs: int, ours: int, side: str) -> None:
    if theirs != ours:
        raise InputError(f"{folder}: it has {theirs} heads. Set vilem.{side}.heads to {theirs}.")


def pretrained_image_encoder(
    image: ImageEncoderSettings, depths: tuple[int, ...], models: Path, raw: bool = False
) -> tuple[ImageEncoder, bool]:
    """The encoder, and whether its blocks have DINOv2's scales."""
    vit, heads = read_vit(folder := models / str(image.init), "vilem.image.init")
    _require_heads(folder, heads, image.heads, "image")
    vit["pos_embed"] = resized_positions(vit["pos_embed"], image.grid)
    config = read_config(folder)
    known = config.get("pretrained_cfg", {})
    if config.get("model_type") == "dinov2":
        known = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    state = {name: torch.tensor(known.get(name, (0.5,) * 3)) for name in ("mean", "std")}
    encoder = ImageEncoder(image, depths, layer_scale := "blocks.0.ls1.gamma" in vit, raw)
    load_strictly(encoder, state | {f"vit.{name}": value for name, value in vit.items()}, folder)
    return encoder.eval(), layer_scale


def _load_text(model: DualEncoder, folder: Path) -> None:
    theirs, has_head = load_bert(folder, "vilem.text.init", needs_head=False)
    blueprint = model.blueprint
    _require_heads(folder, theirs.config.num_attention_heads, blueprint.model.text.heads, "text")
    state: State = theirs.bert.state_dict()
    positions = "embeddings.position_embeddings.weight"
    state[positions] = state[positions][: blueprint.text.max_tokens]
    load_strictly(model.bert, state, folder)
    if has_head and blueprint.edits:
        head = theirs.cls.predictions
        named = head.transform.state_dict().items()
        state = {re.sub("^dense", "0", re.sub("^LayerNorm", "2", k)): v for k, v in named}
        load_strictly(model.errors.correction, state, folder)
        model.errors.correction_bias.data.copy_(head.bias)


def new_model(blueprint: Blueprint, seed: int, models: Path | None) -> DualEncoder:
    settings, encoder = blueprint.model, None
    if models and settings.image.init:
        encoder, layer_scale = pretrained_image_encoder(
            settings.image, settings.depths, models, settings.raw_states
        )
        blueprint = replace(blueprint, layer_scale=layer_scale)
    model = DualEncoder(blueprint).initialise(seed)
    model.image_encoder = encoder or model.image_encoder
    if models and settings.text.init:
        _load_text(model, models / settings.text.init)
    return model


def build(setup: Setup[VilemSettings]) -> DualEncoder:
    edits = "edit_detection" in setup.objectives
    blueprint = Blueprint(setup.settings, setup.text, setup.vocabulary, edits)
    return new_model(blueprint, setup.seed, setup.models)


def restore(blueprint: dict[str, object], _family: object) -> DualEncoder:
    return DualEncoder(from_plain(Blueprint, blueprint))


def frozen_encoder(
    image: ImageEncoderSettings, depths: tuple[int, ...], models: Path, raw: bool = False
) -> Callable[[Sequence[Image.Image]], NDArray]:
    """Return the function that gives the states which a frozen image encoder's cache holds."""
    encoder, _ = pretrained_image_encoder(image, depths, models, raw)

    @torch.inference_mode()
    def states(images: Sequence[Image.Image]) -> NDArray:
        return encoder(torch.from_numpy(to_squares(images, image.size))).half().numpy()

    return states
