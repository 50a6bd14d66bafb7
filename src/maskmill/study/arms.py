"""The names that a grid's `strategies` can take."""

from maskmill.masking.editing import Editing
from maskmill.masking.strategies import MATCHED_SUFFIX, STRATEGIES

EDITED_SUFFIX = "_edited"  # ViLT, with BERT's edits in place of [MASK] and random tokens
MORE_DATA_SUFFIX = "_more_data"  # ViLEM, also pretrained on vilem.more_data
BASELINE = "vilem_baseline"
_SWITCHES: dict[str, dict[str, bool]] = {
    "vilem": {},
    "vilem_no_function_words": {"function_words": False},
    "vilem_no_synonyms": {"synonyms": False},
}
VILT_ARMS = tuple(
    name + matched + edited
    for edited in ("", EDITED_SUFFIX)
    for matched in ("", MATCHED_SUFFIX)
    for name in STRATEGIES
)
VILEM_ARMS = tuple(
    name + more for more in ("", MORE_DATA_SUFFIX) for name in (*_SWITCHES, BASELINE)
)


def editing_of(variant: str, rate: float) -> Editing | None:
    return None if variant == BASELINE else Editing(rate, **_SWITCHES[variant])


def kinds_for(arm: str) -> tuple[str, ...]:
    """The kinds of task that this arm's model can be scored on."""
    if arm in VILEM_ARMS:
        return "captions", "contrasts", "clips"
    return "captions", "contrasts", "questions", "statements"
