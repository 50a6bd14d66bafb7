"""Collecting what a study's runs recorded besides their scores, as facts.json for notebooks."""

import csv
import math
import os
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from maskmill.core.errors import warn
from maskmill.core.files import CURVES_FILE
from maskmill.core.result import Provenance, RunResult
from maskmill.data.store.accounts import store_warnings
from maskmill.runs.code_versions import code_versions, mixed_code

_CURVE_POINTS = 50
_TAIL_BYTES = 4096
# The columns of curves.csv that no objective wrote.
_LOOP_COLUMNS = {"step", "loss", "gradient_norm", "lr", "realised_rate", "empty_share", "seconds"}
_LOOP_COLUMNS |= {
    "realised_image_rate",
    "samples_per_second",
    "flop_utilisation",
    "data_wait_share",
}

Fields = dict[str, Any]  # a JSON object, or a row of a CSV file


def _intact_rows(path: Path) -> list[dict[str, str]]:
    """Return the rows of a curves.csv, leaving out damaged lines with a warning.

    Curves are not scores, so damage to them must not stop the scores from being gathered.
    """
    *lines, unfinished_line = path.read_text(errors="replace").split("\n")
    header = next(csv.reader(lines[:1]), [])
    all_rows = [line.split(",") for line in lines[1:]]
    numeric = [row for row in all_rows if len(row) == len(header) and all(map(_is_number, row))]
    rows = [dict(zip(header, row, strict=True)) for row in numeric]
    rows = [row for row in rows if row.get("step", "").isdigit()]
    if unfinished_line or len(rows) < len(all_rows):
        warn(f"{path}: it is cut off or damaged, so this run's curve has only its whole lines.")
    return rows


def _is_number(cell: str) -> bool:
    try:
        float(cell or 0)
    except ValueError:
        return False
    return True


def mean_curves(folder: Path) -> dict[str, list[float]]:
    """Return each column that an objective logged, averaged over windows of consecutive steps.

    There are at most _CURVE_POINTS windows. "step" has the steps taken by the end of each. A column
    with blanks is left out.
    """
    if not (folder / CURVES_FILE).exists():
        return {}
    rows = _intact_rows(folder / CURVES_FILE)
    size = max(1, math.ceil(len(rows) / _CURVE_POINTS))
    windows = [rows[start : start + size] for start in range(0, len(rows), size)]
    columns = list(rows[0]) if rows else []
    curves: dict[str, list[float]] = {}
    for column in columns:
        if column not in _LOOP_COLUMNS and all(row[column] for row in rows):
            means = (statistics.fmean(float(row[column]) for row in window) for window in windows)
            curves[column] = [round(mean, 3) for mean in means]
    curves["step"] = [int(window[-1]["step"]) + 1 for window in windows]
    return curves


def first_and_last_loss(folder: Path) -> tuple[float | None, float | None]:
    """Return the loss of a run's first step and of its newest, without reading those between."""
    with suppress(OSError, ValueError, IndexError), (folder / CURVES_FILE).open("rb") as file:
        column = file.readline().rstrip().split(b",").index(b"loss")
        rows = [file.readline()]
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        rows += file.read().split(b"\n")[1:-1]  # The first and the last may be cut.
        return float(rows[0].split(b",")[column]), float(rows[-1].split(b",")[column])
    return None, None


def _cost(provenance: Provenance) -> Fields:
    return {
        "hours": round(provenance["device_seconds"] / 3600, 6),
        "devices": provenance["compute"]["devices"],
        "device": provenance["device"],
    }


def _runs_with_examples(entries: list[Fields]) -> set[str]:
    """Return the runs whose examples are kept, and the pretraining runs that they start from.

    Examples hold images, so only one run per strategy and task gives them: the first one at the
    lowest rate.
    """
    firsts: dict[tuple[str, str], Fields] = {}
    for entry in sorted(entries, key=lambda entry: entry["rate"] or 0):
        firsts.setdefault((entry["strategy"], entry["task"]), entry)
    return {entry[key] for entry in firsts.values() for key in ("run", "pretrain_run")}


def _dual_corpus_sizes(results: dict[str, RunResult]) -> Fields:
    """Return, by store, how many images and texts the dual encoders pretrained on."""
    corpora: Fields = {}
    for result in results.values():
        if not result.get("dual"):
            continue
        inputs = result["inputs"]
        screened: Fields = next(iter(inputs.get("screen", {}).values()), {})
        for store, data in inputs["data"].items():
            unscreened = {"images": data["training_images"], "texts": data["training_texts"]}
            sizes = screened.get(store, unscreened)
            corpora[store] = {"images": sizes["images"], "texts": sizes["texts"]}
    return corpora


def _editing_facts(
    entries: list[Fields], results: dict[str, RunResult], folders: dict[str, Path]
) -> Fields:
    """Return the facts about dual encoders, editors, ways of retrieving, and examples."""
    with_examples = _runs_with_examples(entries)
    caches: Fields = {}
    for result in results.values():
        for name, facts in result.get("edits", {}).items():
            caches.setdefault(name, facts)
    device_seconds = (
        result["training"]["seconds"] * cast(int, result["provenance"]["compute"]["devices"])
        for result in results.values()
        if result.get("edits")
    )
    return {
        "corpora": _dual_corpus_sizes(results),
        "dual": {
            name: {**result["training"], "curves": mean_curves(folders[name])}
            for name, result in results.items()
            if result.get("dual")
        },
        "editing": {"caches": caches, "training_seconds": sum(device_seconds)},
        "methods": {
            name: result["methods"] for name, result in results.items() if result.get("methods")
        },
        "examples": {
            name: result["examples"]
            for name, result in results.items()
            if name in with_examples and result.get("examples")
        },
    }


def study_facts(
    entries: list[Fields], results: dict[str, RunResult], folders: dict[str, Path]
) -> Fields:
    """Return the content of facts.json, apart from its "data".

    entries: the manifest's list of scored runs.
    results, folders: by run name, for those runs and the pretraining runs that they start from.
    """
    pretraining = {
        name: {
            **result["training"],
            "pmi": result.get("pmi"),
            "image_use": result["image_use"],
            "curves": mean_curves(folders[name]),
        }
        for name, result in results.items()
        if "image_use" in result
    }
    all_inputs = [result["inputs"] for result in results.values() if "inputs" in result]
    screens = [inputs.get("screen", {}) for inputs in all_inputs]
    leaks: Fields = next((stores for screen in screens for stores in screen.values()), {})
    facts: Fields = {"pretraining": pretraining, "leaks": leaks}
    facts |= _editing_facts(entries, results, folders)
    facts["costs"] = {
        name: _cost(result["provenance"])
        for name, result in results.items()
        if "provenance" in result
    }
    facts["code"] = code_versions(results)
    caveats = []
    code_caveat = mixed_code(facts["code"])
    if code_caveat:
        caveats.append(code_caveat)
    for inputs in all_inputs:
        for store, data in inputs["data"].items():
            caveats += [f"In {store}: {remark}" for remark in store_warnings(data)]
    facts["caveats"] = list(dict.fromkeys(caveats))
    return facts
