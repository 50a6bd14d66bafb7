"""Forward passes and scorers on fake CUDA tensors, which have shapes and devices but no values.

They show a tensor on the wrong device, and a training loss that reads a value on the host. They
cannot show a fault in a kernel, in NCCL, in memory use or in the backward pass.
"""

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from runs import copy_examples, trained
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from maskmill.models.packing import to_device
from maskmill.models.vilt.kernels import varlen_attention
from maskmill.objectives.mlm import MaskedTokens
from maskmill.runs import finetune, fit
from maskmill.scoring import engine

GPU = torch.device("cuda", 0)
STUDY = """
model: {dropout: 0.1}
pretrain: {steps: 1}
vilem: {pretrain: {steps: 1}}
tasks:
  retrieval: {steps: 1, vilem: {steps: 1}}
  questions: {steps: 1}
  pairs: {steps: 1}
grid: {strategies: [uniform, vilem+both, uniform+both], finetune_seeds: [0]}
variants:
  both:
    pretrain:
      objectives: {contrastive: 1, patch_reconstruction: 1}
      image_masking: {rate: 0.4}
      masked_inputs: [contrastive]
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, tiny_bert):
    """Train a real study. Return its training jobs, and the (model, scoring) of each split."""
    jobs = []
    scorings = []
    train = fit.train
    score_split = finetune.score_split

    def recording_train(job):
        jobs.append(job)
        return train(job)

    def recording_score_split(*arguments):
        scorings.append(arguments)
        return score_split(*arguments)

    with (
        patch.object(fit, "train", recording_train),
        patch.object(finetune, "score_split", recording_score_split),
    ):
        trained(copy_examples(tmp_path_factory.mktemp("study")), STUDY, fetch=True)
    return jobs, scorings


@contextmanager
def on_fake_gpu(module):
    """Yield a copy of `module` whose parameters and buffers are fake CUDA tensors."""
    module = copy.deepcopy(module)
    # cuDNN's operators have no fake versions.
    with torch.backends.cudnn.flags(enabled=False), FakeTensorMode(allow_non_fake_inputs=True):
        for part in module.modules():
            for tensors in (part._parameters, part._buffers):
                for name, real in tensors.items():
                    if real is not None:
                        fake = torch.empty(real.shape, dtype=real.dtype, device=GPU)
                        tensors[name] = fake.requires_grad_(real.requires_grad)
        yield module


@contextmanager
def bf16():
    """Switch on bf16 autocast by hand. torch.autocast would find no GPU and turn itself off."""
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", torch.float16)
        torch.clear_autocast_cache()


def take_step(job, half=False):
    """Return the losses of one step of two micro-batches, on the fake GPU."""
    size = job.settings.batch_size
    batches, _ = job.batches.step(0, [slice(0, size // 2), slice(size // 2, size)])
    with on_fake_gpu(job.learner) as learner, bf16() if half else ExitStack():
        for block in learner.modules():
            if half and hasattr(block, "attend"):
                block.attend = varlen_attention
        batches = to_device(batches, GPU)
        # The contrastive loss takes a gradient here, and autograd's engine needs a real GPU.
        with patch("torch.autograd.grad", lambda _, wrt, **__: [*map(torch.zeros_like, wrt)]):
            learner.train().begin_step(batches, [0, 1])
        losses = [learner.losses(batch)["loss"] for batch in batches]
        learner.model.end_step()
    return losses


@pytest.mark.parametrize("half", [False, True])
def test_every_training_loss_stays_on_the_gpu(recorded, half):
    jobs, _ = recorded
    assert len(jobs) == 10
    for job in jobs:
        losses = take_step(job, half)
        assert {loss.device for loss in losses} == {GPU}
        assert {loss.dtype for loss in losses} == {torch.float32}


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda loss: loss + torch.ones(2), "device"), (lambda loss: loss * loss.item(), "scalar")],
)
def test_a_planted_fault_is_caught(recorded, fault, message):
    real_loss = MaskedTokens.loss

    def loss(*arguments):
        returned = real_loss(*arguments)
        return fault(returned["loss"] if isinstance(returned, dict) else returned).sum()

    with (
        patch.object(MaskedTokens, "loss", loss),
        pytest.raises(RuntimeError, match=message),
    ):
        take_step(recorded[0][0])


def test_attention_asks_for_a_window_which_cudnn_lacks_and_which_hides_nothing(recorded):
    from torch.nn.attention import varlen

    with patch.object(varlen, "varlen_attn", wraps=varlen.varlen_attn) as attend:
        take_step(recorded[0][0], half=True)
    assert attend.call_args_list
    assert all(min(call.kwargs["window_size"]) >= call.args[-1] for call in attend.call_args_list)


def test_every_scorer_brings_its_results_to_the_host(recorded, tmp_path):
    def values(tensor):
        assert tensor.device.type == "cpu"
        return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))

    kinds = set()
    for number, (model, scoring) in enumerate(recorded[1]):
        scoring = replace(scoring, folder=tmp_path, shards=tmp_path / str(number))
        with (
            on_fake_gpu(model) as on_gpu,
            patch.object(FakeTensor, "numpy", values),
            patch.object(engine.DualScores, "save"),
            patch.object(FakeTensor, "item", lambda tensor: 1),
            patch.object(FakeTensor, "__bool__", lambda tensor: True),
        ):
            assert engine.score_split(on_gpu, scoring).rows
        kinds.add((scoring.scorer, scoring.corpus.store.facts["kind"]))
    assert kinds >= {
        ("dual", "captions"),
        *(("joint", k) for k in ("captions", "questions", "statements")),
    }
