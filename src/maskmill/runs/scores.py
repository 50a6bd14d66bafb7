"""Gathering finished runs into tidy CSV files, and entering a test server's score."""

import csv
import io
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.core.files import read_json, write_json, write_text
from maskmill.core.result import DataFacts, RunResult, Score, read_result
from maskmill.runs.code_versions import code_versions
from maskmill.runs.facts import Fields, study_facts
from maskmill.runs.outcomes import OUTCOMES_FILE, Gatherer, write_study_outcomes
from maskmill.runs.seals import COMPANIONS, run_folders, table_inputs, write_seal
from maskmill.scoring.outcomes import outcomes_path
from maskmill.study.keys import NAME_PATTERN
from maskmill.study.recipes.paths import ENTERED_FILE, RESULT_FILE
from maskmill.study.variants import as_text

PARTIAL_FOLDER = "partial"  # holds a report on some runs; gathering the whole study removes it
SCORE_COLUMNS = (
    *("strategy", "rate", "pretrain_seed", "finetune_seed", "task", "split", "metric", "value"),
    *("baseline", "queries", "realised_rate", "run", "pretrain_run", "family"),
    *("scorer", "recall", "flops", "examples", "code", "status", "realised_image_rate"),
)
STRICT = "strict"  # the `recall` of a score that counts a tie or an identical caption as a miss
# The `status` of a score whose arm has a run with a loss that was not finite, and of one whose
# config lacks some of its seeds, because the user has stopped them or they are yet to finish.
DIVERGED = "diverged"
STOPPED = "stopped"
UNFINISHED = "unfinished"
FROM_RANKS = re.compile(r"(image|text|video)_(r\d+(_1k)?|medr)|r_sum")


def _write_csv(path: Path, rows: list[Fields], columns: Sequence[str]) -> None:
    """Write the rows. Measurements are rounded, and settings such as 1e-07 are not."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in rows:
        measured = (key for key in SCORE_COLUMNS if isinstance(row.get(key), float))
        settings = {key: as_text(value) for key, value in row.get("settings", {}).items()}
        writer.writerow(row | {key: round(row[key], 6) for key in measured} | settings)
    write_text(path, text.getvalue())


def _entered_scores(folder: Path) -> list[Fields]:
    path = folder / ENTERED_FILE
    return read_json(path, "entered")["scores"] if path.exists() else []


def _shared_data(results: dict[str, RunResult], folders: dict[str, Path]) -> dict[str, DataFacts]:
    """Return the facts of each data set. Raise InputError if two runs saw different data."""
    data: dict[str, DataFacts] = {}
    first_user: dict[str, str] = {}
    for run, result in results.items():
        if "inputs" not in result:
            continue
        for name, facts in result["inputs"]["data"].items():
            first_user.setdefault(name, run)
            if data.setdefault(name, facts)["fingerprint"] != facts["fingerprint"]:
                raise InputError(
                    f"{folders[first_user[name]]} and {folders[run]} saw different data under the "
                    f"name {name}, so their scores cannot be compared. Raise that data set's "
                    "`revision` in the study, which makes new runs, or move away the runs on the "
                    "old data."
                )
    return data


def _run_scores(result: RunResult, derived: list[Score]) -> list[Fields]:
    """Return a run's scores: those that its outcomes give, and its other recorded ones."""
    known = {(score["split"], score["metric"]) for score in derived}
    scores: list[Fields] = [dict(score) for score in derived]
    for score in result["scores"]:
        if (score["split"], score["metric"].removesuffix("_fair")) not in known:
            scores.append(
                {**score, "recall": STRICT if FROM_RANKS.fullmatch(score["metric"]) else ""}
            )
    return scores


def _training_of(entry: Fields, parent: RunResult, result: RunResult) -> Fields:
    """Return the real masking rate of a model's pretraining, and how much it trained in all."""
    pretraining: Fields = dict(parent.get("training", {}))
    snapshot = re.search(r"_step(\d+)$", entry["task"]) if parent.get("snapshots") else None
    stages = [(int(snapshot[1]) / pretraining["steps"] if snapshot else 1, pretraining)]
    if "training" in result:
        stages.append((1, dict(result["training"])))
    amounts = {
        key: round(sum(share * stage[key] for share, stage in stages))
        for key in ("flops", "examples")
        if all(stage.get(key) for _, stage in stages)
    }
    return amounts | {key: pretraining.get(key) for key in ("realised_rate", "realised_image_rate")}


