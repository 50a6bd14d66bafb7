"""How a run selects tokens to corrupt, and which extra inputs a user's strategy is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.core import distributed
from maskmill.core.plugins import Plugin
from maskmill.masking import Captions, Draws, select
from maskmill.masking.corpus import CorpusCounts
from maskmill.masking.plugin import BoundStrategy
from maskmill.models.api import Images, Texts
from maskmill.models.base import Model
from maskmill.models.packing import pad_images, pad_texts, to_device

# A strategy that looks at images or at the model gets this many captions at a time. The number is
# fixed, so that what the strategy sees does not depend on the world size or the micro-batch size.
_CAPTIONS_PER_BLOCK = 32
LoadImages = Callable[[slice], list[NDArray]]  # rows of the global batch -> their images


@dataclass(frozen=True)
class CurrentModel:
    """A strategy's `model` argument: the model as it is before this step, in evaluation mode."""

    module: Model
    texts: Texts  # the clean captions, on the model's device
    images: Images  # each caption's own image

    def attention(self) -> NDArray[np.float32]:
        """Return (captions, tokens): how much [CLS] attends to each token in the last layer."""
        return self.module.attention(self.texts, self.images).float().cpu().numpy()


@dataclass(frozen=True)
class Masking:
    """A masking strategy and its rate. The last three fields are for a user's own strategy."""

    strategy: str | Plugin
    rate: float  # from 0 to 1
    matched: bool = False  # Use the strategy's `_matched` form, which meets the rate exactly.
    final_rate: float | None = None  # If set, the rate moves linearly to this by the last step.
    keywords: tuple[str, ...] = ()  # which of step, steps, corpus, images and model it asks for
    options: Mapping[str, object] = field(default_factory=dict)  # from pretrain.strategy_options
    corpus: CorpusCounts | None = None

    @property
    def has_masks(self) -> bool:
        """Whether the rate is above 0 at any step."""
        return bool(self.rate or self.final_rate)

    @property
    def runs_beside_model(self) -> bool:
        """Whether the strategy looks at images or at the model.

        If so, batches are built in the training process, and the ranks share the masking work.
        """
        return bool({"images", "model"} & set(self.keywords))

    def rate_at(self, step: int, steps: int) -> float:
        """Return the masking rate at `step` of a run that has `steps` steps."""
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
        """Return (captions, tokens), True at the tokens that the strategy selects.

        `load_images` and `model` are needed only if `runs_beside_model`. Every rank must then make
        this call, unless `alone` says that the other ranks take no part.
        """
        rate = self.rate_at(step, steps)
        if isinstance(self.strategy, str):
            return select(captions, self.strategy, rate, draws, self.matched)
        plugin = self.strategy
        available: dict[str, object] = {"step": step, "steps": steps, "corpus": self.corpus}

        def run_plugin(
            block: Captions, block_draws: Draws, extra: dict[str, object]
        ) -> NDArray[np.bool_]:
            offered = available | extra
            arguments = {key: offered[key] for key in self.keywords} | {**self.options}
            return select(block, BoundStrategy(plugin, arguments), rate, block_draws, self.matched)

        if not self.runs_beside_model:
            return run_plugin(captions, draws, {})
        assert load_images is not None and model is not None
        starts = range(0, len(draws.keys), _CAPTIONS_PER_BLOCK)
        blocks = [slice(start, start + _CAPTIONS_PER_BLOCK) for start in starts]
        local_blocks = blocks if alone else blocks[distributed.rank() :: distributed.world_size()]
        selected = np.zeros(captions.word_ids.shape, bool)
        was_training = model.training
        # Autocast would cache the weights that it casts here, without gradients, and training would
        # then reuse them.
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            model.eval()
            for rows in local_blocks:
                images = load_images(rows)
                block = captions[rows]
                current = _current_model(model, block, images)
                extra = {"images": [image.copy() for image in images], "model": current}
                selected[rows] = run_plugin(block, draws[rows], extra)
        model.train(was_training)
        return selected if alone else np.any(distributed.all_gather_objects(selected), axis=0)

    def without_schedule(self) -> "Masking":
        """Return a copy that keeps `rate` at every step, for probing a trained model."""
        return replace(self, final_rate=None)


def _current_model(model: Model, captions: Captions, images: list[NDArray]) -> CurrentModel:
    assert captions.token_ids is not None
    lengths = captions.maskable.sum(axis=1) + 2  # with [CLS] and [SEP]
    # One extra length, whose mask row is dropped again, stops `pad_texts` from trimming the
    # padding. The model's outputs then have the same shape as the strategy's `captions`.
    texts = pad_texts(captions.token_ids, np.append(lengths, captions.token_ids.shape[1]))
    texts = Texts(texts.ids, texts.mask[:-1])
    padded = pad_images(images, model.image_form)
    return CurrentModel(model, to_device(texts, model.device), to_device(padded, model.device))
