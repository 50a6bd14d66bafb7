"""The size of a data set: measured once it is prepared, and before that counted or looked up."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from maskmill.data.sources.base import CHOOSING
from maskmill.data.store.reading import Store, evenly_spaced
from maskmill.study.recipes.datasets import DataSet, missing_files

# Each source's (images, texts) by split, and the bytes of an image. From its makers' pages and the
# ViLEM supplement's Table 1, rounded. The bytes, and Visual Genome's distinct phrases, are guesses.
_PUBLISHED: dict[str, tuple[dict[str, tuple[int, int]], int]] = {
    "coco": (
        {"train": (82_783, 414_000), "restval": (30_504, 153_000)}
        | dict.fromkeys(("val", "test"), (5000, 25_000)),
        165_000,
    ),
    "visual_genome": ({"train": (100_000, 4_500_000)}, 145_000),
    "sbu": ({"train": (825_000, 825_000)}, 70_000),
    "cc3m": ({"train": (2_810_000, 2_810_000)}, 70_000),
    "cc12m": ({"train": (8_780_000, 8_780_000)}, 70_000),
    "flickr30k": (
        {"train": (29_000, 145_000), "val": (1014, 5070), "test": (1000, 5000)},
        140_000,
    ),
    "flickr8k": ({"train": (6000, 30_000)} | dict.fromkeys(("dev", "test"), (1000, 5000)), 140_000),
    "vqa2": (
        {"train": (82_783, 443_757), "val": (39_504, 209_000)}
        | {"holdout": (1000, 5300), "test": (81_434, 447_793)},
        165_000,
    ),
    "nlvr2": ({"train": (103_000, 86_373), "dev": (8100, 6982), "test1": (8100, 6967)}, 200_000),
    "daquar": ({"train": (715, 6100), "dev": (80, 700), "test": (654, 5673)}, 300_000),
    "nlvr": (
        {"train": (12_460, 12_460)} | dict.fromkeys(("dev", "hidden", "test"), (990, 990)),
        2000,
    ),
    "winoground": ({"test": (800, 800)}, 500_000),
    "msrvtt": ({"train": (9000, 180_000), "test": (1000, 1000)}, 600_000),
}
_USUAL_TOKENS = 15.0
_USUAL_IMAGE_BYTES = 150_000
_GENERATED_IMAGE_BYTES = 300
_SAMPLED_EXAMPLES = 64


@dataclass(frozen=True)
class Size:
    """The size of a data set, as the estimates of time and disk space need it."""

    splits: dict[str, tuple[int, int]]  # (images, texts)
    tokens: float  # per text, with [CLS] and [SEP]
    image_bytes: float  # of all its images
    measured: bool
    options: float = 2  # the captions or classes among which an image chooses, if it does

    def images(self, splits: tuple[str, ...]) -> int:
        return sum(self.splits.get(split, (0, 0))[0] for split in splits)

    def texts(self, splits: tuple[str, ...]) -> int:
        return sum(self.splits.get(split, (0, 0))[1] for split in splits)


def _measure_store(store: Store) -> Size:
    """Take the counts from a store, and average the tokens over its largest split."""
    facts = store.facts
    splits = {
        split: (facts["images_by_split"][split], texts) for split, texts in facts["texts"].items()
    }
    largest = max(splits, key=lambda split: splits[split][1])
    examples = store.select([largest]).matrix  # Each row is a text's number, then its images'.
    sample = examples[evenly_spaced(len(examples), _SAMPLED_EXAMPLES)]
    tokens = float((store.word_ids[sample[:, 0]] >= 0).sum(axis=1).mean() + 2)  # [CLS] and [SEP]
    options = 2.0
    if facts["kind"] == "classes":
        options = len(set(store.each("text", examples[:, 0])))
    elif facts["kind"] == "choices":
        options = 1 + float(np.mean([len(wrong) for wrong in store.each("answers", sample[:, 0])]))
    return Size(splits, tokens, store.layout["image_bytes"], True, options)


def _count_source(data: DataSet) -> dict[str, tuple[int, int]]:
    """Return (images, texts) by split, from the source's texts.

    An image's texts are taken to be adjacent, so each change of image counts as a new one.
    """
    reading = replace(data.reading, text_only=True)
    if missing_files(data):
        return {}
    texts = Counter[str]()
    images = Counter[str]()
    previous = None
    for example in data.store.source.read(reading):
        texts[example.split] += 1
        if example.pictures != previous:
            images[example.split] += 1
        previous = example.pictures
    counts = {split: (images[split], texts[split]) for split in texts}
    if unsplit := counts.pop("", None):
        unsplit_images, unsplit_texts = unsplit
        for split in ("dev", "test"):
            held_out = data.store.dataset.sizes.get(split, min(1000, unsplit_images // 10))
            counts[split] = held_out, held_out * unsplit_texts // unsplit_images
        counts["train"] = unsplit
        if data.store.source.kind in CHOOSING and "test" not in data.store.dataset.sizes:
            counts["test"] = counts.pop("train")
    return counts


def size_of(data: DataSet, built: Path | None, counting: bool = True) -> Size:
    """Measure or estimate the size of a data set.

    built: the store's folder, if the store is complete.
    counting: whether to read a source with no published size, in order to count it.
    """
    if built:
        return _measure_store(Store(built))
    source = data.store.source
    settings = data.store.dataset
    counted = _count_source(data) if counting and (source.own or source.generated) else {}
    splits, bytes_per_image = _PUBLISHED.get(data.store.label, (counted, _USUAL_IMAGE_BYTES))
    if source.generated:
        bytes_per_image = _GENERATED_IMAGE_BYTES
    if max_texts := settings.largest_regions:
        splits = {name: (count, min(texts, max_texts)) for name, (count, texts) in splits.items()}
    splits = {name: size for name, size in splits.items() if name not in settings.leave_out}
    image_bytes = sum(count for count, _ in splits.values()) * bytes_per_image
    located = data.files.values()
    if located and all(file.present for file in located):
        is_packed = all(file.path.is_file() for file in located) or source.links
        if is_packed:
            paths = [path for file in located for path in (file.path, *file.path.glob("*.tar"))]
            image_bytes = sum(path.stat().st_size for path in paths if path.is_file())
    return Size(splits, _USUAL_TOKENS, image_bytes, measured=False)
