"""Formulas for ViLT's FLOPs and number of parameters."""

from maskmill.core.settings import ModelSettings
from maskmill.models.flops import PassCosts, Shape, block_flops


def pass_costs(model: ModelSettings, shape: Shape) -> PassCosts:
    """Return the forward FLOPs for an average example of this shape, and the model's size."""

    def forward(tokens: float) -> float:
        return model.layers * block_flops(model, tokens)

    width = model.width
    block_parameters = model.layers * (4 + 2 * model.mlp_ratio) * width**2
    pair = forward(shape.tokens + shape.patches + 1)  # The 1 is the image's class token.
    return PassCosts(
        pair=pair,
        text=forward(shape.tokens + 1),
        image=forward(shape.patches + 1),
        per_patch=2 * shape.patch_width * width,
        width=width,
        parameters=block_parameters + (shape.vocabulary + shape.patch_width) * width + 2 * width**2,
        # The last block does next to nothing when only [CLS] is read.
        scored_pair=pair * max(1, model.layers - 1) / model.layers,
    )
