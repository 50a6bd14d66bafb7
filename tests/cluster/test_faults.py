"""Every fault that a run must outlast, on a real Slurm."""

import os
import re
import shutil
import signal
import sys
from contextlib import suppress

import pytest
from helpers import write_study

pytestmark = pytest.mark.slow


def test_a_run_outlasts_the_death_of_snakemake_the_time_limit_and_pre_emption(cluster):
    cluster.study(steps=70, devices=2)
    (cluster.folder / "brake").touch()
    running = cluster.start(*cluster.on_slurm())
    position = cluster.wait_for_training()
    job = cluster.pretraining()["slurm_job"]
    running.kill()
    running.wait()
    assert "Snakemake runs as job" in cluster.maskmill("submit", "study.yaml")
    log = cluster.folder / "results/logs/study/snakemake.log"
    cluster.until(lambda: f"still alive as SLURM job {job}" in log.read_text())

    cluster.run("scancel", "--signal=USR1", job)  # what Slurm sends before the time limit
    position = cluster.wait_for_training(position)
    stopped = re.findall(r"stopped at step (\d+)", cluster.run_log())
    assert stopped == re.findall(r"training from step (\d+)", cluster.run_log())[1:]
    assert len(stopped) == 1

    cluster.preempt()
    (cluster.folder / "brake").unlink()
    cluster.until_idle(900)
    assert "PREEMPTED" in log.read_text()
    assert "of 2 node(s)" in cluster.run_log()
    cluster.snakemake(study="study.yaml", results="calm", env=cluster.env)
    assert cluster.outcome() == cluster.outcome("calm")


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
    cluster.site(more="hang_minutes: 0.25")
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
    assert sorted(set(cluster.jobs_seen("%T"))) == ["COMPLETED", "FAILED", "NODE_FAIL"]
    cluster.snakemake(study="study.yaml", results="calm", env=cluster.env)
    assert cluster.outcome() == cluster.outcome("calm")
    assert len(set(cluster.outcome()[1]) - {None}) == 6


def test_a_job_without_progress_is_given_up_and_the_others_finish(cluster):
    cluster.study(steps=5, devices=1, rates=(0.15, 0.6))
    cluster.site(more="max_jobs: 1")
    cluster.run(*cluster.on_slurm(targets=["results/study/configs/span-0.6.csv"]))
    (spec,) = cluster.folder.glob("results/runs/span-0.15-p0-??????????/spec.json")
    (spec.parent / "curves.csv").mkdir()  # Every attempt at this run fails to write the file.
    (cluster.folder / "broken-node1").touch()  # Slurm tries it first, and takes it for healthy.
    cluster.study(steps=5, devices=1, rates=(0.15, 0.6, 0.75))
    assert "no progress in 3 attempts" in cluster.run(*cluster.on_slurm(), code=1)
    jobs = cluster.jobs_seen("%k %T %N")
    assert sum(f"pretrain_wildcards_{spec.parent.name}" in job for job in jobs) == 3
    moved = [job.split()[1:] for job in jobs if "pretrain_wildcards_span-0.75" in job]
    assert moved == [["FAILED", "node1"], ["COMPLETED", "node2"]]
    assert sum(job.startswith("doctor") for job in jobs) == 1
    assert (cluster.folder / "results/study/configs/span-0.75.csv").exists()
    cluster.run(*cluster.on_slurm(targets=["partial"]))
    assert (
        "2 of 6 scored runs" in (cluster.folder / "results/study/partial/report.html").read_text()
    )


def test_ctrl_c_ends_the_jobs_and_cancel_ends_the_driver_too(cluster):
    cluster.study(steps=499, devices=1)
    (cluster.folder / "brake").touch()
    running = cluster.start(*cluster.on_slurm())
    position = cluster.wait_for_training()
    running.send_signal(signal.SIGINT)
    running.wait(timeout=120)
    cluster.until_idle(60)
    assert cluster.jobs_seen("%T")[-1] == "CANCELLED"
    cluster.run(sys.executable, "-m", "maskmill", "submit", "--config", "study=study.yaml")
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
