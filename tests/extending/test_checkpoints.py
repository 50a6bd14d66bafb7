"""Public checkpoints as baselines and as starting points, held to transformers' own results."""

import json
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import RETRIEVAL_ONLY, noise_image
from runs import build, column, plan_of, result, scores_of, train
from tiny_checkpoints import save_checkpoint

import maskmill
from maskmill.core.errors import InputError
from maskmill.data.store.reading import Store
from maskmill.models.clip.model import OwnLoss
from maskmill.planning.plan import Plan
from maskmill.study.recipes.specs import read_spec

KINDS = ("clip", "siglip", "vilt")
TEXTS = ["The red circle, left of a/the square.", "blue", "a  green TRIANGLE above the circle?"]
ZERO_SHOT = (
    "tasks: {pairs: null, questions: null, retrieval: {finetune: false, zero_shot: false}}\n"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a checkpoint of each kind, and their models and processors by kind."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, {kind: save_checkpoint(kind, folder / kind) for kind in KINDS}


@torch.inference_mode()
def their_scores(model, processor, images, texts):
    """Return (images, texts) from transformers alone: cosines, or ViLT's logits."""
    if model.config.model_type == "vilt":
        pairs = [processor(image, text, return_tensors="pt") for image in images for text in texts]
        return np.reshape([model(**pair).logits.item() for pair in pairs], (len(images), -1))
    padding = "max_length" if model.config.model_type == "siglip" else True
    inputs = processor(images=images, text=texts, padding=padding, return_tensors="pt")
    output = model(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    return (output.image_embeds @ output.text_embeds.T).numpy()


def run_all(folder, text):
    plan = build(plan_of(folder, text), fetch=True)
    train(*(plan.paths.folder(run) for run in plan.runs))
    return plan


def test_baselines_get_transformers_recalls_beside_a_small_model(saved, tmp_path):
    folder, models = saved
    listed = {f"public_{kind}": str(folder / kind) for kind in KINDS}
    grid = f"grid: {{strategies: [uniform], finetune_seeds: [0], baselines: {json.dumps(listed)}}}"
    plan = run_all(tmp_path, "tasks: {pairs: null, retrieval: {captions_per_image: null}}\n" + grid)
    scores = scores_of(plan)
    assert set(scores["strategy"]) == {"uniform", *listed}
    assert set(scores[scores["strategy"] != "uniform"]["task"]) == {
        "retrieval",
        "retrieval_zero_shot",
    }
    store = Store(plan.paths.folder(plan.data.stores["scenes"]))
    rows = store.rows(("test",))
    texts = store.values("text", rows)
    image_rows, own_image = np.unique(store.select(("test",)).images[:, 0], return_inverse=True)
    images = [store.decoded(row) for row in image_rows.tolist()]
    # An image is right for a text if it has that same caption.
    is_right = np.eye(len(images))[:, own_image] @ np.equal.outer(texts, texts) > 0
    for kind in KINDS:
        theirs = their_scores(*models[kind], images, texts)
        ranks = (theirs > np.where(is_right, theirs, -np.inf).max(axis=0)).sum(axis=0)
        ours = scores.query(f"strategy == 'public_{kind}' and task == 'retrieval'").set_index(
            "metric"
        )
        assert ours["rate"].isna().all() and ours["pretrain_seed"].isna().all()
        for k in (1, 5, 10):
            assert ours["value"][f"image_r{k}"] == pytest.approx(100 * np.mean(ranks < k)), kind
    for run in plan.runs:
        assert read_spec(plan.paths.folder(run), type(run)) == run
    plan.freeze(tmp_path / "frozen.json")
    assert Plan.thaw(tmp_path / "frozen.json").runs == plan.runs


@pytest.mark.parametrize("kind", KINDS)
def test_pretraining_goes_on_from_the_checkpoint(saved, tmp_path, kind):
    folder, models = saved
    text = f"model: {{checkpoint: {folder / kind}}}\npretrain: {{lr: 1.0e-9}}\n"
    plan = run_all(tmp_path, RETRIEVAL_ONLY + text + "grid: {strategies: [uniform]}")
    pretraining, finetuning = (plan.paths.folder(run) for run in plan.runs[:2])
    images = [noise_image(*size, seed) for seed, size in enumerate([(50, 37), (41, 64)])]
    theirs = their_scores(*models[kind], images, TEXTS)
    assert maskmill.load(pretraining).score(images, TEXTS) == pytest.approx(theirs, abs=2e-4)
    assert result(finetuning)["training"]["steps"] == 3
    assert not np.allclose(maskmill.load(finetuning).score(images, TEXTS), theirs, atol=2e-4)
    assert np.isfinite(column(pretraining, "loss")).all()


@pytest.mark.parametrize(
    ("kind", "unusual"),
    [
        ("vilt", {"size_divisor": 16}),
        ("clip", {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "resample": 2}),
    ],
)
def test_a_processors_own_settings_are_followed(tmp_path, kind, unusual):
    model, processor = save_checkpoint(kind, tmp_path / "own")
    vars(processor.image_processor).update(unusual)
    processor.save_pretrained(tmp_path / "own")
    # The second run adds projections to a ViLT, which its checkpoint lacks.
    text = (
        "model: {checkpoint: own}\npretrain: {lr: 1.0e-9, steps: 1}\n"
        "variants: {v: {pretrain: {objectives: {contrastive: 2}}}}\n"
        "grid: {strategies: [uniform, uniform+v]}"
    )
    plan = run_all(tmp_path, ZERO_SHOT + text)
    images = [noise_image(47, 32)]
    ours = maskmill.load(plan.paths.folder(plan.runs[0])).score(images, TEXTS)
    assert ours == pytest.approx(their_scores(model, processor, images, TEXTS), abs=2e-4)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_contrastive_loss_is_the_checkpoints_own(saved, kind):
    model, processor = saved[1][kind]
    images = [noise_image(32, 32, seed) for seed in range(3)]
    inputs = processor(images=images, text=TEXTS, padding=True, return_tensors="pt")
    output = model(inputs["input_ids"], inputs["pixel_values"], return_loss=True)
    ours = OwnLoss(SimpleNamespace(module=SimpleNamespace(towers=model, is_siglip=kind != "clip")))
    loss = ours.step_loss(output.image_embeds, output.text_embeds, torch.eye(3).bool())
    assert loss.item() == pytest.approx(output.loss.item(), rel=1e-5)


def test_a_checkpoints_content_names_its_runs_and_its_place_does_not(saved, tmp_path):
    def names(folder, more=""):
        text = f"{more}grid: {{strategies: [], baselines: {{mine: {folder}}}}}"
        return [run.name for run in plan_of(tmp_path, ZERO_SHOT + text).runs]

    moved = shutil.copytree(saved[0] / "clip", tmp_path / "moved")
    assert names(moved) == names(saved[0] / "clip")
    save_checkpoint("clip", moved, seed=1)
    assert names(moved) != names(saved[0] / "clip")


def test_a_config_gives_the_shape_and_a_wrong_one_is_refused_at_once(tmp_path):
    shape = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
    transformers.ViTConfig(**shape, intermediate_size=72, patch_size=8).save_pretrained(
        tmp_path / "vit"
    )
    model = plan_of(tmp_path, "model: {init: vit}").runs[0]
    assert (model.model.width, model.model.layers, model.model.heads) == (24, 3, 4)
    assert (model.model.mlp_ratio, model.images.patch) == (3, 8)
    varied = "variants: {v: {vilem: {image: {init: vit}}}}\ngrid: {strategies: [vilem+v]}\n"
    plan = plan_of(tmp_path, RETRIEVAL_ONLY + varied)
    assert plan.runs[0].family_settings["image"]["width"] == 24
    with pytest.raises(InputError, match=r"(?s)model.width: model.init makes this 24.*layers.* 3"):
        plan_of(tmp_path, "model: {init: vit, width: 32, layers: 2}")
    with pytest.raises(InputError, match=r"model\.width: model\.text_init makes this 128"):
        plan_of(tmp_path, "extends: flickr8k-small\nmodel: {width: 256}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {checkpoint: CLIP}\ntext: {max_tokens: 20}", "checkpoint makes this 77"),
        ("model: {checkpoint: CLIP}\nimages: {size: 64}", "checkpoint makes this 32"),
        ("model: {checkpoint: CLIP, width: 64}", "model.width: this has no effect"),
        ("model: {checkpoint: CLIP}\npretrain: {objectives: {mlm: 1}}", "mlm needs a model that"),
        (
            "model: {checkpoint: CLIP}\ngrid: {strategies: [no_mlm, span]}",
            "span would mask nothing",
        ),
        ("text: {tokenizer: CLIP}", "text.tokenizer: the tokenizer has no mask token"),
        ("model: {checkpoint: masked}", "masked has no weights"),
        ("model: {checkpoint: relu}", "cannot follow the hidden_act"),
        ("model: {checkpoint: CLIP}\npretrain: {freeze: [towers.logit_scale]}", "no parameter"),
        (
            "model: {checkpoint: CLIP}\npretrain: {freeze: [towers.vis*], image_lr_factor: 2}",
            "leaves image_lr_factor nothing",
        ),
        ("family: clip", "starts from a checkpoint"),
        ("model: {checkpoint: bert}", "this is a bert model. Name a ViLT, a CLIP or a SigLIP"),
        ("grid: {baselines: {span: CLIP}}", "an arm has such a name"),
        ("grid: {baselines: {mine: masked}}", "has no head that scores a pair"),
        ("grid: {baselines: {mine: no/such/folder}}", "neither a folder nor"),
    ],
)
def test_what_cannot_work_is_refused_when_the_study_is_read(saved, tmp_path, text, message):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    transformers.ViltConfig(architectures=["ViltForMaskedLM"]).save_pretrained(tmp_path / "masked")
    transformers.ViltConfig(hidden_act="relu").save_pretrained(tmp_path / "relu")
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, RETRIEVAL_ONLY + text.replace("CLIP", str(saved[0] / "clip")))


