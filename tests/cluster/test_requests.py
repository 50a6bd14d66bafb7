"""What is asked of a cluster, and in what order. No Slurm is needed."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT, STUDIES, Workspace, maskmill, write_study

from maskmill.cluster.attempts import Attempts
from maskmill.cluster.requests import cpu_request, sbatch_options, training_request
from maskmill.core.errors import InputError
from maskmill.core.settings import ComputeSettings
from maskmill.planning.plan import Plan
from maskmill.study.loading import load_site
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.site import Site


def plan_of(tmp_path, study="paper", site="partition: gpu", slurm=True):
    (tmp_path / "site.yaml").write_text(site)
    config = {"study": study, "site": tmp_path / "site.yaml", "results": tmp_path, "slurm": slurm}
    return Plan.from_config(config, STUDIES)


def first_jobs(plan):
    """Return the receipts of the first pretraining run and of its first finetuning run."""
    return [plan.paths.receipt(run) for run in plan.runs[:2]]


def test_the_paper_pretrains_on_four_nodes_of_eight_and_finetunes_on_one(tmp_path):
    plan = plan_of(tmp_path, site="account: 1234\ngpu_type: a100\ntime_limit: 1-00:00:00")
    options = [
        sbatch_options(training_request(plan.site, plan.compute(j))) for j in first_jobs(plan)
    ]
    common = {"--account=1234", "--gres=gpu:a100:8", "--ntasks-per-node=8", "--time=1440"}
    assert common | {"--nodes=4", "--ntasks=32", "--signal=USR1@300"} <= set(options[0])
    assert common | {"--nodes=1", "--ntasks=8"} <= set(options[1])


def test_cpu_and_gpu_jobs_have_their_own_account_qos_constraint_and_options(tmp_path):
    site = """
    {account: g, qos: fast, constraint: a100|h100, sbatch: [--reservation=ours, "--mail-user a@b"],
     cpu_account: c, cpu_qos: slow, cpu_constraint: cpu, cpu_sbatch: --licenses=disk --exclusive,
     cpu_memory_gb: 7}"""
    site = plan_of(tmp_path, site=site).site
    on_gpus = {"--account=g", "--qos=fast", "--constraint=a100|h100", "--reservation=ours"}
    on_gpus |= {"--mail-user=a@b", "--mem=48000"}
    on_cpus = {"--account=c", "--qos=slow", "--constraint=cpu", "--licenses=disk", "--exclusive"}
    on_cpus.add("--mem=7000")
    for request, own in (
        (training_request(site, ComputeSettings()), on_gpus),
        (training_request(site, ComputeSettings(accelerator="cpu")), on_cpus),
        (cpu_request(site, 16), on_cpus),
    ):
        assert set(sbatch_options(request)) & (on_gpus | on_cpus) == own
    shared = sbatch_options(cpu_request(Site(account="g", qos="q", cpu_sbatch="--mem-per-cpu=2G")))
    assert shared == ["--account=g", "--time=240", "--qos=q", "--mem-per-cpu=2G"]


def test_an_option_with_a_space_stays_one_word_when_a_queued_job_reads_the_site_again():
    site = Site(cpu_sbatch="--extra 'a; b' --prefer='x&y'")
    again = Site(**site.model_dump(mode="json"))
    assert sbatch_options(cpu_request(again))[-2:] == ["--extra=a; b", "--prefer=x&y"]


def test_the_site_changes_the_layout_and_no_name(tmp_path):
    usual = plan_of(tmp_path)
    other = plan_of(tmp_path, site="gpus_per_node: 4\npretrain_gpus: 8")
    assert [run.name for run in usual.runs] == [run.name for run in other.runs]
    compute = other.compute(first_jobs(other)[0])
    assert compute.devices == 8
    assert compute.nodes == 2


@pytest.mark.parametrize(
    ("gpus", "devices"), [("0", [1, 1]), ("0,1,2", [2, 2]), ("0,1,2,3,4,5,6,7", [8, 8])]
)
def test_a_machine_with_fewer_gpus_runs_the_same_study(tmp_path, monkeypatch, gpus, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    plan = plan_of(tmp_path, slurm=False)
    assert [plan.compute(job).devices for job in first_jobs(plan)] == devices


CLAIM = """
import os, sys
from maskmill.core.settings import ComputeSettings
from maskmill.runs.seats import own_gpus
with own_gpus(ComputeSettings(devices=2)):
    print(os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
    sys.stdin.read()
"""


def test_jobs_on_one_machine_get_gpus_of_their_own_and_wait_for_them(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,9")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs = []
    claimed = []
    try:
        for number in range(3):
            jobs.append(subprocess.Popen([sys.executable, "-c", CLAIM], **pipes))
            if number == 2:
                jobs[0].kill()
            claimed.append(set(jobs[-1].stdout.readline().strip().split(",")))
    finally:
        for job in jobs:
            job.kill()
            job.communicate()
    assert claimed[:2] == [{"4", "5"}, {"6", "7"}]
    assert len(claimed[2]) == 2
    assert claimed[2] <= {"4", "5", "9"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton: gpu", "line 1: partiton: unknown key. Did you mean 'partition'?"),
        ("time_limit: 4:00", "not a clear duration"),
        ("time_limit: 240", "not a clear duration"),
        ("gpus_per_node: 0", "line 1: gpus_per_node"),
        ("account: a; rm x", "line 1: account"),
        ("\ncache: $NO_SUCH_PLACE/x", "line 2: cache: the variable NO_SUCH_PLACE is not set"),
        ("sbatch: [-A lab]", "line 1: sbatch: -A: write each option in full"),
        ("sbatch: --job=x", "--job is maskmill's to set"),
        ("cpu_sbatch: [--time=5]", "--time is maskmill's to set"),
        ("sbatch: [--clusters=b]", "export SLURM_CLUSTERS=NAME"),
        ("sbatch: --mail-user='a", "line 1: sbatch: No closing quotation"),
        ("version: 2", "site files up to version 1"),
    ],
)
def test_a_faulty_site_file(tmp_path, text, message):
    with pytest.raises(InputError, match=message.replace("?", r"\?")):
        plan_of(tmp_path, site=text)


def test_the_shipped_site_file_has_the_defaults_and_the_cpus_that_paper_needs():
    site = load_site(ROOT / "slurm/site.yaml")
    assert site == type(site)(cpus_per_gpu=24)


def test_progress_resets_the_count_and_ten_preemptions_count_as_one_attempt():
    attempts = Attempts(mark=0)
    assert all(attempts.count_failure(step, "TIMEOUT", 3) for step in range(1, 100))
    assert all(attempts.count_failure(99, "PREEMPTED", 3) for _ in range(10))
    assert [attempts.count_failure(99, "FAILED", 3) for _ in range(2)] == [True, False]


def test_whole_comparisons_come_first(tmp_path):
    plan = plan_of(tmp_path)
    order = sorted(plan.runs, key=lambda run: plan.queue_position(plan.paths.receipt(run)))
    rates = [getattr(run, "parent", run).rate for run in order]
    assert set(rates[:150]) == {0.15, 0.6}
    assert set(rates[150:225]) == {0.3}
    assert set(rates[-75:]) == {0.75}
    assert all(isinstance(run, Pretraining) for run in order[:10])


def test_paper_lite_is_a_part_of_paper_for_about_1100_hours(tmp_path):
    lite, whole = ({run.name for run in plan_of(tmp_path, s).runs} for s in ("paper-lite", "paper"))
    assert lite < whole
    estimate = maskmill("plan", STUDIES / "paper-lite.yaml", "--json").json
    assert estimate["gpu_hours"] == pytest.approx(1100, rel=0.1)


def test_the_plan_s_arithmetic(tmp_path):
    found = maskmill("plan", STUDIES / "paper.yaml", "--results", tmp_path, "--json").json
    assert found["pretrain_runs"] == 25
    assert found["finetune_runs"] == 300
    eflop = {row["stage"]: row["eflop"] for row in found["stages"]}
    # By hand: 12 x (24 n d^2 + 4 n^2 d) a sequence, three times over for training.
    forward = 12 * (24 * 208 * 768**2 + 4 * 208**2 * 768) / 1e18
    assert eflop["pretraining"] == pytest.approx(25 * 25_000 * 4096 * 2 * 3 * forward, rel=0.04)
    # Finetuning and scoring read only [CLS], so the last of the 12 blocks does next to nothing.
    passes = (5.67e6 * 16 * 3 + 125e6) * 11 / 12
    assert eflop["coco"] == pytest.approx(75 * passes * forward, rel=0.02)
    assert "Did you mean 'h100'" in maskmill("plan", STUDIES / "paper.yaml", "--gpu", "h10").err


def test_single_cells_are_left_out_added_or_given_more_seeds(tmp_path):
    text = """grid:
      strategies: [uniform, span]
      rates: [0.15, 0.6]
      exclude: [{strategy: span, rate: 0.6}, {task: [pairs, questions]}]
      include: [{strategy: uniform, rate: 0.6, task: retrieval, finetune_seed: [1, 5]}, {strategy: pmi, rate: 0.9, task: pairs, pretrain_seed: 3}]
    """  # noqa: E501
    runs = plan_of(tmp_path, write_study(tmp_path, text)).runs
    labels = {r.label for r in runs if isinstance(r, FinetuneRecipe) and r.seed is not None}
    assert labels == {
        *(
            f"{c}-p0-scenes-f{n}"
            for c in ("uniform-0.15", "uniform-0.6", "span_matched-0.15")
            for n in (0, 1)
        ),
        *("uniform-0.6-p0-scenes-f5", "pmi-0.9-p3-scene_pairs-f0", "pmi-0.9-p3-scene_pairs-f1"),
    }
    with pytest.raises(InputError, match=r"grid.exclude\[0\].rate: 0.3 is not in this study"):
        plan_of(tmp_path, write_study(tmp_path, "grid: {exclude: [{rate: 0.3}]}"))


@pytest.mark.slow
def test_the_profile_asks_for_the_paper_s_hardware(tmp_path):
    command = [
        sys.executable,
        "-m",
        "snakemake",
        "--profile",
        "slurm",
        "-n",
        "--config",
        "results=r",
        "study=paper",
    ]
    done = subprocess.run(command, cwd=Workspace(tmp_path).folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "r/paper/report.html" in done.stdout
    jobs = re.split(r"(?m)^(?=(?:local)?rule )", done.stdout)
    assert {"gres=gpu:8" in job for job in jobs if "rule pretrain:" in job} == {True}
    assert {"gres=" in job for job in jobs if "rule store" in job or "rule pmi" in job} == {False}
    assert {"cpus_per_task=24" in job for job in jobs if "rule finetune:" in job} == {True}
