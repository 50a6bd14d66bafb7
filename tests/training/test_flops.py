"""Counted FLOPs, against arithmetic by hand, and the steps that a budget of them gives."""

import re

import pytest
import torch
from helpers import RETRIEVAL_ONLY, maskmill
from runs import build, plan_of, result, scores_of, train, trained
from torch import nn
from torch.nn import functional as F

from maskmill.models import onednn
from maskmill.planning.pricing.estimate import estimate
from maskmill.planning.pricing.skipping import SkippingLargeOperators
from maskmill.planning.pricing.work import Cost
from maskmill.runs import fit
from maskmill.training import stopping
from maskmill.training.flops import count_flops
from maskmill.training.loop import _Loop

ZERO_SHOT = "tasks: {pairs: null, questions: null, retrieval: null, found: {data: scenes, finetune: false}}\n"  # noqa: E501
# One linear layer for images, none for texts, and a loss with a head on every pair of embeddings.
OWN = """
import torch
from torch import nn
from maskmill.models.api import Family

class Bag(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.words = nn.EmbeddingBag(setup.vocabulary, 8)
        self.pixels = nn.Linear(3072, 8)
    def embed_texts(self, texts):
        return self.words(texts.ids)
    def embed_images(self, images):
        return self.pixels(images.floats().flatten(1))

class Pairwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 500)
        self.calls = 0
    def step_loss(self, images, texts, same_image):
        assert torch.allclose(images.norm(dim=1), torch.ones(()))
        self.calls += 1
        return self.head(images[:, None] * texts).mean() * 0 + self.calls

FAMILY = Family(Bag, {"contrastive": 1}, image_form="squares")
"""
# A forward pass of 3 sequences of 5 tokens, 8 wide.
TOKENS = torch.ones(3, 5, 8)
ATTENTION = 3 * 2 * (2 * 5 * 5 * 8)
BLOCK = ATTENTION + 15 * 2 * (4 * 8 * 8 + 2 * 8 * 16)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "flops"),
    [
        (lambda: F.scaled_dot_product_attention(*[TOKENS[:, None]] * 3), ATTENTION),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()(TOKENS), BLOCK),
        (lambda: nn.LSTM(8, 4)(TOKENS), 15 * 2 * 4 * 4 * (8 + 4)),
        (lambda: nn.Conv1d(5, 7, 3)(TOKENS), 3 * 6 * 2 * 7 * 5 * 3),
        (lambda: nn.Bilinear(8, 8, 4)(TOKENS, TOKENS), 15 * 2 * 4 * 8 * 8),
        (lambda: TOKENS[0] @ TOKENS[0, 0], 2 * 5 * 8),
    ],
    ids=["attention", "block", "lstm", "convolution", "bilinear", "vector"],
)
def test_products_inside_fused_kernels_are_counted(work, flops, mode):
    with mode():
        assert count_flops(work) == flops
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mkldnn.enabled


def test_a_layer_that_onednn_would_take_is_counted(monkeypatch):
    monkeypatch.setattr(onednn, "beats_mkl", lambda: True)
    x = torch.ones(256, 256, requires_grad=True)
    with onednn.linear_layers(x.device, 256):
        assert count_flops(lambda: F.linear(x, x).sum().backward()) == 3 * 2 * 256**3


def test_skipped_operators_count_the_same_and_code_that_reads_values_still_runs():
    def step():
        layer = nn.Linear(768, 768)
        nn.init.trunc_normal_(layer.weight)
        states = layer(torch.ones(4, 100, 768)).relu_() + 1
        assert states.isfinite().all()
        kept = states[torch.arange(4) < 3].mean(dim=1)
        assert F.normalize(kept).norm(dim=1).tolist() == pytest.approx([1] * 3)
        torch.linalg.cholesky(kept @ kept.T + torch.eye(3)).sum().backward()
        return states

    with SkippingLargeOperators():
        skipped = count_flops(step)
        assert step().untyped_storage().nbytes() < 100
    assert skipped == count_flops(step) > 2 * 2 * 400 * 768**2


def test_a_user_s_family_and_loss_are_counted_alike_before_the_data_after_it_and_in_the_run(
    tmp_path,
):
    (tmp_path / "counted.py").write_text(OWN)
    losses = "{contrastive: 0, 'counted:Pairwise': 1}"
    text = f"family: counted:FAMILY\npretrain: {{steps: 2, batch_size: 64, objectives: {losses}}}\n"
    plan = plan_of(tmp_path, ZERO_SHOT + text)
    # The pixels need no gradient, so their layer has one backward product, and the head has two.
    expected = 2 * (64 * 2 * 2 * 3072 * 8 + 64**2 * 3 * 2 * 8 * 500)
    pretraining, scoring = plan.runs
    assert Cost(plan).work(pretraining).training_flop == expected
    assert Cost(plan).work(scoring).scoring_flop == 12 * 2 * 3072 * 8
    assert not plan.paths.results.exists()
    assert Cost(build(plan)).work(pretraining).training_flop == expected
    folder = plan.paths.folder(pretraining)
    train(folder)
    assert result(folder)["training"]["flops"] == expected
    # Counting used a loss of its own, so this one's first call was in step 0.
    assert (folder / "curves.csv").read_text().splitlines()[1].startswith("0,1.0,")