@pytest.mark.long
def test_siglip_has_transformers_recalls_on_photographs(real_data, hub_file, tmp_path):
    name = "google/siglip-base-patch16-224"
    hub_file(name, "model.safetensors")
    texts = zipfile.Path(real_data / "flickr8k/Flickr8k_text.zip")
    captions = dict(
        line.split("\t") for line in (texts / "Flickr8k.token.txt").read_text().splitlines()
    )
    files = (texts / "Flickr_8k.testImages.txt").read_text().split()[:200]
    rows = [(file, captions[f"{file}#0"], "test") for file in files]
    pd.DataFrame(rows, columns=["image", "caption", "split"]).to_csv(tmp_path / "a.csv")
    photos = real_data / "flickr8k/Flickr8k_Dataset.zip"
    plan = run_all(
        tmp_path,
        f"extends: null\ndatasets: {{photos: {{path: a.csv, images: {photos}}}}}\n"
        "tasks: {retrieval: {data: photos}}\n"
        f"grid: {{strategies: [], baselines: {{siglip: {name}}}}}",
    )
    scores = scores_of(plan).set_index("metric")["value"]
    recalls = [scores[f"{side}_r{k}"] for side in ("image", "text") for k in (1, 5, 10)]
    assert recalls == [86.0, 98.0, 100, 82.5, 98.0, 100]


def test_a_study_of_baselines_alone_is_not_asked_for_a_tokenizer(saved, tmp_path):
    text = ZERO_SHOT.replace("finetune:", "data: photos, finetune:")
    text += "datasets: {photos: {source: flickr8k}}\ntext: {tagger: en_core_web_sm}\n"
    text += f"grid: {{strategies: [], baselines: {{public: {saved[0] / 'clip'}}}}}"
    assert [cell.strategy for cell in plan_of(tmp_path, text).cells] == ["public"]
