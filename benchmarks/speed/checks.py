"""What only a GPU can show. They need no pytest, so `--check` runs them on a bare machine."""

import csv
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch

from maskmill.core.settings import (
    BackboneSettings,
    ComputeSettings,
    ImageSettings,
    ModelSettings,
    PretrainSettings,
)
from maskmill.data.images.backbone import Backbone, in_half_precision
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.models.api import Heads
from maskmill.models.packing import Batch, to_device
from maskmill.models.vilt.model import Vilt
from maskmill.scoring import half
from maskmill.scoring.engine import Scoring, score_split
from maskmill.training.batches import Batches
from maskmill.training.flops import step_flops
from maskmill.training.job import Job
from maskmill.training.loop import train

from ..batching import pretraining_batches, pretraining_learner, pretraining_losses
from . import models

_SETTINGS = PretrainSettings(16, steps=8)
_SIZE = models.Size(ModelSettings(256, 3, 4, dropout=0.0), ImageSettings())
_KERNELS = ["fused attention", "torch.compile"]


def _model(store: Store) -> Vilt:
    return models.new_model(store, _SIZE, Heads(mlm=True, itm=True))


def _batches(store: Store) -> Batches:
    return pretraining_batches([Corpus(store, ["train"], _SIZE.images)], "uniform", 0.3, _SETTINGS)


def steps_neither_recompile_nor_wait(store: Store, _folder: Path) -> None:
    model = _model(store).cuda()
    gpu = torch.device("cuda")
    source = _batches(store)
    assert (used := model.accelerate(True, True, "inductor")) == _KERNELS, used
    batches = [to_device(source.step(n, [slice(4 + n)])[0][0], gpu) for n in range(6)]

    def step(batch: Batch) -> None:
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
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def the_trainer_follows_the_cpu(store: Store, folder: Path) -> None:
    curves = []
    for compute in (ComputeSettings(accelerator="cpu"), ComputeSettings(compile="on", workers=2)):
        home = folder / compute.accelerator
        learner = pretraining_learner(_model(store))
        _, how = train(Job(home, home, learner, _batches(store), _SETTINGS, compute))
        rows = csv.DictReader((home / "curves.csv").read_text().splitlines())
        curves.append([float(row[key]) for row in rows for key in ("loss", "gradient_norm")])
    np.testing.assert_allclose(curves[1], curves[0], rtol=0.05)
    assert how == {"accelerations": _KERNELS, "micro_batch": 16}, how


def half_scoring_gives_fp32_s_recalls(store: Store, folder: Path) -> None:
    model = _model(store).cuda().eval()
    corpus = Corpus(store, ["train"], _SIZE.images)
    assert half.accelerated(model, corpus, "inductor") is not model, "the kernels are left off"
    scoring = Scoring("train", corpus, "joint", folder, folder / "train")
    plain, fast = (score_split(model, replace(scoring, half=each)) for each in (False, True))
    recalls = [[row for row in each.rows if "medr" not in row["metric"]] for each in (plain, fast)]
    assert recalls[0] == recalls[1], recalls


def frozen_features_follow_the_cpu(store: Store, folder: Path) -> None:
    vit = timm.create_model("vit_tiny_patch16_224")
    timm.models.save_for_hf(vit, folder, safe_serialization=True)
    settings = BackboneSettings(str(folder), 224, 2)
    images = [store.decoded(number) for number in range(8)]
    on_gpu = in_half_precision(Backbone(settings, device="cuda").features, "cuda")
    expected = Backbone(settings).features(images)
    for _ in range(2):  # The first batch is compared with fp32, and the second is in fp16.
        np.testing.assert_allclose(on_gpu(images), expected, atol=0.05)


def a_gpu_counts_the_flops_that_a_cpu_does(store: Store, folder: Path) -> None:
    def counted(compute: ComputeSettings) -> float:
        corpus = Corpus(store, ["train"], _SIZE.images)
        batches = pretraining_batches([corpus], "uniform", 0.15, _SETTINGS)
        learner = pretraining_learner(models.new_model(store, _SIZE, Heads(mlm=True, itm=True)))
        return step_flops(Job(folder, folder, learner, batches, _SETTINGS, compute))

    on_gpu, on_cpu = counted(ComputeSettings()), counted(ComputeSettings(accelerator="cpu"))
    assert on_gpu == on_cpu, f"{on_gpu} FLOPs against {on_cpu}"


CHECKS: tuple[Callable[[Store, Path], None], ...] = (
    steps_neither_recompile_nor_wait,
    the_trainer_follows_the_cpu,
    half_scoring_gives_fp32_s_recalls,
    frozen_features_follow_the_cpu,
    a_gpu_counts_the_flops_that_a_cpu_does,
)


def run(store: Store) -> dict[str, str]:
    """One that fails does not keep the others, or the timings, from running."""
    found = {}
    for check in CHECKS:
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(store, Path(folder))
                found[check.__name__] = "passed"
            except Exception as error:
                found[check.__name__] = f"FAILED: {type(error).__name__}: {error}"
        print(f"{check.__name__}: {found[check.__name__]}", flush=True)
    torch.compiler.reset()
    return found
