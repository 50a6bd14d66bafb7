"""ViLEM's image and text encoders, and the layers that detect and correct edited words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import BertConfig, BertModel

from maskmill.core.settings import TextSettings
from maskmill.core.tensors import initialise
from maskmill.models.api import Heads, Images, Texts
from maskmill.models.base import BERT_EPS, Model, Stored, TaskSetup
from maskmill.models.vilem.settings import ImageEncoderSettings, VilemSettings


@dataclass(frozen=True)
class VilemBlueprint:
    """Everything that is needed to build a `DualEncoder`. A weights file stores it."""

    model: VilemSettings
    text: TextSettings
    vocabulary: int
    edits: bool  # whether the model has the layers for edited words, which the baseline lacks
    layer_scale: bool = False  # whether the ViT's blocks have LayerScale, as DINOv2's do
    detects: bool = True  # whether the layers for edited words include the detection head


def resized_positions(positions: Tensor, grid: int) -> Tensor:
    """Resample a ViT's position embeddings from (1, 1 + side**2, width) to a side of `grid`."""
    side = math.isqrt(positions.shape[1] - 1)
    if side**2 + 1 != positions.shape[1]:
        return positions  # This is another layout, which is refused when the weights are loaded.
    return resample_abs_pos_embed(positions, [grid, grid], [side, side])


class ImageEncoder(nn.Module):
    """A timm ViT that also returns the patch states of the blocks in `depths`, counted from 1."""

    # Both are (3,), and normalise pixels that run from 0 to 1.
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        image: ImageEncoderSettings,
        depths: tuple[int, ...],
        layer_scale: bool,
        raw: bool = False,
    ) -> None:
        super().__init__()
        self._depths = depths
        self._raw = raw
        self.vit = VisionTransformer(
            image.size,
            image.patch,
            num_classes=0,
            embed_dim=image.width,
            depth=image.layers,
            num_heads=image.heads,
            mlp_ratio=image.mlp_ratio,
            init_values=1.0 if layer_scale else None,
            weight_init="skip",
        )
        self.register_buffer("mean", torch.full((3,), 0.5))
        self.register_buffer("std", torch.full((3,), 0.5))

    def block_states(self, squares: Tensor, kept: Images | None = None) -> Iterator[Tensor]:
        """Yield (images, 1 + patches, width) after each block, without the final norm.

        kept: the same images, with a list of the patches that image masking leaves visible.
        """
        vit = self.vit
        pixels = ((squares / 255 - self.mean) / self.std).permute(0, 3, 1, 2)
        tokens = vit.patch_embed(pixels) + vit.pos_embed[:, 1:]
        tokens, mask = kept.visible(tokens) if kept else (tokens, None)
        class_token = vit.cls_token + vit.pos_embed[:, :1]
        x = torch.cat([class_token.expand(len(tokens), -1, -1), tokens], dim=1)
        keys = None if mask is None else F.pad(mask, (1, 0), value=True)[:, None, None]
        for block in vit.blocks:
            x = block(x, keys)
            yield x

    def forward(self, squares: Tensor, patches: bool = True, kept: Images | None = None) -> Tensor:
        """Encode uint8 `squares` of shape (images, size, size, 3) to (images, tokens, width).

        The first token is the final [CLS]. If `patches` is true, the patch states for each fusion
        layer follow, layer by layer. In a `raw` encoder, those states skip the final norm, and the
        final [CLS] without its norm comes just before them.
        """
        by_depth = {}
        for depth, x in enumerate(self.block_states(squares, kept), start=1):
            if patches and depth in self._depths:
                by_depth[depth] = x[:, 1:] if self._raw else self.vit.norm(x[:, 1:])
        states = [self.vit.norm(x[:, :1])]
        if patches:
            states += [x[:, :1]] if self._raw else []
            states += [by_depth[depth] for depth in self._depths]
        return torch.cat(states, dim=1)


