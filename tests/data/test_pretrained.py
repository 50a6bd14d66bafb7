"""Pretrained parts, by name or by folder: backbones, text models and tokenizers."""

import hashlib
import json
import shutil
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import SCENE_IMAGES, maskmill, noise_image
from huggingface_hub import errors
from runs import column, plan_of, result, trained
from safetensors.torch import load_file
from torch.nn import functional as F

import maskmill as package
from maskmill.core.errors import InputError
from maskmill.core.settings import BackboneSettings, ModelSettings, TextSettings
from maskmill.data.edits.vocabulary import Editable
from maskmill.data.fetch import hub
from maskmill.data.images.backbone import Backbone, in_half_precision
from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.masking import Captions
from maskmill.models.api import Heads
from maskmill.models.packing import pack_pairs, pack_texts
from maskmill.models.vilt.model import Vilt, ViltBlueprint
from maskmill.models.vilt.text_init import load_text_model
from maskmill.runs.pins import pinned_weights
from maskmill.study.recipes.paths import Paths

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SETTINGS = ModelSettings(16, 2, 2, 2, text_init="a/b")
ONE_TASK = "tasks: {pairs: null, questions: null, retrieval: {finetune: false, zero_shot: false}}\n"


def test_dinov2_s_cells_are_its_pooled_patches_and_its_class_token(hub_file):
    name = "facebook/dinov2-small"
    image = noise_image(56, 56)
    hub_file(name, "model.safetensors")
    features = Backbone(BackboneSettings(name, 56, 2)).features([image])[0]
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(name)(**pixels).last_hidden_state[0]
    upper_right = states[1:].view(4, 4, -1)[:2, 2:].mean(dim=(0, 1))
    expected = torch.cat([F.layer_norm(part, (384,)) for part in (upper_right, states[0])])
    np.testing.assert_allclose(features[0, 1], expected, atol=1e-2)


def from_timm(name):
    def save(folder):
        timm.models._hub.save_for_hf(timm.create_model(name), folder, safe_serialization=True)

    return save


def from_transformers(kind, **config):
    def save(folder):
        model_config = getattr(transformers, f"{kind}Config")(**config)
        getattr(transformers, f"{kind}Model")(model_config).save_pretrained(folder)
        scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (folder / hub.PROCESSOR_FILE).write_text(json.dumps(scaling))

    return save


@pytest.mark.parametrize(
    ("save", "width"),
    [
        (from_timm("test_vit"), 2 * 64),
        (from_timm("test_convnext"), 64),
        (from_timm("test_mambaout"), 64),  # channels last
        (from_transformers("ResNet", depths=[1], hidden_sizes=[12], embedding_size=4), 12),
        (from_transformers("Swin", embed_dim=8, depths=[1, 1], num_heads=[1, 1]), 16),
        (from_transformers("CLIP", vision_config=SMALL, text_config=SMALL), 2 * 16),
        (from_transformers("Dinov2WithRegisters", **SMALL), 2 * 16),
    ],
    ids=["vit", "convnext", "mambaout", "resnet", "swin", "clip", "registers"],
)
def test_any_image_model_gives_a_grid_that_depends_on_the_image(tmp_path, save, width):
    save(tmp_path)
    features = Backbone(BackboneSettings(str(tmp_path), 64, 2)).features(
        [noise_image(9, 9, n) for n in (0, 1)]
    )
    assert features.shape == (2, 2, 2, width)
    assert not np.array_equal(features[0], features[1])
    assert not np.array_equal(features[0, 0, 0], features[0, 1, 1])


