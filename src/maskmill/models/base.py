"""A model as training and scoring see it. Every family's model is one, or is wrapped in one.

The heads that sit on fused states are the same for every family, so they are here.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.errors import InputError
from maskmill.models.api import Heads, ImageForm, Images, Texts
from maskmill.models.packing import Batch, Inputs, PackedImages, PackedTexts, Pairs
from maskmill.settings import FinetuneSettings, ImageSettings, TextSettings, TrainSettings
from maskmill.tensors import State

if TYPE_CHECKING:
    from maskmill.data.store.corpus import Corpus
    from maskmill.runs.result import Score

BERT_EPS = 1e-12
HEAD_MODULES = ("mlm_score", "itm_score", "rank_output", "vqa_classifier", "nlvr2_classifier")


@dataclass(frozen=True)
class Stored:
    """What a weights file holds."""

    format: str
    blueprint: object  # a dataclass, from which the family builds the model again
    state: State


@dataclass(frozen=True)
class TaskSetup:
    """What a pretrained model is changed to for one task."""

    images: ImageSettings
    heads: Heads | None = None  # None keeps the model as it is, to be scored
    seed: int = 0
    dropout: float = 0.0


class MlmHead(nn.Module):
    """The decoder is not tied to the word embeddings."""

    tokens: Tensor
    class_of: Tensor

    def __init__(self, width: int, vocabulary: int, tokens: tuple[int, ...]) -> None:
        super().__init__()
        ids = torch.tensor(tokens) if tokens else torch.arange(vocabulary)
        class_of = torch.full((vocabulary,), -1).index_copy(0, ids, torch.arange(len(ids)))
        self.register_buffer("tokens", ids, persistent=False)
        self.register_buffer("class_of", class_of, persistent=False)
        self.transform = nn.ModuleDict(
            {"dense": nn.Linear(width, width), "LayerNorm": nn.LayerNorm(width, eps=BERT_EPS)}
        )
        self.decoder = nn.Linear(width, len(ids), bias=False)
        self.bias = nn.Parameter(torch.zeros(len(ids)))

    def forward(self, states: Tensor) -> Tensor:
        hidden = self.transform["LayerNorm"](F.gelu(self.transform["dense"](states)))
        return F.linear(hidden, self.decoder.weight, self.bias)


def _classifier(inputs: int, hidden: int, classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, classes)
    )


def ranking_head(state: State) -> State:
    """Return the retrieval head if there is one, else the "match" row of the matching head."""
    for source in ("rank_output", "itm_score.fc"):
        if f"{source}.weight" in state:
            return {f"rank_output.{p}": state[f"{source}.{p}"][-1:] for p in ("weight", "bias")}
    return {}


class Model(nn.Module):
    """A subclass implements the fusing methods, the embedding ones, or both."""

    def __init__(
        self,
        heads: Heads,
        text: TextSettings,
        images: ImageSettings,
        width: int,
        patch_width: int,
        image_form: ImageForm = "patches",
    ) -> None:
        super().__init__()
        self.heads = heads
        self.text = text
        self.images = images
        self.width = width
        self.patch_width = patch_width
        self.image_form = image_form

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    # Fusing. The three stages let scoring prepare each image and text once for all their pairs.

    def text_tokens(self, texts: PackedTexts) -> Tensor:
        """Return a row for each token."""
        raise NotImplementedError

    def image_tokens(self, images: PackedImages) -> Tensor:
        """Return a row for the class token, and then one for each patch."""
        raise NotImplementedError

    def fuse(self, text: Tensor, image: Tensor, pairs: Pairs, read: Tensor | None) -> Tensor:
        """Return the final states of the pairs' tokens, or of those in `read` alone."""
        raise NotImplementedError

    def forward(self, inputs: Inputs, read: Tensor | None = None) -> Tensor:
        text, image = self.text_tokens(inputs.texts), self.image_tokens(inputs.images)
        return self.fuse(text, image, inputs.pairs, read)

    def add_heads(self, vocabulary: int) -> None:
        """Create the heads of a model that fuses. Their order decides their first weights."""
        heads, width = self.heads, self.width
        self.pooler = nn.ModuleDict({"dense": nn.Linear(width, width)})
        if heads.mlm:
            self.mlm_score = MlmHead(width, vocabulary, heads.mlm_tokens)
        if heads.itm:
            self.itm_score = nn.ModuleDict({"fc": nn.Linear(width, 2)})
        if heads.rank:
            self.rank_output = nn.Linear(width, 1)
        if heads.answers:
            self.vqa_classifier = _classifier(width, 2 * width, len(heads.answers))
        if joint := heads.statement_images * width:
            self.nlvr2_classifier = _classifier(joint, joint, 2)

    def pool(self, first_states: Tensor) -> Tensor:
        return torch.tanh(self.pooler["dense"](first_states))

    def pooled(self, inputs: Inputs) -> Tensor:
        """Return (pairs, width), from each text's [CLS]."""
        return self.pool(self(inputs, inputs.pairs.starts))

    def match_scores(self, pooled: Tensor) -> Tensor:
        """Return (pairs,): the retrieval head's score, or before finetuning the "match" logit."""
        if self.heads.rank:
            return self.rank_output(pooled)[:, 0]
        return self.itm_score["fc"](pooled)[:, 1]

    def classify(self, pooled: Tensor) -> Tensor:
        """Return (examples, classes) of logits over the answers, or over false and true."""
        if self.heads.answers:
            return self.vqa_classifier(pooled)
        return self.nlvr2_classifier(pooled.view(-1, self.heads.statement_images * self.width))

    def class_logits(self, inputs: Inputs) -> Tensor:
        return self.classify(self.pooled(inputs))

    # Embedding. Both return unit vectors in fp32.

    def embed_texts(self, texts: Texts) -> Tensor:
        raise NotImplementedError

    def embed_images(self, images: Images) -> Tensor:
        raise NotImplementedError

    def attention(self, texts: Texts, images: Images) -> Tensor:
        """Return (texts, tokens): how much [CLS] attends to each token in the last layer."""
        raise InputError("This model has no `attention(texts, images)`. Give it that method.")

    # Training.

    def stored(self) -> Stored:
        raise NotImplementedError

    def for_task(self, task: TaskSetup) -> "Model":
        raise NotImplementedError

    def for_training(self, examples: int, batch_size: int, finetuning: bool) -> "Model":
        """Return the model with whatever else its training keeps, such as a momentum copy."""
        return self

    def trained(self) -> "Model":
        """Undo `for_training`."""
        return self

    def begin_step(self, batches: list[Batch], alone: bool = False) -> None:
        """See this rank's whole step before any loss. `alone`: do not wait for other ranks."""

    def end_step(self) -> None:
        """Update any state that the optimiser does not."""

    def lr_factor(self, parameter: str, settings: TrainSettings) -> float:
        if isinstance(settings, FinetuneSettings) and parameter.startswith(HEAD_MODULES):
            return settings.head_lr_factor
        return 1.0

    @property
    def counts_flops(self) -> bool:
        """If not, the loop measures them."""
        return type(self).flops is not Model.flops

    def flops(self, batch: Batch) -> float:
        """Return the FLOPs of a forward and backward pass."""
        raise NotImplementedError

    def accelerate(self, half: bool, fused: bool, backend: str | None) -> list[str]:
        """Switch on the faster kernels that work on this device, and return their names."""
        return []

    def accelerate_scoring(self, backend: str | None) -> bool:
        """Switch on a GPU's faster kernels for fp16, untried. Return whether there are any."""
        return False

    def extra_scores(self, corpus: "Corpus") -> "list[Score]":
        """Return scores that only this family has, on a split of captions."""
        return []
