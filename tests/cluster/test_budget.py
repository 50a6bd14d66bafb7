"""`budget.gpu_hours`, and the price of loading."""

import json
import re

import pytest
from helpers import RETRIEVAL_ONLY, ROOT, Workspace, maskmill, write_study
from runs import build, plan_of, result, train, trained

from maskmill.cluster.policy import SubmissionPolicy
from maskmill.planning import budget
from maskmill.runs import meter
from maskmill.study.loading import load_site


def pretraining_hours(tmp_path, site):
    (tmp_path / "site.yaml").write_text(site)
    found = maskmill("plan", "paper", "--site", tmp_path / "site.yaml", "--gpu=h100", "--json").json
    return next(row["gpu_hours"] for row in found["stages"] if row["stage"] == "pretraining")


def test_the_plan_prices_the_slower_of_loader_and_gpu(tmp_path):
    samples = 25 * 25_000 * 4096
    loader_bound_hours = samples * 1.5 * 3.3e-3 / 7 / 3600  # 1.5 images a sample, and 7 workers
    assert pretraining_hours(tmp_path, "cpus_per_gpu: 8") == pytest.approx(loader_bound_hours)
    assert pretraining_hours(tmp_path, "cpus_per_gpu: 2") == pytest.approx(7 * loader_bound_hours)


@pytest.mark.parametrize(("gpu_type", "warnings"), [("hopper", 1), ("nvidia_h100_80gb", 0)])
def test_a_gpu_type_that_has_no_price_is_warned_of(tmp_path, gpu_type, warnings):
    (tmp_path / "site.yaml").write_text(f"gpu_type: {gpu_type}")
    outcome = maskmill("plan", "demo", "--site", tmp_path / "site.yaml", "--results", tmp_path)
    assert outcome.code == 0
    assert outcome.err.count("assume an A100") == warnings


def test_the_paper_s_grid_takes_under_1500_h100_hours_with_the_shipped_site_file(tmp_path):
    options = ("--site", ROOT / "slurm/site.yaml", "--gpu=h100", "--results", tmp_path)
    found = maskmill("plan", "paper", *options, "--json").json
    assert found["gpu_hours"] < 1500
    (needs,) = re.findall(r"to stay busy: (.*?)\. ", " ".join(found["assumptions"]))
    most_cpus = max(map(int, re.findall(r"(\d+) for", needs)))
    assert load_site(ROOT / "slurm/site.yaml").cpus_per_gpu >= 0.9 * most_cpus


def test_a_plan_above_its_budget_is_printed_and_refused(tmp_path):
    study = tmp_path / "mine.yaml"
    study.write_text("extends: paper\nbudget: {gpu_hours: 100}")
    outcome = maskmill("plan", study, "--results", tmp_path)
    assert outcome.code == 2
    assert "pretraining" in outcome.out
    assert "budget.gpu_hours is 100, but 0 GPU-hours are spent and about" in outcome.err
    study.write_text("extends: paper\nbudget: {gpu_hours: 100000}")
    assert maskmill("plan", study, "--results", tmp_path).code == 0


def test_spending_adds_up_over_attempts_and_stops_a_job_and_its_successors(tmp_path, monkeypatch):
    text = RETRIEVAL_ONLY + "pretrain: {steps: 150}\nbudget: {gpu_hours: %g}"
    plan = build(plan_of(tmp_path, text % 1))
    run = plan.paths.folder(plan.runs[0])
    flag = f"--budget={plan.budget_file}"
    assert flag in plan.compute_flags(run / "receipt")
    budget.publish(plan)
    (run / "device-seconds.json").write_text(json.dumps({"first": 1800, "second": 1799.95}))
    monkeypatch.setattr(meter, "_TICK_SECONDS", 0.05)

    for message in ("stopped at step", "not started"):
        outcome = maskmill("train", run, flag, "--accelerator=cpu")
        assert outcome.code == 75, outcome.err
        assert message in outcome.err, outcome.err
        assert "budget.gpu_hours is 1. Raise that" in outcome.err
    status = maskmill("status", tmp_path / "study.yaml", "--results", plan.paths.results)
    assert "The budget is 1, so 0 are left." in status.out
    policy = SubmissionPolicy(plan)
    output = str(run / "receipt")
    policy.register(output)
    policy.observe([])
    assert "Raise that" in policy.reason_to_give_up(output, {}, [])

    budget.publish(plan_of(tmp_path, text % 2))
    train(run, flag)
    assert result(run)["training"]["steps"] == 150


@pytest.mark.slow
def test_the_workflow_refuses_a_study_above_its_budget_and_still_scores_a_finished_one(tmp_path):
    workspace = Workspace(tmp_path)
    text = RETRIEVAL_ONLY + "budget: {gpu_hours: %.12f}"
    write_study(tmp_path, text % 1e-12)
    done = workspace.snakemake(study="study.yaml", check=False)
    assert done.returncode == 2, done.stdout
    assert "more are needed" in done.stdout, done.stdout
    assert not list(tmp_path.glob("results/runs/*"))
    trained(tmp_path, text % 1)
    write_study(tmp_path, text % 1e-12)
    assert "scores" in workspace.jobs("results/study/scores.csv", study="study.yaml")
