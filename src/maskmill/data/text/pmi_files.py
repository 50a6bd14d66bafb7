"""A PMI table on disk, and the PMI groups of a store's captions."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.data.store.arrow import MappedTable, Matrix, matrix_column, table_writer
from maskmill.data.store.reading import Store
from maskmill.data.text.lexicon import Lexicon
from maskmill.masking.captions import per_token
from maskmill.masking.grouping import Grouper, group_numbers, grouped_words
from maskmill.masking.pmi import LENGTHS, Ngrams, PmiTable
from maskmill.masking.words import Stream, Words, bounds, take

TABLE_FILE = "table.arrow"
_SCHEMA = pa.schema(
    {"ngram": pa.string(), "length": pa.int8(), "count": pa.int64(), "score": pa.float64()}
)


def write_table(path: Path, table: PmiTable, **facts: Any) -> None:
    candidates = {str(length): kept.candidates for length, kept in table.ngrams.items()}
    with table_writer(path, "pmi", _SCHEMA, candidates=candidates, **facts) as writer:
        for length, kept in table.ngrams.items():
            columns = [table.spell(length), [length] * len(kept.counts), kept.counts, kept.scores]
            writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))


def read_table(path: Path) -> PmiTable:
    file = MappedTable(path, "pmi")
    stored, facts = file.table, file.facts
    numbers: dict[str, int] = {}
    ngrams = {}
    for length in LENGTHS:
        rows = stored.filter(stored["length"].to_numpy() == length)
        words = [w for ngram in rows["ngram"].to_pylist() for w in ngram.split(" ")]
        places = np.array([numbers.setdefault(w, len(numbers)) for w in words], np.int32)
        counts, scores = rows["count"].to_numpy(), rows["score"].to_numpy()
        candidates = facts["candidates"][str(length)]
        ngrams[length] = Ngrams(places.reshape(-1, length), counts, scores, candidates)
    return PmiTable(list(numbers), ngrams)


def corpus_hash(corpus: Words) -> str:
    digest = hashlib.sha256("\n".join(corpus.vocabulary).encode())
    digest.update(corpus.stream.data)
    return digest.hexdigest()


def token_groups(
    grouper: Grouper,
    stream: Stream,
    word_ids: NDArray[np.int8],
    joined: NDArray[np.bool_] | None = None,
) -> NDArray[np.int8]:
    """Each token's group number. Words lost to truncation take no part.

    `joined` is the grouper's for the whole captions, if it is at hand.
    """
    kept, width = word_ids.max(axis=1).astype(int) + 1, word_ids.shape[1]
    groups = group_numbers(stream, grouper.joined(stream) if joined is None else joined, width)
    if len(cut := np.flatnonzero(kept < bounds(stream)[1])):
        shortened = take(stream, cut, kept[cut])
        groups[cut] = group_numbers(shortened, grouper.joined(shortened), width)
    return per_token(groups, word_ids, fill=-1).astype(np.int8)


class StoreWords:
    """A store's captions as words, part by part, and which of them are in `splits`."""

    def __init__(self, store: Store, splits: Sequence[str], lexicon: Lexicon) -> None:
        self.store, self.streams = store, []
        for part in store.text_parts:
            self.streams.append(lexicon.number(part.table["text"].chunk(0)))
            part.release()
        wanted, step = np.zeros(store.layout["texts"], bool), store.layout["texts_per_part"]
        wanted[store.rows(splits)] = True
        self.counted = np.split(wanted, range(step, len(wanted), step))

    def training(self) -> list[Stream]:
        return [take(s, rows) for s, rows in zip(self.streams, self.counted, strict=True)]

    def write_groups(self, folder: Path, grouper: Grouper) -> int:
        """Return how many words of the counted captions are in a group of several."""
        store, grouped = self.store, 0
        schema = pa.schema({"group_ids": pa.list_(pa.int8(), store.word_ids.width)})
        path, fingerprint = groups_path(folder, store.folder.name), store.facts["fingerprint"]
        with table_writer(path, "groups", schema, fingerprint=fingerprint) as writer:
            for number, stream in enumerate(self.streams):
                joined = grouper.joined(stream)
                grouped += int(grouped_words(stream, joined)[self.counted[number]].sum())
                groups = token_groups(grouper, stream, store.word_ids.chunks[number], joined)
                writer.write_batch(pa.record_batch([matrix_column(groups)], schema=schema))
                store.text_parts[number].release()
        return grouped


def groups_path(folder: Path, store: str) -> Path:
    return folder / f"groups-{store}.arrow"


def read_groups(folder: Path, store: Store) -> Matrix:
    file = MappedTable(groups_path(folder, store.folder.name), "groups")
    store.check_origin(folder, file.facts["fingerprint"])
    return Matrix([file], "group_ids")
