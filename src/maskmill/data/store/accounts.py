"""The account of a data set, and the limits on how much of it may be unusable."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maskmill.core import limits

# Two of the reasons for which a record is left out.
BROKEN = "texts of missing or broken images"
SHARED = "training captions of images that are also held out"
_NOTABLE_UNKNOWN = 0.02  # a larger share of [UNK] tokens gets a warning


def account(facts: Mapping[str, Any]) -> list[str]:
    """Return four short lines on a data set: its splits, copies, rejects and cut texts.

    facts: a store's, those that a run recorded of it, or the report of `maskmill data check`. A
        line is left out if the store was built without its facts.
    """
    splits = ", ".join(f"{split} {count:,}" for split, count in facts["texts"].items() if count)
    origin = {
        True: " The data names no splits, so a hash of each image chooses them.",
        False: " They are the data's own.",
        None: "",
    }[facts.get("split_by_hash")]
    lines = [f"Texts by split: {splits or 'none'}.{origin}"]
    if (merged := facts.get("merged_copies")) is not None:
        copies = f"after {merged:,} equal copies were merged" if merged else "with no copy merged"
        lines.append(f"Images: {facts['images']:,}, {copies}.")
    rejected = sum(facts["skipped"].values())
    records = rejected + sum(facts["texts"].values())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in facts["skipped"].items())
    lines.append(f"Rejected: {rejected:,} of {records:,} records{reasons and f' ({reasons})'}.")
    if cut := facts.get("cut"):
        lines.append(f"Cut: {_cut_texts(cut)}.")
    return lines


def cut_facts(cut: int, texts: int, max_tokens: int) -> dict[str, Any]:
    """Return a store's fact "cut", given that `cut` of its `texts` are over `max_tokens`."""
    return {"texts": cut, "share": round(cut / max(1, texts), 6), "max_tokens": max_tokens}


def _cut_texts(cut: Mapping[str, Any]) -> str:
    counted = " if each word is one token" if cut.get("is_lower_bound") else ""
    return (
        f"{cut['texts']:,} texts ({cut['share']:.1%}) lose their end at {cut['max_tokens']} "
        f"tokens{counted}"
    )


def unknown_tokens(share: float) -> str:
    """Return the message for data in which this `share` of the tokens are [UNK]."""
    return (
        f"{share:.0%} of the tokens are [UNK], which a model cannot tell apart. Set text.tokenizer "
        "(or --tokenizer) to one that knows the language, such as FacebookAI/xlm-roberta-base. "
        "A public checkpoint keeps its own tokenizer, so there choose another checkpoint."
    )


@dataclass(frozen=True)
class Tolerance:
    """The largest shares of faulty records, [UNK] tokens and cut texts that a data set may have."""

    max_rejected: float = limits.REJECTED_SHARE
    max_unknown: float = limits.UNKNOWN_SHARE
    max_cut: float | None = None  # None: limits.CUT_SHARE for own data, and else no limit

    def problems(self, facts: Mapping[str, Any], own: bool) -> list[str]:
        """Return a message for each limit that a store with these `facts` is over.

        own: whether this is the user's own data.
        """
        problems = [self._rejects_problem(facts, own)]
        unknown = facts.get("unknown_share") or 0
        if unknown > self.max_unknown:
            limit = f"The limit is {self.max_unknown:.0%}, in `max_unknown`."
            problems.append(f"{unknown_tokens(unknown)} {limit}")
        max_cut = self.max_cut
        if max_cut is None:
            max_cut = limits.CUT_SHARE if own else 1
        if facts.get("cut") and facts["cut"]["share"] > max_cut:
            problems.append(
                f"{_cut_texts(facts['cut'])}, and the limit is {max_cut:.0%}. Shorten them, or "
                "accept the loss by raising the data set's `max_cut`. A model that is no public "
                "checkpoint can also take a higher text.max_tokens."
            )
        return [problem for problem in problems if problem]

    def _rejects_problem(self, facts: Mapping[str, Any], own: bool) -> str:
        """Return a message if too many records are faulty, and otherwise "".

        In a published source only broken images count as faults, since its own rules leave out the
        rest. A leak (SHARED) never counts.
        """
        skipped = facts["skipped"]
        faults = {
            reason: count
            for reason, count in skipped.items()
            if reason == BROKEN or (own and reason != SHARED)
        }
        rejected = sum(faults.values())
        records = sum(facts["texts"].values()) + sum(skipped.values())
        if rejected <= self.max_rejected * records:
            return ""
        breakdown = ", ".join(f"{count:,} {reason}" for reason, count in faults.items() if count)
        return (
            f"{rejected:,} of its {records:,} records are rejected ({breakdown}), and the limit is "
            f"{self.max_rejected:.0%}. Fix them, or raise the data set's `max_rejected`."
        )


def store_warnings(facts: Mapping[str, Any]) -> list[str]:
    """Return the warnings in a store's `facts`, and one more if many of its tokens are [UNK].

    An older store recorded neither its warnings nor its share of [UNK].
    """
    messages = list(facts.get("warnings") or ())
    share = facts.get("unknown_share") or 0
    if share > _NOTABLE_UNKNOWN:
        messages.append(unknown_tokens(share))
    return messages
