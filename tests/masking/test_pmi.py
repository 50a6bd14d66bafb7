import itertools
import math
from collections import Counter
from functools import partial
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskmill.core.settings import PmiSettings
from maskmill.data.text.build_pmi import Lexicon
from maskmill.data.text.pmi_files import read_table, token_groups, write_table
from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.masking import pmi
from maskmill.masking.grouping import Grouper, group_numbers, grouped_words
from maskmill.masking.pmi import LENGTHS, Ngrams, PmiTable, score_ngrams
from maskmill.masking.words import Words

CORPORA = st.lists(st.lists(st.sampled_from("abcd"), max_size=9), min_size=1, max_size=25)


def build_table(captions, settings):
    # In blocks of a few words, so that n-grams cross their borders.
    with patch.object(pmi, "blocks", partial(pmi.blocks, step=7)):
        return pmi.build_table(Words.of(captions), settings)


def joined(table, captions):
    """Return the captions' word stream, and which of its words continue a group."""
    words = Words.of(captions)
    return words.stream, Grouper(table, words.vocabulary).joined(words.stream)


def group(table, captions):
    return group_numbers(*joined(table, captions), max(map(len, captions)))


def table_of(*ngrams):
    """Return a table with exactly these n-grams, each given as text."""
    vocabulary = sorted(set(" ".join(ngrams).split()))
    by_length = {}
    for length in LENGTHS:
        rows = [
            [vocabulary.index(w) for w in n.split()] for n in ngrams if len(n.split()) == length
        ]
        words = np.array(rows, np.int32).reshape(-1, length)
        by_length[length] = Ngrams(words, np.ones(len(rows), int), np.zeros(len(rows)), len(rows))
    return PmiTable(vocabulary, by_length)


@pytest.mark.parametrize(("p_bc", "paper"), [(0.01, 1.6094), (0.006, 2.1203)])
def test_the_two_scores_take_opposite_segmentations(p_bc, paper):
    p = {"a": 0.1, "b": 0.1, "c": 0.1, "ab": 0.05, "bc": p_bc, "abc": 0.005}

    def log_p(start, stop):
        return np.log([p["abc"[start:stop]]])

    assert score_ngrams(log_p, 3, "paper") == pytest.approx(paper, abs=1e-4)
    assert score_ngrams(log_p, 3, "levine") == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("score", "abc"), [("paper", 3.4420), ("levine", 2.0149)])
def test_a_corpus_of_two_captions(score, abc):
    table = build_table([list("abc"), list("ab")], PmiSettings(score, min_count=1))
    assert table.spell(2) == ["a b", "b c"]
    assert table.ngrams[2].scores == pytest.approx(1.4271, abs=1e-4)
    assert table.spell(3) == ["a b c"]
    assert table.ngrams[3].scores == pytest.approx(abc, abs=1e-4)


def naive_table(corpus, settings):
    """Yield each length with its (n-gram, count, score) rows, computed in plain Python."""
    counts = {
        k: Counter(
            tuple(caption[i : i + k]) for caption in corpus for i in range(len(caption) - k + 1)
        )
        for k in range(1, 6)
    }

    def p(ngram):
        return counts[len(ngram)][ngram] / counts[len(ngram)].total()

    def products(ngram):
        for cut in range(1, len(ngram)):
            for rest in (p(ngram[cut:]), *products(ngram[cut:])):
                yield p(ngram[:cut]) * rest

    extreme = min if settings.score == "paper" else max
    for k in LENGTHS:
        kept = [
            (ngram_words, count)
            for ngram_words, count in counts[k].items()
            if count >= settings.min_count
        ]
        rows = [
            (ngram_words, count, math.log(p(ngram_words) / extreme(products(ngram_words))))
            for ngram_words, count in kept
        ]
        rows.sort(key=lambda row: (-round(row[2], 9), -row[1], row[0]))
        yield k, rows[: min(math.ceil(len(rows) * settings.keep_fraction), settings.max_per_length)]


