"""Every key that is part of a run's name has its effect, or is refused.

Each key gets another value under each family and kind of objective. If the study is accepted, the
weights or the outcomes must change. If it is refused as having no effect, a study that inherits the
value must train to the same weights and outcomes, or else the refusal would be false.
"""

import hashlib
import json
import re
import typing
from dataclasses import fields, is_dataclass

import pyarrow.parquet as pq
import pytest
from helpers import STUDIES, maskmill, noise_image
from pydantic import BaseModel
from runs import COMMANDS, copy_examples, plan_of, train
from safetensors.numpy import load_file
from tiny_checkpoints import save_checkpoint

from maskmill.api.changes import Changes
from maskmill.core.errors import InputError
from maskmill.data.sources.scene_language import PIECES
from maskmill.planning.plan import Plan
from maskmill.planning.starting import write_specs
from maskmill.study import loading
from maskmill.study.schema import Study

TRAINING = {"steps": 3, "batch_size": 4, "warmup": 0, "lr": 0.01}
ENCODER = {"width": 8, "layers": 2, "heads": 2, "mlp_ratio": 2}
BASE = {
    "datasets.scenes": {"source": "scenes", "sizes": {"train": 8, "dev": 3, "test": 4}},
    "datasets.more": {"source": "scenes", "sizes": {"train": 5, "dev": 2, "test": 3}},
    "datasets.yet_more": {"source": "scenes", "sizes": {"train": 4, "dev": 2, "test": 3}},
    "datasets.asked": {"source": "scene_questions", "sizes": {"train": 8, "dev": 2, "test": 3}},
    "text": {"tokenizer": "scenes", "tagger": "scenes", "max_tokens": 32},
    "images": {"size": 8, "patch": 4},
    "model": ENCODER | {"init_std": 0.2},
    "vilem": {
        "image": ENCODER | {"size": 8, "patch": 4},
        "text": ENCODER,
        "embedding": 4,
        "init_std": 0.2,
        "momentum": 0.5,
        "pretrain": TRAINING,
    },
    "editor": "bert",
    "pmi": {"min_count": 2, "keep_fraction": 0.5},
    "pretrain": TRAINING | {"data": ["scenes"]},
    "tasks.t": TRAINING | {"data": "scenes", "negatives": 2, "vilem": TRAINING},
    "grid": {"rates": [0.5]},
    "compute.accelerator": "cpu",
}
OFF = {"mlm": 0, "itm": 0, "alignment": 0}
CONTEXTS = {
    "vilt": {},
    "vilt, mlm alone": {"pretrain.objectives": OFF | {"mlm": 1}},
    "vilt, no mlm": {"grid.strategies": ["no_mlm"]},
    "vilt, contrastive": {
        "pretrain.objectives": OFF | {"contrastive": 1},
        "tasks.t.scorer": "dual",
    },
    "vilt, edits": {"pretrain.objectives": OFF | {"edit_detection": 1}},
    "vilt, own loss": {"pretrain.objectives": OFF | {"plugs:Reads": 1}},
    "vilem": {"family": "vilem"},
    "vilem, masks": {"family": "vilem", "pretrain.objectives": {"mlm": 1, "edit_detection": 0}},
    "vilem, baseline": {"grid.strategies": ["vilem_baseline"]},
    "clip": {"model.checkpoint": "clip"},
    "own, fuses": {"family": "cross_attention:FAMILY"},
    "own, embeds": {"family": "plugs:BAG", "pretrain.objectives": {"sigmoid:Sigmoid": 1}},
}
PLUGS = """
from dataclasses import dataclass
import numpy as np
from torch import nn
from maskmill.models.api import Family
from maskmill.objectives import View

class Reads(nn.Module):
    def views(self, step, draws):
        return [View("reads", step.corrupted, step.other_images)]
    def count(self, step):
        return step.size
    def loss(self, outputs, batch):
        return outputs["reads"].states[:, 0].sum()

@dataclass(frozen=True)
class Settings:
    width: int

class Bag(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.words = nn.Embedding(setup.vocabulary, setup.settings.width)
        self.pixels = nn.Linear(3 * setup.images.size**2, setup.settings.width)
    def embed_texts(self, texts):
        return (self.words(texts.ids) * texts.mask[:, :, None]).sum(1)
    def embed_images(self, images):
        return self.pixels(images.floats().flatten(1))

BAG = Family(Bag, {"contrastive": 1}, Settings, image_form="squares")

def first(captions, rate, draws, *, words=1):
    return captions.maskable & (captions.word_ids < words)
first.needs_pmi = False

def rows(path):
    return [{"image": f"{n}.png", "text": "a red ring"[: 5 + n]} for n in range(12)]
"""

