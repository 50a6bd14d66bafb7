"""`maskmill data check` reads a user's data in every format, and as people really save it."""

import gzip
import io
import json
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encoded, maskmill, noise_image
from stand_ins import write_tar, write_zip

from maskmill.core import limits

ROWS = [
    ("007.jpg", 'A café sign: "open", at 5'),
    ("007.jpg", "NA"),
    ("sub/b.png", "null"),
    ("sub/b.png", "=1+1; or not"),
]
PHOTOS = {"007.jpg": encoded(noise_image(9, 9), "JPEG"), "sub/b.png": encoded(noise_image(9, 9, 1))}
CLEAN = (
    'image,caption\n007.jpg,"A café sign: ""open"", at 5"\n007.jpg,NA\n'
    "sub/b.png,null\nsub/b.png,=1+1; or not\n"
)
TABBED = "".join(f"{name}\t{text}\n" for name, text in ROWS)
RECORDS = [{"file_name": name, "text": text} for name, text in ROWS]
GROUPED = {name: [text for n, text in ROWS if n == name] for name in PHOTOS}


@pytest.fixture
def folder(tmp_path):
    for name, content in PHOTOS.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(content)
    return tmp_path


def check(folder, name, content, *options):
    """Write `content` to the file `name`, unless it is None, and check that file."""
    if content is not None:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return maskmill("data", "check", folder / name, "--json", *options)


def assert_clean(outcome, format_):
    """Assert that exactly ROWS and their images were read, in the format `format_`."""
    found = outcome.json
    assert [example["text"] for example in found["examples"]] == [text for _, text in ROWS]
    assert found["format"] == format_
    assert found["images"] == 2
    assert found["texts"] == 4
    assert found["rejected"] == 0
    assert found["first_text"] == ROWS[0][1]
    assert found["images_read"]


CSV_VARIANTS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "semicolons": 'sep=;\nimage;caption\n007.jpg;"A café sign: ""open"", at 5"\n007.jpg;NA\n'
    'sub/b.png;null\nsub/b.png;"=1+1; or not"\n',
    "title": "My photos, with caption,\nExported 2024\n\n" + CLEAN,
    "empty rows": CLEAN.replace("NA\n", "NA\n\n,\n  \n") + ",\n",
    "unnamed notes": CLEAN.replace("\n", ",\n").replace("NA,", "NA,check this one"),
    "padded": CLEAN.replace("g,", "g, ").replace("image,", "image, "),
    "header's case": CLEAN.replace("image,caption", " Image Path ,CAPTION"),
    "joined files": CLEAN.replace("NA\n", "NA\nimage,caption\n"),
    "no header": CLEAN.partition("\n")[2],
    "windows paths": CLEAN.replace("sub/", "C:\\Users\\me\\photos\\SUB\\").replace("007", ".\\007"),
    "ids": CLEAN.replace("image,", "image_id,").replace(".jpg", "").replace("sub/b.png", "b"),
    "two spellings": CLEAN.replace("sub/b.png,null", "sub\\B.PNG,null"),
    "wide": 'image,caption_1,caption_2\n007.jpg,"A café sign: ""open"", at 5",NA\n'
    "sub/b.png,null,=1+1; or not",
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_a_csv_as_people_save_it(folder, content):
    assert_clean(check(folder, "a.csv", content, "--images", folder / "photos"), "csv")


def parquet(records):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), content, row_group_size=1)
    return content.getvalue()


COCO = {
    "annotations": [{"image_id": int(n != "007.jpg"), "caption": text} for n, text in ROWS],
    "images": [{"id": n, "file_name": name} for n, name in enumerate(PHOTOS)],
}
KARPATHY = {
    "images": [
        {"filename": name, "split": "restval", "sentences": [{"raw": text} for text in texts]}
        for name, texts in GROUPED.items()
    ]
}
LINES = "\n".join(map(json.dumps, RECORDS))
FILES = [
    ("tsv", "a.tsv", "filepath\ttitle\n" + TABBED),
    ("tsv", "a.txt", TABBED),
    ("flickr_token", "a.token", TABBED.replace("\t", "#0\t")),
    ("jsonl", "a.jsonl", LINES),
    ("jsonl", "a.json", LINES.replace("\n", "\r\n\r\n").encode("utf-16")),
    ("jsonl", "a.jsonl.gz", gzip.compress(LINES.encode())),
    ("json", "a.json", json.dumps(RECORDS, indent=1, ensure_ascii=False).encode("cp1252")),
    ("json", "a.json", json.dumps({"version": 1, "data": RECORDS})),
    ("json", "a.json", json.dumps(GROUPED)),
    ("coco", "a.json", json.dumps(COCO).encode("utf-8-sig")),
    ("karpathy", "a.json", json.dumps(KARPATHY)),
    ("parquet", "a.parquet", parquet(RECORDS)),
    ("parquet", "a.parquet", parquet([{"img": n, "captions": t} for n, t in GROUPED.items()])),
]


