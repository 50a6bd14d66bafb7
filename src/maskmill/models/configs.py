"""The study keys that follow from a pretrained model's config files. This module loads no torch."""

import json
from typing import Any

import numpy as np

from maskmill.core.errors import InputError

Config = dict[str, Any]
# Each of our keys for a transformer's shape, with its names in transformers' configs.
SHAPE_KEYS = {
    "width": ("hidden_size", "dim"),
    "layers": ("num_hidden_layers", "n_layers"),
    "heads": ("num_attention_heads", "n_heads"),
    "mlp_ratio": ("mlp_ratio",),
}
# A config leaves out what is its class's default. For each kind: the image size, the patch size,
# the most tokens, and the pixels' mean and standard deviation.
_DEFAULTS = {
    "vilt": (384, 32, 40, (0.5,) * 3, (0.5,) * 3),
    "siglip": (224, 16, 64, (0.5,) * 3, (0.5,) * 3),
    "clip": (
        224,
        32,
        77,
        (0.48145466, 0.4578275, 0.40821073),
        (0.26862954, 0.26130258, 0.27577711),
    ),
}
_BASE_SHAPE = {"width": 768, "layers": 12, "heads": 12, "mlp_ratio": 4}
_RESAMPLING = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_LARGEST_EPSILON = 1e-6  # Our ViLT uses this one in its blocks, as the original does.
_MOST_TOKENS = 128  # the limit of text.max_tokens


def shape_of(config: Config) -> dict[str, int]:
    """Return those of `SHAPE_KEYS` that a config states. timm's configs state none."""
    shape = {
        key: config[name] for key, names in SHAPE_KEYS.items() for name in names if name in config
    }
    hidden = config.get("intermediate_size") or config.get("hidden_dim")
    return shape | {"mlp_ratio": hidden // shape["width"]} if hidden and "width" in shape else shape


def _sides(size: object) -> set[object]:
    """Return the lengths in an image processor's `size` or `crop_size`, in any of its forms."""
    if isinstance(size, dict):
        return {size.get(key) for key in ("shortest_edge", "height", "width")} - {None}
    return {size} - {None}


def _normalisation(kind: str, processor: Config) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation that do the processor's work on pixels from 0 to 1."""
    *_, mean, std = _DEFAULTS[kind]
    given = processor.get("image_mean", mean), processor.get("image_std", std)
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    means, stds = (
        (np.broadcast_to(each, 3) / round(255 * scale, 9)).tolist()
        for each in (given if processor.get("do_normalize", True) else (0, 1))
    )
    return means, stds


def checkpoint_keys(name: str, config: Config, processor: Config) -> dict[str, Any]:
    """Return, by dotted key, the settings that the checkpoint `name` decides.

    processor: the settings of its image processor, which may be empty.
    """
    kind = config.get("model_type")
    if kind not in _DEFAULTS:
        raise InputError(
            f"this is a {kind or 'timm'} model. Name a ViLT, a CLIP or a SigLIP in transformers' "
            "layout. For one encoder, use model.init or model.text_init."
        )
    size, patch, tokens, *_ = _DEFAULTS[kind]
    image, text = (config.get(f"{tower}_config") or config for tower in ("vision", "text"))
    size, patch = image.get("image_size", size), image.get("patch_size", patch)
    # SigLIP's texts are stored with a first token, which the model then takes off.
    tokens = text.get("max_position_embeddings", tokens) + (kind == "siglip")
    mean, std = _normalisation(kind, processor)
    resample = _RESAMPLING.get(processor.get("resample", 3))
    is_vilt = kind == "vilt"
    divisor = processor.get("size_divisor", patch) if is_vilt else patch
    stretches = isinstance(processor.get("size"), dict) and "height" in processor["size"]
    crops = kind == "clip" and not stretches
    unusual = {
        "size": (_sides(processor.get("size")) | _sides(processor.get("crop_size"))) - {size},
        "do_resize": not processor.get("do_resize", True),
        "do_center_crop": crops and not processor.get("do_center_crop", True),
        "resample": not resample or (is_vilt and resample != "bicubic"),
        "image_mean, image_std or rescale_factor": is_vilt and {*mean, *std} != {0.5},
        "size_divisor": divisor % patch,
        "hidden_act": is_vilt and config.get("hidden_act", "gelu") != "gelu",
        "qkv_bias": is_vilt and not config.get("qkv_bias", True),
        "layer_norm_eps": is_vilt and config.get("layer_norm_eps", 0) > _LARGEST_EPSILON,
    }
    if keys := [key for key in unusual if unusual[key]]:
        raise InputError(
            f"maskmill cannot follow the {' and '.join(keys)} in this checkpoint's config files, "
            f"so its scores would be wrong. Name a {kind} with the usual settings, whose image "
            f"processor resizes to the model's {size} pixels."
        )
    decided = {
        "family": "vilt" if is_vilt else "clip",
        "model.init": None,
        "model.text_init": None,
        "images.backbone": None,
        "images.size": size,
        "images.patch": patch,
        "images.divisor": None if divisor == patch else divisor,
        "images.crop": crops,
        "images.resample": resample,
        "text.tokenizer": name,
        "text.max_tokens": min(tokens, _MOST_TOKENS),
    }
    if is_vilt:
        return decided | {f"model.{key}": n for key, n in (_BASE_SHAPE | shape_of(config)).items()}
    options = {"config": json.dumps(config, sort_keys=True), "mean": mean, "std": std}
    return decided | {f"model.options.{key}": value for key, value in options.items()}
