"""The masking paper's published tables. None of these numbers was measured by maskmill."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis.statistics.estimates import FINETUNING_NOISE
from maskmill.core.errors import InputError
from maskmill.study.arm_kinds import PAPER_STRATEGIES

FOLDER = Path(__file__).with_name("published")
LOW = 0.15
HIGH = 0.6
SEEDS = 3
RIVAL_RUNS = 12  # the runs of the four other strategies, in Table 2
SPLIT = "published"  # The paper's splits are not all stated, and are never pooled with ours.
TASKS = ("vqa", "nlvr2", "flickr30k", "coco")
STRATEGIES = PAPER_STRATEGIES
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
    """Return the paper's Table 2, in the columns of `competitiveness`."""
    rows = _ordered(pd.read_csv(FOLDER / "masking_table2_competitiveness.csv"))
    keys = rows[["task", "metric"]].assign(split=SPLIT, rate=rows["masking_rate"])
    return keys.assign(competitiveness=rows["p_uniform_better"], pairs=SEEDS * RIVAL_RUNS)


def comparable_tasks(scores: pd.DataFrame, study: Mapping[str, Any]) -> list[str]:
    """Return the tasks whose scores can be set beside the paper's.

    The study's manifest lists them. Without one, a task counts if it has the paper's name.
    """
    named = [task for task in TASKS if task in set(scores["task"])]
    return [task for task in named if task in study.get("comparable", named)]


def published_settings(table: int) -> pd.DataFrame:
    """Return the paper's Table 1 or Table 3, as printed."""
    (path,) = FOLDER.glob(f"masking_table{table}_*.csv")
    return pd.read_csv(path, dtype=str)
