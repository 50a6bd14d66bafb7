"""Every editable word's candidates, computed once for a store. Training runs no BERT.

edits.json            the time that it took; written last
parts/words-N.arrow   a row per editable word of the store's Nth part of texts
parts/starts-N.arrow  a row per text of that part: the row of its first word
"""

from collections.abc import Callable
from pathlib import Path
from time import monotonic

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.data.edits.vocabulary import Editable
from maskmill.data.store.arrow import MappedTable, Matrix, matrix_column, table_writer
from maskmill.data.store.reading import Store, part_path
from maskmill.files import read_json
from maskmill.masking import Draws
from maskmill.masking.editing import Candidates, Edited, Editing, replace_words, select_words

EDITS_FILE = "edits.json"
_TEXTS_AT_ONCE = 10_000
Propose = Callable[[NDArray, NDArray, NDArray], Candidates]


def write_part(folder: Path, store: Store, number: int, propose: Propose) -> float:
    """Write a part, unless it is there. Return the seconds that it took, now or earlier."""
    paths = [part_path(folder, what, number) for what in ("words", "starts")]
    if all(path.exists() for path in paths):
        facts = MappedTable(paths[1], "edits").facts
        if facts["fingerprint"] == store.facts["fingerprint"]:
            return facts["seconds"]
    started, first = monotonic(), number * store.layout["texts_per_part"]
    rows = first + np.arange(len(store.text_parts[number].table))
    editable, batches, counts = Editable(store.tokenizer), [], []
    for some in np.split(rows, range(_TEXTS_AT_ONCE, len(rows), _TEXTS_AT_ONCE)):
        tokens, words = store.token_ids[some], store.word_ids[some]
        found = propose(tokens, words, eligible := editable.words(tokens, words))
        columns = {
            "ids": found.ids.astype(np.min_scalar_type(store.tokenizer.size)),
            "logits": found.logits,
            "synonym": np.packbits(found.synonym, axis=1),
        }
        batches.append(pa.record_batch({k: matrix_column(v) for k, v in columns.items()}))
        counts.append(eligible.sum(axis=1))
    with table_writer(paths[0], "edits", batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    each = np.concatenate(counts)
    starts = pa.record_batch({"start": matrix_column((each.cumsum() - each)[:, None])})
    facts = {"seconds": monotonic() - started, "fingerprint": store.facts["fingerprint"]}
    with table_writer(paths[1], "edits", starts.schema, **facts) as writer:
        writer.write_batch(starts)
    return facts["seconds"]


class Edits:
    def __init__(self, folder: Path, store: Store) -> None:
        self.folder, self._store, self.editable = folder, store, Editable(store.tokenizer)
        self.facts = read_json(folder / EDITS_FILE, "edits")
        store.check_origin(folder, self.facts["fingerprint"])
        words, starts = (
            [MappedTable(part_path(folder, what, n), "edits") for n in range(len(store.text_parts))]
            for what in ("words", "starts")
        )
        self._columns = [Matrix(words, name) for name in ("ids", "logits", "synonym")]
        self._starts = Matrix(starts, "start")
        self._part_starts = np.cumsum([0] + [len(part.table) for part in words])

    def __reduce__(self) -> tuple[type, tuple[Path, Store]]:
        return Edits, (self.folder, self._store)

    def eligible(self, rows: NDArray[np.integer], function_words: bool = True) -> NDArray[np.bool_]:
        store = self._store
        return self.editable.words(store.token_ids[rows], store.word_ids[rows], function_words)

    def candidates(self, rows: NDArray[np.integer], wanted: NDArray[np.bool_]) -> Candidates:
        """For the eligible words that `wanted` marks in these texts of the store."""
        first = self._part_starts[rows // self._store.layout["texts_per_part"]][:, None]
        places = (first + self._starts[rows] + self.eligible(rows).cumsum(axis=1) - 1)[wanted]
        ids, logits, synonym = (column[places] for column in self._columns)
        return Candidates(ids, logits, np.unpackbits(synonym, axis=1).astype(bool))

    def replace(
        self, rows: NDArray[np.integer], wanted: NDArray, draws: Draws, synonyms: bool = True
    ) -> Edited:
        """Those of the `wanted` tokens that can be edited are."""
        wanted = wanted & self.eligible(rows)
        found = self.candidates(rows, wanted)
        return replace_words(self._store.token_ids[rows], wanted, found, draws, synonyms)

    def edit(self, rows: NDArray[np.integer], editing: Editing, draws: Draws) -> Edited:
        selected = select_words(self.eligible(rows, editing.function_words), editing.rate, draws)
        return self.replace(rows, selected, draws, editing.synonyms)
