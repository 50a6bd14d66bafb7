"""ViLT's arithmetic and size."""

from maskmill.planning.flops import PassCosts, Shape, block_flops
from maskmill.settings import ModelSettings


def pass_costs(model: ModelSettings, shape: Shape) -> PassCosts:
    def forward(tokens: float) -> float:
        return model.layers * block_flops(model, tokens)

    width = model.width
    blocks = model.layers * (4 + 2 * model.mlp_ratio) * width**2
    return PassCosts(
        pair=forward(shape.tokens + shape.patches + 1),
        text=forward(shape.tokens + 1),
        image=forward(shape.patches + 1),
        per_patch=2 * shape.patch_width * width,
        width=width,
        parameters=blocks + (shape.vocabulary + shape.patch_width) * width + 2 * width**2,
        # The last block does next to nothing when only [CLS] is read.
        scored_pair=forward(shape.tokens + shape.patches + 1)
        * max(1, model.layers - 1)
        / model.layers,
    )
