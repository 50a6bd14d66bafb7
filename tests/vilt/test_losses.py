"""ViLT's losses against an exact solver and against plain restatements."""

import numpy as np
import ot
import pytest
import torch
from helpers import SCENE_IMAGES, noise_image, tiny_model
from torch.nn import functional as F

from benchmarks.batching import (
    pretraining_batches,
    pretraining_losses,
)
from maskmill.core.settings import FinetuneSettings, PretrainSettings
from maskmill.data.images.patches import to_patches
from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads
from maskmill.models.base import TaskSetup
from maskmill.models.packing import pack_examples
from maskmill.objectives.alignment import alignment_distance, transport_plan
from maskmill.objectives.tasks import Answering
from maskmill.training.batches import Batches
from maskmill.training.learner import Learner

PRETRAINING = Heads(mlm=True, itm=True)


def distance(cost, rounds=50):
    """Return the transport distance for one (words, patches) matrix of costs, with no padding."""
    cost = torch.as_tensor(cost, dtype=torch.float32)[None]
    words = torch.ones(1, cost.shape[1], dtype=torch.bool)
    patches = torch.ones(1, cost.shape[2], dtype=torch.bool)
    return (cost * transport_plan(cost, words, patches, rounds)).sum().item()


@pytest.mark.parametrize(
    ("cost", "rounds", "expected"),
    [
        ([[0.2, 0.9, 0.5], [0.8, 0.1, 0.4]], 1, 0.342433),
        ([[0.2, 0.9, 0.5], [0.8, 0.1, 0.4]], 50, 0.25),
        ([[0.5, 0.52, 0.51], [0.53, 0.5, 0.51]], 50, 0.504573),
    ],
)
def test_transport_gives_vilt_s_values(cost, rounds, expected):
    assert distance(cost, rounds) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_transport_converges_to_the_exact_solver_s_cost(seed):
    cost = 2 * np.random.default_rng(seed).random((9, 20))
    exact = ot.emd2([], [], cost)
    assert distance(cost) == pytest.approx(exact, abs=0.01)
    assert distance(cost, 2000) == pytest.approx(exact, abs=1e-4)


def test_alignment_ignores_padding_and_has_no_gradient_through_the_plan():
    torch.manual_seed(0)
    x = torch.randn(2, 5, 8, requires_grad=True)
    y = torch.randn(2, 6, 8)
    words = torch.arange(5) < torch.tensor([[3], [0]])
    patches = torch.arange(6).expand(2, 6) < 4
    padded = alignment_distance(x, y, words, patches)
    cost = 1 - F.cosine_similarity(x[0, :3, None], y[0, None, :4], dim=2)
    plan = transport_plan(cost.detach()[None], words[:1, :3], patches[:1, :4])[0]
    expected = (cost * plan).sum()
    assert padded.tolist() == pytest.approx([expected.item(), 0], abs=1e-6)
    (actual_gradient,) = torch.autograd.grad(padded.sum(), x)
    (expected_gradient,) = torch.autograd.grad(expected, x)
    torch.testing.assert_close(actual_gradient, expected_gradient)


def pretrain_step(store, rate, parts=(slice(0, 6),)):
    """Return the micro-batches of a first step of six examples, one for each slice in `parts`."""
    corpus = Corpus(store, ["train"], SCENE_IMAGES)
    batches = pretraining_batches([corpus], "uniform", rate, PretrainSettings(batch_size=6))
    return batches.step(0, list(parts))[0]


def test_the_pretraining_loss_equals_one_worked_out_pair_by_pair(scene_stores):
    model = tiny_model(PRETRAINING)
    (batch,) = pretrain_step(scene_stores["scenes"], 0.4)
    pairs = batch.inputs.pairs
    states = model(batch.inputs)
    sequences = states.tensor_split(pairs.starts[1:])
    labels = batch.reads["mlm"]["mlm"].targets
    mlm = F.cross_entropy(model.mlm_score(states[batch.read[: len(labels)]]), labels)
    itm = alignment = 0
    for sequence, match in zip(sequences[6:], batch.reads["itm"]["itm"].targets, strict=True):
        itm += F.cross_entropy(model.itm_score["fc"](model.pool(sequence[0])), match) / 6
        # [CLS], the words, [SEP], the class token and four patches.
        cost = 1 - F.cosine_similarity(sequence[1:-6, None], sequence[None, -4:], dim=2)
        alignment += distance(cost.detach()) * (1 if match else -1) / 6
    losses = pretraining_losses(model, batch, 0.1)
    assert losses["alignment"].item() == pytest.approx(alignment, abs=1e-6)
    assert losses["loss"].item() == pytest.approx((mlm + itm).item() + 0.1 * alignment, abs=1e-5)