@pytest.mark.parametrize(("format_", "name", "content"), FILES, ids=[f[0] for f in FILES])
def test_each_table_format(folder, format_, name, content):
    assert_clean(check(folder, name, content, "--images", folder / "photos"), format_)
    assert not check(folder, name, None).json["images_read"]


def test_formats_that_hold_their_images(folder):
    embedded = [
        {"image": {"bytes": PHOTOS[n], "path": None}, "text": t} for n, t in GROUPED.items()
    ]
    assert_clean(check(folder, "a.parquet", parquet(embedded)), "parquet")
    for name, texts in GROUPED.items():
        (folder / "photos" / name).with_suffix(".txt").write_text("\r\n".join(texts))
    assert_clean(check(folder, "photos", None), "folder")
    for n, (name, text) in enumerate(ROWS):
        write_tar(folder / f"shards/{n}.tar", {"0.jpg": PHOTOS[name], "0.txt": text.encode()})
    found = check(folder, "shards", None).json
    assert found["format"] == "webdataset"
    assert (found["images"], found["merged_copies"]) == (2, 2)
    assert found["first_text"] == ROWS[0][1]


def test_a_table_and_its_images_in_one_zip(folder):
    write_zip(folder / "all.zip", {"x/a.csv": CLEAN} | {f"x/{n}": c for n, c in PHOTOS.items()})
    assert_clean(check(folder, "all.zip", None, "--images", folder / "all.zip"), "csv")


def test_a_quote_in_an_unquoted_tsv_swallows_nothing(folder):
    found = check(folder, "a.tsv", 'image\ttext\na.jpg\t"Hi" he said\nb.jpg\t"open\nc.jpg\tx').json
    assert [e["text"] for e in found["examples"]] == ['"Hi" he said', '"open', "x"]


