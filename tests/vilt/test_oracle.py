"""maskmill's ViLT at base size against transformers' ViLT and ViT, and timm's ViT."""

import numpy as np
import pytest
import torch
import transformers
from helpers import noise_image

from benchmarks.batching import pretraining_losses
from maskmill.core.errors import InputError
from maskmill.core.settings import ImageSettings, ModelSettings, TextSettings
from maskmill.data.images.patches import to_patches
from maskmill.models.api import Heads
from maskmill.models.base import HEAD_MODULES
from maskmill.models.packing import (
    Batch,
    Reads,
    pack,
    pack_examples,
    pack_images,
    pack_pairs,
    pad_packed,
)
from maskmill.models.vilt.model import Vilt, ViltBlueprint
from maskmill.models.vilt.names import to_transformers
from maskmill.models.vilt.vit import load_vit

pytestmark = pytest.mark.slow
BASE = ModelSettings()
PIXELS = ImageSettings()
IMAGES = [noise_image(640, 480, 1), noise_image(120, 900, 2)]
LENGTHS = np.array([11, 6])
TEXT_MASK = torch.arange(11) < torch.tensor(LENGTHS)[:, None]
IDS = torch.randint(999, 30522, (2, 11), generator=torch.Generator().manual_seed(0)) * TEXT_MASK
ANSWERS = tuple(map(str, range(3129)))


def build(heads, model=BASE, images=PIXELS):
    return Vilt(ViltBlueprint(model, images, TextSettings(), 30522, 3 * images.patch**2, heads))


def perturbed(model):
    """Initialise the model, and add noise to its biases and gains.

    If biases stayed 0 and gains 1, a test would not notice that two of them were swapped.
    """
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.initialise(0).parameters():
            if parameter.ndim == 1:
                parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


@pytest.fixture(scope="module")
def vilt():
    return perturbed(build(Heads(mlm=True, itm=True, rank=True, answers=ANSWERS)))


def oracle_for(model_class, model, **config):
    """Return a transformers model of this class that has the weights of `model`."""
    with torch.device("meta"):
        oracle = model_class(transformers.ViltConfig(tie_word_embeddings=False, **config))
    state = to_transformers(model.state_dict())
    oracle.load_state_dict({name: state[name] for name in oracle.state_dict()}, assign=True)
    text = oracle.vilt.embeddings.text_embeddings
    text.position_ids = torch.arange(40)[None]
    text.token_type_ids = torch.zeros(1, 40).long()
    # transformers' config has one LayerNorm epsilon, and the original ViLT has two.
    for name, module in oracle.named_modules():
        if name.endswith(("layernorm_before", "layernorm_after", "vilt.layernorm")):
            module.eps = 1e-6
    return oracle.eval()


def oracle_inputs(images=IMAGES):
    pixels = transformers.ViltImageProcessorPil()(images, return_tensors="pt")
    return {"input_ids": IDS, "attention_mask": TEXT_MASK.long(), **pixels}


def packed_inputs(images=IMAGES):
    return pack_examples(IDS.numpy(), LENGTHS, [to_patches(image, PIXELS) for image in images])


def close(a, b, tolerance=1e-5):
    torch.testing.assert_close(a, b, atol=tolerance, rtol=0)


def test_the_parameter_counts_are_the_paper_s():
    with torch.device("meta"):
        sizes = {n: p.numel() for n, p in build(Heads(mlm=True, itm=True)).named_parameters()}
    assert sum(sizes.values()) == 135_660_092
    assert sum(s for name, s in sizes.items() if not name.startswith(HEAD_MODULES)) == 111_595_008


@torch.no_grad()
def test_text_states_pooler_and_mlm_logits(vilt):
    oracle = oracle_for(transformers.ViltForMaskedLM, vilt)
    inputs = packed_inputs()
    expected = oracle.vilt(**oracle_inputs())
    states = pad_packed(vilt(inputs), inputs.pairs.slots, inputs.pairs.occupied)[:, :11][TEXT_MASK]
    close(states, expected.last_hidden_state[:, :11][TEXT_MASK])
    close(vilt.pooled(inputs), expected.pooler_output)
    close(vilt.mlm_score(states), oracle(**oracle_inputs()).logits[TEXT_MASK])


@torch.no_grad()
def test_retrieval_logits(vilt):
    oracle = oracle_for(transformers.ViltForImageAndTextRetrieval, vilt)
    close(vilt.match_scores(vilt.pooled(packed_inputs())), oracle(**oracle_inputs()).logits[:, 0])


@torch.no_grad()
def test_question_logits(vilt):
    oracle = oracle_for(transformers.ViltForQuestionAnswering, vilt, num_labels=3129)
    close(vilt.class_logits(packed_inputs()), oracle(**oracle_inputs()).logits)


