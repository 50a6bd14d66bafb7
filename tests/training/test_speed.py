"""The parts of the GPU's code path that a CPU can test. tests/gpu has the rest."""

import json
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import ROOT, SCENE_IMAGES, TINY, noise_image, tiny_model
from torch.nn import functional as F

from benchmarks.batching import (
    pretraining_batches,
    pretraining_learner,
    pretraining_losses,
    ranking_batches,
    ranking_losses,
)
from benchmarks.speed import timing
from maskmill.core.errors import InputError
from maskmill.core.settings import (
    ComputeSettings,
    FinetuneSettings,
    ImageSettings,
    PretrainSettings,
)
from maskmill.data.images.patches import to_patches
from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads
from maskmill.models.packing import to_device
from maskmill.training.autotune import fitting_micro_batch
from maskmill.training.job import Job
from maskmill.training.speed import largest_micro_batch, peak_flops

BOTH = Heads(mlm=True, itm=True)


@pytest.fixture(scope="module")
def batches(scene_stores):
    """The batch builders of pretraining and of finetuning for retrieval."""
    corpus = Corpus(scene_stores["scenes"], ["train"], SCENE_IMAGES)
    ranked = ranking_batches(corpus, FinetuneSettings(12, negatives=2))
    return pretraining_batches([corpus], "uniform", 0.3, PretrainSettings(12)), ranked


def batch_of(batches, step=0, size=6):
    return batches.step(step, [slice(size)])[0][0]


def flash(q, k, v, bounds, same, longest, _, window_size):
    """Compute what torch's varlen_attn is documented to compute."""
    assert bounds.dtype == torch.int32
    assert bounds[-1] == len(q)
    assert bounds.diff().max() <= min(longest, *window_size)
    lengths = bounds.diff().tolist()
    by_sequence = [tensor.transpose(0, 1).split(lengths, dim=1) for tensor in (q, k, v)]
    attended = [F.scaled_dot_product_attention(*qkv) for qkv in zip(*by_sequence, strict=True)]
    return torch.cat(attended, 1).transpose(0, 1)


def test_fused_attention_gets_what_its_kernel_needs(batches):
    # The last block needs no kernel if only [CLS] is read.
    for heads, source, loss, blocks in (
        (BOTH, batches[0], pretraining_losses, TINY.layers),
        (Heads(rank=True), batches[1], ranking_losses, TINY.layers - 1),
    ):
        model = tiny_model(heads)
        batch = batch_of(source)
        expected = loss(model, batch)
        with patch("torch.nn.attention.varlen.varlen_attn", side_effect=flash) as kernel:
            assert model.accelerate(False, True, None) == ["fused attention"]
            torch.testing.assert_close(loss(model, batch), expected)
        # The kernel's trial calls it twice: without dropout, and with it.
        assert kernel.call_count == 2 + blocks


@pytest.mark.parametrize("fault", [RuntimeError("no kernel"), lambda q, *_, **__: q])
def test_a_kernel_that_fails_or_is_wrong_is_left_out(batches, capsys, fault):
    model = tiny_model(BOTH)
    batch = batch_of(batches[0])
    expected = pretraining_losses(model, batch)
    with patch("torch.nn.attention.varlen.varlen_attn", side_effect=fault):
        assert model.accelerate(False, True, None) == []
        assert pretraining_losses(model, batch) == expected
    assert "goes on without it" in capsys.readouterr().err


@pytest.mark.slow
def test_compiled_blocks_serve_every_shape_and_layer_with_two_graphs(batches):
    graphs = []
    model = tiny_model(BOTH, replace(TINY, layers=3))
    expected = pretraining_losses(model, batch_of(batches[0]))

    def recording_backend(graph, _):
        graphs.append(graph)
        return graph

    assert model.accelerate(False, False, recording_backend) == ["torch.compile"]
    torch.testing.assert_close(pretraining_losses(model, batch_of(batches[0])), expected)
    compiled = len(graphs)
    for step in range(1, 8):
        pretraining_losses(model, batch_of(batches[0], step, 1 + step))["loss"].backward()
    assert len(graphs) == compiled
    assert compiled == 3  # The trial adds one, without dropout.


def test_no_loss_asks_the_device_for_a_value(batches):
    """A tensor on the meta device has no values, so anything that would wait for one raises."""
    for heads, source, loss in (
        (BOTH, batches[0], pretraining_losses),
        (Heads(rank=True), batches[1], ranking_losses),
    ):
        batch = to_device(batch_of(source), "meta")
        with patch("torch.autocast"):  # It does not know this device.
            losses = loss(tiny_model(heads).to("meta"), batch)
        losses["loss"].backward()
        with pytest.raises(RuntimeError):
            losses["loss"].item()


