"""What became of a data set's records, and how much of it may be unusable."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maskmill import limits

BROKEN = "texts of missing or broken images"
SHARED = "training captions of images that are also held out"
_NOTABLE_UNKNOWN = 0.02


def unknown_tokens(share: float) -> str:
    return (
        f"{share:.0%} of the tokens are [UNK], which a model cannot tell apart. Set text.tokenizer "
        "(or --tokenizer) to one that knows the language, such as FacebookAI/xlm-roberta-base."
    )


@dataclass(frozen=True)
class Tolerance:
    max_rejected: float = limits.REJECTED_SHARE
    max_unknown: float = limits.UNKNOWN_SHARE

    def rejects_problem(self, skipped: Mapping[str, int], used: int, own: bool) -> str | None:
        """What a published source's own rules leave out is no fault, nor is a leak."""
        faults = {r: n for r, n in skipped.items() if r == BROKEN or (own and r != SHARED)}
        rejected, records = sum(faults.values()), used + sum(skipped.values())
        if rejected <= self.max_rejected * records:
            return None
        listed = ", ".join(f"{count:,} {reason}" for reason, count in faults.items() if count)
        return (
            f"{rejected:,} of its {records:,} records are rejected ({listed}), and the limit is "
            f"{self.max_rejected:.0%}. Mend them, or raise the data set's `max_rejected`."
        )

    def unknown_problem(self, share: float) -> str | None:
        if share <= self.max_unknown:
            return None
        return f"{unknown_tokens(share)} The limit is {self.max_unknown:.0%}, in `max_unknown`."


def remarks(facts: Mapping[str, Any]) -> list[str]:
    """Return what to tell of a store, besides its rejects. An older store recorded neither."""
    share = facts.get("unknown_share") or 0
    return [*(facts.get("warnings") or ()), *[unknown_tokens(share)] * (share > _NOTABLE_UNKNOWN)]
