"""ViLT with the heads that a run needs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.core.settings import ImageSettings, ModelSettings, TextSettings
from maskmill.core.tensors import initialise, load_strictly
from maskmill.models.api import Heads, Images, Texts
from maskmill.models.base import HEAD_MODULES, Model, Stored, TaskSetup, ranking_head
from maskmill.models.packing import Layout, PackedImages, PackedTexts, Pairs
from maskmill.models.vilt.accelerating import accelerate, accelerate_untried
from maskmill.models.vilt.encoder import TextEmbeddings, Transformer
from maskmill.models.vilt.pairing import Alone, attend_alone, attend_together

_LARGEST_EMBEDDING = 256
PROJECTIONS = ("text_projection", "image_projection")


@dataclass(frozen=True)
class ViltBlueprint:
    """Everything needed to build a `Vilt` and to prepare its inputs. A weights file stores it."""

    model: ModelSettings
    images: ImageSettings
    text: TextSettings
    vocabulary: int
    patch_width: int
    heads: Heads


class Vilt(Model):
    """One transformer over a text's tokens and an image's patches, with the blueprint's heads."""

    def __init__(self, blueprint: ViltBlueprint) -> None:
        settings = blueprint.model
        heads = blueprint.heads
        width = settings.width
        super().__init__(heads, blueprint.text, blueprint.images, width, blueprint.patch_width)
        self.blueprint = blueprint
        self.text_embeddings = TextEmbeddings(blueprint.vocabulary, self.text.max_tokens, width)
        # The modalities: one for the text, and one for each image of an example.
        self.token_type_embeddings = nn.Embedding(1 + max(1, heads.statement_images), width)
        self.drop = nn.Dropout(settings.dropout)
        self.transformer = Transformer(settings, blueprint.images, blueprint.patch_width)
        self.add_heads(blueprint.vocabulary)
        # These layers come last, so that with one seed the others start the same without them.
        if heads.embed:
            self.text_projection = nn.Linear(width, min(width, _LARGEST_EMBEDDING))
            self.image_projection = nn.Linear(width, min(width, _LARGEST_EMBEDDING))

    def initialise(self, seed: int) -> "Vilt":
        """Draw the initial weights from `seed`, and return the model."""
        initialise(self, self.blueprint.model.init_std, seed)
        if self.heads.embed:
            # The projections start as the identity. From small random weights, a small model's
            # embeddings would keep fewer dimensions.
            for name in PROJECTIONS:
                nn.init.eye_(self.get_parameter(f"{name}.weight"))
        return self

    # The packed methods give the same states as `fuse`, and spend no work on padding.

    def text_tokens(self, texts: PackedTexts) -> Tensor:
        return self.text_embeddings(texts.ids, texts.positions)

    def image_tokens(self, images: PackedImages) -> Tensor:
        return self.transformer.embed(images)

    def fuse_packed(self, text: Tensor, image: Tensor, pairs: Pairs, read: Tensor | None) -> Tensor:
        x = self.drop(torch.cat([text, image]).index_select(0, pairs.sources))
        return self.transformer(x + self.token_type_embeddings(pairs.modality), pairs, read)

    def before_pairing(self, tokens: Tensor, layout: Layout, is_image: bool) -> Alone:
        """Run the first block's attention within each text, or within the image."""
        x = tokens + self.token_type_embeddings.weight[int(is_image)]
        first = self.transformer.blocks[0]
        return attend_alone(x, first.project(x), first.heads, layout)

    def first_states(self, text: Alone, image: Alone, pairs: Pairs) -> Tensor:
        x, attended = attend_together(text, image, pairs.sources)
        return self.transformer(x, pairs, pairs.starts, first_attended=attended)

    def _padded_text(self, texts: Texts) -> Tensor:
        """Return (texts, tokens, width): the transformer's input for padded texts."""
        positions = torch.arange(texts.ids.shape[1], device=texts.ids.device)
        x = self.drop(self.text_embeddings(texts.ids, positions))
        return x + self.token_type_embeddings.weight[0]

    def _padded_image(self, images: Images) -> tuple[Tensor, Tensor]:
        """Return the transformer's input (images, 1 + patches, width), and its padding mask."""
        x = self.drop(self.transformer.embed_padded(images)) + self.token_type_embeddings.weight[1]
        return x, F.pad(images.mask, (1, 0), value=True)

    def fuse(self, texts: Texts, images: Images) -> Tensor:
        image, image_mask = self._padded_image(images)
        x = torch.cat([self._padded_text(texts), image], dim=1)
        states = self.transformer.padded_states(x, torch.cat([texts.mask, image_mask], dim=1))
        tokens = texts.ids.shape[1]
        return torch.cat([states[:, :tokens], states[:, tokens + 1 :]], dim=1)  # no class token

    def embed_texts(self, texts: Texts) -> Tensor:
        """Run the transformer on the text alone, and project the mean of its states."""
        mean = self.transformer.mean_states(self._padded_text(texts), texts.mask)
        return F.normalize(self.text_projection(mean).float(), dim=1)

    def embed_images(self, images: Images) -> Tensor:
        """Run the transformer on the image alone, and project the mean of its states."""
        mean = self.transformer.mean_states(*self._padded_image(images))
        return F.normalize(self.image_projection(mean).float(), dim=1)

    def attention(self, texts: Texts, images: Images) -> Tensor:
        image, image_mask = self._padded_image(images)
        x = torch.cat([self._padded_text(texts), image], dim=1)
        weights = self.transformer.first_attention(x, torch.cat([texts.mask, image_mask], dim=1))
        return weights[:, : texts.ids.shape[1]]

    def stored(self) -> Stored:
        return Stored("weights", self.blueprint, self.state_dict())

    def for_task(self, task: TaskSetup) -> "Vilt":
        """Return a copy of this encoder under the task's new heads, or `self` if it has none."""
        if task.heads is None:
            return self
        settings = replace(self.blueprint.model, dropout=task.dropout)
        model = Vilt(replace(self.blueprint, model=settings, heads=task.heads))
        model.initialise(task.seed)
        pretrained = self.state_dict()
        dropped = HEAD_MODULES if task.heads.embed else (*HEAD_MODULES, *PROJECTIONS)
        state = {name: value for name, value in pretrained.items() if not name.startswith(dropped)}
        # A second image's modality starts as a copy of the first's.
        modalities = pretrained["token_type_embeddings.weight"]
        rows = torch.arange(model.token_type_embeddings.num_embeddings)
        state["token_type_embeddings.weight"] = modalities[rows.clamp(max=len(modalities) - 1)]
        if task.heads.rank:
            state |= ranking_head(pretrained)
        load_strictly(model, state, "the parent run", may_lack=(*HEAD_MODULES, *PROJECTIONS))
        return model

    def accelerate(self, half: bool, fused: bool, backend: str | None) -> list[str]:
        return accelerate(self.transformer, half, fused, backend)

    def accelerate_scoring(self, backend: str | None) -> bool:
        accelerate_untried(self.transformer, backend)
        return True
