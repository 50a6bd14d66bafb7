"""CC3M and CC12M from ready-made copies, against a local stand-in for Hugging Face."""

import hashlib
import json

import pytest
from helpers import STUDIES, Workspace, build_store, column, encoded, maskmill, noise_image
from stand_ins import write_tar

from maskmill.core.errors import InputError
from maskmill.planning.plan import Plan
from maskmill.planning.preflight import preflight

FIRST, LATER = "a" * 40, "b" * 40
STUDY = "extends: paper\ndatasets: {cc3m: {min_coverage: 0}}"


def publish(server, folder, commit, name="pixparse/cc3m-wds"):
    """Serve three shards as revision `commit` of a Hugging Face data set, its newest one."""
    siblings = [{"rfilename": "_info.json", "size": 2}]
    for n, file in enumerate(("train-0000", "train-0001", "validation-0000")):
        members = {
            "0.jpg": encoded(noise_image(9, 9, n), "JPEG"),
            "0.txt": f"{commit[0]} {n}".encode(),
        }
        write_tar(folder / "shard.tar", members)
        content = (folder / "shard.tar").read_bytes()
        server.files[f"/datasets/{name}/resolve/{commit}/cc3m-{file}.tar"] = content
        lfs = {
            "sha256": hashlib.sha256(content).hexdigest(),
            "size": len(content),
            "pointerSize": 1,
        }
        siblings.append({"rfilename": f"cc3m-{file}.tar", "size": len(content), "lfs": lfs})
    info = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
    server.files |= {f"/api/datasets/{name}": info, f"/api/datasets/{name}/revision/{commit}": info}


@pytest.fixture
def hub(server, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    return server


def cc3m(tmp_path, mirrors=None):
    (tmp_path / "mine.yaml").write_text(STUDY)
    config = {"study": tmp_path / "mine.yaml", "data": tmp_path / "data", "results": tmp_path / "r"}
    plan = Plan.from_config(config | {"mirrors": mirrors}, STUDIES)
    return plan, plan.data.sets["cc3m"]


def test_a_fetch_goes_on_at_the_revision_that_it_began_with(hub, tmp_path):
    publish(hub, tmp_path, FIRST)
    _, data = cc3m(tmp_path)
    assert data.downloads() == []
    assert data.crawl_receipts() == []
    second = f"/datasets/pixparse/cc3m-wds/resolve/{FIRST}/cc3m-train-0001.tar"
    whole = hub.files[second]

    def fetch():
        return maskmill("crawl", *data.crawl_flags("unused"))

    hub.faults[second] = [403]
    assert "cannot get pixparse/cc3m-wds from Hugging Face" in fetch().err
    hub.files[second] = whole[::-1]
    assert "the shard arrived damaged" in fetch().err
    assert not data.paths["shards"].exists()

    hub.files[second] = whole
    publish(hub, tmp_path, LATER)
    hub.requests.clear()
    assert fetch().code == 0
    assert [path for path, _ in hub.requests] == [second]
    facts = json.loads((data.paths["shards"] / "crawl.json").read_text())
    assert facts["revision"] == FIRST
    assert facts["images"] == 2
    assert facts["listed"] == 3_318_333
    store = build_store(tmp_path / "s", "cc3m", tmp_path / "data")
    assert column(store, "text", "train") == ["a 0", "a 1"]

    plan, _ = cc3m(tmp_path, {"cc3m/cc3m-shards": f"hf://datasets/pixparse/cc3m-wds@{LATER}"})
    with pytest.raises(InputError, match="holds other shards"):
        preflight(plan, set(), [])


@pytest.mark.parametrize(
    ("mirrors", "copy"),
    [
        ({}, "pixparse/cc3m-wds"),
        ({"cc3m/cc3m-shards": "https://huggingface.co/datasets/lab/cc3m/"}, "lab/cc3m"),
        ({"cc3m/cc3m-shards": "hf://datasets/lab/cc3m@v2"}, "lab/cc3m@v2"),
        ({"cc3m/GCC-training.tsv": "my-list.tsv"}, None),
        ({"cc3m": "https://mirror.example/cc3m"}, None),
    ],
)
def test_a_user_who_names_a_copy_gets_it_and_one_who_names_the_list_crawls(tmp_path, mirrors, copy):
    _, data = cc3m(tmp_path, mirrors)
    assert data.copy == copy
    assert len(data.crawl_receipts()) == (0 if copy else 16)


@pytest.mark.parametrize(
    "mirrors", [{"cc3m/cc3m-shards": "https://mirror.example/wds"}, {"coco": "s3://lab/coco"}]
)
def test_a_place_that_cannot_be_fetched_from_is_refused(tmp_path, mirrors):
    with pytest.raises(InputError, match=f"mirrors: {next(iter(mirrors))} is .* Give"):
        cc3m(tmp_path, mirrors)


def test_a_source_s_folder_is_used_or_refused(tmp_path):
    lab = tmp_path / "lab"
    for message in ("which is not a folder", "which holds none of cc3m-shards, GCC-training.tsv"):
        plan, data = cc3m(tmp_path, {"cc3m": str(lab)})
        with pytest.raises(InputError, match=message):
            preflight(plan, set(data.to_fetch()), [])
        lab.mkdir(exist_ok=True)
    write_tar(lab / "00000.tar", {"0.txt": b"a cat"})
    _, data = cc3m(tmp_path, {"cc3m": str(lab)})
    assert data.paths["shards"] == lab
    assert data.to_fetch() == []


@pytest.mark.slow
def test_the_workflow_fetches_and_verifies_a_copy(server, tmp_path):
    publish(server, tmp_path, FIRST)
    (tmp_path / "mine.yaml").write_text(STUDY)
    space = Workspace(tmp_path)
    env = {"HF_ENDPOINT": server.url}
    assert space.jobs("data/cc3m/cc3m-shards/crawl.json", study="mine.yaml", env=env) == ["shards"]
    message = maskmill("data", "verify", tmp_path / "mine.yaml", "--data", tmp_path / "data").out
    assert f"2 of 3,318,333 listed images (0.0%), from pixparse/cc3m-wds@{FIRST}" in message
