"""Fetching and preparing every published source from a loopback server, and a user's own data."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir

import pandas as pd
import pytest
import stand_ins
from helpers import FEW_NOTEBOOKS, STUDIES, Workspace, encoded, maskmill, noise_image

from maskmill.analysis import StudyData, load_scores
from maskmill.data.fetch.locations import known_files
from maskmill.data.sources import SOURCES
from maskmill.planning.plan import Plan
from maskmill.study.recipes.runs import Pretraining

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bert", "spacy_model")]

ALL_DATA = """
extends: all-data
model: {init: null}
datasets:
  coco: {jobs: 2}
  vqa2: {sizes: {holdout: 4}, jobs: 1}
  cc12m: {min_coverage: 0, jobs: 1}
  visual_genome: &alone {jobs: 1}
  sbu: *alone
  cc3m: *alone
  flickr30k: *alone
  nlvr2: *alone
  msrvtt: {jobs: 1, max_rejected: 0.5}
"""


def publish(server, folder):
    """Put stand-ins at the real URLs' paths. `folder` keeps the gated files and CC12M's shards."""
    for make in (stand_ins.paper, stand_ins.winoground, stand_ins.msrvtt):
        make(folder)
    stand_ins.flickr8k(folder / "flickr8k")
    (folder / "cc3m/cc3m-shards").rename(folder / "cc12m-wds")
    shutil.rmtree(folder / "sbu")
    urls = [f"{server.url}/{n}.jpg" for n in range(4)]
    server.files |= {f"/{n}.jpg": encoded(noise_image(40, 30, 100 + n), "JPEG") for n in range(3)}
    server.files["/2.jpg"] = server.files["/2.jpg"][:100]
    listed = json.dumps({"image_urls": urls, "captions": ["a photo"] * 4}).encode()
    stand_ins.write_tar(folder / "sbu.tar", {"sbu-captions-all.json": listed})
    content = {
        "sbu/sbu-captions-all.tar.gz": gzip.compress((folder / "sbu.tar").read_bytes()),
        "cc3m/GCC-training.tsv": "".join(f"a picture\t{url}\n" for url in urls).encode(),
    }
    for key, file in known_files():
        if file.url and (folder / key).exists():
            content[key] = (folder / key).read_bytes()
            (folder / key).unlink()
        if key in content:
            server.files["/" + file.url.partition("://")[2]] = content[key]


def test_every_source_is_fetched_copied_verified_and_prepared_offline(
    tmp_path, server, img2dataset
):
    space = Workspace(tmp_path)
    lab = tmp_path / "lab"
    publish(server, lab)
    (tmp_path / "cut.yaml").write_text(ALL_DATA)
    mirrors = server.mirrors | {"cc12m/cc12m-shards": "lab/cc12m-wds"}
    config = {"study": "cut.yaml", "mirrors": mirrors, "img2dataset": img2dataset}
    coco = "/images.cocodataset.org/zips/"
    server.faults |= {
        f"{coco}train2014.zip": [429, "redirect", "drop"],
        f"{coco}val2014.zip": ["page"],
    }

    output = space.snakemake("fetch", check=False, **config).stdout
    assert "val2014.zip: what the server sent is not the file: it is a web page" in output
    assert (tmp_path / "data/coco/train2014.zip").exists()
    output = space.snakemake("fetch", check=False, **config).stdout
    for part in ("2 of 4 listed images", "Accept the terms at", "data/nlvr2/dev_img.zip"):
        assert part in output

    mirrors |= {name: f"lab/{name}" for name in ("flickr30k", "nlvr2", "winoground")}
    before = {path: path.stat().st_mtime_ns for path in lab.rglob("*")}
    server.requests.clear()
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    config["data"] = "copy"
    where = ["--data", "copy", *(f"--mirror={key}={place}" for key, place in mirrors.items())]
    with chdir(tmp_path):
        assert maskmill("data", "verify", "cut.yaml", *where).code == 0
    shard = tmp_path / "copy/sbu/sbu-shards/00000.tar"
    shard.write_bytes(shard.read_bytes()[::-1])
    output = space.snakemake("verify", check=False, **config).stdout
    assert "damaged   copy/sbu/sbu-shards/00000.tar: its content has changed" in output
    shutil.copy(tmp_path / "data/sbu/sbu-shards/00000.tar", shard)

    jobs = space.jobs("prepare", env={"HF_HUB_OFFLINE": "1"}, **config)
    assert jobs.count("store") == 11
    assert jobs.count("store_parts") == 2
    assert server.requests == []
    assert {path: path.stat().st_mtime_ns for path in lab.rglob("*")} == before
    data = StudyData(tmp_path / "results/cut/data.json")
    assert set(data.prepared) == {n for n, s in SOURCES.items() if s.files} - {"daquar", "nlvr"}
    leaks = data.leaks().set_index(["found in", "held out by"])
    assert leaks.loc["coco", "vqa2"].tolist() == [1, 0]
    assert leaks.to_numpy().sum() == 1
    table = pd.read_csv(tmp_path / "results/cut/tables/corpora.csv").set_index("data set")
    assert table.loc["coco"].tolist() == ["113K", 2, "567K", 2]
    assert (tmp_path / "results/cut/notebooks/data.ipynb").read_text().count("image/png") == 11


def test_a_killed_fetch_goes_on(tmp_path, server):
    space = Workspace(tmp_path)
    stand_ins.flickr8k(tmp_path / "theirs")
    mirrors = {"flickr8k": f"{server.url}/#unchecked"}
    server.files = {f"/{path.name}": path.read_bytes() for path in (tmp_path / "theirs").iterdir()}
    server.faults["/Flickr8k_Dataset.zip"] = ["hang"]
    (tmp_path / "cut.yaml").write_text("extends: flickr8k\nimages: {backbone: null}")
    command = [sys.executable, "-m", "snakemake", "fetch", "--cores", "2", "--config"]
    command += ["study=cut.yaml", f"mirrors={json.dumps(mirrors)}"]
    running = subprocess.Popen(command, cwd=tmp_path, start_new_session=True)
    try:
        partial = tmp_path / "data/flickr8k/Flickr8k_Dataset.zip.download/Flickr8k_Dataset.zip"
        while not (partial.exists() and partial.stat().st_size) and running.poll() is None:
            time.sleep(0.1)
        shown = maskmill("status", tmp_path / "cut.yaml", "--data", tmp_path / "data").out
    finally:
        os.killpg(running.pid, signal.SIGKILL)
        running.wait()
    assert "downloading" in shown
    space.snakemake("fetch", study="cut.yaml", mirrors=mirrors)
    assert [start > 0 for path, start in server.requests if "Dataset" in path] == [False, True]
    fetched = tmp_path / "data/flickr8k/Flickr8k_Dataset.zip"
    assert fetched.read_bytes() == server.files["/Flickr8k_Dataset.zip"]


OWN = (
    """
