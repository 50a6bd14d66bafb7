"""The two encoders, and the parts that only training on edited words uses."""

import math
from dataclasses import dataclass, replace

import torch
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import BertConfig, BertModel

from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads, Images, Texts
from maskmill.models.base import BERT_EPS, Model, Stored, TaskSetup
from maskmill.models.vilem.settings import ImageEncoderSettings, VilemSettings
from maskmill.runs.result import Score
from maskmill.settings import ImageSettings, TextSettings
from maskmill.tensors import initialise


@dataclass(frozen=True)
class Blueprint:
    model: VilemSettings
    text: TextSettings
    vocabulary: int
    edits: bool  # The baseline has no parts for them.
    layer_scale: bool = False  # as in DINOv2


def resized_positions(positions: Tensor, grid: int) -> Tensor:
    side = math.isqrt(positions.shape[1] - 1)
    fits = side**2 + 1 == positions.shape[1]  # Loading refuses any other layout.
    return resample_abs_pos_embed(positions, [grid, grid], [side, side]) if fits else positions


class ImageEncoder(nn.Module):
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
        self._depths, self._raw = depths, raw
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

    def forward(self, squares: Tensor, patches: bool = True) -> Tensor:
        """(images, tokens, width): the last [CLS], then each fusion layer's patches.

        With `raw`, the patches have no norm, and that [CLS] before its norm precedes them.
        """
        pixels = ((squares / 255 - self.mean) / self.std).permute(0, 3, 1, 2)
        if not patches:
            return self.vit.forward_features(pixels)[:, :1]
        blocks = sorted({depth - 1 for depth in self._depths} | {len(self.vit.blocks) - 1})
        last, inner = self.vit.forward_intermediates(
            pixels, blocks, return_prefix_tokens=True, norm=not self._raw, output_fmt="NLC"
        )
        firsts = [last[:, :1], inner[-1][1]] if self._raw else [last[:, :1]]
        return torch.cat([*firsts, *(inner[blocks.index(d - 1)][0] for d in self._depths)], dim=1)


class CrossAttention(nn.Module):
    def __init__(self, settings: VilemSettings) -> None:
        super().__init__()
        width, self._heads = settings.text.width, settings.text.heads
        self.query, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(settings.image.width, 2 * width)
        self.drop, self.norm = nn.Dropout(settings.dropout), nn.LayerNorm(width, eps=BERT_EPS)

    def forward(self, text: Tensor, patches: Tensor) -> Tensor:
        projected = (self.query(text), *self.key_value(patches).chunk(2, dim=2))
        q, k, v = (part.unflatten(2, (self._heads, -1)).transpose(1, 2) for part in projected)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.norm(text + self.drop(self.output(mixed)))


def _transform(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=BERT_EPS))


class ErrorModelling(nn.Module):
    def __init__(self, settings: VilemSettings, vocabulary: int) -> None:
        super().__init__()
        width = settings.text.width
        is_raw = settings.raw_states
        self.whole_image = nn.Identity() if is_raw else nn.Linear(settings.image.width, width)
        self.cross = nn.ModuleList(CrossAttention(settings) for _ in settings.depths)
        self.detection = nn.Sequential(_transform(width), nn.Linear(width, 2))
        self.correction = _transform(width)
        self.correction_bias = nn.Parameter(torch.zeros(vocabulary))


