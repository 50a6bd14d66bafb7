"""The layouts in which labs already keep the published data sets give the official stores."""

import gzip
import json
import random
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import stand_ins
from helpers import STUDIES, build_store, column, encoded, noise_image

from maskmill.core.errors import InputError
from maskmill.data.fetch.crawl import Crawl
from maskmill.data.fetch.locations import locate
from maskmill.data.readers.archives import Archive
from maskmill.data.sources import SOURCES
from maskmill.planning.plan import Plan

SIZES = {"vqa2": {"holdout": 1}}


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    data = tmp_path_factory.mktemp("official")
    stand_ins.paper(data)
    return data


def members(path):
    """Return the content of each file in a zip, by its name without folders."""
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2]: archive.read(name) for name in archive.namelist()}


def unpack(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)


def coco(official):
    return [members(official / f"coco/{part}2014.zip") for part in ("train", "val")]


def lavis_coco(official, lab):
    for part, files in zip(("train", "val"), coco(official), strict=True):
        unpack(files, lab / f"images/{part}2014")


def vilt_coco(official, lab):
    for part, files in zip(("train", "val"), coco(official), strict=True):
        unpack(files, lab / f"{part}2014")
    unpack(members(official / "coco/caption_datasets.zip"), lab / "karpathy")


def coco_2017(official, lab):
    train, val = coco(official)
    *most, last = ((name[-16:], content) for name, content in (train | val).items())
    unpack(dict(most), lab / "train2017")
    stand_ins.write_zip(lab / "val2017.zip", {f"val2017/{last[0]}": last[1]})


def coco_parquet(official, lab):
    for part, files in zip(("train", "test"), coco(official), strict=True):
        rows = [{"image": {"bytes": c, "path": None}, "filename": n} for n, c in files.items()]
        parquet(lab / f"data/{part}-00000-of-00001.parquet", rows[::-1] * 2)


def vilt_genome(official, lab):
    for archive, folder in (("images", "VG_100K"), ("images2", "VG_100K_2")):
        unpack(members(official / f"visual_genome/{archive}.zip"), lab / "images" / folder)
    unpack(members(official / "visual_genome/region_descriptions.json.zip"), lab / "annotations")


def lavis_genome(official, lab):
    for archive in ("images", "images2"):
        unpack(members(official / f"visual_genome/{archive}.zip"), lab / "images")


def flickr(official):
    return members(official / "flickr30k/flickr30k-images.zip")


def flickr_tar(official, lab):
    files = {f"flickr30k-images/{name}": c for name, c in reversed(flickr(official).items())}
    stand_ins.write_tar(lab / "flickr30k-images.tar", files)


def flickr_tar_gz(official, lab):
    flickr_tar(official, lab)
    tar = lab / "flickr30k-images.tar"
    tar.with_suffix(".tar.gz").write_bytes(gzip.compress(tar.read_bytes()))
    tar.unlink()


def lavis_flickr(official, lab):
    unpack(flickr(official), lab / "images/flickr30k-images")


def flickr_parquet(official, lab):
    rows = [
        {"image": {"bytes": c, "path": n}, "caption": ["x"]} for n, c in flickr(official).items()
    ]
    parquet(lab / "test-00000.parquet", rows)


def nlvr2_parquet(official, lab):
    for split, hub_split in (("train", "train"), ("dev", "validation"), ("test1", "test")):
        files = members(official / f"nlvr2/{split}_img.zip")
        rows = []
        for pair in (0, 1):
            row = {"identifier": f"{split}-7-{pair}-0"}
            for n in (0, 1):
                row[f"image{n}"] = {"bytes": files[f"{split}-7-{pair}-img{n}.png"], "path": None}
            rows.append(row)
        parquet(lab / f"data/{hub_split}-00000-of-00001.parquet", rows)


def vilt_nlvr2(official, lab):
    for split, folder in (("train", "images/train/3"), ("dev", "dev"), ("test1", "test1")):
        unpack(members(official / f"nlvr2/{split}_img.zip"), lab / folder)
        unpack(
            {f"{split}.json": (official / f"nlvr2/{split}.json").read_bytes()}, lab / "nlvr2/data"
        )


