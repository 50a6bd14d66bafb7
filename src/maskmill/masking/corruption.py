"""What the model sees in place of a selected token (Uniform Masking, section 2.2)."""

import numpy as np
from numpy.typing import NDArray

from maskmill.core.settings import CorruptionSettings
from maskmill.masking.draws import Draws

_BERT_SHARES = CorruptionSettings()


def corrupt(
    token_ids: NDArray[np.integer],
    selected: NDArray[np.bool_],
    draws: Draws,
    mask_id: int,
    ordinary_ids: NDArray[np.integer],
    shares: CorruptionSettings = _BERT_SHARES,
    edited: NDArray[np.integer] | None = None,
) -> NDArray[np.int64]:
    """Return a copy of `token_ids` in which each selected token is masked, replaced or kept.

    One draw per token decides which, with the probabilities in `shares`.

    token_ids, selected: (batch, tokens).
    ordinary_ids: the ids from which random tokens are drawn, uniformly.
    edited: (batch, tokens), a wrong word for each token. It is needed if `shares.edit` is not 0.
        A token that is to be edited is masked instead if `edited` holds the token itself.
    """
    corrupted = token_ids.astype(np.int64)
    rows, columns = np.nonzero(selected)
    # From 0 to 1, the draw means: mask, random token, keep, edit.
    action = draws.uniform_at("corruption", rows, columns)
    new_ids = corrupted[selected]
    if shares.edit:
        assert edited is not None
        wrong_words = np.where(edited[selected] == new_ids, mask_id, edited[selected])
        new_ids = np.where(action >= 1 - shares.edit, wrong_words, new_ids)
    random = np.flatnonzero((action >= shares.mask) & (action < shares.mask + shares.random))
    drawn = draws.uniform_at("replacement", rows[random], columns[random]) * len(ordinary_ids)
    new_ids[random] = ordinary_ids[drawn.astype(np.int64)]
    corrupted[selected] = np.where(action < shares.mask, mask_id, new_ids)
    return corrupted
