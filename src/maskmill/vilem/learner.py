"""ViLEM in training: its momentum copy, its queue of negatives, and its losses.

The keys of the contrastive loss come from the momentum copy and need no gradient. So those of the
whole step are computed first and gathered from all ranks, and every micro-batch meets them all.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.data.vilem_batches import VilemBatch
from maskmill.vilem.model import DualEncoder

PATH_WEIGHTS = {"local": 0.8, "global": 0.2}
TEMPERATURES = (0.001, 0.5)


class _Keys(NamedTuple):
    """The step's own first, then the filled part of the queue."""

    embeddings: Tensor  # (2, keys, embedding): of images, and of texts
    images: Tensor  # (keys,)
    states: Tensor | None  # the momentum encoder's, kept if there is one micro-batch


def _gathered(own: Tensor) -> Tensor:
    if not torch.distributed.is_initialized():
        return own
    every = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(every, own)
    return torch.cat(every, dim=1)


def editing_losses(model: DualEncoder, batch: VilemBatch, states: Tensor, local: bool) -> Tensor:
    """(detection, correction), each divided by the step's edits, and 0 if it has none."""
    tokens = model.read(batch.edited_ids, batch.present, states, local).flatten(0, 1)
    right = (batch.edited_ids == batch.ids).flatten()[batch.words].long()
    detection = F.cross_entropy(model.detect(tokens[batch.words]), right, reduction="sum")
    originals = batch.ids.flatten()[batch.edits]
    correction = F.cross_entropy(model.correct(tokens[batch.edits]), originals, reduction="sum")
    return torch.stack([detection, correction]) * (1 / batch.step_edits if batch.step_edits else 0)


class Learner(nn.Module):
    """examples: how many there are to train on. finetuning: all of an image's captions are right.

    A frozen image encoder is set aside until `trained`: its states come from the cache.
    """

    queue: Tensor
    queued_images: Tensor

    def __init__(
        self, model: DualEncoder, examples: int, batch_size: int, finetuning: bool = False
    ) -> None:
        super().__init__()
        self._settings, self._finetuning = model.blueprint.model, finetuning
        self._steps_per_epoch = examples / batch_size
        self._aside = [model.image_encoder] if self._settings.image.frozen else []
        if self._aside:
            model.image_encoder = nn.Identity()
        self.online, self.momentum = model, copy.deepcopy(model).requires_grad_(False).eval()
        size = max(0, min(self._settings.queue, examples - batch_size))
        self.register_buffer("queue", torch.zeros(2, size, self._settings.embedding))
        self.register_buffer("queued_images", torch.zeros(size, dtype=torch.long))

    def train(self, mode: bool = True) -> "Learner":
        super().train(mode)
        self.momentum.eval()
        return self

    def trained(self) -> DualEncoder:
        if self._aside:
            self.online.image_encoder = self._aside.pop()
        return self.online

    @torch.no_grad()
    def begin_step(self, batches: list[VilemBatch], alone: bool = False) -> None:
        """alone: for a trial of memory, repeat these keys in place of the other ranks'."""
        slow, own, first = self.momentum, [], batches[0]
        kept = len(batches) == 1 and slow.blueprint.edits
        for batch in batches:
            states = slow.see(batch.images, patches=kept)
            pair = slow.embed_images(states), slow.embed_texts(batch.ids, batch.present)
            own.append(torch.stack(pair))
        self._size = len(first.step_images)
        self._queued = first.step * self._size
        mine = torch.cat(own, dim=1)
        every = mine.repeat(1, self._size // mine.shape[1], 1) if alone else _gathered(mine)
        self._keys = _Keys(
            torch.cat([every, self.queue[:, : self._queued]], dim=1),
            torch.cat([first.step_images, self.queued_images[: self._queued]]),
            states if kept else None,
        )

    @torch.no_grad()
    def end_step(self) -> None:
        """After the optimiser's update."""
        self.online.temperature.clamp_(*TEMPERATURES)
        slow, fast = list(self.momentum.parameters()), list(self.online.parameters())
        torch._foreach_lerp_(slow, fast, 1 - self._settings.momentum)  # type: ignore[arg-type]
        if room := len(self.queued_images):
            newest = torch.arange(max(0, self._size - room), self._size, device=self.queue.device)
            slots = (self._queued + newest) % room
            self.queue[:, slots] = self._keys.embeddings[:, newest]
            self.queued_images[slots] = self._keys.images[newest]

    def _contrastive(self, batch: VilemBatch, queries: Tensor) -> Tensor:
        """queries: (2, examples, embedding), of images and of texts."""
        keys, temperature = self._keys, self.online.temperature
        own = torch.arange(batch.first, batch.first + len(batch.ids), device=queries.device)
        labels = keys.images
        if not self._finetuning:
            labels = torch.arange(len(labels), device=queries.device)
        truth = F.normalize((labels[own, None] == labels).float(), p=1, dim=1)
        soft = self._settings.distillation * min(1, batch.step / self._steps_per_epoch)
        others = keys.embeddings.flip(0).transpose(1, 2)
        with torch.autocast(queries.device.type, enabled=False):
            guessed = (keys.embeddings[:, own] @ others / temperature.detach()).softmax(dim=2)
            log_p = (queries @ others / temperature).log_softmax(dim=2)
        return -(torch.lerp(truth, guessed, soft) * log_p).sum() / (2 * self._size)

    def losses(self, batch: VilemBatch) -> dict[str, Tensor]:
        """This micro-batch's share of the step's."""
        fast, slow = self.online, self.momentum
        states = fast.see(batch.images, patches=fast.blueprint.edits)
        queries = fast.embed_images(states), fast.embed_texts(batch.ids, batch.present)
        contrastive = self._contrastive(batch, torch.stack(queries))
        if not fast.blueprint.edits:
            return {"loss": contrastive, "contrastive": contrastive}
        slow_states = self._keys.states if self._keys.states is not None else slow.see(batch.images)
        # The second pass teaches the image encoder, through the momentum copy's text weights.
        passes = [(fast, slow_states), (slow, states)][: 1 if self._aside else 2]
        detection, correction = torch.stack(
            [
                weight / len(passes) * editing_losses(model, batch, seen, path == "local")
                for path, weight in PATH_WEIGHTS.items()
                for model, seen in passes
            ]
        ).sum(dim=0)
        parts = {"contrastive": contrastive, "detection": detection, "correction": correction}
        return {"loss": contrastive + detection + correction, **parts}
