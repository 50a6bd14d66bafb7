"""Gathering finished runs into tidy CSV files, and entering a test server's score."""

import csv
import io
import re
import shutil
from pathlib import Path

from maskmill.errors import InputError
from maskmill.files import read_json, write_json, write_text
from maskmill.planning.paths import ENTERED_FILE, RESULT_FILE
from maskmill.planning.seals import COMPANIONS, run_folders, table_inputs, write_seal
from maskmill.runs.facts import Row, study_facts
from maskmill.runs.outcomes import OUTCOMES_FILE, Gatherer, write_study_outcomes
from maskmill.runs.result import DataFacts, RunResult, read_result
from maskmill.scoring.outcomes import outcomes_path
from maskmill.study.schema import NAME_PATTERN

PARTIAL_FOLDER = "partial"  # a report on some of the runs, which the whole scores outdate
SCORE_COLUMNS = (
    *("strategy", "rate", "pretrain_seed", "finetune_seed", "task", "split", "metric", "value"),
    *("baseline", "queries", "realised_rate", "run", "pretrain_run", "family"),
)


def _write_csv(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, SCORE_COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({k: round(v, 6) if isinstance(v, float) else v for k, v in row.items()})
    write_text(path, text.getvalue())


def _entered(folder: Path) -> list[Row]:
    path = folder / ENTERED_FILE
    return read_json(path, "entered")["scores"] if path.exists() else []


def _shared_data(results: dict[str, RunResult], folders: dict[str, Path]) -> dict[str, DataFacts]:
    """The facts of each data set, which must be the same in every run that used it."""
    data: dict[str, DataFacts] = {}
    first_user: dict[str, str] = {}
    for run, result in results.items():
        for name, facts in (result["inputs"]["data"] if "inputs" in result else {}).items():
            first_user.setdefault(name, run)
            if data.setdefault(name, facts)["fingerprint"] != facts["fingerprint"]:
                raise InputError(
                    f"{folders[first_user[name]]} and {folders[run]} saw different data under the "
                    f"name {name}, so their scores cannot be compared. Raise that data set's "
                    "`revision` in the study, which makes new runs, or move away the runs on the "
                    "old data."
                )
    return data


def gather(manifest: Path, runs: Path, out: Path, whole_study: bool, record: Path | None) -> None:
    """Write `out`. For a whole study, controls go apart, so that no mean ever includes them."""
    content = read_json(manifest, "manifest")
    listed, outcomes = content["runs"], Gatherer(content, manifest.parent)
    folders = run_folders(listed, runs, record)
    inputs = table_inputs(content, folders.values())
    results = {name: read_result(folder) for name, folder in folders.items()}
    data, rows = _shared_data(results, folders), []
    for entry in listed:
        result, parent = results[entry["run"]], results[entry["pretrain_run"]]
        if result["inputs"]["parent_sha256"] != parent["weights_sha256"]:
            raise InputError(
                f"{runs / entry['run']}: finetuned from other weights than {entry['pretrain_run']} "
                "now has. Move this folder away, and the workflow finetunes it again."
            )
        for split in result.get("outcomes", ()):
            if not (path := outcomes_path(folders[entry["run"]], split)).exists():
                raise InputError(
                    f"{path}: it is missing. Restore it, or run `maskmill rescore {path.parent}`."
                )
        realised = {
            "realised_rate": parent["training"].get("realised_rate")
            if "training" in parent
            else None
        }
        # A rescored run keeps the scores that it recorded, and gains the metrics that it lacked.
        recorded = {(score["split"], score["metric"]) for score in result["scores"]}
        derived = outcomes.scores(entry, folders[entry["run"]])
        added = [score for score in derived if (score["split"], score["metric"]) not in recorded]
        rows += [
            {**entry, **realised, **score}
            for score in (*result["scores"], *added, *_entered(folders[entry["run"]]))
        ]
    if whole_study:
        _write_csv(out.with_name("controls.csv"), [row for row in rows if row["control"]])
        rows = [row for row in rows if not row["control"]]
        facts = {"data": data} | study_facts(listed, results, folders)
        write_json(out.with_name("facts.json"), "manifest", facts)
        write_study_outcomes(out.with_name(OUTCOMES_FILE), outcomes.gathered)
        if (out.with_name(PARTIAL_FOLDER) / "study.json").exists():
            shutil.rmtree(out.with_name(PARTIAL_FOLDER), ignore_errors=True)
    _write_csv(out, rows)
    write_seal(out, inputs, [out, *(out.with_name(n) for n in COMPANIONS if whole_study)])


def enter_score(folder: Path, split: str, metric: str, value: float) -> None:
    """Add a score that was measured elsewhere, under a split of its own."""
    if not (folder / RESULT_FILE).exists():
        raise InputError(f"{folder}: not a finished run. Name a finetuning run's folder.")
    measured = read_result(folder).get("scores")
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
