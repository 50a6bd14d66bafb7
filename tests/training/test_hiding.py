"""Image masking, `patch_reconstruction` and `masked_inputs`, from a batch to a whole study."""

import shutil
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import RETRIEVAL_ONLY, ROOT, TINY, noise_image, tiny_model
from runs import build, column, copy_examples, copy_of, plan_of, result, scores_of, train, trained
from tiny_checkpoints import save_checkpoint

from maskmill.core.errors import InputError
from maskmill.core.settings import (
    BackboneSettings,
    ImageMasking,
    ImageSettings,
    PretrainSettings,
    TextSettings,
)
from maskmill.data.images.backbone import Backbone
from maskmill.data.store.corpus import Corpus
from maskmill.masking.patches import cut
from maskmill.models.api import Heads
from maskmill.models.packing import pad_images, pad_texts
from maskmill.models.vilem.model import DualEncoder, VilemBlueprint
from maskmill.models.vilem.settings import EncoderSettings, ImageEncoderSettings, VilemSettings
from maskmill.models.weights import load_model
from maskmill.objectives.contrastive import Contrastive
from maskmill.objectives.itm import Matching
from maskmill.objectives.mlm import MaskedTokens
from maskmill.objectives.patch_reconstruction import PatchReconstruction
from maskmill.training.batches import Batches
from maskmill.training.corruption import Masking
from maskmill.training.learner import Learner

IMAGES = ImageSettings(32, 8)
HALF = ImageMasking("block", 0.5)


def batch_of(stores, objectives, form="patches", **settings):
    """Return a corpus, a step of six examples, and that step as one micro-batch."""
    corpus = Corpus(stores["scenes"], ["dev"], IMAGES, form=form)
    batches = Batches(
        [corpus], objectives, PretrainSettings(6, **settings), 0, Masking("span", 0.5)
    )
    return corpus, batches.draw(0), batches.step(0, [slice(6)])[0][0]


@pytest.mark.parametrize("form", ["patches", "squares"])
def test_the_visible_and_the_hidden_patches_make_up_the_image(scene_stores, form):
    objectives = {"patch_reconstruction": PatchReconstruction(16, 192)}
    corpus, step, batch = batch_of(scene_stores, objectives, form, image_masking=HALF)
    whole = np.array(corpus.images(step.images))
    visible = batch.images
    if form == "squares":
        whole = np.array([cut(square, 8) for square in whole])
        visible = visible._replace(values=visible.visible(torch.tensor(whole).flatten(1, 2))[0])
    rebuilt = np.full(whole.shape, -1)
    for part in (visible, batch.hidden):
        assert part.mask.shape == (6, 8)
        rows, columns = (3 * part.positions).round().long().numpy().transpose(2, 0, 1)
        rebuilt[np.arange(6)[:, None], rows, columns] = part.values
    np.testing.assert_array_equal(rebuilt, whole)
    assert batch.patch_counts.tolist() == [48, 96]


@torch.no_grad()
def test_every_objective_sees_only_the_visible_patches_in_their_places(scene_stores):
    objectives = {"mlm": MaskedTokens(), "itm": Matching(), "contrastive": Contrastive()}
    _, step, batch = batch_of(scene_stores, objectives, image_masking=HALF)
    pairs = batch.inputs.pairs
    assert pairs.occupied[:, pairs.text_width + 1 :].sum(dim=1).tolist() == [8] * 12
    # MLM's packed pairs give the states of the padded pass, which reads `positions`.
    model = tiny_model(Heads(), images=IMAGES)
    padded = model.fuse(pad_texts(step.corrupted, step.lengths), batch.images)
    packed = model(batch.inputs, pairs.starts[:6].clone())
    torch.testing.assert_close(packed, padded[:, 0], atol=1e-4, rtol=0)