class CrossAttention(nn.Module):
    """Attention from a text's tokens to an image's patches, with a residual and then a norm."""

    def __init__(self, settings: VilemSettings) -> None:
        super().__init__()
        width = settings.text.width
        self._heads = settings.text.heads
        self.query = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.key_value = nn.Linear(settings.image.width, 2 * width)
        self.drop = nn.Dropout(settings.dropout)
        self.norm = nn.LayerNorm(width, eps=BERT_EPS)

    def forward(self, text: Tensor, patches: Tensor, mask: Tensor | None = None) -> Tensor:
        """Update `text` (texts, tokens, width) from `patches` (texts, patches, image width).

        mask: (texts, patches), False at padding.
        """
        keys = None if mask is None else mask[:, None, None]
        projected = (self.query(text), *self.key_value(patches).chunk(2, dim=2))
        q, k, v = (part.unflatten(2, (self._heads, -1)).transpose(1, 2) for part in projected)
        attended = F.scaled_dot_product_attention(q, k, v, keys).transpose(1, 2).flatten(2)
        return self.norm(text + self.drop(self.output(attended)))


def _transform(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=BERT_EPS))


class ErrorModelling(nn.Module):
    """The layers that show the image to an edited text, and the heads that find and fix edits.

    The global path uses `whole_image`, and the local path uses `cross`. See
    `DualEncoder.fuse_text`.
    """

    def __init__(self, settings: VilemSettings, vocabulary: int, detects: bool) -> None:
        super().__init__()
        width = settings.text.width
        is_raw = settings.raw_states
        self.whole_image = nn.Identity() if is_raw else nn.Linear(settings.image.width, width)
        self.cross = nn.ModuleList(CrossAttention(settings) for _ in settings.depths)
        if detects:
            self.detection = nn.Sequential(_transform(width), nn.Linear(width, 2))
        self.correction = _transform(width)
        self.correction_bias = nn.Parameter(torch.zeros(vocabulary))