class DualEncoder(Model):
    def __init__(self, blueprint: Blueprint) -> None:
        settings, text = blueprint.model, blueprint.model.text
        images = ImageSettings(settings.image.size, settings.image.patch)
        super().__init__(Heads(embed=True), blueprint.text, images, text.width, 3, "squares")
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
        # Last, so that with one seed the baseline starts from the same encoders.
        if blueprint.edits:
            self.errors = ErrorModelling(settings, blueprint.vocabulary)

    def initialise(self, seed: int) -> "DualEncoder":
        initialise(self, self.blueprint.model.init_std, seed)
        return self

    def stored(self) -> Stored:
        return Stored("dual_weights", self.blueprint, self.state_dict())

    def for_task(self, task: TaskSetup) -> "DualEncoder":
        return self.at_size(task.images.size)

    def for_training(self, examples: int, batch_size: int, finetuning: bool) -> Model:
        from maskmill.models.vilem.momentum import WithMomentum

        return WithMomentum(self, examples, batch_size, finetuning)

    def extra_scores(self, corpus: Corpus) -> list[Score]:
        from maskmill.models.vilem.detection import detection_scores

        return detection_scores(self, corpus) if corpus.edits and self.blueprint.edits else []

    def at_size(self, size: int) -> "DualEncoder":
        """This model for images of another side, as in finetuning."""
        settings, key = self.blueprint.model, "image_encoder.vit.pos_embed"
        if size == settings.image.size:
            return self
        settings = replace(settings, image=replace(settings.image, size=size))
        model, state = DualEncoder(replace(self.blueprint, model=settings)), self.state_dict()
        model.load_state_dict(state | {key: resized_positions(state[key], settings.image.grid)})
        return model.train(self.training)

    def encode_images(self, images: Tensor, patches: bool = True) -> Tensor:
        """Return the image encoder's states of pixels. States from its cache pass through."""
        return (
            self.image_encoder(images, patches) if images.dtype == torch.uint8 else images.float()
        )

    def project_images(self, states: Tensor) -> Tensor:
        return F.normalize(self.image_projection(states[:, 0]).float(), dim=1)

    def embed_images(self, images: Images) -> Tensor:
        return self.project_images(self.encode_images(images.values, patches=False))

    def _text_states(self, texts: Texts, layers: int) -> Tensor:
        x = self.bert.embeddings(texts.ids)
        for layer in self.bert.encoder.layer[:layers]:
            x = layer.feed_forward_chunk(layer.attention(x, texts.mask[:, None, None])[0])
        return x

    def embed_texts(self, texts: Texts) -> Tensor:
        x = self._text_states(texts, self.blueprint.model.text.layers)
        return F.normalize(self.text_projection(x[:, 0]).float(), dim=1)

    def attention(self, texts: Texts, images: Images) -> Tensor:
        """The text encoder's, which does not see the image."""
        text = self.blueprint.model.text
        x, last = self._text_states(texts, text.layers - 1), self.bert.encoder.layer[-1]
        query = last.attention.self.query(x[:, 0]).unflatten(1, (text.heads, -1))
        keys = last.attention.self.key(x).unflatten(2, (text.heads, -1))
        scores = torch.einsum("nhd,nthd->nht", query, keys) / math.sqrt(query.shape[2])
        return scores.masked_fill(~texts.mask[:, None], -math.inf).softmax(dim=2).mean(dim=1)

    def fuse_text(self, ids: Tensor, present: Tensor, states: Tensor, local: bool) -> Tensor:
        """(texts, tokens, width) after the fusion layers. The local path attends to the patches.
        The global one has the image's [CLS] added to every token."""
        x, cross = self.bert.embeddings(ids), self.errors.cross
        first = int(self.blueprint.model.raw_states)
        x = x if local else x + self.errors.whole_image(states[:, first : first + 1])
        by_depth = states[:, first + 1 :].chunk(len(cross), dim=1)
        for layer, attend, patches in zip(self.bert.encoder.layer, cross, by_depth, strict=False):
            x = layer.attention(x, present[:, None, None])[0]
            x = layer.feed_forward_chunk(attend(x, patches) if local else x)
        return x

    def detect(self, tokens: Tensor) -> Tensor:
        """Logits for "edited" and "right"."""
        return self.errors.detection(tokens).float()

    def correct(self, tokens: Tensor) -> Tensor:
        """Logits over the vocabulary. The decoder is the word embeddings."""
        words = self.bert.embeddings.word_embeddings.weight
        return F.linear(self.errors.correction(tokens), words, self.errors.correction_bias).float()