# A case is the key's other value, and what the study needs besides for the key to matter.
PMI = {"grid.strategies": ["pmi"]}
WORDS = {"text.tokenizer": "bert"}
BACKBONE = {"images.backbone": {"name": "vit", "size": 32}}
OWN = WORDS | {
    "text.tagger": "en_core_web_sm",
    "datasets.own": {"path": "own.csv", "sizes": {"dev": 2, "test": 3}},
    "pretrain.data": ["own"],
    "tasks.t.data": "own",
}
ASKED = {"tasks.t": {"data": "asked", "min_answer_count": 1, "vilem": None, "scorer": "auto"}}
OBLONG = OWN | {"datasets.own": OWN["datasets.own"] | {"path": "oblong.csv"}}
RERANK = {"tasks.t.rerank.k": 4}


def under(prefix, cases):
    return {f"{prefix}.{key}": case for key, case in cases.items()}


def training(prefix):
    values = {"batch_size": 6, "steps": 4, "lr": 0.1, "warmup": 0.7, "weight_decay": 0.5}
    cases = {key: (value, {}) for key, value in (values | {"beta1": 0.1, "beta2": 0.1}).items()}
    sgd = {f"{prefix}.optimizer.path": "torch.optim.SGD"}
    cases |= {"schedule": ("constant", {}), "clip_norm": (1e-6, {}), "freeze": (["*.bias"], {})}
    cases["optimizer.path"] = ("torch.optim.SGD", {})
    cases["optimizer.arguments"] = ({"momentum": 0.9}, sgd)
    return under(prefix, cases | {"epochs": (2, {f"{prefix}.steps": None, f"{prefix}.epochs": 1})})


def shape(prefix):
    values = {"width": 12, "layers": 3, "heads": 4, "mlp_ratio": 1}
    return under(prefix, {key: (value, {}) for key, value in values.items()})


def dual_training(prefix):
    return training(prefix) | under(prefix, {"image_lr_factor": (3, {}), "augment": (True, {})})


