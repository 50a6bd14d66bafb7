"""Recognise the splits that a user's data names, in a column or in its paths.

Data that names no splits is split anew. So whatever a person would read as a split must be used or
refused here: if it were overlooked, test images would be trained on.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from maskmill.core.errors import InputError, suggest

NEW_SPLIT = "new_split"  # the word in `accept` that has unclear splits ignored. Clear ones stay.
_SPELLINGS = {
    "train": "train training trainset restval",
    "dev": "dev devset val valset valid validate validation development",
    "test": "test testing testset",
}
SPLITS = tuple(_SPELLINGS)
_SPLIT_OF = {word: split for split, words in _SPELLINGS.items() for word in words.split()}
# These name a split too, but it could be any of ours.
_UNCLEAR = ("eval", "evaluation", "holdout", "heldout", "trainval", "testdev")
_SPLIT_IN_NAME = re.compile(rf"split|partition|^(is|in)({'|'.join(_SPLIT_OF)})", re.IGNORECASE)
_FLAG = re.compile(r"true|false|yes|no|[xyn]|\d(\.0)?", re.IGNORECASE)
# Fewer images than this share may have such a word in their names by chance, as test_tube.jpg has.
_LEAST_HELD_OUT = 0.01
_TO_SPLIT_ANEW = (
    f"If these are no splits, set `accept: [{NEW_SPLIT}]` on the data set (or --accept "
    f"{NEW_SPLIT}), and it is split anew."
)


def _word(value: object) -> str:
    word = str(value).strip().lower().rstrip("0123456789")
    return re.sub(r"(?<=.)[ _-](set|split|data)$", "", word)


def split_called(value: object) -> str:
    """Return "train", "dev" or "test" for a spelling such as Validation or test1, or else ""."""
    return _SPLIT_OF.get(_word(value), "")


def parse_split(value: str, place: str) -> str:
    """Return `split_called(value)`, and refuse a value that names no split."""
    split = split_called(value)
    if not split:
        raise InputError(f"{place}: the split is {value!r}. {suggest(value, SPLITS)}")
    return split


def _splits_in(path: str) -> Counter[str]:
    """Count the splits and the unclear words in a path such as TrainSet/0.tar or val2014."""
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path))
    return Counter(_SPLIT_OF.get(word, word) for word in words if word in (*_SPLIT_OF, *_UNCLEAR))


def splits_of(paths: Collection[str], where: object, accept: Collection[str]) -> dict[str, str]:
    """Return the split that each of these files or folders names, or {} if they do not differ.

    If only some of them name a split, raise an InputError, unless `accept` has NEW_SPLIT. `where`
    is their place, for the message.
    """
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared_folders = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    named = {path: _splits_in("/".join(path.split("/")[shared_folders:])) for path in sorted(paths)}
    if len(set(map(frozenset, named.values()))) < 2:
        return {}
    # A word that every path has, as in my_test-train.tar and my_test-val.tar, names no split.
    in_all = functools.reduce(Counter.__and__, named.values())
    splits = {}
    for path, found in named.items():
        split, *others = found - in_all or [""]
        if others or split not in SPLITS:
            if NEW_SPLIT in accept:
                return {}
            example = next(each for each in named if named[each] != found)
            raise InputError(
                f"{where}: its paths name splits, but it is unclear which one holds "
                f"{path or 'the top folder'}, as against {example or 'the top folder'}. Name each "
                f"for train, dev or test, or add a `split` column. {_TO_SPLIT_ANEW}"
            )
        splits[path] = split
    return splits if len(set(splits.values())) > 1 else {}


class SplitsInNames:
    """Notices images whose own names give their splits, as VizWiz_test_00000020.jpg does."""

    def __init__(self) -> None:
        self._counts = Counter[frozenset[str]]()  # by the splits that a name has
        self._example: dict[frozenset[str], str] = {}

    def add(self, name: str) -> None:
        words = frozenset(_splits_in(name))
        self._counts[words] += 1
        self._example.setdefault(words, name)

    def require_none(self, where: object, accept: Collection[str]) -> None:
        """Refuse the names so far if some mark held-out images, unless `accept` has NEW_SPLIT."""
        if len(self._counts) < 2 or NEW_SPLIT in accept:
            return
        in_all = frozenset.intersection(*self._counts)
        held_out = [words for words in self._counts if words - in_all - {"train"}]
        if sum(self._counts[words] for words in held_out) > _LEAST_HELD_OUT * self._counts.total():
            other = next(name for words, name in self._example.items() if words != held_out[0])
            raise InputError(
                f"{where}: its images' names seem to give their splits, as in "
                f"{self._example[held_out[0]]} against {other}. Add a `split` column. "
                f"{_TO_SPLIT_ANEW}"
            )


def is_held_out(cell: object) -> bool:
    """Return whether a cell is the name of the dev or the test split."""
    return isinstance(cell, str) and len(cell) < 20 and split_called(cell) in ("dev", "test")


def _are_flags(cells: Sequence[object]) -> bool:
    filled = [str(cell) for cell in cells if cell not in (None, "")]
    return bool(filled) and all(map(_FLAG.fullmatch, filled))


def split_column(
    names: Sequence[str], sample: Sequence[Mapping[str, Any]], place: str, accept: Collection[str]
) -> str | None:
    """Return the one of the columns `names` whose cells are the names of several splits, if any.

    A column that only might give the splits is refused, unless `accept` has NEW_SPLIT.
    """
    doubts = []
    for name in names:
        cells = [record.get(name) for record in sample]
        words = [_word(cell) for cell in cells if isinstance(cell, str) and cell]
        splits = {_SPLIT_OF.get(word) for word in words}
        if len(splits) > 1 and None not in splits:
            return name
        if sum(word in _SPLIT_OF or word in _UNCLEAR for word in words) > len(words) / 2:
            doubts.append(f"{name!r} seems to hold the splits. Set `columns: {{split: {name}}}`.")
        elif (_splits_in(name) or _SPLIT_IN_NAME.search(name)) and _are_flags(cells):
            doubts.append(f"{name!r} seems to mark a split. Add a `split` column instead.")
    if doubts and NEW_SPLIT not in accept:
        raise InputError(f"{place}: the column {doubts[0]} {_TO_SPLIT_ANEW}")
    return None
