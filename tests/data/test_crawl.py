"""Crawling a list of URLs with img2dataset, from a loopback server."""

import json
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import build_store, column, encoded, noise_image

from maskmill.core.errors import InputError
from maskmill.data.fetch import crawl
from maskmill.data.fetch.img2dataset import Crawler
from maskmill.data.images.decoding import decode


def crawl_shards(monkeypatch, hosts, answer):
    """Crawl three shards with these hosts. `answer(host, threads)` is a link's error, or None.

    Return the seconds that each shard waited, its failures, and the threads of each host's calls.
    """
    waits, failures, threads_of = [], [], defaultdict(set)

    def run(self, links, threads, tar):
        tried = {n: link["url"].split("/")[2] for n, link in enumerate(links) if link["url"]}
        for host in tried.values():
            threads_of[host].add(threads)
        errors = dict.fromkeys(range(len(links)), "no URL")
        errors |= {n: answer(host, threads) for n, host in tried.items()}
        return {n: error for n, error in errors.items() if error}

    monkeypatch.setattr(Crawler, "_run", run)
    crawler = Crawler("unused", 32)
    for _ in range(3):
        with patch("maskmill.data.fetch.img2dataset.time") as clock:
            failures.append(
                crawler.fetch([{"url": f"http://{h}/a"} for h in hosts], Path()).total()
            )
        waits.append(sum(call.args[0] for call in clock.sleep.call_args_list))
    return waits, failures, threads_of


@pytest.mark.parametrize(("bad_links", "waits"), [(1, [0, 0, 0]), (300, [630, 0, 0])])
def test_a_host_that_is_down_slows_no_other(monkeypatch, bad_links, waits):
    hosts = ["down"] * bad_links + ["up"] * (1000 - bad_links)
    found = crawl_shards(monkeypatch, hosts, lambda host, _: host == "down" and "HTTP Error 503")
    assert found[:2] == (waits, [bad_links] * 3)
    assert found[2]["up"] == {32}


def test_a_host_that_limits_its_rate_gets_fewer_threads_and_loses_no_image(monkeypatch):
    def answer(host, threads):
        return host == "busy" and threads > 10 and "HTTP Error 429"

    waits, failures, threads_of = crawl_shards(monkeypatch, ["busy", "up", "up"] * 100, answer)
    assert (waits, failures) == ([150, 0, 0], [0, 0, 0])
    assert threads_of == {"up": {32}, "busy": {32, 16, 8, 9}}


@pytest.mark.slow
def test_a_list_becomes_shards_and_poor_ones_are_tried_again(
    server, img2dataset, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(crawl, "ROWS_PER_SHARD", 3)
    monkeypatch.setattr("maskmill.data.fetch.img2dataset.PAUSES", (0.25, 0.5))
    photos = [encoded(noise_image(800, 500, n), "JPEG") for n in range(6)]
    server.files |= {"/0": photos[0], "/1": b"<html>", "/2": photos[2], "/3": photos[3]}
    server.faults |= {"/0": ["redirect"], "/2": [429]}
    secret = tmp_path / "secret.jpg"
    secret.write_bytes(photos[5])
    rows = [f'"caption {n}\t{server.url}/{n}' for n in range(6)] + [f"local\t{secret.as_uri()}"]
    (tmp_path / "list.tsv").write_text("\n".join(rows))
    work = crawl.Crawl(tmp_path / "cc3m/cc3m-shards")
    work.split_list(tmp_path / "list.tsv")

    with pytest.raises(InputError, match=r"3 of the 7 listed images are here \(42.9%\)") as error:
        work.finish(img2dataset, 0.5, threads=8)
    assert "2 x HTTP Error 404" in str(error.value)
    assert not work.shards.exists()
    assert "tried again in 0.25 s, with 4 thread(s)" in capsys.readouterr().out
    requested = [path for path, _ in server.requests]
    assert [requested.count(path) for path in ("/1", "/2", "/4")] == [1, 2, 1]

    server.files["/4"] = photos[4]
    server.requests.clear()
    work.fetch_shards(1, 1, img2dataset, 0.5, lambda *_: None)
    facts = work.finish(img2dataset, 0.5)
    assert {path for path, _ in server.requests} == {"/3", "/4", "/5"}
    assert facts["images"] == 4
    assert sum(facts["dead"].values()) == 2
    assert len(json.loads(Path(work.shards, "crawl.json").read_text())["shards"]) == 2

    store = build_store(tmp_path / "store", "cc3m", tmp_path)
    assert column(store, "text", "train") == [f'"caption {n}' for n in (0, 2, 3, 4)]
    assert decode(store.image(0)).size == (614, 384)


@pytest.mark.slow
def test_a_crawl_far_under_its_floor_stops_after_one_shard_with_the_reasons(
    server, img2dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(crawl, "ROWS_PER_SHARD", 2)
    server.faults |= {f"/{n}": [403] for n in range(6)}
    (tmp_path / "list.tsv").write_text("".join(f"a cat\t{server.url}/{n}\n" for n in range(6)))
    work = crawl.Crawl(tmp_path / "sbu/sbu-shards")
    work.split_list(tmp_path / "list.tsv")
    with pytest.raises(InputError, match=r"(?s)only 0 of its first 2 links.*2 x HTTP Error 403"):
        work.fetch_shards(1, 1, img2dataset, 0.5, lambda *_: None)
    assert len(server.requests) == 2