@given(
    CORPORA,
    st.sampled_from(["paper", "levine"]),
    st.integers(0, 3),
    st.sampled_from([0.5, 1]),
    st.integers(1, 30),
)
def test_the_table_equals_a_naive_count(corpus, score, min_count, keep_fraction, max_per_length):
    settings = PmiSettings(score, min_count, keep_fraction, max_per_length)
    table = build_table(corpus, settings)
    for k, rows in naive_table(corpus, settings):
        assert table.spell(k) == [" ".join(row[0]) for row in rows]
        assert table.ngrams[k].counts.tolist() == [row[1] for row in rows]
        assert table.ngrams[k].scores == pytest.approx([row[2] for row in rows], abs=1e-9)


def test_by_default_an_ngram_must_be_seen_more_than_ten_times():
    assert build_table([["a", "b"]] * 11 + [["c", "d"]] * 10, PmiSettings()).spell(2) == ["a b"]


@pytest.mark.parametrize(
    ("ngrams", "caption", "groups"),
    [
        (("a b", "b c d", "d e"), "a b c d e", [0, 1, 1, 1, 2]),
        (("a b", "b c"), "a b c", [0, 0, 1]),
        (("a a",), "a a a a z a", [0, 0, 1, 1, 2, 3]),
        ((), "a b", [0, 1]),
    ],
)
def test_groups_are_longest_first_then_leftmost(ngrams, caption, groups):
    assert group(table_of(*ngrams), [caption.split()]).tolist() == [groups]


@given(CORPORA, CORPORA)
def test_grouping_a_batch_equals_grouping_by_hand(corpus, captions):
    table = build_table(corpus, PmiSettings(min_count=1, keep_fraction=0.5))
    known = {ngram for k in LENGTHS for ngram in table.spell(k)}
    for caption, row in zip(captions, group(table, captions), strict=True):
        owner = list(range(len(caption)))
        free = set(owner)
        for k, start in itertools.product(LENGTHS[::-1], range(len(caption))):
            span = set(range(start, start + k))
            if span <= free and " ".join(caption[start : start + k]) in known:
                free -= span
                owner[start : start + k] = [start] * k
        assert row[row >= 0].tolist() == np.unique(owner, return_inverse=True)[1].tolist()


def test_pieces_share_their_word_s_group_and_truncated_words_match_nothing():
    word_ids = np.array([[-1, 0, 0, 1, 2, -1]], np.int8)
    grouper = Grouper(table_of("a b", "b c d"), "abcd")
    groups = token_groups(grouper, Words.of(["abcd"]).stream, word_ids)
    assert groups.tolist() == [[-1, 0, 0, 0, 1, -1]]


def test_coverage_counts_the_words_in_an_ngram():
    stream, is_joined = joined(table_of("a b"), ["abc", "", "ca", "bab"])
    assert grouped_words(stream, is_joined).tolist() == [2, 0, 0, 2]


@given(st.lists(st.text(" aAΣéİ\u0301.'-\t\x0b\xa0中\u200b", max_size=12), min_size=1, max_size=6))
def test_the_lexicon_cuts_texts_as_the_tokenizer_does(texts):
    words_of = TextTokenizer.from_pieces(()).words
    lexicon = Lexicon(words_of)
    expected = Words.of(map(words_of, texts))
    assert lexicon.number(pa.array(texts)).tolist() == expected.stream.tolist()
    assert lexicon.vocabulary == expected.vocabulary


def test_a_table_says_when_it_is_empty_or_was_not_cut():
    corpus = [list("abc")] * 2
    assert "whole_word" in build_table(corpus, PmiSettings()).caveat()
    assert "no effect" in build_table(corpus, PmiSettings(min_count=1)).caveat()
    assert build_table(corpus, PmiSettings(min_count=1, keep_fraction=0.5)).caveat() is None
    longer = build_table([list("abcd")], PmiSettings(min_count=1, max_per_length=2))
    assert "no n-gram of 3 words was cut" in longer.caveat()


def test_a_table_comes_back_from_disk_whole(tmp_path):
    table = build_table([["é", "b", "c", "d", "=", "b", "c"]], PmiSettings(min_count=1))
    write_table(tmp_path / "table", table)
    back = read_table(tmp_path / "table")
    for k in LENGTHS:
        assert back.spell(k) == table.spell(k)
        assert (back.ngrams[k].scores == table.ngrams[k].scores).all()
