"""Every fault that a run must outlast, on a real Slurm."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from itertools import pairwise

import pytest
from helpers import write_study
from runs import result

from maskmill.core import slurm
from maskmill.planning import budget

pytestmark = pytest.mark.slow


def test_a_run_outlasts_the_death_of_snakemake_the_time_limit_and_pre_emption(cluster):
    cluster.study(steps=70, devices=2)
    brake = cluster.folder / "brake"
    (target,) = cluster.pretraining_only(stand_in=False)
    shutil.copytree(cluster.folder / "results", cluster.folder / "calm")
    brake.touch()
    running = cluster.start(*cluster.on_slurm(targets=[target]))
    position = cluster.wait_for_training()
    brake.write_text("hold")
    job = cluster.jobs_seen("%i")[-1]
    running.kill()
    running.wait()
    assert "Snakemake runs as job" in cluster.maskmill("submit", "study.yaml", target)
    log = cluster.folder / "results/logs/study/snakemake.log"
    cluster.until(lambda: f"still alive as SLURM job {job}" in log.read_text())

    cluster.run("scancel", "--signal=USR1", job)  # what Slurm sends before the time limit
    brake.write_text("")
    position = cluster.wait_for_training(position)
    stopped = re.findall(r"stopped at step (\d+)", cluster.run_log())
    assert stopped == re.findall(r"training from step (\d+)", cluster.run_log())[1:]
    assert len(stopped) == 1

    cluster.preempt()
    brake.unlink()
    cluster.until_idle(900)
    assert "PREEMPTED" in log.read_text()
    assert "of 2 node(s)" in cluster.run_log()
    run = (cluster.folder / target).parent
    calm = cluster.folder / "calm/runs" / run.name
    cluster.maskmill("train", calm, "--cache=scratch", "--devices=2", "--accelerator=cpu")
    assert result(run)["weights_sha256"] == result(calm)["weights_sha256"]


def test_a_study_outlasts_a_drained_node_and_a_slow_sinfo_and_says_why_it_waits(cluster):
    cluster.study(steps=10**9, devices=2)  # The stand-in takes none of them.
    (target,) = cluster.pretraining_only()
    cluster.run("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=test")
    output = cluster.maskmill("submit", "study.yaml", target)
    assert "down or drained. The jobs will wait" in output
    log = cluster.folder / "results/logs/study/snakemake.log"
    cluster.until(lambda: "Slurm's reason is" in log.read_text())
    assert re.search(r"Slurm job \d+ waits \(\w", cluster.maskmill("status", "study.yaml"))

    # The successor meets a sinfo that does not answer, and a budget that now looks too small.
    timeout = "sinfo: error: Socket timed out on send/recv operation"
    cluster.wrap_commands(f'case $0 in *sinfo) echo "{timeout}" >&2; exit 1;; esac')
    cluster.study(steps=10**9, devices=2, more="budget: {gpu_hours: 1}")
    cluster.run("scancel", re.findall(r"runs as job (\d+)", output)[0])
    cluster.until(lambda: "the study goes on, but: budget.gpu_hours" in log.read_text())
    assert "Slurm is slow to answer" in log.read_text()
    cluster.run("scontrol", "update", "NodeName=node2", "State=RESUME")
    cluster.until_idle()
    assert (cluster.folder / target).exists(), log.read_text()


def test_a_hang_after_training_or_before_maskmill_starts_ends_and_is_charged(cluster):
    cluster.study(steps=5, devices=1, rates=(0.15, 0.6))
    targets = cluster.pretraining_only()
    stuck = (
        "if [ $SLURM_JOB_NAME = ${SLURM_JOB_NAME%:*}:study ] && mkdir stuck; then sleep 3600; fi"
    )
    site = {"partition": "main", "cpus_per_gpu": 2, "poll_seconds": 1, "cache": "scratch"}
    site |= {"hang_minutes": 0.3, "attempts": 9, "setup": [stuck]}
    (cluster.folder / "slurm/site.yaml").write_text(json.dumps(site))
    (cluster.folder / "hangs-0.6").touch()
    output = cluster.run(*cluster.on_slurm(targets=targets))
    assert "has hung for hang_minutes" in output
    assert {"CANCELLED", "FAILED"} <= set(cluster.jobs_seen("%T"))
    assert not (cluster.folder / "hangs-0.6").exists()
    # Each of these jobs has one GPU. Slurm counts whole seconds.
    charged = list(map(slurm.parse_seconds, cluster.jobs_seen("%M")))
    assert 3600 * budget.spent(cluster.plan()) == pytest.approx(sum(charged), abs=len(charged))


@pytest.mark.long
def test_a_run_outlasts_every_fault(cluster):
    cluster.study(steps=499, devices=2)  # Under 500, every step reaches the brake.
    cluster.site(limit="3m")
    small_disk = cluster.folder / "scratch/runs"
    logs = cluster.folder / "results/logs/train"
    small_disk.mkdir(parents=True)
    cluster.run("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", small_disk)
    cluster.run(*cluster.on_slurm("results=calm"))
    (cluster.folder / "brake").touch()

    def job():
        return cluster.pretraining()["slurm_job"]

    def start_steps():
        return [int(step) for step in re.findall(r"training from step (\d+)", cluster.run_log())]

    # Snakemake dies, and the same command adopts the job.
    running = cluster.start(*cluster.on_slurm())
    position = cluster.wait_for_training()
    first_job = job()
    status = cluster.pretraining()
    assert status["state"] == "training"
    assert status["total"] == 499
    assert status["slurm_job"]
    assert "another Snakemake is running" in cluster.run(*cluster.on_slurm(), code=2)
    running.kill()
    running.wait()
    running = cluster.start(*cluster.on_slurm())
    cluster.until(lambda: f"still alive as SLURM job {first_job}" in running.log.read_text())
    running.kill()
    running.wait()

    # From here on Snakemake is a job too, under the same time limit.
    assert "Snakemake runs as job" in cluster.maskmill("submit", "--config", "study=study.yaml")
    assert "already runs" in cluster.maskmill("submit", "--config", "study=study.yaml", code=2)

    # The time limit: the job is warned, saves, and loses no step.
    position = cluster.wait_for_training(position)
    assert re.findall(r"stopped at step (\d+)", cluster.run_log()) == [str(start_steps()[1])]

    for mode in ("REQUEUE", "CANCEL"):
        cluster.run("scontrol", "update", "PartitionName=main", f"PreemptMode={mode}")
        cluster.preempt()
        position = cluster.wait_for_training(position)

    os.kill(position[0], signal.SIGKILL)
    position = cluster.wait_for_training(position)

    # A full disk, and then scancel, so that not even the last save succeeds.
    def disk_is_full():
        cluster.run("sh", "-c", 'head -c 4M /dev/zero >> "$0"; true', small_disk / "filler")
        return any("No space left" in log.read_text() for log in logs.iterdir())

    cluster.until(disk_is_full, seconds=60)
    cluster.run("scancel", job())
    cluster.run("rm", small_disk / "filler")
    position = cluster.wait_for_training(position)

    # A checkpoint cut in half.
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    cancelled = job()
    cluster.run("scancel", cancelled)
    cluster.until(lambda: f"{cancelled} CANCELLED" in cluster.jobs_seen("%i %T"))
    cluster.run("sh", "-c", 'truncate --size=9000 "$0"/*/resume.safetensors', small_disk)
    cluster.run("scontrol", "update", "PartitionName=main", "State=UP")
    cluster.wait_for_training(position)
    assert any("is damaged" in p.read_text() for p in logs.iterdir())

    (cluster.folder / "brake").unlink()
    cluster.until_idle(900)
    assert cluster.outcome() == cluster.outcome("calm")
    assert "of 2 node(s)" in cluster.run_log()
    assert cluster.pretraining()["device_hours"] > 0
    assert len(start_steps()) >= 7
    assert start_steps() == sorted(set(start_steps()))
    drivers = [job for job in cluster.jobs_seen("%j %T") if "-driver-" in job]
    assert drivers[0].endswith("TIMEOUT")
    # The driver that finished the study cancelled its successor. Slurm lists that driver as
    # TIMEOUT if its three minutes ran out while it was exiting.
    finisher, successor = (job.split()[1] for job in drivers[-2:])
    assert finisher in ("COMPLETED", "TIMEOUT")
    assert successor == "CANCELLED"

    # Scratch is purged.
    cluster.run("umount", small_disk)
    shutil.rmtree(cluster.folder / "scratch")
    assert "Nothing to be done" in cluster.run(*cluster.on_slurm())


@pytest.mark.long
@pytest.mark.parametrize("cluster", [{"NODES": "3", "ACCOUNTING": "1"}], indirect=True)
def test_three_configs_outlast_a_limit_of_one_job_a_hang_and_a_dead_node(cluster):
    cluster.study(steps=80, devices=2, rates=(0.15, 0.6, 0.75))
    cluster.site(more="hang_minutes: 0.5")
    cluster.run("sacctmgr", "--immediate", "modify", "user", "root", "set", "MaxSubmitJobs=1")
    assert "needs 3" in cluster.maskmill("submit", "--config", "study=study.yaml", code=2)
    (cluster.folder / "brake").touch()
    running = cluster.start(*cluster.on_slurm())

    position = cluster.wait_for_training()
    os.kill(position[0], signal.SIGSTOP)
    position = cluster.wait_for_training(position)
    (nodes,) = cluster.run("squeue", "--noheader", "--format=%N").split()
    node = cluster.run("scontrol", "show", "hostnames", nodes).split()[0]
    cluster.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    with suppress(ProcessLookupError):
        os.kill(position[0], signal.SIGKILL)
    (cluster.folder / "brake").unlink()

    assert running.wait(timeout=1500) == 0, running.log.read_text()
    output = running.log.read_text()
    assert "AssocMaxSubmitJobLimit" in output
    assert "you may have 1 job(s) at once" in output
    assert {"COMPLETED", "NODE_FAIL"} < set(cluster.jobs_seen("%T"))  # The other job hung.
    cluster.snakemake(study="study.yaml", results="calm", env=cluster.env)
    assert cluster.outcome() == cluster.outcome("calm")
    assert len(set(cluster.outcome()[1]) - {None}) == 6


def test_a_job_without_progress_is_given_up_and_the_others_finish(cluster):
    cluster.study(steps=5, devices=1, rates=(0.15, 0.6))
    cluster.site(more="max_jobs: 1\nattempts: 2")
    failing, other = cluster.pretraining_only()
    (cluster.folder / "fails-0.15").touch()
    # Slurm tries this node first, and takes it for healthy. It breaks after the site's check.
    cluster.wrap_commands('case "$*" in *--comment=rule*) touch broken-node1;; esac')
    output = cluster.run(*cluster.on_slurm(targets=[failing, other]), code=1)
    assert "no progress in 2 attempts" in output
    assert "Cannot restore" not in output
    jobs = cluster.jobs_seen("%k %T %N")
    assert sum("pretrain_wildcards_span-0.15" in job for job in jobs) == 2
    moved = [job.split()[1:] for job in jobs if "pretrain_wildcards_span-0.6" in job]
    assert moved == [["FAILED", "node1"], ["COMPLETED", "node2"]]
    assert sum(job.startswith("doctor") for job in jobs) == 1
    assert (cluster.folder / other).exists()
    times = [job.split() for job in cluster.jobs_seen("%V %e")]
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(times))  # max_jobs


def test_ctrl_c_ends_the_jobs_and_cancel_ends_the_driver_too(cluster):
    cluster.study(steps=5, devices=1)
    targets = cluster.pretraining_only()
    (cluster.folder / "brake").touch()
    running = cluster.start(*cluster.on_slurm(targets=targets))
    position = cluster.wait_for_training()
    running.send_signal(signal.SIGINT)
    running.wait(timeout=120)
    cluster.until_idle(60)
    assert cluster.jobs_seen("%T")[-1] == "CANCELLED"
    cluster.maskmill("submit", "study.yaml", *targets)
    cluster.wait_for_training(position)
    assert "Cancelled 3 job(s)" in cluster.maskmill("cancel", "study.yaml")
    cluster.until_idle()
    assert cluster.pretraining()["state"] == "stopped"


@pytest.mark.long
def test_vilem_on_two_nodes_gives_the_scores_that_it_gives_without_slurm(cluster, tiny_bert):
    text = "vilem: {pretrain: {devices: 2}}\ntasks: {pairs: null, questions: null}\n"
    text += "grid: {strategies: [vilem], finetune_seeds: [0]}\ncompute: {accelerator: auto}"
    write_study(cluster.folder, text)
    assert "not fetched yet" in cluster.run(*cluster.on_slurm(), code=2)
    cluster.snakemake("fetch", study="study.yaml")
    from_python = "import maskmill; maskmill.Study('study.yaml').run(slurm=True)"
    assert "The report is" in cluster.run(sys.executable, "-c", from_python)
    requested = [
        re.sub(r"_wildcards\S+|gres[:/]", "", job) for job in cluster.jobs_seen("%k %b %D")
    ]
    assert requested[2:4] == ["rule_edits gpu:1 1", "rule_pretrain gpu:1 2"]
    cluster.snakemake(study="study.yaml", results="local")
    assert cluster.outcome() == cluster.outcome("local")
