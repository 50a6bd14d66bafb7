"""Initialise ViLT's image embedding and transformer from a pretrained ViT."""

import math
import re
from pathlib import Path

import torch

from maskmill.core.errors import InputError
from maskmill.core.tensors import State, load_strictly, read_safetensors
from maskmill.data.fetch.hub import read_config
from maskmill.models.vilt.encoder import resize_positions
from maskmill.models.vilt.model import Vilt
from maskmill.models.vilt.names import from_transformers

# Tensors to ignore: the ImageNet classifier, the pooler that feeds it, and the mask token. Any
# other tensor that is left over is an error.
_UNUSED = ("head.", "classifier.", "pooler.", "embeddings.mask_token")


def _read(folder: Path, key: str) -> tuple[State, int]:
    """Return all of a ViT's tensors under timm's names, and its number of attention heads."""
    config = read_config(folder)
    if config.get("model_type") in ("vit", "dinov2"):
        state = from_transformers(read_safetensors(folder / "model.safetensors")[0], folder)
        renamed = {}
        for name, tensor in state.items():
            timm_name = re.sub(r"layer_scale(\d)\.lambda1", r"ls\1.gamma", name)
            renamed[timm_name.removeprefix("transformer.")] = tensor
        return renamed, config["num_attention_heads"]
    if str(config.get("architecture")).startswith(("vit_", "deit_")):
        import timm

        # timm's loader silently resamples weights that do not fit, so it only gives the head count.
        heads = timm.create_model(f"local-dir:{folder}").blocks[0].attn.num_heads
        return read_safetensors(folder / "model.safetensors")[0], heads
    raise InputError(
        f"{folder}: {key} must name a ViT in timm's or transformers' layout, "
        "such as google/vit-base-patch32-384."
    )


def read_vit(folder: Path, key: str) -> tuple[State, int]:
    """Return a ViT's encoder weights under timm's names, and its number of attention heads.

    key: the study's key that names this ViT, for error messages.
    """
    state, heads = _read(folder, key)
    return {name: tensor for name, tensor in state.items() if not name.startswith(_UNUSED)}, heads


def load_vit(model: Vilt, folder: Path) -> None:
    """Fill `model.transformer` from a hub model's folder. Positions are resized if need be."""
    state, heads = read_vit(folder, "model.init")
    if heads != model.blueprint.model.heads:
        raise InputError(f"{folder}: this ViT has {heads} heads. Set model.heads to {heads}.")
    if "pos_embed" in state:
        class_position, patch_positions = state["pos_embed"].split(
            [1, state["pos_embed"].shape[1] - 1], dim=1
        )
        side = math.isqrt(patch_positions.shape[1])
        grid = model.transformer.grid
        if side**2 == patch_positions.shape[1] and side != grid:
            resized = resize_positions(patch_positions[0], (grid, grid))
            state["pos_embed"] = torch.cat([class_position, resized[None]], dim=1)
    load_strictly(model.transformer, state, folder)
