"""ViLEM's encoders against their source models, and its losses against a plain restatement."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import noise_image
from torch.nn import functional as F

from maskmill.core.errors import InputError
from maskmill.core.settings import DualTraining, TextSettings
from maskmill.data.fetch import hub
from maskmill.data.images.squares import to_squares
from maskmill.models.api import Images, Texts
from maskmill.models.packing import Batch
from maskmill.models.vilem.build import new_model
from maskmill.models.vilem.model import DualEncoder, VilemBlueprint
from maskmill.models.vilem.momentum import WithMomentum
from maskmill.models.vilem.settings import EncoderSettings, ImageEncoderSettings, VilemSettings
from maskmill.objectives.vilem import MomentumContrastive, TwoPathEditDetection, TwoPathMaskedWords
from maskmill.training.learner import Learner
from maskmill.training.optimiser import lr_factor, make_optimiser

WHOLE = torch.zeros(4, 0, dtype=torch.bool), torch.zeros(4, 0, 2)  # No patch is hidden.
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
    """Return a tiny model with a vocabulary of 30, and with these settings changed."""
    blueprint = VilemBlueprint(replace(SMALL, **changed), TextSettings(), 30, edits)
    return DualEncoder(blueprint).initialise(seed)


def batch_of(step, images=(0, 1, 1, 3), edits=((0, 1), (2, 1), (2, 2))):
    """Return four random examples with these image numbers, and edits at these (row, column)s."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(5, 29, (4, 6), generator=generator)
    lengths = torch.tensor([[6], [3], [5], [6]])
    edited = ids.clone()
    columns = torch.arange(6)
    for position in edits:
        edited[position] = 29
    pixels = torch.randint(256, (4, 16, 16, 3), generator=generator, dtype=torch.uint8)
    is_word = (columns > 0) & (columns < lengths - 1)
    words = is_word.flatten().nonzero()[:, 0]
    changed = (edited != ids).flatten().nonzero()[:, 0]
    arrays = {"edit_detection": {"ids": edited, "words": words, "edits": changed}}
    counts = {"contrastive": 8, "edit_detection": len(edits)}
    texts = Texts(ids, columns < lengths)
    squares = Images(pixels, *WHOLE)
    return Batch(step, 0, 4, None, None, {}, texts, squares, arrays, torch.tensor(images), counts)


def embed(model, batch):
    return model.embed_images(batch.images), model.embed_texts(batch.texts)


def loss_of(learner, batch):
    objectives = {"contrastive": MomentumContrastive()}
    if learner.online.blueprint.edits:
        objectives["edit_detection"] = TwoPathEditDetection()
    return Learner(learner, objectives, dict.fromkeys(objectives, 1)).losses(batch)["loss"]


def test_fusion_layers_read_evenly_spaced_blocks():
    assert VilemSettings().depths == (2, 4, 6, 8, 10, 12)
    assert SMALL.depths == (2, 3)


def test_the_cosine_schedule_warms_up_and_then_falls():
    factors = [lr_factor(step, 10, 0.2, "cosine") for step in (0, 2, 4, 6)]
    assert factors == pytest.approx([0, 1, 0.8536, 0.5], abs=1e-4)


@pytest.mark.parametrize("finetuning", [False, True])
def test_the_losses_and_their_gradients_are_those_written_out(finetuning):
    learner = WithMomentum(small(), examples=20, batch_size=4, finetuning=finetuning)
    learner.momentum.load_state_dict(small(seed=1).state_dict())
    online = learner.online
    momentum = learner.momentum
    before = copy.deepcopy(momentum)
    queued = []
    for step in (0, 1):  # Eight entries go through a queue of six.
        batch = batch_of(step)
        learner.begin_step([batch])
        queued += zip(*embed(momentum, batch), batch.step_images, strict=True)
        learner.end_step()
    moved = torch.lerp(online.text_projection.weight, before.text_projection.weight, 0.9**2)
    torch.testing.assert_close(momentum.text_projection.weight, moved)

    # The contrastive loss of the third step, in each direction.
    batch = batch_of(2)
    learner.begin_step([batch])
    keys = [*zip(*embed(momentum, batch), batch.step_images, strict=True), *queued[-6:]]
    key_images, key_texts, image_numbers = map(torch.stack, zip(*keys, strict=True))
    positives = (
        (batch.step_images[:, None] == image_numbers).float() if finetuning else torch.eye(4, 10)
    )
    soft_share = 0.4 * 2 / 5  # at step 2 of an epoch of 5
    expected = 0
    for query, own_keys, other_keys in zip(
        embed(online, batch), (key_images, key_texts), (key_texts, key_images), strict=True
    ):
        soft_part = soft_share * (own_keys[:4] @ other_keys.T / 0.07).softmax(1)
        hard_part = (1 - soft_share) * positives / positives.sum(1, keepdim=True)
        logits = query @ other_keys.T / online.temperature
        expected += F.cross_entropy(logits, soft_part + hard_part) / 2

    # The editing loss, on each path and in both passes, caption by caption without padding.
    for local, weight in ((True, 0.8), (False, 0.2)):
        for text_model, image_model in ((online, momentum), (momentum, online)):
            for n, length in enumerate(batch.texts.mask.sum(1).tolist()):
                edited = batch.arrays["edit_detection"]["ids"][n : n + 1, :length]
                clean = batch.texts.ids[n, 1 : length - 1]
                states = image_model.encode_images(batch.images.values[n : n + 1])
                tokens = text_model.fuse_text(edited, edited >= 0, states, local)[0, 1:-1]
                same = edited[0, 1:-1] == clean
                loss = F.cross_entropy(text_model.detect(tokens), same.long(), reduction="sum")
                loss += F.cross_entropy(
                    text_model.correct(tokens[~same]), clean[~same], reduction="sum"
                )
                expected += weight / 2 * loss / 3  # The batch has three edits.

    actual = loss_of(learner, batch)
    torch.testing.assert_close(actual, expected)
    weights = list(online.parameters())
    gradients = [torch.autograd.grad(loss, weights) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)


