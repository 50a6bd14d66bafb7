"""Public data sets' layouts are read correctly, or refused with the setting that fixes it."""

import json

import numpy as np
import pandas as pd
import pytest
from data_files import NAMES, PHOTOS, RECORDS, TEXTS, check, pairs, shard, write

from maskmill.data.readers import documents


def lines(form, keys=range(3)):
    """Return one line for each of TEXTS, by filling its key and its text into `form`."""
    return "".join(form.format(key, text) + "\n" for key, text in zip(keys, TEXTS, strict=True))


def turns(text, role_key="from", text_key="value", roles=("human", "gpt")):
    """Return a conversation in which `text` is the answer."""
    question = {role_key: roles[0], text_key: "<image>\nSay what this shows."}
    return [question, {role_key: roles[1], text_key: text}]


FRAME = pd.DataFrame(RECORDS)
PARTS = [{"type": "image"}, {"type": "text", "text": "?"}]
TABLES = {
    "integer ids": [{"image_id": n, "caption": text} for n, text in enumerate(TEXTS)],
    "keyed by id": {str(n): record | {"negative_caption": "x"} for n, record in enumerate(RECORDS)},
    "keyed by word": dict(zip(("kettle", "boats", "barn"), RECORDS, strict=True)),
    "keyed under data": {"version": 1, "data": {f"k{n}": r for n, r in enumerate(RECORDS)}},
    "ids to captions": {str(n): [text] for n, text in enumerate(TEXTS)},
    "images to records": {r["filename"]: {"caption": r["caption"]} for r in RECORDS},
    "ids to lists of records": {str(n): [{"caption": text}] for n, text in enumerate(TEXTS)},
    "pandas' default": json.loads(FRAME.to_json()),
    "columns": FRAME.to_dict("list"),
    "llava": [
        {"id": "x", "image": r["filename"], "conversations": turns(r["caption"])} for r in RECORDS
    ],
    "messages": [
        {
            "image": r["filename"],
            "messages": turns(
                [{"type": "text", "text": r["caption"]}], "role", "content", ("user", "assistant")
            ),
        }
        for r in RECORDS
    ],
}
FILES = {f"{name}.json": json.dumps(content, indent=1) for name, content in TABLES.items()} | {
    "on one line.json": json.dumps(TABLES["keyed by id"]),
    "pandas on one line.json": FRAME.to_json(),
    "tokens.txt": lines("{}.jpg#en#0 {}"),
    "tabbed tokens.txt": lines("{}.jpg#enc#4\t{}"),
    "numbered.token": lines("{}.jpg#0 {}"),
    "colon.txt": lines("{}.jpg: {}"),
    "space.txt": lines("{}.jpg {}"),
    "ids.txt": lines("{}\t {}"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_table_gives_each_image_its_caption(tmp_path, name):
    write(tmp_path, {name: FILES[name], **dict(zip(NAMES, PHOTOS, strict=False))})
    found = check(tmp_path / name, "--images", tmp_path).json
    assert pairs(found) == list(zip(NAMES, TEXTS, strict=True))
    assert found["rejected"] == 0


@pytest.mark.parametrize("form", ["{:012d}.jpg", "COCO_val2014_{:012d}.jpg", "val/{:05d}.JPG"])
def test_an_integer_id_finds_its_padded_file(tmp_path, form):
    ids = [17, 230, 4051]
    table = [{"image_id": n, "caption": text} for n, text in zip(ids, TEXTS, strict=True)]
    write(
        tmp_path,
        {"a.json": json.dumps(table), **dict(zip(map(form.format, ids), PHOTOS, strict=False))},
    )
    found = check(tmp_path / "a.json", "--images", tmp_path).json
    assert pairs(found) == list(zip(map(form.format, ids), TEXTS, strict=True))


def test_an_id_prefers_its_own_spelling_and_two_paddings_are_refused(tmp_path):
    write(tmp_path, {"a.csv": "image,caption\n7,x", "07.jpg": PHOTOS[0], "007.jpg": PHOTOS[1]})
    assert "may mean 007.jpg or 07.jpg" in check(tmp_path / "a.csv", "--images", tmp_path).err
    write(tmp_path, {"7.jpg": PHOTOS[2]})
    assert pairs(check(tmp_path / "a.csv", "--images", tmp_path).json) == [("7.jpg", "x")]


def test_ids_without_a_digit_need_the_format(tmp_path):
    write(tmp_path, {"a.txt": lines("{}\t{}", ("kettle", "boats", "barn"))})
    assert check(tmp_path / "a.txt").code == 2
    found = check(tmp_path / "a.txt", "--format", "flickr_token").json
    assert pairs(found)[0] == ("kettle", TEXTS[0])


def test_a_comma_after_a_colon_is_part_of_the_caption(tmp_path):
    write(tmp_path, {"a.txt": "0.jpg: a dog, running\n1.jpg: a cat; asleep\n"})
    assert pairs(check(tmp_path / "a.txt").json) == [
        ("0.jpg", "a dog, running"),
        ("1.jpg", "a cat; asleep"),
    ]


LONG = ["A dog's " + "very " * 20 + "long run.", 'A "brown" dog.']


@pytest.mark.parametrize("header", ["caption", "captions", "alt_text"])
@pytest.mark.parametrize("kind", [list, tuple, np.array, json.dumps, lambda x: list(np.array(x))])
def test_a_cell_that_pandas_wrote_from_a_list_gives_a_caption_per_item(tmp_path, header, kind):
    pd.DataFrame({"image": ["a.jpg"], header: [kind(LONG)]}).to_csv(tmp_path / "a.csv", index=False)
    assert pairs(check(tmp_path / "a.csv").json) == [("a.jpg", text) for text in LONG]


@pytest.mark.parametrize("text", ["[music] a band", "[1]", "(left) a dog", "['Hi'] he said"])
def test_a_caption_that_only_begins_with_a_bracket_stays_text(tmp_path, text):
    write(tmp_path, {"a.csv": f"image,caption\na.jpg,{text}"})
    assert check(tmp_path / "a.csv").json["first_text"] == text


def test_a_shortened_list_is_refused_with_its_cell(tmp_path):
    write(tmp_path, {"a.csv": "image,caption\na.jpg,x\nb.jpg,['one' 'two' ... 'last']"})
    assert "line 3: the cell \"['one' 'two' ... 'last']\"" in check(tmp_path / "a.csv").err


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("top", ["", "data/"])
def test_an_image_folder_keeps_its_splits_and_each_split_its_images(tmp_path, suffix, top):
    for n, split in enumerate(("train", "validation")):
        write(tmp_path, {f"{top}{split}/{name}": PHOTOS[3 * n + k] for k, name in enumerate(NAMES)})
        frame = pd.DataFrame({"file_name": NAMES, "text": [f"{t}, {split}" for t in TEXTS]})
        path = tmp_path / f"{top}{split}/metadata.{suffix}"
        options = {"orient": "records", "lines": True} if suffix == "jsonl" else {"index": False}
        getattr(frame, f"to_{suffix.removesuffix('l')}")(path, **options)
    found = check(tmp_path).json
    assert found["images"] == 6
    assert found["splits"] == {"train": 3, "dev": 3}
    assert pairs(found)[3] == (f"{top}validation/0.jpg", f"{TEXTS[0]}, validation")


def test_one_metadata_file_above_split_folders(tmp_path):
    rows = "file_name,text\ntrain/0.jpg,a\ntrain/1.jpg,b\ntest/0.jpg,c"
    names = ("train/0.jpg", "train/1.jpg", "test/0.jpg")
    write(tmp_path, {"metadata.csv": rows, **dict(zip(names, PHOTOS, strict=False))})
    assert check(tmp_path).json["splits"] == {"train": 2, "test": 1}


def test_parquet_files_named_for_their_splits(tmp_path):
    for n, split in enumerate(("train", "test")):
        frame = pd.DataFrame({"image": [{"bytes": PHOTOS[n], "path": None}], "text": [split]})
        frame.to_parquet(tmp_path / f"{split}-00000-of-00001.parquet")
    assert check(tmp_path).json["splits"] == {"test": 1, "train": 1}


@pytest.mark.parametrize(
    ("image", "text"),
    [
        ("img", "cap"),
        ("JPG", "TXT"),
        ("input.jpg", "caption.txt"),
        ("jpg", "en.txt"),
        ("v1.jpg", "v1.txt"),
    ],
)
def test_a_shard_s_key_ends_at_its_first_dot(tmp_path, image, text):
    members = [
        (f"a.b/{n}.{s}", c) for n in range(3) for s, c in ((image, PHOTOS[n]), (text, TEXTS[n]))
    ]
    write(tmp_path, {"0.tar": shard(*members)})
    for path in (tmp_path, tmp_path / "0.tar"):
        assert pairs(check(path).json) == [(f"0.tar/a.b/{n}.{image}", TEXTS[n]) for n in range(3)]


def test_files_that_share_a_key_pair_up_by_their_whole_names(tmp_path):
    members = [
        ("a.1.jpg", PHOTOS[0]),
        ("a.2.jpg", PHOTOS[1]),
        ("a.1.txt", "one"),
        ("a.2.txt", "two"),
    ]
    write(tmp_path, {"0.tar": shard(*members, ("a.3.png", PHOTOS[2]), ("b.txt", "alone"))})
    found = check(tmp_path).json
    assert pairs(found) == [("0.tar/a.1.jpg", "one"), ("0.tar/a.2.jpg", "two")]
    assert found["reasons"] == {"images without a .txt caption": 1, "captions without an image": 1}


def test_repeated_names_are_further_samples_with_their_own_images(tmp_path):
    first = [("0.jpg", PHOTOS[0]), ("1.jpg", PHOTOS[1]), ("1.txt", "b")]
    second = [("0.txt", "c"), ("0.jpg", b"broken"), ("1.jpg", PHOTOS[3]), ("1.txt", "d")]
    write(tmp_path, {"0.tar": shard(*first, *second, ("1.jpg", PHOTOS[4]), ("1.txt", "e"))})
    found = check(tmp_path).json
    assert sorted(text for _, text in pairs(found)) == ["b", "d", "e"]
    assert found["images"] == 3
    assert sorted(found["reasons"].values()) == [1, 1]


def test_unknown_or_rival_suffixes_are_refused_and_the_columns_settle_them(tmp_path):
    write(tmp_path, {"0.tar": shard(("0.pix", PHOTOS[0]), ("0.desc", "a"))})
    message = check(tmp_path).err
    for part in ("1 .pix", "1 .desc", "columns", "datasets.NAME.reader"):
        assert part in message
    assert check(tmp_path, "--column", "image=pix", "--column", "text=.desc").json["texts"] == 1
    write(
        tmp_path, {"0.tar": shard(("0.jpg", PHOTOS[0]), ("0.de.txt", "Hund"), ("0.en.txt", "dog"))}
    )
    assert "may be 0.de.txt or 0.en.txt" in check(tmp_path).err
    assert check(tmp_path, "--column", "text=en.txt").json["first_text"] == "dog"


def test_several_lines_in_a_shard_s_caption_are_refused_until_the_user_says_what_they_are(tmp_path):
    write(tmp_path, {"0.tar": shard(("0.jpg", PHOTOS[0]), ("0.txt", "\n".join(TEXTS)))})
    assert "0.txt: this file has several lines" in check(tmp_path).err
    assert check(tmp_path, "--accept", "line_breaks").json["texts"] == 1
    found = check(tmp_path, "--format", "webdataset_lines").json
    assert [text for _, text in pairs(found)] == TEXTS
    assert found["warnings"] == []


def test_a_folder_s_caption_without_an_image_is_rejected_with_its_place(tmp_path):
    write(tmp_path, {"0.jpg": PHOTOS[0], "0.txt": "a", "1.txt": "b", "README.txt": "c"})
    (reject,) = check(tmp_path).json["rejects"]
    assert reject == {"reason": "captions without an image", "place": f"{tmp_path}/1.txt"}


def test_an_unknown_layout_names_its_suffixes_and_the_reader(tmp_path):
    write(tmp_path, {"0.npy": "", "1.npy": "", "0.xml": ""})
    outcome = check(tmp_path)
    assert outcome.code == 2
    assert "2 .npy, 1 .xml" in outcome.err
    assert "NAME.reader" in outcome.err


def test_a_table_with_no_usable_record_is_an_error(tmp_path):
    write(tmp_path, {"a.csv": "image,caption\nnone.jpg,x"})
    outcome = check(tmp_path / "a.csv", "--images", tmp_path)
    assert outcome.code == 2
    assert "none of its 1 records" in outcome.err


RUSSIAN = "собака бежит по траве"
JAPANESE = "棚の上の緑のやかん"


@pytest.mark.parametrize(("text", "encoding"), [(RUSSIAN, "cp1251"), (JAPANESE, "shift_jis")])
def test_another_encoding_is_refused_with_the_key_that_reads_it(tmp_path, text, encoding):
    write(tmp_path, {"a.csv": f"image,caption\n0.jpg,{text}\n".encode(encoding)})
    outcome = check(tmp_path / "a.csv")
    assert outcome.code == 2
    assert "`encoding`" in outcome.err
    assert check(tmp_path / "a.csv", "--encoding", encoding).json["first_text"] == text
    write(tmp_path, {"set/0.jpg": PHOTOS[0], "set/0.txt": text.encode(encoding)})
    assert check(tmp_path / "set", "--encoding", encoding).json["first_text"] == text
    assert "not an encoding" in check(tmp_path / "a.csv", "--encoding", "rot13").err


def test_text_that_is_not_unicode_gets_one_warning(tmp_path):
    write(tmp_path, {"a.csv": "image,caption\n0.jpg,São João ação\n".encode("cp1252")})
    outcome = check(tmp_path / "a.csv")
    assert outcome.json["first_text"] == "São João ação"
    assert outcome.err.count("Windows-1252") == 1


@pytest.mark.parametrize("text", ["×", " ™ ©", "5°C ×2 µm", "±±±§§§¶¶", "🐕🐕 ♥ ½", JAPANESE])  # noqa: RUF001
@pytest.mark.parametrize("sample_bytes", [21, 22, 1000])
def test_utf8_is_never_taken_for_anything_else(tmp_path, monkeypatch, text, sample_bytes):
    monkeypatch.setattr(documents, "_SAMPLE_BYTES", sample_bytes)
    write(tmp_path, {"a.csv": f"image,caption\n0.jpg,{text}\n"})
    outcome = check(tmp_path / "a.csv")
    assert outcome.json["first_text"] == text.strip()
    assert "Windows-1252" not in outcome.err


def test_a_late_byte_decides_the_encoding_and_a_later_damaged_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_SAMPLE_BYTES", 100)
    start = "image,caption\n0.jpg,{}\n" + "1.jpg,a dog runs\n" * 20
    write(tmp_path, {"a.csv": (start.format("x") + "2.jpg,a naïve café\n").encode("cp1252")})
    assert check(tmp_path / "a.csv").json["texts"] == 22
    write(tmp_path, {"a.csv": start.format("café").encode() + b"2.jpg,na\xefve\n"})
    assert "2.jpg,na' are not utf-8" in check(tmp_path / "a.csv").err


READER = """
from PIL import Image

def names(path):
    for line in (path / "notes.xml").read_text().split():
        yield {"image": path / "0.jpg", "text": line, "split": "train"}

def pictures(path):
    return [{"image": Image.new("L", (4, 4), n), "caption": f"grey {n}"} for n in range(3)]

def tuples(path):
    yield "0.jpg", "a"

def faulty(path):
    yield {"image": "0.jpg", "text": {}["lost"]}

def no_arguments():
    pass
"""


def test_a_reader_of_one_s_own(tmp_path):
    write(tmp_path, {"mine.py": READER, "set/notes.xml": "one two", "set/0.jpg": PHOTOS[0]})

    def read(function):
        return check(tmp_path / "set", "--reader", f"mine:{function}", "--images", tmp_path / "set")

    assert pairs(read("names").json) == [("0.jpg", "one"), ("0.jpg", "two")]
    assert read("pictures").json["images"] == 3
    assert read("pictures").json["rejected"] == 0
    assert "record 1 of mine:tuples: it is ('0.jpg', 'a'). Yield a dict" in read("tuples").err
    assert "mine.py, line 15: mine:faulty raised KeyError" in read("faulty").err
    assert "must be a function of one argument" in read("no_arguments").err
