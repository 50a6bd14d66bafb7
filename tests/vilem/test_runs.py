"""ViLEM through `maskmill train` and through the workflow, on a study that takes seconds."""

import shutil
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from helpers import STUDIES, Workspace, inherited, maskmill, noise_image, write_study
from runs import copy_of, curves, prepare, result, train
from safetensors.torch import load_file

import maskmill as package
from maskmill.analysis import load_scores
from maskmill.core.errors import InputError
from maskmill.models.vilem.momentum import WithMomentum
from maskmill.planning.plan import Plan
from maskmill.planning.pricing.work import Cost
from maskmill.study.loading import load_study
from maskmill.training import stopping

pytestmark = pytest.mark.usefixtures("tiny_bert")
ONE_ARM = """
vilem: {pretrain: {steps: 5, augment: true}}
tasks: {pairs: null, questions: null, retrieval: {zero_shot: false, vilem: {size: 48}}}
grid: {strategies: [vilem], finetune_seeds: [0]}
"""
ALL_TASKS = """
datasets:
  swaps: {source: scene_contrasts, sizes: {dev: 0, test: 4}}
  clips: {source: scene_clips, sizes: {dev: 0, test: 4}}
tasks:
  pairs: null
  questions: null
  retrieval: {zero_shot: false, rerank: {k: 3, by: vilem, compare: true}}
  swaps: {data: swaps}
  clips: {data: clips}
grid: {strategies: [vilem, uniform_edited], finetune_seeds: [0]}
notebooks: {vilem_tables: {}, vilem_examples: {}}
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, tiny_bert):
    return prepare(tmp_path_factory.mktemp("study"), ONE_ARM)


@pytest.fixture(scope="module")
def reference(prepared, tmp_path_factory):
    runs = copy_of(prepared, tmp_path_factory.mktemp("reference") / "results")
    train(*runs)
    return runs


@pytest.mark.slow
def test_two_processes_with_accumulation_meet_the_same_negatives(prepared, reference, tmp_path):
    runs = copy_of(prepared, tmp_path / "results")
    options = ["--devices=2", "--micro-batch=1", "--workers=1", "--accelerator=cpu"]
    subprocess.run([sys.executable, "-m", "maskmill", "train", *runs, *options], check=True)
    for run, one_process in zip(runs, reference, strict=True):
        for key in ("contrastive", "detection", "correction", "gradient_norm"):
            actual = [float(row[key]) for row in curves(run)]
            expected = [float(row[key]) for row in curves(one_process)]
            assert actual == pytest.approx(expected, rel=1e-3)
    assert result(runs[1])["scores"][0] == result(reference[1])["scores"][0]


def test_a_stopped_run_ends_with_the_same_bits_queue_and_momentum_included(
    prepared, reference, tmp_path
):
    run = copy_of(prepared, tmp_path / "results")[0]
    end_step = WithMomentum.end_step
    steps = []

    def stop_after_two(learner):
        end_step(learner)
        steps.append(learner)
        if len(steps) == 2:
            stopping.requested.set()

    with patch.object(WithMomentum, "end_step", stop_after_two):
        assert "stopped at step 3" in maskmill("train", run, "--accelerator=cpu").err
    train(run)
    assert result(run)["weights_sha256"] == result(reference[0])["weights_sha256"]


@pytest.mark.parametrize("arm", ["vilem", "span"])
def test_masks_take_the_place_of_edits_in_pretraining_and_finetuning(tmp_path, arm):
    text = ONE_ARM.replace("[vilem]", f"[{arm}]")
    text += "family: vilem\n" * (arm != "vilem")
    text += "pretrain: {objectives: {edit_detection: 0, mlm: 1}}"
    results, names = prepare(tmp_path, text)
    runs = [results / "runs" / name for name in names]
    train(*runs)
    for run in runs:
        assert float(curves(run)[0]["mlm"]) > 0
        assert "detection" not in curves(run)[0]
    assert "detection_ap" not in str(result(runs[1])["scores"])
    assert package.load(runs[1]).score([noise_image(40, 9, 0)], ["red"]).shape == (1, 1)


def test_the_baseline_has_neither_masks_nor_edits(tmp_path):
    text = ONE_ARM.replace("[vilem]", "[vilem_baseline]")
    runs = []
    for extra in ("", "pretrain: {objectives: {mlm: 1}}"):
        study = write_study(tmp_path, inherited(tmp_path, text + extra))
        runs.append(Plan.from_config({"study": study, "results": tmp_path}, STUDIES).runs)
    assert runs[0] == runs[1]


def test_mixed_precision_trains(prepared, reference, tmp_path):
    run = copy_of(prepared, tmp_path / "results")[0]
    train(run, "--precision=bf16-mixed")
    actual = float(curves(run)[0]["loss"])
    expected = float(curves(reference[0])[0]["loss"])
    assert actual != expected
    assert actual == pytest.approx(expected, rel=0.02)


def test_a_run_is_used_at_its_finetuned_size_and_is_not_exported(reference, tmp_path):
    positions = load_file(reference[1] / "weights.safetensors")["image_encoder.vit.pos_embed"]
    assert positions.shape[1] == 10  # [CLS] and 3 x 3 patches
    scores = package.load(reference[1]).score(
        [noise_image(40, 9, n) for n in range(3)], ["a ring", "red"]
    )
    assert scores.shape == (3, 2)
    assert len(np.unique(scores)) == 6
    assert np.abs(scores).max() <= 1
    assert "only a ViLT can be exported" in maskmill("export", reference[0], tmp_path / "out").err


def test_any_vilt_study_can_rerank_and_its_dual_encoder_is_not_scored(tmp_path):
    text = "tasks: {pairs: null, questions: null, retrieval: {rerank: {k: 2}, zero_shot: false}}"
    text += "\ngrid: {finetune_seeds: [0]}"
    results, names = prepare(tmp_path, text)
    train(*(results / "runs" / name for name in names), "--discard-finetuned")
    out = results / "study"
    maskmill("scores", out / "study.json", results / "runs", out / "scores.csv", "--whole-study")
    assert sum(name.startswith("vilem_baseline-0-p0") for name in names) == 2
    assert set(load_scores(out / "scores.csv")["strategy"]) == {"pmi"}
    assert "only reorders a dual encoder's best 2" in (out / "study.json").read_text()
    plan = Plan.from_config({"study": tmp_path / "study.yaml", "results": results}, STUDIES)
    stages = Cost(plan).stages(lambda run, work: 3600)
    # The dual encoder's two runs are paid for, though they are not scored.
    assert {name: row["gpu_hours"] for name, row in stages.items()} == {
        "pretraining": 2,
        "retrieval": 2,
    }


@pytest.mark.slow
def test_the_workflow_goes_from_bert_to_the_report(tmp_path):
    workspace = Workspace(tmp_path)
    out = tmp_path / "results/study"
    write_study(tmp_path, ALL_TASKS)
    assert workspace.jobs(study="study.yaml").count("edits") == 1
    metrics = load_scores(out / "scores.csv").groupby(["strategy", "task"])["metric"].agg(set)
    assert metrics["vilem", "swaps"] == metrics["uniform_edited", "swaps"]
    assert metrics["uniform_edited", "swaps"] > {"group_score"}
    assert metrics["vilem", "retrieval"] - metrics["uniform_edited", "retrieval"] == {
        "r_sum",
        "detection_ap",
        "detection_ap_shuffled",
    }
    assert "video_medr" in metrics["vilem", "clips"]
    assert len(metrics) == 5
    table = pd.read_csv(out / "tables/vilem_table2.csv")
    assert table["source"].str[:4].tolist() == ["ours"] * 3 + ["publ"] * 3
    assert "a stand-in for ALBEF" in (out / "report.html").read_text()
    shutil.rmtree(tmp_path / "results/cache")
    assert workspace.jobs(study="study.yaml") == []


@pytest.mark.slow
def test_the_supplement_s_study_plans(tmp_path):
    plan = Plan.from_config({"study": "vilem-paper", "results": tmp_path}, STUDIES)
    labels = [run.label for run in plan.runs]
    arms = [
        *(f"vilem-{rate}" for rate in (0.15, 0.3, 0.45, 0.8)),
        "vilem_baseline-0",
        "vilem_baseline_more_data-0",
    ]
    arms += [f"vilem_{arm}-0.15" for arm in ("no_function_words", "no_synonyms", "more_data")]
    pretraining = [label for label in labels if label.startswith("vilem") and label.endswith("p0")]
    assert sorted(pretraining) == sorted(f"{arm}-p0" for arm in arms)
    printed = Workspace(tmp_path).snakemake("--dry-run", study="vilem-paper").stdout
    assert "cc12m" in printed
    assert "rule edits:" in printed
    assert "nlvr2" not in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vilem: null", "needs this section"),
        ("vilem: {image: {frozen: true}}", "a frozen encoder without `init` would stay random"),
        ("vilem: {image: {size: 40}}", "Use 32"),
        ("vilem: {text: {heads: 5}}", "Use 4"),
        ("vilem: {fusion_layers: 3}", "has 2 layers"),
        ("vilem: {pretrain: {micro_batch: 3}}", "2 or 4"),
        ("vilem: {momentun: 0.9}", "Did you mean 'momentum'"),
        ("grid: {strategies: [vilem_more_data]}", "Name that data"),
        ("tasks: {pairs: {rerank: {k: 2}}}", "this is for retrieval"),
        ("grid: {strategies: [vilem]}", "no model in the grid takes questions"),
    ],
)
def test_a_faulty_study_is_refused(tmp_path, text, message):
    write_study(tmp_path, "grid: {strategies: [vilem, span]}", "base")
    (tmp_path / "a.yaml").write_text(f"extends: base\n{text}")
    with pytest.raises(InputError, match=message):
        load_study(tmp_path / "a.yaml", STUDIES)
