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
    corrupted, (rows, columns) = token_ids.astype(np.int64), np.nonzero(selected)
    fate, seen = draws.uniform_at("corruption", rows, columns), corrupted[selected]
    if shares.edit:
        assert edited is not None
        other = np.where(edited[selected] == seen, mask_id, edited[selected])
        seen = np.where(fate >= 1 - shares.edit, other, seen)
    random = np.flatnonzero((fate >= shares.mask) & (fate < shares.mask + shares.random))
    drawn = draws.uniform_at("replacement", rows[random], columns[random]) * len(ordinary_ids)
    seen[random] = ordinary_ids[drawn.astype(np.int64)]
    corrupted[selected] = np.where(fate < shares.mask, mask_id, seen)
    return corrupted
