"""Every editable word's candidates, computed once for a store. Training runs no BERT.

edits.json            the editor, the seconds spent and the store's fingerprint; written last
parts/words-N.arrow   a row per editable word of the store's Nth part of texts
parts/starts-N.arrow  a row per text of that part: the row of its first word
"""

from collections.abc import Callable
from pathlib import Path
from time import monotonic

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.core.files import read_json
from maskmill.data.edits.vocabulary import Editable
from maskmill.data.store.arrow import MappedTable, Matrix, matrix_column, table_writer
from maskmill.data.store.reading import Store, part_path
from maskmill.masking import Draws
from maskmill.masking.editing import Candidates, Edited, Editing, replace_words, select_words

EDITS_FILE = "edits.json"
_TEXTS_AT_ONCE = 10_000
# Has the signature of `Editor.candidates`.
Propose = Callable[[NDArray, NDArray, NDArray], Candidates]


def write_part(folder: Path, store: Store, number: int, propose: Propose) -> float:
    """Write the candidates for the store's text part `number`, unless they are already there.

    Return the seconds that computing them took, now or earlier.
    """
    words_path = part_path(folder, "words", number)
    starts_path = part_path(folder, "starts", number)
    if words_path.exists() and starts_path.exists():
        facts = MappedTable(starts_path, "edits").facts
        if facts["fingerprint"] == store.facts["fingerprint"]:
            return facts["seconds"]
    started = monotonic()
    first_row = number * store.layout["texts_per_part"]
    rows = first_row + np.arange(len(store.text_parts[number].table))
    editable = Editable(store.tokenizer)
    batches = []
    counts = []
    for block in np.split(rows, range(_TEXTS_AT_ONCE, len(rows), _TEXTS_AT_ONCE)):
        token_ids = store.token_ids[block]
        word_ids = store.word_ids[block]
        eligible = editable.words(token_ids, word_ids)
        candidates = propose(token_ids, word_ids, eligible)
        columns = {
            "ids": candidates.ids.astype(np.min_scalar_type(store.tokenizer.size)),
            "logits": candidates.logits,
            "synonym": np.packbits(candidates.synonym, axis=1),
        }
        batches.append(
            pa.record_batch({name: matrix_column(values) for name, values in columns.items()})
        )
        counts.append(eligible.sum(axis=1))
    with table_writer(words_path, "edits", batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    words_per_text = np.concatenate(counts)
    first_words = words_per_text.cumsum() - words_per_text
    starts = pa.record_batch({"start": matrix_column(first_words[:, None])})
    facts = {"seconds": monotonic() - started, "fingerprint": store.facts["fingerprint"]}
    with table_writer(starts_path, "edits", starts.schema, **facts) as writer:
        writer.write_batch(starts)
    return facts["seconds"]


class Edits:
    """Edits a store's texts, using the candidates that are cached in `folder`.

    In the methods, `rows` are text rows of the store, and masks have the shape (rows, tokens).
    """

    def __init__(self, folder: Path, store: Store) -> None:
        self.folder = folder
        self._store = store
        self.editable = Editable(store.tokenizer)
        self.facts = read_json(folder / EDITS_FILE, "edits")
        store.check_origin(folder, self.facts["fingerprint"])
        parts = range(len(store.text_parts))
        words = [MappedTable(part_path(folder, "words", n), "edits") for n in parts]
        starts = [MappedTable(part_path(folder, "starts", n), "edits") for n in parts]
        self._columns = [Matrix(words, name) for name in ("ids", "logits", "synonym")]
        self._starts = Matrix(starts, "start")
        self._part_starts = np.cumsum([0] + [len(part.table) for part in words])

    def __reduce__(self) -> tuple[type, tuple[Path, Store]]:
        return Edits, (self.folder, self._store)

    def eligible(self, rows: NDArray[np.integer], function_words: bool = True) -> NDArray[np.bool_]:
        """Return a mask of the words that may be edited."""
        store = self._store
        return self.editable.words(store.token_ids[rows], store.word_ids[rows], function_words)

    def candidates(self, rows: NDArray[np.integer], wanted: NDArray[np.bool_]) -> Candidates:
        """Return the candidates of the words that `wanted` marks, which must all be eligible."""
        part_starts = self._part_starts[rows // self._store.layout["texts_per_part"]][:, None]
        text_starts = part_starts + self._starts[rows]
        word_rows = (text_starts + self.eligible(rows).cumsum(axis=1) - 1)[wanted]
        ids, logits, synonym = (column[word_rows] for column in self._columns)
        return Candidates(ids, logits, np.unpackbits(synonym, axis=1).astype(bool))

    def replace(
        self, rows: NDArray[np.integer], wanted: NDArray, draws: Draws, synonyms: bool = True
    ) -> Edited:
        """Replace the tokens that `wanted` marks, and skip those that cannot be edited."""
        wanted = wanted & self.eligible(rows)
        candidates = self.candidates(rows, wanted)
        return replace_words(self._store.token_ids[rows], wanted, candidates, draws, synonyms)

    def edit(self, rows: NDArray[np.integer], editing: Editing, draws: Draws) -> Edited:
        """Select eligible words at `editing.rate`, and replace them."""
        selected = select_words(self.eligible(rows, editing.function_words), editing.rate, draws)
        return self.replace(rows, selected, draws, editing.synonyms)
