"""`snakemake --profile slurm` on a real Slurm."""

import json
import re

import pytest

pytestmark = pytest.mark.slow


def test_one_process_gives_the_same_scores_with_and_without_slurm(cluster):
    cluster.study(steps=10, devices=1)
    running = cluster.start(*cluster.on_slurm())
    cluster.until(lambda: cluster.jobs_seen())
    # Queued jobs go by the study and the site as they were.
    for name in ("study.yaml", "slurm/site.yaml"):
        (cluster.folder / name).rename(cluster.folder / f"{name}.away")
    assert running.wait(timeout=900) == 0, running.log.read_text()
    for name in ("study.yaml", "slurm/site.yaml"):
        (cluster.folder / f"{name}.away").rename(cluster.folder / name)

    requested = [
        re.sub(r"_wildcards\S+|gres[:/]", "", job) for job in cluster.jobs_seen("%k %b %D")
    ]
    assert requested == [
        "rule_store N/A 1",
        "doctor gpu:1 1",
        "rule_pretrain gpu:1 1",
        "rule_finetune_group gpu:1 1",
    ]
    assert (cluster.folder / "setup.txt").read_text().endswith(" it ran\n")
    cluster.snakemake(study="study.yaml", results="local", cache="other", env=cluster.env)
    assert cluster.outcome() == cluster.outcome("local")


def test_the_preflight_names_everything_at_once_and_queues_nothing(cluster):
    site = cluster.folder / "slurm/site.yaml"
    site.write_text("partition: mian\ngpus_per_node: 2\npretrain_gpus: 3\ncache: small")
    (cluster.folder / "small").mkdir()
    cluster.run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "small")
    output = cluster.maskmill("submit", "paper", code=2)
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
    assert cluster.jobs_seen() == []


def test_a_site_whose_gpus_do_not_work_fails_its_check_and_gets_no_gpu_job(cluster):
    cluster.study(steps=10, devices=2)
    env_with_fake_gpus = cluster.env
    cluster.env = cluster.env_without_fake_gpus
    output = cluster.run(*cluster.on_slurm(), code=1)
    assert re.search(r"failed +driver .*no NVIDIA driver", output), output
    assert "no GPU job is submitted" in output
    assert [job.partition("_wildcards")[0] for job in cluster.jobs_seen()] == [
        "rule_store",
        "doctor",
    ]

    cluster.env = env_with_fake_gpus
    cluster.run("scontrol", "update", "PartitionName=main", "MaxTime=40")
    found = json.loads(cluster.maskmill("doctor", "study.yaml", "--json").splitlines()[-1])
    details = {each["check"]: each for each in found["findings"]}
    assert found["passed"]
    assert details["all-reduce"]["detail"].startswith("2 ranks on 2 node(s) add up")
    assert {details[name]["status"] for name in ("file locks", "disk", "disk space")} == {"ok"}
    assert any("may take 40 minutes" in each["detail"] for each in found["findings"])