@torch.no_grad()
def test_vilem_drops_patches_as_timm_does_and_ignores_the_padding():
    image = ImageEncoderSettings(None, 8, 2, 2, size=16, patch=4)
    settings = VilemSettings(image, EncoderSettings(None, 8, 2, 2), init_std=0.5)
    model = DualEncoder(VilemBlueprint(settings, TextSettings(), 9, True)).initialise(0).eval()
    random = np.random.default_rng(0)
    squares = list(random.integers(0, 256, (2, 16, 16, 3), np.uint8))
    kept = [random.random((4, 4)) < share for share in (0.3, 0.8)]
    both, alone = pad_images(squares, "squares", kept), pad_images(squares[:1], "squares", kept[:1])
    texts = pad_texts(np.ones((2, 3), int), np.array([3, 3]))

    def fused(images):
        states = model.encode_images(images.values, kept=images)
        return model.fuse_text(*(part[: len(states)] for part in texts), states, True, images)[0]

    torch.testing.assert_close(fused(both), fused(alone))
    vit = model.image_encoder.vit
    tokens = [0, *(1 + np.flatnonzero(kept[0]))]
    with vit.patch_drop.register_forward_hook(lambda _, __, x: x[:, tokens]):
        expected = vit.forward_features(alone.floats().permute(0, 3, 1, 2))[0]
    states = model.encode_patches(texts, both)[0, both.mask[0]]
    torch.testing.assert_close(states, expected[1:], atol=1e-4, rtol=0)
    embedding = model.project_images(expected[None])[0]
    torch.testing.assert_close(model.embed_images(both)[0], embedding, atol=1e-4, rtol=0)


def test_the_reconstruction_loss_is_the_error_on_standardised_hidden_patches(scene_stores):
    decoder = PatchReconstruction(TINY.width, 192)
    torch.nn.init.zeros_(decoder.values[1].weight)
    objectives = {"patch_reconstruction": decoder}
    *_, batch = batch_of(scene_stores, objectives, image_masking=ImageMasking("random", 0.3))
    learner = Learner(tiny_model(Heads(), images=IMAGES), objectives, {"patch_reconstruction": 1})
    errors = []
    for values, mask in zip(batch.hidden.values.numpy(), batch.hidden.mask.numpy(), strict=True):
        pixels = values[mask] / 127.5 - 1
        targets = (pixels.T - pixels.mean(axis=1)) / np.sqrt(pixels.var(axis=1) + 1e-6)
        errors.append(np.mean((targets.T - decoder.values[1].bias.detach().numpy()) ** 2))
    assert not batch.hidden.mask.all()
    assert learner.losses(batch)["loss"].item() == pytest.approx(np.mean(errors), rel=1e-3)


def test_a_batch_may_hide_no_patch_and_a_view_may_show_no_image(scene_stores):
    objectives = {"mlm": MaskedTokens(mlm_image=False), "decoder": PatchReconstruction(16, 192)}
    *_, batch = batch_of(scene_stores, objectives, image_masking=ImageMasking("block", 1e-9))
    model = tiny_model(Heads(mlm=True), images=IMAGES)
    losses = Learner(model, objectives, {"mlm": 1, "decoder": 1}).losses(batch)
    losses["loss"].backward()
    assert batch.patch_counts.tolist() == [0, 96]
    assert losses["decoder"] == 0
    assert all(p.grad.isfinite().all() for p in model.transformer.parameters())


@pytest.mark.parametrize("listed", ["itm", "contrastive"])
@torch.no_grad()
def test_only_the_listed_objectives_read_the_corrupted_caption(scene_stores, listed):
    objectives = {"itm": Matching(), "contrastive": Contrastive(), "other": Contrastive()}
    model = tiny_model(Heads(itm=True, embed=True), images=IMAGES)
    learner = Learner(model, objectives, dict.fromkeys(objectives, 1))
    _, step, batch = batch_of(scene_stores, objectives, masked_inputs=(listed,))
    clean = learner.losses(batch_of(scene_stores, objectives)[2])
    with patch.multiple(type(step), token_ids=step.corrupted, selected=step.selected):
        corrupted = learner.losses(batch_of(scene_stores, objectives)[2])
    for name in objectives:
        assert clean[name] != corrupted[name]
        expected = corrupted if name == listed else clean
        torch.testing.assert_close(learner.losses(batch)[name], expected[name])


def test_a_tokenizer_without_a_mask_token_drops_the_selected_tokens(scene_stores):
    objectives = {"contrastive": Contrastive()}
    with patch.object(scene_stores["scenes"].tokenizer, "mask_id", None):
        _, step, batch = batch_of(scene_stores, objectives, masked_inputs=("contrastive",))
    texts = batch.texts_for("contrastive")
    assert step.selected.any(axis=1).all()
    for n, length in enumerate(step.lengths):
        left = step.token_ids[n, :length][~step.selected[n, :length]]
        assert texts.ids[n, texts.mask[n]].tolist() == left.tolist()


