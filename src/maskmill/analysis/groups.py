"""Groups of queries: their data's own, and by a text's length, word classes and rarest word."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

_WORD_CLASSES = ("nouns", "verbs", "adjectives", "adverbs")
_MIN_SHARE = 0.05  # of the queries, on each side of a split by word class
_MAX_NAMED = 30  # Of the data's own groups, only the largest are compared.


@dataclass(frozen=True)
class Group:
    """The queries whose value in `column` is from `minimum` to `maximum`, inclusive.

    In the column "group", it is those whose value is `name`.
    """

    by: str  # what the queries are grouped by, such as "length"
    name: str
    detail: str
    column: str
    minimum: float = 0
    maximum: float = 0

    def contains(self, outcomes: pd.DataFrame) -> pd.Series:
        """Return a boolean mask of the rows that are in this group."""
        if self.column == "group":
            return outcomes["group"] == self.name
        return outcomes[self.column].between(self.minimum, self.maximum)


def _terciles(values: pd.Series, by: str, names: tuple[str, ...], detail: str) -> Iterator[Group]:
    """Split the queries into thirds, with the three `names` from low to high.

    Equal values stay together, so the groups are only about equal, and there may be two or none.
    """
    cuts = {int(values.quantile(share, interpolation="lower")) for share in (1 / 3, 2 / 3)}
    ends = sorted(cuts | {int(values.max())})
    if len(ends) == 1:
        return
    if len(ends) == 2:
        names = (names[0], names[-1])
    starts = [int(values.min()), *(end + 1 for end in ends[:-1])]
    for name, start, end in zip(names, starts, ends, strict=True):
        span = str(start) if start == end else f"{start:,} to {end:,}"
        yield Group(by, name, detail.format(span), str(values.name), start, end)


def _word_class_group(counts: pd.Series) -> Group | None:
    """Return the queries with at least k words of a class, for the k that best halves them."""
    shares = {k: (counts >= k).mean() for k in range(1, int(counts.max()) + 1)}
    if not shares:
        return None
    k = min(shares, key=lambda count: abs(shares[count] - 0.5))
    if not _MIN_SHARE <= shares[k] <= 1 - _MIN_SHARE:
        return None
    detail = f"{shares[k]:.0%} of the texts"
    return Group("word class", f"{k}+ {counts.name}", detail, str(counts.name), k, np.inf)


def query_groups(outcomes: pd.DataFrame) -> list[Group]:
    """Return the groups of one task's text queries. They depend on the texts, not on any result."""
    if "words" not in outcomes:
        return []
    texts = outcomes.dropna(subset="words").drop_duplicates("query")
    if texts.empty:
        return []
    complete_columns = [name for name in texts if texts[name].notna().all()]
    lengths = ("short texts", "medium texts", "long texts")
    sizes = texts["group"].value_counts() if "group" in texts else pd.Series()
    named = sorted(str(name) for name, size in sizes[:_MAX_NAMED].items() if name and size)
    groups = [Group("group", name, "", "group") for name in named]
    groups += _terciles(texts["words"], "length", lengths, "{} words")
    for word_class in _WORD_CLASSES:
        if word_class in complete_columns and (group := _word_class_group(texts[word_class])):
            groups.append(group)
    if "rarest" in complete_columns:
        rarities = ("rare words", "less rare words", "common words")
        detail = "rarest word seen {} times in training"
        groups += _terciles(texts["rarest"], "rarity", rarities, detail)
    return groups
