"""Choices and classes, from a study's file to its outcomes."""

import json
import re

import numpy as np
import pytest
import torch
from helpers import SCENE_IMAGES, STUDIES, build_store, tiny_model
from own_data import STUDY, write_own
from runs import build, column, result, scores_of, train
from torch.nn import functional as F

from maskmill.analysis import load_outcomes
from maskmill.core.errors import InputError
from maskmill.core.settings import FinetuneSettings
from maskmill.data.sources.scenes import describe, render_png, scenes_of
from maskmill.data.store.choices import choices_of, require_answerable
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.data.text.wrong_captions import WrongCaptions
from maskmill.models.api import Heads
from maskmill.models.weights import load_model
from maskmill.planning.plan import Plan
from maskmill.planning.sources import check_sources
from maskmill.scoring import dual
from maskmill.scoring.choosing import dual_scorer, option_scores, text_only_credit
from maskmill.scoring.engine import Scoring, score_split
from maskmill.scoring.outcomes import read_outcomes

SCENES = scenes_of("test", 60)
ANIMALS = ("dog", "cat", "sea_lion")
PROMPTS = ["a photo of a {}", "the {c} is here.", "{}"]
TASKS = f"""\
tasks:
  chosen: {{data: chosen}}
  sorted: {{data: sorted, prompts: 'a {{}}'}}
  made: {{data: mine, wrong_captions: replace}}
  learnt: {{data: chosen, finetune: true, steps: 40, batch_size: 12, lr: 0.003}}
  learnt_dual:
    {{data: sorted, finetune: true, scorer: dual, steps: 40, batch_size: 12, lr: 0.003,
      prompts: {json.dumps(PROMPTS)}}}
"""


def plan_with(folder, tasks):
    datasets = "datasets:\n  mine: {path: captions.csv, images: photos}\n"
    for name, source in (("chosen", "choices"), ("sorted", "classes")):
        if f"data: {name}" in tasks:
            datasets += f"  {name}: {{source: {source}, path: {name}.jsonl, images: photos}}\n"
    study = re.sub(r"tasks:\n.*\n", lambda _: tasks, STUDY)
    study = study.replace("mlm_vocabulary: corpus", "objectives: {contrastive: 1}")
    (folder / "own.yaml").write_text(datasets + study)
    return Plan.from_config({"study": folder / "own.yaml", "results": folder / "results"}, STUDIES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tasks' test images are numbers 18 to 29, of which six are in the pretraining data."""
    folder = write_own(tmp_path_factory.mktemp("own"))
    table = (folder / "captions.csv").read_text()
    (folder / "captions.csv").write_text(re.sub(r"dog(?= number \d*[13579],)", "cat", table))
    rows = [{"image": f"{n:03}.bmp", "split": "train" if n < 18 else "test"} for n in range(30)]
    sorted_ = [row | {"label": ANIMALS[n % 3]} for n, row in enumerate(rows)]
    chosen = [
        row | {"text": "a dog", "wrong": ["a cat", "a bus"][: 1 + n % 2], "group": "ab"[n % 2]}
        for n, row in enumerate(rows)
    ]
    for name, records in (("sorted", sorted_), ("chosen", chosen)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder


@pytest.fixture(scope="module")
def plan(folder, bert, spacy_model):
    plan = build(plan_with(folder, TASKS))
    train(*map(plan.paths.folder, plan.runs))
    return plan


def run_of(plan, task):
    (recipe,) = (cell.recipe for cell in plan.cells if cell.task == task)
    return plan.paths.folder(recipe)


def test_only_the_tasks_that_ask_are_finetuned_and_those_learn(plan):
    finetuned = {cell.task for cell in plan.cells if cell.recipe.seed is not None}
    assert finetuned == {"learnt", "learnt_dual"}
    # Before training, half of the images have a loss of ln 2 and the others of ln 3.
    assert column(run_of(plan, "learnt"), "loss")[0] == pytest.approx(np.log(6) / 2, abs=0.1)
    assert result(run_of(plan, "learnt"))["scores"][0]["value"] == 100
    assert np.mean(column(run_of(plan, "learnt_dual"), "loss")[-5:]) < np.log(3) / 2


def test_each_query_is_kept_with_its_group_and_no_test_image_is_pretrained_on(plan):
    scores = scores_of(plan).set_index("task")
    assert set(scores["metric"]) == {"accuracy"}
    assert scores["queries"].to_dict() == dict.fromkeys(scores.index, 12) | {"made": 6}
    assert scores.loc["sorted", "baseline"] == pytest.approx(100 / 3, abs=0.01)
    assert scores.loc["chosen", "baseline"] == 100
    assert load_outcomes(plan.out, "chosen")["group"].tolist() == ["a", "b"] * 6
    (screen,) = result(plan.paths.folder(plan.runs[0]))["inputs"]["screen"].values()
    assert [facts["images"] for facts in screen.values()] == [18]


def test_several_prompts_make_clip_benchmark_s_classifier(plan):
    run = run_of(plan, "learnt_dual")
    model, tokenizer = load_model(run / "weights.safetensors")
    corpus = Corpus(Store(plan.paths.folder(plan.data.stores["sorted"])), ["test"], SCENE_IMAGES)
    names = [name.replace("_", " ") for name in ANIMALS]
    weights = []
    for name in names:
        encoded = tokenizer.encode([prompt.format(name, c=name) for prompt in PROMPTS], 12)
        vectors = torch.from_numpy(dual.embed_texts(model, encoded.token_ids, encoded.lengths))
        weights.append(F.normalize(vectors.mean(dim=0), dim=0))
    images = dual.embed_images(model, [corpus.images(corpus.image_rows[:, 0])])
    logits = torch.from_numpy(images) @ torch.stack(weights, dim=1)
    own = logits[np.arange(12), np.arange(18, 30) % 3]
    outcomes = read_outcomes(run / "outcomes-test.parquet")
    assert len(set(outcomes.column("prediction"))) > 1
    assert outcomes.column("prediction").tolist() == [names[n] for n in logits.argmax(dim=1)]
    assert outcomes.column("higher").tolist() == (logits > own[:, None]).sum(dim=1).tolist()

    choices = choices_of(corpus, FinetuneSettings(prompts=tuple(PROMPTS)))
    scorer = dual_scorer(model, choices.token_ids, choices.lengths)
    scores = option_scores(scorer, corpus, corpus.image_rows[:, 0], choices.options, print)
    np.testing.assert_allclose(scores, logits[:, np.argsort(names)], atol=1e-5)
    with pytest.raises(InputError, match="is over 12 tokens"):
        choices_of(corpus, FinetuneSettings(prompts=("a very " * 5 + "{}",)))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("data: sorted, prompts: a photo", "has no place for a class's name"),
        ("data: chosen, prompts: 'a {}'", "this is for classes"),
        ("data: chosen, wrong_captions: swap", "this is for a data set of captions"),
        ("data: chosen, lr: 0.1", "this task is not finetuned"),
        ("data: mine, wrong_captions: swap, rerank: {k: 2}", "this is for retrieval"),
    ],
)
def test_a_key_that_the_task_cannot_use_is_refused(folder, task, message):
    with pytest.raises(InputError, match=message):
        plan_with(folder, f"tasks:\n  odd: {{{task}}}\n")


