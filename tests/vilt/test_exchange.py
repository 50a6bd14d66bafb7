"""`maskmill.load`, `maskmill export` and `maskmill import`."""

import sys
import types

import numpy as np
import pytest
import torch
import transformers
from helpers import maskmill, noise_image, tiny_model

from maskmill import load
from maskmill.core.errors import InputError
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.models.api import Heads
from maskmill.models.weights import load_model, save_model

IMAGES = [noise_image(64, 48, 1), noise_image(40, 90, 2)]
TEXTS = ["A Turquoise ring.", "a large red square beside a small zebra", "A Turquoise ring."]
HEADS = {
    "pretrained": Heads(mlm=True, itm=True),
    "cut": Heads(mlm=True, itm=True, mlm_tokens=(7, 9, 20, 21, 30, 31)),
    "retrieval": Heads(rank=True),
    "questions": Heads(answers=tuple(f"answer {n}" for n in range(12))),
    "pairs": Heads(statement_images=2),
    "single": Heads(statement_images=1),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, heads in HEADS.items():
        save_model(
            folder / name / "weights.safetensors", tiny_model(heads), load_tokenizer("scenes")
        )
        assert maskmill("export", folder / name, folder / f"{name}-hf").code == 0
    return folder


def exported(runs, name, model_class, **options):
    """Load an export with the transformers class `model_class`.

    Return a function from images and one text to logits, the model's config, and its processor.
    """
    model, info = model_class.from_pretrained(runs / f"{name}-hf", output_loading_info=True)
    assert not info["missing_keys"]
    processor = transformers.ViltProcessor.from_pretrained(runs / f"{name}-hf", **options)

    @torch.no_grad()
    def logits(images, text):
        inputs = processor(images, text, return_tensors="pt")
        if isinstance(images, list):
            inputs["pixel_values"] = inputs.pixel_values[None]
            inputs["pixel_mask"] = inputs.pixel_mask[None]
        return model(**inputs).logits[0]

    return logits, model.config, processor


@pytest.mark.parametrize("name", ["pretrained", "retrieval"])
# transformers' default image backend rounds some pixels the other way from Pillow.
@pytest.mark.parametrize(("options", "tolerance"), [({"backend": "pil"}, 5e-5), ({}, 1e-3)])
def test_an_export_gives_our_match_scores(runs, name, options, tolerance):
    logits, *_ = exported(runs, name, transformers.ViltForImageAndTextRetrieval, **options)
    expected = [[logits(image, text).item() for text in TEXTS] for image in IMAGES]
    assert np.std(expected) > 0.01
    np.testing.assert_allclose(load(runs / name).score(IMAGES, TEXTS), expected, atol=tolerance)


@pytest.mark.parametrize("name", ["pretrained", "cut"])
def test_an_export_fills_masks_as_we_do(runs, name):
    logits, _, processor = exported(runs, name, transformers.ViltForMaskedLM, backend="pil")
    best = logits(IMAGES[0], "a [MASK] ring")[2].softmax(dim=0).topk(3)
    (filled,) = load(runs / name).fill_mask(IMAGES[0], "a [MASK] ring", top=3)
    assert [token for token, _ in filled] == processor.tokenizer.convert_ids_to_tokens(best.indices)
    assert [p for _, p in filled] == pytest.approx(best.values.tolist(), abs=1e-4)


def test_an_export_answers_as_we_do(runs):
    logits, config, _ = exported(runs, "questions", transformers.ViltForQuestionAnswering)
    expected = [config.id2label[logits(IMAGES[1], text).argmax().item()] for text in TEXTS]
    assert load(runs / "questions").answer(IMAGES[1], TEXTS) == expected


@pytest.mark.parametrize(("name", "images_per_text"), [("pairs", 2), ("single", 1)])
def test_an_export_judges_as_we_do(runs, name, images_per_text):
    logits, *_ = exported(runs, name, transformers.ViltForImagesAndTextClassification)
    expected = [logits(IMAGES[:images_per_text], text).softmax(dim=0)[1].item() for text in TEXTS]
    actual = load(runs / name).judge(IMAGES[0], TEXTS, *IMAGES[1:images_per_text])
    assert actual == pytest.approx(expected, abs=1e-4)


def assert_same_weights(run, original):
    actual, _ = load_model(run / "weights.safetensors")
    expected, _ = load_model(original / "weights.safetensors")
    assert actual.blueprint.heads.answers == expected.blueprint.heads.answers
    assert actual.blueprint.model.heads == expected.blueprint.model.heads
    for name, tensor in expected.state_dict().items():
        assert torch.equal(actual.state_dict()[name], tensor)


@pytest.mark.parametrize("name", ["pretrained", "retrieval", "questions", "pairs", "single"])
def test_importing_an_export_loses_nothing(runs, tmp_path, name):
    outcome = maskmill("import", runs / f"{name}-hf", tmp_path / "back")
    assert outcome.code == 0, outcome.err
    assert_same_weights(tmp_path / "back", runs / name)


def test_a_folder_that_transformers_saved_imports_with_its_tied_decoder(tmp_path):
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config = transformers.ViltConfig(
        vocab_size=load_tokenizer("scenes").size, image_size=64, **shape
    )
    source = transformers.ViltForMaskedLM(config)
    source.save_pretrained(tmp_path / "hf")
    outcome = maskmill("import", tmp_path / "hf", tmp_path / "run", "--tokenizer", "scenes")
    assert outcome.code == 0, outcome.err
    model, _ = load_model(tmp_path / "run/weights.safetensors")
    assert torch.equal(model.mlm_score.decoder.weight, source.mlm_score.decoder.weight)


class MakesAFile:
    """An object whose pickle creates the file `path` if an unpickler runs its code."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_an_original_checkpoint_imports_without_running_its_code(runs, tmp_path, monkeypatch):
    # Like Lightning's checkpoints, this one names classes from packages that are not installed.
    uninstalled = types.ModuleType("sacred")
    uninstalled.ReadOnlyDict = type("ReadOnlyDict", (dict,), {"__module__": "sacred"})
    uninstalled.Callback = type("Callback", (), {"__module__": "sacred"})
    state = load_model(runs / "pretrained/weights.safetensors")[0].state_dict()
    checkpoint = {
        "state_dict": state | {"text_embeddings.position_ids": torch.arange(32)},
        "hyper_parameters": uninstalled.ReadOnlyDict(seed=0),
        "callbacks": {uninstalled.Callback: MakesAFile(tmp_path / "ran")},
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "sacred", uninstalled)
        torch.save(checkpoint, tmp_path / "vilt.ckpt")
    options = ("--tokenizer", "scenes", "--heads", 2)
    outcome = maskmill("import", tmp_path / "vilt.ckpt", tmp_path / "run", *options)
    assert outcome.code == 0, outcome.err
    assert not (tmp_path / "ran").exists()
    assert_same_weights(tmp_path / "run", runs / "pretrained")


def test_import_names_a_missing_tensor_and_writes_nothing(runs, tmp_path):
    state = load_model(runs / "pretrained/weights.safetensors")[0].state_dict()
    del state["pooler.dense.bias"]
    torch.save({"state_dict": state}, tmp_path / "vilt.ckpt")
    (tmp_path / "page.ckpt").write_text("<html>404</html>")
    for file, message in (
        ("vilt.ckpt", "pooler.dense.bias is missing"),
        ("page.ckpt", "not a checkpoint"),
    ):
        outcome = maskmill("import", tmp_path / file, tmp_path / "run")
        assert outcome.code == 2
        assert message in outcome.err
    assert not (tmp_path / "run").exists()


def test_neither_command_overwrites_anything(runs):
    assert maskmill("export", runs / "pairs", runs / "single-hf").code == 2
    assert maskmill("import", runs / "pairs-hf", runs / "single").code == 2


def test_load_takes_paths_and_explains_misuse(runs, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    model = load(runs / "pretrained")
    assert model.score(tmp_path / "a.png", TEXTS[0]) == model.score(IMAGES[:1], TEXTS[:1])
    assert model.score([], TEXTS).shape == (0, 3)
    for misuse, message in (
        (lambda: model.answer(IMAGES[0], "what?"), "no question head"),
        (lambda: model.fill_mask(IMAGES[0], "no gap"), "for each token to fill"),
        (lambda: model.score(tmp_path / "b.png", "a"), "not a readable image"),
        (lambda: load(runs / "questions").answer(IMAGES, TEXTS), "2 images for 3 texts"),
        (lambda: load(runs / "pairs").judge(IMAGES[0], "a"), "Give right_images"),
        (lambda: load(tmp_path), "finished run"),
    ):
        with pytest.raises(InputError, match=message):
            misuse()
