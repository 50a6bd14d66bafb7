"""Checks that need a GPU. `python -m benchmarks.speed --check` runs them without pytest."""

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    from benchmarks.speed import material

    return material.prepare(tmp_path_factory.mktemp("data"), None, 64).mixed


@pytest.mark.parametrize(
    "name",
    [
        "steps_neither_recompile_nor_wait",
        "the_trainer_follows_the_cpu",
        "half_scoring_gives_fp32_s_recalls",
        "frozen_features_follow_the_cpu",
        "a_gpu_counts_the_flops_that_a_cpu_does",
    ],
)
def test_on_a_gpu(store, tmp_path, name):
    from benchmarks.speed import checks

    torch.compiler.reset()
    getattr(checks, name)(store, tmp_path)