class DualEncoder(Model):
    """ViLEM: a ViT and a BERT, whose [CLS] states are projected into one embedding space."""

    def __init__(self, blueprint: VilemBlueprint) -> None:
        settings = blueprint.model
        text = settings.text
        super().__init__(
            Heads(embed=True), blueprint.text, settings.images, text.width, 3, "squares"
        )
        self.blueprint = blueprint
        self.temperature = nn.Parameter(torch.tensor(settings.temperature))
        self.image_encoder: nn.Module = ImageEncoder(
            settings.image, settings.depths, blueprint.layer_scale, settings.raw_states
        )
        config = BertConfig(
            vocab_size=blueprint.vocabulary,
            hidden_size=text.width,
            num_hidden_layers=text.layers,
            num_attention_heads=text.heads,
            intermediate_size=text.width * text.mlp_ratio,
            hidden_dropout_prob=settings.dropout,
            attention_probs_dropout_prob=settings.dropout,
            max_position_embeddings=blueprint.text.max_tokens,
            attn_implementation="sdpa",
        )
        self.bert = BertModel(config, add_pooling_layer=False)
        self.image_projection = nn.Linear(settings.image.width, settings.embedding)
        self.text_projection = nn.Linear(text.width, settings.embedding)
        # These layers come last, so that with one seed the baseline starts from the same encoders.
        if blueprint.edits:
            self.errors = ErrorModelling(settings, blueprint.vocabulary, blueprint.detects)

    def initialise(self, seed: int) -> "DualEncoder":
        """Draw the initial weights from `seed`, and return the model."""
        initialise(self, self.blueprint.model.init_std, seed)
        return self

    def stored(self) -> Stored:
        return Stored("dual_weights", self.blueprint, self.state_dict())

    def for_task(self, task: TaskSetup) -> "DualEncoder":
        return self.at_size(task.images.size)

    @property
    def detects_edits(self) -> bool:
        return self.blueprint.edits and self.blueprint.detects

    def at_size(self, size: int) -> "DualEncoder":
        """Return this model for images with a side of `size` pixels, as finetuning may ask for.

        If the size differs, the result is a copy with resampled position embeddings.
        """
        settings = self.blueprint.model
        if size == settings.image.size:
            return self
        settings = replace(settings, image=replace(settings.image, size=size))
        model = DualEncoder(replace(self.blueprint, model=settings))
        state = self.state_dict()
        key = "image_encoder.vit.pos_embed"
        model.load_state_dict(state | {key: resized_positions(state[key], settings.image.grid)})
        return model.train(self.training)

    def encode_images(
        self, images: Tensor, patches: bool = True, kept: Images | None = None
    ) -> Tensor:
        """Return (images, tokens, width), laid out as `ImageEncoder.forward` describes.

        `images` holds either uint8 pixels, or the cached states of a frozen encoder, which are
        only cast to fp32.
        """
        if images.dtype == torch.uint8:
            return self.image_encoder(images, patches, kept)
        return images.float()

    def project_images(self, states: Tensor) -> Tensor:
        """Map the result of `encode_images` to unit vectors of shape (images, embedding)."""
        return F.normalize(self.image_projection(states[:, 0]).float(), dim=1)

    def embed_images(self, images: Images) -> Tensor:
        return self.project_images(self.encode_images(images.values, False, images))

    @property
    def image_width(self) -> int:
        return self.blueprint.model.image.width

    def encode_patches(self, texts: Texts, images: Images) -> Tensor:
        encoder = cast(ImageEncoder, self.image_encoder)
        *_, last = encoder.block_states(images.values, images)
        return encoder.vit.norm(last[:, 1:])

    def _text_states(self, texts: Texts, layers: int) -> Tensor:
        """Return (texts, tokens, width): the states after the text encoder's first `layers`."""
        x = self.bert.embeddings(texts.ids)
        for layer in self.bert.encoder.layer[:layers]:
            x = layer.feed_forward_chunk(layer.attention(x, texts.mask[:, None, None])[0])
        return x

    def embed_texts(self, texts: Texts) -> Tensor:
        x = self._text_states(texts, self.blueprint.model.text.layers)
        return F.normalize(self.text_projection(x[:, 0]).float(), dim=1)

    def attention(self, texts: Texts, images: Images) -> Tensor:
        """Return (texts, tokens): the attention from [CLS] in the text encoder's last layer.

        The text encoder does not see the image, so `images` is ignored.
        """
        text = self.blueprint.model.text
        x = self._text_states(texts, text.layers - 1)
        last = self.bert.encoder.layer[-1]
        query = last.attention.self.query(x[:, 0]).unflatten(1, (text.heads, -1))
        keys = last.attention.self.key(x).unflatten(2, (text.heads, -1))
        scores = torch.einsum("nhd,nthd->nht", query, keys) / math.sqrt(query.shape[2])
        return scores.masked_fill(~texts.mask[:, None], -math.inf).softmax(dim=2).mean(dim=1)

    def fuse_text(
        self, ids: Tensor, mask: Tensor, states: Tensor, local: bool, kept: Images | None = None
    ) -> Tensor:
        """Return (texts, tokens, width): the text's states after the fusion layers.

        ids, mask: (texts, tokens). The mask is False at padding.
        states: the result of `encode_images` for each text's image.
        local: on the local path, each fusion layer attends to the patches. On the global path,
            the image's [CLS] is added to every token's embedding instead.
        kept: as `encode_images` was given it.
        """
        patch_mask = kept.mask if kept and kept.mask.shape[1] else None
        x = self.bert.embeddings(ids)
        cross = self.errors.cross
        # Raw states have a second [CLS], without the norm, and that is the one to use here.
        class_index = 1 if self.blueprint.model.raw_states else 0
        if not local:
            x = x + self.errors.whole_image(states[:, class_index : class_index + 1])
        by_depth = states[:, class_index + 1 :].chunk(len(cross), dim=1)
        for layer, attend, patches in zip(self.bert.encoder.layer, cross, by_depth, strict=False):
            x = layer.attention(x, mask[:, None, None])[0]
            x = layer.feed_forward_chunk(attend(x, patches, patch_mask) if local else x)
        return x

    def detect(self, tokens: Tensor) -> Tensor:
        """Map fused states (..., width) to logits (..., 2), for "edited" and then "right"."""
        return self.errors.detection(tokens).float()

    def correct(self, tokens: Tensor) -> Tensor:
        """Map fused states (..., width) to logits (..., vocabulary) for the original token.

        The decoder is tied to the word embeddings.
        """
        words = self.bert.embeddings.word_embeddings.weight
        return F.linear(self.errors.correction(tokens), words, self.errors.correction_bias).float()
