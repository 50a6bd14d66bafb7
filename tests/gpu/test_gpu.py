"""With little installed, run `PYTHONPATH=src:. python -m pytest --noconftest tests/gpu`."""

import csv
from dataclasses import replace
from functools import partial

import pytest
import torch
from pytorch_lightning.utilities import move_data_to_device

from benchmarks.batching import (
    pretraining_batches,
    pretraining_learner,
    pretraining_losses,
)
from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads
from maskmill.scoring import half
from maskmill.scoring.engine import Scoring, score_split
from maskmill.settings import ComputeSettings, ImageSettings, ModelSettings, PretrainSettings
from maskmill.training.job import Job
from maskmill.training.loop import train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
SETTINGS = PretrainSettings(16, steps=8)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    from benchmarks.speed import material, models

    store = material.prepare(tmp_path_factory.mktemp("data"), None, 64).mixed
    size = models.Size(ModelSettings(256, 2, 4, dropout=0.0), ImageSettings())
    corpus = Corpus(store, ["train"], size.images)
    batches = pretraining_batches([corpus], "uniform", 0.3, SETTINGS)
    return partial(models.new_model, store, size, Heads(mlm=True, itm=True)), batches


def test_fused_and_compiled_steps_neither_recompile_nor_wait(parts):
    model = parts[0]().cuda()
    assert model.accelerate(True, True, "inductor") == ["fused attention", "torch.compile"]
    batches = [
        move_data_to_device(parts[1].step(n, [slice(4 + n)])[0][0], "cuda") for n in range(6)
    ]

    def step(batch):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = pretraining_losses(model, batch)["loss"]
        loss.backward()

    step(batches[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            for batch in batches[1:]:
                step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_trainer_follows_the_cpu_s_losses_and_finds_its_micro_batch(parts, tmp_path):
    curves = {}
    for name, more in (("cpu", {}), ("cuda", {"compile": "on", "workers": 2})):
        compute, folder = ComputeSettings(accelerator=name, **more), tmp_path / name
        job = Job(folder, folder, pretraining_learner(parts[0]()), parts[1], SETTINGS, compute)
        _, how = train(job)
        rows = list(csv.DictReader((folder / "curves.csv").read_text().splitlines()))
        curves[name] = [float(row[key]) for row in rows for key in ("loss", "gradient_norm")]
    assert curves["cuda"] == pytest.approx(curves["cpu"], rel=0.05)
    assert how == {"accelerations": ["fused attention", "torch.compile"], "micro_batch": 16}


def test_half_precision_scoring_uses_the_fast_kernels_and_gives_fp32_s_recalls(parts, tmp_path):
    model, (corpus,) = parts[0]().cuda().eval(), parts[1].corpora
    assert half.accelerated(model, corpus, "inductor") is not model
    scoring = Scoring("train", corpus, "joint", tmp_path, tmp_path / "train")
    plain, fast = (score_split(model, replace(scoring, half=each)) for each in (False, True))
    recalls = [[r for r in each.rows if "medr" not in r["metric"]] for each in (plain, fast)]
    assert (recalls[0], fast.half_precision["overflowed_images"]) == (recalls[1], 0)
