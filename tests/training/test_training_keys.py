"""`clip_norm`, `schedule`, `optimizer` and `freeze`, and the memory of a large batch."""

import gc
import itertools
from unittest.mock import patch

import pytest
import torch
from helpers import RETRIEVAL_ONLY, maskmill
from runs import column, copy_of, plan_of, prepare, result, train
from safetensors.torch import load_file

from maskmill.core.errors import InputError
from maskmill.models.packing import Batch
from maskmill.training import loop
from maskmill.training.learner import Learner

KEYS = """
pretrain:
  warmup: 0
  weight_decay: 0
  lr: 0.5
  schedule: constant
  clip_norm: 0.01
  optimizer: {path: torch.optim.SGD}
  freeze: [transformer.blocks.0, "*.bias"]
  snapshots: [1, 2]
  image_masking: {rate: 0.5}
vilem:
  pretrain: {schedule: linear, clip_norm: 1, optimizer: {path: timm.optim.Lamb}, freeze: [bert]}
tasks:
  pairs: null
  questions: null
  retrieval:
    zero_shot: false
    warmup: 0
    lr: 0.01
    schedule: cosine
    clip_norm: 1
    optimizer: {path: torch.optim.NAdam, arguments: {eps: 1.0e-6}}
    freeze: [text_embeddings]
    vilem: {optimizer: {path: torch.optim.SGD, arguments: {momentum: 0.9}}, freeze: [image_encoder]}
grid: {strategies: [uniform, vilem_baseline], finetune_seeds: [0]}
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    results, names = prepare(tmp_path_factory.mktemp("study"), KEYS)
    return results, [name for name in names if "_step" not in name and "zero_shot" not in name]


@pytest.fixture(scope="module")
def reference(prepared, tmp_path_factory):
    """ViLT's pretraining and finetuning, and then ViLEM's."""
    runs = copy_of(prepared, tmp_path_factory.mktemp("reference") / "results")
    train(*runs)
    return sorted(runs, key=lambda run: ("vilem" in run.name, "-f0-" in run.name))


def changed(before, after):
    """Return the change of each weight that differs between two files."""
    before, after = load_file(before), load_file(after)
    shared = before.keys() & after.keys()
    return {
        name: after[name] - before[name] for name in shared if (after[name] != before[name]).any()
    }


def test_a_clipped_step_of_sgd_has_the_length_lr_times_clip_norm(reference):
    step = changed(*sorted(reference[0].glob("weights?*[12].safetensors")))
    length = torch.cat([each.flatten() for each in step.values()]).norm()
    assert column(reference[0], "gradient_norm")[1] > 0.1  # It is logged before clipping.
    assert length.item() == pytest.approx(0.5 * 0.01, rel=1e-3)


def test_each_training_follows_its_own_schedule(reference):
    assert column(reference[0], "lr") == [0.5] * 4
    assert column(reference[1], "lr") == pytest.approx([0.01, 0.0075, 0.0025])
    peak, *rest = column(reference[2], "lr")
    assert rest == pytest.approx([0.75 * peak, 0.5 * peak, 0.25 * peak])


def test_only_the_named_parameters_stay_as_they_were(reference):
    def modules(before, after, depth=1):
        return {".".join(name.split(".")[:depth]) for name in changed(before, after)}

    for run in (reference[0], reference[2]):
        snapshots = sorted(run.glob("weights?*[12].safetensors"))
        moved = modules(*snapshots, depth=3) | modules(*snapshots)
        assert not moved & {"transformer.blocks.0", "pooler.dense.bias", "bert"}
        assert moved & {"transformer.blocks.1", "image_encoder"}
    vilt, vilt_task, vilem, vilem_task = (run / "weights.safetensors" for run in reference)
    assert modules(vilt, vilt_task) == {"transformer", "token_type_embeddings", "pooler"}
    assert "transformer.blocks.0" in modules(vilt, vilt_task, depth=3)
    assert modules(vilem, vilem_task) & {"bert", "image_encoder"} == {"bert"}


def test_resuming_is_exact_with_every_key(prepared, reference, tmp_path):
    copy_of(prepared, tmp_path / "results")
    real = loop._Loop._save

    def save_and_stop(self):
        real(self)
        if self.progress.step == 2:
            raise InputError("stopped")

    for expected in reference:
        run = tmp_path / "results/runs" / expected.name
        with patch.object(loop._Loop, "_save", save_and_stop):
            assert "stopped" in maskmill("train", run, "--checkpoint-minutes=0").err
        train(run)
        assert "training from step 2" in (run / "log.txt").read_text()
        assert result(run)["weights_sha256"] == result(expected)["weights_sha256"]
        facts, expected_facts = (result(each)["training"] for each in (run, expected))
        assert facts.get("realised_image_rate") == expected_facts.get("realised_image_rate")


def test_two_spellings_of_the_same_training_give_one_run(tmp_path):
    def runs(keys):
        return plan_of(tmp_path, f"pretrain: {keys}\ntasks: {{pairs: {keys}}}").runs

    assert runs("{schedule: linear, freeze: [pooler, '*.bias']}") == runs(
        "{freeze: ['*.bias', pooler]}"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "pretrain: {freeze: [transformer.block.0]}",
            "line 2.*Did you mean 'transformer.blocks.0'",
        ),
        ("tasks: {pairs: {freeze: [mlm_score]}}", "tasks.pairs.freeze.* nlvr2_classifier"),
        ("pretrain: {freeze: ['*']}", "no parameter is left to train"),
        ("pretrain: {optimizer: {path: torch.optim.Lion}}", "cannot take a step.*Lion"),
        ("pretrain: {optimizer: {path: torch.optim.LBFGS}}", "cannot take a step"),
        ("pretrain: {optimizer: {path: torch.optim.SGD, arguments: {momentun: 1}}}", "momentun"),
        ("pretrain: {optimizer: {path: torch.optim.SGD, arguments: {lr: 1}}}", "set `lr` beside"),
        ("pretrain: {optimizer: {path: torch.optim.SGD}, beta1: 0.5}", "beta1: this has no effect"),
        (RETRIEVAL_ONLY + "pretrain: {clip_norm: 1}\nfamily: vilem", "as `vilem.pretrain` says"),
    ],
)
def test_a_key_that_cannot_work_is_refused_when_the_study_is_read(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, text)


def test_a_layer_that_only_the_pretrained_vit_has_can_be_frozen(tmp_path):
    text = """extends: flickr8k-small
grid: {strategies: [vilem_baseline], rates: [0.15], include: []}
vilem: {image: {frozen: false}, pretrain: {freeze: ["*.ls1.gamma"]}}
"""
    assert plan_of(tmp_path, text).runs[0].settings.freeze == ("*.ls1.gamma",)


def test_few_micro_batches_are_in_memory_however_large_the_batch(tmp_path):
    real = Learner.losses
    calls = itertools.count()
    alive = []

    def losses(self, batch):
        if batch.size == 4 and next(calls) % 8 == 0:  # Other sizes count the FLOPs.
            alive.append(sum(type(each) is Batch for each in gc.get_objects()))
        return real(self, batch)

    text = "pretrain: {steps: 2, batch_size: 64, objectives: {contrastive: 1}}\n"
    text += "grid: {strategies: [uniform], finetune_seeds: [0]}"
    (run, *_) = copy_of(prepare(tmp_path, RETRIEVAL_ONLY + text), tmp_path / "copy")
    gc.collect()
    before = sum(type(each) is Batch for each in gc.get_objects())
    with patch.object(Learner, "losses", losses):
        train(run, "--micro-batch=4")
    assert len(alive) == 4
    assert max(alive) - before <= 3  # of a step's 16
