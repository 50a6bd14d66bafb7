"""The generated scenes, and the readers of the published data sets."""

import shutil

import numpy as np
import pytest
import stand_ins
from helpers import build_store, column

from maskmill.core.errors import InputError
from maskmill.data.sources import SOURCES, scene_language
from maskmill.data.sources.base import Reading


def generated(name, **sizes):
    return list(SOURCES[name].read(Reading({}, {"train": 300, "dev": 50, "test": 50} | sizes)))


def test_no_held_out_scene_is_in_any_scene_source_s_training():
    splits = {}
    for name in ("scenes", "scene_questions", "scene_pairs"):
        read = SOURCES[name].images(Reading({}, {}))
        for picture, split in {(p, each.split) for each in generated(name) for p in each.pictures}:
            assert splits.setdefault(read(picture), split) == split


def test_the_scenes_vocabulary_and_tags_cover_their_text(scene_stores):
    for store in scene_stores.values():
        rows = store.rows(["train"])
        pieces = store.tokenizer.pieces(np.unique(store.token_ids[rows]))
        assert "[UNK]" not in pieces
        assert any(piece.startswith("##") for piece in pieces)
        words = {w for text in store.values("text", rows) for w in store.tokenizer.words(text)}
        assert words <= scene_language.TAGS.keys()


def test_a_statement_s_text_alone_says_nothing_of_its_label():
    balance = {}
    for example in generated("scene_pairs"):
        balance[example.text] = balance.get(example.text, 0) + 2 * example.label - 1
    assert set(balance.values()) == {0}


def test_statements_are_labelled_by_what_their_pictures_hold():
    from maskmill.data.sources.scenes import scenes_of

    phrases = {}
    for scene in scenes_of("test", 50):
        phrases[scene.picture] = tuple(
            f"a {thing.colour} {thing.shape}." for thing in scene.objects
        )
    for example in generated("scene_pairs"):
        if example.split == "test":
            is_shown = [example.text.endswith(phrases[picture]) for picture in example.pictures]
            expected = all(is_shown) if example.text.startswith("Both") else any(is_shown)
            assert example.label == expected


def test_flickr8k_is_read_from_its_zips(tmp_path):
    stand_ins.flickr8k(tmp_path)
    store = build_store(tmp_path / "store", "flickr8k", tmp_path)
    assert store.facts["texts"] == {"train": 12, "dev": 6, "test": 6}
    assert store.image_count == 8
    assert store.facts["skipped"] == {"captions of photos in no split": 1}
    assert column(store, "text", "test") == list(stand_ins.CAPTIONS) * 2


@pytest.mark.parametrize("fault", [None, b"<html>"])
def test_a_bad_image_is_counted_in_training_and_refused_in_evaluation(tmp_path, fault):
    stand_ins.flickr8k(tmp_path, **{"0": fault})
    facts = build_store(tmp_path / "a", "flickr8k", tmp_path).facts
    assert facts["texts"]["train"] == 9
    assert facts["broken_images"] == 1
    assert '"name": "0.jpg"' in (tmp_path / "a/rejected.jsonl").read_text()
    stand_ins.flickr8k(tmp_path, **{"7": fault})
    with pytest.raises(InputError, match=r"line 22: 7\.jpg is an evaluation image"):
        build_store(tmp_path / "b", "flickr8k", tmp_path)
    assert not (tmp_path / "b/store.json").exists()


def test_an_error_page_is_not_taken_for_a_zip(tmp_path):
    stand_ins.flickr8k(tmp_path)
    (tmp_path / "Flickr8k_text.zip").write_text("<html>404</html>")
    with pytest.raises(InputError, match=r"Flickr8k_text\.zip: not a readable archive"):
        build_store(tmp_path / "store", "flickr8k", tmp_path)


@pytest.fixture(scope="module")
def paper_data(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    stand_ins.paper(data)
    return data


def test_visual_genome_loses_coco_s_evaluation_images_and_repeated_phrases(paper_data, tmp_path):
    store = build_store(tmp_path, "visual_genome", paper_data)
    assert column(store, "id", "train") == ["10", "20"]
    assert store.facts["skipped"] == {
        "images in COCO's val or test split": 2,
        "repeated captions of an image": 2,
        "empty texts": 2,
    }


def test_the_vqa_holdout_is_fixed_and_the_test_split_has_no_answers(paper_data, tmp_path):
    store = build_store(tmp_path, "vqa2", paper_data, {"holdout": 1})
    assert store.facts["texts"] == {"train": 2, "val": 3, "holdout": 1, "test": 1}
    # Of the val images 2 to 5, "4" has the lowest SHA-256.
    assert column(store, "id", "holdout") == ["14"]
    assert column(store, "answers", "test") == [[]]


def test_nlvr2_keeps_left_before_right_and_groups_by_sentence(paper_data, tmp_path):
    store = build_store(tmp_path, "nlvr2", paper_data)
    assert column(store, "images", "train") == [[0, 1], [2, 3]]
    assert column(store, "label", "test1") == [1, 0]
    assert column(store, "group", "test1") == ["test1-7-0"] * 2


def test_shards_with_equal_member_names_keep_their_own_images(paper_data, tmp_path):
    assert build_store(tmp_path, "cc3m", paper_data).image_count == 2


@pytest.mark.parametrize(
    ("name", "sizes", "counts"),
    [
        ("daquar", {"dev": 0}, {"train": 6795, "dev": 0, "test": 5673}),
        ("nlvr", {}, {"train": 0, "dev": 989, "hidden": 985, "test": 990}),
    ],
)
def test_real_data_has_its_published_counts(real_data, tmp_path, name, sizes, counts):
    store = build_store(tmp_path, name, real_data, sizes)
    assert store.facts["texts"] == counts
    assert not any("image1" in text for text in column(store, "text", "test"))


def test_winoground_pairs_each_caption_with_its_own_image_first(tmp_path):
    stand_ins.winoground(tmp_path)
    store = build_store(tmp_path / "store", "winoground", tmp_path)
    assert column(store, "text", "test")[:2] == ["a mug in some grass", "some grass in a mug"]
    assert column(store, "images", "test") == [[0, 1], [1, 0], [2, 3], [3, 2]]
    assert column(store, "group", "test") == ["0", "0", "1", "1"]


def test_msrvtt_keeps_its_test_clips_out_of_training_and_they_decode(tmp_path):
    from maskmill.data.images.video import frames

    stand_ins.msrvtt(tmp_path)
    store = build_store(tmp_path / "store", "msrvtt", tmp_path)
    assert column(store, "text", "test") == ["a clip, brightening"]
    assert column(store, "id", "train") == ["0"]
    assert store.facts["broken_images"] == 1
    greys = [frame.getpixel((0, 0))[0] for frame in frames(store.image(0), 2)]
    assert greys == pytest.approx([2 * 30, 6 * 30], abs=6)


def test_unpacked_folders_give_the_same_store_as_their_zips(paper_data, tmp_path):
    for path in paper_data.glob("coco/*.zip"):
        shutil.unpack_archive(path, tmp_path / "coco")
    stores = [build_store(tmp_path / d.name, "coco", d) for d in (paper_data, tmp_path)]
    assert stores[0].facts["fingerprint"] == stores[1].facts["fingerprint"]
    assert stores[0].facts["texts"] == {"train": 2, "restval": 1, "val": 1, "test": 2}
