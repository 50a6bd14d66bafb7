"""ViLT with the heads that a stage needs."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.data.packing import Inputs, Pairs
from maskmill.settings import ImageSettings, ModelSettings, TextSettings
from maskmill.tensors import initialise
from maskmill.vilt.encoder import BERT_EPS, TextEmbeddings, Transformer
from maskmill.vilt.kernels import Dropout

HEAD_MODULES = ("mlm_score", "itm_score", "rank_output", "vqa_classifier", "nlvr2_classifier")


@dataclass(frozen=True)
class Heads:
    mlm: bool = False
    mlm_tokens: tuple[int, ...] = ()  # the ids that MLM can predict; if empty, all
    itm: bool = False
    rank: bool = False
    answers: tuple[str, ...] = ()
    statement_images: int = 0
    text_only: bool = False  # finetuned with no patches, as a baseline


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build the model and to feed it."""

    model: ModelSettings
    images: ImageSettings
    text: TextSettings
    vocabulary: int
    patch_width: int
    heads: Heads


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


class Vilt(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        settings, heads, vocabulary = blueprint.model, blueprint.heads, blueprint.vocabulary
        width = settings.width
        self.text_embeddings = TextEmbeddings(vocabulary, blueprint.text.max_tokens, width)
        self.token_type_embeddings = nn.Embedding(1 + max(1, heads.statement_images), width)
        self.drop = Dropout(settings.dropout)
        self.transformer = Transformer(settings, blueprint.images, blueprint.patch_width)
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

    def initialise(self, seed: int) -> "Vilt":
        initialise(self, self.blueprint.model.init_std, seed)
        return self

    def fuse(self, text: Tensor, image: Tensor, pairs: Pairs, read: Tensor | None) -> Tensor:
        """The final states of pairs whose texts and images are already embedded."""
        x = self.drop(torch.cat([text, image]).index_select(0, pairs.sources))
        return self.transformer(x + self.token_type_embeddings(pairs.modality), pairs, read)

    def forward(self, inputs: Inputs, read: Tensor | None = None) -> Tensor:
        """(tokens, width), or the states of the tokens in `read` alone."""
        text, image = self.text_embeddings(inputs.texts), self.transformer.embed(inputs.images)
        return self.fuse(text, image, inputs.pairs, read)

    def flops(self, inputs: Inputs, read: int, predicted: int = 0) -> float:
        """Of a forward and backward pass whose last block finishes `read` tokens. Sequences are
        taken to be equally long, so that only shapes are needed."""
        settings, tokens = self.blueprint.model, len(inputs.pairs.slots)
        width, length = settings.width, tokens / len(inputs.pairs.starts)
        projecting, finishing = (
            6 * width**2,
            (2 + 4 * settings.mlp_ratio) * width**2 + 4 * length * width,
        )
        total = settings.layers * tokens * (projecting + finishing) - (tokens - read) * finishing
        total += 2 * predicted * width * (width + len(self.mlm_score.bias)) if predicted else 0
        return 3 * total + 4 * inputs.images.patches.numel() * width

    def pool(self, first_states: Tensor) -> Tensor:
        return torch.tanh(self.pooler["dense"](first_states))

    def pooled(self, inputs: Inputs) -> Tensor:
        """(pairs, width), from each text's [CLS]."""
        return self.pool(self(inputs, inputs.pairs.starts))

    def match_scores(self, pooled: Tensor) -> Tensor:
        """(pairs,): the retrieval head's score, or before finetuning the raw "match" logit."""
        if self.blueprint.heads.rank:
            return self.rank_output(pooled)[:, 0]
        return self.itm_score["fc"](pooled)[:, 1]

    def class_logits(self, inputs: Inputs) -> Tensor:
        """(examples, classes) over the answers, or over false and true."""
        pooled, heads = self.pooled(inputs), self.blueprint.heads
        if heads.answers:
            return self.vqa_classifier(pooled)
        return self.nlvr2_classifier(pooled.view(-1, heads.statement_images * pooled.shape[1]))
