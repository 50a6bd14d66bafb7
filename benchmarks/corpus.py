"""Write a generated corpus: `python benchmarks/corpus.py FOLDER CAPTIONS IMAGES`.

Each caption is a sequence of phrases. Words and phrases are both drawn from Zipf distributions, so
the text has a long tail of rare words and real collocations, and no caption is copied from another.
"""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

WORDS = 300_000
PHRASES = 1_000_000
_COMMON = "a the of in on with and is at man woman dog white black red two people sitting street"
_SYLLABLES = [c + v for c in "bdfgklmnprstvz" for v in ("a", "e", "i", "o", "u", "an", "er")]


def zipf(random: np.random.Generator, size: int, count: int) -> NDArray[np.int64]:
    """Draw `count` numbers below `size`, where n has a probability proportional to 1 / (n + 1)."""
    cumulative = np.cumsum(1 / np.arange(1, size + 1))
    return np.searchsorted(cumulative, random.random(count) * cumulative[-1])


def spell(number: int) -> str:
    """Return a made-up word, which is different for each number."""
    higher, last = divmod(number, len(_SYLLABLES))
    return (spell(higher - 1) if higher else "") + _SYLLABLES[last]


def join_groups(
    pieces: list[str], chosen: NDArray[np.int64], sizes: NDArray[np.int64]
) -> list[str]:
    """Look up the indices `chosen` in `pieces`, and join them in consecutive groups of `sizes`."""
    flat = [pieces[index] for index in chosen.tolist()]
    ends = sizes.cumsum().tolist()
    return [
        " ".join(flat[end - size : end]) for end, size in zip(ends, sizes.tolist(), strict=True)
    ]


def write_captions(path: Path, captions: int, images: int) -> None:
    random = np.random.default_rng(0)
    words = [*_COMMON.split(), *map(spell, range(WORDS))]
    sizes = random.integers(1, 4, PHRASES)
    phrases = join_groups(words, zipf(random, WORDS, sizes.sum()), sizes)
    with path.open("w") as file:
        print("image,caption", file=file)
        for start in range(0, captions, 100_000):
            sizes = random.integers(3, 9, min(100_000, captions - start))
            texts = join_groups(phrases, zipf(random, PHRASES, sizes.sum()), sizes)
            # The images come in random order, which is the slowest case for numbering them.
            image_numbers = random.integers(0, images, len(texts)).tolist()
            file.writelines(
                f"{n // 1000}/{n}.jpg,{text}.\n"
                for n, text in zip(image_numbers, texts, strict=True)
            )


def write_images(folder: Path, count: int) -> None:
    random = np.random.default_rng(1)
    for number in range(count):
        (folder / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8))
        coarse.resize((256, 192)).save(folder / f"{number // 1000}/{number}.jpg", quality=90)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    caption_count, image_count = map(int, sys.argv[2:])
    write_images(out / "images", image_count)
    write_captions(out / "captions.partial", caption_count, image_count)
    (out / "captions.partial").rename(out / "captions.csv")
