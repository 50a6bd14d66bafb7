"""Own data has no copy that leaks or ties, and a study stops where masking would fail."""

import json
from dataclasses import replace

import numpy as np
import pytest
import stand_ins
from helpers import STUDIES, build_store, column, encoded, maskmill, noise_image
from own_data import declare, own_plan, paint, write_own
from PIL import Image
from runs import build

from maskmill.core.errors import InputError
from maskmill.data.store.accounts import SHARED, account
from maskmill.data.store.leaks import HeldOut, screen
from maskmill.data.store.reading import Store
from maskmill.data.text.answers import answer_classes, answer_score, soft_targets
from maskmill.planning.plan import Plan
from maskmill.planning.preflight import preflight
from maskmill.planning.starting import write_specs


def photo(seed, size=(120, 90)):
    """Return a smooth image, which survives resizing as a photograph does."""
    return noise_image(6, 5, seed).resize(size, Image.Resampling.BICUBIC)


def store_of(folder, files):
    """Build a store with one caption for each of `files`, which maps names to (split, bytes)."""
    folder.mkdir(exist_ok=True)
    for name, (_, content) in files.items():
        (folder / name).write_bytes(content)
    rows = [f"{name},{name},{split}" for name, (split, _) in files.items()]
    (folder / "a.csv").write_text("\n".join(["image,caption,split", *rows]))
    return build_store(
        folder / f"{folder.name}-store", "captions", paths={"table": folder / "a.csv"}
    )


def test_equal_images_are_one_image_in_the_store_and_in_the_check(tmp_path):
    files = {
        f"{n}.{kind}": ("test", encoded(photo(n), kind))
        for n in range(4)
        for kind in ("png", "bmp")
    }
    store = store_of(tmp_path, files | {"9.png": ("train", encoded(photo(9)))})
    assert store.select(["test"]).images.ravel().tolist() == [0, 0, 2, 2, 4, 4, 6, 6]
    checked = maskmill("data", "check", tmp_path / "a.csv", "--images", tmp_path, "--json").json
    assert account(store.facts)[:3] == checked["account"][:3]
    assert checked["account"][1] == "Images: 5, after 4 equal copies were merged."


def test_resized_and_recompressed_copies_of_test_images_are_not_trained_on(tmp_path):
    drawn = photo(0)
    drawn.putpixel((5, 5), (0, 0, 0))
    training = {
        "half.png": encoded(photo(0).resize((60, 45))),
        "squashed.jpg": encoded(photo(0).resize((64, 64)), "JPEG"),
        "coarse.jpg": encoded(photo(0), "JPEG", quality=50),
        "other.jpg": encoded(photo(1), "JPEG"),
        "drawn.png": encoded(drawn),
        "blank.jpg": encoded(Image.new("L", (50, 50), 251), "JPEG"),
    }
    test = {"0.png": encoded(photo(0)), "white.png": encoded(Image.new("L", (40, 40), 250))}
    files = {name: ("train", content) for name, content in training.items()}
    store = store_of(tmp_path / "one", files | {name: ("test", c) for name, c in test.items()})
    assert column(store, "text", "train") == ["other.jpg", "drawn.png", "blank.jpg"]
    assert store.facts["skipped"] == {SHARED: 3}

    other = store_of(tmp_path / "other", files)
    facts = screen(tmp_path / "screen", other, ["train"], [HeldOut(store, ["test"], own=True)])
    assert facts["found"]["one-store"] == {"by_id": 0, "by_content": 0, "by_look": 3}


def test_deep_images_share_one_scale(tmp_path):
    ramp = np.arange(256, dtype=np.uint16)[None]
    files = {f"{k}.png": ("train", encoded(Image.fromarray(ramp * k))) for k in (1, 4, 16)}
    store = store_of(tmp_path, files)
    assert [np.asarray(store.decoded(n)).max() for n in range(3)] == [15, 63, 255]
    assert store.facts["images"] == 3


def test_own_labels_stay_apart_and_agreed_answers_score():
    labels = ["B+", "B-", "5", "-5", "C", "C++", "A", "none", "0"]
    for count in (1, 10):
        for truth in labels[:7] if count > 1 else labels:
            scores = [answer_score(label, [truth] * count, own=True) for label in labels]
            assert scores == [100 * (label == truth) for label in labels]
    classes = answer_classes([*labels, "Two.", "two", "t-shirt"], 1, own=True)
    assert len(classes) == len(labels) + 2
    numbers = {name: number for number, name in enumerate(classes)}
    for answer in ("two", "t-shirt"):
        assert soft_targets([answer] * 10, numbers, own=True) == {numbers[answer]: 1}
    assert answer_score("two", ["2", "Two."] + ["3"] * 8, own=True) == pytest.approx(60)


@pytest.mark.parametrize("answers", ["xx", "xy", "xxx", "xxy", "xyy", "xxxx", "xxyy"])
def test_two_or_more_answers_get_the_official_accuracy(answers):
    rest = (answers[:n] + answers[n + 1 :] for n in range(len(answers)))
    official = 100 * np.mean([min(1, others.count("x") / 3) for others in rest])
    assert answer_score("x", list(answers), own=True) == pytest.approx(official)


