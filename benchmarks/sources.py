"""How fast the quick check of source files is, against `find` listing the same sizes and dates.

python -m benchmarks.sources FOLDER --images 1000000    the files stay in FOLDER for the next run
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from maskmill.data.store.ledger import LEDGER_FILE, Differences, Ledger, list_whole

_FILES_PER_FOLDER = 10_000
_TURNS = 5


def make_files(folder: Path, count: int) -> None:
    """The files are empty, since the quick check does not open an unchanged file."""
    for number in range(count):
        subfolder = folder / f"{number // _FILES_PER_FOLDER:05d}"
        if number % _FILES_PER_FOLDER == 0:
            subfolder.mkdir(parents=True, exist_ok=True)
        (subfolder / f"{number:012d}.jpg").touch()


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=1_000_000)
    given = parser.parse_args()
    folder = given.folder.absolute() / f"images-{given.images}"
    images, ledger = folder / "images", folder / LEDGER_FILE
    if not ledger.exists():
        make_files(images, given.images)
        rows = [("images", batch) for batch in list_whole(images, hashed=False)]
        Ledger("", {"images": images.name}, rows).write(ledger)

    def check() -> None:
        found = Differences()
        Ledger.read(ledger).compare({"images": images}, found, budget=0, hash_all=False)
        if found != Differences():
            sys.exit(f"The files in {images} have changed. Remove {folder} and run this again.")

    def find() -> None:
        command = ["find", images, "-type", "f", "-printf", "%s %T@ %C@\n"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    turns = [(seconds_of(check), seconds_of(find)) for _ in range(_TURNS)]
    ours, peer = (statistics.median(seconds) for seconds in zip(*turns, strict=True))
    for name, seconds in (("quick check", ours), ("find", peer)):
        print(f"{name:<12}{given.images / seconds * 60 / 1e6:6.1f} million files a minute")
    print(f"ratio       {peer / ours:6.2f}")


if __name__ == "__main__":
    main()
