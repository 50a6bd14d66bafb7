"""The shipped studies for real data run on stand-in files, with fewer steps and smaller grids."""

import json
import shutil

import pytest
import stand_ins
import torch
from helpers import FEW_NOTEBOOKS, Workspace, maskmill, noise_image
from safetensors import safe_open

from maskmill import load
from maskmill.analysis import load_scores
from maskmill.models.base import HEAD_MODULES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bert", "spacy_model")]

# The stand-ins lack the published checksums. They all lie in the data folder, so none is fetched.
UNCHECKED = dict.fromkeys(("http://", "https://"), "https://mirror.invalid/#unchecked")
FLICKR8K = """
extends: flickr8k
pretrain: {steps: 2, batch_size: 4}
tasks:
  retrieval: {steps: 2, batch_size: 2}
  blind: {data: flickr8k, steps: 2, batch_size: 2, text_only: true}
grid: {strategies: [noun_verb], rates: [0.15], finetune_seeds: [0]}
"""
PAPER = """
extends: paper
datasets:
  vqa2: {sizes: {holdout: 1}, jobs: 1}
  sbu: &cut {min_coverage: 0, jobs: 1}
  cc3m: *cut
  coco: &alone {jobs: 1}
  visual_genome: *alone
  flickr30k: *alone
  nlvr2: *alone
pretrain: {steps: 2, batch_size: 2, devices: 1}
tasks:
  vqa: {steps: 2, batch_size: 1, min_answer_count: 1}
  nlvr2: {steps: 2, batch_size: 1}
  flickr30k: {steps: 2, batch_size: 1, negatives: 1}
  coco: {steps: 2, batch_size: 1, negatives: 1}
pmi: {keep_fraction: 0.5}
grid: {strategies: [pmi], rates: [0.6], finetune_seeds: [0]}
compute: {accelerator: cpu, devices: 1, workers: 0, micro_batch: 128, group_finetunes: true}
"""
VILEM = """
extends: vilem-paper
datasets:
  <<: {visual_genome: null, sbu: null, cc3m: null, cc12m: null}
  coco: {jobs: 1}
  flickr30k: {jobs: 1}
  msrvtt: {jobs: 1, max_rejected: 0.5}
pretrain: {data: [coco]}
vilem:
  image: {init: google/vit-base-patch16-224}
  more_data: []
  pretrain: {steps: 2, batch_size: 2, devices: 1}
tasks: {flickr30k: null, coco: {zero_shot: false, rerank: null, vilem: {steps: 2, batch_size: 1}}}
grid: {strategies: [vilem], rates: [0.8], include: []}
compute: {accelerator: cpu, devices: 1, workers: 0, group_finetunes: true}
"""


@pytest.mark.long
def test_vilem_at_full_size_takes_steps_from_real_encoders(tmp_path, hub_file):
    source = hub_file("google/vit-base-patch16-224", "model.safetensors")
    hub_file("google-bert/bert-base-uncased", "model.safetensors")
    for make in (stand_ins.paper, stand_ins.winoground, stand_ins.msrvtt):
        make(tmp_path / "data")
    (tmp_path / "cut.yaml").write_text(VILEM)
    Workspace(tmp_path).snakemake("results/cut/scores.csv", study="cut.yaml", mirrors=UNCHECKED)
    scores = load_scores(tmp_path / "results/cut/scores.csv").groupby("task").first()
    assert set(scores.index) == {"coco", "winoground", "msrvtt"}
    with safe_open(source, "pt") as file:
        before = file.get_tensor("vit.encoder.layer.0.output.dense.weight")
    for run, patches in (("pretrain_run", 16**2), ("run", 24**2)):
        folder = tmp_path / "results/runs" / scores.loc["coco", run]
        with safe_open(folder / "weights.safetensors", "pt") as file:
            assert file.get_tensor("image_encoder.vit.pos_embed").shape == (1, 1 + patches, 768)
            after = file.get_tensor("image_encoder.vit.blocks.0.mlp.fc2.weight")
        assert 1e-6 < torch.median((after - before).abs()) < 1e-3
        before = after
    shutil.rmtree(tmp_path / "results")  # pytest keeps its folders, and this one is large.


