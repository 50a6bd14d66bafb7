from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import build_store, maskmill

from maskmill.data.edits.cache import EDITS_FILE, Edits, write_part
from maskmill.data.edits.editor import Editor
from maskmill.data.edits.synonyms import synonyms
from maskmill.data.edits.vocabulary import Editable
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.files import write_json
from maskmill.masking import Draws, corrupt
from maskmill.masking.editing import Candidates, Editing, replace_words, select_words
from maskmill.settings import CorruptionSettings

MANY = 20_000
DRAWS = Draws.keyed(0, 0, np.arange(MANY))


def drawn(logits, synonym=(), **options):
    ids = np.arange(100, 132)
    columns = (ids, np.array(logits, float), np.isin(ids, synonym))
    candidates = Candidates(*(np.tile(column, (MANY, 1)) for column in columns))
    return replace_words(
        np.full((MANY, 1), 7), np.ones((MANY, 1), bool), candidates, DRAWS, **options
    )


def test_a_word_is_drawn_from_the_softmax_of_the_best_twenty():
    edited = drawn([np.log(21)] + [0] * 31, synonym=[100])
    shares = np.bincount(edited.token_ids[:, 0])[100:] / MANY
    assert shares == pytest.approx([21 / 40] + [1 / 40] * 19, abs=0.01)
    assert (edited.synonym == (edited.token_ids == 100)).all()


def test_synonyms_go_before_the_best_twenty_are_taken():
    edited = drawn([9] + [0] * 31, synonym=[100, 103], synonyms=False)
    assert set(edited.token_ids[:, 0]) == set(range(101, 122)) - {103}


def test_a_word_without_a_candidate_stays_and_counts_as_right():
    edited = drawn([0] + [-np.inf] * 31, synonym=[100], synonyms=False)
    assert (edited.changed.any(), set(edited.token_ids[:, 0])) == (False, {7})


def test_only_alphanumeric_words_of_one_piece_are_edited_each_with_the_probability(bert):
    encoded = bert.encode(["A dog, on the snowboard with 2 hats!"], 40)
    for function_words, words in ((True, "a dog on the with 2 hats"), (False, "dog 2 hats")):
        eligible = Editable(bert).words(encoded.token_ids, encoded.word_ids, function_words)
        assert bert.pieces(encoded.token_ids[eligible]) == words.split()
        shares = select_words(eligible.repeat(MANY, axis=0), 0.3, DRAWS).mean(axis=0)
        assert shares == pytest.approx(0.3 * eligible[0], abs=0.012)


def test_synonyms_follow_wordnet_s_base_forms():
    assert {"big", "great"} <= synonyms()["large"]
    assert ("dog" in synonyms()["dogs"], "kid" in synonyms()["children"]) == (True, True)
    assert "small" not in synonyms()["large"]


def test_candidates_are_those_of_transformers_with_each_word_masked_alone(bert, tiny_bert):
    from transformers import BertForMaskedLM

    encoded = bert.encode(["A large dog on a snowboard.", "two men"], 40)
    wanted = Editable(bert).words(encoded.token_ids, encoded.word_ids)
    found = Editor(tiny_bert, bert).candidates(encoded.token_ids, encoded.word_ids, wanted)
    model = BertForMaskedLM.from_pretrained(tiny_bert).eval()
    for n, (text, place) in enumerate(zip(*np.nonzero(wanted), strict=True)):
        ids = torch.tensor(encoded.token_ids[text, : encoded.lengths[text]]).long()
        own, ids[place] = int(ids[place]), bert.mask_id
        logits = model(ids[None]).logits[0, place].detach()
        best = logits.topk(200).indices.tolist()
        best = [
            i
            for i, p in zip(best, bert.pieces(best), strict=True)
            if p.isalnum() and p.isascii() and i != own
        ][:20]
        assert found.ids[n, :20].tolist() == best
        gaps = (found.logits[n, :20] - found.logits[n, 0]).astype(float)
        assert gaps == pytest.approx((logits[best] - logits[best[0]]).numpy(), abs=0.01)
    assert set(bert.pieces(found.ids[1][found.synonym[1]])) >= {"big"}


def test_the_cache_gives_the_editor_s_candidates_across_parts_and_resumes(tmp_path, tiny_bert):
    with patch("maskmill.data.store.parts.TEXTS_PER_PART", 30):
        store = build_store(tmp_path, "scenes", sizes={"train": 10, "dev": 2, "test": 2})
    editor, folder = Editor(tiny_bert, load_tokenizer("scenes")), tmp_path / "edits"
    seconds = [write_part(folder, store, n, editor.candidates) for n in range(3)]
    assert write_part(folder, store, 1, None) == seconds[1]
    write_json(folder / EDITS_FILE, "edits", {"fingerprint": store.facts["fingerprint"]})
    edits, rows = Edits(folder, store), np.array([69, 3, 30, 29, 3])
    wanted = select_words(edits.eligible(rows), 0.5, DRAWS[:5])
    fresh = editor.candidates(store.token_ids[rows], store.word_ids[rows], wanted)
    assert edits.candidates(rows, wanted).logits == pytest.approx(fresh.logits, abs=0.01)
    edited = edits.edit(rows, Editing(0.5), DRAWS[:5])
    assert (edited.changed == wanted).all()
    assert ((edited.token_ids != store.token_ids[rows]) == wanted).all()
    assert all(piece.isalpha() for piece in store.tokenizer.pieces(edited.token_ids[wanted]))


def test_vilt_s_share_of_edits_masks_what_cannot_be_edited():
    ids, edited = np.tile([7, 8, 9], (MANY, 1)), np.tile([70, 8, 90], (MANY, 1))
    selected, shares = np.tile([True, True, False], (MANY, 1)), CorruptionSettings(0.2, 0, 0.1, 0.7)
    seen = corrupt(ids, selected, DRAWS, 4, np.arange(50, 60), shares, edited)
    found = [
        (seen[:, column] == value).mean() for column, value in ((0, 70), (0, 4), (1, 4), (2, 9))
    ]
    assert found == pytest.approx([0.7, 0.2, 0.9, 1], abs=0.012)


def test_the_command_counts_synonyms_and_names_a_wrong_editor(tmp_path, tiny_bert, bert, hub_file):
    (path := tmp_path / "a.txt").write_text("a very large house\n" * 300)
    usual = ("edit", path, "--editor", tiny_bert, "--rate", 1, "--json")
    found = maskmill(*usual).json
    pairs = [
        pair for c in found["captions"] for pair in zip(c["tokens"], c["corrupted"], strict=True)
    ]
    counted = np.mean([new in synonyms().get(old, ()) for old, new in pairs])
    assert (found["edits"], found["synonym_rate"], counted > 0) == (1200, counted, True)
    assert maskmill(*usual, "--no-synonyms").json["synonym_rate"] == 0
    assert maskmill(*usual, "--no-function-words").json["edits"] == 900
    assert maskmill(*usual, "--rate", 0).json["edits"] == 0
    hub_file("timm/resnet18.a1_in1k", "model.safetensors")
    assert "not a BERT" in maskmill(*usual, "--editor", "timm/resnet18.a1_in1k").err