@torch.no_grad()
@pytest.mark.parametrize("images_per_text", [1, 2])
def test_statement_logits(images_per_text):
    model = perturbed(build(Heads(statement_images=images_per_text)))
    images = [*IMAGES, *IMAGES[::-1]][: 2 * images_per_text]
    model_class = transformers.ViltForImagesAndTextClassification
    oracle = oracle_for(
        model_class, model, num_images=images_per_text, modality_type_vocab_size=1 + images_per_text
    )
    inputs = oracle_inputs(images)
    for name in ("pixel_values", "pixel_mask"):
        inputs[name] = inputs[name].unflatten(0, (2, images_per_text))
    close(model.class_logits(packed_inputs(images)), oracle(**inputs).logits)


def test_the_gradients_of_the_mlm_loss(vilt):
    oracle = oracle_for(transformers.ViltForMaskedLM, vilt)
    labels = torch.full((2, 11), -100)
    labels[0, 2] = 2000
    labels[0, 7] = 3000
    labels[1, 3] = 4000
    expected = oracle(**oracle_inputs(), labels=labels).loss
    expected.backward()

    patches = [to_patches(image, PIXELS) for image in IMAGES]
    twice = np.array([0, 1, 0, 1])  # each pair once for MLM, and once for matching
    inputs = pack(IDS.numpy(), LENGTHS, patches, twice, twice)
    starts = inputs.pairs.starts
    rest = torch.arange(starts[2], len(inputs.pairs.slots))
    read = torch.cat([torch.tensor([2, 7, starts[1] + 3]), rest])
    reads = {
        "mlm": {"mlm": Reads(torch.arange(3), None, None, labels[labels > 0])},
        "itm": {"itm": Reads(3 + starts[2:] - starts[2], None, None, torch.tensor([1, 0]))},
    }
    batch = Batch(0, 0, 2, inputs, read, reads, None, None, {}, None, {"mlm": 3, "itm": 2})
    loss = pretraining_losses(vilt, batch, 0)["mlm"]
    loss.backward()

    close(loss, expected)
    gradients = {n: p.grad for n, p in vilt.named_parameters() if p.grad is not None}
    gradients = to_transformers(gradients)
    expected_gradients = {n: p.grad for n, p in oracle.named_parameters() if p.grad is not None}
    assert gradients.keys() == expected_gradients.keys()
    assert max(gradient.abs().max() for gradient in expected_gradients.values()) > 0.1
    for name, gradient in expected_gradients.items():
        close(gradients[name], gradient, 1e-4)


def without_text(model, image):
    """Return the transformer's states for an image alone, and that image as a ViT's input."""
    patches = to_patches(image, model.blueprint.images)
    zero = np.array([0])
    pairs = pack_pairs(zero, np.array([patches[..., 0].size]), zero, zero)
    states = model.eval().transformer(model.transformer.embed(pack_images([patches])), pairs)
    pixels = torch.tensor(np.array(image), dtype=states.dtype).permute(2, 0, 1)[None]
    return states, pixels / 127.5 - 1


@torch.no_grad()
def test_real_vit_weights_give_the_source_model_s_states(hub_file):
    name = "google/vit-base-patch16-224"
    hub_file(name, "config.json")
    folder = hub_file(name, "model.safetensors").parent
    model = build(Heads(), images=ImageSettings(224, 16))
    load_vit(model, folder)
    # In fp32, rounding alone moves these weights' states by 2e-4.
    states, pixels = without_text(model.double(), noise_image(224, 224))
    source = transformers.ViTModel.from_pretrained(folder, add_pooling_layer=False).double().eval()
    # The converted config says 1e-12. The weights were trained with 1e-6, which ViLT keeps.
    as_converted = source(pixels).last_hidden_state[0]
    for module in source.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-6
    expected = source(pixels).last_hidden_state[0]
    close(states, expected, 1e-8)
    close(states, as_converted, 5e-3)


@pytest.fixture(scope="module")
def timm_vit(tmp_path_factory):
    import timm

    torch.manual_seed(0)
    source = timm.create_model("vit_base_patch32_384").eval()
    folder = tmp_path_factory.mktemp("vit")
    timm.models._hub.save_for_hf(source, folder, safe_serialization=True)
    return source, folder


@torch.no_grad()
def test_timm_s_layout_gives_timm_s_states(timm_vit):
    source, folder = timm_vit
    model = build(Heads())
    load_vit(model, folder)
    states, pixels = without_text(model, noise_image(384, 384))
    close(states, source.forward_features(pixels)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (ModelSettings(layers=1), "blocks.1.attn.proj.bias is not part of the model"),
        (ModelSettings(layers=13), "blocks.12.norm1.weight is missing"),
        (ModelSettings(layers=1, heads=8), "Set model.heads to 12"),
    ],
)
def test_vit_weights_that_do_not_fit_are_refused(timm_vit, settings, message):
    with pytest.raises(InputError, match=message):
        load_vit(build(Heads(), settings), timm_vit[1])
