"""The names that a grid's `strategies` can take."""

from maskmill.errors import InputError, suggest
from maskmill.masking.strategies import MATCHED_SUFFIX, NO_MLM, STRATEGIES
from maskmill.models.families import shipped_families
from maskmill.plugins import is_plugin

EDITED_SUFFIX = "_edited"  # with BERT's edits in place of [MASK] and random tokens
MASKING_ARMS = tuple(
    name + matched + edited
    for edited in ("", EDITED_SUFFIX)
    for matched in ("", MATCHED_SUFFIX)
    for name in STRATEGIES
)


def split_arm(name: str) -> tuple[str, str]:
    """`uniform+no_image` is the arm uniform, with the settings of the variant no_image."""
    arm, _, variant = name.partition("+")
    return arm, variant


def strategy_of(arm: str) -> str:
    return arm.removesuffix(EDITED_SUFFIX).removesuffix(MATCHED_SUFFIX)


def is_matched(arm: str) -> bool:
    return arm.removesuffix(EDITED_SUFFIX).endswith(MATCHED_SUFFIX)


def check_arm(name: str) -> str:
    of_families = (arm for family in shipped_families().values() for arm in family.arms)
    arm, known = split_arm(name)[0], (*MASKING_ARMS, NO_MLM, *of_families)
    if name.endswith("+") or not (arm in known or is_plugin(strategy_of(arm))):
        raise InputError(
            f"{name!r} is not valid. {suggest(arm, known)} Name your own as module:function."
        )
    return name
