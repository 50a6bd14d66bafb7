"""The workflow steps that get a source's files: one download, or the images of a list of URLs."""

from pathlib import Path

from maskmill.data.fetch.crawl import CRAWL_FILE, THREADS, Crawl
from maskmill.data.fetch.download import download
from maskmill.data.fetch.hub_shards import fetch_copy
from maskmill.data.fetch.locations import Located, known_files
from maskmill.data.sources import SOURCES
from maskmill.errors import InputError, suggest
from maskmill.planning.progress import Reporter


def fetch_file(path: Path, url: str) -> None:
    """Download `url` to `path`, unless `path` exists.

    The path must end in SOURCE/NAME, which says which file it is and so which checksum applies.
    """
    files = dict(known_files())
    key = "/".join(path.parts[-2:])
    if key not in files:
        raise InputError(f"{path}: no source has such a file. {suggest(key, files)}")
    if not path.exists():
        download(Located(key, files[key], path, url))


def _published_url_count(shards: Path) -> int:
    """Return the length of the published list of URLs that the folder `shards` stands for."""
    links_by_folder = {
        f"{name}-shards": source.links for name, source in SOURCES.items() if source.links
    }
    links = links_by_folder.get(shards.name)
    if not links:
        raise InputError(
            f"{shards}: no source has such shards. {suggest(shards.name, links_by_folder)}"
        )
    return links.listed


def crawl_list(
    shards: Path,
    program: str,
    share: tuple[int, int] | None,
    min_coverage: float,
    threads: int | None = None,
    copy: str | None = None,
) -> None:
    """Fill the folder `shards` with the images of a list of URLs, unless that has been done.

    program: the img2dataset executable.
    share: (job, number of jobs), to crawl only that job's shards. None finishes the crawl.
    copy: a Hugging Face data set whose ready-made shards are downloaded in place of a crawl.
    """
    crawl = Crawl(shards)
    threads = threads or THREADS
    if (shards / CRAWL_FILE).exists():
        return
    if copy:
        report = Reporter(crawl.work, "downloading (shards)")
        summary = fetch_copy(crawl, copy, _published_url_count(shards), min_coverage, report)
    elif share:
        job, jobs = share
        report = Reporter(crawl.work, "crawling (shards)")
        crawl.fetch_shards(job, jobs, program, min_coverage, report, threads)
        return
    else:
        summary = crawl.finish(program, min_coverage, threads)
    print(f"{shards}: {summary['images']:,} of {summary['listed']:,} listed images.")
    for reason, count in summary["dead"].items():
        print(f"  {count:,} x {reason}")
