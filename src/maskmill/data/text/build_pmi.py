"""Building a PMI table: for a study from its stores, or from any text file."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from maskmill.data.readers.documents import Document, read_captions
from maskmill.data.store.reading import Store
from maskmill.data.text.lexicon import Lexicon
from maskmill.data.text.pmi_files import TABLE_FILE, StoreWords, corpus_hash, write_table
from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.errors import InputError, warn
from maskmill.masking.grouping import Grouper, grouped_words
from maskmill.masking.pmi import LENGTHS, PmiTable, build_table
from maskmill.masking.words import END, Words
from maskmill.settings import PmiSettings, plain

_TOP = 20  # how many of the best n-grams of each length are reported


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


def _caption_batches(path: Path) -> Iterator[pa.Array]:
    """Yield the lines of a file or pipe that are not blank, in batches."""
    if path.is_file():
        captions = filter(None, map(str.strip, Document.at(path).raw_lines()))
    else:  # A pipe can be read only once, and detecting the encoding takes a pass of its own.
        captions = filter(None, read_captions(path))
    while batch := list(itertools.islice(captions, 100_000)):
        yield pa.array(batch)


def build_file_table(path: Path, out: Path, settings: PmiSettings) -> dict[str, Any]:
    """Build a PMI table from a file with one caption per line, and write it to `out`.

    Return the report of `maskmill pmi`.
    """
    if out.is_dir() or (out.exists() and path.exists() and out.samefile(path)):
        raise InputError(f"--out {out}: this is a folder, or the captions. Name a new file.")
    # Cutting text into words needs no vocabulary, so nothing is downloaded.
    lexicon = Lexicon(TextTokenizer.from_pieces(()).words)
    streams = [lexicon.number(batch) for batch in _caption_batches(path)]
    if not streams:
        raise InputError(f"{path}: there is no text. Give one caption per line.")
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
