import json
from collections import Counter

import pytest
from helpers import RETRIEVAL_ONLY, STUDIES, inherited, write_study

from maskmill.core.errors import InputError
from maskmill.core.files import read_json
from maskmill.core.settings import plain
from maskmill.planning.manifests import study_manifest
from maskmill.planning.plan import Plan
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.recipes.specs import read_spec, write_spec

BOTH = "grid: {strategies: [uniform, pmi]}\n"


def plan_of(tmp_path, text):
    study = write_study(tmp_path, inherited(tmp_path, BOTH + text))
    return Plan.from_config({"study": study, "results": tmp_path}, STUDIES)


def renamed(tmp_path, text):
    """Return the labels of the runs that `text` gives new names."""
    before = {run.name for run in plan_of(tmp_path, "").runs}
    return {run.label for run in plan_of(tmp_path, text).runs if run.name not in before}


@pytest.mark.parametrize(
    "text",
    [
        "title: Another\nnote: A note",
        "compute: {devices: 2, micro_batch: 2, workers: 3, threads: 4, group_finetunes: false}",
        "tasks: {pairs: {micro_batch: 1, negatives: 3, min_answer_count: 2}}",
        "tasks: {pairs: {head_lr_factor: 1, train_splits: [train], text_only: false}}",
        "pretrain: {steps: 4, epochs: 99, corruption: {mask: 0.80}}",
        "datasets: {mine: {source: scenes, sizes: {test: 12, dev: 10, train: 40}}}\n"
        "pretrain: {data: [mine]}",
        "tasks: {pairs: null, mine: {data: pairs, steps: 3, batch_size: 4, lr: 0.002}}",
    ],
)
def test_what_cannot_change_a_result_renames_nothing(tmp_path, text):
    assert renamed(tmp_path, text) == set()


@pytest.mark.parametrize(
    "text",
    [
        "pretrain: {lr: 0.1}",
        "model: {dropout: 0.5}",
        "text: {max_tokens: 20}",
        "images: {size: 48}",
        "datasets: {scenes: {revision: 2}}",
    ],
)
def test_a_change_to_pretraining_renames_every_run(tmp_path, text):
    assert len(renamed(tmp_path, text)) == len(plan_of(tmp_path, "").runs)


def test_a_narrow_change_renames_only_what_it_reaches(tmp_path):
    assert {label[:3] for label in renamed(tmp_path, "pmi: {score: levine}")} == {"pmi"}
    assert {label.split("-")[3] for label in renamed(tmp_path, "tasks: {pairs: {lr: 1}}")} == {
        "scene_pairs"
    }


def test_released_names_do_not_change():
    """If this fails, users' finished runs would be trained again. See recipe_base.py."""
    found = {
        study: [run.name for run in Plan.from_config({"study": study}, STUDIES).runs[:2]]
        for study in ("demo", "flickr8k", "paper-v1")
    }
    assert found == {
        "demo": ["uniform-0.15-p0-78ee06cbcc", "uniform-0.15-p0-scenes-f0-d1df8c14f2"],
        "flickr8k": ["uniform-0.15-p0-a4251628e1", "uniform-0.15-p0-flickr8k-f0-2718d682ac"],
        "paper-v1": ["uniform-0.15-p0-914ceecd0b", "uniform-0.15-p0-vqa2-f0-9d25218a7c"],
    }


def test_the_paper_study_has_the_paper_s_grid_and_tables():
    plan = Plan.from_config({"study": "paper"}, STUDIES)
    study = plan.study
    finetuned = Counter(c.task for c in plan.cells if c.recipe.seed is not None)
    assert sum(isinstance(run, Pretraining) for run in plan.runs) == 25
    assert finetuned == dict.fromkeys(["vqa", "nlvr2", "flickr30k", "coco"], 75)
    batches = {name: (task.micro_batch, task.batch_size) for name, task in study.tasks.items()}
    assert batches == {
        "vqa": (128, 1024),
        "nlvr2": (32, 256),
        "flickr30k": (8, 1024),
        "coco": (8, 1024),
    }
    for task in study.tasks.values():
        assert task.augment
        assert task.total_steps(task.batch_size) == 10  # An epoch of one batch takes one step.
    assert study.pretrain.batch_size == 4096
    assert study.pretrain.warmup * study.pretrain.steps == 2500


def test_pretraining_seeds_and_matched_forms_are_axes(tmp_path):
    grid = "grid: {strategies: [span, span_matched], pretrain_seeds: [0, 7]}"
    study = write_study(tmp_path, grid + "\npretrain: {literal_rates: true}")
    runs = Plan.from_config({"study": study}, STUDIES).runs
    found = {(r.strategy, r.matched, r.seed) for r in runs if isinstance(r, Pretraining)}
    assert found == {("span", matched, seed) for matched in (False, True) for seed in (0, 7)}


@pytest.mark.parametrize("family", ["vilt", "vilem"])
@pytest.mark.parametrize("strategy", ["span", "noun_verb"])
def test_by_default_a_strategy_that_overshoots_is_the_run_of_its_matched_form(
    tmp_path, family, strategy
):
    def names(arm, more=""):
        text = f"{RETRIEVAL_ONLY}family: {family}\ngrid: {{strategies: [{arm}]}}\n{more}"
        study = write_study(tmp_path, text)
        return {run.name for run in Plan.from_config({"study": study}, STUDIES).runs}

    assert names(strategy) == names(f"{strategy}_matched")
    assert not names(strategy) & names(strategy, "pretrain: {literal_rates: true}")


def test_a_spec_reads_back_as_its_recipe_and_an_edited_one_is_refused(tmp_path):
    for recipe in plan_of(tmp_path, "").runs:
        folder = tmp_path / recipe.name
        write_spec(folder, recipe)
        assert read_spec(folder, Pretraining, FinetuneRecipe) == recipe
    spec = json.loads((folder / "spec.json").read_text())
    spec["recipe"]["seed"] = 99
    (folder / "spec.json").write_text(json.dumps(spec))
    with pytest.raises(InputError, match="edited"):
        read_spec(folder, FinetuneRecipe)
    (folder / "spec.json").write_text(json.dumps(spec | {"version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        read_json(folder / "spec.json", "spec")


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_study_can_list_its_runs_for_the_analysis(tmp_path, path):
    (tmp_path / "captions.csv").write_text("image,caption\n")  # for starter
    plan = Plan.from_config({"study": path, "results": tmp_path, "data": tmp_path}, STUDIES)
    assert len(study_manifest(plan)["runs"]) == len(plan.cells)


@pytest.mark.parametrize(("most", "is_renamed"), [(200, False), (6, False), (5, True)])
def test_capping_embedded_patches_renames_only_the_runs_that_it_changes(tmp_path, most, is_renamed):
    text = f"pretrain: {{max_patches: {most}, objectives: {{contrastive: 1}}}}"
    assert ("caps_embedded" in plain(plan_of(tmp_path, text).runs[0])) == is_renamed