@pytest.mark.parametrize(
    ("source", "make", "files_in_lab"),
    [
        *(("coco", make, 2) for make in (lavis_coco, coco_2017, coco_parquet)),
        *(("coco", vilt_coco, 3), ("vqa2", coco_2017, 2)),
        *(("visual_genome", vilt_genome, 3), ("visual_genome", lavis_genome, 2)),
        *(("flickr30k", m, 1) for m in (flickr_tar, flickr_tar_gz, lavis_flickr, flickr_parquet)),
        *(("nlvr2", nlvr2_parquet, 3), ("nlvr2", vilt_nlvr2, 6)),
    ],
)
def test_a_lab_s_copy_gives_the_official_store(official, tmp_path, source, make, files_in_lab):
    lab = tmp_path / "lab"
    make(official, lab)
    mirrors = {"coco" if source == "vqa2" else source: str(lab)}
    located = {
        role: locate(official, source, file, mirrors).path
        for role, file in SOURCES[source].files.items()
    }
    assert sum(path.is_relative_to(lab) for path in located.values()) == files_in_lab
    from_lab = build_store(tmp_path / "ours", source, paths=located, sizes=SIZES.get(source))
    from_official = build_store(tmp_path / "theirs", source, official, SIZES.get(source))
    assert from_lab.facts["fingerprint"] == from_official.facts["fingerprint"]


def test_val2017_alone_is_not_taken_for_val2014(tmp_path):
    unpack({"000000000003.jpg": b"x"}, tmp_path / "coco/val2017")
    assert not locate(tmp_path, "coco", SOURCES["coco"].files["val"], {}).present


def test_a_folder_named_images_in_the_data_folder_is_no_source_s(tmp_path):
    unpack({"1.jpg": b"x"}, tmp_path / "images")
    assert not locate(tmp_path, "flickr30k", SOURCES["flickr30k"].files["photos"], {}).present


def test_a_tar_gz_in_any_order_is_read_without_starting_again(tmp_path, monkeypatch):
    files = {f"{n}.jpg": random.Random(n).randbytes(50_000) for n in range(100)}
    stand_ins.write_tar(tmp_path / "a.tar", files)
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress((tmp_path / "a.tar").read_bytes(), 1))
    archive = Archive(tmp_path / "a.tar.gz")
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda _: pytest.fail("it started again"))
    for name in random.Random(0).sample(list(files), 100):
        assert archive.read(name) == files[name]


PHOTOS = [encoded(noise_image(9, 9, n), "JPEG") for n in range(2)]


def files_layout(lab):
    for n, photo in enumerate(PHOTOS):
        unpack({f"{n}0.jpg": photo, f"{n}0.txt": f"photo {n}".encode()}, lab / f"0000{n}")
        unpack({f"0000{n}_stats.json": b"{}"}, lab)
        parquet(lab / f"0000{n}.parquet", [{"url": "http://a.example/0", "caption": "x"}])


def parquet_layout(lab):
    rows = [
        {"url": "http://a.example/0", "caption": f"photo {n}", "jpg": p}
        for n, p in enumerate(PHOTOS)
    ]
    parquet(lab / "00000.parquet", rows)
    parquet(lab / "validation-00000.parquet", rows)


def vilt_layout(lab):
    unpack({f"000{n}": photo for n, photo in enumerate(PHOTOS)}, lab / "images_train/0000")
    pairs = [[f"/elsewhere/images_train/0000/000{n}", f"photo {n}"] for n in (0, 1)]
    (lab / "annot.json").write_text(json.dumps(pairs))


@pytest.mark.parametrize("make", [files_layout, parquet_layout, vilt_layout])
def test_a_crawl_in_another_layout(tmp_path, make):
    make(tmp_path / "sbu")
    store = build_store(tmp_path / "store", "sbu", tmp_path)
    assert column(store, "text", "train") == ["photo 0", "photo 1"]
    assert [bytes(store.image(n)) for n in (0, 1)] == PHOTOS


def test_a_folder_of_lists_leaves_out_the_validation_set(tmp_path):
    for name in ("train", "validation"):
        rows = [{"image_url": f"http://a.example/{name}.jpg", "caption": "a cat"}]
        parquet(tmp_path / f"lists/{name}-00000-of-00001.parquet", rows)
    crawl = Crawl(tmp_path / "cc3m-shards")
    crawl.split_list(tmp_path / "lists")
    assert crawl.listing["listed"] == 1


def test_vqa_can_do_without_its_test_images(official, tmp_path):
    study = tmp_path / "mine.yaml"
    study.write_text("extends: paper\ndatasets: {vqa2: {leave_out: [test]}}\n")
    config = {"study": study, "data": official, "results": tmp_path}
    with pytest.raises(InputError, match="vqa2 leaves 'test' out"):
        Plan.from_config(config, STUDIES)
    study.write_text(study.read_text() + "tasks: {vqa: {splits: [holdout]}}")
    paths = Plan.from_config(config, STUDIES).data.sets["vqa2"].paths
    assert not any("test" in path.name.lower() for path in paths.values())
    store = build_store(tmp_path / "store", "vqa2", paths=paths, sizes=SIZES["vqa2"])
    assert store.facts["texts"] == {"train": 2, "val": 3, "holdout": 1, "test": 0}