def test_a_split_that_the_data_lacks_stops_the_study_before_it_trains(folder):
    assert not check_sources(plan_with(folder, "tasks:\n  a: {data: sorted}\n")).problems
    (problem,) = check_sources(
        plan_with(folder, "tasks:\n  a: {data: sorted, splits: [dev]}\n")
    ).problems
    assert "reads the split dev, and the data set sorted has only train and test" in problem


def test_pretraining_waits_for_the_check_that_refuses_a_long_prompt(folder, plan):
    long = plan_with(folder, f"tasks:\n  a: {{data: sorted, prompts: '{'a very ' * 5}{{}}'}}\n")
    audit = long.cells[0].recipe.audit
    assert str(long.output(audit)) in long.needs(long.paths.folder(long.runs[0]))
    with pytest.raises(AssertionError, match="is over 12 tokens"):
        build(long)


def test_finetuning_with_no_train_split_stops_the_study_before_it_trains(tmp_path):
    rows = [{"image": f"{n:03}.bmp", "label": ANIMALS[n % 3]} for n in range(6)]
    (write_own(tmp_path) / "sorted.jsonl").write_text("\n".join(map(json.dumps, rows)))
    plan = plan_with(tmp_path, "tasks:\n  a: {data: sorted, finetune: true, zero_shot: true}\n")
    (problem,) = check_sources(plan).problems
    assert "reads the split train, and the data set sorted has only test" in problem


