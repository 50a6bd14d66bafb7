"""transformers' ViLT with our weights, used as its documentation shows."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.core.settings import ImageSettings
from maskmill.data.images.decoding import decode
from maskmill.data.store.reading import Store
from maskmill.models.vilt.exporting import transformers_config, transformers_state
from maskmill.models.vilt.model import Vilt

Inputs = dict[str, Tensor]


def model_of(ours: Vilt, kind: str) -> Any:
    config = transformers.ViltConfig(**transformers_config(ours))
    model = getattr(transformers, kind)(config)
    state = transformers_state(ours)
    # Assigning also unties the decoder from the embeddings, as in ViLT.
    model.load_state_dict({name: state[name] for name in model.state_dict()}, assign=True)
    return model


class Pretrainer(nn.Module):
    """MLM, and matching by a linear layer on the pooler. It has no word-patch alignment."""

    def __init__(self, ours: Vilt) -> None:
        super().__init__()
        self.model = model_of(ours, "ViltForMaskedLM")
        self.matching = nn.Linear(ours.blueprint.model.width, 2)
        self.matching.load_state_dict(ours.itm_score["fc"].state_dict())

    def forward(self, masked: Inputs, clean: Inputs, matches: Tensor) -> Tensor:
        pooled = self.model.vilt(**clean).pooler_output
        return self.model(**masked).loss + F.cross_entropy(self.matching(pooled).float(), matches)


def tokenizer_of(store: Store) -> Any:
    return transformers.BertTokenizer(
        vocab=Tokenizer.from_str(store.tokenizer.definition).get_vocab()
    )


def image_processor(settings: ImageSettings) -> Any:
    """Its Pillow backend gives our pixels, and its default one those of `fast_resize`."""
    kind = "ViltImageProcessor" if settings.fast_resize else "ViltImageProcessorPil"
    options = {"size": {"shortest_edge": settings.size}, "size_divisor": settings.patch}
    return getattr(transformers, kind)(**options)


def inputs_of(
    store: Store, settings: ImageSettings, ids: NDArray, images: Sequence[int], device: torch.device
) -> Inputs:
    """Texts padded to the longest, and images to the largest."""
    pixels = image_processor(settings)(
        [decode(store.image(n)) for n in images], return_tensors="pt"
    )
    tokens = torch.tensor(ids[:, : (ids != store.tokenizer.pad_id).sum(axis=1).max()]).long()
    texts = {"input_ids": tokens, "attention_mask": (tokens != store.tokenizer.pad_id).long()}
    return {name: value.to(device) for name, value in (texts | dict(pixels)).items()}
