"""Reading the sources `choices` and `classes`."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import PHOTOS, check, pairs, write
from helpers import build_store, column

from maskmill.data.store.accounts import Tolerance, cut_facts
from maskmill.data.store.leaks import HeldOut

CLASSES = ("--source", "classes")


def sugarcrepe(*numbers):
    cases = [{"filename": f"{n:012}.jpg", "caption": "a", "negative_caption": "b"} for n in numbers]
    return json.dumps(dict(enumerate(cases)), indent=4)


def test_sugarcrepe_s_files_are_its_groups_and_its_images_have_coco_s_ids(tmp_path):
    write(tmp_path, {"set/add_att.json": sugarcrepe(1, 20), "set/swap_obj.json": sugarcrepe(20)})
    write(tmp_path, {f"val2017/{n:012}.jpg": PHOTOS[n % 3] for n in (1, 20)})
    assert check(tmp_path / "set").json["source"] == "choices"
    paths = {"table": tmp_path / "set", "images": tmp_path / "val2017"}
    store = build_store(tmp_path / "store", "choices", paths=paths)
    assert store.facts["texts"] == {"train": 0, "dev": 0, "test": 3}
    assert column(store, "group", "test") == ["add_att", "add_att", "swap_obj"]
    assert column(store, "answers", "test") == [["b"]] * 3
    assert HeldOut(store, ["test"]).aliases == {"coco:1", "coco:20"}
    sized = build_store(tmp_path / "sized", "choices", sizes={"dev": 1}, paths=paths)
    assert sized.facts["images_by_split"] == {"train": 0, "dev": 1, "test": 1}


def test_real_excerpts_of_sugarcrepe(real_data):
    found = check(real_data / "formats/sugarcrepe").json
    assert (found["source"], found["splits"], found["rejected"]) == ("choices", {"test": 40}, 0)


@pytest.mark.parametrize(
    "table",
    [
        'image,text,wrong\n0.jpg,a dog,"[""a cat"", ""a bus""]"',
        "image,text,wrong\n0.jpg,a dog,['a cat' 'a bus']",
        "Image;Caption;Wrong 1;Wrong 2;Wrong 3\n0.jpg;a dog;a cat;;a bus",
        "image_path,true_caption,false_caption,foil\n0.jpg,a dog,a cat,a bus",
        "image,text,wrong\n0.jpg,a dog,a cat | a bus",
        "image,text,wrong_1,wrong_2\n0.jpg,a dog,['a cat' 'a bus'],",
        "image,text,negative_caption,foil,neg\n0.jpg,a dog,a cat|a bus,True,0.5",
    ],
)
def test_several_wrong_captions(tmp_path, table):
    write(tmp_path, {"a.csv": table})
    (example,) = check(tmp_path / "a.csv").json["examples"]
    assert example == {"images": ["0.jpg"], "text": "a dog", "wrong": ["a cat", "a bus"]}


@pytest.mark.parametrize("top", ["", "val/"])
@pytest.mark.parametrize("as_table", [False, True])
def test_a_class_called_train_or_test_tube_is_no_split(tmp_path, top, as_table):
    names = [f"{top}{label}/0.jpg" for label in ("dog", "test_tube", "train")]
    write(tmp_path, dict(zip(names, PHOTOS, strict=False)) | {"classes.txt": "dog"})
    if as_table:
        rows = [f"{name},{name.split('/')[-2]}" for name in names]
        write(tmp_path, {"a.csv": "\n".join(["image,class", *rows])})
    found = check(tmp_path, "--images", tmp_path, *CLASSES).json
    assert pairs(found) == list(zip(names, ["dog", "test tube", "train"], strict=True))
    assert found["splits"] == {"test": 3}


def test_folders_above_the_classes_are_splits(tmp_path):
    names = ["train/cat/0.jpg", "train/train/0.jpg", "val/Cat/0.jpg", "val/dog/0.jpg"]
    write(tmp_path, dict(zip(names, PHOTOS, strict=False)))
    found = check(tmp_path, *CLASSES).json
    assert found["splits"] == {"train": 2, "dev": 2}
    assert [text for _, text in pairs(found)] == ["cat", "train", "cat", "dog"]


def test_hugging_face_s_class_numbers_get_their_names(tmp_path):
    features = {"label": {"names": ["apple_pie", "ramen"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": PHOTOS[:2], "label": [1, 0]}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    found = check(tmp_path / "a.parquet", *CLASSES).json
    assert [text for _, text in pairs(found)] == ["ramen", "apple pie"]


@pytest.mark.parametrize(
    ("source", "files", "message"),
    [
        (
            "choices",
            {"a.csv": "image,text,wrong\n0.jpg,a,b\n1.jpg,a,"},
            "line 3: there is no wrong",
        ),
        ("choices", {"a.csv": "image,text,wrong\n0.jpg,a,b\n1.jpg,,b"}, "line 3: this row of the"),
        ("choices", {"a.csv": "image,text\n0.jpg,a"}, "no column is known to hold the wrong"),
        ("classes", {"a.csv": "image,label\n0.jpg,0\n1.jpg,1"}, "accept: [numeric_labels]"),
        ("choices", {"a.csv": "image,text,foil\n0.jpg,a,True"}, "is known to hold the wrong"),
        ("classes", {"a.csv": "image,label\n0.jpg,0.0\n1.jpg,1.0"}, "{label: class_name}"),
        ("classes", {"a.csv": "image,label\n0.jpg,True\n1.jpg,False"}, "numbers or flags"),
        ("classes", {"class_0/0.jpg": "", "class_1/0.jpg": ""}, "numbers or flags"),
        ("classes", {"a.csv": "image,label\n0.jpg,dog\n1.jpg,Dog"}, "its only class"),
        ("classes", {"a.csv": "image,label\n0.jpg,cat\n0.jpg,dog"}, "line 3: this image has the"),
        (
            "classes",
            {"train/cat/0.jpg": "", "train/dog/0.jpg": "", "test/unknown/0.jpg": ""},
            "its only class in the split test is 'unknown'",
        ),
        ("classes", {"a.json": '[{"image": "0.jpg", "label": ["a", "b"]}]'}, "has 2 labels"),
        ("classes", {"n01440764/0.jpg": "", "n01443537/0.jpg": ""}, "its labels are numbers"),
        ("classes", {"cat/0.jpg": "", "dog/0.jpg": "", "1.jpg": ""}, "and found 1.jpg"),
        ("classes", {"cat/old/0.jpg": "", "dog/new/0.jpg": ""}, "a folder for each class"),
        ("classes", {"train/0.jpg": "", "test/0.jpg": ""}, "a folder for each class"),
    ],
)
def test_what_would_give_a_wrong_accuracy_is_refused(tmp_path, source, files, message):
    write(tmp_path, files)
    outcome = check(tmp_path, "--source", source)
    assert outcome.code == 2
    assert message in outcome.err


def test_the_advice_on_long_texts_holds_for_a_public_checkpoint_too():
    facts = {"texts": {"test": 10}, "skipped": {}, "cut": cut_facts(10, 10, 77)}
    (problem,) = Tolerance().problems(facts, own=True)
    assert "Shorten them" in problem and "no public checkpoint can also take a higher" in problem
