"""A model together with its objectives, which turns a micro-batch into losses."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskmill.core import distributed
from maskmill.core.errors import InputError
from maskmill.core.tensors import State
from maskmill.models import onednn
from maskmill.models.base import Model
from maskmill.models.packing import Batch, pad_packed
from maskmill.objectives.api import Output, Outputs, OverEmbeddings, PerExample
from maskmill.training.optimiser import frozen_names

_OBJECTIVES_PREFIX = "objectives."
# The columns of curves.csv that the loop fills.
_RESERVED_COLUMNS = {
    "step",
    "stop",
    "gradient_norm",
    "lr",
    "seconds",
    "realised_rate",
    "realised_image_rate",
    "empty_share",
}


class _CachedStep(NamedTuple):
    """The losses over all of a step's embeddings, and the gradients of their weighted sum."""

    losses: dict[str, Tensor]
    embedding_gradients: Tensor  # of the shape that `Learner._embed` gives, for the whole step
    weight_gradients: list[tuple[Tensor, Tensor]]  # each weight of an objective, and its gradient


class Learner(nn.Module):
    """Computes each micro-batch's share of a step's losses.

    Summed over all micro-batches and ranks, the shares give the step's losses and gradients.

    A loss over embeddings needs the whole global batch at once. If that does not fit in one
    micro-batch, `begin_step` computes all the embeddings first, and caches the loss's gradient with
    respect to each. Each micro-batch then recomputes its own embeddings, and backpropagates the
    cached gradient through them (Gao et al., 2021).
    """

    def __init__(
        self, model: Model, objectives: Mapping[str, nn.Module], weights: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.model = model
        self.objectives = nn.ModuleList(objectives.values())
        self._by_name = dict(objectives)
        self._weights = dict(weights)
        self._seeds: Sequence[int] = ()  # of dropout, for each of this rank's micro-batches
        self._cached: _CachedStep | None = None

    @property
    def _embedding_objectives(self) -> dict[str, OverEmbeddings]:
        return {
            name: objective
            for name, objective in self._by_name.items()
            if isinstance(objective, OverEmbeddings)
        }

    @property
    def look_aheads(self) -> int:
        """How many passes `begin_step` makes over a step of several micro-batches."""
        model_looks = type(self.model).begin_step is not Model.begin_step
        return model_looks + bool(self._embedding_objectives)

    @cached_property
    def _trainable(self) -> dict[str, nn.Parameter]:
        """The parameters that would be trained without `freeze`, which may be called twice."""
        named = self.model.trained().named_parameters(remove_duplicate=False)
        parameters = {
            name.removeprefix("module."): each for name, each in named if each.requires_grad
        }
        for name, objective in self._by_name.items():
            parameters |= dict(objective.named_parameters(name))
        return parameters

    def freeze(self, patterns: Collection[str]) -> None:
        """Stop training the parameters that `patterns` name.

        The model's are named as in its own `named_parameters`, and an objective's follow its name.
        """
        for name in frozen_names(self._trainable, patterns):
            self._trainable[name].requires_grad_(False)

    def checkpoint(self) -> State:
        """Return the model's tensors under their own names, and the objectives' with a prefix."""
        return self.model.state_dict() | self.objectives.state_dict(prefix=_OBJECTIVES_PREFIX)

    def split_checkpoint(self, state: State) -> Iterator[tuple[nn.Module, State]]:
        """Yield the model and then the objectives, each with its tensors from a checkpoint."""
        model_state: State = {}
        objectives_state: State = {}
        for name, tensor in state.items():
            if name.startswith(_OBJECTIVES_PREFIX):
                objectives_state[name.removeprefix(_OBJECTIVES_PREFIX)] = tensor
            else:
                model_state[name] = tensor
        yield self.model, model_state
        yield self.objectives, objectives_state

    def begin_step(
        self, batches: Iterable[Batch], seeds: Sequence[int], alone: bool = False
    ) -> None:
        """Prepare a step, before `losses` is called on any of its micro-batches.

        batches: all of this rank's micro-batches. They are gone through `look_aheads` times.
        seeds: the dropout seed of each micro-batch.
        alone: do not wait for the other ranks, as in a trial pass.
        """
        self._seeds = seeds
        with onednn.linear_layers(self.model.device, self.model.width):
            self.model.begin_step(batches, alone)
            self._cached = self._cache_step(batches, alone) if self._embedding_objectives else None

    def _cache_step(self, batches: Iterable[Batch], alone: bool) -> _CachedStep | None:
        """Embed the whole step and take its losses, unless it is all in one micro-batch."""
        local = []
        for batch in batches:
            global_size = len(batch.step_images)
            if batch.size == global_size:
                return None
            # Gradients stay enabled, so that the model takes the same code path, and drops the
            # same units, as it will in `losses`.
            local.append(self._embed(batch).detach())
        embeddings = distributed.all_gather(torch.cat(local, dim=1), global_size, alone)
        losses = self._step_losses(embeddings.requires_grad_(), batch)
        weighted = torch.stack([self._weights[name] * loss for name, loss in losses.items()]).sum()
        weights = [weight for weight in self.objectives.parameters() if weight.requires_grad]
        first, *others = torch.autograd.grad(weighted, [embeddings, *weights], allow_unused=True)
        return _CachedStep(
            {name: loss.detach() for name, loss in losses.items()},
            first,
            [pair for pair in zip(weights, others, strict=True) if pair[1] is not None],
        )

    def _seed_dropout(self, batch: Batch, offset: int) -> None:
        """Seed this micro-batch's dropout. `offset` is 0 for fusing, and 1 for embedding."""
        if self._seeds:
            on_gpu = self.model.device.type == "cuda"
            set_seed = torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed
            set_seed(self._seeds[batch.first // batch.size % len(self._seeds)] + offset)

    def _text_readers(self, batch: Batch) -> dict[bool, str]:
        """Return an objective that reads each kind of caption, by whether it is the corrupted."""
        return {name in batch.masked_inputs: name for name in self._embedding_objectives}

    def _embed(self, batch: Batch) -> Tensor:
        """Return (2 or 3, examples, embedding): of the images, and then of each kind of caption."""
        assert batch.images is not None
        self._seed_dropout(batch, 1)
        images = self.model.embed_images(batch.images)
        readers = self._text_readers(batch).values()
        texts = [self.model.embed_texts(batch.texts_for(name)) for name in readers]
        if images.shape != texts[0].shape:
            raise InputError(
                f"The model embeds an image in {images.shape[1]} values and a text in "
                f"{texts[0].shape[1]}. Project both to one size."
            )
        return torch.stack([images, *texts])

    def _step_losses(self, embeddings: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Return each embedding objective's loss on the whole global batch, without autocast."""
        same_image = batch.step_images[:, None] == batch.step_images
        texts = dict(zip(self._text_readers(batch), embeddings[1:], strict=True))
        losses = {}
        with torch.autocast(embeddings.device.type, enabled=False):
            for name, objective in self._embedding_objectives.items():
                loss = objective.step_loss(
                    embeddings[0], texts[name in batch.masked_inputs], same_image
                )
                losses[name] = _checked_scalar(name, loss)
        return losses

    def _patch_states(self, objective: str, batch: Batch) -> Tensor:
        if batch.images is None:
            raise InputError(f'{objective}: `patch_states()` needs `needs = ["encode_patches"]`.')
        return self.model.encode_patches(batch.texts_for(objective), batch.images)

    def _embedding_losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
        """Return this micro-batch's share of each loss over embeddings, and a surrogate term.

        The surrogate's value is 0, and its gradient is this micro-batch's share of those that
        `begin_step` cached. It is None if the step has only one micro-batch, for which nothing is
        cached.
        """
        local = self._embed(batch)
        if self._cached is None:
            return self._step_losses(local, batch), None
        losses, gradients, weight_gradients = self._cached
        share = batch.size / len(batch.step_images)
        surrogate = (local * gradients[:, batch.first : batch.first + batch.size]).sum()
        for weight, gradient in weight_gradients:
            surrogate = surrogate + share * (weight * gradient).sum()
        shares = {name: share * loss for name, loss in losses.items()}
        return shares, surrogate - surrogate.detach()

    def _outputs(self, batch: Batch) -> dict[str, dict[str, Output]]:
        """Fuse all pairs in one pass, and return the outputs by objective and then by view."""
        if batch.inputs is None:
            return {}
        pairs = batch.inputs.pairs
        states = self.model(batch.inputs, pairs.starts if batch.read is None else batch.read)
        outputs: dict[str, dict[str, Output]] = {name: {} for name in batch.reads}
        for objective, views in batch.reads.items():
            for name, reads in views.items():
                view_states = states.index_select(0, reads.rows)
                empty = reads.rows[:0]
                if reads.slots is not None and reads.occupied is not None:
                    view_states = pad_packed(view_states, reads.slots, reads.occupied)
                targets = empty if reads.targets is None else reads.targets
                mask = empty if reads.occupied is None else reads.occupied
                outputs[objective][name] = Output(view_states, targets, mask, pairs.text_width)
        return outputs

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return this micro-batch's share of the step's losses, as scalars.

        "loss" is the weighted total. Each objective's unweighted loss follows under its name, with
        any other values that the objective logs.
        """
        with onednn.linear_layers(self.model.device, self.model.width):
            return self._losses(batch)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return `losses`, with a gradient for the total alone: DDP traces that to its weights."""
        losses = self.losses(batch)
        return {name: value.detach() for name, value in losses.items()} | {"loss": losses["loss"]}

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        self._seed_dropout(batch, 0)
        outputs = self._outputs(batch)
        values: dict[str, Tensor] = {}
        shared: dict[str, object] = {}
        for name, objective in self._by_name.items():
            if isinstance(objective, PerExample):
                patch_states = partial(self._patch_states, name, batch)
                own = Outputs(self.model, outputs.get(name, {}), patch_states, shared)
                sums = objective.loss(own, batch)
                for column, value in _logged_columns(name, sums, {*values, *self._by_name}).items():
                    values[column] = value / max(1, batch.counts[name])
        terms = []
        if self._embedding_objectives:
            shares, surrogate = self._embedding_losses(batch)
            values |= shares
            if surrogate is not None:
                terms.append(surrogate)
        terms += [weight * values[name] for name, weight in self._weights.items()]
        return {"loss": torch.stack(terms).sum()} | values


def _checked_scalar(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.ndim:
        given = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(
            f"{name}: its loss returned {given}. Return a tensor of one number: the sum over the "
            "examples from `loss`, or their mean from `step_loss`."
        )
    return value.float()


def _logged_columns(
    name: str, sums: Tensor | dict[str, Tensor], taken: set[str]
) -> dict[str, Tensor]:
    """Check what the objective `name` returned, and key it by its columns in curves.csv.

    `taken` has every objective's name, and the other columns that objectives have filled so far.
    """
    returned = dict(sums) if isinstance(sums, dict) else {"loss": sums}
    columns = {name: _checked_scalar(name, returned.pop("loss", None))}
    for key, value in returned.items():
        if key in taken or key in _RESERVED_COLUMNS:
            raise InputError(f"{name}: curves.csv has a column {key!r} already. Use another key.")
        columns[key] = _checked_scalar(name, value)
    return columns