@pytest.mark.parametrize("keeps_older_file", [False, True])
def test_a_whole_processor_s_file_scales_a_backbone_s_pixels(tmp_path, keeps_older_file):
    folder = tmp_path / "net"
    from_transformers("ResNet", depths=[1], hidden_sizes=[12], embedding_size=4)(folder)
    scaling = {"image_mean": [0.1] * 3, "image_std": [0.2] * 3}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": scaling}))
    if not keeps_older_file:
        (folder / hub.PROCESSOR_FILE).unlink()
    name, models = hub.name_of_folder(folder), tmp_path / "models"
    hub.write_origin(name, folder, models)
    for file in hub.NETWORK_FILES:
        hub.fetch(name, file, models)
    shutil.rmtree(folder)
    assert Backbone(BackboneSettings(name, 64, 2), models)._network.mean == [0.1] * 3


def test_a_backbone_computes_on_its_device(tmp_path):
    from_timm("test_vit")(tmp_path)
    devices = []

    def record(module, inputs):
        devices.extend(x.device.type for x in (*inputs, *module.parameters(recurse=False)))

    # The device "meta" stands in for a GPU. Its tensors have no values to bring to the host.
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(record),
        patch.object(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape, dtype=x.dtype)),
    ):
        assert Backbone(BackboneSettings(str(tmp_path), 64, 2), device="meta").width == 128
    assert set(devices) == {"meta"}


@pytest.mark.parametrize(
    ("scales", "precisions"),
    [
        ((1, 1, 1), "16 32 16 16"),
        ((1, 1e6, 1), "16 32 16 32 16"),  # Only the batch that overflows is computed again.
        ((1e-9, 1, 1), "16 32 32 32"),  # fp16 rounds the first batch to 0.
    ],
)
def test_features_are_computed_in_half_only_where_that_changes_nothing(scales, precisions):
    weights = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    used = []

    def encode(batch):
        hidden = F.linear(torch.tensor(batch), weights)
        used.append(str(torch.finfo(hidden.dtype).bits))
        return F.normalize(hidden.float(), eps=1e-30).half().numpy()

    in_half = in_half_precision(encode, "cpu")
    features = [in_half([[float(scale)] * 8]) for scale in scales]
    assert " ".join(used) == precisions
    np.testing.assert_allclose(features, [encode([[1.0] * 8])] * 3, atol=2e-3)


def test_a_text_model_is_no_backbone(tmp_path):
    from_transformers("Bert", **SMALL)(tmp_path)
    with pytest.raises(InputError, match="it takes no images"):
        Backbone(BackboneSettings(str(tmp_path)))


def text_model(kind, folder, vocabulary=50, **more):
    """Save a small masked language model with perturbed weights in `folder`, and return it."""
    shape = {"hidden_dim" if kind == "DistilBert" else "intermediate_size": 32}
    config = getattr(transformers, f"{kind}Config")(vocab_size=vocabulary, **SMALL, **shape, **more)
    model = getattr(transformers, f"{kind}ForMaskedLM")(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for parameter in model.parameters():  # With gains of 1, two swapped ones would go unseen.
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def vilt(settings=SETTINGS, vocabulary=50):
    heads = Heads(mlm=True, mlm_tokens=(7, 9, 30))
    return Vilt(
        ViltBlueprint(settings, SCENE_IMAGES, TextSettings(), vocabulary, 768, heads)
    ).initialise(0)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["Bert", "Roberta", "DistilBert"])
