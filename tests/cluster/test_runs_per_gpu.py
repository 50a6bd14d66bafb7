"""`compute.runs_per_gpu` on one machine, with stand-in devices."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from helpers import RETRIEVAL_ONLY, STUDIES, maskmill
from runs import copy_of, plan_of, prepare, result, train

from maskmill.core.errors import InputError, Stopped
from maskmill.core.settings import ComputeSettings
from maskmill.planning.plan import Plan
from maskmill.planning.preflight import preflight
from maskmill.planning.starting import write_specs
from maskmill.runs import meter
from maskmill.runs.seats import own_gpus
from maskmill.runs.sharing import Sharing
from maskmill.training import gpus, stopping

STUDY = (
    RETRIEVAL_ONLY
    + """
grid: {strategies: [uniform, span], rates: [0.15, 0.3], finetune_seeds: [0, 1]}
compute: {accelerator: auto, group_finetunes: false, group_pretraining: false}
"""
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that gives this process those GPUs, with no other job on them."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return lambda names: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", names)


def sit(held, names, runs=1, devices=1):
    """Take a seat as a job that sees the GPUs `names`. Return its GPUs, or None if it waits."""
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=names), patch.object(stopping, "requested"):
        try:
            held.enter_context(own_gpus(ComputeSettings(devices), lambda: runs))
        except Stopped:  # The mock says that a stop is requested, which ends any wait.
            return None
        return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ([2, 2, 2, 2, 2], ["4", "7", "4", "7", None]),
        ([1, 3, 3, 3, 3], ["4", "7", "7", "7", None]),
        ([2, 4, 1, 4, 2, 2, 8], ["4", "7", None, "7", "4", "7", None]),
    ],
)
def test_seats_fill_the_emptiest_gpu_and_never_overfill_one(machine, asked, given):
    machine("4,7")
    with ExitStack() as held:
        assert [sit(held, "4,7", runs) for runs in asked] == given
    with ExitStack() as held:
        assert sit(held, "4,7", devices=2) == "4,7"


def test_jobs_that_each_call_their_gpu_0_do_not_wait_for_each_other(machine, monkeypatch):
    machine("0")
    with ExitStack() as held:
        for job in "12":
            monkeypatch.setenv("SLURM_JOB_ID", job)
            assert sit(held, "0") == "0"


def test_the_seconds_of_a_shared_gpu_are_counted_once(machine, tmp_path, monkeypatch):
    machine("0")
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(meter, "time", clock)
    now = 0
    with own_gpus(ComputeSettings(), lambda: 4) as seat:
        first = meter.Meter(tmp_path / "first", 1, seat.sharers)
        first.writes = True
        now = 10
        first.tick()
        with own_gpus(ComputeSettings(), lambda: 4) as seat:
            second = meter.Meter(tmp_path / "second", 1, seat.sharers)
            second.writes = True
            now = 40
            first.tick()
            second.tick()
    assert (first.total(), second.total()) == (10 + 15, 15)


@pytest.mark.parametrize(
    ("settings", "cpus", "memory_gb", "part", "runs", "workers"),
    [
        ({}, 16, 128, None, None, 15),  # It has not been measured.
        ({}, 16, 128, 0.02, 8, 1),  # by the CPUs
        ({}, 16, 128, 0.3, 3, 4),  # by the GPU's memory
        ({}, 16, 16, 0.02, 4, 3),  # by the host's memory
        ({}, 16, 128, 0.6, 1, 15),
        ({}, 2, 128, None, 1, 1),
        ({"workers": 3}, 16, 128, 0.02, 4, 3),
        ({"workers": 0}, 16, 128, 0.02, 16, 0),
        ({"threads": 8}, 16, 128, 0.02, 2, 7),
        ({"runs_per_gpu": 5}, 16, 128, 0.6, 5, 2),
        ({"runs_per_gpu": 5, "devices": 2}, 16, 128, 0.02, 1, 15),
    ],
)
def test_auto_follows_the_memory_and_the_cpus(
    tmp_path, settings, cpus, memory_gb, part, runs, workers
):
    compute = replace(ComputeSettings(workers=cpus - 1), **settings)
    sharing = Sharing(tmp_path, [], compute, cpus, memory_gb)
    if part:
        sharing.record("a GPU", part)
        sharing.record("a GPU", part / 2)  # The peak counts.
    assert sharing.runs() == runs
    assert sharing.divided(runs or 1, 64).workers == workers


def test_runs_are_of_one_kind_unless_they_need_other_memory(tmp_path):
    def kinds(text):
        runs = plan_of(tmp_path, STUDY + text).runs
        return {Sharing(tmp_path, [run], ComputeSettings(), 8, 48).kind for run in runs}

    usual = kinds("")
    assert len(usual) == 3  # pretraining, finetuning, and scoring without finetuning
    assert kinds("pretrain: {lr: 0.1, steps: 9}") == usual
    assert not kinds("model: {width: 32}") & usual
    assert not kinds("pretrain: {batch_size: 16}") & usual


def test_a_run_is_kept_to_its_part_of_the_memory_less_what_cuda_takes():
    gpu = SimpleNamespace(name="H100", total_memory=80e9)
    with (
        patch("torch.cuda.get_device_properties", return_value=gpu),
        patch("torch.cuda.max_memory_allocated", return_value=12e9),
        patch("torch.cuda.set_per_process_memory_fraction") as limit,
    ):
        assert gpus.memory_needed() == ("H100", pytest.approx((1.25 * 12 + 1) / 80))
        gpus.limit_memory(5)
    assert 80 * limit.call_args.args[0] == pytest.approx(15)


@pytest.mark.parametrize("value", ["0", "true", "2.5", "many", "null"])
def test_a_value_that_is_no_number_of_runs_is_refused(tmp_path, value):
    with pytest.raises(InputError, match=r"compute.runs_per_gpu: .*Give auto, or 1 or more"):
        plan_of(tmp_path, f"compute: {{runs_per_gpu: {value}}}")


def test_a_number_that_could_have_no_effect_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"runs_per_gpu has no effect, as compute.accelerator is"):
        preflight(plan_of(tmp_path, "compute: {runs_per_gpu: 2, accelerator: cpu}"), set(), [])
    (tmp_path / "big.yaml").write_text(
        "extends: paper\ncompute: {runs_per_gpu: 2}\ntasks: {flickr30k: {zero_shot: false}}"
    )
    config = {"study": tmp_path / "big.yaml", "results": tmp_path, "slurm": True}
    with pytest.raises(InputError, match="every run takes several GPUs"):
        preflight(Plan.from_config(config, STUDIES), set(), [])


def test_a_shared_run_ends_with_the_weights_and_scores_of_one_that_ran_alone(machine, tmp_path):
    text = RETRIEVAL_ONLY + "model: {dropout: 0.1}\ngrid: {strategies: [span], finetune_seeds: [0]}"
    prepared = prepare(tmp_path, text)
    alone, shared = (copy_of(prepared, tmp_path / name) for name in ("alone", "shared"))
    train(*alone)
    machine("0")
    with patch("torch.cuda.is_available", return_value=False):
        assert maskmill("train", *shared, "--runs-per-gpu=3").code == 0
    assert {result(run)["provenance"]["compute"]["runs_per_gpu"] for run in shared} == {3}
    for key in ("weights_sha256", "scores"):
        assert [result(run).get(key) for run in shared] == [result(run).get(key) for run in alone]


@pytest.mark.slow
def test_jobs_share_by_the_first_one_s_memory_and_a_greedy_one_runs_again_alone(machine, tmp_path):
    machine("0")
    plan = plan_of(tmp_path, STUDY.replace(", span], rates: [", "], rates: [0.6, 0.75, "))
    write_specs(plan)
    runs = {run.rate: plan.paths.folder(run) for run in plan.runs if not hasattr(run, "parent")}
    stand_ins = str(Path(__file__).with_name("pretended_gpus"))
    env = os.environ | {"PYTHONPATH": stand_ins, "STAND_IN": "train", "SLURM_CPUS_PER_TASK": "16"}

    def run(rate):
        command = [sys.executable, "-m", "maskmill", "train", runs[rate], "--memory-gb=64"]
        subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=300)

    def log(rate):
        path = runs[rate] / "log.txt"
        return path.read_text() if path.exists() else ""

    (tmp_path / "memory").write_text("0.3")
    (tmp_path / "memory-0.75").write_text("0.7")
    run(0.15)
    assert "of the GPU" not in log(0.15)
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, (0.3, 0.75)))
    assert "with 1/3 of the GPU" in log(0.75)
    assert "out of memory" in log(0.75)
    assert result(runs[0.75])["provenance"]["compute"]["runs_per_gpu"] == 1
    run(0.6)  # The kind is now known to need up to 0.7.
    assert "of the GPU" not in log(0.6)
