"""transformers' CLIP or SigLIP, with the methods that a user's model has, and its own loss."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, logging

from maskmill.core.errors import InputError
from maskmill.data.text.tokenizer import TOKENIZER_FILE
from maskmill.models.api import Images, Setup, Texts
from maskmill.models.clip.family import ClipSettings

_LARGEST_SCALE = 100  # CLIP's limit on the factor of its logits
logging.set_verbosity_error()  # Any SigLIP's config draws a warning about unused token ids.


def _pretrained(folder: Path) -> Any:
    """Load the model in `folder`. transformers alone would leave missing weights random."""
    towers, report = AutoModel.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
    )
    unfit = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if unfit:
        raise InputError(
            f"{folder}: {min(unfit)} is missing, or does not fit the config. Name a checkpoint "
            "with both towers."
        )
    return towers.train()


class Clip(nn.Module):
    """A text tower and an image tower. Their outputs are those of transformers' own methods."""

    mean: Tensor  # (3,)
    std: Tensor  # (3,)
    # Both describe the checkpoint's tokenizer, and are kept with the weights.
    pad_id: Tensor
    has_first_token: Tensor

    def __init__(self, setup: Setup[ClipSettings]) -> None:
        super().__init__()
        settings = setup.settings
        pad_id, has_first_token = 0, True
        if setup.models:
            folder = setup.models / str(settings.checkpoint)
            self.towers = _pretrained(folder)
            tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
            ends = tokenizer.encode("").ids
            pad_id = (tokenizer.padding or {}).get("pad_id", ends[-1])
            has_first_token = len(ends) > 1
        else:
            config = AutoConfig.for_model(**json.loads(settings.config))
            self.towers = AutoModel.from_config(config, dtype=torch.float32)
        config = self.towers.config
        if setup.models and setup.vocabulary > config.text_config.vocab_size:
            raise InputError(
                f"{settings.checkpoint}: the model has {config.text_config.vocab_size} tokens, and "
                f"its tokenizer has {setup.vocabulary}. Save the model with its own tokenizer."
            )
        self.is_siglip = config.model_type == "siglip"
        self.width = config.vision_config.hidden_size
        self.register_buffer("mean", torch.tensor(settings.mean))
        self.register_buffer("std", torch.tensor(settings.std))
        self.register_buffer("pad_id", torch.tensor(pad_id))
        self.register_buffer("has_first_token", torch.tensor(has_first_token))
        # `OwnLoss` trains copies of the scale and the bias.
        for parameter in self.towers.parameters(recurse=False):
            parameter.requires_grad_(False)

    def embed_texts(self, texts: Texts) -> Tensor:
        if not self.is_siglip:
            return self.towers.get_text_features(input_ids=texts.ids).pooler_output
        # SigLIP reads its last position and attends to the padding, so every text must be padded
        # to the full length. Shorter padding gives no error, and a far lower recall.
        length = self.towers.config.text_config.max_position_embeddings
        spare = (0, length + 1 - texts.ids.shape[1])
        ids = F.pad(texts.ids, spare).where(F.pad(texts.mask, spare), self.pad_id)
        ids = ids[:, :-1].where(self.has_first_token, ids[:, 1:])
        return self.towers.get_text_features(input_ids=ids).pooler_output

    def _image_states(self, images: Images) -> tuple[Tensor, Tensor | None]:
        """Return the final states of any [CLS] and of the visible patches, and their mask.

        This is the image tower's own forward pass, with the hidden patches left out.
        """
        tower = self.towers.vision_model
        pixels = ((images.values / 255 - self.mean) / self.std).permute(0, 3, 1, 2)
        x = tower.embeddings(pixels)
        first = 0 if self.is_siglip else 1
        patches, mask = images.visible(x[:, first:])
        x = patches if self.is_siglip else tower.pre_layrnorm(torch.cat([x[:, :1], patches], dim=1))
        mask = None if mask is None else F.pad(mask, (first, 0), value=True)
        keys = None if mask is None else mask[:, None, None]
        states = tower.encoder(inputs_embeds=x, attention_mask=keys).last_hidden_state
        return tower.post_layernorm(states), mask

    def embed_images(self, images: Images) -> Tensor:
        states, mask = self._image_states(images)
        if not self.is_siglip:
            return self.towers.visual_projection(states[:, 0])
        head = self.towers.vision_model.head
        probe = head.probe.expand(len(states), 1, -1)
        padding = None if mask is None else ~mask
        pooled = head.attention(probe, states, states, padding, need_weights=False)[0][:, 0]
        return pooled + head.mlp(head.layernorm(pooled))

    def encode_patches(self, images: Images) -> Tensor:
        states, _ = self._image_states(images)
        return states if self.is_siglip else states[:, 1:]


class OwnLoss(nn.Module):
    """The loss that the checkpoint was trained with, from the scale and the bias that it learned.

    That is a softmax over the step's pairs for CLIP, and a sigmoid on each pair for SigLIP. All
    the captions of an image are its positives.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        towers = model.module.towers
        self._is_sigmoid = model.module.is_siglip
        self.log_scale = nn.Parameter(towers.logit_scale.detach().clone().squeeze())
        if self._is_sigmoid:
            self.bias = nn.Parameter(towers.logit_bias.detach().clone().squeeze())

    def step_loss(self, images: Tensor, texts: Tensor, same_image: Tensor) -> Tensor:
        cosines = images @ texts.T
        if self._is_sigmoid:
            logits = cosines * self.log_scale.exp() + self.bias
            return -F.logsigmoid(logits.where(same_image, -logits)).sum() / len(logits)
        logits = cosines * self.log_scale.clamp(max=math.log(_LARGEST_SCALE)).exp()
        targets = F.normalize(same_image.float(), p=1, dim=1)
        return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