def test_without_alignment_the_last_block_finishes_fewer_tokens_for_the_same_loss(scene_stores):
    corpus = Corpus(scene_stores["scenes"], ["train"], SCENE_IMAGES)
    model = tiny_model(BOTH)

    def batch_with(alignment_weight):
        settings = PretrainSettings(12, alignment_weight=alignment_weight)
        return batch_of(pretraining_batches([corpus], "span", 0.3, settings), size=12)

    without = batch_with(0)
    aligned = batch_with(0.1)
    assert len(without.read) == without.counts["mlm"] + 12
    assert len(without.read) < len(aligned.read)
    torch.testing.assert_close(
        pretraining_losses(model, without, 0), pretraining_losses(model, aligned, 0)
    )


def test_reading_only_cls_gives_the_same_states_and_gradients(batches):
    model = tiny_model(Heads(rank=True))
    inputs = batch_of(batches[1]).inputs
    for parameter in model.parameters():  # Biases start at 0.
        parameter.data += 0.1 * torch.randn_like(parameter)

    def with_gradients(states):
        encoder = [*model.transformer.parameters()]
        return [states, *torch.autograd.grad(states.sin().mean(), encoder)]

    starts = inputs.pairs.starts
    expected = with_gradients(model(inputs)[starts])
    torch.testing.assert_close(with_gradients(model(inputs, starts)), expected)
    with torch.no_grad():
        torch.testing.assert_close(model(inputs, starts), expected[0])


def test_the_micro_batch_is_the_largest_divisor_with_room_to_spare():
    assert largest_micro_batch(96, lambda n: 100 + 10 * n, room=600) == 32  # 48 takes 580
    assert largest_micro_batch(96, lambda n: n if n < 8 else np.inf, room=1e9) == 6
    with pytest.raises(InputError, match="Not even one"):
        largest_micro_batch(96, lambda n: np.inf, room=600)


def test_the_micro_batch_s_trials_are_real_passes_that_leave_no_gradient(batches, tmp_path):
    model = tiny_model(BOTH)
    compute = ComputeSettings(accelerator="cpu")
    job = Job(
        tmp_path, tmp_path, pretraining_learner(model), batches[0], PretrainSettings(12), compute
    )

    def bytes_saved_for_backward(work):
        sizes = []

        def record(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            work()
        return sum(sizes)

    assert 1 < fitting_micro_batch(job, bytes_saved_for_backward, 1e6) < 12
    assert fitting_micro_batch(job, bytes_saved_for_backward, 1e9) == 12
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", 0),
        ("NVIDIA RTX A4000", 0),
    ],
)
def test_a_gpu_s_peak_is_from_its_own_sheet_or_measured(name, peak):
    with (
        patch("torch.cuda.get_device_name", return_value=name),
        patch("maskmill.training.speed.matmul_rate", return_value=0),
    ):
        assert peak_flops(torch.device("cuda"), half=True) == peak * 1e12


def test_fast_resize_moves_few_pixels_and_those_by_little():
    image = noise_image(50, 40).resize((640, 427))
    exact = to_patches(image, ImageSettings(fast_resize=False)).astype(int)
    fast = to_patches(image, ImageSettings(fast_resize=True)).astype(int)
    assert np.abs(exact - fast).max() <= 2
    assert 0 < (exact != fast).mean() < 0.02


@pytest.mark.slow
def test_the_benchmarks_run_without_the_workflow_s_libraries(tmp_path):
    absent = [
        "pydantic",
        "ijson",
        "snakemake",
        "spacy",
        "av",
        "ruamel",
        "tensorboard",
        "pytorch_lightning",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    script += "from benchmarks.speed.__main__ import main; main()"
    rows = [
        "pretrain_base",
        "finetune_base",
        "score_base",
        "masking",
        "loader",
        "image_masking",
        "runs_an_hour",
    ]
    options = ["--small", "--cpu", "--out", tmp_path / "a.json", "--rows", *rows]
    subprocess.run([sys.executable, "-c", script, *options], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "a.json").read_text())
    # Each row timed both sides, and those that compute a loss or a score found them to agree.
    by_name = {row["name"]: row for row in report["rows"]}
    assert all(row["ours"] > 0 and row["peer"] > 0 for row in report["rows"])
    assert all(by_name[name]["turns"] >= 3 for name in rows[:-1])
    assert all(by_name[name]["difference"] < 2e-3 for name in (*rows[:3], "loader"))
    assert by_name["runs_an_hour"]["how"].startswith("without the workflow")
    assert report["whole_loop"]["samples_per_second"] > 0
    assert [row["name"] for row in report["rows"]] == rows


def test_a_race_gives_the_peer_s_time_over_ours(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def taking(seconds):
        def advance_clock():
            now[0] += seconds

        return advance_clock

    row = timing.race(
        taking(2), taking(6), timing.Setup(torch.device("cpu"), 0), 12, (taking(1), 1.5)
    )
    assert row["ratio"] == 3
    assert row["ours"] == 6
    assert row["peer"] == 2
    assert row["ceiling"] == 4
