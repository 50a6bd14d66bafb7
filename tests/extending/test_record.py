"""Records: finished runs that are committed without their weights."""

import json
import shutil

import pandas as pd
import pytest
from helpers import ROOT, STUDIES, Workspace, maskmill, write_study
from pandas.testing import assert_frame_equal

from maskmill.analysis import Answers, load_outcomes, load_scores
from maskmill.analysis.report import analyse
from maskmill.analysis.scores import caveats
from maskmill.planning.plan import Plan

pytestmark = pytest.mark.slow
STUDY = "record: kept\ntasks: {pairs: null, questions: null}\n"
SCORES = "results/study/scores.csv"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("first"))
    study = write_study(space.folder, STUDY)
    space.snakemake(SCORES, study=study)
    outcome = maskmill("record", study, "--results", space.folder / "results", "--json")
    assert len(outcome.json["recorded"]) == 4
    return space.folder


def clone(recorded, folder, text=""):
    shutil.copytree(recorded / "kept", folder / "kept")
    return write_study(folder, STUDY + text)


def test_another_machine_gets_the_same_results_without_training(recorded, tmp_path):
    study = clone(recorded, tmp_path)
    assert {path.suffix for path in tmp_path.glob("kept/runs/*/*")} == {".json", ".csv", ".parquet"}
    (tmp_path / "kept/note.txt").write_bytes(b"\xef\xbb\xbfOn a small\r\ncopy.\r\n")
    assert Workspace(tmp_path).jobs(SCORES, study=study) == ["scores"]
    assert "On a small copy." in caveats(tmp_path / SCORES)
    for name in (SCORES, "results/study/facts.json"):
        assert (tmp_path / name).read_text() == (recorded / name).read_text()
    here, there = (load_outcomes(folder / "results/study") for folder in (tmp_path, recorded))
    assert len(here)
    assert here.equals(there)


@pytest.mark.parametrize(
    ("text", "left"),
    [("grid: {rates: [0.15, 0.6]}", {"pmi-0.6"}), ("grid: {finetune_seeds: [0, 2]}", {"pmi-0.15"})],
)
def test_a_run_that_the_record_lacks_is_trained_together_with_its_pretraining(
    recorded, tmp_path, text, left
):
    study = clone(recorded, tmp_path, text)
    plan = Plan.from_config({"study": study, "results": tmp_path}, STUDIES)
    to_do = [run.label for run in plan.runs if not plan.done(run)]
    assert {label.partition("-p0")[0] for label in to_do} == left
    assert len(to_do) == 4


def test_a_part_of_a_grid_is_not_mixed_with_runs_on_other_files(tmp_path):
    study = tmp_path / "mine.yaml"
    study.write_text("extends: flickr8k\nrecord: kept")
    config = {"study": study, "results": tmp_path, "data": tmp_path}
    text = tmp_path / "Flickr8k_text.zip"
    text.write_bytes(b"12345")
    plan = Plan.from_config(config, STUDIES)
    (data,) = plan.data.sets.values()
    role = next(role for role, path in data.paths.items() if path == text)
    inputs = {"parent_sha256": "a", "data": {data.store.name: {"files": {role: [text.name, 5]}}}}
    result = {"format": "maskmill.result", "version": 1, "weights_sha256": "a", "inputs": inputs}
    for run in plan.runs[:3]:
        folder = tmp_path / "kept/runs" / run.name
        folder.mkdir(parents=True)
        (folder / "result.json").write_text(json.dumps(result))
    assert len(Plan.from_config(config, STUDIES).record.names) == 3
    text.write_bytes(b"123456")
    (tmp_path / "kept/note.txt").write_text("About runs that are not taken.")
    record = Plan.from_config(config, STUDIES).record
    assert record.names == set()
    assert record.clash == text
    assert record.note() == ""
    record.stand_alone()
    assert len(record.names) == 3
    assert record.note() == "About runs that are not taken."

    command = ("record", study, "--results", tmp_path, "--data", tmp_path)
    refused = maskmill(*command)
    assert refused.code != 0
    assert "--mirror KEY=PLACE" in refused.err
    mirror = tmp_path / "mirror"
    mirror.mkdir()
    (mirror / text.name).write_bytes(b"12345")
    text.unlink()
    assert maskmill(*command).code != 0
    assert maskmill(*command, "--mirror", f"flickr8k={mirror}#unchecked").code == 0


def test_a_part_of_the_shipped_record_is_reported_on_without_its_data(tmp_path, monkeypatch):
    monkeypatch.setattr(analyse, "build_report", lambda notebooks, out: out / "report.html")
    study = tmp_path / "more.yaml"
    study.write_text("extends: flickr8k-grid\ngrid: {rates: [0.6, 1]}")
    assert maskmill("partial", study, "--results", tmp_path, "--data", tmp_path).code == 0
    scores = load_scores(tmp_path / "more/partial/scores.csv")
    assert set(scores["rate"]) == {0, 0.3, 0.45, 0.6, 0.75}


def test_the_shipped_scores_and_verdicts_follow_from_the_shipped_runs(tmp_path):
    shipped = ROOT / "results/reference/flickr8k"
    built = tmp_path / "results/flickr8k-grid"
    study = ROOT / "config/studies/flickr8k-grid.yaml"
    tables = ("tables/findings.md",)
    jobs = Workspace(tmp_path).jobs(*(f"results/flickr8k-grid/{t}" for t in tables), study=study)
    assert jobs == ["notebook_findings", "scores"]
    for name in ("scores.csv", "study.json", "facts.json", *tables):
        assert (built / name).read_text() == (shipped / name).read_text(), name
    scores = load_scores(built / "scores.csv")
    kept = {run.name for run in (shipped / "runs").iterdir()}
    assert {*scores["run"], *scores["pretrain_run"]} == kept


@pytest.mark.parametrize(
    "study",
    [
        "flickr8k-findings",
        "flickr8k-rates",
        "flickr8k-patches",
        "flickr8k-wording",
        "flickr8k-gain",
    ],
)
def test_the_shipped_findings_follow_from_their_runs_without_data(tmp_path, monkeypatch, study):
    monkeypatch.setattr(analyse, "build_report", lambda notebooks, out: out / "report.html")
    folders = ("--results", tmp_path, "--data", tmp_path)
    assert maskmill("partial", study, *folders).code == 0
    shipped = ROOT / "results/reference" / study
    built = tmp_path / study / "partial"
    for name in ("scores.csv", "study.json", "facts.json"):
        assert (built / name).read_text() == (shipped / name).read_text(), name
    assert_frame_equal(*(pd.read_parquet(each / "outcomes.parquet") for each in (built, shipped)))
    columns = ["estimate", "low", "high", "p", "verdict"]
    answers = Answers(built / "scores.csv").table()
    tabled = pd.read_csv(shipped / "tables/findings.csv")
    assert_frame_equal(answers[columns], tabled[columns], atol=1e-4)
    assert sum(path.stat().st_size for path in shipped.rglob("*")) < 15e6
