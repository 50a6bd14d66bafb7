"""ViLEM's arithmetic and size."""

from maskmill.study.flops import block_flops
from maskmill.study.recipes import VilemRecipe


class Flops:
    """Of one example, whose image has this `side`."""

    def __init__(self, run: VilemRecipe, side: int, tokens: float, vocabulary: int) -> None:
        image, text, self._run = run.model.image, run.model.text, run
        patches = (side // image.patch) ** 2
        embedding = 6 * patches * image.patch**2 * image.width
        self.image = image.layers * block_flops(image, patches + 1) + embedding
        self.text = text.layers * block_flops(text, tokens)
        cross = 4 * text.width * (tokens * text.width + patches * (image.width + tokens))
        heads = 2 * text.width * tokens * (text.width + run.rate * (text.width + vocabulary))
        self._both_paths = (
            len(run.model.depths) * (2 * block_flops(text, tokens) + cross) + 2 * heads
        )

    def training(self, examples: int) -> float:
        """A trained part costs three passes, and its momentum copy one. The pass that teaches the
        image encoder through frozen text weights costs two."""
        model = self._run.model
        total = 4 * (self.text + self.image * (not model.image.frozen))
        total += 12 * model.embedding * min(model.queue, examples)
        return total + bool(self._run.editing) * (3 if model.image.frozen else 5) * self._both_paths


def parameters(run: VilemRecipe, vocabulary: int) -> float:
    image, text = run.model.image, run.model.text
    blocks = sum(e.layers * (4 + 2 * e.mlp_ratio) * e.width**2 for e in (image, text))
    cross = bool(run.editing) * len(run.model.depths) * 2 * text.width * (text.width + image.width)
    return blocks + cross + vocabulary * text.width