TOWERS = """
from torch import nn
from maskmill.models.api import Family

class Towers(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.width = 8
        self.words = nn.Embedding(setup.vocabulary, 8)
        self.patches = nn.Linear(setup.patch_width, 8)
    def embed_texts(self, texts):
        return (self.words(texts.ids) * texts.mask[:, :, None]).sum(1)
    def encode_patches(self, images):
        return self.patches(images.floats()).tanh()
    def embed_images(self, images):
        return (self.encode_patches(images) * images.mask[:, :, None]).sum(1)

PATCHES = Family(Towers, {"contrastive": 1})
SQUARES = Family(Towers, {"contrastive": 1}, image_form="squares")

def left(patches, rate, draws):
    hidden = patches[..., 0] < 0
    hidden[:, :, 0] = draws.uniform("left", patches.shape[1]) < 2 * rate
    return hidden
"""
STUDY = """
tasks: {pairs: null, questions: null, retrieval: {finetune: false, zero_shot: false, vilem: null}}
images: {patch: 8}
model: {dropout: 0}
vilem: {dropout: 0, image: {patch: 8}}
pretrain:
  image_masking: {strategy: block, rate: 0.4}
  masked_inputs: [contrastive]
  objectives: {contrastive: 1, patch_reconstruction: 1}
variants:
  own:
    family: towers:PATCHES
    pretrain:
      image_masking: {strategy: towers:left, rate: 0.5}
      objectives: {patch_reconstruction: 0, copied:PatchReconstruction: 1}
  masks: {family: vilem, pretrain: {objectives: {edit_detection: 0}}}
  more:  # The model's attention is computed for 32 captions at a time.
    pretrain:
      steps: 2
      batch_size: 40
      masked_inputs: [itm, sigmoid:Sigmoid]
      objectives: {word_order:WordOrder: 2, sigmoid:Sigmoid: 0.1}
grid: {strategies: [attention:attended+more, span+own, span+masks], finetune_seeds: [0]}
"""


def with_plugins(folder):
    (folder / "towers.py").write_text(TOWERS)
    built_in = ROOT / "src/maskmill/objectives/patch_reconstruction.py"
    (folder / "copied.py").write_text(built_in.read_text())
    return copy_examples(folder)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The study's plan, a copy of its results before training, and its runs."""
    folder = with_plugins(tmp_path_factory.mktemp("study"))
    plan = build(plan_of(folder, STUDY))
    untrained = shutil.copytree(plan.paths.results, folder / "untrained")
    runs = [plan.paths.folder(run) for run in plan.runs]
    train(*runs)
    return plan, (untrained, [run.name for run in runs]), runs


def assert_same_results(runs, expected_runs):
    for run, expected in zip(runs, expected_runs, strict=True):
        if "scores" in result(expected):
            assert result(run)["scores"] == result(expected)["scores"]
            continue
        for name in ("realised_image_rate", "realised_rate"):
            assert column(run, name) == column(expected, name)
        for name in ("loss", "gradient_norm", "contrastive"):
            assert column(run, name) == pytest.approx(column(expected, name), rel=1e-3)


def test_the_real_image_rate_reaches_the_scores(reference):
    rates = scores_of(reference[0]).groupby("strategy")["realised_image_rate"].mean()
    expected = {
        "attention:attended+more": 0.4,
        "span+masks": 0.4,
        "span+own": 0.25,
    }  # one column of four
    assert rates.to_dict() == pytest.approx(expected, abs=0.02)


def test_micro_batches_and_workers_change_nothing(reference, tmp_path):
    runs = copy_of(reference[1], tmp_path / "results")
    train(*runs, "--micro-batch=4", "--workers=2")
    assert_same_results(runs, reference[2])


@pytest.mark.slow
def test_ranks_change_nothing(reference, tmp_path):
    runs = copy_of(reference[1], tmp_path / "results")
    options = ["--devices=2", "--micro-batch=4", "--accelerator=cpu"]
    subprocess.run([sys.executable, "-m", "maskmill", "train", *runs, *options], check=True)
    assert_same_results(runs, reference[2])


