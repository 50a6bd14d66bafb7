"""Files that could be misread in silence are read as a person would, or refused with the cause."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from data_files import NAMES, PHOTOS, RECORDS, TEXTS, check, pairs, shard, write
from helpers import encoded, noise_image
from pyarrow import feather

from maskmill.data.readers import documents


def refusal(path, *options):
    outcome = check(path, *options)
    assert outcome.code == 2, outcome.out
    return outcome.err


def as_parquet(folder, names):
    for n, name in enumerate(names):
        frame = pd.DataFrame({"image": [{"bytes": PHOTOS[n], "path": None}], "text": ["a dog"]})
        frame.to_parquet(folder / f"{name}-00000.parquet")
    return [folder]


def as_shards(folder, names):
    for n, name in enumerate(names):
        write(folder, {f"my_test-{name}-0.tar": shard(("0.jpg", PHOTOS[n]), ("0.txt", "a dog"))})
    return [folder]


def as_folders(folder, names):
    for n, name in enumerate(names):
        write(folder, {f"all/{name}/0.jpg": PHOTOS[n], f"all/{name}/0.txt": "a dog"})
    return [folder]


def as_bare_names(folder, names):
    write(folder, {f"photos/{name}/{n}.jpg": PHOTOS[n] for n, name in enumerate(names)})
    write(folder, {"a.csv": "image,caption\n" + "".join(f"{n}.jpg,x\n" for n in range(len(names)))})
    return [folder / "a.csv", "--images", folder / "photos"]


def as_odd_column(folder, names):
    rows = "".join(f"{n}.jpg,x,{name}\n" for n, name in enumerate(names))
    write(folder, {"a.csv": f"image,caption,phase\n{rows}"})
    return [folder / "a.csv"]


def as_coco(folder, names):
    images = [{"id": n, "file_name": f"{n}.jpg", "split": name} for n, name in enumerate(names)]
    captions = [{"image_id": n, "caption": "x"} for n in range(len(names))]
    write(folder, {"a.json": json.dumps({"images": images, "annotations": captions})})
    return [folder / "a.json"]


SPLIT_LAYOUTS = [as_parquet, as_shards, as_folders, as_bare_names, as_odd_column]


@pytest.mark.parametrize("layout", [*SPLIT_LAYOUTS, as_coco])
@pytest.mark.parametrize(
    "names",
    [("train", "restval", "validation", "test"), ("Training", "train2014", "val2014", "TEST")],
)
def test_the_splits_that_a_person_reads_are_kept(tmp_path, layout, names):
    assert check(*layout(tmp_path, names)).json["splits"] == {"train": 2, "dev": 1, "test": 1}


@pytest.mark.parametrize(
    ("header", "row", "told"),
    [
        ("image,caption", "VizWiz_{split}_{n}.jpg,x", "VizWiz_test_3.jpg against VizWiz_train_0"),
        ("image,caption,", "{n}.jpg,x,{split}", "line 5: a column with no name holds a split"),
        ("image,caption,split_id", "{n}.jpg,x,{flag}", "'split_id' seems to mark a split"),
        ("image,caption,is_training_image", "{n}.jpg,x,{flag}", "seems to mark a split"),
        ("image,caption,Test Set", "{n}.jpg,x,{flag}", "seems to mark a split"),
        ("image,caption,group", "{n}.jpg,x,{split}", None),
        ("image,caption,data_split", "{n}.jpg,x,{split}_set", None),
    ],
)
def test_splits_under_any_spelling_are_used_or_asked_about(tmp_path, header, row, told):
    splits = ["train", "train", "train", "test"]
    rows = [row.format(n=n, split=s, flag=int(s == "test")) for n, s in enumerate(splits)]
    write(tmp_path, {"a.csv": "\n".join([header, *rows])})
    if told:
        assert told in refusal(tmp_path / "a.csv")
    else:
        assert check(tmp_path / "a.csv").json["splits"] == {"train": 3, "test": 1}


def test_splits_in_the_paths_of_embedded_images_are_asked_about(tmp_path):
    images = [{"bytes": PHOTOS[n], "path": f"{s}/{n}.jpg"} for n, s in enumerate(["train", "test"])]
    pd.DataFrame({"image": images, "text": "a dog"}).to_parquet(tmp_path / "a.parquet")
    assert "test/1.jpg against train/0.jpg" in refusal(tmp_path / "a.parquet")
    assert check(tmp_path / "a.parquet", "--accept", "new_split").code == 0


def test_a_rare_word_in_a_name_is_no_split_and_a_late_split_is_noticed(tmp_path):
    names = ["test_tube", "train_1", *range(1200)]
    records = [{"image": f"{name}.jpg", "text": "x"} for name in names]
    write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, records))})
    assert check(tmp_path / "a.jsonl").json["splits"] == {"unsplit": 1202}
    records[-1]["split"] = "test"
    write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, records))})
    assert "line 1202: 'split' is 'test' here" in refusal(tmp_path / "a.jsonl")


def test_half_a_caption_does_not_fill_a_cell_that_other_rows_leave_out(tmp_path):
    write(tmp_path, {"a.csv": "image,caption,source\n0.jpg,A dog, running\n1.jpg,A cat\n"})
    assert "line 2: a cell starts with a space" in refusal(tmp_path / "a.csv")


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
@pytest.mark.parametrize("odd", ["holdout", "extra"])
def test_an_unclear_split_is_refused_until_a_new_one_is_accepted(tmp_path, layout, odd):
    arguments = layout(tmp_path, ("train", "val", odd))
    assert ("phase" if layout is as_odd_column else odd) in refusal(*arguments)
    found = check(*arguments, "--accept", "new_split").json
    assert found["splits"] == {"unsplit": 3}
    assert "The data names no splits" in found["account"][0]


def test_a_column_of_flags_is_not_overlooked(tmp_path):
    write(tmp_path, {"a.csv": "image,caption,is_test\n0.jpg,x,False\n1.jpg,y,True"})
    assert "'is_test' seems to mark a split" in refusal(tmp_path / "a.csv")


BOTH = {"caption": "a dog", "raw": "a dog", "phrase": "a dog", "german": "ein Hund"}
WITH_COLUMNS = {
    "coco": {"images": [{"id": 0, "file_name": "0.jpg"}], "annotations": [BOTH | {"image_id": 0}]},
    "coco without captions": {
        "images": [{"id": 0, "file_name": "0.jpg"}],
        "annotations": [{"image_id": 0, "german": "ein Hund"}],
    },
    "karpathy": {"images": [{"filename": "0.jpg", "split": "train", "sentences": [BOTH]}]},
    "visual_genome": [{"regions": [BOTH | {"image_id": 0, "region_id": 0}]}],
    "sbu": {"image_urls": ["http://a/0.jpg"], "captions": ["a dog"], "german": ["ein Hund"]},
}


@pytest.mark.parametrize("layout", WITH_COLUMNS)
def test_a_named_column_is_read_in_a_published_layout(tmp_path, layout):
    write(tmp_path, {"a.json": json.dumps(WITH_COLUMNS[layout])})
    named = ["--column", "text=german"] + ["--column", "image=image_urls"] * (layout == "sbu")
    assert check(tmp_path / "a.json", *named).json["first_text"] == "ein Hund"
    assert "no column 'french'" in refusal(tmp_path / "a.json", "--column", "text=french")


def test_a_named_column_is_a_key_of_a_shard_s_json(tmp_path):
    members = ("0.jpg", PHOTOS[0]), ("0.txt", "a dog"), ("0.json", json.dumps(BOTH))
    write(tmp_path, {"0.tar": shard(*members)})
    assert check(tmp_path, "--column", "text=german").json["first_text"] == "ein Hund"


def test_a_format_without_columns_refuses_a_named_one(tmp_path):
    write(tmp_path, {"set/0.jpg": PHOTOS[0], "set/0.txt": "a", "a.json": '{"0.jpg": "a dog"}'})
    for name in ("set", "a.json"):
        assert "has no columns" in refusal(tmp_path / name, "--column", "text=german")


@pytest.mark.parametrize(
    ("content", "joined"),
    [
        ("image,caption\n0.jpg,A cat\n1.jpg,A dog,train", "A dog,train"),
        ("image;caption\n0.jpg;A cat\n1.jpg;A dog; running", "A dog; running"),
        ("\n0.jpg,A cat\n1.jpg,A dog,7", "A dog,7"),
        ("\n0.jpg#0\tA cat\n1.jpg#0\tA dog\ttrain", "A dog\ttrain"),
        ("image,caption,\n0.jpg,A cat\n1.jpg,About 1,000 dogs", None),
        ("image,caption,note\n0.jpg,A cat,\n1.jpg,A dog, running,", None),
    ],
)
def test_a_surplus_cell_is_refused_with_its_line(tmp_path, content, joined):
    write(tmp_path, {"a.txt": content})
    assert "a.txt, line 3: " in refusal(tmp_path / "a.txt")
    accepted = check(tmp_path / "a.txt", "--accept", "unquoted_commas")
    assert pairs(accepted.json)[1] == ("1.jpg", joined) if joined else accepted.code == 2


ORDINARY = {
    "image in a list": json.dumps(
        [{"images": [r["filename"]], "text": r["caption"]} for r in RECORDS]
    ),
    "parallel lists": json.dumps({"image_paths": NAMES, "annotations": TEXTS}),
    "indented records": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_ordinary_json_is_read(tmp_path, name, suffix):
    is_read = suffix == "json" or name != "parallel lists"
    write(tmp_path, {f"a.{suffix}": ORDINARY[name]})
    outcome = check(tmp_path / f"a.{suffix}")
    assert (
        pairs(outcome.json) == [*zip(NAMES, TEXTS, strict=True)] if is_read else outcome.code == 2
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"shots": NAMES, "notes": TEXTS}, "--column image=NAME"),
        ([{"images": NAMES, "text": "three"}], "record [0]: this record has 3 images"),
        (
            [RECORDS[0], {"filename": "1.jpg", "text": "x"}],
            "has 'text', where others have 'caption'",
        ),
    ],
)
def test_ambiguous_json_is_refused(tmp_path, content, message):
    write(tmp_path, {"a.json": json.dumps(content)})
    assert message in refusal(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"text": ["x"]}, "1.parquet: there is no column 'caption'"),
        ({"caption": ["x"], "split": ["test"]}, "0.parquet: there is no column 'split'"),
    ],
)
def test_parquet_files_that_differ_are_named(tmp_path, second, message):
    for n, columns in enumerate([{"caption": ["x"]}, second]):
        pd.DataFrame({"image": [PHOTOS[n]], **columns}).to_parquet(tmp_path / f"{n}.parquet")
    assert message in refusal(tmp_path)


@pytest.mark.parametrize("column", ["png", "webp", "content"])
def test_the_images_inside_go_before_their_urls(tmp_path, column):
    urls = [f"http://a/{name}" for name in NAMES]
    columns = {"url": urls, "caption": TEXTS, "md5": [b"x"] * 3, column: PHOTOS[:3]}
    pd.DataFrame(columns).to_parquet(tmp_path / "a.parquet")
    found = check(tmp_path / "a.parquet").json
    assert (found["columns"]["image"], found["images"], found["images_read"]) == ([column], 3, True)


def test_arrow_files_and_saved_data_sets_are_read(tmp_path):
    photos = [encoded(noise_image(8, 8, n)) for n in range(200)]
    table = pa.table({"image": photos, "caption": [[f"photo {n}", "x"] for n in range(200)]})
    feather.write_feather(table, tmp_path / "vilt.arrow")
    found = check(tmp_path / "vilt.arrow").json
    assert (found["format"], found["texts"], found["images"]) == ("arrow", 400, 200)
    parts = {"train/data-0": table[:150], "test/data-0": table[150:], "test/cache-1f": table[:9]}
    for name, part in parts.items():
        write(tmp_path, {f"saved/{name}.arrow": b"", "saved/dataset_dict.json": "{}"})
        with pa.ipc.new_stream(tmp_path / f"saved/{name}.arrow", table.schema) as writer:
            writer.write_table(part)
    assert check(tmp_path / "saved").json["splits"] == {"train": 300, "test": 100}


@pytest.mark.parametrize("damaged_row", [0, 10, 20])
@pytest.mark.parametrize("sample_bytes", [30, 1 << 20])
def test_utf8_with_a_damaged_byte_is_never_windows_1252(
    tmp_path, monkeypatch, damaged_row, sample_bytes
):
    monkeypatch.setattr(documents, "_SAMPLE_BYTES", sample_bytes)
    rows = [b"0.jpg,a dog runs along the beach"] * 5 + ["1.jpg,a café".encode()] * 15
    rows.insert(damaged_row, b"2.jpg,a na\xefve dog")
    write(tmp_path, {"a.csv": b"\n".join([b"image,caption", *rows])})
    assert "Save it as UTF-8" in refusal(tmp_path / "a.csv")


def test_many_rows_of_windows_1251_are_not_windows_1252(tmp_path):
    rows = "0.jpg,a dog runs along the beach\n" * 50 + "1.jpg,собака на пляже\n"
    write(tmp_path, {"a.csv": f"image,caption\n{rows}".encode("cp1251")})
    assert "`encoding`" in refusal(tmp_path / "a.csv")
