import zipfile

import numpy as np
import pytest
from helpers import maskmill

from maskmill.data.text.tags import load_tagger, token_classes
from maskmill.masking import STRATEGIES, WORD_CLASSES

CAPTIONS = "A turquoise plus sign.\nA navy blue triangle, a [MASK] plus sign\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "captions.txt").write_text(CAPTIONS)
    return tmp_path / "captions.txt"


def mask(file, *options):
    return maskmill("mask", file, "--tokenizer", "scenes", *options)


def test_tokens_take_the_tag_of_the_word_that_holds_their_first_character(bert, spacy_model):
    text = "The dog doesn't ride a surfboard."
    encoded = bert.encode([text], 40)
    tagger = load_tagger("en_core_web_sm")
    in_word = encoded.word_ids[0] >= 0
    tokens = bert.pieces(encoded.token_ids[0, in_word])
    assert tokens == ["the", "dog", "doesn", "'", "t", "ride", "a", "surf", "##board", "."]
    assert encoded.word_ids[0, in_word].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 7, 8]
    assert len(bert.words(text)) == 9
    (words,) = tagger([text])
    tags = [
        next(tag for start, end, tag in words if start <= offset < end)
        for offset in encoded.offsets[0, in_word]
    ]
    assert tags[2:5] == ["AUX", "PART", "PART"]
    classes = [WORD_CLASSES[n] for n in token_classes([text], encoded.offsets, tagger)[0, in_word]]
    expected = "OTHER NOUN OTHER OTHER OTHER VERB OTHER NOUN NOUN OTHER"
    assert classes == expected.split()


def test_a_token_in_no_tagged_word_is_in_the_last_class():
    classes = token_classes(["ab cd"], np.array([[-1, 0, 3]]), lambda _: [[(0, 2, "NOUN")]])
    assert classes.tolist() == [[-1, 0, len(WORD_CLASSES) - 1]]


def test_random_tokens_are_neither_special_nor_unused(bert):
    assert bert.ordinary_ids.tolist() == list(range(999, 30522))


def test_truncation_leaves_38_tokens_and_a_cut_word_keeps_its_first_pieces(bert):
    encoded = bert.encode(["a " * 37 + "surfboard today"], 40)
    assert bert.pieces(encoded.token_ids[0, -2:]) == ["surf", "[SEP]"]
    assert (encoded.word_ids >= 0).sum() == 38


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_mask_reports_tokens_selection_and_the_realised_rate(file, tmp_path, strategy):
    assert maskmill("pmi", file, "--out", tmp_path / "t", "--min-count", 2).code == 0
    result = mask(
        file, "--strategy", strategy, "--rate", 0.6, "--pmi", tmp_path / "t", "--json"
    ).json
    first, second = result["captions"]
    assert first["tokens"] == ["a", "tur", "##quo", "##ise", "plus", "sign", "."]
    assert "[MASK]" not in second["tokens"]
    selected = first["selected"] + second["selected"]
    assert result["realised_rate"] == sum(selected) / len(selected)
    for token, is_selected, corrupted in zip(
        first["tokens"], first["selected"], first["corrupted"], strict=True
    ):
        assert is_selected or token == corrupted


def test_mask_keeps_a_table_s_ngram_together(file, tmp_path):
    maskmill("pmi", file, "--out", tmp_path / "t", "--min-count", 2)
    file.write_text("plus sign\n" * 50)
    result = mask(file, "--strategy", "pmi", "--rate", 0.5, "--pmi", tmp_path / "t", "--json").json
    assert {tuple(c["selected"]) for c in result["captions"]} == {(True, True), (False, False)}


def test_mask_shows_the_selection_in_colour(file, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1;37;41m[##quo]" in mask(file, "--rate", 1).out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_captions_read_alike_however_they_were_saved(file, encoding):
    file.write_text("a café sign\n")
    clean = mask(file, "--json").json
    file.write_bytes("\r\na café sign\r\n\r\n".encode(encoding))
    assert mask(file, "--json").json == clean


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--rate", 60), "Did you mean 0.6?"),
        (("--strategy", "spam"), "Did you mean 'span'?"),
        (("--strategy", "pmi"), "maskmill pmi"),
        (("--strategy", "pmi", "--pmi", __file__), "not a maskmill pmi file"),
    ],
)
def test_bad_options_exit_with_2_and_the_fix(file, options, message):
    outcome = mask(file, *options)
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n \n", "no text"), (b"\x89PNG\0", "not text"), ("é\n".encode() + b"\x81", "encoding")],
)
def test_a_file_that_is_not_captions_is_refused(file, content, message):
    file.write_bytes(content)
    outcome = mask(file)
    assert outcome.code == 2
    assert message in outcome.err
    assert str(file) in outcome.err


def test_pmi_prints_its_best_ngrams_and_never_overwrites_its_input(file, tmp_path):
    file.write_text("A b c\na B\n")
    result = maskmill("pmi", file, "--out", tmp_path / "t", "--min-count", 1, "--json").json
    assert result["coverage"] == 1
    assert [(r["ngram"], r["count"]) for r in result["top"]] == [
        ("a b", 2),
        ("b c", 1),
        ("a b c", 1),
    ]
    assert maskmill("pmi", file, "--out", file).code == 2
    assert file.read_text() == "A b c\na B\n"


def test_on_real_captions_only_literal_span_and_noun_verb_overshoot(
    real_data, bert, spacy_model, file
):
    text = zipfile.ZipFile(real_data / "flickr8k/Flickr8k_text.zip").read("Flickr8k.token.txt")
    file.write_text("\n".join(line.split("\t")[1] for line in text.decode().splitlines()[:1500]))

    def realised(*options):
        outcome = maskmill("mask", file, "--rate", 0.15, "--json", "--strategy", *options)
        return outcome.json["realised_rate"]

    assert realised("span") > 0.30
    assert 0.17 < realised("noun_verb") < 0.21
    for options in (["uniform"], ["whole_word"], ["span", "--matched"], ["noun_verb", "--matched"]):
        assert realised(*options) == pytest.approx(0.15, abs=0.01)