def test_text_init_gives_the_source_model_s_logits_for_a_text_alone(tmp_path, kind):
    source = text_model(kind, tmp_path)
    model = vilt().eval()
    load_text_model(model, tmp_path)
    ids = np.random.default_rng(0).integers(5, 50, (1, 12))
    first = np.array([0])
    text = model.text_tokens(pack_texts(ids, np.array([12])))
    pairs = pack_pairs(np.array([12]), first, first, first, class_token=False)
    expected = source(torch.from_numpy(ids)).logits[0][:, [7, 9, 30]]
    torch.testing.assert_close(
        model.mlm_score(model.fuse_packed(text, text[:0], pairs, None)), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "config", "vilt_options", "message"),
    [
        (
            "Bert",
            {},
            {"settings": replace(SETTINGS, layers=3, heads=4)},
            "model.layers to 2, model.heads to 2",
        ),
        ("Bert", {}, {"vocabulary": 60}, "has 50 tokens, and text.tokenizer has 60"),
        ("Bert", {"hidden_act": "tanh"}, {}, "do not compute what BERT's do"),
        ("Albert", {"embedding_size": 16}, {}, "not laid out as BERT is"),
    ],
)
def test_a_text_model_that_does_not_fit_is_refused(tmp_path, kind, config, vilt_options, message):
    text_model(kind, tmp_path, **config)
    with pytest.raises(InputError, match=message):
        load_text_model(vilt(**vilt_options), tmp_path)


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_other_tokenizers_give_their_own_ids_and_whole_words(hub_file, name):
    path = hub_file(name, "tokenizer.json")
    tokenizer = hub.load_tokenizer(name)
    text = "A  snowboarder jumps, then <mask> falls ."
    reference = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
    plain = tokenizer.encode(["Two dogs run."], 9)
    assert plain.token_ids[0, : plain.lengths[0]].tolist() == reference("Two dogs run.").input_ids
    encoded = tokenizer.encode([text], 24)
    assert tokenizer.mask_id == reference.convert_tokens_to_ids("<mask>")
    assert tokenizer.mask_id not in {*encoded.token_ids[0], *tokenizer.ordinary_ids}
    assert tokenizer.encode(["a [MASK]"], 8, keep_masks=True).token_ids[0, 2] == tokenizer.mask_id
    captions = Captions(encoded.word_ids, tokens=tokenizer.spelling[encoded.token_ids])
    numbered = dict(zip(encoded.word_ids[0].tolist(), captions.words[0].tolist(), strict=True))
    # SentencePiece would find a typed mask token, so there it is read as an unknown word.
    words = [numbered[n].lower().replace("<unk>", "<mask>") for n in range(max(numbered) + 1)]
    assert words == tokenizer.words(text)
    assert words == [word for chunk in text.split(" ") for word in tokenizer.words(chunk)]
    assert words[:2] == ["a", "snowboarder"]
    assert text[encoded.offsets[0, encoded.word_ids[0] == 1][0] :].startswith("snowboarder")
    editable = Editable(tokenizer).words(encoded.token_ids, encoded.word_ids)
    assert {"then", "falls"} <= set(captions.words[editable]) - {"snowboarder"}


def test_a_tokenizer_without_a_token_to_end_a_text_is_refused(hub_file):
    with pytest.raises(InputError, match="has no token to end a text"):
        TextTokenizer(hub_file("openai-community/gpt2", "tokenizer.json").read_text())


def test_a_study_runs_on_folders_with_roberta_s_tokenizer_and_names_them_by_content(
    tmp_path, hub_file
):
    text_model("Roberta", tmp_path / "my roberta", 50_265)
    shutil.copy(hub_file("FacebookAI/roberta-base", "tokenizer.json"), tmp_path / "my roberta")
    vit = transformers.ViTModel(transformers.ViTConfig(**SMALL, intermediate_size=32))
    vit.save_pretrained(tmp_path / "vit", max_shard_size="20KB")
    (tmp_path / "vit" / hub.PROCESSOR_FILE).write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    text = ONE_TASK + "text: {tokenizer: ./my roberta}\nmodel: {text_init: my roberta}\n"
    text += "pretrain: {mlm_vocabulary: corpus}\nimages: {backbone: {name: vit, size: 32}}"
    plan, runs = trained(tmp_path, text, fetch=True)
    assert 0.05 < np.mean(column(runs[0], "realised_rate")) < 0.3
    assert result(runs[0])["pmi"]["coverage"] > 0.1
    assert len(package.load(runs[0]).fill_mask(noise_image(9, 9), "a [MASK] ring")) == 1
    assert str(tmp_path) not in (runs[0] / "spec.json").read_text()

    (tmp_path / "vit").rename(tmp_path / "moved")
    text = text.replace("name: vit", "name: moved")
    assert plan_of(tmp_path, text).runs == plan.runs
    (tmp_path / "moved" / hub.PROCESSOR_FILE).unlink()
    assert plan_of(tmp_path, text).runs[0] != plan.runs[0]
    with pytest.raises(InputError, match=r"line \d: images.backbone.name: './gone' is neither"):
        plan_of(tmp_path, text.replace("moved", "./gone"))