# These keys decide what a store holds, whatever is then trained on it. They are tried with ViLT.
DATA_CASES = {
    "datasets.asked.source": ("scene_pairs", ASKED),
    "datasets.scenes.sizes": ({"train": 9}, {}),
    "datasets.own.columns": ({"text": "other"}, OWN),
    "datasets.own.encoding": ("utf-16-le", OWN),
    "datasets.own.format": ("jsonl", OWN),
    "datasets.own.reader": ("plugs:rows", OWN),
    "text.tokenizer": ("bert", {}),
    "text.tagger": ("en_core_web_sm", {"grid.strategies": ["noun_verb"]}),
    "text.max_tokens": (6, {}),
    "pretrain.keep_out": (
        ["leaky"],
        OWN | {"datasets.leaky": {"path": "leaky.csv"}},
    ),
}
CASES = {
    "images.size": (12, {}),
    "images.patch": (2, {}),
    "images.fast_resize": (True, {"images.size": 20}),
    "images.backbone.name": ("other_vit", BACKBONE),
    "images.backbone.size": (48, BACKBONE),
    "images.backbone.grid": (1, BACKBONE),
    "images.backbone.crops": (True, BACKBONE),
    "images.divisor": (8, {"images.size": 12}),
    "images.crop": (True, OBLONG),
    "images.resample": ("bilinear", {}),
    "family": ("plugs:BAG", {}),
    **shape("model"),
    "model.dropout": (0.5, {}),
    "model.init_std": (0.4, {}),
    "model.init": ("vit", {}),
    "model.text_init": ("bert", WORDS),
    "model.options": ({"image_layers": 2}, {}),
    **shape("vilem.image"),
    **shape("vilem.text"),
    "vilem.image.init": ("vit", {}),
    "vilem.image.size": (12, {}),
    "vilem.image.patch": (2, {}),
    "vilem.image.frozen": (True, {"vilem.image.init": "vit"}),
    "vilem.text.init": ("bert", WORDS),
    "vilem.fusion_layers": (2, {}),
    "vilem.embedding": (6, {}),
    "vilem.dropout": (0.5, {}),
    "vilem.init_std": (0.4, {}),
    "vilem.temperature": (0.4, {}),
    "vilem.momentum": (0.1, {}),
    "vilem.queue": (0, {}),
    "vilem.distillation": (1.0, {}),
    "vilem.fusion_blocks": ("last", {}),
    "vilem.raw_states": (False, {}),
    **dual_training("vilem.pretrain"),
    "vilem.more_data": (
        ["more", "yet_more"],
        {"grid.strategies": ["vilem_more_data"], "vilem.more_data": ["more"]},
    ),
    "editor": ("other_bert", {}),
    "pmi.score": ("levine", PMI),
    "pmi.min_count": (6, PMI),
    "pmi.keep_fraction": (0.05, PMI),
    "pmi.max_per_length": (1, PMI),
    **training("pretrain"),
    "pretrain.augment": (True, {}),
    "pretrain.image_lr_factor": (3, {}),
    "pretrain.image_masking.strategy": ("block", {"pretrain.image_masking.rate": 0.5}),
    "pretrain.image_masking.rate": (0.25, {}),
    "pretrain.masked_inputs": (["itm"], {}),
    "pretrain.data": (["more"], {}),
    "pretrain.max_patches": (1, {}),
    "pretrain.alignment_weight": (5.0, {}),
    "pretrain.mlm_vocabulary": ("corpus", {}),
    "pretrain.corruption": ({"mask": 0, "random": 0.2, "keep": 0.4, "edit": 0.4}, {}),
    "pretrain.neighbour_negatives": (True, {}),
    "pretrain.mlm_image": (False, {}),
    "pretrain.final_rate": (1.0, {}),
    "pretrain.objectives": ({"contrastive": 3}, {}),
    "pretrain.objectives.mlm": (2, {}),
    "pretrain.literal_rates": (True, {"grid.strategies": ["span"]}),
    "pretrain.strategy_options": ({"words": 4}, {"grid.strategies": ["plugs:first"]}),
    "pretrain.snapshots": ([1], {}),
    **training("tasks.*"),
    "tasks.*.data": ("more", {}),
    "tasks.*.train_splits": (["train", "dev"], {}),
    "tasks.*.splits": (["dev"], {}),
    "tasks.*.head_lr_factor": (9, {}),
    "tasks.*.augment": (True, {}),
    "tasks.*.negatives": (3, {}),
    "tasks.*.min_answer_count": (2, ASKED),
    "tasks.*.captions_per_image": (1, {}),
    "tasks.*.text_only": (True, {}),
    "tasks.*.zero_shot": (True, {}),
    "tasks.*.finetune": (False, {}),
    "tasks.*.scorer": ("dual", {"tasks.t.scorer": "auto"}),
    **dual_training("tasks.*.vilem"),
    "tasks.*.vilem.size": (12, {}),
    "tasks.*.rerank.k": (1, RERANK),
    "tasks.*.rerank.by": ("vilem", RERANK),
    "tasks.*.rerank.compare": (True, RERANK),
    "grid.strategies": (["whole_word", "span"], {}),
    "grid.rates": ([0.2, 0.9], {}),
    "grid.pretrain_seeds": ([1], {}),
    "grid.finetune_seeds": ([1, 2], {}),
}
READ_OTHERWISE = {"datasets.own.encoding", "datasets.own.format"}  # The same table is then refused.
# The shares add up to 1, so they change together.
TRIED_TOGETHER = {f"pretrain.corruption.{key}" for key in ("mask", "random", "keep", "edit")}
# Where the rule does not hold to the letter: a key's contexts, and why that misleads nobody.
KNOWN = {
    "pretrain.mlm_vocabulary": (
        ("vilt, no mlm", "vilt, contrastive"),
        "It is refused. It would only resize a head that no loss trains.",
    ),
    "tasks.*.scorer": (
        ("vilem", "vilem, masks", "vilem, baseline", "own, embeds", "clip"),
        "`dual` is the scorer that these models get anyway.",
    ),
    "editor": (("vilem, masks",), "Two editors with one vocabulary can edit the same words."),
    "images.patch": (("own, embeds",), "The user's model is given it, and may ignore it."),
    "family": (("own, embeds",), "The case's value is this context's own."),
}
WITHOUT_A_CASE = {
    "tasks.*.prompts": "tests/scoring/test_choosing.py shows the classifier that they make.",
    "tasks.*.wrong_captions": "tests/scoring/test_choosing.py shows the task that it makes.",
    "pretrain.flops": "tests/training/test_flops.py shows it for three families.",
    "model.checkpoint": "tests/extending/test_checkpoints.py shows its effect for each kind.",
    "datasets.*.revision": "It is there to rename the runs of changed files, and does no more.",
    "datasets.*.leave_out": "tests/data/test_sources.py shows its effect on VQA2's store.",
    "datasets.*.largest_regions": "tests/data/test_sources.py shows it for Visual Genome.",
}
NOT_IN_NAMES = (
    *("version", "title", "note", "record", "compute", "budget", "analysis", "labels", "notebooks"),
    # These choose among runs, or set the other keys.
    *("variants", "grid.exclude", "grid.include", "grid.sweep", "grid.imported"),
    "grid.baselines",
    *("grid.shuffled_control", "tune"),
    *(f"datasets.*.{key}" for key in ("path", "images", "jobs", "threads", "min_coverage")),
    *(f"datasets.*.{key}" for key in ("max_rejected", "max_unknown", "max_cut", "accept")),
    "tasks.*.metrics",
)


