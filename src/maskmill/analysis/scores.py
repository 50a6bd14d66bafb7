"""Reading scores.csv."""

import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis.arms import is_vilem, masking_strategies
from maskmill.analysis.measures import MEASURE
from maskmill.data.readers.delimited import find_header, plain_name, read_rows
from maskmill.data.readers.documents import Document
from maskmill.errors import InputError
from maskmill.files import read_json
from maskmill.masking.strategies import NO_MLM
from maskmill.planning.seals import check_sealed

_SEEDS = ["pretrain_seed", "finetune_seed"]
_REQUIRED = ("strategy", "rate", *_SEEDS, "task", "metric", "value")
_FRACTIONS = ("rate", "value", "baseline", "realised_rate")
_NUMBERS = (*_FRACTIONS, *_SEEDS, "queries")
_KNOWN = re.compile(
    "(uniform|whole_word|noun_verb|span|pmi)(_matched)?|vqa|nlvr2|flickr30k|coco|accuracy"
    r"|(image|text)_r\d+(_fair|_1k)?"
)


def _number(text: str, column: str, where: str) -> float:
    """An empty cell is NaN."""
    try:
        number = float(text) if text else math.nan
    except ValueError:
        number = math.nan
    if text and not math.isfinite(number):
        raise InputError(f"{where}: {column} is {text!r}. Write a number, such as 0.15 or 42.5.")
    if column == "rate" and (number < 0 or number > 1):
        raise InputError(f"{where}: rate is {text}. Write it from 0 to 1, such as 0.6 for 60%.")
    return number


def _row(header: list[str], cells: list[str], where: str, decimal_comma: bool) -> dict[str, Any]:
    typed = {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
    if decimal_comma:  # A score is under 1,000, so a comma in one is no thousands mark.
        typed |= {n: typed[n].replace(",", ".") for n in _FRACTIONS if n in typed}
    # Only an imported model has no rate, and it has no pretraining seed either.
    for name in ("strategy", "task", "metric", "value", *["rate"] * bool(typed["pretrain_seed"])):
        if not typed[name]:
            raise InputError(f"{where}: {name} is empty. Fill it in, or remove the row.")
    for name in ("strategy", "task", "metric"):  # `Whole Word` and `Image R@1` are ours.
        if _KNOWN.fullmatch(plain := re.sub(r"[ -]+", "_", typed[name].lower()).replace("@", "")):
            typed[name] = plain
    numbers = {name: _number(cell, name, where) for name, cell in typed.items() if name in _NUMBERS}
    return typed | numbers | {"split": typed.get("split") or "unstated"}


def load_scores(path: str | Path) -> pd.DataFrame:
    """One row per measurement. A zero-shot row has no finetune_seed, an imported model no rate."""
    return read_measurements(Path(path))


def read_measurements(path: Path, keys: Sequence[str] = ()) -> pd.DataFrame:
    """`keys`: more columns that tell rows apart, if the file has them."""
    if not path.exists():
        raise InputError(f"{path}: no such file. Run the study first: `./run` makes the demo's.")
    check_sealed(path)
    document = Document.at(path)
    found = find_header(document, lambda names: len({*map(plain_name, names)} & {*_REQUIRED}))
    header = [plain_name(name) for name in found.names] if found else []
    if (lacking := [column for column in _REQUIRED if column not in header]) or not found:
        raise InputError(
            f"{path}, line {found.line if found else 1}: the header lacks {', '.join(lacking)}. "
            "Add or rename those columns."
        )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}, line {found.line}: two columns are {twice[0]}. Remove one.")
    rows = []
    place_of: dict[tuple[str, ...], str] = {}
    for where, cells in read_rows(document, found):
        rows.append(row := _row(header, cells, where, decimal_comma=found.delimiter != ","))
        key = tuple(str(row.get(name)) for name in ("strategy", "rate", *_SEEDS, *MEASURE, *keys))
        if (first := place_of.setdefault(key, where)) != where:
            line = first.rpartition(", ")[2]
            raise InputError(f"{where}: repeats {line}'s measurement. Remove one.")
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*filter(None, header), "split"])))


def _beside(scores_path: str | Path, name: str) -> dict[str, Any]:
    path = Path(scores_path).with_name(name)
    return read_json(path, "manifest") if path.exists() else {}


def study_of(scores_path: str | Path) -> dict[str, Any]:
    """The study.json beside these scores, if there is one."""
    return _beside(scores_path, "study.json")


def facts_of(scores_path: str | Path) -> dict[str, Any]:
    """The facts.json beside them, if there is one."""
    return _beside(scores_path, "facts.json")


def caveats(scores_path: str | Path) -> list[str]:
    """What a reader of these scores must be told."""
    return [*facts_of(scores_path).get("caveats", []), *study_of(scores_path).get("caveats", [])]


def _holes(scores: pd.DataFrame) -> list[str]:
    """The grid's missing cells. Strategies that lack the same ones are named together."""
    tasks, rates = scores["task"].unique().tolist(), sorted(scores["rate"].unique())
    there = set(zip(scores["strategy"], scores["rate"], scores["task"], strict=True))
    lacking: dict[str, list[str]] = {}
    for strategy in scores["strategy"].unique():
        by_tasks: dict[str, list[str]] = {}
        for rate in rates:
            if absent := [task for task in tasks if (strategy, rate, task) not in there]:
                which = f" ({', '.join(absent)})" * (absent != tasks)
                by_tasks.setdefault(which, []).append(f"{rate:g}")
        for which, at in by_tasks.items():
            lacking.setdefault(f"at {', '.join(at)}{which}", []).append(strategy)
    return [f"{', '.join(strategies)} {where}" for where, strategies in lacking.items()]


def describe(scores_path: str | Path) -> str:
    """The study's title, its numbers of seeds, the holes in its grid, and its caveats."""
    scores, study = load_scores(scores_path), study_of(scores_path)
    pretraining, finetuning = (scores[seed].nunique() for seed in _SEEDS)
    told = [study.get("title", Path(scores_path).name)]
    told.append(f"Seeds: n = {pretraining} for pretraining, n = {finetuning} for finetuning.")
    # ViLEM's arms and tasks form no grid, so nothing counts as a hole beside them.
    of_vilem = is_vilem(scores).any()
    graded = (
        scores.iloc[:0] if of_vilem else scores[scores["strategy"] != NO_MLM].dropna(subset="rate")
    )
    rivals = masking_strategies(graded["strategy"])
    if aside := [name for name in graded["strategy"].unique() if name not in rivals]:
        told.append(f"Variants, which count as no strategy's rivals: {', '.join(aside)}.")
    if absent := study.get("missing") if of_vilem else None:
        told.append(f"Not run: {'; '.join(dict.fromkeys(run['pretrain_run'] for run in absent))}.")
    told += [f"Not run: {'; '.join(holes)}."] if (holes := _holes(graded)) else []
    return "\n".join([*told, *caveats(scores_path)])
