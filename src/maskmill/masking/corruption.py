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
    edited: NDArray[np.integer] | None = None,
) -> NDArray[np.int64]:
    """A copy of `token_ids` (batch, tokens) with each selected token masked, replaced or kept.

    One draw per token decides its fate. Random tokens are uniform over `ordinary_ids`. For the
    share `edit`, `edited` has each token's wrong word. One that has no other there is masked.
    """
    width = token_ids.shape[1]
    fate = draws.uniform("corruption", width)
    replacement = ordinary_ids[draws.below("replacement", len(ordinary_ids), width)]
    corrupted = np.where(selected & (fate < shares.mask + shares.random), replacement, token_ids)
    if shares.edit:
        assert edited is not None
        other = np.where(edited == token_ids, mask_id, edited)
        corrupted = np.where(selected & (fate >= 1 - shares.edit), other, corrupted)
    return np.where(selected & (fate < shares.mask), mask_id, corrupted).astype(np.int64)
