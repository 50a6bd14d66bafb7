"""What the names in the column `strategy` stand for."""

import re
from collections.abc import Iterable

import pandas as pd

from maskmill.masking.strategies import NO_MLM

# A strategy of the user's own, such as vilem_like:mine, is not one of these.
_OF_VILEM = re.compile(r"vilem\w*(\+.*)?")


def is_vilem_arm(strategy: str) -> bool:
    return bool(_OF_VILEM.fullmatch(strategy))


def is_vilem(rows: pd.DataFrame) -> pd.Series:
    return rows["strategy"].map(is_vilem_arm).astype(bool)


def variant_of(strategy: str) -> str:
    return strategy.partition("+")[2]


def contenders(strategies: Iterable[str], focus: str = "") -> list[str]:
    """Those that are compared as masking strategies. No MLM and ViLEM's arms are none, and nor is
    a variant such as uniform+no_image, unless it is in focus or there are only variants."""
    masking = [n for n in dict.fromkeys(strategies) if n != NO_MLM and not is_vilem_arm(n)]
    return [name for name in masking if not variant_of(name) or name == focus] or masking
