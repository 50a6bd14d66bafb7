"""A model with its objectives: from a micro-batch to its share of the step's losses."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from maskmill import distributed
from maskmill.errors import InputError
from maskmill.models.base import Model
from maskmill.models.packing import Batch, pad_packed
from maskmill.objectives.api import Output, Outputs, OverEmbeddings, PerExample
from maskmill.tensors import State

_OBJECTIVES = "objectives."
# The columns of curves.csv that the loop fills.
_TAKEN_COLUMNS = {"step", "stop", "gradient_norm", "lr", "seconds", "realised_rate", "empty_share"}


class Learner(nn.Module):
    """The shares of a step's micro-batches, over all ranks, add up to its losses and gradients.

    A loss over embeddings needs all of the step's at once. If they do not fit in one micro-batch,
    they are computed first, and the loss's gradient with respect to each is cached. Each
    micro-batch then computes its own again, and passes that gradient on (Gao et al., 2021).
    """

    def __init__(
        self, model: Model, objectives: Mapping[str, nn.Module], weights: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.model = model
        self.objectives = nn.ModuleList(objectives.values())
        self._named, self._weights = dict(objectives), dict(weights)
        self._seeds: dict[int, int] = {}
        # The step's embeddings and their gradients, each of shape (2, examples, embedding).
        self._cached: tuple[Tensor, Tensor] | None = None

    @property
    def _over_embeddings(self) -> dict[str, OverEmbeddings]:
        return {n: each for n, each in self._named.items() if isinstance(each, OverEmbeddings)}

    def checkpoint(self) -> State:
        """The model's tensors keep their own names."""
        return self.model.state_dict() | self.objectives.state_dict(prefix=_OBJECTIVES)

    def split_checkpoint(self, state: State) -> Iterator[tuple[nn.Module, State]]:
        """Yield each part with its tensors in a checkpoint."""
        yield self.model, {n: t for n, t in state.items() if not n.startswith(_OBJECTIVES)}
        own = {
            n.removeprefix(_OBJECTIVES): t for n, t in state.items() if n.startswith(_OBJECTIVES)
        }
        yield self.objectives, own

    def begin_step(self, batches: list[Batch], seeds: Sequence[int], alone: bool = False) -> None:
        """`seeds` are for each micro-batch's dropout. `alone`: do not wait for other ranks."""
        self._seeds = {batch.first: seed for batch, seed in zip(batches, seeds, strict=True)}
        self.model.begin_step(batches, alone)
        self._cached, total = None, len(batches[0].step_images)
        if self._over_embeddings and batches[0].size < total:
            # With gradients on, a model takes the same path, and drops the same units, as later.
            own = torch.cat([self._embed(batch).detach() for batch in batches], dim=1)
            embeddings = distributed.all_gather(own, total, alone).requires_grad_()
            losses = self._step_losses(embeddings, batches[0])
            weighted = torch.stack([self._weights[n] * loss for n, loss in losses.items()]).sum()
            self._cached = embeddings.detach(), torch.autograd.grad(weighted, embeddings)[0]

    def _seed_dropout(self, batch: Batch, offset: int) -> None:
        if batch.first in self._seeds:
            on_gpu = self.model.device.type == "cuda"
            seed = torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed
            seed(self._seeds[batch.first] + offset)

    def _embed(self, batch: Batch) -> Tensor:
        assert batch.images is not None and batch.texts is not None
        self._seed_dropout(batch, 1)
        images, texts = self.model.embed_images(batch.images), self.model.embed_texts(batch.texts)
        if images.shape != texts.shape:
            raise InputError(
                f"The model embeds an image in {images.shape[1]} values and a text in "
                f"{texts.shape[1]}. Project both to one size."
            )
        return torch.stack([images, texts])

    def _step_losses(self, embeddings: Tensor, batch: Batch) -> dict[str, Tensor]:
        same_image = batch.step_images[:, None] == batch.step_images
        with torch.autocast(embeddings.device.type, enabled=False):
            return {
                name: _scalar(name, each.step_loss(embeddings[0], embeddings[1], same_image))
                for name, each in self._over_embeddings.items()
            }

    def _embedding_losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
        """Return the losses' shares, and a zero that carries the cached gradient, if any."""
        own = self._embed(batch)
        if self._cached is None:
            return self._step_losses(own, batch), None
        embeddings, gradients = self._cached
        carrier = (own * gradients[:, batch.first : batch.first + batch.size]).sum()
        share = batch.size / len(batch.step_images)
        losses = self._step_losses(embeddings, batch)  # This reaches the objectives' own weights.
        return {name: share * loss for name, loss in losses.items()}, carrier - carrier.detach()

    def _outputs(self, batch: Batch) -> dict[str, dict[str, Output]]:
        if batch.inputs is None:
            return {}
        pairs = batch.inputs.pairs
        states = self.model(batch.inputs, pairs.starts if batch.read is None else batch.read)
        outputs: dict[str, dict[str, Output]] = {name: {} for name in batch.reads}
        for objective, views in batch.reads.items():
            for name, reads in views.items():
                own, nothing = states.index_select(0, reads.rows), reads.rows[:0]
                if reads.slots is not None and reads.occupied is not None:
                    own = pad_packed(own, reads.slots, reads.occupied)
                targets = nothing if reads.targets is None else reads.targets
                mask = nothing if reads.occupied is None else reads.occupied
                outputs[objective][name] = Output(own, targets, mask, pairs.text_width)
        return outputs

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted total as "loss", then each objective and whatever else it logs."""
        self._seed_dropout(batch, 0)
        views, found = self._outputs(batch), dict[str, Tensor]()
        shared: dict[str, object] = {}
        for name, objective in self._named.items():
            if isinstance(objective, PerExample):
                sums = objective.loss(Outputs(self.model, views.get(name, {}), shared), batch)
                for column, value in _columns(name, sums, found).items():
                    found[column] = value / max(1, batch.counts[name])
        terms = []
        if self._over_embeddings:
            shares, carrier = self._embedding_losses(batch)
            found |= shares
            terms += [] if carrier is None else [carrier]
        terms += [weight * found[name] for name, weight in self._weights.items()]
        return {"loss": torch.stack(terms).sum()} | found


def _scalar(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.ndim:
        given = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(
            f"{name}: its loss returned {given}. Return a tensor of one number: the sum over the "
            "examples from `loss`, or their mean from `step_loss`."
        )
    return value.float()


def _columns(
    name: str, sums: Tensor | dict[str, Tensor], earlier: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    given = dict(sums) if isinstance(sums, dict) else {"loss": sums}
    columns = {name: _scalar(name, given.pop("loss", None))}
    for key, value in given.items():
        if key in earlier or key in _TAKEN_COLUMNS:
            raise InputError(f"{name}: curves.csv has a column {key!r} already. Use another key.")
        columns[key] = _scalar(name, value)
    return columns