def test_a_model_with_only_a_vocabulary_or_pickled_weights_is_converted(tmp_path, tiny_bert, bert):
    hub.fetch(tiny_bert, "tokenizer.json", tmp_path)
    converted = hub.load_tokenizer(tiny_bert, tmp_path)
    text = ["A Snowboarder's café"]
    assert (converted.encode(text, 12).token_ids == bert.encode(text, 12).token_ids).all()
    folder = tmp_path / "old"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    torch.save({"w": torch.ones(2)}, folder / "pytorch_model.bin")
    name = hub.name_of_folder(folder)
    hub.write_origin(name, folder, tmp_path)
    hub.fetch(name, "model.safetensors", tmp_path)
    assert load_file(tmp_path / name / "model.safetensors")["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            errors.GatedRepoError("403", response=Mock(headers={})),
            "this model is gated. Ask for access",
        ),
        (
            errors.RepositoryNotFoundError("404", response=Mock(headers={})),
            "no such model, or it is private",
        ),
        (ConnectionError("no route"), "(no route). Check the name and the network"),
    ],
)
def test_a_missing_or_gated_model_is_reported(tmp_path, error, message):
    with patch("huggingface_hub.hf_hub_download", side_effect=error):
        for file in (*hub.NETWORK_FILES, "tokenizer.json"):
            outcome = maskmill("download-model", "some/model", file, tmp_path)
            assert outcome.code == 2
            assert outcome.err.startswith("Error: some/model: ")
            assert message in outcome.err
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(("status", "code"), [(404, 0), (503, 2)])
def test_only_a_404_means_that_a_model_has_no_processor(tmp_path, status, code):
    (tmp_path / "config.json").write_text('{"image_size": 32}')

    def download(name, file, revision):
        if file == hub.CONFIG_FILE:
            return str(tmp_path / file)
        cause = errors.HfHubHTTPError(str(status), response=Mock(status_code=status, headers={}))
        raise errors.LocalEntryNotFoundError("not in the cache") from cause

    with patch("huggingface_hub.hf_hub_download", download):
        outcome = maskmill("download-model", "some/model", "config.json", tmp_path / "models")
    assert outcome.code == code
    assert (tmp_path / "models/some/model/config.json").exists() == (code == 0)


def test_a_shipped_model_is_downloaded_at_its_pinned_commit(hub_file):
    name = "google-bert/bert-base-uncased"
    assert hub_file(name, "tokenizer.json").parent.name == hub.REVISIONS[name]


def test_a_backbone_that_does_not_say_how_to_scale_pixels_is_refused(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="does not say how its pixels are scaled"):
        Backbone(BackboneSettings(str(tmp_path)))


def test_other_weights_under_a_name_that_earlier_runs_read_are_refused(tmp_path):
    paths = Paths.of(results=tmp_path)
    recipe = Mock(parts=list, model_files=lambda: ["a/b/config.json", "a/b/model.safetensors"])

    def download(content):
        shutil.rmtree(paths.cache, ignore_errors=True)
        (tmp_path / "served").write_bytes(content)
        with patch("huggingface_hub.hf_hub_download", return_value=str(tmp_path / "served")):
            hub.fetch("a/b", hub.WEIGHTS_FILE, paths.models)

    for _ in range(2):
        download(b"first")
        assert pinned_weights(recipe, paths) == {"a/b": hashlib.sha256(b"first").hexdigest()}
    download(b"later")
    with pytest.raises(InputError, match="not the weights that the earlier runs"):
        pinned_weights(recipe, paths)
