"""Read a scores.csv, and the study.json and facts.json beside it."""

import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.arms import is_vilem, masking_strategies
from maskmill.analysis.measures import MEASURE
from maskmill.data.readers.delimited import find_header, plain_name, read_rows
from maskmill.data.readers.documents import Document
from maskmill.errors import InputError
from maskmill.files import read_json
from maskmill.masking.strategies import NO_MLM
from maskmill.planning.seals import check_sealed

DEFAULT_SETTINGS = {"focus": "uniform", "low": paper.LOW, "high": paper.HIGH, "margin": 0.5}
_SEEDS = ["pretrain_seed", "finetune_seed"]
_REQUIRED = ("strategy", "rate", *_SEEDS, "task", "metric", "value")
_DECIMALS = ("rate", "value", "baseline", "realised_rate")
_NUMBERS = (*_DECIMALS, *_SEEDS, "queries")
# The built-in names, which are recognised in other spellings too.
_BUILT_IN_NAME = re.compile(
    "(uniform|whole_word|noun_verb|span|pmi)(_matched)?|vqa|nlvr2|flickr30k|coco|accuracy"
    r"|(image|text)_r\d+(_fair|_1k)?"
)


def _parse_number(text: str, column: str, where: str) -> float:
    """Parse one cell. An empty cell gives NaN."""
    try:
        number = float(text) if text else math.nan
    except ValueError:
        number = math.nan
    if text and not math.isfinite(number):
        raise InputError(f"{where}: {column} is {text!r}. Write a number, such as 0.15 or 42.5.")
    if column == "rate" and (number < 0 or number > 1):
        raise InputError(f"{where}: rate is {text}. Write it from 0 to 1, such as 0.6 for 60%.")
    return number


def _parse_row(
    header: list[str], cells: list[str], where: str, decimal_comma: bool
) -> dict[str, Any]:
    """Check one line's cells, and return its values by column. `where` names the file and line."""
    typed = {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
    if decimal_comma:  # A score is under 1,000, so a comma in one never separates thousands.
        typed |= {name: typed[name].replace(",", ".") for name in _DECIMALS if name in typed}
    required = ["strategy", "task", "metric", "value"]
    # Only an imported model has no rate, and it has no pretraining seed either.
    if typed["pretrain_seed"]:
        required.append("rate")
    for name in required:
        if not typed[name]:
            raise InputError(f"{where}: {name} is empty. Fill it in, or remove the row.")
    for name in ("strategy", "task", "metric"):  # `Image R@1` becomes image_r1.
        plain = re.sub(r"[ -]+", "_", typed[name].lower()).replace("@", "")
        if _BUILT_IN_NAME.fullmatch(plain):
            typed[name] = plain
    numbers = {
        name: _parse_number(cell, name, where) for name, cell in typed.items() if name in _NUMBERS
    }
    return typed | numbers | {"split": typed.get("split") or "unstated"}


def load_scores(path: str | Path) -> pd.DataFrame:
    """Read a scores.csv, which has one row for each run and metric.

    A zero-shot row has no finetune_seed, and an imported model has no rate.
    """
    return read_measurements(Path(path))


def read_measurements(path: Path, keys: Sequence[str] = ()) -> pd.DataFrame:
    """Read and check a CSV of scores or outcomes. `keys` are more columns that identify a row."""
    if not path.exists():
        raise InputError(
            f"{path}: no such file. Run the study first, to its end or to this target: "
            f"`snakemake {path} --cores all --config study=STUDY`."
        )
    check_sealed(path)
    document = Document.at(path)
    header_row = find_header(document, lambda names: len({*map(plain_name, names)} & {*_REQUIRED}))
    header = [plain_name(name) for name in header_row.names] if header_row else []
    lacking = [column for column in _REQUIRED if column not in header]
    if lacking or not header_row:
        line_number = header_row.line if header_row else 1
        raise InputError(
            f"{path}, line {line_number}: the header lacks {', '.join(lacking)}. "
            "Add or rename those columns."
        )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}, line {header_row.line}: two columns are {twice[0]}. Remove one.")
    rows = []
    first_line_of: dict[tuple[str, ...], str] = {}
    for where, cells in read_rows(document, header_row):
        row = _parse_row(header, cells, where, decimal_comma=header_row.delimiter != ",")
        rows.append(row)
        key = tuple(str(row.get(name)) for name in ("strategy", "rate", *_SEEDS, *MEASURE, *keys))
        first = first_line_of.setdefault(key, where)
        if first != where:
            line = first.rpartition(", ")[2]
            raise InputError(f"{where}: repeats {line}'s measurement. Remove one.")
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*filter(None, header), "split"])))


