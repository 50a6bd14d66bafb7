"""What a study's runs recorded besides their scores, for the notebooks."""

import csv
import statistics
from pathlib import Path
from typing import Any

from maskmill.files import CURVES_FILE

VILT_CURVES = ("mlm", "itm", "itm_accuracy")

VILEM_CURVES = ("contrastive", "detection", "correction")

_CURVE_POINTS = 50

Row = dict[str, Any]


def mean_curves(folder: Path, *keys: str) -> dict[str, list[float]]:
    """Means over at most _CURVE_POINTS stretches of steps."""
    if not (folder / CURVES_FILE).exists():
        return {}
    with (folder / CURVES_FILE).open() as file:
        rows = list(csv.DictReader(file))
    size = -(-len(rows) // _CURVE_POINTS) or 1
    stretches = [rows[start : start + size] for start in range(0, len(rows), size)]
    means = {
        key: [round(statistics.fmean(float(row[key]) for row in some), 3) for some in stretches]
        for key in keys
        if rows and key in rows[0]
    }
    return means | {"step": [int(some[-1]["step"]) + 1 for some in stretches]}


def _cost(provenance: Row) -> Row:
    hours = round(provenance["device_seconds"] / 3600, 6)
    return {
        "hours": hours,
        "devices": provenance["compute"]["devices"],
        "device": provenance["device"],
    }


def _of_vilem(listed: list[Row], results: dict[str, Row], folders: dict[str, Path]) -> Row:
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
        r["training"]["seconds"] * r["provenance"]["compute"]["devices"]
        for r in results.values()
        if r.get("edits")
    )
    corpora: Row = {}
    for inputs in (result["inputs"] for result in results.values() if result.get("dual")):
        screened: Row = next(iter(inputs.get("screen", {}).values()), {})
        for store, facts in inputs["data"].items():
            whole = {key: facts[f"training_{key}"] for key in ("images", "texts")}
            corpora[store] = {key: screened.get(store, whole)[key] for key in whole}
    return {
        "corpora": corpora,
        "dual": {
            name: result["training"] | {"curves": mean_curves(folders[name], *VILEM_CURVES)}
            for name, result in results.items()
            if result.get("dual")
        },
        "editing": {"caches": editors, "training_seconds": sum(trained)},
        "methods": {name: r["methods"] for name, r in results.items() if r.get("methods")},
        "examples": {
            n: r["examples"] for n, r in results.items() if n in shown and r.get("examples")
        },
    }


def study_facts(listed: list[Row], results: dict[str, Row], folders: dict[str, Path]) -> Row:
    pretraining = {
        name: result["training"]
        | {
            "pmi": result.get("pmi"),
            "image_use": result["image_use"],
            "curves": mean_curves(folders[name], *VILT_CURVES),
        }
        for name, result in results.items()
        if "image_use" in result
    }
    screens = [result.get("inputs", {}).get("screen", {}) for result in results.values()]
    leaks: Row = next((stores for screen in screens for stores in screen.values()), {})
    facts: Row = {"pretraining": pretraining, "leaks": leaks}
    facts |= _of_vilem(listed, results, folders)
    facts["costs"] = {n: _cost(r["provenance"]) for n, r in results.items() if "provenance" in r}
    return facts
