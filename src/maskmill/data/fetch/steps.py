"""Getting a source's files: one download, or the images of a list of URLs."""

from pathlib import Path

from maskmill.data.fetch.crawl import CRAWL_FILE, Crawl
from maskmill.data.fetch.download import download
from maskmill.data.fetch.locations import Located, known_files
from maskmill.errors import InputError, suggest
from maskmill.planning.progress import Reporter


def fetch_file(path: Path, url: str) -> None:
    """The path's last two parts say which file it is."""
    known, key = dict(known_files()), "/".join(path.parts[-2:])
    if key not in known:
        raise InputError(f"{path}: no source has such a file. {suggest(key, known)}")
    if not path.exists():
        download(Located(key, known[key], path, url))


def crawl_list(shards: Path, program: str, share: tuple[int, int] | None, least: float) -> None:
    crawl = Crawl(shards)
    if (shards / CRAWL_FILE).exists():
        return
    if share:
        crawl.gather(*share, program, least, Reporter(crawl.work, "crawling (shards)"))
        return
    facts = crawl.close(program, least)
    print(f"{shards}: {facts['images']:,} of {facts['listed']:,} listed images.")
    for reason, count in facts["dead"].items():
        print(f"  {count:,} x {reason}")
