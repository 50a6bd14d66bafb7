"""The base of every model, with the heads that sit on fused states.

Our models and a user's have the same methods: those of `Fuses` and `Embeds` in `api`. Everything
else here is built on those, and a model may replace it with something faster.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.core.errors import InputError
from maskmill.core.settings import FinetuneSettings, ImageSettings, TextSettings, TrainSettings
from maskmill.core.tensors import State
from maskmill.models.api import Heads, ImageForm, Images, Texts
from maskmill.models.packing import (
    Batch,
    Inputs,
    Layout,
    PackedImages,
    PackedTexts,
    Pairs,
    grid_positions,
    pad_packed,
)

BERT_EPS = 1e-12  # the epsilon of BERT's LayerNorm
# The attribute names of the heads, which follow the original ViLT checkpoint.
HEAD_MODULES = ("mlm_score", "itm_score", "rank_output", "vqa_classifier", "nlvr2_classifier")
_IMAGE_MODULES = {"image_encoder", "vision_model", "visual_projection"}  # ViLEM's, and CLIP's


@dataclass(frozen=True)
class Stored:
    """The contents of a model's weights file, apart from the tokenizer."""

    format: str  # the family's `weights_format`
    blueprint: object  # a dataclass, from which the family builds the model again
    state: State


@dataclass(frozen=True)
class TaskSetup:
    """The changes that adapt a pretrained model to one downstream task."""

    images: ImageSettings
    heads: Heads | None = None  # None keeps the model as it is, to be scored
    seed: int = 0  # for the new heads' initial weights
    dropout: float = 0.0


class MlmHead(nn.Module):
    """BERT's head for predicting tokens, with a decoder that is not tied to the word embeddings.

    It predicts only the token ids in `tokens`, or the whole vocabulary if `tokens` is empty.
    """

    tokens: Tensor  # (classes,): each class's token id
    class_of: Tensor  # (vocabulary,): each token id's class, or -1 if it cannot be predicted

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
        """Map states (tokens, width) to logits (tokens, classes)."""
        hidden = self.transform["LayerNorm"](F.gelu(self.transform["dense"](states)))
        return F.linear(hidden, self.decoder.weight, self.bias)


def _classifier(inputs: int, hidden: int, classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, classes)
    )


def ranking_head(state: State) -> State:
    """Return initial weights for the retrieval head, taken from a model's `state`.

    They are its retrieval head if it has one, or else the "match" row of its matching head. With
    neither head, the result is empty.
    """
    for source in ("rank_output", "itm_score.fc"):
        if f"{source}.weight" in state:
            return {
                f"rank_output.{kind}": state[f"{source}.{kind}"][-1:] for kind in ("weight", "bias")
            }
    return {}