def keys_of(kind, prefix=""):
    """Yield the schema's dotted keys, with * for a name of the user's choice."""
    if typing.get_origin(kind) is dict and is_dataclass(typing.get_args(kind)[1]):
        yield from keys_of(typing.get_args(kind)[1], f"{prefix}*.")
        return
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    if is_dataclass(kind):
        names = [each.name for each in fields(kind)]
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        names = kind.model_fields
    else:
        yield prefix.removesuffix(".")
        return
    for name in names:
        yield from keys_of(typing.get_type_hints(kind)[name], f"{prefix}{name}.")


def test_every_key_that_can_name_a_run_has_a_case():
    def can_name(key):
        is_listed = any(f"{key}.".startswith(f"{other}.") for other in NOT_IN_NAMES)
        return not (is_listed or key.endswith((".devices", ".micro_batch")))

    data = (re.sub(r"^datasets\.\w+", "datasets.*", key) for key in DATA_CASES)
    cases = {*CASES, *data, *WITHOUT_A_CASE, *TRIED_TOGETHER} - {
        "pretrain.corruption",
        "pretrain.objectives.mlm",
    }
    assert set(filter(can_name, keys_of(Study))) == cases


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with plug-ins, tiny pretrained models and two tables."""
    import torch
    import transformers

    folder = copy_examples(tmp_path_factory.mktemp("effects"))
    (folder / "plugs.py").write_text(PLUGS)
    size = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    size |= {"intermediate_size": 16, "initializer_range": 0.5}
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "spare", *reversed(PIECES)]
    for seed, prefix in enumerate(("", "other_")):
        torch.manual_seed(seed)
        bert = folder / f"{prefix}bert"
        config = transformers.BertConfig(vocab_size=len(pieces), **size)
        transformers.BertForMaskedLM(config).save_pretrained(bert)
        vocabulary = {piece: n for n, piece in enumerate(pieces)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(bert)
        (bert / "vocab.txt").write_text("\n".join(pieces))
        config = transformers.ViTConfig(image_size=8, patch_size=4, **size)
        transformers.ViTModel(config).save_pretrained(folder / f"{prefix}vit")
        transformers.ViTImageProcessor().save_pretrained(folder / f"{prefix}vit")
    colours = ["red", "white", "blue", "green"]
    rows = [f"{n}.png,a {colours[n % 4]} ring,the square is {colours[n % 3]}" for n in range(12)]
    for n in range(14):
        noise_image(8, 8, n).save(folder / f"{n}.png")
    (folder / "own.csv").write_text("\n".join(["image,caption,other", *rows]))
    for n in range(12):
        noise_image(12, 8, n).save(folder / f"wide{n}.png")
    (folder / "oblong.csv").write_text(
        "\n".join(["image,caption,other", *(f"wide{r}" for r in rows)])
    )
    save_checkpoint("clip", folder / "clip")
    leaks = [f"{n}.png,a ring,{'test' if n < 6 else 'train'}" for n in (*range(6), 12, 13)]
    (folder / "leaky.csv").write_text("\n".join(["image,caption,split", *leaks]))
    return folder


def planned(folder, *layers):
    """Return the plan of a study whose files have these dotted keys. The last is its own."""
    for n, keys in enumerate((BASE, *layers)):
        named = {key.replace("tasks.*", "tasks.t"): value for key, value in keys.items()}
        values = Changes.of(named).values | {"extends": f"layer{n - 1}" if n else None}
        (folder / f"layer{n}.yaml").write_text(json.dumps(values))
    config = {"study": folder / f"layer{len(layers)}.yaml", "results": folder / "results"}
    return Plan.from_config(config, STUDIES)


def carry_out(plan, recipe):
    folder = plan.paths.folder(recipe)
    if plan.done(recipe):
        return folder
    for part in recipe.parts():
        carry_out(plan, part)
    for name, _, file in (each.rpartition("/") for each in recipe.model_files()):
        assert maskmill("download-model", name, file, plan.paths.models).code == 0
    if not recipe.cache_folder:
        train(folder)
        return folder
    outcome = maskmill(COMMANDS[recipe.cache_folder], folder, "--cache", plan.paths.cache)
    if outcome.code == 2:
        raise InputError(outcome.err)
    assert outcome.code == 0, outcome.err
    return folder


def produced(plan, recipes):
    """Return the runs' weights and outcomes, without the settings that their files also hold."""
    write_specs(plan)
    found = set()
    for folder in (carry_out(plan, recipe) for recipe in recipes):
        for path in folder.glob("weights*.safetensors"):
            tensors = sorted(load_file(path).items())
            found.add(hashlib.sha256(b"".join(each.tobytes() for _, each in tensors)).hexdigest())
        found.update(str(pq.read_table(path).to_pydict()) for path in folder.glob("outcomes*"))
        found.add('"methods"' in (folder / "result.json").read_text())
    return found


