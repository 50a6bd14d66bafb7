"""Time the quick check of source files against `find`, which lists the same sizes and dates.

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
_REPEATS = 5


def make_files(folder: Path, count: int) -> None:
    """Create `count` files. They are empty, since the quick check opens no unchanged file."""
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
    parser.add_argument("folder", type=Path, help="where the files are kept")
    parser.add_argument("--images", type=int, default=1_000_000, help="the number of files")
    args = parser.parse_args()
    folder = args.folder.absolute() / f"images-{args.images}"
    images = folder / "images"
    ledger = folder / LEDGER_FILE
    if not ledger.exists():
        make_files(images, args.images)
        rows = [("images", batch) for batch in list_whole(images, hashed=False)]
        Ledger("", {"images": images.name}, rows).write(ledger)

    def check() -> None:
        differences = Differences()
        Ledger.read(ledger).compare({"images": images}, differences, budget=0, hash_all=False)
        if differences != Differences():
            sys.exit(f"The files in {images} have changed. Remove {folder} and run this again.")

    def find() -> None:
        command = ["find", images, "-type", "f", "-printf", "%s %T@ %C@\n"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    # The two alternate, so that a change in the machine's load affects both alike.
    timings = [(seconds_of(check), seconds_of(find)) for _ in range(_REPEATS)]
    check_seconds = statistics.median(seconds for seconds, _ in timings)
    find_seconds = statistics.median(seconds for _, seconds in timings)
    for name, seconds in (("quick check", check_seconds), ("find", find_seconds)):
        print(f"{name:<12}{args.images / seconds * 60 / 1e6:6.1f} million files a minute")
    print(f"ratio       {find_seconds / check_seconds:6.2f}")


if __name__ == "__main__":
    main()