def test_the_masked_words_are_the_edited_ones_and_their_loss_is_the_correction_loss():
    batch = batch_of(0)
    clean = batch.texts.ids.numpy()
    edited = batch.arrays["edit_detection"]["ids"].numpy()
    step = SimpleNamespace(
        lengths=batch.texts.mask.sum(1).numpy(),
        captions=SimpleNamespace(maskable=batch.texts.mask.numpy()),
        edited=SimpleNamespace(token_ids=edited, changed=edited != clean),
    )
    masking = TwoPathMaskedWords(mask_id=4)
    arrays = masking.arrays(step, slice(0, 4))
    assert (arrays["ids"] == np.where(edited != clean, 4, clean)).all()
    assert 4 not in edited  # Edit detection may read the same step.

    arrays = {name: torch.from_numpy(array) for name, array in arrays.items()}
    objectives = {"mlm": masking, "edit_detection": TwoPathEditDetection()}
    batch = batch._replace(
        arrays=dict.fromkeys(objectives, arrays), counts=dict.fromkeys(objectives, 3)
    )
    learner = WithMomentum(small(), 20, 4)
    learner.begin_step([batch])
    losses = Learner(learner, objectives, dict.fromkeys(objectives, 1)).losses(batch)
    torch.testing.assert_close(losses["mlm"], losses["correction"])


def test_an_empty_queue_adds_no_negatives_and_no_edits_give_no_editing_loss():
    losses = []
    for model in (small(), small(edits=False, queue=0)):
        learner = WithMomentum(model, 20, 4)
        batch = batch_of(0, edits=())
        learner.begin_step([batch])
        losses.append(loss_of(learner, batch))
        losses[-1].backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
    torch.testing.assert_close(*losses)


def test_the_queue_is_smaller_than_the_data_and_takes_a_batch_larger_than_itself():
    learner = WithMomentum(small(), examples=7, batch_size=4)
    learner.begin_step([batch_of(0, images=(5, 6, 7, 8))])
    learner.online.temperature.data.fill_(3)
    learner.end_step()
    assert sorted(learner.queued_images.tolist()) == [6, 7, 8]
    assert learner.online.temperature == 0.5


def test_only_the_image_encoder_gets_its_own_learning_rate():
    learner = WithMomentum(small(), 20, 4)
    settings = DualTraining(lr=1.0, image_lr_factor=0.25)
    groups = make_optimiser(learner, settings, learner.lr_factor).param_groups
    slower = {p for group in groups if group["peak_lr"] == 0.25 for p in group["params"]}
    assert slower == set(learner.online.image_encoder.parameters())
    assert {group["peak_lr"] for group in groups} == {0.25, 1}


def test_scores_need_none_of_the_editing_parts():
    model = small()
    batch = batch_of(0)
    before = embed(model, batch)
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
    blueprint = VilemBlueprint(settings, TextSettings(), bert.size, edits=True)
    model = new_model(blueprint, 0, tmp_path).eval().requires_grad_(False)

    squares = torch.from_numpy(to_squares([noise_image(20, 30)], 518))
    mean = torch.tensor([0.485, 0.456, 0.406])
    std = torch.tensor([0.229, 0.224, 0.225])
    pixels = ((squares / 255 - mean) / std).permute(0, 3, 1, 2)
    source_vit = AutoModel.from_pretrained(dino).eval().requires_grad_(False)
    hidden_states = source_vit(pixels, output_hidden_states=True).hidden_states
    blocks = [source_vit.layernorm(states) for states in hidden_states]
    expected = torch.cat([blocks[12][:, :1], blocks[6][:, 1:], blocks[12][:, 1:]], dim=1)
    torch.testing.assert_close(model.encode_images(squares), expected, atol=2e-3, rtol=0)

    ids = torch.from_numpy(
        bert.encode(["a dog runs on the beach", "two men"], 8).token_ids.astype(np.int64)
    )
    source_bert = BertForMaskedLM.from_pretrained(tiny_bert).eval()
    last = source_bert.bert(ids, ids > 0).last_hidden_state
    torch.testing.assert_close(
        model.embed_texts(Texts(ids, ids > 0)), F.normalize(model.text_projection(last[:, 0]))
    )
    torch.testing.assert_close(model.correct(last), source_bert.cls(last), atol=1e-4, rtol=0)

    deeper = replace(settings, image=SMALL.image, text=replace(settings.text, layers=3))
    with pytest.raises(InputError, match=r"layer\.2\..* is missing"):
        new_model(replace(blueprint, model=deeper), 0, tmp_path)