def class_corpus(folder, labels):
    for scene, label in zip(SCENES, labels, strict=False):
        (folder / "set" / label).mkdir(parents=True)
        (folder / "set" / label / scene.picture).write_bytes(render_png(scene))
    store = build_store(folder / "store", "classes", paths={"table": folder / "set"})
    return Corpus(store, ["test"], SCENE_IMAGES)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["001.Red_ring", "002.Blue_ring"], ["red ring", "blue ring"]),
        (["n02085620-red", "n02085782-blue"], ["red", "blue"]),
        (["01_red", "10_blue"], ["red", "blue"]),
        (["2_red", "3_blue"], ["2 red", "3 blue"]),
    ],
)
def test_a_class_s_id_is_no_part_of_its_prompts(tmp_path, labels, names):
    corpus = class_corpus(tmp_path, labels)
    choices = choices_of(corpus, FinetuneSettings(prompts=("{}",)))
    assert (choices.token_ids[:, 0] == corpus.store.tokenizer.encode(names, 32).token_ids).all()


def test_classes_with_the_same_tokens_are_refused(tmp_path):
    corpus = class_corpus(tmp_path, ["red", "okapi", "tapir"])  # The tokenizer knows only one.
    with pytest.raises(InputError, match=r"2 queries .* 'okapi' and 'tapir' get the same tokens"):
        require_answerable(corpus, FinetuneSettings())


def scene_choices(folder, wrong_of):
    """Return a corpus in which each scene has its first caption, and `wrong_of(scene)`."""
    rows = []
    for scene in SCENES:
        (folder / scene.picture).write_bytes(render_png(scene))
        rows.append({"image": scene.picture, "text": describe(scene)[0], "wrong": wrong_of(scene)})
    (folder / "a.json").write_text(json.dumps(rows))
    store = build_store(folder / "store", "choices", paths={"table": folder / "a.json"})
    return Corpus(store, ["test"], SCENE_IMAGES)


def test_a_model_that_fuses_picks_by_its_matching_head_and_a_tie_is_wrong(tmp_path):
    from maskmill.scoring.joint import PairScorer

    def wrong_of(scene):
        # The tokenizer ignores case, so every third scene has a tie.
        return [describe(scene)[1], describe(scene)[0].upper()][: 1 + (scene.number % 3 == 0)]

    corpus = scene_choices(tmp_path, wrong_of)
    model = tiny_model(Heads(itm=True))
    outcomes = score_split(model, Scoring("test", corpus, "joint", tmp_path, tmp_path)).outcomes
    prefers = []
    for scene, image in zip(SCENES, corpus.images(corpus.image_rows[:, 0]), strict=True):
        encoded = corpus.store.tokenizer.encode(describe(scene)[:2], 32)
        right, wrong = PairScorer(model, encoded.token_ids, encoded.lengths).scores([image])[0]
        prefers.append(right > wrong)
    has_tie = np.array([scene.number % 3 == 0 for scene in SCENES])
    assert (prefers & has_tie).any() and (prefers & ~has_tie).any() and not all(prefers)
    assert outcomes.column("tied").tolist() == has_tie.tolist()
    assert outcomes.column("credit").tolist() == (prefers & ~has_tie).tolist()
    with pytest.raises(InputError, match=f"no model can answer {has_tie.sum()} queries"):
        require_answerable(corpus, FinetuneSettings())


@pytest.mark.parametrize(
    ("wrong_of", "low", "high"),
    [
        (lambda scene: describe(scene)[0].replace("sits", "floats"), 1, 1),
        (lambda scene: describe(scene)[0].upper(), 0.5, 0.5),
        # Another scene's caption. The standard error of 60 queries is 0.065.
        (lambda scene: describe(scenes_of("dev", 60)[SCENES.index(scene)])[0], 0.5, 0.7),
        # The next scene's caption, which the judge has learnt as a right one.
        (lambda scene: describe(SCENES[SCENES.index(scene) - 1])[0], 0.5, 0.5),
    ],
)
def test_the_text_only_baseline_finds_a_giveaway_and_is_else_at_chance(
    tmp_path, wrong_of, low, high
):
    corpus = scene_choices(tmp_path, wrong_of)
    credit = text_only_credit(choices_of(corpus, FinetuneSettings()), corpus.image_rows[:, 0])
    assert low <= credit.mean() <= high


def test_the_rules_change_the_meaning_and_keep_the_wording():
    texts = [
        "A brown dog chases a white cat .",
        "A tan puppy .",
        "A tan dog and a white dog",
        "a brown cat near a black dog",
        "A black and white dog",
        "White and black fur",
    ]
    maker = WrongCaptions(texts, [0, 0, 1, 2, 3, 4])
    assert maker.make("swap", 0) == "A white dog chases a brown cat ."
    # "tan" fits there too, but the image's other caption says it.
    assert maker.make("replace", 0) == "A black dog chases a white cat ."
    assert maker.make("swap", 4) is None