def _status(entry: Fields, finished: list[Fields], missing: list[Fields]) -> str:
    def config(run: Fields) -> tuple:
        return run["strategy"], run["rate"], run["task"]

    of_arm = [run for run in missing if run["strategy"] == entry["strategy"] and not run["control"]]
    if any(run.get(DIVERGED) for run in of_arm):
        return DIVERGED
    # A config with no row of its own to bear the mark leaves it to the rest of its arm.
    stopped = {config(run) for run in of_arm if run.get(STOPPED)}
    if stopped and (config(entry) in stopped or stopped.difference(map(config, finished))):
        return STOPPED
    return UNFINISHED if config(entry) in map(config, of_arm) else ""


def gather(manifest: Path, runs: Path, out: Path, whole_study: bool, record: Path | None) -> None:
    """Write the scores of the runs that `manifest` lists to the CSV file `out`, and seal it.

    runs, record: the folders in which the runs are looked up.
    whole_study: also write facts.json and outcomes.parquet beside `out`. The controls then go to
        controls.csv instead of `out`, so that no mean ever includes them.
    """
    content = read_json(manifest, "manifest")
    entries = content["runs"]
    gatherer = Gatherer(content, manifest.parent)
    folders = run_folders(entries, runs, record)
    inputs = table_inputs(content, folders.values())
    results = {name: read_result(folder) for name, folder in folders.items()}
    data = _shared_data(results, folders)
    versions = list(code_versions(results).values())
    finished = [entry for entry in entries if not entry["control"]]
    rows = []
    for entry in entries:
        result = results[entry["run"]]
        parent = results[entry["pretrain_run"]]
        if result["inputs"]["parent_sha256"] != parent["weights_sha256"]:
            raise InputError(
                f"{runs / entry['run']}: finetuned from other weights than {entry['pretrain_run']} "
                "now has. Move this folder away, and the workflow finetunes it again."
            )
        for split in result.get("outcomes", ()):
            path = outcomes_path(folders[entry["run"]], split)
            if not path.exists():
                raise InputError(
                    f"{path}: it is missing. Restore it, or run `maskmill rescore {path.parent}`."
                )
        names = {entry["run"], entry["pretrain_run"]}
        code = [str(n) for n, made in enumerate(versions, 1) if not names.isdisjoint(made)]
        shared = entry | _training_of(entry, parent, result) | {"scorer": result.get("scorer")}
        status = _status(entry, finished, content.get("missing", []))
        shared |= {"code": "+".join(code), "status": status}
        scores = _run_scores(result, gatherer.scores(entry, folders[entry["run"]], result))
        rows += [shared | score for score in (*scores, *_entered_scores(folders[entry["run"]]))]
    columns = list(
        dict.fromkeys([*SCORE_COLUMNS, *(k for e in entries for k in e.get("settings", ()))])
    )
    written = [out]
    if whole_study:
        written += [out.with_name(name) for name in COMPANIONS]
        if trials := content.get("rounds", {}).get("tuning"):
            written.append(out.parent / "tables/tuning.csv")
            _write_csv(written[-1], trials, list(trials[0]))
        _write_csv(out.with_name("controls.csv"), [row for row in rows if row["control"]], columns)
        rows = [row for row in rows if not row["control"]]
        facts = {"data": data, "rows": len(rows)} | study_facts(entries, results, folders)
        write_json(out.with_name("facts.json"), "manifest", facts)
        write_study_outcomes(out.with_name(OUTCOMES_FILE), gatherer.gathered)
        if (out.with_name(PARTIAL_FOLDER) / "study.json").exists():
            shutil.rmtree(out.with_name(PARTIAL_FOLDER), ignore_errors=True)
    _write_csv(out, rows, columns)
    write_seal(out, inputs, written)


def enter_score(folder: Path, split: str, metric: str, value: float) -> None:
    """Add a score from a test server to a finished run, under a split that was not scored here.

    `value` is in percent. It replaces any value entered earlier for this split and metric.
    """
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
    others = [
        entered
        for entered in _entered_scores(folder)
        if (entered["split"], entered["metric"]) != (split, metric)
    ]
    score = {"split": split, "metric": metric, "value": value}
    write_json(folder / ENTERED_FILE, "entered", {"scores": [*others, score]})
