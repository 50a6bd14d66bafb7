"""What goes wrong on real GPUs, disks and networks, brought about with mocks."""

import errno
import fcntl
import json
import os
import resource
import subprocess
import sys
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
from helpers import maskmill, tiny_model
from runs import copy_of, prepare, result, train

from maskmill.core import distributed, tensors, watchdog
from maskmill.core.errors import InputError, MaskmillError
from maskmill.core.files import Busy, lease
from maskmill.core.settings import ComputeSettings
from maskmill.models.api import Heads
from maskmill.runs import execute
from maskmill.scoring import joint
from maskmill.training import gpus, hardware, loading, loop, resume, stopping

STUDY = """
pretrain: {steps: 5}
tasks: {pairs: null, questions: null}
grid: {strategies: [uniform], finetune_seeds: [0]}
"""
WHEEL_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("study"), STUDY)


@pytest.fixture(scope="module")
def undisturbed(prepared, tmp_path_factory):
    """The same runs, trained without any fault."""
    runs = copy_of(prepared, tmp_path_factory.mktemp("undisturbed") / "results")
    train(*runs)
    return runs


@pytest.fixture
def runs(prepared, tmp_path):
    return copy_of(prepared, tmp_path / "results")


@pytest.fixture
def gpu(monkeypatch):
    """Pretend a GPU of some capability, behind a driver of some version."""

    def pretend(capability=(9, 0), driver="580.65"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setattr(gpus, "driver_version", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        answers = {
            "is_available": driver >= "580",
            "device_count": 8,
            "get_arch_list": WHEEL_ARCHITECTURES,
        }
        answers |= {"get_device_capability": capability, "get_device_name": "GPU", "set_device": 0}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    yield pretend
    watchdog.set_limit(None)


def test_a_job_that_slurm_gave_gpus_does_not_fall_back_on_the_cpu(gpu, monkeypatch):
    gpu(driver="535.104")
    assert hardware.accelerator(ComputeSettings()) == "cpu"
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for accelerator in ("auto", "cuda"):
        with pytest.raises(InputError, match=r"driver 580 or later.* has 535.104.*cu126"):
            hardware.accelerator(ComputeSettings(accelerator=accelerator))


def test_the_wheel_is_checked_against_the_architecture(gpu):
    for capability in ((7, 5), (8, 9), (9, 0)):
        gpu(capability)
        assert hardware.accelerator(ComputeSettings()) == "cuda"
    for capability in ((7, 0), (11, 0)):
        gpu(capability)
        with pytest.raises(InputError, match=f"no kernels for the GPU .sm_{capability[0]}0"):
            hardware.accelerator(ComputeSettings())


def test_nccl_gives_up_after_ten_minutes_and_only_gloo_waits_for_scoring(gpu, monkeypatch):
    gpu()
    monkeypatch.setattr(distributed, "_long_timeout_group", None)
    with (
        patch("torch.distributed.init_process_group") as joined,
        patch("torch.distributed.new_group") as second,
        patch("torch.distributed.barrier") as barrier,
    ):
        hardware.join_ranks(ComputeSettings(devices=2))
        with patch.object(distributed, "world_size", lambda: 2):
            distributed.barrier()
    joined.assert_called_once_with("nccl", timeout=timedelta(minutes=10))
    second.assert_called_once_with(backend="gloo", timeout=timedelta(days=1))
    barrier.assert_called_once_with(second.return_value)


HANG = """
import time
from maskmill.core import watchdog
watchdog.set_limit(0.01)
with watchdog.watching():
    watchdog.feed()
time.sleep(1)
print("unwatched", flush=True)
with watchdog.watching():
    watchdog.feed()
    time.sleep(60)
"""


def test_a_step_that_hangs_ends_its_process_with_a_stack():
    process = subprocess.run([sys.executable, "-c", HANG], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stdout == "unwatched\n"
    assert "hang_minutes" in process.stderr
    assert "Timeout (0:00:00.600000)!" in process.stderr


def stop_early(run):
    """Train `run`, ask it to stop once two steps are recorded, and return its checkpoint."""
    real_record = loop._Loop._record

    def record(module, *arguments):
        real_record(module, *arguments)
        if module.progress.step == 2:
            stopping.requested.set()

    with patch.object(loop._Loop, "_record", record):
        assert maskmill("train", run, "--accelerator=cpu").code == 75
    (checkpoint,) = run.parents[1].glob("cache/runs/*/resume.safetensors")
    return checkpoint


def test_a_disk_s_error_does_not_cost_the_checkpoint(runs, undisturbed):
    checkpoint = stop_early(runs[0])
    with patch.object(tensors, "safe_open", side_effect=OSError(errno.EIO, "Input/output error")):
        outcome = maskmill("train", runs[0], "--accelerator=cpu")
    assert outcome.code == 1
    assert "The file is kept" in outcome.err
    assert checkpoint.exists()
    train(runs[0])
    assert "training from step 0" not in (runs[0] / "log.txt").read_text().split("failed")[1]
    assert result(runs[0])["weights_sha256"] == result(undisturbed[0])["weights_sha256"]


def test_ranks_that_read_different_checkpoints_stop_and_delete_nothing(runs):
    checkpoint = stop_early(runs[0])
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])  # as the second rank alone sees it
    with (
        patch.object(distributed, "rank", lambda: 1),
        patch.object(distributed, "broadcast_from_rank0", lambda _: checkpoint.name),
        patch.object(distributed, "all_gather_objects", lambda step: [4, step]),
        pytest.raises(MaskmillError, match=r"their steps: \[4, None\]"),
    ):
        resume.load_resume(checkpoint.parent, None, {})
    assert checkpoint.exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_job_s_lock_file_blocks_no_one(runs, undisturbed, number):
    (runs[0] / ".lease").write_text("4242\nanother-node\n")
    with patch.object(fcntl, "flock", side_effect=OSError(number, os.strerror(number))):
        train(runs[0])
    assert result(runs[0])["weights_sha256"] == result(undisturbed[0])["weights_sha256"]


def test_a_queued_job_does_not_wait_for_ever_with_its_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(execute, "_QUEUED_WAIT_SECONDS", 0)
    with lease(tmp_path), pytest.raises(Busy), execute.lock_run(tmp_path, wait=True):
        pass
    (tmp_path / ".slurm-job").write_text("6")
    monkeypatch.setattr(execute.slurm, "may_be_running", lambda _: True)
    with pytest.raises(Busy, match="Slurm job 6"), execute.lock_run(tmp_path, wait=True):
        pass


@pytest.mark.parametrize(("hard", "warns"), [(None, False), (260, True)])
def test_micro_batches_fit_under_a_low_limit_on_open_files(runs, monkeypatch, hard, warns):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard:  # A lowered hard limit could not be raised again.
        monkeypatch.setattr(loading, "raise_open_files_limit", lambda: hard)
    else:
        resource.setrlimit(resource.RLIMIT_NOFILE, (260, limits[1]))
    try:
        outcome = maskmill("train", runs[0], "--accelerator=cpu", "--micro-batch=4", "--workers=2")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert outcome.code == 0, outcome.err
    assert ("0 of 2 loader workers" in outcome.err) == warns


def test_loaded_micro_batches_are_bounded_in_bytes(runs, monkeypatch):
    monkeypatch.setattr(loading, "_MEMORY_SHARE", 1e-9)
    with patch.object(loading, "DataLoader", wraps=loading.DataLoader) as loader:
        train(runs[0], "--workers=3", "--memory-gb=1")
    assert loader.call_args.kwargs["num_workers"] == 1
    assert loader.call_args.kwargs["prefetch_factor"] == 1


def test_a_step_has_no_barrier_and_its_backward_pass_no_autocast(runs):
    autocast_in_backward = []
    real_backward = torch.Tensor.backward

    def backward(*arguments, **options):
        autocast_in_backward.append(torch.is_autocast_enabled("cpu"))
        real_backward(*arguments, **options)

    with (
        patch.object(torch.Tensor, "backward", backward),
        patch.object(
            distributed, "all_reduce_sum", wraps=distributed.all_reduce_sum
        ) as all_reduce_sum,
    ):
        train(runs[0], "--precision=bf16-mixed")
    assert autocast_in_backward == [False] * (2 + 5)  # Two passes count the FLOPs.
    assert all_reduce_sum.call_count == 5


def test_the_compile_trial_builds_the_graphs_that_training_uses():
    from dataclasses import replace

    from helpers import TINY

    from maskmill.models.vilt import accelerating

    model = tiny_model(Heads(), replace(TINY, dropout=0.1))
    torch.compiler.reset()
    assert model.accelerate(True, False, "aot_eager") == ["torch.compile"]
    assert torch._dynamo.config.optimize_ddp is False
    block = next(part for part in model.train().modules() if hasattr(part, "stages"))
    with torch.compiler.set_stance("fail_on_recompile"):
        accelerating._trial(block, half=True)


def test_scoring_stops_at_slurm_s_warning_and_loses_no_pair(runs, undisturbed, monkeypatch):
    monkeypatch.setattr(joint, "_PAIRS_BETWEEN_CHECKS", 1)
    scored = []
    real_scores = joint.PairScorer.scores

    def scores(scorer, images):
        scored.extend(images)
        if len(scored) == 4:
            stopping.requested.set()
        return real_scores(scorer, images)

    train(runs[0])
    monkeypatch.setattr(joint.PairScorer, "scores", scores)
    outcome = maskmill("train", runs[1], "--accelerator=cpu")
    assert outcome.code == 75
    assert "stopped while scoring" in outcome.err
    assert len(scored) == 4
    train(runs[1])
    splits = json.loads((runs[1] / "spec.json").read_text())["recipe"]["settings"]["splits"]
    assert len(scored) == sum({"dev": 10, "test": 12}[split] for split in splits)
    assert result(runs[1])["scores"] == result(undisturbed[1])["scores"]
