"""What a study's runs recorded besides their scores, for the notebooks."""

import csv
import statistics
from pathlib import Path
from typing import Any, cast

from maskmill.data.store.accounts import remarks
from maskmill.errors import warn
from maskmill.files import CURVES_FILE
from maskmill.runs.code_versions import code_versions, mixed_code
from maskmill.runs.result import Provenance, RunResult

_CURVE_POINTS = 50
# The columns of curves.csv that no objective wrote.
_OF_THE_LOOP = {"step", "loss", "gradient_norm", "lr", "realised_rate", "empty_share", "seconds"}
_OF_THE_LOOP |= {"samples_per_second", "flop_utilisation", "data_wait_share"}

Row = dict[str, Any]


def _whole_rows(path: Path) -> list[dict[str, str]]:
    """A curve is no score, so a damaged line is left out and never stops the gathering."""
    *lines, rest = path.read_text(errors="replace").split("\n")
    header, cells = next(csv.reader(lines[:1]), []), [line.split(",") for line in lines[1:]]
    whole = [row for row in cells if len(row) == len(header) and all(map(_is_number, row))]
    rows = [dict(zip(header, row, strict=True)) for row in whole]
    rows = [row for row in rows if row.get("step", "").isdigit()]
    if rest or len(rows) < len(cells):
        warn(f"{path}: it is cut off or damaged, so this run's curve has only its whole lines.")
    return rows


def _is_number(cell: str) -> bool:
    try:
        float(cell or 0)
    except ValueError:
        return False
    return True


def mean_curves(folder: Path) -> dict[str, list[float]]:
    """Return what the objectives logged, as means over at most _CURVE_POINTS stretches of steps."""
    if not (folder / CURVES_FILE).exists():
        return {}
    rows = _whole_rows(folder / CURVES_FILE)
    size = -(-len(rows) // _CURVE_POINTS) or 1
    stretches = [rows[start : start + size] for start in range(0, len(rows), size)]
    means = {
        key: [round(statistics.fmean(float(row[key]) for row in some), 3) for some in stretches]
        for key in (rows[0] if rows else ())
        if key not in _OF_THE_LOOP and all(row[key] for row in rows)
    }
    return means | {"step": [int(some[-1]["step"]) + 1 for some in stretches]}


def _cost(provenance: Provenance) -> Row:
    return {
        "hours": round(provenance["device_seconds"] / 3600, 6),
        "devices": provenance["compute"]["devices"],
        "device": provenance["device"],
    }


def _of_editing(listed: list[Row], results: dict[str, RunResult], folders: dict[str, Path]) -> Row:
    """Examples hold images, so only one run per strategy and task gives them: the first at its
    lowest rate."""
    firsts: dict[tuple[str, str], Row] = {}
    for entry in sorted(listed, key=lambda entry: entry["rate"] or 0):
        firsts.setdefault((entry["strategy"], entry["task"]), entry)
    shown = {e[key] for e in firsts.values() for key in ("run", "pretrain_run")}
    editors: Row = {}
    for result in results.values():
        for name, facts in result.get("edits", {}).items():
            editors.setdefault(name, facts)
    trained = (
        r["training"]["seconds"] * cast(int, r["provenance"]["compute"]["devices"])
        for r in results.values()
        if r.get("edits")
    )
    corpora: Row = {}
    for inputs in (result["inputs"] for result in results.values() if result.get("dual")):
        screened: Row = next(iter(inputs.get("screen", {}).values()), {})
        for store, data in inputs["data"].items():
            whole = {"images": data["training_images"], "texts": data["training_texts"]}
            corpora[store] = {key: screened.get(store, whole)[key] for key in whole}
    return {
        "corpora": corpora,
        "dual": {
            name: {**result["training"], "curves": mean_curves(folders[name])}
            for name, result in results.items()
            if result.get("dual")
        },
        "editing": {"caches": editors, "training_seconds": sum(trained)},
        "methods": {name: r["methods"] for name, r in results.items() if r.get("methods")},
        "examples": {
            n: r["examples"] for n, r in results.items() if n in shown and r.get("examples")
        },
    }


def study_facts(listed: list[Row], results: dict[str, RunResult], folders: dict[str, Path]) -> Row:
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
    screens = [r["inputs"].get("screen", {}) for r in results.values() if "inputs" in r]
    leaks: Row = next((stores for screen in screens for stores in screen.values()), {})
    facts: Row = {"pretraining": pretraining, "leaks": leaks}
    facts |= _of_editing(listed, results, folders)
    facts["costs"] = {n: _cost(r["provenance"]) for n, r in results.items() if "provenance" in r}
    facts["code"] = code_versions(results)
    data = (r["inputs"]["data"].items() for r in results.values() if "inputs" in r)
    of_data = (f"In {name}: {text}" for items in data for name, d in items for text in remarks(d))
    facts["caveats"] = list(dict.fromkeys(filter(None, [mixed_code(facts["code"]), *of_data])))
    return facts
