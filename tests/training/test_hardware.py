"""How many loader workers a run gets."""

import pytest
from runs import plan_of

from maskmill.core.settings import ComputeSettings
from maskmill.study import hardware
from maskmill.study.site import Site

REQUEST = hardware.HardwareRequest("pretrain", 8, 1, None)


@pytest.mark.parametrize(
    ("compute", "gpus", "workers"),
    [
        ("{accelerator: auto}", "0", 15),
        ("{accelerator: auto}", "0,1,2,3", 3),
        ("{accelerator: auto}", "", 0),
        ("{accelerator: cpu}", "0", 0),
        ("{accelerator: auto, workers: 2}", "0", 2),
    ],
)
def test_a_gpu_s_loader_gets_its_share_of_the_job_s_cpus(
    tmp_path, monkeypatch, compute, gpus, workers
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)), raising=False)
    plan = plan_of(tmp_path, f"compute: {compute}")
    assert f"--workers={workers}" in plan.compute_flags(next(iter(plan.jobs)))


@pytest.mark.parametrize(
    ("accelerator", "asked", "workers"), [("auto", None, 11), ("cpu", None, 0), ("auto", 99, 11)]
)
def test_on_a_cluster_they_follow_the_site_s_cpus(accelerator, asked, workers):
    compute = ComputeSettings(accelerator=accelerator, workers=asked)
    assert hardware.on_the_cluster(REQUEST, compute, Site(cpus_per_gpu=12)).workers == workers
