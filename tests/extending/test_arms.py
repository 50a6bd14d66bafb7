"""Arms that need no code: variants, sweeps and the built-in ablations."""

import numpy as np
import pandas as pd
import planted
import pytest
import torch
from helpers import SCENE_IMAGES, STUDIES, maskmill, tiny_model, write_study

from benchmarks.batching import (
    pretraining_batches,
    pretraining_losses,
)
from maskmill import analysis
from maskmill.core.errors import InputError
from maskmill.core.settings import PretrainSettings
from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads
from maskmill.objectives.itm import matching_view
from maskmill.planning.plan import Plan


def plan_of(folder, text):
    return Plan.from_config({"study": write_study(folder, text), "results": folder}, STUDIES)


def parents(plan):
    return {cell.config: cell.recipe.parent for cell in plan.cells}


@pytest.fixture
def batches(scene_stores):
    corpus = Corpus(scene_stores["scenes"], ["train"], SCENE_IMAGES)
    return lambda rate, **more: pretraining_batches(
        [corpus], "uniform", rate, PretrainSettings(40, steps=5, **more)
    )


def losses(batches, change=lambda patches: patches):
    batch = batches.step(0, [slice(40)])[0][0]
    images = batch.inputs.images._replace(patches=change(batch.inputs.images.patches))
    batch = batch._replace(inputs=batch.inputs._replace(images=images))
    return pretraining_losses(tiny_model(Heads(mlm=True, itm=True)), batch, 0.1), batch


def test_no_mlm_drops_its_pass_and_leaves_matching_as_it_is(batches):
    usual, usual_batch = losses(batches(0.3))
    without, no_mlm_batch = losses(batches(0.0))
    assert len(usual_batch.inputs.pairs.starts) == 80
    assert len(no_mlm_batch.inputs.pairs.starts) == 40
    assert without["mlm"] == 0
    torch.testing.assert_close(without["loss"], usual["loss"] - usual["mlm"])


def test_mlm_without_the_image_cannot_see_it_and_matching_still_does(batches):
    blind = batches(0.3, mlm_image=False)
    usual = losses(batches(0.3))[0]
    seen = losses(blind)[0]
    negative = losses(blind, lambda patches: 255 - patches)[0]
    assert seen["mlm"] == negative["mlm"]
    assert seen["mlm"] != usual["mlm"]
    assert seen["itm"] != negative["itm"]
    torch.testing.assert_close(seen["itm"], usual["itm"])


def test_a_schedule_moves_the_rate_from_the_grid_s_to_the_final_one(batches):
    counts = [batches(1.0, final_rate=0.0).step(n, [slice(40)])[1] for n in range(5)]
    rates = [count["selected"] / count["maskable"] for count in counts]
    assert rates[0] == 1
    assert rates[-1] == 0
    assert rates == pytest.approx([1, 0.75, 0.5, 0.25, 0], abs=0.06)


def test_a_variant_is_the_run_that_a_study_with_its_settings_makes(tmp_path):
    change = "{pretrain: {corruption: {mask: 1, random: 0, keep: 0}}, text: {max_tokens: 20}}"
    grid = "grid: {strategies: [pmi, pmi+mine, pmi+no_image, no_mlm], rates: [0.15, 0.6]}"
    plan = plan_of(tmp_path, f"variants: {{mine: {change}}}\n{grid}")
    found = parents(plan)
    assert len(found) == len({run.name for run in found.values()}) == 7
    assert not found["pmi+no_image-0.6"].settings.mlm_image
    assert "configs/no_mlm-0" in plan.slices
    plan.freeze(tmp_path / "frozen.json")
    assert Plan.thaw(tmp_path / "frozen.json").runs == plan.runs
    alone = plan_of(tmp_path, change[1:-1].replace("}}, ", "}}\n"))
    assert {run.name for run in alone.runs} < {run.name for run in plan.runs}


def test_a_sweep_runs_every_combination_beside_the_study_s_own_values(tmp_path):
    sweep = "sweep: {pretrain.lr: [5.0e-3, 0.01], model.layers: [2, 4]}"
    plan = plan_of(tmp_path, f"grid: {{{sweep}}}")
    assert {name: (r.settings.lr, r.model.layers) for name, r in parents(plan).items()} == {
        "pmi-0.15": (0.005, 2),
        "pmi+pretrain.lr=0.005+model.layers=4-0.15": (0.005, 4),
        "pmi+pretrain.lr=0.01+model.layers=2-0.15": (0.01, 2),
        "pmi+pretrain.lr=0.01+model.layers=4-0.15": (0.01, 4),
    }
    costs = [
        maskmill("plan", write_study(tmp_path, text), "--results", tmp_path, "--json").json["eflop"]
        for text in ("", "model: {layers: 4}", "grid: {sweep: {model.layers: [4]}}")
    ]
    assert costs[2] / (costs[0] + costs[1]) == pytest.approx(1)


def test_a_sweep_of_finetuning_pretrains_once(tmp_path):
    plan = plan_of(tmp_path, "grid: {sweep: {tasks.pairs.lr: [0.1, 0.2]}}")
    assert len(plan.runs) == len(plan_of(tmp_path, "").runs) + 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("grid: {strategies: [pmi+noimage]}", r"grid.strategies\[0\].*Did you mean 'no_image'"),
        ("grid: {sweep: {pretrain.lrr: [1]}}", r"grid.sweep.pretrain.lrr: .*Did you mean 'lr'"),
        ("grid: {sweep: {model.heads: [5]}}", "grid.sweep.model.heads: 5 does not divide"),
        ("grid: {sweep: {compute.threads: [2]}}", "'compute' cannot be varied"),
        ("grid: {sweep: {pretrain.lr: []}}", "this is empty"),
        ("grid: {sweep: {pretrain.lr: 1}}", "not a list"),
        (
            "variants: {a: {pretrain: {final_rate: 15}}}\ngrid: {strategies: [pmi+a]}",
            "variants.a.pretrain.final_rate: .*Did you mean 0.15",
        ),
    ],
)
def test_faults_are_refused_with_their_place(tmp_path, text, expected):
    with pytest.raises(InputError, match=f"study.yaml, line 2: .*{expected}"):
        plan_of(tmp_path, text)


def test_a_variant_and_no_mlm_are_no_strategy_s_rivals():
    scores = planted.grid(planted.story)
    blind = planted.grid(lambda *cell: 0.5 * planted.story(*cell), seed=1)
    blind = blind.query("strategy == 'uniform'").assign(strategy="uniform+no_image")
    none = blind.query("rate == 0.15").assign(strategy="no_mlm", rate=0.0)
    more = pd.concat([scores, blind, none], ignore_index=True)
    pd.testing.assert_frame_equal(*map(analysis.competitiveness, (scores, more)))


def test_neighbours_as_wrong_images_need_no_other_image(batches):
    drawn = batches(0.3, neighbour_negatives=True).draw(0)
    true = drawn.images
    shown = matching_view(drawn, "first").images
    beside = true[np.arange(40) ^ 1]
    assert ((true == shown) == drawn.matches).all()
    assert (shown == beside)[~drawn.matches & (true != beside)].all()