def differ(one, other):
    """Return whether two plans give other weights or outcomes. It trains no more than it must."""
    for runs in (
        lambda plan: [cell.recipe.parent for cell in plan.cells],
        lambda plan: [cell.recipe for cell in plan.cells],
    ):
        are_renamed = {run.name for run in runs(one)} != {run.name for run in runs(other)}
        if are_renamed and produced(one, runs(one)) != produced(other, runs(other)):
            return True
    return False


def home_of(key):
    """Return the context in which a key must have its effect, so that no case is only refused."""
    if key.startswith(("vilem.", "tasks.*.vilem.", "editor")):
        return "vilem"
    homes = dict.fromkeys(("images.crop", "images.resample"), "own, embeds")
    return (homes | {"model.options": "own, fuses", "pretrain.image_lr_factor": "clip"}).get(
        key, "vilt"
    )


def fault(folder, name, key, value, needs):
    """Return what is wrong with how a key is treated in the context `name`, or None."""
    context = CONTEXTS[name]
    change = {key: value}
    if "grid.strategies" in context and "grid.strategies" in needs:
        needs = {}  # The context is an arm.
    try:
        before = planned(folder, context, needs, {})
        inherited = planned(folder, context, needs, change, {})
    except InputError as error:  # The value, or what it needs, does not suit this family.
        return str(error) if name == home_of(key) else None
    try:
        planned(folder, context, needs, change)
    except InputError as error:
        assert "no effect" in str(error) or "the same runs" in str(error)
        if name == home_of(key):
            return str(error)
        return "is refused, but has an effect" if differ(before, inherited) else None
    try:
        return None if differ(before, inherited) else "is accepted, but has no effect"
    except InputError as error:
        return None if key in READ_OTHERWISE else str(error)


