"""Counts and examples from a study's prepared data sets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from maskmill.analysis import paper
from maskmill.core.files import read_json
from maskmill.data.store.accounts import account
from maskmill.data.store.leaks import SCREEN_FILE
from maskmill.data.store.reading import STORE_FILE, Store, evenly_spaced

_MAX_SIDE = 1024  # of a sample's image, in pixels
_MAX_ASPECT_RATIO = 4


@dataclass(frozen=True)
class Sample:
    """One example to show. Its answer or label, if it has one, follows the text in brackets."""

    images: list[Image.Image]  # a video gives three frames
    text: str


class StudyData:
    """The data sets in a study's `data.json`. Those that are not prepared are in `unprepared`."""

    def __init__(self, path: str | Path) -> None:
        path = Path(path)
        manifest = read_json(path, "manifest") if path.exists() else {"datasets": {}}
        self._sources = {name: entry["source"] for name, entry in manifest["datasets"].items()}
        folders = {
            name: path.parent / entry["store"] for name, entry in manifest["datasets"].items()
        }
        self._stores = {
            name: Store(folder)
            for name, folder in folders.items()
            if (folder / STORE_FILE).exists()
        }
        self.prepared = list(self._stores)
        self.unprepared = [name for name in folders if name not in self._stores]
        screen = path.parent / (manifest.get("screen") or "") / SCREEN_FILE
        self._screened = read_json(screen, "screen")["stores"] if screen.exists() else {}
        self._name_of = {folder.name: name for name, folder in folders.items()}

    def counts(self) -> pd.DataFrame:
        """Return the numbers of images and texts in each split of each prepared data set."""
        rows = [
            (name, split, store.facts["images_by_split"][split], texts)
            for name, store in self._stores.items()
            for split, texts in store.facts["texts"].items()
            if texts
        ]
        return pd.DataFrame(rows, columns=["data set", "split", "images", "texts"])

    def account(self, name: str) -> list[str]:
        """Return the lines on a prepared data set that `maskmill data check` prints too."""
        return account(self._stores[name].facts)

    def left_out(self) -> pd.DataFrame:
        """Return how many examples were left out of each data set, by reason."""
        rows = []
        for name, store in self._stores.items():
            if coverage := store.facts["coverage"]:
                dead = coverage["listed"] - coverage["images"]
                rows.append((name, dead, f"dead links, of {coverage['listed']:,} on its list"))
            rows += [(name, count, reason) for reason, count in store.facts["skipped"].items()]
        return pd.DataFrame(rows, columns=["data set", "count", "what"])

    def leaks(self) -> pd.DataFrame:
        """Count the evaluation images that were found in the pretraining data and kept out."""

        def by_content(found: dict[str, int]) -> int:
            return found["by_content"] + found.get("by_look", 0)

        rows = [
            (self._name_of[store], self._name_of[other], found["by_id"], by_content(found))
            for store, facts in self._screened.items()
            for other, found in facts["found"].items()
        ]
        return pd.DataFrame(rows, columns=["found in", "held out by", "by id", "by content"])

    def samples(self, name: str, count: int) -> list[Sample]:
        """Return `count` examples, evenly spaced through the first split that is not empty."""
        store = self._stores[name]
        split = next(split for split, texts in store.facts["texts"].items() if texts)
        chosen = store.select([split]).matrix
        return _samples(store, chosen[evenly_spaced(len(chosen), count)])

    def examples(self, store_name: str, fingerprint: str, rows: list[int]) -> list[Sample]:
        """Return these rows of a store, or none if it is absent or has another fingerprint."""
        store = self._stores.get(self._name_of.get(store_name, ""))
        if not store or store.facts["fingerprint"] != fingerprint:
            return []
        images = np.array(store.values("images", np.array(rows)))[:, : store.layout["pictures"]]
        return _samples(store, np.column_stack([rows, images]))

    def vilem_table1(self) -> pd.DataFrame:
        """Return the published sizes of the pretraining corpora, beside this study's."""
        store_of_source: dict[object, Store] = {}
        for name, store in self._stores.items():
            store_of_source.setdefault(self._sources[name], store)
        rows = []
        for row in pd.read_csv(paper.FOLDER / "vilem_table1_pretrain_data.csv").itertuples():
            source = "visual_genome" if row.dataset == "vg" else row.dataset
            images = texts = None
            if source in store_of_source:
                images, texts = self._training_counts(store_of_source[source])
            rows.append((source, row.images_printed, images, row.texts_printed, texts))
        counts = ["images (published)", "images (ours)", "texts (published)", "texts (ours)"]
        table = pd.DataFrame(rows, columns=["data set", *counts])
        return table.astype({"images (ours)": "Int64", "texts (ours)": "Int64"})

    def _training_counts(self, store: Store) -> tuple[Any, Any]:
        """Return the numbers of training images and texts, after the leak filter if it was run."""
        if screened := self._screened.get(store.folder.name):
            return screened["images"], screened["texts"]
        return store.facts["training_images"], store.facts["training_texts"]


def _samples(store: Store, chosen: NDArray[np.integer]) -> list[Sample]:
    """Load examples. Each row of `chosen` has a text's row number, then its images' numbers."""
    columns = [store.values(column, chosen[:, 0]) for column in ("text", "consensus", "label")]
    samples = []
    for image_numbers, text, answer, label in zip(chosen[:, 1:].tolist(), *columns, strict=True):
        images = []
        for number in image_numbers:
            images += _load_images(store, number)
        suffix = ""
        if answer:
            suffix = f" [{answer}]"
        elif label >= 0:
            suffix = f" [{bool(label)}]"
        samples.append(Sample(images, text + suffix))
    return samples


def _shrink_and_pad(image: Image.Image) -> Image.Image:
    """Limit an image's size and aspect ratio, since a notebook scales samples to one height."""
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    min_side = max(image.size) // _MAX_ASPECT_RATIO
    padded = Image.new("RGB", (max(image.width, min_side), max(image.height, min_side)), "white")
    padded.paste(image)
    return padded


def _load_images(store: Store, number: int) -> list[Image.Image]:
    """Return one image, or three frames of a video."""
    if store.facts["kind"] != "clips":
        return [_shrink_and_pad(store.decoded(number))]
    from maskmill.data.images.video import frames

    return frames(store.image(number), 3)