class Model(nn.Module):
    """The base class of all models.

    A subclass implements `fuse`, which reads a text and an image together, or the two `embed_`
    methods, which map each to a vector on its own, or all three.
    """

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
    def image_width(self) -> int:
        """The size of the states that `encode_patches` returns."""
        return self.width

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def fuse(self, texts: Texts, images: Images) -> Tensor:
        """Return (pairs, tokens, width), and with `patch_states` the patches' states too."""
        raise NotImplementedError

    def embed_texts(self, texts: Texts) -> Tensor:
        """Return (texts, embedding): unit vectors in fp32."""
        raise NotImplementedError

    def embed_images(self, images: Images) -> Tensor:
        """Return (images, embedding): unit vectors in fp32."""
        raise NotImplementedError

    def encode_patches(self, texts: Texts, images: Images) -> Tensor:
        """Return (images, visible patches, image_width): each patch's final state.

        A model that fuses reads the text too.
        """
        return self.fuse(texts, images)[:, texts.ids.shape[1] :]

    def attention(self, texts: Texts, images: Images) -> Tensor:
        """Return (texts, tokens): how much [CLS] attends to each token in the last layer."""
        raise InputError("This model has no `attention(texts, images)`. Give it that method.")

    # Training and scoring pass packed tokens, in three stages, so that a text or an image is
    # prepared once for all its pairs. By default, the last stage pads them and calls `fuse`.

    def text_tokens(self, texts: PackedTexts) -> Tensor:
        """Prepare the texts for `fuse_packed`. Return a row for each token: by default, its id."""
        return texts.ids

    def image_tokens(self, images: PackedImages) -> Tensor:
        """Prepare the images for `fuse_packed`. Return the class token's row, then the patches'.

        By default, a patch's row has its values and its position, and the class token's is zero.
        """
        values = Images(images.patches, images.cells, images.cells).floats()
        grids = [torch.from_numpy(grid_positions(*grid)) for grid in images.grids]
        positions = torch.cat([torch.zeros(0, 2), *grids]).to(values.device)[images.cells]
        return F.pad(torch.cat([values, positions], dim=1), (0, 0, 1, 0))

    def fuse_packed(self, text: Tensor, image: Tensor, pairs: Pairs, read: Tensor | None) -> Tensor:
        """Return (tokens, width): the final states of the pairs' packed tokens.

        text, image: the results of `text_tokens` and `image_tokens`.
        read: indices of packed tokens. If given, only those tokens' states are returned.
        """
        sources = pad_packed(pairs.sources[:, None], pairs.slots, pairs.occupied)[:, :, 0]
        # A row has the text's columns, one column for the class token, and then the patches.
        text_width = pairs.text_width
        text_mask = pairs.occupied[:, :text_width]
        image_mask = pairs.occupied[:, text_width + 1 :]
        patches = image[(sources[:, text_width + 1 :] - len(text)).clamp(min=0)]
        texts = Texts(text[sources[:, :text_width]] * text_mask, text_mask)
        states = self.fuse(texts, Images(patches[:, :, :-2], image_mask, patches[:, :, -2:]))

        # The slots of the class token, and of patches that have no state, get zeros.
        zeros = states.new_zeros(len(sources), sources.shape[1] - states.shape[1], self.width)
        padded = torch.cat([states[:, :text_width], zeros, states[:, text_width:]], dim=1)
        slots = pairs.slots if read is None else pairs.slots.index_select(0, read)
        return padded.flatten(0, 1).index_select(0, slots)

    def before_pairing(self, tokens: Tensor, layout: Layout, is_image: bool) -> Any:
        """For scoring: do the part of the work that depends on only some texts or only an image.

        `tokens` is the result of `text_tokens`, or of `image_tokens` for one image.
        """
        return tokens

    def first_states(self, text: Any, image: Any, pairs: Pairs) -> Tensor:
        """Return (texts, width): the final [CLS] state of each text, when paired with the image.

        `text` and `image` are the results of `before_pairing`.
        """
        return self.fuse_packed(text, image, pairs, pairs.starts)

    def forward(self, inputs: Inputs, read: Tensor | None = None) -> Tensor:
        """Run all three stages, and return the states that `fuse_packed` gives."""
        text = self.text_tokens(inputs.texts)
        image = self.image_tokens(inputs.images)
        return self.fuse_packed(text, image, inputs.pairs, read)

    def add_heads(self, vocabulary: int) -> None:
        """Create the heads of a model that fuses. Their order decides their initial weights."""
        heads = self.heads
        width = self.width
        self.pooler = nn.ModuleDict({"dense": nn.Linear(width, width)})
        if heads.mlm:
            self.mlm_score = MlmHead(width, vocabulary, heads.mlm_tokens)
        if heads.itm:
            self.itm_score = nn.ModuleDict({"fc": nn.Linear(width, 2)})
        if heads.rank:
            self.rank_output = nn.Linear(width, 1)
        if heads.answers:
            self.vqa_classifier = _classifier(width, 2 * width, len(heads.answers))
        # A statement is paired with each of its images, and the pooled states are concatenated.
        joint_width = heads.statement_images * width
        if joint_width:
            self.nlvr2_classifier = _classifier(joint_width, joint_width, 2)

    def pool(self, first_states: Tensor) -> Tensor:
        """Apply BERT's pooler to [CLS] states of shape (pairs, width)."""
        return torch.tanh(self.pooler["dense"](first_states))

    def pooled(self, inputs: Inputs) -> Tensor:
        """Fuse the pairs, and return (pairs, width): the pooled state of each pair's [CLS]."""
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
        """Fuse the pairs and classify them. Return (examples, classes) of logits."""
        return self.classify(self.pooled(inputs))

    # Training.

    def stored(self) -> Stored:
        """Return the format, blueprint and tensors to write to this model's weights file."""
        raise NotImplementedError

    def for_task(self, task: TaskSetup) -> "Model":
        """Return this pretrained model adapted to `task`. The result may share its weights."""
        raise NotImplementedError

    def trained(self) -> "Model":
        """Return the model without the extra state that its family's `in_training` added."""
        return self

    def begin_step(self, batches: Iterable[Batch], alone: bool = False) -> None:
        """Prepare for a step, given all of this rank's micro-batches, before any loss is computed.

        alone: if true, do not exchange anything with other ranks.
        """

    def end_step(self) -> None:
        """After the optimiser's step, update any state that the optimiser does not update."""

    def lr_factor(self, parameter: str, settings: TrainSettings) -> float:
        """Return the multiplier of the learning rate for the parameter with this name."""
        if isinstance(settings, FinetuneSettings) and parameter.startswith(HEAD_MODULES):
            return settings.head_lr_factor
        is_for_images = _IMAGE_MODULES.intersection(parameter.split("."))
        return getattr(settings, "image_lr_factor", 1.0) if is_for_images else 1.0

    def accelerate(self, half: bool, fused: bool, backend: str | None) -> list[str]:
        """Switch on the faster training kernels that work on this device, and return their names.

        half: whether training runs under bf16 autocast.
        fused: whether to try fused attention.
        backend: the torch.compile backend to try, or None not to compile.
        """
        return []

    def accelerate_scoring(self, backend: str | None) -> bool:
        """Switch on a GPU's faster kernels for fp16, and return whether the model has any.

        Unlike `accelerate`, this does not test the kernels, so the caller must.
        """
        return False

    @property
    def detects_edits(self) -> bool:
        """Whether the model has ViLEM's head for finding edited words, which is then scored too."""
        return False