CHECKPOINT = """
tasks: {pairs: null, questions: null, retrieval: {finetune: false, zero_shot: false, vilem: null}}
model: {checkpoint: saved}
pretrain:
  steps: 2
  image_masking: {strategy: block, rate: 0.4}
  masked_inputs: [contrastive]
  objectives: {patch_reconstruction: 1}
  freeze: [towers.text_model.embeddings]
grid: {strategies: [whole_word], finetune_seeds: [0]}
"""


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_public_checkpoint_trains_on_what_is_left_and_sees_no_hidden_pixel(tmp_path, kind):
    save_checkpoint(kind, tmp_path / "saved")
    _, (run, _) = trained(tmp_path, CHECKPOINT, "--micro-batch=4", fetch=True)
    assert result(run)["training"]["realised_image_rate"] == pytest.approx(0.4, abs=0.03)
    assert min(column(run, "realised_rate") + column(run, "patch_reconstruction")) > 0

    model = load_model(run / "weights.safetensors")[0].eval()
    random = np.random.default_rng(0)
    squares = list(random.integers(0, 256, (2, 32, 32, 3), np.uint8))
    kept = [random.random((4, 4)) < share for share in (0.3, 0.8)]
    blanked = squares[0] * kept[0].repeat(8, axis=0).repeat(8, axis=1)[:, :, None]
    beside_another = model.embed_images(pad_images(squares, "squares", kept))[:1]
    alone = model.embed_images(pad_images([blanked], "squares", kept[:1]))
    torch.testing.assert_close(beside_another, alone)
    assert not torch.allclose(alone, model.embed_images(pad_images([blanked], "squares")))
    with pytest.raises(InputError, match="has no mask token"):
        plan_of(tmp_path, CHECKPOINT.replace("whole_word", "span_edited"))


def test_a_cell_of_a_backbone_with_crops_sees_only_its_own_part(tmp_path):
    import timm

    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    image = noise_image(50, 40)
    painted = image.copy()
    painted.paste("red", (25, 0, 50, 20))
    for crops, expected in ((True, [[False, True], [False, False]]), (False, [[True, True]] * 2)):
        backbone = Backbone(BackboneSettings(str(tmp_path), 64, 2, crops))
        before, after = backbone.features([image, painted])
        assert (before != after).any(axis=2).tolist() == expected


def parents(folder, text):
    return {cell.strategy: cell.recipe.parent for cell in plan_of(folder, text).cells}


def test_a_sweep_varies_strategy_and_rate_and_a_user_s_code_is_in_the_name(tmp_path):
    sweep = "pretrain.image_masking.strategy: [block, towers:left]"
    sweep += ", pretrain.image_masking.rate: [0, 0.5]"
    text = f"{RETRIEVAL_ONLY}grid: {{sweep: {{{sweep}}}}}"
    before = {run.name for run in parents(with_plugins(tmp_path), text).values()}
    assert len(before) == 3  # The rate 0 is the plain arm.
    (tmp_path / "towers.py").write_text(TOWERS.replace("2 * rate", "rate"))
    assert len(before & {run.name for run in parents(tmp_path, text).values()}) == 2


HIDES = "pretrain: {image_masking: {rate: 0.5}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HIDES + "family: towers:SQUARES", "line 3.*takes whole squares"),
        (HIDES + "images: {backbone: {name: a/b}}", "has seen the whole image.*crops"),
        (HIDES + "family: vilem\nvilem: {image: {frozen: true, init: a/b}}", "has seen each whole"),
        (HIDES + "images: {patch: 32}", "a single patch"),
        ("pretrain: {image_masking: {strategy: blocks}}", "Did you mean 'block'"),
        ("pretrain: {image_masking: {strategy: towers:Towers}}", r"function\(patches, rate, draws"),
        ("pretrain: {image_masking: {rate: 75}}", "Did you mean 0.75"),
        ("pretrain: {image_masking: {strategy: block, rate: 0}}", "no effect.*the rate is 0"),
        ("pretrain: {objectives: {patch_reconstruction: 1}}", "Set pretrain.image_masking"),
        (
            "family: cross_attention:FAMILY\npretrain: {objectives: {patch_reconstruction: 1}}",
            "needs a model that gives its patches' states",
        ),
        ("pretrain: {masked_inputs: [contrastive]}", "not trained with 'contrastive'"),
        ("pretrain: {masked_inputs: [mlm]}", "always reads the corrupted caption"),
        ("pretrain: {masked_inputs: [itm]}\ngrid: {strategies: [no_mlm]}", "no word is selected"),
        (
            "pretrain: {masked_inputs: [contrastive], objectives: {edit_detection: 0}}\n"
            "grid: {strategies: [vilem_no_synonyms]}",
            "no objective edits",
        ),
    ],
)
def test_what_cannot_work_is_refused_when_the_study_is_read(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        plan_of(with_plugins(tmp_path), RETRIEVAL_ONLY + text)
