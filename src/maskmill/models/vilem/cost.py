"""ViLEM's arithmetic and size."""

from maskmill.models.vilem.settings import VilemSettings
from maskmill.planning.flops import block_flops


class Flops:
    """Of one example, whose image has this `side`. `rate` is the share of its tokens edited."""

    def __init__(
        self,
        model: VilemSettings,
        side: int,
        tokens: float,
        vocabulary: int,
        rate: float,
        edits: bool,
    ) -> None:
        image, text = model.image, model.text
        self._model, self._edits = model, edits
        patches = (side // image.patch) ** 2
        embedding = 6 * patches * image.patch**2 * image.width
        self.image = image.layers * block_flops(image, patches + 1) + embedding
        self.text = text.layers * block_flops(text, tokens)
        cross = 4 * text.width * (tokens * text.width + patches * (image.width + tokens))
        heads = 2 * text.width * tokens * (text.width + rate * (text.width + vocabulary))
        self._both_paths = len(model.depths) * (2 * block_flops(text, tokens) + cross) + 2 * heads

    def training(self, examples: int) -> float:
        """A trained part costs three passes, and its momentum copy one. The pass that teaches the
        image encoder through frozen text weights costs two."""
        frozen = self._model.image.frozen
        total = 4 * (self.text + (0 if frozen else self.image))
        total += 12 * self._model.embedding * min(self._model.queue, examples)
        if self._edits:
            total += (3 if frozen else 5) * self._both_paths
        return total


def parameters(model: VilemSettings, vocabulary: int, edits: bool) -> float:
    image, text = model.image, model.text
    blocks = sum(e.layers * (4 + 2 * e.mlp_ratio) * e.width**2 for e in (image, text))
    cross = len(model.depths) * 2 * text.width * (text.width + image.width) if edits else 0
    return blocks + cross + vocabulary * text.width
