"""Real runs through `maskmill train`, on a study that takes seconds."""

import csv
import itertools
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import SCENE_IMAGES, maskmill, tiny_model
from runs import column, copy_of, curves, prepare, result, train
from safetensors.torch import load_file

from maskmill.core.files import lease
from maskmill.core.settings import FinetuneSettings
from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads
from maskmill.models.packing import pack_examples
from maskmill.scoring.image_use import masked_accuracy
from maskmill.training.corruption import Masking
from maskmill.training.learner import Learner
from maskmill.training.optimiser import lr_factor, make_optimiser

STUDY = """
pretrain: {steps: 5, max_patches: 3}
tasks: {retrieval: {augment: true}, pairs: {augment: true}}
grid: {finetune_seeds: [0]}
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("study"), STUDY)


@pytest.fixture(scope="module")
def reference(prepared, tmp_path_factory):
    """The study's runs, trained in one process without interruption."""
    runs = copy_of(prepared, tmp_path_factory.mktemp("reference") / "results")
    train(*runs)
    return runs


def comparable_weights(run):
    """Return a run's weights, without the biases that a softmax ignores.

    The gradient of those biases is only rounding error, which Adam scales up.
    """
    weights = load_file(run / "weights.safetensors")
    weights.pop("rank_output.bias", None)
    for name in (name for name in weights if name.endswith("qkv.bias")):
        weights[name] = weights[name].view(3, -1)[[0, 2]]
    return weights


def assert_alike(runs, reference):
    """Assert that the runs have the reference's weights, losses and scores, up to rounding."""
    for run, expected in zip(runs, reference, strict=True):
        if (expected / "weights.safetensors").exists():
            expected_weights = comparable_weights(expected)
            gaps = torch.cat(
                [
                    (weight - expected_weights[name]).abs().ravel()
                    for name, weight in comparable_weights(run).items()
                ]
            )
            # Adam also scales up the rounding in any gradient that happens to be near 0.
            assert gaps.mean() < 1e-6
            assert gaps.max() < 5e-4
            # Adam would hide a gradient that is wrong by a constant factor.
            for name in ("loss", "gradient_norm"):
                assert column(run, name) == pytest.approx(column(expected, name), rel=1e-3)
        assert result(run).get("scores") == result(expected).get("scores")


def test_training_moves_the_weights_far_more_than_the_tolerance_above(reference):
    before, after = (comparable_weights(run)["pooler.dense.weight"] for run in reference[:2])
    assert (before - after).abs().mean() > 5e-4


def test_micro_batches_and_workers_change_nothing(prepared, reference, tmp_path):
    runs = copy_of(prepared, tmp_path / "results")
    train(*runs, "--micro-batch", 2, "--workers", 2)
    assert_alike(runs, reference)


@pytest.mark.slow
def test_two_processes_give_the_weights_and_scores_of_one(prepared, reference, tmp_path):
    runs = copy_of(prepared, tmp_path / "results")
    options = ["--devices", "2", "--micro-batch", "1", "--workers", "1", "--accelerator", "cpu"]
    command = [sys.executable, "-m", "maskmill", "train", *runs, *options]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert result(runs[0])["provenance"]["compute"]["devices"] == 2
    assert (
        result(runs[0])["training"]["realised_rate"]
        == result(reference[0])["training"]["realised_rate"]
    )
    assert_alike(runs, reference)


@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_mixed_precision_follows_the_losses_of_fp32(prepared, reference, tmp_path, accelerator):
    if accelerator == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    runs = copy_of(prepared, tmp_path / "results")
    outcome = maskmill("train", *runs, "--accelerator", accelerator, "--precision", "bf16-mixed")
    assert outcome.code == 0, outcome.err
    assert column(runs[0], "loss") == pytest.approx(column(reference[0], "loss"), rel=0.05)


def is_counting():
    """Return whether this pass is one of those that count FLOPs, before the first step."""
    return not torch.backends.mha.get_fastpath_enabled()


def nan_at(step):
    """Return a patch that makes the loss NaN in this step, counted from when it is made."""
    real = Learner.losses
    calls = itertools.count()

    def losses(*arguments, **options):
        values = real(*arguments, **options)
        is_due = not is_counting() and next(calls) == step
        return values | {"loss": values["loss"] * (torch.nan if is_due else 1)}

    return patch.object(Learner, "losses", losses)


