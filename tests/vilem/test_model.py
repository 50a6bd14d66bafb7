"""The encoders against their sources, and the losses against a plain restatement."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import noise_image
from torch.nn import functional as F

from maskmill.data.fetch import hub
from maskmill.data.images.squares import to_squares
from maskmill.errors import InputError
from maskmill.models.api import Images, Texts
from maskmill.models.measuring import count_flops
from maskmill.models.packing import Batch
from maskmill.models.vilem.build import new_model
from maskmill.models.vilem.cost import Flops, parameters
from maskmill.models.vilem.model import Blueprint, DualEncoder
from maskmill.models.vilem.momentum import WithMomentum
from maskmill.models.vilem.objectives import MomentumContrastive, TwoPathEditDetection
from maskmill.models.vilem.settings import EncoderSettings, ImageEncoderSettings, VilemSettings
from maskmill.settings import DualTraining, TextSettings
from maskmill.training.learner import Learner
from maskmill.training.optimiser import lr_factor, make_optimiser

SMALL = VilemSettings(
    ImageEncoderSettings(None, 12, 3, 2, 2, size=16, patch=8),
    EncoderSettings(None, 16, 4, 2, 2),
    embedding=8,
    dropout=0.0,
    init_std=0.3,
    momentum=0.9,
    queue=6,
)


def small(edits=True, seed=0, **changed):
    return DualEncoder(Blueprint(replace(SMALL, **changed), TextSettings(), 30, edits)).initialise(
        seed
    )


def batch_of(step, images=(0, 1, 1, 3), edits=((0, 1), (2, 1), (2, 2))):
    generator = torch.Generator().manual_seed(step)
    ids, lengths = (
        torch.randint(5, 29, (4, 6), generator=generator),
        torch.tensor([[6], [3], [5], [6]]),
    )
    edited, columns = ids.clone(), torch.arange(6)
    for place in edits:
        edited[place] = 29
    pixels = torch.randint(256, (4, 16, 16, 3), generator=generator, dtype=torch.uint8)
    words, changed = (
        m.flatten().nonzero()[:, 0]
        for m in ((columns > 0) & (columns < lengths - 1), edited != ids)
    )
    arrays = {"edit_detection": {"ids": edited, "words": words, "edits": changed}}
    counts = {"contrastive": 8, "edit_detection": len(edits)}
    given = Texts(ids, columns < lengths), Images(pixels, None, None)
    return Batch(step, 0, 4, None, None, {}, *given, arrays, torch.tensor(images), counts)


def embed(model, batch):
    return model.embed_images(batch.images), model.embed_texts(batch.texts)


def loss_of(learner, batch):
    objectives = {"contrastive": MomentumContrastive()}
    if learner.online.blueprint.edits:
        objectives["edit_detection"] = TwoPathEditDetection()
    return Learner(learner, objectives, dict.fromkeys(objectives, 1)).losses(batch)["loss"]


def test_fusion_layers_read_evenly_spaced_blocks():
    assert (VilemSettings().depths, SMALL.depths) == ((2, 4, 6, 8, 10, 12), (2, 3))
    assert [lr_factor(n, 10, 0.2, "cosine") for n in (0, 2, 4, 6)] == pytest.approx(
        [0, 1, 0.8536, 0.5], abs=1e-4
    )


@pytest.mark.parametrize("finetuning", [False, True])
def test_the_losses_and_their_gradients_are_those_written_out(finetuning):
    learner, queued = WithMomentum(small(), examples=20, batch_size=4, finetuning=finetuning), []
    learner.momentum.load_state_dict(small(seed=1).state_dict())
    fast, slow, before = learner.online, learner.momentum, copy.deepcopy(learner.momentum)
    for step in (0, 1):  # Eight entries go through a queue of six.
        learner.begin_step([batch := batch_of(step)])
        queued += zip(*embed(slow, batch), batch.step_images, strict=True)
        learner.end_step()
    moved = torch.lerp(fast.text_projection.weight, before.text_projection.weight, 0.9**2)
    torch.testing.assert_close(slow.text_projection.weight, moved)

    learner.begin_step([batch := batch_of(2)])
    keys = [*zip(*embed(slow, batch), batch.step_images, strict=True), *queued[-6:]]
    key_images, key_texts, owners = map(torch.stack, zip(*keys, strict=True))
    truth = (batch.step_images[:, None] == owners).float() if finetuning else torch.eye(4, 10)
    soft, expected = 0.4 * 2 / 5, 0
    for query, own, others in zip(
        embed(fast, batch), (key_images, key_texts), (key_texts, key_images), strict=True
    ):
        target = soft * (own[:4] @ others.T / 0.07).softmax(1) + (1 - soft) * truth / truth.sum(
            1, keepdim=True
        )
        expected += F.cross_entropy(query @ others.T / fast.temperature, target) / 2
    for local, weight in ((True, 0.8), (False, 0.2)):
        for reader, seer in ((fast, slow), (slow, fast)):
            for n, length in enumerate(batch.texts.mask.sum(1).tolist()):  # One by one, unpadded.
                wrong, right = (
                    batch.arrays["edit_detection"]["ids"][n : n + 1, :length],
                    batch.texts.ids[n, 1 : length - 1],
                )
                tokens = reader.fuse_text(
                    wrong, wrong >= 0, seer.encode_images(batch.images.values[n : n + 1]), local
                )[0, 1:-1]
                same = wrong[0, 1:-1] == right
                loss = F.cross_entropy(reader.detect(tokens), same.long(), reduction="sum")
                loss += F.cross_entropy(
                    reader.correct(tokens[~same]), right[~same], reduction="sum"
                )
                expected += weight / 2 * loss / 3
    found, weights = loss_of(learner, batch), list(fast.parameters())
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(loss, weights) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)


def test_an_empty_queue_adds_no_negatives_and_no_edits_give_no_editing_loss():
    losses = []
    for model in (small(), small(edits=False, queue=0)):
        (learner := WithMomentum(model, 20, 4)).begin_step([batch := batch_of(0, edits=())])
        losses.append(loss_of(learner, batch))
        losses[-1].backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
    torch.testing.assert_close(*losses)


def test_the_queue_is_smaller_than_the_data_and_takes_a_batch_larger_than_itself():
    learner = WithMomentum(small(), examples=7, batch_size=4)
    learner.begin_step([batch_of(0, images=(5, 6, 7, 8))])
    learner.online.temperature.data.fill_(3)
    learner.end_step()
    assert (sorted(learner.queued_images.tolist()), learner.online.temperature) == ([6, 7, 8], 0.5)


def test_only_the_image_encoder_gets_its_own_learning_rate():
    learner, settings = WithMomentum(small(), 20, 4), DualTraining(lr=1.0, image_lr_factor=0.25)
    groups = make_optimiser(learner, settings, learner.lr_factor).param_groups
    slower = {p for group in groups if group["peak_lr"] == 0.25 for p in group["params"]}
    assert slower == set(learner.online.image_encoder.parameters())
    assert {group["peak_lr"] for group in groups} == {0.25, 1}


@pytest.mark.parametrize("edits", [False, True])
def test_the_planned_flops_and_parameters_are_those_that_torch_counts(edits):
    image, text = replace(SMALL.image, width=96, size=32), replace(SMALL.text, width=96)
    model, batch = small(edits, image=image, text=text), batch_of(0)
    batch = batch._replace(images=Images(torch.zeros(4, 32, 32, 3, dtype=torch.uint8), None, None))
    learner, settings = WithMomentum(model, 20, 4), model.blueprint.model

    def step():
        learner.begin_step([batch])
        loss_of(learner, batch).backward()

    planned = 4 * Flops(settings, 32, 6, 30, 3 / 16, edits).training(20)
    assert planned == pytest.approx(count_flops(step), rel=0.05)
    counted = sum(parameter.numel() for parameter in model.parameters())
    assert parameters(settings, 30, edits) == pytest.approx(counted, rel=0.1)


def test_scores_need_none_of_the_editing_parts():
    before = embed(model := small(), batch := batch_of(0))
    del model.errors
    assert all(map(torch.equal, before, embed(model, batch)))


def test_pretrained_encoders_give_their_source_models_states(tmp_path, hub_file, tiny_bert, bert):
    from transformers import AutoModel, BertForMaskedLM

    dino = "facebook/dinov2-small"
    for name in (dino, tiny_bert):
        hub_file(name, "model.safetensors")
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).symlink_to(hub.network_folder(name))
    image = ImageEncoderSettings(dino, 384, 12, 6, size=518, patch=14)
    settings = VilemSettings(image, EncoderSettings(tiny_bert, 128, 2, 2), fusion_layers=2)
    blueprint = Blueprint(settings, TextSettings(), bert.size, edits=True)
    model = new_model(blueprint, 0, tmp_path).eval().requires_grad_(False)

    squares = torch.from_numpy(to_squares([noise_image(20, 30)], 518))
    scaled = (squares / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    theirs = AutoModel.from_pretrained(dino).eval().requires_grad_(False)
    blocks = [
        theirs.layernorm(h)
        for h in theirs(scaled.permute(0, 3, 1, 2), output_hidden_states=True).hidden_states
    ]
    expected = torch.cat([blocks[12][:, :1], blocks[6][:, 1:], blocks[12][:, 1:]], dim=1)
    torch.testing.assert_close(model.encode_images(squares), expected, atol=2e-3, rtol=0)

    ids = torch.from_numpy(
        bert.encode(["a dog runs on the beach", "two men"], 8).token_ids.astype(np.int64)
    )
    theirs = BertForMaskedLM.from_pretrained(tiny_bert).eval()
    last = theirs.bert(ids, ids > 0).last_hidden_state
    torch.testing.assert_close(
        model.embed_texts(Texts(ids, ids > 0)), F.normalize(model.text_projection(last[:, 0]))
    )
    torch.testing.assert_close(model.correct(last), theirs.cls(last), atol=1e-4, rtol=0)

    deeper = replace(settings, image=SMALL.image, text=replace(settings.text, layers=3))
    with pytest.raises(InputError, match=r"layer\.2\..* is missing"):
        new_model(replace(blueprint, model=deeper), 0, tmp_path)
