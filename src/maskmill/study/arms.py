"""The names that a grid's `strategies` can take."""

from maskmill.errors import InputError, suggest
from maskmill.masking.editing import Editing
from maskmill.masking.own import is_own
from maskmill.masking.strategies import MATCHED_SUFFIX, NO_MLM, STRATEGIES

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


def split_arm(name: str) -> tuple[str, str]:
    """`uniform+no_image` is the arm uniform, with the settings of the variant no_image."""
    arm, _, variant = name.partition("+")
    return arm, variant


def strategy_of(arm: str) -> str:
    return arm.removesuffix(EDITED_SUFFIX).removesuffix(MATCHED_SUFFIX)


def check_arm(name: str) -> str:
    arm, known = split_arm(name)[0], (*VILT_ARMS, NO_MLM, *VILEM_ARMS)
    if name.endswith("+") or not (arm in known or is_own(strategy_of(arm))):
        raise InputError(
            f"{name!r} is not valid. {suggest(arm, known)} Name your own as module:function."
        )
    return name


def rate_of(arm: str, rate: float) -> float:
    """An arm that corrupts nothing is one run at every rate."""
    return 0.0 if arm == NO_MLM or arm.startswith(BASELINE) else rate


def editing_of(variant: str, rate: float) -> Editing | None:
    return None if variant == BASELINE else Editing(rate, **_SWITCHES[variant])


def kinds_for(arm: str) -> tuple[str, ...]:
    """The kinds of task that this arm's model can be scored on."""
    if arm in VILEM_ARMS:
        return "captions", "contrasts", "clips"
    return "captions", "contrasts", "questions", "statements"