def test_a_nan_keeps_the_last_good_checkpoint_and_resuming_from_it_is_exact(tmp_path):
    prepared = prepare(tmp_path, STUDY + "model: {dropout: 0.2}")
    unbroken, broken = (copy_of(prepared, tmp_path / name)[0] for name in "ab")
    train(unbroken)
    with nan_at(3):
        outcome = maskmill("train", broken, "--checkpoint-minutes", 0, "--accelerator", "cpu")
    assert outcome.code == 1
    assert "step 3, where the loss is nan" in outcome.err
    assert not any(
        (broken / name).exists() for name in ("result.json", "receipt", "weights.safetensors")
    )
    checkpoint = load_file(next(tmp_path.glob("b/cache/runs/*/resume.safetensors")))
    assert all(tensor.isfinite().all() for tensor in checkpoint.values())
    states = maskmill("status", tmp_path / "study.yaml", "--results", tmp_path / "b", "--json").json
    assert [run["state"] for run in states["runs"][:2]] == ["failed", "waiting"]

    with nan_at(3):  # Steps 2, 3 and 4 are left, so a fourth would mean that it began again.
        train(broken)
    assert result(broken)["weights_sha256"] == result(unbroken)["weights_sha256"]
    assert (
        result(broken)["training"]["realised_rate"] == result(unbroken)["training"]["realised_rate"]
    )
    assert [row["loss"] for row in curves(broken)] == [row["loss"] for row in curves(unbroken)]
    assert "failed" in (broken / "log.txt").read_text()