@pytest.mark.parametrize(
    ("answers", "version"),
    [(["Yes", "no"], 1), ([["red"] * 9 + ["pink"]], 1), (["B+", "B-"], 2), ([["two"] * 10], 2)],
)
def test_only_finetunes_whose_grading_changed_get_new_names(tmp_path, answers, version):
    write_own(tmp_path)
    rows = [{"image": "000.bmp", "question": "what?", "answers": answer} for answer in answers]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = (tmp_path / "own.yaml").read_text()
    asked = "datasets:\n  asked: {source: questions, path: q.jsonl, images: photos}\n"
    study = study.replace("datasets:\n", asked).replace("tasks:\n", "tasks:\n  q: {data: asked}\n")
    (tmp_path / "own.yaml").write_text(study)
    (recipe,) = (cell.recipe for cell in own_plan(tmp_path).cells if cell.task == "q")
    assert recipe.recipe_version == version
    assert recipe.store.name == replace(recipe.store, task_version=1).name


def start(folder, strategy, keys=""):
    """Make the checks with which the study starts, with this strategy and data set's keys."""
    declare(folder, keys)
    study = folder / "own.yaml"
    study.write_text(study.read_text().replace("[uniform]", f"[{strategy}]"))
    plan = own_plan(folder)
    preflight(plan, set(plan.jobs) | {plan.output(run) for run in plan.runs}, [])
    return plan


@pytest.mark.parametrize(
    ("text", "strategy", "message", "doubt"),
    [
        ("一只白色的小猫正在草地上休息{}", "whole_word", "finds no words", "unspaced_text"),
        ("白い猫が草の上で休む{}", "pmi", "finds no words", "unspaced_text"),
        ("Ein Mann in Rot steht an der Tür {}", "noun_verb", "text.tagger", "english_tags"),
        ("Un perro corre a la playa con {} niños", "noun_verb", "text.tagger", "english_tags"),
    ],
)
def test_words_and_tags_that_cannot_be_found_stop_the_study(
    tmp_path, text, strategy, message, doubt
):
    write_own(tmp_path, text)
    with pytest.raises(InputError, match=message):
        start(tmp_path, strategy)
    start(tmp_path, strategy, f"accept: [{doubt}]")
    start(tmp_path, "uniform")
    start(write_own(tmp_path), strategy)


def prepare(folder):
    plan = own_plan(folder)
    write_specs(plan)
    store = plan.paths.folder(plan.data.stores["mine"])
    return store, maskmill("store", store)


@pytest.mark.usefixtures("bert", "spacy_model")
def test_many_cut_texts_stop_the_study_until_the_user_chooses(tmp_path):
    table = write_own(tmp_path) / "captions.csv"
    # With [CLS] and [SEP], ten words fill the study's 12 tokens, and eleven are cut.
    text = table.read_text().replace("a dog number 1", "a dog " * 4 + "x 1", 11)
    table.write_text(text.replace("a dog number 2", "a dog " * 5 + "2", 6))
    assert "6 texts (20.0%) lose their end at 12 tokens" in prepare(tmp_path)[1].err
    declare(tmp_path, "max_cut: 0.2")
    assert "Cut: 6 texts (20.0%)" in prepare(tmp_path)[1].out
    with pytest.raises(InputError, match=r"text\.max_tokens"):
        start(tmp_path, "uniform")


@pytest.mark.usefixtures("bert", "spacy_model")
def test_a_pmi_table_that_its_score_does_not_decide_is_refused(tmp_path):
    plan = start(write_own(tmp_path), "pmi")
    with pytest.raises(AssertionError, match="the score has no effect"):
        build(plan)


def as_built_before_the_fixes(folder):
    facts = json.loads((folder / "store.json").read_text())
    del facts["merged_copies"]
    (folder / "store.json").write_text(json.dumps(facts))


@pytest.mark.usefixtures("bert", "spacy_model")
def test_an_older_store_keeps_its_name_unless_it_was_misread(tmp_path):
    write_own(tmp_path)
    (tmp_path / "photos/025.bmp").write_bytes(paint(tmp_path, 24).read_bytes())
    folder, _ = prepare(tmp_path)
    as_built_before_the_fixes(folder)
    assert own_plan(tmp_path).data.stores["mine"].name == folder.name

    unmerged = np.column_stack([np.arange(24, 30)] * 2).astype("<i4")
    (folder / "rows-test.i32").write_bytes(unmerged.tobytes())
    corrected, _ = prepare(tmp_path)
    assert corrected != folder
    assert len(set(Store(corrected).select(["test"]).images.ravel())) == 5
    assert len(set(Store(folder).select(["test"]).images.ravel())) == 6
    (folder / "store.json").unlink()
    assert own_plan(tmp_path).data.stores["mine"].name == corrected.name


def test_a_file_without_its_published_checksum_is_refused_unless_it_is_unchecked(tmp_path):
    stand_ins.flickr8k(tmp_path / "flickr8k")
    (tmp_path / "s.yaml").write_text("extends: flickr8k\nrecord: null")

    def start_with(mirrors):
        config = {"study": tmp_path / "s.yaml", "data": tmp_path, "results": tmp_path / "results"}
        plan = Plan.from_config(config | {"mirrors": mirrors}, STUDIES)
        preflight(plan, {plan.output(plan.data.stores["flickr8k"])}, [])

    with pytest.raises(InputError, match=r"Flickr8k_text.zip does not have the published checksum"):
        start_with({})
    start_with({"flickr8k": f"{tmp_path}/flickr8k#unchecked"})
