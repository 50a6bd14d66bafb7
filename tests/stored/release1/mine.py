import numpy as np
from palette import COLOURS


def colours(captions, rate, draws):
    chance = draws.per_unit("colours", captions.group_ids)
    return np.isin(captions.words, COLOURS) & (chance < 2 * rate)
