"""Gathering finished runs into tidy CSV files, and entering a test server's score."""

import csv
import io
import re
import statistics
from pathlib import Path
from typing import Any

from maskmill.errors import InputError
from maskmill.files import atomic, read_json, write_json
from maskmill.study.places import ENTERED_FILE, RESULT_FILE
from maskmill.study.schema import NAME_PATTERN

SCORE_COLUMNS = (
    *("strategy", "rate", "pretrain_seed", "finetune_seed", "task", "split", "metric", "value"),
    *("baseline", "queries", "realised_rate", "run", "pretrain_run"),
)
VILT_CURVES = ("mlm", "itm", "itm_accuracy")
VILEM_CURVES = ("contrastive", "detection", "correction")
_CURVE_POINTS = 50
Row = dict[str, Any]


def _write_csv(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, SCORE_COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({k: round(v, 6) if isinstance(v, float) else v for k, v in row.items()})
    with atomic(path) as partial:
        partial.write_text(text.getvalue())


def _entered(folder: Path) -> list[Row]:
    path = folder / ENTERED_FILE
    return read_json(path, "entered")["scores"] if path.exists() else []


def _shared_data(results: dict[str, Row], folders: dict[str, Path]) -> dict[str, Row]:
    """The facts of each data set, which must be the same in every run that used it."""
    data: dict[str, Row] = {}
    first_user: dict[str, str] = {}
    for run, result in results.items():
        for name, facts in result.get("inputs", {}).get("data", {}).items():
            first_user.setdefault(name, run)
            if data.setdefault(name, facts)["fingerprint"] != facts["fingerprint"]:
                raise InputError(
                    f"{folders[first_user[name]]} and {folders[run]} saw different data under the "
                    f"name {name}, so their scores cannot be compared. Raise that data set's "
                    "`revision` in the study, which makes new runs, or move away the runs on the "
                    "old data."
                )
    return data


def mean_curves(folder: Path, *keys: str) -> dict[str, list[float]]:
    """Means over at most _CURVE_POINTS stretches of steps."""
    if not (folder / "curves.csv").exists():
        return {}
    with (folder / "curves.csv").open() as file:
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


def gather(manifest: Path, runs: Path, out: Path, whole_study: bool, record: Path | None) -> None:
    """Write `out`. For a whole study, controls go apart, so that no mean ever includes them."""
    listed = read_json(manifest, "manifest")["runs"]
    folders = {
        entry[key]: (record if record and entry["recorded"] else runs) / entry[key]
        for entry in listed
        for key in ("pretrain_run", "run")
    }
    results = {name: read_json(folder / RESULT_FILE, "result") for name, folder in folders.items()}
    data, rows = _shared_data(results, folders), []
    for entry in listed:
        result, parent = results[entry["run"]], results[entry["pretrain_run"]]
        if result["inputs"]["parent_sha256"] != parent["weights_sha256"]:
            raise InputError(
                f"{runs / entry['run']}: finetuned from other weights than {entry['pretrain_run']} "
                "now has. Move this folder away, and the workflow finetunes it again."
            )
        realised = {"realised_rate": parent.get("training", {}).get("realised_rate")}
        rows += [entry | realised | s for s in result["scores"] + _entered(folders[entry["run"]])]
    if whole_study:
        _write_csv(out.with_name("controls.csv"), [row for row in rows if row["control"]])
        rows = [row for row in rows if not row["control"]]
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
        facts: Row = {"data": data, "pretraining": pretraining, "leaks": leaks}
        facts |= _of_vilem(listed, results, folders)
        facts["costs"] = {
            n: _cost(r["provenance"]) for n, r in results.items() if "provenance" in r
        }
        write_json(out.with_name("facts.json"), "manifest", facts)
    _write_csv(out, rows)


def enter_score(folder: Path, split: str, metric: str, value: float) -> None:
    """Add a score that was measured elsewhere, under a split of its own."""
    if not (folder / RESULT_FILE).exists():
        raise InputError(f"{folder}: not a finished run. Name a finetuning run's folder.")
    measured = read_json(folder / RESULT_FILE, "result").get("scores")
    if measured is None:
        raise InputError(f"{folder}: not a finetuning run. Name the run that made the predictions.")
    for flag, name in (("--split", split), ("--metric", metric)):
        if not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"{flag} {name!r}: use letters, digits, '_', '-' and '.'.")
    if split in {score["split"] for score in measured}:
        raise InputError(f"--split {split}: scored here already. Use the server's, as test-dev.")
    if not 0 <= value <= 100:
        raise InputError(f"--value {value:g}: scores are in percent, from 0 to 100.")
    others = [s for s in _entered(folder) if (s["split"], s["metric"]) != (split, metric)]
    score = {"split": split, "metric": metric, "value": value}
    write_json(folder / ENTERED_FILE, "entered", {"scores": [*others, score]})
