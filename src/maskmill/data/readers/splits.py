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
_FLAG_COLUMN = re.compile(rf"(?:is|in)?[ _]?({'|'.join((*_SPLIT_OF, *_UNCLEAR))})", re.IGNORECASE)
_FLAGS = ("true", "false", "1", "0", "yes", "no", "x")
_TO_SPLIT_ANEW = (
    f"If these are no splits, set `accept: [{NEW_SPLIT}]` on the data set (or --accept "
    f"{NEW_SPLIT}), and it is split anew."
)


def _word(value: object) -> str:
    return str(value).strip().lower().rstrip("0123456789")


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
        elif _FLAG_COLUMN.fullmatch(name) and any(str(cell).lower() in _FLAGS for cell in cells):
            doubts.append(f"{name!r} seems to mark a split. Add a `split` column instead.")
    if doubts and NEW_SPLIT not in accept:
        raise InputError(f"{place}: the column {doubts[0]} {_TO_SPLIT_ANEW}")
    return None