def test_micro_batch_losses_add_up_to_the_whole_step_s(scene_stores):
    model = tiny_model(PRETRAINING)
    store = scene_stores["scenes"]
    parts = pretrain_step(store, 0.15, [slice(n, n + 1) for n in range(6)])
    assert len({len(part.reads["mlm"]["mlm"].targets) for part in parts}) > 1
    whole = pretraining_losses(model, *pretrain_step(store, 0.15), 0.1)
    for name, value in whole.items():
        total = sum(pretraining_losses(model, part, 0.1)[name] for part in parts)
        assert total.item() == pytest.approx(value.item(), abs=1e-4)


def test_with_nothing_selected_mlm_is_zero_and_every_parameter_gets_a_gradient(scene_stores):
    model = tiny_model(PRETRAINING)
    losses = pretraining_losses(model, *pretrain_step(scene_stores["scenes"], 0), 0.1)
    losses["loss"].backward()
    assert losses["mlm"].item() == 0
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None, name
        assert parameter.grad.isfinite().all(), name


def test_the_question_loss_sums_over_answers_and_averages_over_questions(scene_stores):
    answers = ("red", "square", "upper left")
    corpus = Corpus(scene_stores["scene_questions"], ["train"], SCENE_IMAGES)
    usable = np.flatnonzero([given[0] in answers for given in corpus.each("answers")])
    objectives = {"task": Answering(answers)}
    settings = FinetuneSettings(batch_size=4)
    batches = Batches([corpus], objectives, settings, 0, usable=usable)
    (batch,) = batches.step(0, [slice(0, 4)])[0]
    model = tiny_model(Heads(answers=answers))
    targets = batch.reads["task"]["task"].targets
    assert targets.sum(dim=1).tolist() == [1] * 4
    p = model.class_logits(batch.inputs).sigmoid()
    expected = -torch.where(targets > 0, p, 1 - p).log().sum() / 4
    actual = Learner(model, objectives, {"task": 1}).losses(batch)["loss"]
    assert actual.item() == pytest.approx(expected.item(), abs=1e-5)


def test_a_pair_s_state_does_not_depend_on_the_shapes_beside_it():
    model = tiny_model(PRETRAINING)
    ids = np.random.default_rng(0).integers(5, 40, (3, 9))
    images = [
        to_patches(noise_image(*size), SCENE_IMAGES) for size in ((32, 32), (90, 50), (8, 99))
    ]
    lengths = np.array([9, 3, 5])
    assert len({image.shape for image in images}) == 3
    alone = [model.pooled(pack_examples(ids[[n]], lengths[[n]], [images[n]])) for n in range(3)]
    torch.testing.assert_close(model.pooled(pack_examples(ids, lengths, images)), torch.cat(alone))


def test_new_heads_start_from_the_parent_where_vilt_s_do():
    parent = tiny_model(PRETRAINING)
    ranker = parent.for_task(TaskSetup(SCENE_IMAGES, Heads(rank=True), 1))
    assert torch.equal(ranker.rank_output.weight[0], parent.itm_score["fc"].weight[1])
    assert torch.equal(ranker.pooler["dense"].weight, parent.pooler["dense"].weight)
    first = parent.for_task(TaskSetup(SCENE_IMAGES, Heads(statement_images=2), seed=1))
    second = parent.for_task(TaskSetup(SCENE_IMAGES, Heads(statement_images=2), seed=2))
    assert torch.equal(
        first.token_type_embeddings.weight, parent.token_type_embeddings.weight[[0, 1, 1]]
    )
    assert not torch.equal(first.nlvr2_classifier[0].weight, second.nlvr2_classifier[0].weight)


def test_a_gpu_s_transport_plan_is_a_cpu_s(monkeypatch):
    cost = 2 * torch.rand(3, 6, 5, generator=torch.Generator().manual_seed(0))
    words = torch.arange(6) < torch.tensor([[6], [2], [0]])
    patches = torch.arange(5) < torch.tensor([[3], [5], [5]])
    with_numpy = transport_plan(cost, words, patches)
    assert with_numpy.sum(dim=(1, 2)).tolist() == pytest.approx([1, 1, 0])
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    torch.testing.assert_close(transport_plan(cost, words, patches), with_numpy)