def test_a_loss_that_fails_on_made_up_data_leaves_the_plan_with_a_warning(tmp_path):
    failing = OWN.replace("self.calls += 1", "raise KeyError('yes')")
    (tmp_path / "failing.py").write_text(failing)
    plan_of(tmp_path, ZERO_SHOT + "pretrain: {objectives: {'failing:Pairwise': 1}}")
    outcome = maskmill("plan", tmp_path / "study.yaml", "--results", tmp_path / "results")
    assert outcome.code == 0
    assert "count as free, as they fail on made-up data" in outcome.err
    assert "failing.py, line" in outcome.err


@pytest.mark.usefixtures("tiny_bert")
def test_a_budget_gives_each_arm_the_steps_that_its_real_work_allows(tmp_path, monkeypatch):
    budget = 1.2e8
    text = f"""pretrain: {{flops: {budget}}}
variants: {{both: {{pretrain: {{objectives: {{contrastive: 1}}}}}}}}
grid: {{strategies: [uniform, uniform+both, vilem]}}
"""
    real = {}
    run_all = _Loop.run

    def counting(loop):
        real[loop.job.folder.name] = count_flops(lambda: run_all(loop))

    monkeypatch.setattr(_Loop, "run", counting)
    plan, _ = trained(tmp_path, ZERO_SHOT + text, fetch=True)
    planned = maskmill("plan", tmp_path / "study.yaml", "--results", plan.paths.results, "--json")
    steps = {}
    for cell in plan.cells:
        run = cell.recipe.parent
        facts = result(plan.paths.folder(run))["training"]
        steps[cell.strategy] = facts["steps"]
        assert budget - facts["flops"] / facts["steps"] < facts["flops"] <= budget
        assert facts["flops"] == pytest.approx(real[run.name], rel=0.1)
        assert planned.json["steps_in_flops"][cell.config] == pytest.approx(facts["steps"], abs=1)
    assert steps["uniform"] > 1.3 * steps["uniform+both"]
    assert scores_of(plan)["flops"].between(0.8 * budget, budget).all()


def test_a_budget_s_steps_hold_for_any_seed_and_layout_and_after_resuming(tmp_path, monkeypatch):
    text = "pretrain: {flops: 1e8, objectives: {contrastive: 1}}\ngrid: {pretrain_seeds: [0, 1, 2]}"
    plan = build(plan_of(tmp_path, ZERO_SHOT + text))
    whole, split, resumed = (plan.paths.folder(cell.recipe.parent) for cell in plan.cells)
    train(whole)
    train(split, "--micro-batch", 2)
    take_step = _Loop._take_step
    with monkeypatch.context() as patch:
        patch.setattr(_Loop, "_take_step", lambda *a: (stopping.request("now"), take_step(*a)))
        assert "stopped at step" in maskmill("train", resumed).err
    stopping.requested.clear()
    monkeypatch.setattr(fit, "step_flops", lambda *_: 1e6)  # as another release might count
    train(resumed)
    facts = [result(run)["training"] for run in (whole, split, resumed)]
    assert len({(each["steps"], each["flops"]) for each in facts}) == 1


def test_a_budget_names_the_run_and_takes_the_place_of_any_other_length(tmp_path):
    def name(text):
        return plan_of(tmp_path, RETRIEVAL_ONLY + text).runs[0].name

    budget = name("pretrain: {flops: 1e9}")
    assert budget == name("pretrain: {flops: 1000000000}")
    assert budget not in (name("pretrain: {flops: 2e9}"), name(""))
    (tmp_path / "longer.yaml").write_text("extends: tiny\npretrain: {steps: 9}")
    assert plan_of(tmp_path, "extends: longer\npretrain: {flops: 1e9}").runs[0].name == budget
    (tmp_path / "capped.yaml").write_text("extends: tiny\npretrain: {flops: 1e9}")
    assert plan_of(tmp_path, "extends: capped\npretrain: {steps: 4}").runs[0].name == name("")


def test_a_budget_under_one_step_is_refused_with_the_step_s_cost(tmp_path):
    plan = build(plan_of(tmp_path, ZERO_SHOT + "pretrain: {flops: 1000}"))
    outcome = maskmill("train", plan.paths.folder(plan.runs[0]))
    assert outcome.code == 2
    assert "pretrain.flops is 1e+03, but one step of pmi-0.15-p0" in outcome.err


def test_plan_gives_a_budget_s_steps_and_doubts_them_on_made_up_data(tmp_path):
    def told(plan):
        assumptions = estimate(plan, "a100", calibrated=False)["assumptions"]
        return next(each for each in assumptions if each.startswith("pretrain.flops gives"))

    plan = plan_of(tmp_path, ZERO_SHOT + "pretrain: {flops: 1e9, mlm_vocabulary: corpus}")
    assert told(plan).endswith("until the data is prepared.")
    build(plan)
    planned = int(re.search(r"steps: (\d+) for pmi-0.15.$", told(plan))[1])
    train(run := plan.paths.folder(plan.runs[0]))
    assert result(run)["training"]["steps"] == pytest.approx(planned, rel=0.1)
