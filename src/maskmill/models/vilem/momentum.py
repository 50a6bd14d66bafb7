"""ViLEM in training: the model with its momentum copy and its queue of negatives.

The keys of the contrastive loss come from the momentum copy and need no gradient. So the keys of
the whole step are computed first and gathered from all ranks, and every micro-batch is compared
with all of them.
"""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from maskmill.core.distributed import all_gather, world_size
from maskmill.models.api import Images, Texts
from maskmill.models.base import Model
from maskmill.models.packing import Batch
from maskmill.models.vilem.model import DualEncoder

TEMPERATURE_RANGE = (0.001, 0.5)  # the learned temperature is clamped to this range


class Keys(NamedTuple):
    """The momentum copy's embeddings: the step's examples, then the filled part of the queue."""

    embeddings: Tensor  # (2, keys, embedding): of images, and of texts
    images: Tensor  # (keys,): each key's image number
    # The momentum image encoder's states, kept for edit detection if there is one micro-batch.
    states: Tensor | None


class WithMomentum(Model):
    """The `online` model that the optimiser trains, its `momentum` copy, and the queue.

    A frozen image encoder's states come from the cache. The encoder is therefore left out of
    `online`, which shares all its other weights with `model`.

    examples: the size of the training set.
    finetuning: if true, all captions of an image count as its positives.
    """

    queue: Tensor  # (2, size, embedding): a ring buffer of earlier steps' image and text keys
    queued_images: Tensor  # (size,): each entry's image number

    def __init__(
        self, model: DualEncoder, examples: int, batch_size: int, finetuning: bool = False
    ) -> None:
        super().__init__(model.heads, model.text, model.images, model.width, 3, "squares")
        self.settings = model.blueprint.model
        self.finetuning = finetuning
        self.steps_per_epoch = examples / batch_size
        self._examples = examples
        # The list keeps torch from registering the model as a submodule.
        self._full_model = [model]
        self.online = model
        if self.settings.image.frozen:
            # deepcopy takes what it finds in its memo as it is.
            shared = {id(part): part for part in (*model.children(), model.temperature)}
            self.online = copy.deepcopy(model, shared | {id(model.image_encoder): nn.Identity()})
        self.momentum = copy.deepcopy(self.online).requires_grad_(False).eval()
        size = max(0, min(self.settings.queue, examples - batch_size))
        self.register_buffer("queue", torch.zeros(2, size, self.settings.embedding))
        self.register_buffer("queued_images", torch.zeros(size, dtype=torch.long))

    def train(self, mode: bool = True) -> "WithMomentum":
        """Set the mode of the online model. The momentum copy stays in evaluation mode."""
        super().train(mode)
        self.momentum.eval()
        return self

    def trained(self) -> DualEncoder:
        return self._full_model[0]

    def embed_texts(self, texts: Texts) -> Tensor:
        return self.online.embed_texts(texts)

    def embed_images(self, images: Images) -> Tensor:
        return self.online.embed_images(images)

    def encode_patches(self, texts: Texts, images: Images) -> Tensor:
        return self.online.encode_patches(texts, images)

    def attention(self, texts: Texts, images: Images) -> Tensor:
        return self.online.attention(texts, images)

    @torch.no_grad()
    def begin_step(self, batches: Iterable[Batch], alone: bool = False) -> None:
        """Embed this rank's examples with the momentum copy, and gather the step's `keys`."""
        momentum = self.momentum
        local_keys = []
        for batch in batches:
            assert batch.images is not None
            is_whole_share = batch.size * world_size() >= len(batch.step_images)
            keep_states = is_whole_share and momentum.blueprint.edits
            states = momentum.encode_images(batch.images.values, keep_states, batch.images)
            image_keys = momentum.project_images(states)
            text_keys = momentum.embed_texts(batch.texts_for("contrastive"))
            local_keys.append(torch.stack([image_keys, text_keys]))
        self._step_size = len(batch.step_images)
        # The number of keys that all earlier steps gave. It may exceed the queue's size.
        self._keys_so_far = batch.step * self._step_size
        step_keys = all_gather(torch.cat(local_keys, dim=1), self._step_size, alone)
        self.keys = Keys(
            torch.cat([step_keys, self.queue[:, : self._keys_so_far]], dim=1),
            torch.cat([batch.step_images, self.queued_images[: self._keys_so_far]]),
            states if keep_states else None,
        )

    @torch.no_grad()
    def end_step(self) -> None:
        """Clamp the temperature, update the momentum copy, and put the step's keys in the queue."""
        self.online.temperature.clamp_(*TEMPERATURE_RANGE)
        momentum = list(self.momentum.parameters())
        online = list(self.online.parameters())
        get_ema_multi_avg_fn(self.settings.momentum)(momentum, online, None)
        capacity = len(self.queued_images)
        if capacity:
            # If the step has more keys than the queue holds, only its last ones are kept.
            first_kept = max(0, self._step_size - capacity)
            kept = torch.arange(first_kept, self._step_size, device=self.queue.device)
            slots = (self._keys_so_far + kept) % capacity
            self.queue[:, slots] = self.keys.embeddings[:, kept]
            self.queued_images[slots] = self.keys.images[kept]