# CI has time for one context of each family.
IN_CI = ("vilt", "vilem", "clip", "own, fuses")


@pytest.mark.slow
@pytest.mark.parametrize(
    "context",
    [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.long) for name in CONTEXTS],
)
def test_another_value_changes_the_weights_or_outcomes_or_is_refused(folder, context, monkeypatch):
    # The files are JSON. Parsing them as YAML would take as long as the training.
    monkeypatch.setattr(loading, "read_yaml", lambda path: (json.loads(path.read_text()), {}))
    cases = CASES | (DATA_CASES if context == "vilt" else {})
    tried = (key for key in cases if context not in KNOWN.get(key, [()])[0])
    faults = {key: fault(folder, context, key, *cases[key]) for key in tried}
    assert not any(faults.values()), "\n".join(f"{k} {text}" for k, text in faults.items() if text)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("model: {options: {depth: 3}}", r"line 2: model\.options: .* only a family of your own"),
        ("vilem: {queue: 5, momentum: 0.5}", r"^[^\n]*line 2: vilem: .* no arm is ViLEM's[^\n]*$"),
        ("pretrain: {steps: 5, epochs: 3}", r"pretrain\.epochs: .* `steps` sets the length"),
        ("pretrain: {steps: 5, flops: 1e9}", r"pretrain\.steps: .* `pretrain\.flops` sets the"),
        ("pretrain: {max_patches: 50}", r"no image has more than 6 patches"),
        ("tasks: {pairs: {negatives: 3}}", r"tasks\.pairs\.negatives: .* it is for retrieval"),
        (
            "variants: {v: {pretrain: {lr: 0.1}}}\npretrain: {lr: 0.2}\n"
            "grid: {strategies: [uniform+v]}",
            r"line 3: pretrain\.lr: .* every arm's variant sets it again",
        ),
        (
            "variants: {v: {pmi: {min_count: 5}}}\ngrid: {strategies: [pmi, uniform+v]}",
            r"variants\.v\.pmi: .* no strategy reads a PMI table",
        ),
        ("variants: {v: {pretrain: {lr: 0.1}}}", r"variants\.v: no arm uses this variant"),
        ("datasets: {more: {path: a.csv}}", r"datasets\.more: no run reads this data set"),
        ("grid: {sweep: {vilem.queue: [1, 2]}}", r"grid\.sweep\.vilem"),
        (
            "tasks: {pairs: {lr: 0.3}}\ngrid: {exclude: [{task: pairs}]}",
            r"tasks\.pairs: .* the grid scores no model on this task",
        ),
        (
            "tasks: {retrieval: {text_only: true}}\ngrid: {strategies: [uniform, vilem]}",
            r"vilem cannot do without images",
        ),
    ],
)
def test_a_refusal_names_the_line_the_key_and_the_reason(tmp_path, text, told):
    with pytest.raises(InputError, match=told):
        plan_of(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "pretrain: {max_patches: 200, objectives: {contrastive: 0}}\nvilem: {distillation: 0.4}",
        "vilem: {queue: 5}\ngrid: {strategies: [uniform, vilem]}",
        "vilem: {queue: 5}\ntasks: {retrieval: {rerank: {k: 3}}}",
        "datasets: {fetched: {source: flickr8k}}",
    ],
)
def test_a_default_and_a_key_that_one_arm_reads_are_no_fault(tmp_path, text):
    assert plan_of(tmp_path, text).runs
