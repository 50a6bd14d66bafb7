"""Arms: the entries of `grid.strategies`, such as uniform, span_matched or uniform+no_image."""

from maskmill.core.errors import InputError, suggest
from maskmill.core.plugins import is_plugin
from maskmill.masking.strategies import MATCHED_SUFFIX, NO_MLM, STRATEGIES
from maskmill.models.families import shipped_families

EDITED_SUFFIX = "_edited"  # with BERT's edits in place of [MASK] and random tokens
BASELINE_PREFIX = "baseline "  # begins the name of the variant that a baseline is scored under
MASKING_ARMS = tuple(
    name + matched + edited
    for edited in ("", EDITED_SUFFIX)
    for matched in ("", MATCHED_SUFFIX)
    for name in STRATEGIES
)


def split_arm(name: str) -> tuple[str, str]:
    """Split a name such as uniform+no_image into its arm and its variant ("" if it has none)."""
    arm, _, variant = name.partition("+")
    return arm, variant


def strategy_of(arm: str) -> str:
    """Return an arm's masking strategy, without the suffixes _matched and _edited."""
    return arm.removesuffix(EDITED_SUFFIX).removesuffix(MATCHED_SUFFIX)


def is_matched(arm: str) -> bool:
    """Return whether an arm uses the rate-matched form of its strategy."""
    return arm.removesuffix(EDITED_SUFFIX).endswith(MATCHED_SUFFIX)


def check_arm(name: str) -> str:
    """Return `name`, or raise an InputError if it is no built-in arm and no module:function."""
    family_arms = (arm for family in shipped_families().values() for arm in family.arms)
    known = (*MASKING_ARMS, NO_MLM, *family_arms)
    arm, _ = split_arm(name)
    if name.endswith("+") or not (arm in known or is_plugin(strategy_of(arm))):
        raise InputError(
            f"{name!r} is not valid. {suggest(arm, known)} Name your own as module:function."
        )
    return name
