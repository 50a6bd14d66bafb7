"""Initialise ViLT's text embeddings, blocks and MLM head from a pretrained BERT-like model."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskmill.core.errors import InputError
from maskmill.core.tensors import State
from maskmill.models.packing import pack_pairs, pack_texts
from maskmill.models.vilt.model import Vilt

_FIX = "Set model.text_init to a BERT, a RoBERTa or a DistilBERT."
# For each part of a block, a pattern for its name in BERT or RoBERTa, and in DistilBERT.
_BLOCK_PARTS = {
    "query": r"attention\.(self\.query|q_lin)",
    "key": r"attention\.(self\.key|k_lin)",
    "value": r"attention\.(self\.value|v_lin)",
    "attn.proj": r"attention\.(output\.dense|out_lin)",
    "norm1": r"(attention\.output\.LayerNorm|sa_layer_norm)",
    "mlp.fc1": r"(intermediate\.dense|ffn\.lin1)",
    "mlp.fc2": r"(output\.dense|ffn\.lin2)",
    "norm2": r"(output\.LayerNorm|output_layer_norm)",
}
# The same for the MLM head, whose parts have another name in each of the three.
_HEAD_PARTS = {
    "dense": r"(cls\.predictions\.transform\.dense|lm_head\.dense|vocab_transform)",
    "LayerNorm": r"(cls\.predictions\.transform\.LayerNorm|lm_head\.layer_norm|vocab_layer_norm)",
}
_TOLERANCE = 0.01  # relative; RoBERTa has another LayerNorm epsilon


def _find(state: State, pattern: str) -> torch.Tensor:
    """Return the first tensor whose whole name matches `pattern`, or raise KeyError."""
    for name, tensor in state.items():
        if re.fullmatch(pattern, name):
            return tensor
    raise KeyError(pattern)


def _require_shape(model: Vilt, source: Any, folder: Path) -> None:
    """Raise unless the study's model has the shape and vocabulary of the pretrained `source`."""
    config = source.config
    settings = model.blueprint.model
    hidden = getattr(config, "intermediate_size", None) or config.hidden_dim
    required = {
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "mlp_ratio": hidden // config.hidden_size,
    }
    fixes = [
        f"model.{key} to {value}"
        for key, value in required.items()
        if getattr(settings, key) != value
    ]
    if fixes:
        raise InputError(f"{folder}: model.text_init has another shape. Set {', '.join(fixes)}.")
    if config.vocab_size != model.blueprint.vocabulary:
        raise InputError(
            f"{folder}: model.text_init has {config.vocab_size} tokens, and text.tokenizer has "
            f"{model.blueprint.vocabulary}. Name this model's tokenizer in text.tokenizer."
        )


def _encoder_weights(model: Vilt, encoder: Any) -> State:
    """Return the pretrained `encoder`'s embeddings and blocks, under ViLT's names."""
    state = encoder.state_dict()
    embeddings = encoder.embeddings
    # RoBERTa counts positions from after its padding token's id.
    first_position = getattr(embeddings, "padding_idx", -1) + 1
    positions = embeddings.position_embeddings.weight[first_position:]
    segments = torch.zeros_like(model.text_embeddings.token_type_embeddings.weight)
    if hasattr(embeddings, "token_type_embeddings"):
        segments[0] = embeddings.token_type_embeddings.weight[0]
    modalities = model.token_type_embeddings.weight.clone()
    # With a zero text modality, a text on its own starts with the pretrained model's states.
    modalities[0] = 0
    weights = {
        "text_embeddings.word_embeddings.weight": embeddings.word_embeddings.weight,
        "text_embeddings.position_embeddings.weight": positions[: model.blueprint.text.max_tokens],
        "text_embeddings.token_type_embeddings.weight": segments,
        "token_type_embeddings.weight": modalities,
    }
    for kind in ("weight", "bias"):
        weights[f"text_embeddings.LayerNorm.{kind}"] = getattr(embeddings.LayerNorm, kind)
        for layer in range(model.blueprint.model.layers):
            parts = {
                part: _find(state, rf"\w+\.layer\.{layer}\.{pattern}\.{kind}")
                for part, pattern in _BLOCK_PARTS.items()
            }
            parts["attn.qkv"] = torch.cat([parts.pop(part) for part in ("query", "key", "value")])
            for part, tensor in parts.items():
                weights[f"transformer.blocks.{layer}.{part}.{kind}"] = tensor
    return weights


def _head_weights(model: Vilt, source: Any) -> State:
    """Return the pretrained MLM head under ViLT's names, cut to the tokens `model` predicts."""
    state = source.state_dict()
    decoder = source.get_output_embeddings()
    weights = {
        f"mlm_score.transform.{part}.{kind}": _find(state, rf"{pattern}\.{kind}")
        for part, pattern in _HEAD_PARTS.items()
        for kind in ("weight", "bias")
    }
    weights["mlm_score.decoder.weight"] = decoder.weight[model.mlm_score.tokens]
    weights["mlm_score.bias"] = decoder.bias[model.mlm_score.tokens]
    return weights


def _agrees(model: Vilt, encoder: Any) -> bool:
    """Return whether `model` gives the pretrained `encoder`'s states on a short text.

    Weights can load without an error although the architecture differs, as in its activation.
    """
    length = min(8, model.blueprint.text.max_tokens)
    ids = np.linspace(5, model.blueprint.vocabulary - 2, length).astype(np.int64)[None]
    lengths = np.array([length])
    zero = np.array([0])
    # One pair: the text, and an image with no patches.
    pairs = pack_pairs(lengths, counts=zero, text_of=zero, image_of=zero, class_token=False)
    was_training = model.training
    text = model.eval().text_tokens(pack_texts(ids, lengths))
    actual = model.fuse_packed(text, text[:0], pairs, None)
    model.train(was_training)
    expected = encoder(torch.from_numpy(ids)).last_hidden_state[0]
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


@torch.no_grad()
def load_text_model(model: Vilt, folder: Path) -> None:
    """Copy the model in `folder` into `model`. The image's embedding and the pooler stay new."""
    from transformers import AutoModelForMaskedLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        source, loading = AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
        source.float().eval()
        _require_shape(model, source, folder)
        missing = loading["missing_keys"]
        encoder_prefix = f"{source.base_model_prefix}."
        missing_in_encoder = sorted(name for name in missing if name.startswith(encoder_prefix))
        if missing_in_encoder:
            raise InputError(
                f"{folder}: these weights lack {missing_in_encoder[0]}. Get them again."
            )
        weights = _encoder_weights(model, source.base_model)
        if model.blueprint.heads.mlm and not missing:
            weights |= _head_weights(model, source)
        model.load_state_dict(weights, strict=False)
    except InputError:
        raise
    except (AttributeError, KeyError, OSError, RuntimeError, ValueError):
        raise InputError(f"{folder}: this model is not laid out as BERT is. {_FIX}") from None
    if not _agrees(model, source.base_model):
        raise InputError(f"{folder}: this model's blocks do not compute what BERT's do. {_FIX}")
