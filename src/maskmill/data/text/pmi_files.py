"""A PMI table on disk, and the PMI groups of a store's captions."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.data.store.arrow import MappedTable, Matrix, table_writer
from maskmill.data.store.reading import Store
from maskmill.masking.captions import per_token
from maskmill.masking.grouping import Grouper, group_numbers
from maskmill.masking.pmi import LENGTHS, Ngrams, PmiTable
from maskmill.masking.words import Words, WordStream, bounds, take

TABLE_FILE = "table.arrow"
_SCHEMA = pa.schema(
    {"ngram": pa.string(), "length": pa.int8(), "count": pa.int64(), "score": pa.float64()}
)


def write_table(path: Path, table: PmiTable, **facts: Any) -> None:
    """Write a PMI table as an Arrow file with one row per n-gram, and `facts` as metadata."""
    candidates = {str(length): kept.candidates for length, kept in table.ngrams.items()}
    with table_writer(path, "pmi", _SCHEMA, candidates=candidates, **facts) as writer:
        for length, kept in table.ngrams.items():
            columns = [table.spell(length), [length] * len(kept.counts), kept.counts, kept.scores]
            writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))


def read_table(path: Path) -> PmiTable:
    """Read a table that `write_table` wrote. Its vocabulary has only the words of its n-grams."""
    file = MappedTable(path, "pmi")
    stored = file.table
    facts = file.facts
    numbers: dict[str, int] = {}
    ngrams = {}
    for length in LENGTHS:
        rows = stored.filter(stored["length"].to_numpy() == length)
        words = [word for ngram in rows["ngram"].to_pylist() for word in ngram.split(" ")]
        word_numbers = np.array(
            [numbers.setdefault(word, len(numbers)) for word in words], np.int32
        )
        counts = rows["count"].to_numpy()
        scores = rows["score"].to_numpy()
        candidates = facts["candidates"][str(length)]
        ngrams[length] = Ngrams(word_numbers.reshape(-1, length), counts, scores, candidates)
    return PmiTable(list(numbers), ngrams)


def table_problem(path: Path) -> str | None:
    """Return `PmiTable.problem` of a stored table. A table with no caveat is not read."""
    return read_table(path).problem() if MappedTable(path, "pmi").facts.get("caveat") else None


def corpus_hash(corpus: Words) -> str:
    """Return the SHA-256 of a corpus's vocabulary and word stream, in hexadecimal."""
    digest = hashlib.sha256("\n".join(corpus.vocabulary).encode())
    digest.update(corpus.stream.data)
    return digest.hexdigest()


def token_groups(
    grouper: Grouper,
    stream: WordStream,
    word_ids: NDArray[np.int8],
    joined: NDArray[np.bool_] | None = None,
) -> NDArray[np.int8]:
    """Return (captions, tokens): each token's PMI group number, or -1 if it is in no word.

    Words that the tokenizer lost to truncation take no part in any group.

    stream: the words of the whole captions.
    word_ids: (captions, tokens), after truncation.
    joined: the result of `grouper.joined(stream)`, if the caller already has it.
    """
    kept_words = word_ids.max(axis=1).astype(int) + 1
    width = word_ids.shape[1]
    if joined is None:
        joined = grouper.joined(stream)
    groups = group_numbers(stream, joined, width)
    truncated = np.flatnonzero(kept_words < bounds(stream)[1])
    if len(truncated):
        shortened = take(stream, truncated, kept_words[truncated])
        groups[truncated] = group_numbers(shortened, grouper.joined(shortened), width)
    return per_token(groups, word_ids, fill=-1).astype(np.int8)


def groups_path(folder: Path, store: str) -> Path:
    """Return the file in a PMI table's `folder` with the groups of the store of this name."""
    return folder / f"groups-{store}.arrow"


def read_groups(folder: Path, store: Store) -> Matrix:
    """Map the PMI group numbers of a store's tokens, of shape (texts, max_tokens)."""
    file = MappedTable(groups_path(folder, store.folder.name), "groups")
    store.check_origin(folder, file.facts["fingerprint"])
    return Matrix([file], "group_ids")
