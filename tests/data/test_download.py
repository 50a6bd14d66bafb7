"""Downloading one file from a loopback server that misbehaves, and choosing its mirror."""

import hashlib
import io
import json
import random
import shutil
import zipfile
from unittest.mock import patch

import pytest

from maskmill.core.errors import InputError
from maskmill.data.fetch.download import download
from maskmill.data.fetch.integrity import verify
from maskmill.data.fetch.locations import Located, check_mirrors, locate
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import File

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


def zipped(seed=0):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.bin"), random.Random(seed).randbytes(100_000))
    return content.getvalue()


ZIP = zipped()
PUBLISHED = f"sha256:{hashlib.sha256(ZIP).hexdigest()}"


@pytest.fixture(autouse=True)
def pauses():
    with patch("maskmill.data.fetch.download.time") as clock:
        yield clock.sleep


@pytest.fixture
def get(server, tmp_path):
    """Return a function that serves a file with the given faults, and downloads it."""

    def fetch(*faults, name="a.zip", content=ZIP, checksum=None, fragment=""):
        server.files[f"/{name}"] = content
        server.faults[f"/{name}"] = list(faults)
        target = tmp_path / "new [folder]" / name
        download(
            Located(name, File((name,), None, checksum), target, f"{server.url}/{name}{fragment}")
        )
        return target

    return fetch


def starts(server):
    """Return the byte at which each request so far asked to start."""
    return [start for _, start in server.requests]


@pytest.mark.parametrize("checksum", [None, PUBLISHED])
def test_a_download_outlasts_drops_redirects_and_refusals(get, server, pauses, checksum):
    target = get("drop", 429, "redirect", "drop", 503, checksum=checksum)
    assert target.read_bytes() == ZIP
    half = len(ZIP) // 2
    three_quarters = half + (len(ZIP) - half) // 2
    assert starts(server) == [0, half, half, half, three_quarters, three_quarters]
    assert pauses.call_args_list[1].args == (1,)
    assert sorted(path.name for path in target.parent.iterdir()) == ["a.zip", "a.zip.fetched.json"]
    record = json.loads(target.with_name("a.zip.fetched.json").read_text())
    assert f"sha256:{record['sha256']}" == PUBLISHED


def test_a_failed_download_goes_on_from_where_it_stopped(get, server):
    with pytest.raises(InputError, match=r"HTTP 503\). Run the same command"):
        get("drop", *[503] * 9)
    with pytest.raises(InputError, match="web page"):
        get("page")
    assert get().read_bytes() == ZIP
    assert set(starts(server)[1:]) == {len(ZIP) // 2}


def test_a_dead_link_is_not_tried_again(get, server):
    with pytest.raises(InputError, match=r"HTTP 404.*yourself and save it as"):
        get(404)
    assert len(server.requests) == 1


def test_a_server_without_ranges_is_read_from_the_start(get):
    assert get("drop", "no ranges").read_bytes() == ZIP


def test_two_versions_of_a_file_are_never_joined(get):
    with pytest.raises(InputError):
        get("drop", 404, name="a.tsv", content=b"old\tone\n" * 999)
    assert get(name="a.tsv", content=b"new\ttwo\n" * 999).read_bytes() == b"new\ttwo\n" * 999


@pytest.mark.parametrize(
    ("name", "content", "fault", "message"),
    [
        ("a.zip", ZIP, "page", "a web page"),
        ("a.tsv", b"", "page", "a web page"),
        ("a.tsv", b"Quota exceeded", None, "not tab-separated"),
        ("a.zip", ZIP, "silent drop", "cut off"),
        ("a.zip", ZIP[:500] + b"?" + ZIP[501:], None, "damaged"),
        ("a.tsv", b"a\tb\n" * 100, "silent drop", "gave no length"),
        ("a.json", b'{"a": 1}\n{"a', None, "cut off"),
        ("a.tar.gz", b"\x1f\x8b\x08\0", None, "cut off"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_is_not_the_whole_file_is_never_kept(get, tmp_path, name, content, fault, message):
    with pytest.raises(InputError, match=message):
        get(fault, name=name, content=content)
    assert not list(tmp_path.rglob(name))


def test_another_checksum_is_refused_until_the_user_accepts_it(get, server, tmp_path):
    with pytest.raises(InputError, match="#unchecked"):
        get(content=zipped(1), checksum=PUBLISHED)
    assert not (tmp_path / "new [folder]/a.zip").exists()
    assert get(content=zipped(1), checksum=PUBLISHED, fragment="#unchecked").exists()
    assert starts(server) == [0, len(ZIP)]


def test_a_record_detects_a_changed_or_cut_copy(get):
    target = get()
    assert verify(target) is None
    target.write_bytes(zipped(1))
    assert "has changed" in verify(target)
    assert verify(target, quick=True) is None
    target.write_bytes(ZIP[:10])
    assert "it has 10 bytes" in verify(target, quick=True)


@pytest.mark.parametrize(
    ("mirrors", "path", "url"),
    [
        ({}, "data/coco/val2014.zip", "http://images.cocodataset.org/zips/val2014.zip"),
        ({"http://images.cocodataset.org": "https://m/c"}, None, "https://m/c/zips/val2014.zip"),
        (
            {"http://": "https://m", "coco": "https://n/#unchecked"},
            None,
            "https://n/val2014.zip#unchecked",
        ),
        ({"coco": "https://n", "coco/val2014.zip": "https://o/v.zip"}, None, "https://o/v.zip"),
        ({"coco/val2014.zip": "elsewhere/v.zip"}, "elsewhere/v.zip", None),
        ({"coco": "lab"}, "lab/val2014", "http://images.cocodataset.org/zips/val2014.zip"),
    ],
)
def test_the_most_specific_mirror_wins(tmp_path, monkeypatch, mirrors, path, url):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab/val2014").mkdir(parents=True)
    (tmp_path / "lab/val2014/a.jpg").touch()
    file = SOURCES["vqa2"].files["val images"]
    found = locate(type(tmp_path)("data"), "vqa2", file, check_mirrors(mirrors))
    assert str(found.path) == path or "data/coco/val2014.zip"
    assert found.url == url


def test_a_misspelt_mirror_is_refused():
    with pytest.raises(InputError, match=r"Did you mean 'coco/val2014\.zip'"):
        check_mirrors({"coco/val2041.zip": "x"})
