"""How a run selects tokens, and what it gives a user's strategy to select them with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill import distributed
from maskmill.masking import Captions, Draws, select
from maskmill.masking.corpus import CorpusCounts
from maskmill.masking.editing import Editing
from maskmill.masking.plugin import BoundStrategy
from maskmill.models.api import Images, Texts
from maskmill.models.base import Model
from maskmill.models.packing import pad_images, pad_texts, to_device
from maskmill.plugins import Plugin
from maskmill.settings import CorruptionSettings

# A strategy that looks at images or at the model gets this many captions at a time. It is fixed,
# so that what the strategy sees depends on no rank or micro-batch.
_BLOCK = 32
LoadImages = Callable[[slice], list[NDArray]]


@dataclass(frozen=True)
class CurrentModel:
    """What a strategy gets as `model`: the model as it is before this step, in evaluation mode."""

    module: Model
    texts: Texts  # the clean captions, on the model's device
    images: Images  # their own images

    def attention(self) -> NDArray[np.float32]:
        """Return (captions, tokens): how much [CLS] attends to each token in the last layer."""
        return self.module.attention(self.texts, self.images).float().cpu().numpy()


@dataclass(frozen=True)
class Masking:
    """A strategy at a rate. The last three fields are for a user's own strategy."""

    strategy: str | Plugin
    rate: float
    matched: bool = False
    final_rate: float | None = None
    keywords: tuple[str, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    corpus: CorpusCounts | None = None

    @property
    def has_masks(self) -> bool:
        return bool(self.rate or self.final_rate)

    @property
    def runs_beside_model(self) -> bool:
        """Then a step's batch is made in the training process, and the ranks share the work."""
        return bool({"images", "model"} & set(self.keywords))

    def rate_at(self, step: int, steps: int) -> float:
        if self.final_rate is None:
            return self.rate
        return round(self.rate + step / max(1, steps - 1) * (self.final_rate - self.rate), 9)

    def select(
        self,
        captions: Captions,
        draws: Draws,
        step: int = 0,
        steps: int = 1,
        load_images: LoadImages | None = None,
        model: Model | None = None,
        alone: bool = False,
    ) -> NDArray[np.bool_]:
        """`alone`: the other ranks take no part in this call."""
        rate = self.rate_at(step, steps)
        if isinstance(self.strategy, str):
            return select(captions, self.strategy, rate, draws, self.matched)
        plugin = self.strategy
        available: dict[str, object] = {"step": step, "steps": steps, "corpus": self.corpus}

        def run(given: Captions, own_draws: Draws, more: dict[str, object]) -> NDArray[np.bool_]:
            values = {key: (available | more)[key] for key in self.keywords} | {**self.options}
            return select(given, BoundStrategy(plugin, values), rate, own_draws, self.matched)

        if not self.runs_beside_model:
            return run(captions, draws, {})
        assert load_images is not None and model is not None
        blocks = [slice(n, n + _BLOCK) for n in range(0, len(draws.keys), _BLOCK)]
        mine = blocks if alone else blocks[distributed.rank() :: distributed.world_size()]
        selected = np.zeros(captions.word_ids.shape, bool)
        was_training = model.training
        # Under autocast, weights that were cast here would be kept without their gradient.
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            model.eval()
            for rows in mine:
                images, given = load_images(rows), captions[rows]
                current = _current(model, given, images)
                more = {"images": [image.copy() for image in images], "model": current}
                selected[rows] = run(given, draws[rows], more)
        model.train(was_training)
        return selected if alone else np.any(distributed.all_gather_objects(selected), axis=0)

    def without_schedule(self) -> "Masking":
        """Return the same at the grid's rate throughout, to probe a trained model."""
        return replace(self, final_rate=None)


def _current(model: Model, captions: Captions, images: list[NDArray]) -> CurrentModel:
    assert captions.token_ids is not None
    lengths = captions.maskable.sum(axis=1) + 2
    # The padding is kept, so that results have the shape of the strategy's `captions`.
    texts = pad_texts(captions.token_ids, np.append(lengths, captions.token_ids.shape[1]))
    texts = Texts(texts.ids, texts.mask[:-1])
    padded = pad_images(images, model.image_form)
    return CurrentModel(model, to_device(texts, model.device), to_device(padded, model.device))


@dataclass(frozen=True)
class Corruption:
    """How a run's texts are spoilt.

    masking: selects tokens. Without it, `editing` picks words at its own rate, as ViLEM does.
    shares: what becomes of selected tokens. Without them a run only edits, and logs its edits.
    editing: which words may be edited, and into what.
    """

    masking: Masking | None = None
    shares: CorruptionSettings | None = None
    editing: Editing | None = None