def test_flickr8k_runs_on_a_user_s_own_zips_and_says_what_it_did(tmp_path, hub_file):
    hub_file("timm/resnet18.a1_in1k", "model.safetensors")
    space = Workspace(tmp_path)
    stand_ins.flickr8k(tmp_path / "mine")
    (tmp_path / "cut.yaml").write_text(
        FLICKR8K + FEW_NOTEBOOKS + "compute: {group_finetunes: false}"
    )
    space.snakemake(study="cut.yaml", mirrors=UNCHECKED, data="mine")
    assert len(list((tmp_path / "mine").iterdir())) == 2
    report = (tmp_path / "results/cut/report.html").read_text()
    assert "Frozen backbone" in report
    assert "Not the published files" in report

    runs = load_scores(tmp_path / "results/cut/scores.csv").groupby("task")["run"].first()
    images = [noise_image(50, 70), noise_image(90, 40, 1)]
    seeing, blind = (
        load(tmp_path / "results/runs" / runs[t]).score(images, "a dog")
        for t in ("retrieval", "blind")
    )
    assert seeing[0] != seeing[1]
    assert blind[0] == blind[1]

    stand_ins.flickr8k(tmp_path / "mine", **{"0": None})
    done = space.snakemake(study="cut.yaml", mirrors=UNCHECKED, data="mine", check=False)
    assert done.returncode == 2
    assert "`revision: 2`" in done.stdout


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("{init: null, width: 24, layers: 1, heads: 2}", 818_760),
        pytest.param("{init: null}", 111_595_008, marks=pytest.mark.long),
    ],
    ids=["narrow", "full size"],
)
def test_the_paper_s_study_takes_steps_in_pretraining_and_all_four_tasks(
    tmp_path, model, parameters
):
    space = Workspace(tmp_path)
    runs = tmp_path / "results/runs"
    stand_ins.paper(tmp_path / "data")
    (tmp_path / "cut.yaml").write_text(f"{PAPER}model: {model}")
    space.snakemake("results/cut/scores.csv", study="cut.yaml", mirrors=UNCHECKED)

    scores = load_scores(tmp_path / "results/cut/scores.csv")
    assert set(zip(scores["task"], scores["split"], strict=True)) == {
        ("vqa", "holdout"),
        ("nlvr2", "test1"),
        *(
            (task + suffix, "test")
            for task in ("flickr30k", "coco")
            for suffix in ("", "_zero_shot")
        ),
    }
    finetuned = scores.dropna(subset="finetune_seed").groupby("task")["run"].first()
    with safe_open(runs / scores["pretrain_run"][0] / "weights.safetensors", "pt") as file:
        names = [name for name in file.offset_keys() if not name.startswith(HEAD_MODULES)]
        assert sum(file.get_tensor(name).numel() for name in names) == parameters
        first_layer = file.get_tensor("transformer.patch_embed.proj.weight")
    for run in finetuned:
        with safe_open(runs / run / "weights.safetensors", "pt") as file:
            moved = file.get_tensor("transformer.patch_embed.proj.weight") - first_layer
        assert 5e-5 < torch.median(moved.abs()) < 1e-3

    vqa = runs / finetuned["vqa"]
    (submitted,) = json.loads((vqa / "predictions-test.json").read_text())
    assert submitted in ({"question_id": 16, "answer": answer} for answer in ("dog", "hat"))
    assert maskmill("enter", vqa, "--split", "holdout", "--value", 50).code == 2
    assert maskmill("enter", vqa, "--split", "test-dev", "--value", 61.5).code == 0
    assert space.jobs("results/cut/scores.csv", study="cut.yaml", mirrors=UNCHECKED) == ["scores"]
    scores = load_scores(tmp_path / "results/cut/scores.csv")
    entered = scores[scores["split"] == "test-dev"]
    assert entered[["task", "value"]].to_numpy().tolist() == [["vqa", 61.5]]
    # pytest keeps its folders, and these files are large.
    for weights in runs.glob("*/weights.safetensors"):
        weights.unlink()
