"""What a study's prepared data sets hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from maskmill.analysis import paper
from maskmill.data.images.decoding import decode
from maskmill.data.store.leaks import SCREEN_FILE
from maskmill.data.store.reading import STORE_FILE, Store, evenly_spaced
from maskmill.files import read_json

_SIDE, _ASPECT = 1024, 4  # of the box that a sample is fitted into


@dataclass(frozen=True)
class Sample:
    images: list[Image.Image]  # a video gives three frames
    text: str


class StudyData:
    """The data sets in a study's `data.json`. Those that are not prepared are in `unprepared`."""

    def __init__(self, path: str | Path) -> None:
        path = Path(path)
        manifest = read_json(path, "manifest") if path.exists() else {"datasets": {}}
        self._sources = {name: entry["source"] for name, entry in manifest["datasets"].items()}
        folders = {name: path.parent / e["store"] for name, e in manifest["datasets"].items()}
        self._stores = {n: Store(f) for n, f in folders.items() if (f / STORE_FILE).exists()}
        self.prepared = list(self._stores)
        self.unprepared = [name for name in folders if name not in self._stores]
        screen = path.parent / (manifest.get("screen") or "") / SCREEN_FILE
        self._screened = read_json(screen, "screen")["stores"] if screen.exists() else {}
        self._name_of = {folder.name: name for name, folder in folders.items()}

    def counts(self) -> pd.DataFrame:
        rows = [
            (name, split, store.facts["images_by_split"][split], texts)
            for name, store in self._stores.items()
            for split, texts in store.facts["texts"].items()
            if texts
        ]
        return pd.DataFrame(rows, columns=["data set", "split", "images", "texts"])

    def left_out(self) -> pd.DataFrame:
        rows = []
        for name, store in self._stores.items():
            if coverage := store.facts["coverage"]:
                dead = coverage["listed"] - coverage["images"]
                rows.append((name, dead, f"dead links, of {coverage['listed']:,} on its list"))
            rows += [(name, count, reason) for reason, count in store.facts["skipped"].items()]
        return pd.DataFrame(rows, columns=["data set", "count", "what"])

    def leaks(self) -> pd.DataFrame:
        """The evaluation images that were found in the pretraining data, and kept out."""
        rows = [
            (self._name_of[store], self._name_of[other], found["by_id"], found["by_content"])
            for store, facts in self._screened.items()
            for other, found in facts["found"].items()
        ]
        return pd.DataFrame(rows, columns=["found in", "held out by", "by id", "by content"])

    def samples(self, name: str, count: int) -> list[Sample]:
        """Evenly spaced through the first split that has any."""
        store = self._stores[name]
        split = next(split for split, texts in store.facts["texts"].items() if texts)
        chosen = store.select([split]).matrix
        return _samples(store, chosen[evenly_spaced(len(chosen), count)])

    def examples(self, store_name: str, fingerprint: str, rows: list[int]) -> list[Sample]:
        """Return these rows of a store's texts, if it is here and is the data that a run saw."""
        store = self._stores.get(self._name_of.get(store_name, ""))
        if not store or store.facts["fingerprint"] != fingerprint:
            return []
        images = np.array(store.values("images", np.array(rows)))[:, : store.layout["pictures"]]
        return _samples(store, np.column_stack([rows, images]))

    def vilem_table1(self) -> pd.DataFrame:
        """The pretraining corpora as published, beside what this study would pretrain on."""
        rows = []
        for row in pd.read_csv(paper.FOLDER / "vilem_table1_pretrain_data.csv").itertuples():
            source = {"vg": "visual_genome"}.get(str(row.dataset), row.dataset)
            stores = (s for name, s in self._stores.items() if self._sources[name] == source)
            ours = self._training(store) if (store := next(stores, None)) else (None, None)
            rows.append((source, row.images_printed, ours[0], row.texts_printed, ours[1]))
        names = [
            f"{what} ({whose})" for what in ("images", "texts") for whose in ("published", "ours")
        ]
        table = pd.DataFrame(rows, columns=["data set", *names])
        return table.astype(dict.fromkeys(names[1::2], "Int64"))

    def _training(self, store: Store) -> tuple[Any, Any]:
        if screened := self._screened.get(store.folder.name):
            return screened["images"], screened["texts"]
        return store.facts["training_images"], store.facts["training_texts"]


def _samples(store: Store, chosen: NDArray[np.integer]) -> list[Sample]:
    """Each row of `chosen` is a text's row, and then its images' numbers."""
    columns = (store.values(column, chosen[:, 0]) for column in ("text", "consensus", "label"))
    return [
        Sample(
            [image for number in numbers for image in _pictures(store, number)],
            text + (f" [{answer}]" if answer else f" [{bool(label)}]" * (label >= 0)),
        )
        for numbers, text, answer, label in zip(chosen[:, 1:].tolist(), *columns, strict=True)
    ]


def _fitted(image: Image.Image) -> Image.Image:
    """A notebook scales a sample to one height, which would make a thin one huge."""
    image.thumbnail((_SIDE, _SIDE))
    least = max(image.size) // _ASPECT
    box = (max(image.width, least), max(image.height, least))
    fitted = Image.new("RGB", box, "white")
    fitted.paste(image)
    return fitted


def _pictures(store: Store, number: int) -> list[Image.Image]:
    if store.facts["kind"] != "clips":
        return [_fitted(decode(store.image(number)))]
    from maskmill.data.images.video import frames

    return frames(store.image(number), 3)
