"""Getting a source's files: one download, or the images of a list of URLs."""

from pathlib import Path

from maskmill.data.fetch.crawl import CRAWL_FILE, THREADS, Crawl
from maskmill.data.fetch.download import download
from maskmill.data.fetch.hub_shards import fetch_copy
from maskmill.data.fetch.locations import Located, known_files
from maskmill.data.sources import SOURCES
from maskmill.errors import InputError, suggest
from maskmill.planning.progress import Reporter


def fetch_file(path: Path, url: str) -> None:
    """The path's last two parts say which file it is."""
    known, key = dict(known_files()), "/".join(path.parts[-2:])
    if key not in known:
        raise InputError(f"{path}: no source has such a file. {suggest(key, known)}")
    if not path.exists():
        download(Located(key, known[key], path, url))


def _listed(shards: Path) -> int:
    links = {f"{name}-shards": source.links for name, source in SOURCES.items() if source.links}
    if not (found := links.get(shards.name)):
        raise InputError(f"{shards}: no source has such shards. {suggest(shards.name, links)}")
    return found.listed


def crawl_list(
    shards: Path,
    program: str,
    share: tuple[int, int] | None,
    least: float,
    threads: int | None = None,
    copy: str | None = None,
) -> None:
    crawl, threads = Crawl(shards), threads or THREADS
    if (shards / CRAWL_FILE).exists():
        return
    if copy:
        report = Reporter(crawl.work, "downloading (shards)")
        facts = fetch_copy(crawl, copy, _listed(shards), least, report)
    elif share:
        crawl.gather(*share, program, least, Reporter(crawl.work, "crawling (shards)"), threads)
        return
    else:
        facts = crawl.close(program, least, threads)
    print(f"{shards}: {facts['images']:,} of {facts['listed']:,} listed images.")
    for reason, count in facts["dead"].items():
        print(f"  {count:,} x {reason}")
