"""Limits on how much of a data set may be unusable, and the messages that report it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maskmill import limits

# Two of the reasons for which a record is left out.
BROKEN = "texts of missing or broken images"
SHARED = "training captions of images that are also held out"
_NOTABLE_UNKNOWN = 0.02  # a larger share of [UNK] tokens gets a warning


def unknown_tokens(share: float) -> str:
    """Return the message for data in which this `share` of the tokens are [UNK]."""
    return (
        f"{share:.0%} of the tokens are [UNK], which a model cannot tell apart. Set text.tokenizer "
        "(or --tokenizer) to one that knows the language, such as FacebookAI/xlm-roberta-base."
    )


@dataclass(frozen=True)
class Tolerance:
    """The largest shares of faulty records, and of [UNK] tokens, that a data set may have."""

    max_rejected: float = limits.REJECTED_SHARE
    max_unknown: float = limits.UNKNOWN_SHARE

    def rejects_problem(self, skipped: Mapping[str, int], used: int, own: bool) -> str | None:
        """Return a message if too many records are faulty, and otherwise None.

        skipped: the number of records left out, by reason.
        used: the number of records kept.
        own: whether this is the user's own data. In a published source only broken images count as
            faults, since its own rules leave out the rest. A leak (SHARED) never counts.
        """
        faults = {
            reason: count
            for reason, count in skipped.items()
            if reason == BROKEN or (own and reason != SHARED)
        }
        rejected = sum(faults.values())
        records = used + sum(skipped.values())
        if rejected <= self.max_rejected * records:
            return None
        breakdown = ", ".join(f"{count:,} {reason}" for reason, count in faults.items() if count)
        return (
            f"{rejected:,} of its {records:,} records are rejected ({breakdown}), and the limit is "
            f"{self.max_rejected:.0%}. Fix them, or raise the data set's `max_rejected`."
        )

    def unknown_problem(self, share: float) -> str | None:
        """Return a message if this `share` of [UNK] tokens is too high, and otherwise None."""
        if share <= self.max_unknown:
            return None
        return f"{unknown_tokens(share)} The limit is {self.max_unknown:.0%}, in `max_unknown`."


def store_warnings(facts: Mapping[str, Any]) -> list[str]:
    """Return the warnings in a store's `facts`, and one more if many of its tokens are [UNK].

    An older store recorded neither its warnings nor its share of [UNK].
    """
    messages = list(facts.get("warnings") or ())
    share = facts.get("unknown_share") or 0
    if share > _NOTABLE_UNKNOWN:
        messages.append(unknown_tokens(share))
    return messages
