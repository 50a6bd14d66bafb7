"""Editing words: choosing them, drawing their replacements, the cache, and `maskmill edit`."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import build_store, maskmill

from maskmill.core.files import write_json
from maskmill.core.settings import CorruptionSettings
from maskmill.data.edits.cache import EDITS_FILE, Edits, write_part
from maskmill.data.edits.editor import Editor
from maskmill.data.edits.synonyms import synonyms
from maskmill.data.edits.vocabulary import Editable
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.masking import Draws, corrupt
from maskmill.masking.editing import Candidates, Editing, replace_words, select_words

MANY = 20_000
DRAWS = Draws.keyed(0, 0, np.arange(MANY))


def draw_edits(logits, synonym=(), **options):
    """Edit the token 7 MANY times, with the candidates 100 to 131, which have these `logits`."""
    ids = np.arange(100, 132)
    columns = (ids, np.array(logits, float), np.isin(ids, synonym))
    candidates = Candidates(*(np.tile(column, (MANY, 1)) for column in columns))
    return replace_words(
        np.full((MANY, 1), 7), np.ones((MANY, 1), bool), candidates, DRAWS, **options
    )


def test_a_word_is_drawn_from_the_softmax_of_the_best_twenty():
    edited = draw_edits([np.log(21)] + [0] * 31, synonym=[100])
    shares = np.bincount(edited.token_ids[:, 0])[100:] / MANY
    assert shares == pytest.approx([21 / 40] + [1 / 40] * 19, abs=0.01)
    assert (edited.synonym == (edited.token_ids == 100)).all()


def test_synonyms_go_before_the_best_twenty_are_taken():
    edited = draw_edits([9] + [0] * 31, synonym=[100, 103], synonyms=False)
    assert set(edited.token_ids[:, 0]) == set(range(101, 122)) - {103}


def test_a_word_without_a_candidate_stays_and_counts_as_right():
    edited = draw_edits([0] + [-np.inf] * 31, synonym=[100], synonyms=False)
    assert not edited.changed.any()
    assert set(edited.token_ids[:, 0]) == {7}


def test_only_alphanumeric_words_of_one_piece_are_edited_each_with_the_probability(bert):
    encoded = bert.encode(["A dog, on the snowboard with 2 hats!"], 40)
    for function_words, words in ((True, "a dog on the with 2 hats"), (False, "dog 2 hats")):
        eligible = Editable(bert).words(encoded.token_ids, encoded.word_ids, function_words)
        assert bert.pieces(encoded.token_ids[eligible]) == words.split()
        shares = select_words(eligible.repeat(MANY, axis=0), 0.3, DRAWS).mean(axis=0)
        assert shares == pytest.approx(0.3 * eligible[0], abs=0.012)


def test_synonyms_follow_wordnet_s_base_forms():
    assert {"big", "great"} <= synonyms()["large"]
    assert "dog" in synonyms()["dogs"]
    assert "kid" in synonyms()["children"]
    assert "small" not in synonyms()["large"]


def test_candidates_are_those_of_transformers_with_each_word_masked_alone(bert, tiny_bert):
    from transformers import BertForMaskedLM

    encoded = bert.encode(["A large dog on a snowboard.", "two men"], 40)
    selected = Editable(bert).words(encoded.token_ids, encoded.word_ids)
    candidates = Editor(tiny_bert, bert).candidates(encoded.token_ids, encoded.word_ids, selected)
    model = BertForMaskedLM.from_pretrained(tiny_bert).eval()
    for n, (text, position) in enumerate(zip(*np.nonzero(selected), strict=True)):
        ids = torch.tensor(encoded.token_ids[text, : encoded.lengths[text]]).long()
        original = int(ids[position])
        ids[position] = bert.mask_id
        logits = model(ids[None]).logits[0, position].detach()
        best = logits.topk(200).indices.tolist()
        best = [
            token_id
            for token_id, piece in zip(best, bert.pieces(best), strict=True)
            if piece.isalnum() and piece.isascii() and token_id != original
        ][:20]
        assert candidates.ids[n, :20].tolist() == best
        gaps = (candidates.logits[n, :20] - candidates.logits[n, 0]).astype(float)
        assert gaps == pytest.approx((logits[best] - logits[best[0]]).numpy(), abs=0.01)
    assert set(bert.pieces(candidates.ids[1][candidates.synonym[1]])) >= {"big"}


def test_the_cache_gives_the_editor_s_candidates_across_parts_and_resumes(tmp_path, tiny_bert):
    with patch("maskmill.data.store.parts.TEXTS_PER_PART", 30):
        store = build_store(tmp_path, "scenes", sizes={"train": 10, "dev": 2, "test": 2})
    editor = Editor(tiny_bert, load_tokenizer("scenes"))
    folder = tmp_path / "edits"
    seconds = [write_part(folder, store, n, editor.candidates) for n in range(3)]
    assert write_part(folder, store, 1, None) == seconds[1]
    write_json(folder / EDITS_FILE, "edits", {"fingerprint": store.facts["fingerprint"]})
    edits = Edits(folder, store)
    rows = np.array([69, 3, 30, 29, 3])
    selected = select_words(edits.eligible(rows), 0.5, DRAWS[:5])
    fresh = editor.candidates(store.token_ids[rows], store.word_ids[rows], selected)
    assert edits.candidates(rows, selected).logits == pytest.approx(fresh.logits, abs=0.01)
    edited = edits.edit(rows, Editing(0.5), DRAWS[:5])
    assert (edited.changed == selected).all()
    assert ((edited.token_ids != store.token_ids[rows]) == selected).all()
    assert all(piece.isalpha() for piece in store.tokenizer.pieces(edited.token_ids[selected]))


def test_vilt_s_share_of_edits_masks_what_cannot_be_edited():
    ids = np.tile([7, 8, 9], (MANY, 1))
    edited = np.tile([70, 8, 90], (MANY, 1))  # The second token has no edit.
    selected = np.tile([True, True, False], (MANY, 1))
    shares = CorruptionSettings(0.2, 0, 0.1, 0.7)
    mask_id = 4
    corrupted = corrupt(ids, selected, DRAWS, mask_id, np.arange(50, 60), shares, edited)
    assert (corrupted[:, 0] == 70).mean() == pytest.approx(0.7, abs=0.012)
    assert (corrupted[:, 0] == mask_id).mean() == pytest.approx(0.2, abs=0.012)
    assert (corrupted[:, 1] == mask_id).mean() == pytest.approx(0.9, abs=0.012)
    assert (corrupted[:, 2] == 9).mean() == pytest.approx(1, abs=0.012)


def test_the_command_counts_synonyms_and_names_a_wrong_editor(tmp_path, tiny_bert, bert, hub_file):
    path = tmp_path / "a.txt"
    path.write_text("a very large house\n" * 300)
    command = ("edit", path, "--editor", tiny_bert, "--rate", 1, "--json")
    report = maskmill(*command).json
    pairs = []
    for caption in report["captions"]:
        pairs += zip(caption["tokens"], caption["corrupted"], strict=True)
    counted = np.mean([new in synonyms().get(old, ()) for old, new in pairs])
    assert report["edits"] == 1200
    assert report["synonym_rate"] == counted
    assert counted > 0
    assert maskmill(*command, "--no-synonyms").json["synonym_rate"] == 0
    assert maskmill(*command, "--no-function-words").json["edits"] == 900
    assert maskmill(*command, "--rate", 0).json["edits"] == 0
    hub_file("timm/resnet18.a1_in1k", "model.safetensors")
    assert "not a BERT" in maskmill(*command, "--editor", "timm/resnet18.a1_in1k").err
