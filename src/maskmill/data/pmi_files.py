"""A PMI table on disk, and the PMI groups of a store's captions."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.data.arrow import Matrix, matrix_column, open_table, table_writer
from maskmill.data.store import Store
from maskmill.masking.captions import per_token
from maskmill.masking.grouping import Grouper, count_grouped
from maskmill.masking.pmi import LENGTHS, Ngrams, PmiTable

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
    stored, facts = open_table(path, "pmi")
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


def survey(grouper: Grouper, captions: Iterable[Sequence[str]]) -> dict[str, Any]:
    """The corpus's hash, and its coverage: the share of words that are in a group of several."""
    digest, grouped, words, stream = hashlib.sha256(), 0, 0, iter(captions)
    while chunk := list(itertools.islice(stream, 20_000)):
        digest.update("".join(" ".join(caption) + "\n" for caption in chunk).encode())
        # Alike lengths go together, or one very long line would widen every row.
        for _, alike in itertools.groupby(sorted(chunk, key=len), lambda c: len(c).bit_length()):
            grouped += count_grouped(grouper.group(list(alike)))
        words += sum(map(len, chunk))
    return {"corpus_sha256": digest.hexdigest(), "coverage": grouped / max(1, words)}


def token_groups(
    grouper: Grouper, words: Sequence[Sequence[str]], word_ids: NDArray[np.int8]
) -> NDArray[np.int8]:
    """Each token's group number. Words lost to truncation take no part."""
    kept = word_ids.max(axis=1).astype(int) + 1
    groups = grouper.group([caption[:n] for caption, n in zip(words, kept, strict=True)])
    return per_token(groups, word_ids, fill=-1).astype(np.int8)


def store_words(store: Store, splits: Sequence[str]) -> Iterator[list[str]]:
    wanted = np.zeros(sum(store.facts["texts"].values()), bool)
    wanted[store.rows(splits)] = True
    texts = itertools.chain.from_iterable(store.chunks("text"))
    return map(store.tokenizer.words, itertools.compress(texts, wanted))


def _groups_path(folder: Path, store: Store) -> Path:
    return folder / f"groups-{store.folder.name}.arrow"


def write_groups(folder: Path, store: Store, grouper: Grouper) -> None:
    schema = pa.schema({"group_ids": pa.list_(pa.int8(), store.word_ids.width)})
    path, fingerprint = _groups_path(folder, store), store.facts["fingerprint"]
    with table_writer(path, "groups", schema, fingerprint=fingerprint) as writer:
        for texts, word_ids in zip(store.chunks("text"), store.word_ids.chunks, strict=True):
            groups = token_groups(grouper, [store.tokenizer.words(t) for t in texts], word_ids)
            writer.write_batch(pa.record_batch([matrix_column(groups)], schema=schema))


def read_groups(folder: Path, store: Store) -> Matrix:
    table, facts = open_table(_groups_path(folder, store), "groups")
    store.check_origin(folder, facts["fingerprint"])
    return Matrix(table["group_ids"])