datasets:
  photos: {path: captions.csv, images: photos}
  asked: {source: questions, path: asked.jsonl, images: photos, columns: {text: q}}
  pairs: {source: statement_pairs, path: pairs.tsv, images: photos}
images: {size: 32, patch: 16}
model: {width: 16, layers: 1, heads: 2}
pretrain: {data: [photos], steps: 2, batch_size: 4, mlm_vocabulary: corpus, keep_out: null}
tasks:
  retrieval: {data: photos, steps: 2, batch_size: 2, negatives: 1}
  asked: {data: asked, steps: 2, batch_size: 2, min_answer_count: 1}
  pairs: {data: pairs, steps: 2, batch_size: 2}
grid: {rates: [0.15]}
compute: {group_finetunes: true}
"""
    + FEW_NOTEBOOKS
)


def test_a_study_on_own_data_keeps_its_tasks_images_out_and_follows_its_tables(tmp_path):
    space = Workspace(tmp_path)
    own = tmp_path / "my study"
    (own / "photos").mkdir(parents=True)
    for n in range(30):
        (own / f"photos/{n:03d}.png").write_bytes(encoded(noise_image(40, 30, n)))
    rows = [f"{n:03d};A dog, no. {n};{'train' if n < 16 else 'test'}" for n in range(20)]
    (own / "captions.csv").write_text("\r\n".join(["Id;Caption;Split", *rows]), "utf-16")
    questions = [
        {"id": f"{n:02d}", "image": f"{n:03d}.png", "q": "What?", "answer": "dog"}
        | {"split": "test" if n < 3 else "train"}
        for n in range(9)
    ]
    (own / "asked.jsonl").write_text("\n".join(map(json.dumps, questions)))
    rows = [f"{n:03d}.png\t{n + 1:03d}.png\tTwo dogs.\t{n % 4 == 0}" for n in range(20, 30, 2)]
    (own / "pairs.tsv").write_text("\n".join(["left\tright\tsentence\tlabel", *rows]))
    (own / "own.yaml").write_text(OWN)
    config = {"study": "my study/own.yaml"}
    out = tmp_path / "results/own"

    space.snakemake(**config)
    scores = load_scores(out / "scores.csv")
    assert set(scores["task"]) == {"retrieval", "asked", "pairs"}
    (leaks,) = json.loads((out / "facts.json").read_text())["leaks"].values()
    assert leaks["images_removed"] == 3
    assert leaks["texts"] == 13
    assert "Texts by split: train 16, test 4." in (out / "report.html").read_text()
    assert "kept out of pretraining" in (out / "report.html").read_text()
    run = tmp_path / "results/runs" / scores[scores["task"] == "asked"]["run"].iloc[0]
    assert json.loads((run / "predictions-test.json").read_text())[0]["question_id"] == "00"

    own = own.rename(tmp_path / "moved")
    config["study"] = f"{own}/own.yaml"
    (own / "captions.csv").touch()
    assert space.jobs(**config) == []

    (own / "own.yaml").write_text(OWN.replace("keep_out: null", "keep_out: []"))
    done = space.snakemake(check=False, **config)
    assert "3 of its evaluation images are in the pretraining data" in done.stdout
    assert "rule pretrain:" not in done.stdout

    (own / "own.yaml").write_text(OWN)
    (own / "asked.jsonl").write_text("\n".join(map(json.dumps, questions[1:])))
    settings = config | {"results": tmp_path / "results"}
    assert any(isinstance(run, Pretraining) for run in Plan.from_config(settings, STUDIES).to_do())

    (own / "photos/000.png").write_bytes(encoded(noise_image(40, 30, 99)))
    assert "`revision: 2`" in space.snakemake("--dry-run", check=False, **config).stdout
