"""The first block's attention for all pairs of some texts and one image, with the work shared.

In the first block, a text's attention to itself does not depend on the image, nor an image's on the
text. So each is computed once. A pair then needs only the attention across its two parts, and one
softmax weighs that against the log of the sum of the weights that a token gave its own part.

In the shapes, `tokens` counts packed tokens, and `longest` is the length of a padded sequence.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from maskmill.models.packing import Layout, pad_packed


class Alone(NamedTuple):
    """Several texts, or one image, after attending only to themselves."""

    x: Tensor  # (tokens, width): the block's input
    queries: Tensor  # (heads, tokens, head width), already scaled
    attended: Tensor  # (heads, tokens, head width)
    log_weight: Tensor  # (heads, tokens): the log-sum-exp of each query's scores
    keys: Tensor  # (heads, sequences, longest, head width)
    values: Tensor  # (heads, sequences, longest, head width)
    padding: Tensor  # (sequences, longest): True past a sequence's end


def attend_alone(x: Tensor, qkv: Tensor, heads: int, layout: Layout) -> Alone:
    """Attend within each packed sequence. `qkv` is (tokens, 3 * width)."""
    padded = pad_packed(qkv, *layout)
    padding = ~layout.occupied
    q, k, v = padded.unflatten(2, (3, heads, -1)).permute(2, 3, 0, 1, 4).contiguous()
    q = q * q.shape[3] ** -0.5
    scores = (q @ k.mT).float().masked_fill_(padding[:, None], -math.inf)
    attended = scores.softmax(dim=3).to(v.dtype) @ v
    queries, attended, log_weight = (
        each.flatten(1, 2).index_select(1, layout.slots)
        for each in (q, attended, scores.logsumexp(dim=3))
    )
    return Alone(x, queries, attended, log_weight, k, v, padding)


def _text_to_image(texts: Alone, image: Alone) -> Tensor:
    """Return (heads, text tokens, head width): attention's output at the texts' tokens."""
    scores = image.keys[:, 0] @ texts.queries.mT  # (heads, image tokens, text tokens)
    weights = torch.cat([texts.log_weight[:, None], scores], dim=1).softmax(dim=1).to(scores.dtype)
    own = texts.attended * weights[:, 0, :, None]
    return own.baddbmm_(weights[:, 1:].mT, image.values[:, 0])


def _image_to_texts(image: Alone, texts: Alone) -> Tensor:
    """Return (heads, texts, image tokens, head width): attention's output at the image's tokens."""
    scores = (image.queries @ texts.keys.flatten(1, 2).mT).unflatten(2, texts.padding.shape)
    scores.masked_fill_(texts.padding, -math.inf)  # (heads, image tokens, texts, longest)
    own = image.log_weight[:, :, None, None].expand(-1, -1, len(texts.padding), 1)
    weights = torch.cat([own, scores], dim=3).softmax(dim=3).to(scores.dtype).transpose(1, 2)
    return (weights[..., 1:] @ texts.values).addcmul_(weights[..., :1], image.attended[:, None])


def attend_together(texts: Alone, image: Alone, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Pair each text with the image. Return the block's input, and attention's output.

    sources: as in `Pairs`, for each packed token of the pairs its row of [texts; image].
    Both results are (tokens of the pairs, width).
    """
    x = torch.cat([texts.x, image.x]).index_select(0, sources)
    heads, text_tokens, head_width = texts.attended.shape
    # A stable sort lists the texts' tokens in order, and then the image's, pair by pair.
    rows = (sources >= text_tokens).argsort(stable=True)
    attended = texts.attended.new_empty(len(sources), heads, head_width)
    attended.index_copy_(0, rows[:text_tokens], _text_to_image(texts, image).transpose(0, 1))
    of_image = _image_to_texts(image, texts).flatten(1, 2)
    attended.index_copy_(0, rows[text_tokens:], of_image.transpose(0, 1))
    return x, attended.flatten(1)
