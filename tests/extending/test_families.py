"""A user's own model family works with no edit to maskmill's code."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from helpers import RETRIEVAL_ONLY, inherited, maskmill, noise_image
from runs import build, column, copy_examples, copy_of, plan_of, result, scores_of, train, trained

import maskmill as package
from maskmill.analysis import RunFacts
from maskmill.core.errors import InputError
from maskmill.models.base import Model
from maskmill.planning.manifests import study_manifest
from maskmill.training import stopping

CROSS = "family: cross_attention:FAMILY\ngrid: {strategies: [span], finetune_seeds: [0]}\n"
# A family that only embeds. Its model has a weight that nothing uses, and two that are tied.
BAG = """
import torch
from torch import nn
from maskmill.models.api import Family

class Bag(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.words, self.unused = nn.Embedding(setup.vocabulary, 8), nn.Linear(8, setup.vocabulary)
        self.unused.weight = self.words.weight
        self.pixels = nn.Linear(3 * setup.images.size**2, 8, bias=False)

    def embed_texts(self, texts):
        return (self.words(texts.ids) * texts.mask[:, :, None]).sum(1)

    def embed_images(self, images):
        return self.pixels(images.floats().flatten(1))

def build(setup):
    return Bag(setup)

FAMILY = Family("bag:build", {"contrastive": 1}, offers=["embed"], image_form="squares")
"""
# A family whose settings hold another dataclass.
NESTED = """
from dataclasses import dataclass
from cross_attention import CrossAttention, Family

@dataclass(frozen=True)
class Gate:
    scale: float = 1.0

@dataclass(frozen=True)
class Settings:
    width: int
    gate: Gate = Gate()

FAMILY = Family(CrossAttention, {"itm": 1}, Settings)
"""


@pytest.fixture(scope="module")
def cross(tmp_path_factory):
    """Train the example cross-attention family. Return the plan, run names and run folders."""
    folder = copy_examples(tmp_path_factory.mktemp("cross"))
    plan = build(plan_of(folder, CROSS + "model: {dropout: 0.1}"))
    names = [run.name for run in plan.runs]
    runs = copy_of((plan.paths.results, names), folder / "reference")
    train(*runs)
    return plan, names, runs


def test_a_user_s_family_is_trained_and_scored_on_every_kind_of_task_that_it_can_take(cross):
    _, _, runs = cross
    metrics = [result(run)["scores"][0]["metric"] for run in runs[1:]]
    assert metrics == ["image_r1", "image_r1", "accuracy", "accuracy"]
    assert column(runs[0], "mlm")[-1] < column(runs[0], "mlm")[0]
    assert 0 < result(runs[0])["training"]["flop_utilisation"] < 1
    assert len(result(runs[0])["image_use"]) == 2


def test_a_stopped_run_ends_with_the_same_bits(cross, tmp_path):
    plan, names, runs = cross
    run = copy_of((plan.paths.results, names), tmp_path / "results")[0]
    with patch.object(Model, "end_step", lambda _: stopping.requested.set()):
        assert "stopped at step 2" in maskmill("train", run, "--accelerator=cpu").err
    train(run)
    assert result(run)["weights_sha256"] == result(runs[0])["weights_sha256"]


def test_load_runs_only_code_that_is_here_or_trusted_and_padding_changes_no_score(
    cross, monkeypatch
):
    plan, _, runs = cross
    images = [noise_image(32, 32), noise_image(90, 50, 1)]
    texts = ["red", "a large red ring"]
    monkeypatch.setattr(
        sys, "path", [p for p in sys.path if not Path(p, "cross_attention.py").exists()]
    )
    with pytest.raises(InputError, match="trust_code=True"):
        package.load(runs[1])
    together = package.load(runs[1], trust_code=True).score(images, texts)
    monkeypatch.chdir(plan.paths.results.parent)
    model = package.load(runs[1])
    alone = [[model.score(image, text).item() for text in texts] for image in images]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert len(np.unique(together)) == 4
    judge = package.load(runs[4])
    pair = judge.judge(images, texts, images[::-1])
    assert pair[0] == pytest.approx(judge.judge(images[0], texts[0], images[1])[0], abs=1e-5)
    assert "only a ViLT can be exported" in maskmill("export", runs[0], runs[0] / "hf").err


def test_only_the_family_s_own_settings_rename_its_runs(tmp_path):
    def name(text):
        return plan_of(copy_examples(tmp_path), inherited(tmp_path, CROSS + text)).runs[0].name

    assert name("") == name("model: {mlp_ratio: 9, options: {image_layers: 1}}")
    names = {name(""), name("model: {layers: 1}"), name("model: {options: {image_layers: 2}}")}
    assert len(names) == 3


def test_a_family_that_only_embeds_is_scored_so_and_its_rate_has_no_effect(tmp_path):
    (tmp_path / "bag.py").write_text(BAG)
    text = "family: bag:FAMILY\ngrid: {strategies: [span], rates: [0.15, 0.6], finetune_seeds: [0]}"
    with pytest.raises(InputError, match="span would mask nothing"):
        plan_of(tmp_path, RETRIEVAL_ONLY + text)
    text = text.replace("span", "uniform")
    plan, runs = trained(tmp_path, RETRIEVAL_ONLY + text)
    assert [result(run)["scorer"] for run in runs[1:]] == ["dual", "dual"]
    assert set(scores_of(plan)["rate"]) == {0}
    assert RunFacts(plan.out / "scores.csv").curves()["contrastive"].notna().sum() == 4
    priced = maskmill("plan", tmp_path / "study.yaml", "--results", plan.paths.results, "--json")
    assert "grid.rates has no effect on uniform" in priced.err


@pytest.mark.slow
def test_weights_without_a_gradient_do_not_stop_two_ranks(tmp_path):
    (tmp_path / "bag.py").write_text(BAG)
    plan = build(
        plan_of(tmp_path, RETRIEVAL_ONLY + "family: bag:FAMILY\ngrid: {finetune_seeds: [0]}")
    )
    prepared = plan.paths.results, [run.name for run in plan.runs]
    one_rank = copy_of(prepared, tmp_path / "a")
    two_ranks = copy_of(prepared, tmp_path / "b")
    train(*one_rank)
    options = ["--devices=2", "--accelerator=cpu"]
    subprocess.run([sys.executable, "-m", "maskmill", "train", *two_ranks, *options], check=True)
    for one, two in zip(one_rank[:2], two_ranks, strict=False):
        assert column(two, "gradient_norm") == pytest.approx(column(one, "gradient_norm"), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("family: vlit", "line 2: family: .*Did you mean 'vilt'"),
        ("family: cross_attention:CrossAttention", "is not a Family"),
        (CROSS + "model: {options: {image_layer: 1}}", "Did you mean 'image_layers'"),
        (CROSS + "model: {options: {image_layers: many}}", "image_layers: .*valid integer"),
        ("family: bag.py:FAMILY", "leave out `.py`, as in bag:FAMILY"),
        ("family: half:FAMILY", "has no method `embed_texts`"),
        ("family: nested:FAMILY\nmodel: {options: {gate: {scal: 5}}}", "gate.scal: .*no such"),
        ("family: bag:FAMILY", "no model in the grid takes questions"),
    ],
)
def test_a_faulty_family_is_refused(tmp_path, text, message):
    (copy_examples(tmp_path) / "bag.py").write_text(BAG)
    half = BAG.replace("def embed_texts", "def embed_text").replace('"bag:build"', "Bag")
    (tmp_path / "half.py").write_text(half)
    (tmp_path / "nested.py").write_text(NESTED)
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, text)


def test_states_of_the_wrong_shape_are_reported(tmp_path):
    module = copy_examples(tmp_path) / "cross_attention.py"
    module.write_text(module.read_text().replace("self.norm(text)", "text[:, 0]"))
    plan = build(plan_of(tmp_path, RETRIEVAL_ONLY + CROSS))
    outcome = maskmill("train", plan.paths.folder(plan.runs[0]))
    assert "`fuse` returned (4, 16). For this" in outcome.err


def test_the_table_of_settings_has_only_those_that_the_family_names(tmp_path):
    (copy_examples(tmp_path) / "nested.py").write_text(NESTED)
    manifest = study_manifest(plan_of(tmp_path, "family: nested:FAMILY"))
    settings = manifest["settings"]["pretraining"]
    assert settings["hidden_size"] == 16
    assert settings["num_heads"] is None
