"""Formulas for ViLEM's FLOPs and number of parameters."""

from maskmill.models.flops import block_flops
from maskmill.models.vilem.settings import VilemSettings


class Flops:
    """The FLOPs of one example. The attributes `image` and `text` are each encoder's forward pass.

    side: the side of the square image, in pixels.
    tokens: the length of the caption.
    rate: the share of the caption's tokens that are edited.
    edits: whether the model is trained to detect edits.
    """

    def __init__(
        self,
        model: VilemSettings,
        side: int,
        tokens: float,
        vocabulary: int,
        rate: float,
        edits: bool,
    ) -> None:
        image = model.image
        text = model.text
        self._model = model
        self._edits = edits
        patches = (side // image.patch) ** 2
        embedding = 6 * patches * image.patch**2 * image.width
        self.image = image.layers * block_flops(image, patches + 1) + embedding
        self.text = text.layers * block_flops(text, tokens)
        cross_attention = 4 * text.width * (tokens * text.width + patches * (image.width + tokens))
        heads = 2 * text.width * tokens * (text.width + rate * (text.width + vocabulary))
        # One forward pass of the edited text on the local path, and one on the global path.
        self._both_paths = (
            len(model.depths) * (2 * block_flops(text, tokens) + cross_attention) + 2 * heads
        )

    def training(self, examples: int) -> float:
        """Return the FLOPs of training on one example, in a training set of `examples`.

        A trained part costs three forward passes, and its momentum copy one. The pass that trains
        the image encoder through the momentum copy's frozen text weights costs two.
        """
        frozen = self._model.image.frozen
        total = 4 * (self.text + (0 if frozen else self.image))
        total += 12 * self._model.embedding * min(self._model.queue, examples)
        if self._edits:
            total += (3 if frozen else 5) * self._both_paths
        return total


def parameters(model: VilemSettings, vocabulary: int, edits: bool) -> float:
    """Estimate the number of parameters, from the blocks, cross-attention and word embeddings."""
    image = model.image
    text = model.text
    blocks = sum(
        encoder.layers * (4 + 2 * encoder.mlp_ratio) * encoder.width**2 for encoder in (image, text)
    )
    cross_attention = (
        len(model.depths) * 2 * text.width * (text.width + image.width) if edits else 0
    )
    return blocks + cross_attention + vocabulary * text.width