def test_curves_go_to_csv_tensorboard_and_a_named_logger(prepared, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = copy_of(prepared, tmp_path / "results")[0]
    arguments = {"save_dir": str(tmp_path), "name": "{name}"}
    train(
        run,
        "--logger",
        json.dumps({"path": "pytorch_lightning.loggers.CSVLogger", "arguments": arguments}),
    )
    rates = [float(row["realised_rate"]) for row in curves(run)]
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("realised_rate")
    logged = tmp_path / run.name.rpartition("-")[0] / "version_0"
    named = csv.DictReader((logged / "metrics.csv").read_text().splitlines())
    assert "settings.batch_size: 8" in (logged / "hparams.yaml").read_text()
    assert b"settings.lr" in next(run.glob("tensorboard/events*")).read_bytes()
    assert len(rates) == 5
    speeds = result(run)["training"]
    assert speeds["samples_per_second"] == pytest.approx(40 / speeds["seconds"])
    for row in (speeds, *curves(run)):
        assert all(0 < float(row[key]) < 1 for key in ("flop_utilisation", "data_wait_share"))
    assert [event.value for event in events] == pytest.approx(rates)
    assert [float(row["realised_rate"]) for row in named] == pytest.approx(rates)


def test_pretraining_starts_from_the_study_s_vit_with_its_positions_resized(tmp_path):
    import transformers

    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vit = transformers.ViTModel(
        transformers.ViTConfig(intermediate_size=32, image_size=64, **shape)
    )
    vit.save_pretrained(tmp_path / "results/cache/models/our/vit")
    results, names = prepare(tmp_path, "model: {init: our/vit}\npretrain: {lr: 1e-12}")
    train(results / "runs" / names[0])
    weights = load_file(results / "runs" / names[0] / "weights.safetensors")
    vit_embeddings = vit.embeddings
    torch.testing.assert_close(
        weights["transformer.patch_embed.proj.weight"],
        vit_embeddings.patch_embeddings.projection.weight,
    )
    # The class token's, and the corners of the 4 x 4 grid.
    corners = vit_embeddings.position_embeddings[:, [0, 1, 4, 13, 16]]
    torch.testing.assert_close(weights["transformer.pos_embed"], corners)


def test_two_jobs_never_write_one_run(prepared, tmp_path):
    run = copy_of(prepared, tmp_path / "results")[0]
    with lease(run):
        outcome = maskmill("train", run)
    assert outcome.code == 1
    assert "another job is writing" in outcome.err


def test_changed_weights_or_data_are_reported_and_never_mixed_in(prepared, reference, tmp_path):
    results = shutil.copytree(reference[0].parent.parent, tmp_path / "results")
    parent, child = (results / "runs" / name for name in prepared[1][:2])

    def gather_scores():
        return maskmill(
            "scores", results / "study/study.json", results / "runs", tmp_path / "a.csv"
        )

    assert gather_scores().code == 0
    finished = (child / "result.json").read_text()
    for old, message in (
        ('"fingerprint": "', "saw different data"),
        ('"parent_sha256": "', "from other weights"),
    ):
        (child / "result.json").write_text(finished.replace(old, old + "x"))
        assert message in gather_scores().err
    (child / "result.json").unlink()
    shutil.copy(child / "weights.safetensors", parent)
    assert "not the weights that this run ended with" in maskmill("train", child).err


def test_the_schedule_rises_from_zero_and_falls_to_it():
    factors = [lr_factor(step, 25_000, 0.1) for step in (0, 1250, 2500, 13_750, 24_999)]
    assert factors == pytest.approx([0, 0.5, 1, 0.5, 1 / 22_500])


def test_only_heads_get_the_head_s_rate_and_biases_and_gains_do_not_decay():
    model = tiny_model(Heads(answers=("a", "b")))
    groups = make_optimiser(
        model, FinetuneSettings(lr=1.0, head_lr_factor=10), model.lr_factor
    ).param_groups
    lr_and_decay = {
        parameter: (group["peak_lr"], group["weight_decay"])
        for group in groups
        for parameter in group["params"]
    }
    assert lr_and_decay[model.vqa_classifier[0].weight] == (10, 0.01)
    assert lr_and_decay[model.vqa_classifier[1].weight] == (10, 0)
    assert lr_and_decay[model.transformer.cls_token] == (1, 0.01)
    assert lr_and_decay[model.text_embeddings.word_embeddings.weight] == (1, 0.01)
    assert lr_and_decay[model.pooler["dense"].bias] == (1, 0)
    assert lr_and_decay[model.transformer.norm.weight] == (1, 0)


def signalled_at(step, number):
    """Return a patch that sends this process the signal `number` during this step."""
    real = Learner.losses
    calls = itertools.count()

    def losses(*arguments, **options):
        if not is_counting() and next(calls) == step:
            os.kill(os.getpid(), number)
        return real(*arguments, **options)

    return patch.object(Learner, "losses", losses)


def started_from(run):
    """Return the step that each attempt at `run` began training from."""
    return [int(n) for n in re.findall(r"training from step (\d+)", (run / "log.txt").read_text())]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_saves_and_exits_with_an_error(prepared, reference, tmp_path, number):
    run = copy_of(prepared, tmp_path / "results")[0]
    with signalled_at(1, number):  # The ranks agree on it in one step, and stop in the next.
        assert maskmill("train", run, "--accelerator", "cpu").code == 75
    train(run)
    assert started_from(run) == [0, 2]
    assert result(run)["weights_sha256"] == result(reference[0])["weights_sha256"]
    assert list(tmp_path.glob("results/cache/runs/*")) == []


@pytest.mark.parametrize(
    "damage", [lambda b: b[:999], lambda b: b[:-64] + bytes(64)], ids=["cut", "zeros"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(prepared, reference, tmp_path, damage):
    run = copy_of(prepared, tmp_path / "results")[0]
    with signalled_at(2, signal.SIGUSR1):
        maskmill("train", run, "--accelerator", "cpu", "--checkpoint-minutes", 0)
    (newest,) = tmp_path.glob("results/cache/runs/*/resume.safetensors")
    newest.write_bytes(damage(newest.read_bytes()))
    train(run)
    assert started_from(run) == [0, 2]
    assert result(run)["weights_sha256"] == result(reference[0])["weights_sha256"]


def test_a_full_disk_is_reported_and_the_same_command_resumes(prepared, reference, tmp_path):
    run = copy_of(prepared, tmp_path / "results")[0]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with signalled_at(0, signal.SIGUSR1):
        maskmill("train", run, "--accelerator", "cpu")
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        outcome = maskmill("train", run, "--accelerator", "cpu", "--checkpoint-minutes", 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "no checkpoint at step 4" in outcome.err
    assert outcome.code == 1
    assert "weights.safetensors: File too large. Free" in outcome.err
    train(run)
    assert started_from(run) == [0, 1, 1]
    assert result(run)["weights_sha256"] == result(reference[0])["weights_sha256"]


def test_finetuned_weights_need_not_be_kept(prepared, reference, tmp_path):
    runs = copy_of(prepared, tmp_path / "results")[:2]
    train(*runs, "--discard-finetuned")
    assert list(tmp_path.rglob("weights.safetensors")) == [runs[0] / "weights.safetensors"]
    assert result(runs[1])["scores"] == result(reference[1])["scores"]


def test_redo_sets_a_run_and_its_finetunes_aside(reference, tmp_path):
    runs = shutil.copytree(reference[0].parent, tmp_path / "results/runs")
    with lease(runs / reference[1].name):
        assert "another job is writing" in maskmill("redo", runs / reference[0].name).err
    assert len(maskmill("redo", runs / reference[1].name, "--json").json["set_aside"]) == 1
    assert len(maskmill("redo", runs / reference[0].name, "--json").json["set_aside"]) == 4
    assert list(runs.iterdir()) == []
    assert len(list(tmp_path.glob("results/set-aside/*/*/result.json"))) == 5


def test_the_probe_of_image_use_agrees_with_filling_one_caption_s_masks_at_a_time(scene_stores):
    corpus = Corpus(scene_stores["scenes"], ["dev"], SCENE_IMAGES)
    few_tokens = np.unique(corpus.texts(np.arange(3))[0])[3:6]
    model = tiny_model(Heads(mlm=True, mlm_tokens=tuple(few_tokens.tolist()))).eval()
    right = tokens = 0
    for n in range(len(corpus)):
        clean, lengths = corpus.texts(np.array([n]))
        masked = clean.copy()
        words = slice(1, lengths[0] - 1)
        masked[0, words] = corpus.store.tokenizer.mask_id
        inputs = pack_examples(masked, lengths, corpus.images(corpus.image_rows[n]))
        guessed = model.mlm_score.tokens[model.mlm_score(model(inputs)[words]).argmax(dim=1)]
        right += (guessed.numpy() == clean[0, words]).sum()
        tokens += lengths[0] - 2
    true_image, _, counted = masked_accuracy(model, corpus, Masking("uniform", 1.0))
    assert true_image == pytest.approx(100 * right / tokens)
    assert counted == tokens
    assert true_image > 0
