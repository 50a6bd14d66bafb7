"""`pretrain.objectives`: the built-in objectives and a user's, on ViLT and ViLEM."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import RETRIEVAL_ONLY, SCENE_IMAGES, TINY, maskmill, noise_image, tiny_model
from runs import (
    build,
    column,
    copy_examples,
    plan_of,
    result,
    scores_of,
    train,
    trained,
)
from torch.nn import functional as F

import maskmill as package
from maskmill.core.errors import InputError
from maskmill.core.plugins import resolve
from maskmill.core.settings import TrainSettings
from maskmill.data.images.patches import to_patches
from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads
from maskmill.models.packing import (
    pack_images,
    pack_pairs,
    pack_texts,
    pad_images,
    pad_texts,
    patch_counts,
)
from maskmill.objectives.contrastive import Contrastive
from maskmill.objectives.registry import OBJECTIVES, declared_needs
from maskmill.training.batches import Batches
from maskmill.training.learner import Learner

ALL = (
    RETRIEVAL_ONLY
    + "grid: {strategies: [uniform], finetune_seeds: [0]}\n"
    + "pretrain: {batch_size: 12, objectives: "
    + "{contrastive: 0.5, word_order:WordOrder: 2, sigmoid:Sigmoid: 0.1, itm: 3}}"
)
WEIGHTS = {"mlm": 1, "itm": 3, "alignment": 0.1, "contrastive": 0.5}
WEIGHTS |= {"word_order:WordOrder": 2, "sigmoid:Sigmoid": 0.1}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return trained(copy_examples(tmp_path_factory.mktemp("study")), ALL)[1]


def test_each_objective_has_a_column_and_the_loss_is_their_weighted_sum(reference):
    total = sum(weight * np.array(column(reference[0], name)) for name, weight in WEIGHTS.items())
    assert column(reference[0], "loss") == pytest.approx(total, rel=1e-5)
    assert column(reference[0], "contrastive")[0] > 0.9 * np.log(12)


def test_cached_gradients_are_those_of_the_whole_batch_even_with_dropout(scene_stores):
    model = tiny_model(Heads(embed=True), replace(TINY, dropout=0.3))
    objectives = {"contrastive": Contrastive()}
    corpus = Corpus(scene_stores["scenes"], ["dev"], SCENE_IMAGES)
    batches = Batches([corpus], objectives, TrainSettings(12), 0)
    parts = batches.step(0, [slice(0, 6), slice(6, 12)])[0]
    learner = Learner(model, objectives, {"contrastive": 2})
    learner.begin_step(parts, [10, 20])
    actual = sum(learner.losses(part)["loss"] for part in parts)

    embedded = []
    for part, seed in zip(parts, (11, 21), strict=True):
        torch.manual_seed(seed)
        embedded.append((model.embed_images(part.images), model.embed_texts(part.texts)))
    images, texts = map(torch.cat, zip(*embedded, strict=True))
    same = (parts[0].step_images[:, None] == parts[0].step_images).float()
    assert same.sum() > 12
    logits = images @ texts.T / objectives["contrastive"].log_temperature.exp()
    expected = -(same / same.sum(1) * (logits.log_softmax(0) + logits.log_softmax(1))).sum() / 12
    weights = [p for name, p in learner.named_parameters() if "pooler" not in name]
    torch.testing.assert_close(actual, expected)
    actual_gradients = torch.autograd.grad(actual, weights)
    expected_gradients = torch.autograd.grad(expected, weights)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_vilt_embeds_a_text_or_an_image_alone_as_its_packed_pass_does():
    model = tiny_model(Heads(embed=True))
    ids = np.random.default_rng(0).integers(5, 40, (2, 9))
    lengths = np.array([9, 4])
    both = np.arange(2)
    zeros = np.zeros(2, int)
    images = [to_patches(noise_image(*size), SCENE_IMAGES) for size in ((32, 32), (90, 50))]
    text = model.text_tokens(pack_texts(ids, lengths))
    image = model.image_tokens(pack_images(images))

    texts_alone = pack_pairs(lengths, zeros, both, both, class_token=False)
    states = model.fuse_packed(text, image[:0], texts_alone, None).split(lengths.tolist())
    expected = model.text_projection(torch.stack([each.mean(0) for each in states]))
    torch.testing.assert_close(model.embed_texts(pad_texts(ids, lengths)), F.normalize(expected))

    images_alone = pack_pairs(zeros, patch_counts(images), both, both)
    states = model.fuse_packed(text[:0], image, images_alone, None).split(
        (patch_counts(images) + 1).tolist()
    )
    expected = model.image_projection(torch.stack([each.mean(0) for each in states]))
    torch.testing.assert_close(
        model.embed_images(pad_images(images, "patches")), F.normalize(expected)
    )


@torch.no_grad()
def test_vilt_s_attention_is_that_of_transformers(tmp_path):
    import transformers

    from maskmill.models.vilt.exporting import transformers_config, transformers_state

    model = tiny_model(Heads()).eval()
    ids = np.random.default_rng(0).integers(5, 40, (1, 7))
    config = transformers.ViltConfig(**transformers_config(model), attn_implementation="eager")
    oracle = transformers.ViltModel(config).eval()
    oracle.load_state_dict(
        {name.removeprefix("vilt."): tensor for name, tensor in transformers_state(model).items()}
    )
    image = noise_image(32, 32)
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    layers = oracle(torch.from_numpy(ids), pixel_values=pixels, output_attentions=True).attentions
    texts = pad_texts(ids, np.array([7]))
    images = pad_images([to_patches(image, SCENE_IMAGES)], "patches")
    torch.testing.assert_close(
        model.attention(texts, images), layers[-1][:, :, 0, :7].mean(1), atol=1e-4, rtol=0
    )


def test_trained_embeddings_score_until_the_model_is_finetuned_on_pairs(reference):
    assert [result(run)["scorer"] for run in reference[1:]] == ["joint", "dual"]
    cosines = package.load(reference[0]).score(
        [noise_image(40, 9, n) for n in range(3)], ["a ring", "red"]
    )
    assert cosines.shape == (3, 2)
    assert 0 < np.abs(cosines).max() <= 1


def test_vilt_learns_from_edits_and_is_finetuned_through_its_embeddings(tmp_path, tiny_bert):
    text = "tasks: {pairs: null, questions: null, retrieval: {scorer: dual, zero_shot: false}}\n"
    text += "pretrain: {steps: 40, objectives: {mlm: 0, itm: 0, alignment: 0, edit_detection: 1}}\n"
    plan, (parent, child) = trained(tmp_path, text + "grid: {finetune_seeds: [0]}")
    assert np.mean(column(parent, "correction")[-5:]) < column(parent, "correction")[0] - 0.3
    assert column(child, "contrastive") == column(child, "loss")
    assert "r_sum" in set(scores_of(plan)["metric"])


def test_a_user_s_loss_over_embeddings_trains_vilem(tmp_path):
    text = "pretrain: {objectives: {sigmoid:Sigmoid: 1}}\ngrid: {strategies: [vilem_baseline]}"
    plan = build(plan_of(copy_examples(tmp_path), RETRIEVAL_ONLY + text))
    run = plan.paths.folder(plan.runs[0])
    train(run, "--micro-batch=4")
    parts = np.add(column(run, "sigmoid:Sigmoid"), column(run, "contrastive"))
    assert column(run, "loss") == pytest.approx(parts)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("pretrain: {objectives: {alignment: 0}}", "pretrain: {alignment_weight: 0}"),
        ("pretrain: {objectives: {mlm: 1, contrastive: 0}}", ""),
        ("pretrain: {objectives: {mlm: 0}}", "grid: {strategies: [no_mlm]}"),
        ("family: vilem\ngrid: {strategies: [uniform]}", "grid: {strategies: [vilem]}"),
        (
            "family: vilem\npretrain: {objectives: {edit_detection: 0}}",
            "grid: {strategies: [vilem_baseline]}",
        ),
    ],
)
def test_two_ways_to_say_the_same_give_the_same_runs(tmp_path, one, other):
    assert (
        plan_of(tmp_path, RETRIEVAL_ONLY + one).runs
        == plan_of(tmp_path, RETRIEVAL_ONLY + other).runs
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pretrain: {objectives: {contrastiv: 1}}", "line 3.*Did you mean 'contrastive'"),
        ("pretrain: {objectives: {mlm: -1}}", "line 3.*greater than or equal to 0"),
        ("pretrain: {objectives: {mlm: 0, itm: 0, alignment: 0}}", "every objective is off"),
        ("pretrain: {objectives: {rarity:rare: 1}}", "rarity:rare is not an objective"),
        ("pretrain: {objectives: {sigmoid:sigmoid: 1}}", "Did you mean 'Sigmoid'"),
        ("pretrain: {objectives: {itm: 0}}", "pmi cannot be scored without finetuning.* itm"),
        (
            "family: vilem\npretrain: {objectives: {word_order:WordOrder: 1}}",
            "line 4.*needs a model that reads a text and an image together.*vilem does not",
        ),
        (
            "family: cross_attention:FAMILY\n"
            "pretrain: {objectives: {contrastive: 1, alignment: 1}}",
            "(?s)alignment needs .* each patch.*contrastive needs a model that embeds",
        ),
    ],
)
def test_an_objective_that_cannot_work_is_refused_with_the_reason(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        plan_of(copy_examples(tmp_path), RETRIEVAL_ONLY + text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seen.states)", "seen.stats)", "word_order.py, line 28: .* raised AttributeError"),
        ('"sum"', '"none"', "its loss returned shape .2,.. Return a tensor of one number"),
        ('View("order"', 'View("itm"', "has the name of a view of other pairs"),
        ("step.images, t", "step.images[:2], t", "needs `images` as a NumPy array with a row"),
        ("step.size", "step.sise", "line 24: word_order:WordOrder raised AttributeError"),
    ],
)
def test_a_fault_in_a_user_s_objective_is_reported_without_a_traceback(tmp_path, old, new, message):
    module = copy_examples(tmp_path) / "word_order.py"
    module.write_text(module.read_text().replace(old, new))
    text = "pretrain: {objectives: {word_order:WordOrder: 1}}\ngrid: {strategies: [span]}"
    plan = build(plan_of(tmp_path, RETRIEVAL_ONLY + text))
    outcome = maskmill("train", plan.paths.folder(plan.runs[0]), "--workers=1")
    assert outcome.code == 2
    assert re.search(message, outcome.err)
    assert "Traceback" not in outcome.err


def test_a_logged_value_may_not_take_the_name_of_another_objective(tmp_path):
    module = copy_examples(tmp_path) / "word_order.py"
    code = module.read_text().replace("return F.cross_entropy", "loss = F.cross_entropy")
    module.write_text(code + '        return {"loss": loss, "contrastive": loss}\n')
    objectives = "pretrain: {objectives: {word_order:WordOrder: 1, contrastive: 1}}"
    plan = build(plan_of(tmp_path, RETRIEVAL_ONLY + objectives + "\ngrid: {strategies: [span]}"))
    outcome = maskmill("train", plan.paths.folder(plan.runs[0]), "--workers=1")
    assert outcome.code == 2
    assert "curves.csv has a column 'contrastive' already" in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self, width", "self, hidden", "takes 'hidden', which maskmill does not supply"),
        ("def count", "def size", "It has no `count`"),
    ],
)
def test_a_fault_that_the_class_shows_is_reported_before_any_job(tmp_path, old, new, message):
    module = copy_examples(tmp_path) / "word_order.py"
    module.write_text(module.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, "pretrain: {objectives: {word_order:WordOrder: 1}}")


def test_an_objective_with_both_kinds_of_loss_is_refused(tmp_path):
    code = (copy_examples(tmp_path) / "word_order.py").read_text()
    (tmp_path / "word_order.py").write_text(code + "\n    def step_loss(self, *_):\n        pass\n")
    with pytest.raises(InputError, match="has both `loss` and `step_loss`"):
        plan_of(tmp_path, "pretrain: {objectives: {'word_order:WordOrder': 1}}")


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_built_in_loss_and_its_entry_agree_on_the_patches_that_it_reads(name):
    entry = OBJECTIVES[name]
    declared = declared_needs(resolve(entry.target))
    assert ("hidden_patches" in declared) == entry.needs.hidden_patches
    assert ("encode_patches" in declared) == ("encode_patches" in entry.needs.abilities)