def test_questions_statements_and_named_columns(folder):
    questions = check(folder, "q.csv", "img,question,answer\na.jpg,How many?,007").json
    assert questions["source"] == "questions"
    assert questions["examples"][0]["answer"] == "007"
    statements = check(
        folder, "s.csv", "image_0,image_1,sentence,label\na.jpg,b.jpg,Two.,TRUE"
    ).json
    assert statements["examples"] == [{"images": ["a.jpg", "b.jpg"], "text": "Two.", "label": True}]
    named = ("--column", "image=foto", "--column", "text=Bild text")
    assert check(folder, "n.csv", "foto;Bild Text\na.jpg;Hund", *named).json["first_text"] == "Hund"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "image,caption_en,caption_de\na.jpg,x,y", "--column text=NAME"),
        ("a.csv", "image,text,description\na.jpg,x,y", "may be in 'text' or in 'description'"),
        ("a.csv", "image,caption,caption\na.jpg,x,y", "two columns are named 'caption'"),
        ("a.csv", "caption,image\na dog, running,a.jpg", "line 2: 3 cells under 2 columns"),
        ("a.csv", 'image,caption\na.jpg,x\nb.jpg,"open\nc.jpg,y', "line 3: a cell opens with"),
        ("a.csv", 'image,caption\nb.jpg,"open\nc.jpg,a 5"', "line 2: a quote opens here"),
        ("a.csv", "image,caption,split\na.jpg,x,trian", "line 2: the split is 'trian'. Did you"),
        ("a.csv", "image,caption,split\na.jpg,,test", "line 2: this row of the test split"),
        ("a.csv", b"image,caption\na.jpg,\x81\x8d", "not text in UTF-8"),
        ("a.csv", "<!DOCTYPE html><p>404", "a web page"),
        ("a.csv", "", "empty"),
        ("a.xlsx", b"PK\3\4", "Save the sheet as CSV"),
        ("a.jsonl", LINES + '\n{"text": ', "line 5: not valid JSON"),
        ("a.json", json.dumps(COCO)[:-30], "cut off"),
        (
            "a.json",
            json.dumps({"annotations": [{"caption": "x"}]}),
            "[0]: there is no key 'image_id'",
        ),
        ("a.parquet", parquet(RECORDS)[:-9], "not readable as Parquet"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_ambiguous_or_damaged_file_is_refused_with_its_cause(folder, name, content, message):
    outcome = check(folder, name, content)
    assert outcome.code == 2, outcome.err
    assert message in outcome.err, outcome.err
    assert name in outcome.err, outcome.err


def test_rejects_are_counted_and_placed_and_a_broken_test_image_is_an_error(folder):
    (folder / "photos/cut.jpg").write_bytes(PHOTOS["007.jpg"][:200])
    rows = f"007.jpg,\n007.jpg,{'x' * 10_001}\n8,lost\ncut.jpg,cut\nA note\n"
    found = check(folder, "a.csv", CLEAN + rows, "--images", folder / "photos").json
    assert found["texts"] == 4
    assert found["rejected"] == 5
    message = "\n".join(f"{r['place']}: {r['reason']}" for r in found["rejects"])
    for part in ("line 6: empty", "line 7: texts over", "8: it is not in", "cut.jpg: it does not"):
        assert part in message
    table = "image,caption,split\ncut.jpg,x,test"
    assert check(folder, "a.csv", table, "--images", folder / "photos").code == 2


def test_a_name_that_fits_two_images_is_refused(folder):
    (folder / "photos/other").mkdir()
    (folder / "photos/other/b.png").write_bytes(PHOTOS["007.jpg"])
    outcome = check(folder, "a.csv", "image,text\nb.png,x", "--images", folder / "photos")
    assert "may mean other/b.png or sub/b.png" in outcome.err


def test_archives_that_expand_too_far_or_are_cut_are_refused(folder, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FLOOR", 1000)
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", " " * 10**6)
    write_tar(folder / "a.tar", {"0.jpg": bytes(10**6), "0.txt": b"x"})
    (folder / "a.tar.gz").write_bytes(gzip.compress((folder / "a.tar").read_bytes()))
    for name in ("a.zip", "a.tar.gz"):
        assert "expands to over 100 times" in check(folder, name, None).err
    write_tar(folder / "a.tar", {"0.txt": b"x", "0.jpg": b"y"})
    assert "cut off" in check(folder, "a.tar", (folder / "a.tar").read_bytes()[:1024]).err


def test_no_member_lands_on_disk_and_no_link_is_followed(folder):
    write_tar(
        folder / "in/a.tar", {"../up.jpg": PHOTOS["007.jpg"], "../up.txt": b"x", "l.txt": b"y"}
    )
    with tarfile.open(folder / "in/a.tar", "a") as archive:
        link = tarfile.TarInfo("l.jpg")
        link.type = tarfile.SYMTYPE
        link.linkname = str(folder / "photos/007.jpg")
        archive.addfile(link)
    before = set(folder.rglob("*"))
    assert check(folder, "in/a.tar", None).json["texts"] == 1
    assert set(folder.rglob("*")) == before


@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("coco/captions_val2017.json", ("coco", 388, 0)),
        ("karpathy/dataset_coco.json", ("karpathy", 5, 0)),
        ("flickr30k/results.csv", ("csv", 10, 1)),
        ("flickr30k/results_20130124.token", ("flickr_token", 10, 0)),
        ("visual_genome/region_descriptions.json", ("visual_genome", 1188, 0)),
        ("sbu/sbu-captions-all.json", ("sbu", 5, 0)),
        ("cc3m/Validation_GCC-1.1.0-Validation.tsv", ("url_list", 304, 0)),
        ("cc12m/cc12m.tsv", ("url_list", 5, 0)),
        ("vqav2/v2_OpenEnded_mscoco_train2014_questions.json", ("vqa", 3, 0)),
        ("nlvr2/dev.json", ("nlvr2", 200, 0)),
        ("msrvtt/MSRVTT_JSFUSION_test.csv", ("csv", 300, 0)),
        ("../daquar", ("daquar", 12468, 0)),
    ],
)
def test_real_excerpts(real_data, path, counts):
    found = maskmill("data", "check", real_data / "formats" / path, "--json").json
    assert (found["format"], found["texts"], found["rejected"]) == counts
    assert "http" not in (found["first_text"] or "")


def test_a_study_file_is_not_read_as_a_table(tmp_path):
    (tmp_path / "mine.yaml").write_text("datasets: {mine: {path: captions.csv, images: photos}}")
    outcome = maskmill("data", "check", tmp_path / "mine.yaml")
    assert outcome.code == 2
    assert "mine.yaml looks like a study" in outcome.err


def test_a_real_excerpt_whose_captions_are_all_of_unlisted_images(real_data):
    outcome = maskmill("data", "check", real_data / "formats/coco/captions_train2014.json")
    assert outcome.code == 2
    assert "100 texts of unlisted images" in outcome.out
