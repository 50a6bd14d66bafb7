"""Recognising a store that holds a user's data otherwise than it is read today.

A store without the fact "merged_copies" was built before equal images were merged, resized copies
were found, deep images were scaled alike, and some splits and columns were heeded. Most data is not
affected by any of that, and keeps its store and its runs.
"""

import tempfile
from pathlib import Path

from maskmill.data.sources.base import Reading, Source
from maskmill.data.store.index import Index, write_index
from maskmill.data.store.reading import Store, rows_path
from maskmill.data.store.splitting import Splitter


def _has_other_texts(store: Store, source: Source, reading: Reading) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        write_index(Path(scratch, "index.sqlite"), source, reading)
        index = Index(Path(scratch, "index.sqlite"))
        if index.text_count != store.layout["texts"]:
            return True
        size = store.layout["texts_per_part"]
        for number, part in enumerate(store.text_parts):
            today = index.texts(number * size, (number + 1) * size)
            for column in ("text", "split", "consensus", "label"):
                if list(today[column]) != part.table[column].to_pylist():
                    return True
    return False


def _has_other_examples(store: Store, source: Source, reading: Reading) -> bool:
    splitter = Splitter(store.folder, store.layout, source, reading)
    for number, split in enumerate(source.splits):
        today = b"".join(block.examples(number).tobytes() for block in splitter)
        if today != rows_path(store.folder, split).read_bytes():
            return True
    return bool(splitter.images and splitter.images.value_range)


def is_misread(store: Store, source: Source, reading: Reading, has_files: bool) -> bool:
    """Return whether a store built today would differ. This decodes the images of an older store.

    has_files: whether the source's files are still there. If not, only the images are judged.
    """
    if "merged_copies" in store.facts:
        return False
    if has_files and _has_other_texts(store, source, reading):
        return True
    return _has_other_examples(store, source, reading)