def _beside(scores_path: str | Path, name: str) -> dict[str, Any]:
    path = Path(scores_path).with_name(name)
    return read_json(path, "manifest") if path.exists() else {}


def study_of(scores_path: str | Path) -> dict[str, Any]:
    """Return the study.json beside these scores, or an empty dict."""
    return _beside(scores_path, "study.json")


def settings_of(study: dict[str, Any], **given: Any) -> dict[str, Any]:
    """Return the analysis's focus, low, high and margin.

    Each is as `given`, or for None as in `study` (from `study_of`), or else the default.
    """
    own = study.get("analysis", {})
    return {
        key: own.get(key, default) if given.get(key) is None else given[key]
        for key, default in DEFAULT_SETTINGS.items()
    }


def facts_of(scores_path: str | Path) -> dict[str, Any]:
    """Return the facts.json beside these scores, or an empty dict."""
    return _beside(scores_path, "facts.json")


def caveats(scores_path: str | Path) -> list[str]:
    """Return the warnings that must accompany any figure or table of these scores."""
    return [*facts_of(scores_path).get("caveats", []), *study_of(scores_path).get("caveats", [])]


def _missing_cells(scores: pd.DataFrame) -> list[str]:
    """Describe the grid's missing cells, in phrases such as "span, pmi at 0.3, 0.45 (vqa)".

    Strategies that lack the same cells are named together.
    """
    tasks = scores["task"].unique().tolist()
    rates = sorted(scores["rate"].unique())
    present = set(zip(scores["strategy"], scores["rate"], scores["task"], strict=True))
    strategies_by_gap: dict[str, list[str]] = {}
    for strategy in scores["strategy"].unique():
        rates_by_tasks: dict[str, list[str]] = {}
        for rate in rates:
            if absent := [task for task in tasks if (strategy, rate, task) not in present]:
                task_names = "" if absent == tasks else f" ({', '.join(absent)})"
                rates_by_tasks.setdefault(task_names, []).append(f"{rate:g}")
        for task_names, absent_rates in rates_by_tasks.items():
            gap = f"at {', '.join(absent_rates)}{task_names}"
            strategies_by_gap.setdefault(gap, []).append(strategy)
    return [f"{', '.join(strategies)} {gap}" for gap, strategies in strategies_by_gap.items()]


def describe(scores_path: str | Path) -> str:
    """Return lines with the study's title, its numbers of seeds, missing runs and caveats."""
    scores = load_scores(scores_path)
    study = study_of(scores_path)
    by_config = scores.groupby(["strategy", "rate"], dropna=False)["pretrain_seed"].nunique()
    fewest, most = min(by_config, default=0), max(by_config, default=0)
    pretraining = most if fewest == most else f"{fewest} to {most}"
    finetuning = scores["finetune_seed"].nunique()
    lines = [
        study.get("title", Path(scores_path).name),
        f"Seeds: n = {pretraining} for pretraining, n = {finetuning} for finetuning.",
    ]
    if is_vilem(scores).any():
        # ViLEM's arms and tasks form no grid, so only the manifest knows which runs are missing.
        missing = list(dict.fromkeys(run["pretrain_run"] for run in study.get("missing") or ()))
    else:
        grid = scores[scores["strategy"] != NO_MLM].dropna(subset="rate")
        compared = masking_strategies(grid["strategy"])
        if variants := [name for name in grid["strategy"].unique() if name not in compared]:
            lines.append(f"Variants, which count as no strategy's rivals: {', '.join(variants)}.")
        missing = _missing_cells(grid)
    if missing:
        lines.append(f"Not run: {'; '.join(missing)}.")
    return "\n".join([*lines, *caveats(scores_path)])
