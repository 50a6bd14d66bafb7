"""Stores of own data: splits, parts, resuming and leaks."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import stand_ins
from helpers import STUDIES, build_store, column, encoded, maskmill, noise_image

from maskmill.core.errors import InputError
from maskmill.core.files import write_json
from maskmill.data.store import arrow, parts
from maskmill.data.store import reading as store
from maskmill.data.store.leaks import HeldOut, count_seen, screen, screened
from maskmill.data.stream import Stream
from maskmill.masking.draws import shuffled
from maskmill.planning.plan import Plan
from maskmill.planning.starting import write_specs


def table(folder, header, rows, images=30, name="a.csv"):
    """Write a CSV and `images` noise images named N.png. Return the paths by role."""
    folder.mkdir(exist_ok=True)
    for n in range(images):
        (folder / f"{n}.png").write_bytes(encoded(noise_image(8, 8, n)))
    (folder / name).write_text("\n".join([header, *rows]))
    return {"table": folder / name}


def captions(numbers):
    return [f"{n}.png,photo {n} view {view}" for view in (0, 1) for n in numbers]


def photos_in(built, split):
    return {text.split()[1] for text in column(built, "text", split)}


def test_the_split_is_by_image_whatever_the_order_and_broken_images_take_no_place(tmp_path):
    paths = table(tmp_path, "image,caption", captions(range(30)))
    first = build_store(tmp_path / "a", "captions", paths=paths)
    assert first.facts["images_by_split"] == {"train": 24, "dev": 3, "test": 3}
    assert first.facts["texts"] == {"train": 48, "dev": 6, "test": 6}
    paths = table(tmp_path, "image,caption", captions(range(35))[::-1])
    second = build_store(tmp_path / "b", "captions", paths=paths)
    for split in ("train", "dev", "test"):
        assert photos_in(first, split) == photos_in(second, split)
    assert second.facts["broken_images"] == 5
    sized = build_store(tmp_path / "c", "captions", sizes={"dev": 0, "test": 20}, paths=paths)
    assert sized.facts["images_by_split"] == {"train": 10, "dev": 0, "test": 20}
    with pytest.raises(InputError, match="leaves none of its 30 images"):
        build_store(tmp_path / "d", "captions", sizes={"test": 30}, paths=paths)


def test_no_image_of_a_pair_is_in_two_splits(tmp_path):
    rows = [f"{n}.png,{n + 1}.png,Two.,{n % 2}" for n in range(59) if n % 3 < 2]
    paths = table(tmp_path, "left,right,statement,label", rows, 60)
    built = build_store(tmp_path / "a", "statement_pairs", paths=paths)
    images = [set(built.select([split]).images.ravel()) for split in ("train", "dev", "test")]
    assert [len(in_split) for in_split in images] == [48, 6, 6]
    assert len(set.union(*images)) == 60
    paths = table(tmp_path, "left,right,statement,label", [f"0.png,{n}.png,x,1" for n in range(9)])
    with pytest.raises(InputError, match="Add a split column"):
        build_store(tmp_path / "b", "statement_pairs", paths=paths)


def test_own_training_captions_lose_copies_of_held_out_images(tmp_path):
    rows = ["0.png,a,train", "1.png,b,Train", "copy.bmp,c,train", "1.png,d,val", "2.png,e,test"]
    paths = table(tmp_path, "image,caption,split", rows)
    (tmp_path / "copy.bmp").write_bytes(encoded(noise_image(8, 8, 2), "BMP"))
    built = build_store(tmp_path / "a", "captions", paths=paths)
    assert column(built, "text", "train") == ["a"]
    assert list(built.facts["skipped"].values()) == [2]


def test_a_split_with_some_answers_missing_is_refused(tmp_path):
    rows = ["0.png,a?,x,train", "1.png,b?,x,test", "2.png,c?,,test"]
    paths = table(tmp_path, "image,question,answer,split", rows)
    with pytest.raises(InputError, match="line 4: only some questions of the test split"):
        build_store(tmp_path / "a", "questions", paths=paths)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "TEXTS_PER_PART", 7)
    monkeypatch.setattr(parts, "IMAGES_PER_PART", 4)
    for module in (arrow, store):
        monkeypatch.setattr(module, "RESIDENT_BYTES", 0)


def test_parts_hold_what_one_piece_would(tmp_path, request):
    paths = table(tmp_path, "image,caption", captions(range(32)))
    whole = build_store(tmp_path / "a", "captions", paths=paths)
    request.getfixturevalue("small_parts")
    cut = build_store(tmp_path / "b", "captions", paths=paths)
    assert len(cut.text_parts) == 10
    assert (whole.select(["train"]).matrix == cut.select(["train"]).matrix).all()
    rows = cut.rows(["test", "train"])[::-1]
    assert (whole.token_ids[rows] == cut.token_ids[rows]).all()
    assert whole.values("text", rows) == cut.values("text", rows)
    assert [cut.image(n) for n in range(32)] == [whole.image(n) for n in range(32)]


def store_folder(tmp_path, results):
    (tmp_path / "s.yaml").write_text(
        "extends: flickr8k\ndatasets: {flickr8k: {source: captions, path: own/a.csv}}"
    )
    plan = Plan.from_config({"study": tmp_path / "s.yaml", "results": tmp_path / results}, STUDIES)
    write_specs(plan)
    return plan.paths.folder(plan.data.stores["flickr8k"])


@pytest.mark.usefixtures("bert", "spacy_model", "small_parts")
def test_jobs_share_the_parts_and_nothing_is_tagged_twice(tmp_path):
    rows = [f"{row},{'test' if row.startswith('9.') else 'train'}" for row in captions(range(10))]
    table(tmp_path / "own", "image,caption,split", rows, images=10)
    alone = store_folder(tmp_path, "alone")
    assert maskmill("store", alone).code == 0

    shared = store_folder(tmp_path, "shared")
    lost = tmp_path / "own/9.png"
    content = lost.read_bytes()
    lost.write_bytes(content[:40])
    with patch.object(parts, "token_classes", wraps=parts.token_classes) as tagging:
        assert maskmill("store", shared, "--job", "2-of-3").code == 0
        assert len(list(shared.glob("parts/*"))) == 2
        assert "line 11: 9.png is an evaluation image" in maskmill("store", shared).err
        lost.write_bytes(content)
        assert maskmill("store", shared).code == 0
    assert sum(len(call.args[0]) for call in tagging.call_args_list) == 20
    assert store.Store(shared).facts == store.Store(alone).facts


def test_evaluation_images_are_kept_out_by_id_and_by_content(tmp_path):
    stand_ins.paper(tmp_path)
    coco = build_store(tmp_path / "coco-s", "coco", tmp_path)
    genome = build_store(tmp_path / "visual_genome-s", "visual_genome", tmp_path)
    vqa = build_store(tmp_path / "vqa", "vqa2", tmp_path, {"holdout": 4})
    paths = table(tmp_path / "own", "image,caption", ["0.png,a", "1.png,b", "1.png,c", "2.png,d"])
    test_image = coco.image(coco.select(["test"]).images[0, 0])
    (tmp_path / "own/1.png").write_bytes(test_image + b"other metadata")
    own = build_store(tmp_path / "own-s", "captions", paths=paths)
    held = [HeldOut(coco, ["val", "test"]), HeldOut(vqa, ["holdout", "test"])]

    facts = {
        "own-s": screen(tmp_path / "screen", own, ["train"], held),
        "coco-s": screen(tmp_path / "screen", coco, ["train", "restval"], held),
        "visual_genome-s": screen(tmp_path / "screen", genome, ["train"], held[:1]),
    }
    write_json(tmp_path / "screen/screen.json", "screen", {"stores": facts})
    assert facts["own-s"]["found"]["coco-s"] == {"by_id": 0, "by_content": 1}
    assert own.values("text", screened(tmp_path / "screen", own).rows) == ["a", "d"]
    # COCO's one restval image is in VQA's holdout.
    assert facts["coco-s"]["found"]["vqa"] == {"by_id": 1, "by_content": 0}
    assert facts["coco-s"]["texts"] == 2
    assert facts["own-s"]["texts_removed"] == 2
    # Visual Genome has its own encoding of COCO's image 0, which only the id can tell.
    assert count_seen(tmp_path / "screen", genome, HeldOut(coco, ["train"])) == 1
    assert count_seen(tmp_path / "screen", genome, held[0]) == 0


def test_a_shard_s_flickr_url_gives_its_image_an_id(tmp_path):
    described = json.dumps({"url": "http://static.flickr.com/2723/438505_b0f291553e.jpg"})
    members = {"0.jpg": encoded(noise_image(8, 8)), "0.txt": b"x", "0.json": described.encode()}
    stand_ins.write_tar(tmp_path / "sbu-shards/0.tar", members)
    built = build_store(tmp_path / "store", "sbu", tmp_path)
    assert HeldOut(built, ["train"]).aliases == {"flickr:438505"}


@pytest.mark.parametrize("size", [1, 2, 5, 1024, 1025])
def test_a_computed_order_is_a_permutation(size):
    assert sorted(shuffled(np.arange(size), size, 3, 0)) == list(range(size))


def test_a_long_stream_is_mixed_and_differs_by_epoch_and_seed():
    size = 10**10
    first = Stream(size, 10_000, 0).step(0)[0]
    other_seed = Stream(size, 10_000, 1).step(0)[0]
    next_epoch = Stream(size, 10_000, 0).step(10**6)[0]
    assert len({*first, *other_seed, *next_epoch}) == 30_000
    # The count in each tenth of the range has a standard deviation of 30.
    assert abs(np.bincount(first * 10 // size) - 1000).max() < 130
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.04
