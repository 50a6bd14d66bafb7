"""Classify the names in the column `strategy`: masking strategies, variants and ViLEM's arms."""

import re
from collections.abc import Iterable

from maskmill.masking.strategies import NO_MLM

PAPER_STRATEGIES = ("uniform", "whole_word", "noun_verb", "span", "pmi")
BASELINE = "vilem_baseline"
# A strategy of the user's own, such as vilem_like:mine, does not match.
_VILEM_ARM = re.compile(r"vilem\w*(\+.*)?")


def is_vilem_arm(strategy: str) -> bool:
    return bool(_VILEM_ARM.fullmatch(strategy))


def variant_of(strategy: str) -> str:
    """Return "no_image" for "uniform+no_image", and "" for a strategy without a variant."""
    return strategy.partition("+")[2]


def masking_strategies(strategies: Iterable[str], focus: str = "") -> list[str]:
    """Return the names that are compared with one another as masking strategies.

    This leaves out no_mlm and ViLEM's arms. It also leaves out a variant such as uniform+no_image,
    unless that is the `focus` or all the names are variants.
    """
    names = dict.fromkeys(strategies)
    masking = [name for name in names if name != NO_MLM and not is_vilem_arm(name)]
    return [name for name in masking if not variant_of(name) or name == focus] or masking
