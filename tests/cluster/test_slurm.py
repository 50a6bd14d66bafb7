"""`snakemake --profile slurm` on a real Slurm."""

import json
import re
from collections import Counter

import pytest
from runs import build, result, scores_of, train

from maskmill.core import slurm
from maskmill.planning import budget

pytestmark = pytest.mark.slow


def test_one_process_gives_the_same_scores_with_and_without_slurm(cluster):
    cluster.study(steps=10, devices=1)
    cluster.site(more="account: g\ncpu_account: c\ncpu_memory_gb: 3")
    cluster.wrap_commands("echo Checking your quota; echo 2026; echo 'Be kind | to others' >&2")
    running = cluster.start(*cluster.on_slurm())
    cluster.until(lambda: cluster.jobs_seen())
    # Queued jobs go by the study and the site as they were.
    for name in ("study.yaml", "slurm/site.yaml"):
        (cluster.folder / name).rename(cluster.folder / f"{name}.away")
    assert running.wait(timeout=900) == 0, running.log.read_text()
    for name in ("study.yaml", "slurm/site.yaml"):
        (cluster.folder / f"{name}.away").rename(cluster.folder / name)

    requested = [
        re.sub(r"_wildcards\S+|gres[:/]", "", job) for job in cluster.jobs_seen("%k %b %D %a %m")
    ]
    assert requested == [
        "rule_store N/A 1 c 3000M",
        "doctor gpu:1 1 g 2000M",
        "rule_pretrain gpu:1 1 g 2000M",
        "rule_finetune_group gpu:1 1 g 2000M",
    ]
    assert (cluster.folder / "setup.txt").read_text().endswith(" it ran\n")
    local = build(cluster.plan(results=cluster.folder / "local", cache=None))
    train(*map(local.paths.folder, local.runs))
    scores_of(local)
    (local.out / "report.html").touch()
    assert cluster.outcome() == cluster.outcome("local")


def test_runs_share_a_gpu_in_one_job_once_the_first_has_measured_its_memory(cluster):
    cluster.study(steps=5, devices=1, rates=(0.15, 0.3, 0.45, 0.6))
    site = cluster.folder / "slurm/site.yaml"
    site.write_text(site.read_text().replace("_per_gpu: 2", "_per_gpu: 16"))
    targets = cluster.pretraining_only()
    (cluster.folder / "memory").write_text("0.3")
    (cluster.folder / "memory-0.45").write_text("0.5")
    (cluster.folder / "brake").touch()
    running = cluster.start(*cluster.on_slurm(targets=targets))
    logs = [(cluster.folder / target).with_name("log.txt") for target in targets]
    cluster.until(lambda: logs[2].exists() and "out of memory" in logs[2].read_text())

    # A second Snakemake finds each run in the job that holds it.
    running.kill()
    running.wait()
    status = json.loads(cluster.maskmill("status", "study.yaml", "--json"))["runs"]
    jobs = [run["slurm_job"] for run in status if f"results/runs/{run['name']}/receipt" in targets]
    assert sorted(Counter(jobs).values()) == [1, 3]
    running = cluster.start(*cluster.on_slurm(targets=targets))
    cluster.until(lambda: running.log.read_text().count("adopting it") == 4)
    (cluster.folder / "brake").unlink()
    assert running.wait(timeout=300) == 0, running.log.read_text()

    assert cluster.jobs_seen("%T") == ["COMPLETED"] * 3  # The first was the doctor.
    results = [result(log.parent) for log in logs]
    assert [each["slurm_job"] for each in results] == jobs
    assert results[2]["provenance"]["compute"]["runs_per_gpu"] == 1
    assert sum("with 1/3 of the GPU" in log.read_text() for log in logs) == 3
    charged = sum(map(slurm.parse_seconds, cluster.jobs_seen("%M")))
    assert 3600 * budget.spent(cluster.plan()) == pytest.approx(charged, abs=3)


def test_the_preflight_names_everything_at_once_and_queues_nothing(cluster):
    site = cluster.folder / "slurm/site.yaml"
    site.write_text("partition: mian\ngpus_per_node: 2\npretrain_gpus: 3\ncache: small")
    (cluster.folder / "small").mkdir()
    cluster.run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "small")
    output = cluster.maskmill("submit", "paper", "results/paper/configs/uniform-0.6.csv", code=2)
    cluster.run("umount", "small")
    for part in (
        *("The study paper cannot start", "data/nlvr2/train_img.zip", "model.safetensors"),
        *("Did you mean 'main'?", "Set pretrain_gpus in the site file to 2 or 4", "small: about"),
    ):
        assert part in output
    cluster.study(steps=10, devices=1)
    site.write_text("gpu_type: h100")
    assert "Slurm would refuse the training jobs" in cluster.run(*cluster.on_slurm(), code=2)
    assert "Name the study" in cluster.maskmill("submit", "--config", "results=r", code=2)
    # Slurm lists a job that it has refused. This one told a wrong GPU from a drained node.
    assert cluster.jobs_seen("%j %T %N") == ["maskmill-trial FAILED "]


def test_a_site_whose_gpus_do_not_work_fails_its_check_and_gets_no_gpu_job(cluster):
    cluster.study(steps=10, devices=1)
    targets = cluster.pretraining_only()
    env_with_fake_gpus = cluster.env | {"STAND_IN": ""}
    cluster.env = cluster.env_without_fake_gpus
    output = cluster.run(*cluster.on_slurm(targets=targets), code=1)
    assert re.search(r"failed +driver .*no NVIDIA driver", output), output
    assert "no GPU job is submitted" in output
    assert cluster.jobs_seen() == ["doctor"]

    cluster.env = env_with_fake_gpus
    cluster.run("scontrol", "update", "PartitionName=main", "MaxTime=40")
    found = json.loads(cluster.maskmill("doctor", "study.yaml", "--json").splitlines()[-1])
    details = {each["check"]: each for each in found["findings"]}
    assert found["passed"]
    assert details["all-reduce"]["detail"].startswith("2 ranks on 2 node(s) add up")
    assert {details[name]["status"] for name in ("file locks", "disk", "disk space")} == {"ok"}
    assert any("may take 40 minutes" in each["detail"] for each in found["findings"])


def test_a_running_and_a_queued_run_are_stopped_and_the_study_ends_without_them(cluster):
    cluster.study(steps=60, devices=2, rates=(0.15, 0.3, 0.6))
    (cluster.folder / "brake").touch()
    study = cluster.start(*cluster.on_slurm())
    cluster.wait_for_training()

    def runs(state):
        listed = json.loads(cluster.maskmill("status", "study.yaml", "--json"))["runs"]
        return [
            run["name"] for run in listed if run["state"] == state and run["stage"] == "pretraining"
        ]

    stopped = [cluster.until(lambda: runs("queued"))[0], runs("training")[0]]
    for name in stopped:
        cluster.maskmill("stop", name)
    cluster.until(lambda: set(stopped) <= set(runs("stopped")))
    (cluster.folder / "brake").unlink()
    assert study.wait(600) == 0, study.log.read_text()
    assert all(f"{name} was stopped" in study.log.read_text() for name in stopped)
    assert sum("rule_pretrain" in job for job in cluster.jobs_seen()) == 3
    assert len(runs("done")) == 1
    assert (cluster.folder / "results/study/report.html").exists()
