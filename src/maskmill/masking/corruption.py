"""What the model sees in place of a selected token (Uniform Masking, section 2.2)."""

import numpy as np
from numpy.typing import NDArray

from maskmill.masking.draws import Draws
from maskmill.settings import CorruptionSettings

_BERT = CorruptionSettings()


def corrupt(
    token_ids: NDArray[np.integer],
    selected: NDArray[np.bool_],
    draws: Draws,
    mask_id: int,
    ordinary_ids: NDArray[np.integer],
    shares: CorruptionSettings = _BERT,
) -> NDArray[np.int64]:
    """A copy of `token_ids` (batch, tokens) with each selected token masked, replaced or kept.

    One draw per token decides among the three. Replacements are uniform over `ordinary_ids`.
    """
    width = token_ids.shape[1]
    fate = draws.uniform("corruption", width)
    replacement = ordinary_ids[draws.below("replacement", len(ordinary_ids), width)]
    corrupted = np.where(selected & (fate < shares.mask + shares.random), replacement, token_ids)
    return np.where(selected & (fate < shares.mask), mask_id, corrupted).astype(np.int64)
