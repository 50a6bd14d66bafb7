"""ViLEM in training: the model with its momentum copy and its queue of negatives.

The keys of the contrastive loss come from the momentum copy and need no gradient. So those of the
whole step are computed first and gathered from all ranks, and every micro-batch meets them all.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskmill.distributed import all_gather
from maskmill.models.api import Images, Texts
from maskmill.models.base import Model
from maskmill.models.packing import Batch
from maskmill.models.vilem.cost import Flops
from maskmill.models.vilem.model import DualEncoder
from maskmill.settings import DualTraining, TrainSettings

TEMPERATURES = (0.001, 0.5)


class Keys(NamedTuple):
    """The step's own first, then the filled part of the queue."""

    embeddings: Tensor  # (2, keys, embedding): of images, and of texts
    images: Tensor  # (keys,)
    states: Tensor | None  # the momentum encoder's, kept if there is one micro-batch


class WithMomentum(Model):
    """examples: how many there are to train on. finetuning: all of an image's captions are right.

    A frozen image encoder's states come from the cache. The encoder is therefore left out of
    `online`, which shares all its other weights with `model`.
    """

    queue: Tensor
    queued_images: Tensor

    def __init__(
        self, model: DualEncoder, examples: int, batch_size: int, finetuning: bool = False
    ) -> None:
        super().__init__(model.heads, model.text, model.images, model.width, 3, "squares")
        self.settings, self.finetuning = model.blueprint.model, finetuning
        self.steps_per_epoch = examples / batch_size
        self._examples, self._whole = examples, [model]  # In a list, it is no submodule.
        self.online = model
        if self.settings.image.frozen:
            self.online = copy.copy(model)
            self.online._modules = model._modules | {"image_encoder": nn.Identity()}
        self.momentum = copy.deepcopy(self.online).requires_grad_(False).eval()
        size = max(0, min(self.settings.queue, examples - batch_size))
        self.register_buffer("queue", torch.zeros(2, size, self.settings.embedding))
        self.register_buffer("queued_images", torch.zeros(size, dtype=torch.long))

    def train(self, mode: bool = True) -> "WithMomentum":
        super().train(mode)
        self.momentum.eval()
        return self

    def trained(self) -> DualEncoder:
        return self._whole[0]

    def embed_texts(self, texts: Texts) -> Tensor:
        return self.online.embed_texts(texts)

    def embed_images(self, images: Images) -> Tensor:
        return self.online.embed_images(images)

    def attention(self, texts: Texts, images: Images) -> Tensor:
        return self.online.attention(texts, images)

    def lr_factor(self, parameter: str, settings: TrainSettings) -> float:
        if isinstance(settings, DualTraining) and "image_encoder." in parameter:
            return settings.image_lr_factor
        return 1.0

    def flops(self, batch: Batch) -> float:
        assert batch.texts is not None
        blueprint, edited = self.online.blueprint, batch.arrays.get("edit_detection")
        tokens, rate = float(batch.texts.ids.shape[1]), 0.0
        if edited:
            tokens = len(edited["words"]) / batch.size + 2
            rate = len(edited["edits"]) / max(1, len(edited["words"]))
        size = self.settings.image.size
        each = Flops(self.settings, size, tokens, blueprint.vocabulary, rate, blueprint.edits)
        return batch.size * each.training(self._examples)

    @torch.no_grad()
    def begin_step(self, batches: list[Batch], alone: bool = False) -> None:
        momentum, first, own = self.momentum, batches[0], []
        keep_states = len(batches) == 1 and momentum.blueprint.edits
        for batch in batches:
            assert batch.images is not None and batch.texts is not None
            states = momentum.encode_images(batch.images.values, patches=keep_states)
            pair = momentum.project_images(states), momentum.embed_texts(batch.texts)
            own.append(torch.stack(pair))
        self._size = len(first.step_images)
        self._queued = first.step * self._size
        every = all_gather(torch.cat(own, dim=1), self._size, alone)
        self.keys = Keys(
            torch.cat([every, self.queue[:, : self._queued]], dim=1),
            torch.cat([first.step_images, self.queued_images[: self._queued]]),
            states if keep_states else None,
        )

    @torch.no_grad()
    def end_step(self) -> None:
        self.online.temperature.clamp_(*TEMPERATURES)
        momentum, online = list(self.momentum.parameters()), list(self.online.parameters())
        torch._foreach_lerp_(momentum, online, 1 - self.settings.momentum)  # type: ignore[arg-type]
        if room := len(self.queued_images):
            newest = torch.arange(max(0, self._size - room), self._size, device=self.queue.device)
            slots = (self._queued + newest) % room
            self.queue[:, slots] = self.keys.embeddings[:, newest]
            self.queued_images[slots] = self.keys.images[newest]
