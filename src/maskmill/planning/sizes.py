"""How large a data set is: measured once it is prepared, and else counted or as published."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from maskmill.data.images.decoding import decode, resized_shape
from maskmill.data.store.reading import Store, spaced
from maskmill.planning.datasets import DataSet, missing_files, reading_of
from maskmill.settings import ImageSettings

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
_USUAL_TOKENS, _USUAL_IMAGE_BYTES = 15.0, 150_000
_SAMPLED = 64


@dataclass(frozen=True)
class Size:
    splits: dict[str, tuple[int, int]]  # (images, texts)
    tokens: float  # per text, with [CLS] and [SEP]
    patches: float  # per image
    image_bytes: float  # of all its images
    measured: bool

    def images(self, splits: tuple[str, ...]) -> int:
        return sum(self.splits.get(split, (0, 0))[0] for split in splits)

    def texts(self, splits: tuple[str, ...]) -> int:
        return sum(self.splits.get(split, (0, 0))[1] for split in splits)


def _patches(width: int, height: int, images: ImageSettings) -> int:
    if images.backbone:
        return images.grid**2
    return int(np.prod(resized_shape(width, height, images.size, images.patch))) // images.patch**2


def _measured(store: Store, images: ImageSettings) -> Size:
    facts = store.facts
    splits = {s: (facts["images_by_split"][s], texts) for s, texts in facts["texts"].items()}
    chosen = store.select([max(splits, key=lambda split: splits[split][1])]).matrix
    chosen = chosen[spaced(len(chosen), _SAMPLED)]
    tokens = float((store.word_ids[chosen[:, 0]] >= 0).sum(axis=1).mean() + 2)
    shapes = [(4, 3)]
    if facts["kind"] != "clips":
        shapes = [decode(store.image(number)).size for number in chosen[:, 1].tolist()]
    patches = float(np.mean([_patches(*shape, images) for shape in shapes]))
    return Size(splits, tokens, patches, store.layout["image_bytes"], measured=True)


def _counted(data: DataSet) -> dict[str, tuple[int, int]]:
    """Neighbouring texts of one image are taken to be all of its texts."""
    texts, images, last = Counter[str](), Counter[str](), None
    reading = replace(reading_of(data.store, data.paths, data.reader_file), text_only=True)
    for example in () if missing_files(data) else data.store.source.read(reading):
        texts[example.split] += 1
        images[example.split] += example.pictures != last
        last = example.pictures
    counts = {split: (images[split], texts[split]) for split in texts}
    if unsplit := counts.pop("", None):
        for split in ("dev", "test"):
            held = data.store.dataset.sizes.get(split, min(1000, unsplit[0] // 10))
            counts[split] = held, held * unsplit[1] // unsplit[0]
        counts["train"] = unsplit
    return counts


def size_of(
    data: DataSet, built: Path | None, images: ImageSettings, counting: bool = True
) -> Size:
    """`built` is the store's folder, if the store is there and whole."""
    if built:
        return _measured(Store(built), images)
    source = data.store.source
    unknown = (_counted(data) if counting else {}) if source.own or source.generated else {}
    splits, each = _PUBLISHED.get(data.store.label, (unknown, _USUAL_IMAGE_BYTES))
    if most := data.store.dataset.largest_regions:
        splits = {name: (n, min(texts, most)) for name, (n, texts) in splits.items()}
    splits = {
        name: size for name, size in splits.items() if name not in data.store.dataset.leave_out
    }
    total = sum(count for count, _ in splits.values()) * (300 if source.generated else each)
    if data.files and all(file.present for file in data.files.values()):
        files = [p for f in data.files.values() for p in (f.path, *f.path.glob("*.tar"))]
        archives = [path.stat().st_size for path in files if path.is_file()]
        packed = all(f.path.is_file() for f in data.files.values()) or source.links
        total = sum(archives) if packed else total
    patches = _patches(*(1, 1) if source.generated else (4, 3), images)
    return Size(splits, _USUAL_TOKENS, patches, total, measured=False)
