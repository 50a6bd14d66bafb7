"""Linear layers through oneDNN give torch's values and gradients, on any processor."""

from dataclasses import replace

import pytest
import torch
from helpers import SCENE_IMAGES, TINY, tiny_model
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.batching import pretraining_batches, pretraining_losses
from maskmill.core.settings import PretrainSettings
from maskmill.data.store.corpus import Corpus
from maskmill.models import onednn
from maskmill.models.api import Heads

pytestmark = pytest.mark.skipif(not onednn.can_run(torch.ones(1)), reason="torch lacks oneDNN")
CPU = torch.device("cpu")


@pytest.fixture
def products(monkeypatch):
    """Send layers of every size to oneDNN, and list the shapes of its left operands."""
    shapes = []
    product = onednn.product
    monkeypatch.setattr(onednn, "product", lambda x, *w: shapes.append(x.shape) or product(x, *w))
    monkeypatch.setattr(onednn, "beats_mkl", lambda: True)
    monkeypatch.setattr(onednn, "_LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(onednn, "_LEAST_WIDTH", 1)
    return shapes


@pytest.mark.parametrize("rows", [(1,), (64,), (65,), (3, 7)])
@pytest.mark.parametrize(("outputs", "has_bias"), [(5, True), (40, False)])
def test_a_layer_has_torch_s_values_and_its_first_and_second_gradients(
    products, rows, outputs, has_bias
):
    torch.manual_seed(0)
    x = torch.randn(*rows, 24, requires_grad=True)
    layer = torch.nn.Linear(12, outputs, bias=has_bias)
    leaves = [x, *layer.parameters()]

    def results():
        y = layer(x[..., ::2]).tanh_()  # The input has gaps, and the output is overwritten.
        first = torch.autograd.grad(y.sum(), leaves, retain_graph=True)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y, first, torch.autograd.grad(slope.square().sum(), leaves)

    expected = results()
    assert not products
    with onednn.linear_layers(CPU, 12):
        torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert products[0][0] in (64, 128)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_a_pretraining_step_has_the_same_gradients(scene_stores, products, monkeypatch, dropout):
    corpus = Corpus(scene_stores["scenes"], ["train"], SCENE_IMAGES)
    batches = pretraining_batches([corpus], "uniform", 0.4, PretrainSettings(8))
    (batch,), _ = batches.step(0, [slice(8)])
    model = tiny_model(Heads(mlm=True, itm=True), replace(TINY, dropout=dropout))

    def results():
        torch.manual_seed(0)
        loss = pretraining_losses(model, batch)["loss"]
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    found = results()
    assert len(products) >= 3 * 4 * TINY.layers
    products.clear()
    monkeypatch.setattr(onednn, "beats_mkl", lambda: False)
    torch.testing.assert_close(found, results(), atol=1e-5, rtol=1e-4)
    assert not products


def test_other_precisions_empty_inputs_and_counted_work_are_left_to_torch(products):
    x, weight = torch.ones(4, 3), torch.ones(2, 3)
    with onednn.linear_layers(CPU, 3):
        with FlopCounterMode(display=False) as counter:
            F.linear(x, weight)
        with torch.autocast("cpu", torch.bfloat16):
            assert F.linear(x, weight).dtype == torch.bfloat16
        assert F.linear(x.double(), weight.double()).sum() == 24
        assert F.linear(x[:0], weight).shape == (0, 2)
        assert F.linear(x[0], weight=weight).tolist() == [3, 3]
    assert counter.get_total_flops() == 2 * 4 * 3 * 2
    assert not products
