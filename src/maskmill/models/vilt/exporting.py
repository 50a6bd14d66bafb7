"""Write a model as a folder for transformers' ViLT classes."""

from pathlib import Path

import torch

from maskmill.core.tensors import State, write_safetensors
from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.models.base import ranking_head
from maskmill.models.vilt.model import Vilt
from maskmill.models.vilt.names import to_transformers

# transformers needs a logit for every token. An MLM head that predicts only the tokens of its
# corpus gives this one to all other tokens.
_IMPOSSIBLE_LOGIT = -1e4


def transformers_classes(model: Vilt) -> list[str]:
    """Return the names of the transformers classes whose heads this model has."""
    heads = model.blueprint.heads
    present = {
        "ViltForMaskedLM": heads.mlm,
        "ViltForImageAndTextRetrieval": heads.rank or heads.itm,
        "ViltForQuestionAnswering": heads.answers,
        "ViltForImagesAndTextClassification": heads.statement_images,
    }
    return [name for name, has_head in present.items() if has_head] or ["ViltModel"]


def transformers_state(model: Vilt) -> State:
    """Return the model's weights with transformers' names and shapes.

    transformers has no matching head, so that head's "match" row is also written as the retrieval
    head. The projections for embedding are left out.
    """
    state = {
        name: tensor for name, tensor in model.state_dict().items() if "_projection." not in name
    }
    state |= ranking_head(state)
    if model.blueprint.heads.mlm_tokens:
        tokens = model.mlm_score.tokens
        vocabulary = model.blueprint.vocabulary
        weight = torch.zeros(vocabulary, model.blueprint.model.width)
        bias = torch.full((vocabulary,), _IMPOSSIBLE_LOGIT)
        for name, full in (("mlm_score.decoder.weight", weight), ("mlm_score.bias", bias)):
            state[name] = full.index_copy(0, tokens, state[name])
    return to_transformers(state)


def transformers_config(model: Vilt) -> dict[str, object]:
    """Return the keywords of the `ViltConfig` that describes this model."""
    blueprint = model.blueprint
    settings = blueprint.model
    heads = blueprint.heads
    config = {
        "architectures": transformers_classes(model),
        "vocab_size": blueprint.vocabulary,
        "max_position_embeddings": blueprint.text.max_tokens,
        "modality_type_vocab_size": model.token_type_embeddings.num_embeddings,
        "hidden_size": settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "intermediate_size": settings.width * settings.mlp_ratio,
        "hidden_dropout_prob": settings.dropout,
        "image_size": blueprint.images.size,
        "patch_size": blueprint.images.patch,
        "num_images": heads.statement_images or -1,
        "tie_word_embeddings": False,
    }
    labels = heads.answers
    if not labels and heads.statement_images:
        labels = ("False", "True")
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
    return config


def export(model: Vilt, tokenizer: TextTokenizer, folder: Path) -> None:
    """Write the model's config, weights and processor into `folder`."""
    import transformers
    from tokenizers import Tokenizer

    blueprint = model.blueprint
    transformers.ViltConfig(**transformers_config(model)).save_pretrained(folder)
    write_safetensors(folder / "model.safetensors", transformers_state(model), {"format": "pt"})
    fast_tokenizer = Tokenizer.from_str(tokenizer.definition)
    transformers.ViltProcessor(
        transformers.ViltImageProcessorPil(
            size={"shortest_edge": blueprint.images.size}, size_divisor=blueprint.images.patch
        ),
        transformers.BertTokenizer(
            vocab=fast_tokenizer.get_vocab(),
            do_lower_case=getattr(fast_tokenizer.normalizer, "lowercase", True),
            model_max_length=blueprint.text.max_tokens,
        ),
    ).save_pretrained(folder)
