"""Read a scores.csv, and the study.json and facts.json beside it."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.measures import MEASURE, is_recall, is_setting
from maskmill.core.errors import InputError
from maskmill.core.files import read_json
from maskmill.data.readers.columns import plain_name
from maskmill.data.readers.delimited import find_header, read_rows
from maskmill.data.readers.documents import Document
from maskmill.planning.origins import require_current
from maskmill.runs.scores import FROM_RANKS, STRICT
from maskmill.runs.seals import check_sealed
from maskmill.study.arm_kinds import masking_strategies

DEFAULT_SETTINGS = {"focus": "uniform", "low": paper.LOW, "high": paper.HIGH, "margin": 0.5}
_SEEDS = ["pretrain_seed", "finetune_seed"]
_REQUIRED = ("strategy", "rate", *_SEEDS, "task", "metric", "value")
_DECIMALS = ("rate", "value", "baseline", "realised_rate", "realised_image_rate")
_NUMBERS = (*_DECIMALS, *_SEEDS, "queries", "flops", "examples")
# The built-in names, which are recognised in other spellings too.
_BUILT_IN_NAME = re.compile(
    "(uniform|whole_word|noun_verb|span|pmi)(_matched)?|vqa|nlvr2|flickr30k|coco|accuracy"
    r"|(image|text)_r\d+(_1k)?"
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
    return noting_if_outdated(read_measurements(Path(path).expanduser()), path)


def noting_if_outdated(table: pd.DataFrame, scores_path: str | Path) -> pd.DataFrame:
    """Return `table`. If its study has changed, it can still be read, but `compare` refuses it."""
    try:
        require_current(Path(scores_path).expanduser())
    except InputError as error:
        table.attrs["outdated"] = str(error)
    return table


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
    names = header_row.names if header_row else ()
    header = [name if is_setting(name) else plain_name(name) for name in names]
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
    table = pd.DataFrame(rows, columns=list(dict.fromkeys([*filter(None, header), "split"])))
    for name in filter(is_setting, header):
        table[name] = table[name].mask(table[name] == "")
        with suppress(ValueError):
            table[name] = pd.to_numeric(table[name])
    if "image" in table or table.empty:
        return table
    if path.name == "scores.csv" and "run" in table:
        _refuse_cut(path, table)
    return table if "recall" in table else _with_one_recall(table, "runs" in study_of(path))


def _refuse_cut(path: Path, table: pd.DataFrame) -> None:
    """Refuse a study's table that has lost rows. A record or a copy has no seal to show that."""
    listed = [run["run"] for run in study_of(path).get("runs", ()) if not run["control"]]
    rows = facts_of(path).get("rows")
    is_cut = rows is not None and len(table) < rows
    if (
        rows is None and listed
    ):  # An older study did not count them. A cut takes its last run first.
        last = table[table["run"] == listed[-1]]
        alike = table.merge(last[["strategy", "task", "split"]].drop_duplicates())
        is_cut = last.empty or len(last) < alike["run"].value_counts().max()
    if is_cut or (listed and not path.read_bytes().endswith(b"\n")):
        raise InputError(
            f"{path}: it is cut off, and lacks scores that its study has. Restore it, or run the "
            "study, which gathers it again. To use a part of it, copy that to another folder."
        )


def _with_one_recall(table: pd.DataFrame, is_ours: bool) -> pd.DataFrame:
    """Give an older table today's recalls, which it lists as `_fair`. Mark those that it lacks."""
    is_fair = table["metric"].str.endswith("_fair")
    if not is_ours and not is_fair.any():
        return table
    table = table.assign(metric=table["metric"].str.removesuffix("_fair"), recall="")
    table.loc[table["metric"].str.fullmatch(FROM_RANKS) & ~is_fair, "recall"] = STRICT
    scored = ["strategy", "rate", *_SEEDS, "task", "split"]
    has_both = table.duplicated([*scored, "metric"], keep=False)
    table = table[is_fair | ~has_both].reset_index(drop=True)
    is_summed = table["metric"].map(is_recall).astype(bool) & (table["recall"] == "")
    sums = table["value"].where(is_summed, 0).groupby([table[key] for key in scored], dropna=False)
    follows = (table["metric"] == "r_sum") & (sums.transform("sum") > 0)
    table.loc[follows, "value"] = sums.transform("sum")
    table.loc[follows, "recall"] = ""
    return table


def _beside(scores_path: str | Path, name: str) -> dict[str, Any]:
    path = Path(scores_path).with_name(name)
    return read_json(path, "manifest") if path.exists() else {}


def study_of(scores_path: str | Path) -> dict[str, Any]:
    """Return the study.json beside these scores, or an empty dict."""
    return _beside(scores_path, "study.json")


def listed_runs(study: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the entries of a study.json's scored runs, with those of an undecided search."""
    return [*study.get("runs", ()), *study.get("searching", ())]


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
    """Return what a reader of these scores must be told about the study and its data."""
    return [*study_of(scores_path).get("caveats", []), *facts_of(scores_path).get("caveats", [])]


def pressing(all_caveats: Sequence[str]) -> list[str]:
    """Return the caveats without which a number misleads. They precede the findings."""
    return [
        text for text in all_caveats if text.startswith(("Generated", "Unfinished", "Diverged"))
    ]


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


def describe(scores: pd.DataFrame, study: dict[str, Any]) -> str:
    """Return the numbers of seeds and, for scores that no study describes, the grid's gaps."""
    by_config = scores.groupby(["strategy", "rate"], dropna=False)["pretrain_seed"].nunique()
    fewest, most = min(by_config, default=0), max(by_config, default=0)
    pretraining = most if fewest == most else f"{fewest} to {most}"
    finetuning = scores["finetune_seed"].nunique()
    text = f"Seeds: n = {pretraining} for pretraining, n = {finetuning} for finetuning."
    grid = scores[scores["strategy"].isin(masking_strategies(scores["strategy"]))]
    if "runs" not in study and (missing := _missing_cells(grid.dropna(subset="rate"))):
        text += f" Not run: {'; '.join(missing)}."
    return text
