"""Strategies that ask for the step, the corpus, the images, the model or options."""

from collections import Counter

import numpy as np
import pytest
from helpers import RETRIEVAL_ONLY, maskmill
from runs import build, column, copy_examples, plan_of, result, train, trained

from maskmill.core.errors import InputError
from maskmill.masking.corpus import CorpusCounts
from maskmill.planning.preflight import preflight

MODULE = """
import numpy as np

def later(captions, rate, draws, step, steps):
    return captions.maskable & (step >= steps / 2)

def first(captions, rate, draws, *, count, unused=None):
    return captions.maskable & (captions.token_numbers < count)
first.needs_pmi = False

def seeing(captions, rate, draws, images=None, model=None, corpus=None, **options):
    assert len(images) == len(captions.tokens) == len(model.texts.ids) <= 32
    assert images[0].shape == (2, 2, 768)
    assert not model.module.training
    assert corpus.captions == 200
    assert (model.texts.ids.numpy() == captions.token_ids).all()
    assert options == {"count": 2}
    is_bright = np.array([image.sum() % 2 for image in images], bool)
    return captions.maskable & is_bright[:, None] & (model.attention() > 0.03)
"""
ZERO_SHOT_ONLY = (
    "tasks: {pairs: null, questions: null, retrieval: {finetune: false, zero_shot: false}}\n"
)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    return copy_examples(tmp_path)


def test_a_strategy_gets_the_step_and_its_options(folder):
    text = "pretrain: {strategy_options: {count: 3}}\ngrid: {strategies: [mine:later, mine:first]}"
    _, (later, _, first, _) = trained(folder, ZERO_SHOT_ONLY + text)
    assert column(later, "realised_rate") == [0, 0, 1, 1]
    classes = result(first)["training"]["word_classes"].values()
    assert sum(counts["selected"] for counts in classes) == 3 * 4 * 8


def test_only_a_strategy_that_says_so_goes_without_a_table_and_only_its_options_rename_it(folder):
    def runs(options):
        text = f"pretrain: {{strategy_options: {options}}}\n"
        plan = plan_of(
            folder, ZERO_SHOT_ONLY + text + "grid: {strategies: [mine:later, mine:first, span]}"
        )
        return plan.runs[::2]

    before = runs("{count: 1}")
    after = runs("{count: 2}")
    assert [bool(run.pmi) for run in before] == [True, False, False]
    assert [a.name == b.name for a, b in zip(before, after, strict=True)] == [True, False, True]


def test_images_and_the_model_are_never_none_and_micro_batches_change_nothing(folder):
    text = "pretrain: {batch_size: 40, strategy_options: {count: 2}}\n"
    text += "grid: {strategies: [mine:seeing]}"
    plan = build(plan_of(folder, ZERO_SHOT_ONLY + text))
    preflight(plan, set(), [])  # This must skip the strategy, as it has no images or model to give.
    run = plan.paths.folder(plan.runs[0])
    train(run)
    whole = column(run, "realised_rate")
    assert 0 < min(whole) < max(whole) < 0.6
    assert [probe["masks"] for probe in result(run)["image_use"]] == ["own", "common"]
    for name in ("result.json", "trained.json"):
        (run / name).unlink()
    train(run, "--micro-batch=4", "--workers=1")
    assert column(run, "realised_rate") == whole


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("{}", "mine:first needs `count`"),
        ("{count: 1, cuont: 1}", "cuont: no strategy takes this. Did you mean 'count'"),
        ("{count: 1, step: 1}", "maskmill supplies this"),
    ],
)
def test_wrong_options_are_refused(folder, options, expected):
    with pytest.raises(InputError, match=expected):
        plan_of(
            folder, f"pretrain: {{strategy_options: {options}}}\ngrid: {{strategies: [mine:first]}}"
        )


def test_corpus_counts_are_those_of_a_counter():
    ids = np.random.default_rng(0).integers(0, 6, (30, 5))
    words = np.where(np.arange(5) < 1 + np.arange(30)[:, None] % 5, 0, -1)
    counts = CorpusCounts.of([(ids[:7], words[:7]), (ids[7:], words[7:])], 7)
    rows = [row[inside >= 0].tolist() for row, inside in zip(ids, words, strict=True)]
    tokens = Counter(token for row in rows for token in row)
    captions = Counter(token for row in rows for token in set(row))
    assert counts.token_counts.tolist() == [tokens[n] for n in range(7)]
    assert counts.caption_counts.tolist() == [captions[n] for n in range(7)]
    assert counts.tokens == 90
    assert counts.captions == 30


def test_the_example_masks_rare_words_more_and_one_that_needs_a_model_is_not_previewed(
    folder, monkeypatch
):
    monkeypatch.chdir(folder)
    (folder / "a.txt").write_text("a ring\n" * 300 + "a square\n" * 300 + "a a a a\n" * 600)
    options = ("mask", "a.txt", "--tokenizer=scenes", "--rate=0.4", "--json", "--strategy")
    shown = maskmill(*options, "rarity:rare").json["captions"][:600]
    # "a" is 10 times as common as either noun, so they share 0.8 as 1 to the root of 10.
    assert np.mean([c["selected"] for c in shown], axis=0) == pytest.approx([0.19, 0.61], abs=0.05)
    assert "it needs images, a model or options" in maskmill(*options, "attention:attended").err


def test_vilem_edits_the_words_that_any_strategy_selects(folder, tiny_bert):
    text = "family: vilem\npretrain: {strategy_options: {count: 1}}\n"
    text += "grid: {strategies: [mine:first, pmi, attention:attended], "
    text += "rates: [0.6], finetune_seeds: [0]}"
    plan, runs = trained(folder, RETRIEVAL_ONLY + text)
    first, pmi, attended = (result(run)["training"] for run in runs[::3])
    assert [run.label for run in plan.runs[::3]][1] == "vilem_pmi-0.6-p0"
    assert 0.8 * 32 <= first["edits"] <= 32  # one word a caption, unless it cannot be edited
    assert 0.3 < pmi["realised_rate"] < 0.65
    assert 0.3 < attended["realised_rate"] < 0.65
    assert column(runs[0], "edit_detection") == pytest.approx(
        np.add(column(runs[0], "detection"), column(runs[0], "correction"))
    )
