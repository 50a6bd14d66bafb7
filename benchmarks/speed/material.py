"""The captions and images that both sides get."""

import io
import itertools
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from maskmill.core.errors import InputError
from maskmill.core.files import write_json
from maskmill.core.settings import TextSettings
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.sources.base import Example, Reading, Source
from maskmill.data.store.accounts import Tolerance
from maskmill.data.store.finishing import finish
from maskmill.data.store.index import Index, write_index
from maskmill.data.store.parts import PartWriter, PrepareJob
from maskmill.data.store.reading import STORE_FILE, Store
from maskmill.data.text.tokenizer import SPECIAL_TOKENS, TextTokenizer

EXAMPLES = 512  # so many that no loader keeps them decoded
# Common shapes in COCO, three in four of them landscape.
SHAPES = (
    *((640, 480), (427, 640), (640, 427), (500, 375)),
    *((640, 480), (612, 612), (640, 426), (640, 360)),
)
_WORDS = (
    "a a a the the in on with and of is man woman dog two young white black red children street "
    "sitting running snowboarder frisbee wearing through grass water next to small table"
)


@dataclass(frozen=True)
class Material:
    mixed: Store  # images of SHAPES
    even: Store  # all 640 x 480
    origin: str


def _flickr8k(folder: Path) -> Iterator[tuple[str, Image.Image]]:
    with zipfile.ZipFile(folder / "Flickr8k_text.zip") as texts:
        name = next(n for n in texts.namelist() if Path(n).name == "Flickr8k.token.txt")
        rows = [line.split("\t") for line in texts.read(name).decode().splitlines()[::5]]
    with zipfile.ZipFile(folder / "Flickr8k_Dataset.zip") as images:
        paths = {Path(n).name: n for n in images.namelist()}
        for key, caption in rows:
            if path := paths.get(key.partition("#")[0]):
                yield caption, Image.open(io.BytesIO(images.read(path))).convert("RGB")


def _generated() -> Iterator[tuple[str, Image.Image]]:
    random = np.random.default_rng(0)
    while True:
        words = random.choice(_WORDS.split(), 7 + random.geometric(0.25))
        yield (
            " ".join(words) + " .",
            Image.fromarray(random.integers(0, 256, (60, 80, 3), np.uint8)),
        )


def _tokenizer(captions: list[str]) -> tuple[TextTokenizer, str]:
    try:
        return load_tokenizer(TextSettings.tokenizer), ""
    except InputError:  # No network: whole words, in a vocabulary of BERT's size.
        split = load_tokenizer("scenes").words
        words = sorted({word for caption in captions for word in split(caption)})
        spare = (f"spare{n}" for n in range(30_522 - len(SPECIAL_TOKENS) - len(words)))
        return TextTokenizer.from_pieces(
            [*words, *spare]
        ), ", in whole words for want of BERT's pieces"


def _store(
    folder: Path, captions: list[str], images: Iterator[Image.Image], tokenizer: TextTokenizer
) -> Store:
    files = {}
    for number, image in enumerate(images):
        image.save(content := io.BytesIO(), "JPEG", quality=92)
        files[str(number)] = content.getvalue()
    examples = [
        Example(name, "train", text, (name,)) for name, text in zip(files, captions, strict=True)
    ]
    source = Source("captions", lambda _: iter(examples), lambda _: files.__getitem__, ("train",))
    job = PrepareJob(folder, source, Reading({}, {}), tokenizer, None, TextSettings.max_tokens)
    folder.mkdir()
    write_index(folder / "index.sqlite", source, job.reading)
    writer = PartWriter(job, index := Index(folder / "index.sqlite"))
    for part in writer.parts:
        writer.write(*part)
    write_json(job.folder / STORE_FILE, "store", finish(job, index, Tolerance()))
    return Store(folder)


def prepare(folder: Path, flickr8k: Path | None, count: int = EXAMPLES) -> Material:
    pairs = list(itertools.islice(_flickr8k(flickr8k) if flickr8k else _generated(), count))
    captions = [caption for caption, _ in pairs]
    tokenizer, caveat = _tokenizer(captions)
    stores = [
        _store(
            folder / name,
            captions,
            (i.resize(s) for (_, i), s in zip(pairs, itertools.cycle(shapes), strict=False)),
            tokenizer,
        )
        for name, shapes in (("mixed", SHAPES), ("even", SHAPES[:1]))
    ]
    origin = "Flickr8k's captions and photographs" if flickr8k else "GENERATED captions and images"
    return Material(stores[0], stores[1], origin + caveat)
