"""`maskmill stop` and `maskmill resume`, and what `status` says of a run meanwhile."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from helpers import ROOT, Workspace, maskmill, write_study
from runs import build, plan_of, train, trained

from maskmill.analysis import Answers, RunFacts, deciding
from maskmill.core.errors import MaskmillError
from maskmill.planning.manifests import gather_finished
from maskmill.planning.starting import write_manifests

STUDY = """
tasks: {pairs: null, questions: null, retrieval: {finetune: false, zero_shot: false}}
grid:
  strategies: [uniform]
  rates: [0.15, 0.6, 0.9]
  pretrain_seeds: [0, 1, 2, 3]
  finetune_seeds: [0]
analysis:
  margin: 99
  claims:
    near: {text: Near, a: {rate: 0.6}, b: {rate: 0.15}, expect: equivalent}
    far: {text: Far, a: {rate: 0.9}, b: {rate: 0.15}, expect: equivalent}
"""


def started(folder, text):
    plan = build(plan_of(folder, text))
    return plan, next(run for run in plan.runs if run.name.startswith("uniform-0.9-p"))


def train_all(plan):
    train(*(plan.paths.folder(run) for run in plan.runs if run.name not in plan.stopped))


def test_a_stopped_seed_leaves_its_claims_open_and_no_others(tmp_path):
    plan, run = started(tmp_path, STUDY)
    assert maskmill("stop", run.name, "--results", plan.paths.results).code == 0
    refused = maskmill("train", *map(plan.paths.folder, plan.runs))
    assert refused.code == 75
    assert "not started. `maskmill resume`" in refused.err
    plan = plan.again()
    assert {each.name for each in plan.runs if not plan.done(each)} == plan.stopped
    assert len(plan.stopped) == 2  # Its scoring waits too.
    near, far = Answers(gather_finished(plan, tmp_path / "a")).claims
    assert (near["verdict"], far["verdict"]) == ("supported", "inconclusive")
    assert "one of its runs was stopped" in far["sentence"]

    assert maskmill("resume", plan.paths.folder(run)).code == 0
    train_all(plan := plan.again())
    assert Answers(gather_finished(plan, tmp_path / "b")).claims[1]["verdict"] == "supported"
    assert "nothing to stop" in maskmill("stop", plan.paths.folder(run)).err
    assert "was not stopped" in maskmill("resume", plan.paths.folder(run)).err
    assert "Did you mean" in maskmill("stop", run.name[:-1], "--results", plan.paths.results).err


POOLED = STUDY.replace("[uniform]", "[uniform, span, whole_word]").replace(", 0.9]", "]")
POOLED = POOLED.replace(", 3]", "]").partition("    far:")[0]


@pytest.fixture(scope="module")
def three_arms(tmp_path_factory):
    plan, _ = trained(tmp_path_factory.mktemp("arms"), POOLED)
    return plan


@pytest.mark.parametrize("start", ["span_matched-0.6-p2", "span_matched-0.6", "span_matched"])
def test_stopping_cannot_drop_an_arm_from_a_pooled_claim(three_arms, tmp_path, start):
    shutil.copytree(three_arms.paths.results, tmp_path / "results")
    for run in tmp_path.glob(f"results/runs/{start}*"):
        (run / "result.json").unlink()
        maskmill("stop", run)
    plan = plan_of(tmp_path, POOLED)
    assert plan.stopped
    answers = Answers(gather_finished(plan, tmp_path / "a"))
    for row in (*answers.claims, *answers.findings):
        assert row["verdict"] == "inconclusive"
        assert "one of its runs was stopped" in row["sentence"]
    write_manifests(plan)
    part = plan.out / "tasks/retrieval.csv"
    maskmill("scores", part.with_name(".retrieval.json"), plan.paths.runs, part)
    assert ("stopped" in part.read_text()) == (start != "span_matched")


def test_a_claim_takes_no_look_without_its_stopped_seed(tmp_path):
    plan, run = started(tmp_path, STUDY + "  looks: [3, 4]")
    deciding.store_plan(plan)
    maskmill("stop", plan.paths.folder(run))
    train_all(plan := plan.again())
    deciding.decide(plan)
    plan = plan.again()
    assert not plan.rounds.is_pending
    near, far = Answers(gather_finished(plan, tmp_path / "a")).claims
    assert (len(near["looks"]), far["looks"]) == (1, [])
    assert far["sentence"] == "It stays open until its stopped run is brought back."
    maskmill("resume", plan.paths.folder(run))
    assert "far" in plan.again().rounds.open


def test_a_search_is_not_decided_without_a_stopped_trial_and_shows_its_curves(tmp_path):
    plan, run = started(tmp_path, STUDY + "tune: {over: {pretrain.lr: [0.001, 0.002]}}")
    maskmill("stop", plan.paths.folder(run))
    train_all(plan := plan.again())
    with pytest.raises(MaskmillError, match=f"not decided. {run.name} was stopped"):
        deciding.decide(plan)
    write_manifests(plan)
    curves = RunFacts(plan.out).curves()
    assert set(curves["strategy"]) == {"uniform+pretrain.lr=0.001", "uniform+pretrain.lr=0.002"}
    assert len(curves) == 5 * 4


def test_a_run_whose_job_was_killed_is_not_said_to_train(tmp_path):
    plan, run = started(tmp_path, STUDY)
    folder = plan.paths.folder(run)
    (folder / "progress.json").write_text('{"state": "training", "done": 3, "total": 4}')
    (folder / "curves.csv").write_text("step,loss\n0,7.1\n1,31\n2,220.4\n3,9")
    shown = maskmill("status", tmp_path / "study.yaml", "--results", plan.paths.results).out
    (line,) = (line for line in shown.splitlines() if line.startswith(run.name))
    assert line.split()[1] == "stopped"
    assert "loss 220, from 7.1" in line
    assert "0 of 12 models pretrained" in shown


@pytest.mark.slow
def test_the_study_ends_without_a_run_that_is_stopped_as_it_trains(tmp_path, monkeypatch):
    space = Workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), os.pathsep)
    slowed = "compute: {loggers: [{path: brake.Brake, arguments: {path: brake}}]}"
    write_study(tmp_path, f"{STUDY.replace(', 3]', ']')}pretrain: {{steps: 60}}\n{slowed}")
    (tmp_path / "brake").touch()
    command = [sys.executable, "-m", "snakemake", "--cores=2", "--config", "study=study.yaml"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as study:

        def wait_for(state, name=""):
            while True:
                assert study.poll() is None, study.stdout.read()
                for run in maskmill("status", "study.yaml", "--json").json["runs"]:
                    if run["state"] == state and run["name"].startswith(name) and run["loss"]:
                        return run
                time.sleep(0.2)

        name = wait_for("training")["name"]
        assert maskmill("stop", name).code == 0
        assert wait_for("stopped", name)["done"] < 60
        (tmp_path / "brake").unlink()
        printed = study.stdout.read()
    assert study.returncode == 0, printed
    assert "Error" not in printed
    assert f"{name} was stopped, and is left out until you type `maskmill resume" in printed
    assert "The user stopped seed" in (tmp_path / "results/study/report.html").read_text()
    assert len(json.loads((tmp_path / "results/study/study.json").read_text())["runs"]) == 8
    assert space.jobs("--dry-run", study="study.yaml") == []
    assert maskmill("archive", "study.yaml", "--out", "a.zip").code == 0
    shutil.unpack_archive("a.zip", "unzipped")
    assert (tmp_path / "unzipped/study/results/runs" / name / "stop").exists()

    assert maskmill("resume", name).code == 0
    space.snakemake("results/study/scores.csv", study="study.yaml")
    log = (tmp_path / "results/runs" / name / "log.txt").read_text()
    assert log.count("training from step") == 2 == log.count("from step 0") + 1
    assert len(json.loads((tmp_path / "results/study/study.json").read_text())["runs"]) == 9
