"""The masking paper's published tables. None of these numbers was measured by maskmill."""

import math
from pathlib import Path

import pandas as pd

from maskmill.analysis.statistics.competition import chance_tails
from maskmill.analysis.statistics.estimates import FINETUNING_NOISE
from maskmill.errors import InputError

FOLDER = Path(__file__).with_name("published")
LOW = 0.15
HIGH = 0.6
SEEDS = 3
RIVAL_RUNS = 12  # the runs of the four other strategies, in Table 2
SPLIT = "published"  # The paper's splits are not all stated, and are never pooled with ours.
TASKS = ("vqa", "nlvr2", "flickr30k", "coco")
STRATEGIES = ("uniform", "whole_word", "noun_verb", "span", "pmi")
CREDIT = "Published by Verma et al. (2022); not measured by maskmill."


def _ordered(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort tasks and strategies as the paper does, and recalls as R@1, R@5, R@10."""
    order = {name: place for names in (TASKS, STRATEGIES) for place, name in enumerate(names)}

    def key(column: pd.Series) -> pd.Series:
        return column.map(lambda name: order.get(name, (name[:4], len(name), name)))

    keys = [column for column in ("task", "metric", "strategy") if column in rows]
    return rows.sort_values(keys, key=key, kind="stable", ignore_index=True)


def published_gains(plus_minus: str = "se") -> pd.DataFrame:
    """Return the paper's Table 4, in the columns of `rate_gain`.

    plus_minus: "se" reads the table's ± as a standard error, as its caption says. "sd" reads it
        as the standard deviation of three differences, which the values suggest.
    """
    if plus_minus not in ("se", "sd"):
        raise InputError(f"plus_minus is {plus_minus!r}. Use 'se', as captioned, or 'sd'.")
    rows = _ordered(pd.read_csv(FOLDER / "masking_table4_gain_15_to_60.csv"))
    se = rows["plus_minus"] / (math.sqrt(SEEDS) if plus_minus == "sd" else 1)
    keys = rows[["task", "metric", "strategy"]].assign(split=SPLIT)
    return keys.assign(gain=rows["delta"], se=se, n=SEEDS, noise=FINETUNING_NOISE, paired=False)


def published_competitiveness() -> pd.DataFrame:
    """Return the paper's Table 2, in the columns of `competitiveness`.

    The paper prints no `p`, so it is computed here, for 3 runs against 12.
    """
    rows = _ordered(pd.read_csv(FOLDER / "masking_table2_competitiveness.csv"))
    shares = rows["p_uniform_better"]
    p = [min(1, 2 * min(chance_tails(SEEDS, RIVAL_RUNS, share))) for share in shares]
    keys = rows[["task", "metric"]].assign(split=SPLIT, rate=rows["masking_rate"])
    counts = {"pairs": SEEDS * RIVAL_RUNS, "n": SEEDS, "noise": FINETUNING_NOISE}
    return keys.assign(competitiveness=shares, p=p, **counts)  # type: ignore[arg-type]


def published_settings(table: int) -> pd.DataFrame:
    """Return the paper's Table 1 or Table 3, as printed."""
    (path,) = FOLDER.glob(f"masking_table{table}_*.csv")
    return pd.read_csv(path, dtype=str)
