"""Measure the FLOPs of a model's passes, for a family that has no formulas for them."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from maskmill.core.plugins import Plugin, user_errors
from maskmill.models.adapter import build_model
from maskmill.models.api import Heads, Setup
from maskmill.models.families import load_family
from maskmill.models.flops import PassCosts, Shape
from maskmill.models.packing import pack_examples, pad_images, pad_texts

_EXAMPLES = 2  # Batch normalisation refuses a batch of one example.


def count_flops(work: Callable[[], object]) -> float:
    """Call `work`, and return the FLOPs that it took."""
    # Torch counts attention only when it is written out as matrix products.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def measure_pass_costs(source: str | Plugin, settings: object, shape: Shape) -> PassCosts:
    """Return the forward FLOPs per example, measured on all-zero inputs of this shape.

    The measurement needs no data, and no pretrained weights.
    """
    abilities = load_family(source).abilities
    heads = Heads(embed="embed" in abilities)
    setup = Setup(settings, shape.vocabulary, shape.patch_width, shape.text, shape.images, heads)
    lengths = np.full(_EXAMPLES, min(shape.text.max_tokens, round(shape.tokens)))
    ids = np.zeros((_EXAMPLES, lengths[0]), np.int64)
    dtype = np.float16 if shape.images.backbone else np.uint8
    # With gradients off, torch may take a fast path whose FLOPs it does not count.
    with user_errors(str(source)), torch.enable_grad():
        model = build_model(source, setup)
        image = np.zeros((1, round(shape.patches), shape.patch_width), dtype)
        if model.image_form == "squares":
            image = np.zeros((shape.images.size, shape.images.size, 3), np.uint8)
        images = [image] * _EXAMPLES
        pair_flops = text_flops = image_flops = 0.0
        if "fuse" in abilities:
            pair_flops = text_flops = count_flops(
                lambda: model(pack_examples(ids, lengths, images))
            )
        if "embed" in abilities:
            text_flops = count_flops(lambda: model.embed_texts(pad_texts(ids, lengths)))
            image_flops = count_flops(
                lambda: model.embed_images(pad_images(images, model.image_form))
            )
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return PassCosts(
        pair_flops / _EXAMPLES,
        text_flops / _EXAMPLES,
        image_flops / _EXAMPLES,
        0,
        model.width,
        parameters,
    )
