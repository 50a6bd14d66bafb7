"""Building a PMI table: for a study from its stores, or from any text file."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maskmill.core.errors import InputError, warn
from maskmill.core.settings import PmiSettings, plain
from maskmill.data.readers.documents import read_captions
from maskmill.data.store.arrow import matrix_column, table_writer
from maskmill.data.store.reading import Store
from maskmill.data.text.pmi_files import (
    TABLE_FILE,
    corpus_hash,
    groups_path,
    token_groups,
    write_table,
)
from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.masking.grouping import Grouper, grouped_words
from maskmill.masking.pmi import LENGTHS, PmiTable, build_table
from maskmill.masking.words import END, Words, WordStream, ranges, take

_TOP = 20  # how many of the best n-grams of each length are reported


class Lexicon:
    """Splits texts into words, and numbers the words in the order in which they first appear.

    words_of: splits a text into words. It must treat what lies between two spaces on its own, as
        BERT's splitter does, because its result for each such chunk is cached.
    """

    def __init__(self, words_of: Callable[[str], list[str]]) -> None:
        self._words_of = words_of
        self._numbers: dict[str, int] = {}
        self._cache: dict[str, tuple[int, ...]] = {}

    @property
    def vocabulary(self) -> list[str]:
        """The words seen so far, in the order of their numbers."""
        return list(self._numbers)

    def _word_numbers(self, chunk: str) -> tuple[int, ...]:
        if chunk not in self._cache:
            numbers = self._numbers
            words = self._words_of(chunk)
            self._cache[chunk] = tuple(numbers.setdefault(word, len(numbers)) for word in words)
        return self._cache[chunk]

    def number(self, texts: pa.Array) -> WordStream:
        """Return the word numbers of `texts`, with END after each text."""
        chunks = pc.split_pattern(texts, " ")
        coded = chunks.flatten().dictionary_encode()
        # The word numbers of each distinct chunk. One more entry stands for the end of a text.
        entries = [*map(self._word_numbers, coded.dictionary.to_pylist()), (END,)]
        sizes = np.fromiter(map(len, entries), np.int64)
        text_ends = chunks.offsets.to_numpy()[1:]
        codes = np.insert(coded.indices.to_numpy(), text_ends, len(entries) - 1)
        words = np.fromiter(itertools.chain.from_iterable(entries), np.int32)
        starts = sizes.cumsum() - sizes
        return words[ranges(starts[codes], sizes[codes])]


class StoreWords:
    """A store's captions as words.

    streams: a word stream for each of the store's text parts.
    counted: for each part, a mask of the captions in `splits`. Only those count towards a table.
    """

    def __init__(self, store: Store, splits: Sequence[str], lexicon: Lexicon) -> None:
        self.store = store
        self.streams = []
        for part in store.text_parts:
            self.streams.append(lexicon.number(part.table["text"].chunk(0)))
            part.release()
        in_splits = np.zeros(store.layout["texts"], bool)
        part_size = store.layout["texts_per_part"]
        in_splits[store.rows(splits)] = True
        self.counted = np.split(in_splits, range(part_size, len(in_splits), part_size))

    def training(self) -> list[WordStream]:
        """Return a stream of the counted captions of each part."""
        return [take(stream, rows) for stream, rows in zip(self.streams, self.counted, strict=True)]

    def write_groups(self, folder: Path, grouper: Grouper) -> int:
        """Write the PMI group of every token of the store to a file in `folder`.

        Return how many words of the counted captions share a group with another word.
        """
        store = self.store
        grouped = 0
        schema = pa.schema({"group_ids": pa.list_(pa.int8(), store.word_ids.width)})
        path = groups_path(folder, store.folder.name)
        fingerprint = store.facts["fingerprint"]
        with table_writer(path, "groups", schema, fingerprint=fingerprint) as writer:
            for number, stream in enumerate(self.streams):
                joined = grouper.joined(stream)
                grouped += int(grouped_words(stream, joined)[self.counted[number]].sum())
                groups = token_groups(grouper, stream, store.word_ids.chunks[number], joined)
                writer.write_batch(pa.record_batch([matrix_column(groups)], schema=schema))
                store.text_parts[number].release()
        return grouped


def _write(
    path: Path, table: PmiTable, corpus: Words, grouped: int, settings: PmiSettings, splitter: str
) -> float:
    """Write the table with its facts, and give its caveat as a warning.

    grouped: how many words of `corpus` share a group with another word.
    splitter: the name of what split the captions into words.
    Returns the coverage, which is `grouped` as a share of all words.
    """
    facts: dict[str, Any] = {
        "corpus_sha256": corpus_hash(corpus),
        "coverage": grouped / max(1, int((corpus.stream != END).sum())),
        "settings": plain(settings),
        "tokenizer": splitter,
        "caveat": table.caveat(),
    }
    write_table(path, table, **facts)
    if facts["caveat"]:
        warn(facts["caveat"])
    return facts["coverage"]


def build_store_table(
    folder: Path,
    stores: Sequence[tuple[Store, Sequence[str]]],
    settings: PmiSettings,
    splitter: str,
) -> float:
    """Write a PMI table and each store's PMI groups to `folder`. Return the table's coverage.

    stores: each store, with the splits whose captions count towards the table.
    splitter: the name of the stores' tokenizer.
    """
    lexicon = Lexicon(stores[0][0].tokenizer.words)
    store_words = [StoreWords(store, splits, lexicon) for store, splits in stores]
    # The streams get no name here, so that their memory is freed once they are joined.
    corpus = Words(
        lexicon.vocabulary,
        np.concatenate([stream for words in store_words for stream in words.training()]),
    )
    table = build_table(corpus, settings)
    if problem := table.problem():
        raise InputError(f"pmi: {problem}")
    grouper = Grouper(table, corpus.vocabulary)
    grouped = sum(words.write_groups(folder, grouper) for words in store_words)
    return _write(folder / TABLE_FILE, table, corpus, grouped, settings, splitter)


def build_file_table(path: Path, out: Path, settings: PmiSettings) -> dict[str, Any]:
    """Build a PMI table from a file with one caption per line, and write it to `out`.

    Return the report of `maskmill pmi`.
    """
    if out.is_dir() or (out.exists() and path.exists() and out.samefile(path)):
        raise InputError(f"--out {out}: this is a folder, or the captions. Name a new file.")
    # Cutting text into words needs no vocabulary, so nothing is downloaded.
    lexicon = Lexicon(TextTokenizer.from_pieces(()).words)
    texts = read_captions(path)
    streams = []
    while batch := list(itertools.islice(texts, 100_000)):
        streams.append(lexicon.number(pa.array(batch)))
    ends = np.cumsum([len(stream) for stream in streams])
    corpus = Words(lexicon.vocabulary, np.concatenate(streams))
    streams = np.split(corpus.stream, ends[:-1])  # These are views, so the copies are freed.
    table = build_table(corpus, settings)
    grouper = Grouper(table, corpus.vocabulary)
    grouped = sum(int(grouped_words(s, grouper.joined(s)).sum()) for s in streams)
    coverage = _write(out, table, corpus, grouped, settings, "BERT's uncased word splitter")
    top = []
    for length, kept in table.ngrams.items():
        best = table.spell(length, _TOP)
        for ngram, count, score in zip(best, kept.counts, kept.scores, strict=False):
            top.append(
                {"ngram": ngram, "length": length, "count": int(count), "score": float(score)}
            )
    sizes = {str(length): len(table.ngrams[length].counts) for length in LENGTHS}
    captions = int((corpus.stream == END).sum())
    return {"coverage": coverage, "captions": captions, "ngrams": sizes, "top": top}
