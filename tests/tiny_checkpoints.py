"""Tiny random ViLT, CLIP and SigLIP checkpoints, saved by transformers with their processors."""

import io
import string

import sentencepiece
import torch
import transformers

from maskmill.data.sources import scene_language
from maskmill.data.text.tokenizer import SPECIAL_TOKENS

_TOWER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"intermediate_size": 32}
_VISION = _TOWER | {"image_size": 32, "patch_size": 8}
_WORDS = [piece for piece in scene_language.PIECES if piece.isalpha()]


def _clip(_folder):
    letters = [*string.ascii_lowercase, *".,?'"]
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "th", "the</w>"]
    pieces += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [("t", "h"), ("th", "e</w>")])
    ends = {"bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    config = transformers.CLIPConfig(
        text_config=_TOWER | ends | {"vocab_size": len(pieces)},
        vision_config=_VISION,
        projection_dim=12,
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    return transformers.CLIPModel(config), transformers.CLIPProcessor(images, tokenizer)


def _siglip(folder):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(_WORDS), " ".join(reversed(_WORDS))] * 5),
        model_writer=trained,
        vocab_size=70,
        hard_vocab_limit=False,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    (folder / "spiece.model").write_bytes(trained.getvalue())
    tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"))
    config = transformers.SiglipConfig(
        text_config=_TOWER | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 1},
        vision_config=_VISION,
    )
    images = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    return transformers.SiglipModel(config), transformers.SiglipProcessor(images, tokenizer)


def _vilt(_folder):
    pieces = [*SPECIAL_TOKENS, *scene_language.PIECES]
    tokenizer = transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)})
    config = transformers.ViltConfig(**_VISION, vocab_size=len(pieces), max_position_embeddings=30)
    images = transformers.ViltImageProcessorPil(size={"shortest_edge": 32}, size_divisor=8)
    model = transformers.ViltForImageAndTextRetrieval(config)
    return model, transformers.ViltProcessor(images, tokenizer)


def save_checkpoint(kind, folder, seed=0):
    """Save a checkpoint of this kind in `folder`. Return its model and its processor."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    model, processor = {"clip": _clip, "siglip": _siglip, "vilt": _vilt}[kind](folder)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor
