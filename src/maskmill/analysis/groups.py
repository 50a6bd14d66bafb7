"""Groups of queries by their text: its length, its word classes, and its rarest word."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

_CLASSES = ("nouns", "verbs", "adjectives", "adverbs")
_SMALLEST_SHARE = 0.05


@dataclass(frozen=True)
class Group:
    """The queries whose `column` is from `least` to `most`."""

    by: str
    name: str
    detail: str
    column: str
    least: float
    most: float

    def has(self, outcomes: pd.DataFrame) -> pd.Series:
        return outcomes[self.column].between(self.least, self.most)


def _thirds(values: pd.Series, by: str, names: tuple[str, ...], detail: str) -> Iterator[Group]:
    """Equal values stay together, so the parts are only about equal, and may be two."""
    cuts = {int(values.quantile(share, interpolation="lower")) for share in (1 / 3, 2 / 3)}
    ends = sorted(cuts | {int(values.max())})
    starts = [int(values.min()), *(end + 1 for end in ends[:-1])]
    shown = {1: (), 2: names[::2], 3: names}[len(ends)]
    for name, least, most in zip(shown, starts, ends, strict=False):
        span = str(least) if least == most else f"{least:,} to {most:,}"
        yield Group(by, name, detail.format(span), str(values.name), least, most)


def _many(values: pd.Series) -> Iterator[Group]:
    """Split at the count that comes nearest to halving the queries."""
    shares = {least: (values >= least).mean() for least in range(1, int(values.max()) + 1)}
    least = min(shares, key=lambda count: abs(shares[count] - 0.5), default=0)
    if least and _SMALLEST_SHARE <= shares[least] <= 1 - _SMALLEST_SHARE:
        name, detail = f"{least}+ {values.name}", f"{shares[least]:.0%} of the texts"
        yield Group("word class", name, detail, str(values.name), least, np.inf)


def query_groups(outcomes: pd.DataFrame) -> list[Group]:
    """`outcomes` is of one task. Its texts alone decide the groups, and no model's results do."""
    texts = (
        outcomes.dropna(subset="words").drop_duplicates("query") if "words" in outcomes else None
    )
    if texts is None or texts.empty:
        return []
    has = [name for name in texts if texts[name].notna().all()]
    lengths = ("short texts", "medium texts", "long texts")
    groups = list(_thirds(texts["words"], "length", lengths, "{} words"))
    groups += [group for name in _CLASSES if name in has for group in _many(texts[name])]
    if "rarest" in has:
        names = ("rare words", "less rare words", "common words")
        groups += _thirds(texts["rarest"], "rarity", names, "rarest word seen {} times in training")
    return groups
