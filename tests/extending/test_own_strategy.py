import pickle

import numpy as np
import pytest
from helpers import RETRIEVAL_ONLY, STUDIES, maskmill, write_study
from runs import copy_of, prepare, result, train

from maskmill import analysis
from maskmill.core.errors import InputError
from maskmill.masking import Captions, Draws, select
from maskmill.masking.plugin import find_own_strategy
from maskmill.planning.plan import Plan
from maskmill.planning.preflight import preflight

MODULE = '''\
"""Mine."""
import numpy as np

COLOURS = ["red", "turquoise", "navy"]  # a few


def colours(captions, rate, draws):
    """Every colour."""
    return np.isin(captions.words, COLOURS)


def nouns(captions, rate, draws):
    return (captions.tags == "NOUN") & (draws.per_unit("nouns", captions.group_ids) < rate)
'''
STUDY = "grid: {strategies: [mine:colours], finetune_seeds: [0]}"


def plan_with(folder, module, study=STUDY):
    (folder / "mine.py").write_text(module)
    return Plan.from_config({"study": write_study(folder, study), "results": folder}, STUDIES)


def captions(count):
    tokens = ["[CLS]", "a", "turq", "##uo", "##ise", "ring", "red", "[SEP]", "[PAD]"]
    words = [-1, 0, 1, 1, 1, 2, 3, -1, -1]
    classes = [-1, 5, 3, 3, 3, 0, 3, -1, -1]
    arrays = (np.tile(row, (count, 1)) for row in (words, classes, words, tokens))
    return Captions(*arrays), Draws.keyed(0, 0, np.arange(count))


def test_a_strategy_is_given_whole_words_and_tags():
    given = captions(2)[0]
    assert given.words[1].tolist() == ["", "a", *3 * ["turquoise"], "ring", "red", "", ""]
    assert given.tags[1].tolist() == ["", "OTHER", *3 * ["ADJ"], "NOUN", "ADJ", "", ""]
    alone = Captions(np.array([[-1, 0, -1]] * 2), tokens=np.array([["", "a", ""], ["", "b", ""]]))
    assert alone.words[:, 1].tolist() == ["a", "b"]


@pytest.mark.parametrize("rate", [0.15, 0.5, 0.9])
def test_the_matched_form_has_the_rate_and_takes_the_strategy_s_tokens_first(tmp_path, rate):
    (tmp_path / "mine.py").write_text(MODULE)
    # A data loader's worker gets the strategy by pickle.
    own = pickle.loads(pickle.dumps(find_own_strategy("mine:colours", [tmp_path])))
    given, draws = captions(4000)
    literal, matched = (select(given, own, rate, draws, form) for form in (False, True))
    assert np.flatnonzero(literal[0]).tolist() == [2, 3, 4, 6]
    assert matched.sum() / given.maskable.sum() == pytest.approx(rate, abs=0.01)
    if rate < 0.6:  # The strategy itself selects 4 of the 6 tokens.
        assert not (matched & ~literal).any()
    else:
        assert not (literal & ~matched).any()


def test_editing_code_renames_the_runs_and_editing_comments_does_not(tmp_path):
    def names(module):
        return [run.name for run in plan_with(tmp_path, module).runs]

    first = names(MODULE)
    assert first[0].startswith("mine.colours-0.15-p0-")
    reworded = (
        MODULE.replace("# a few", "").replace("Every colour", "Hues").replace('"red"', "'red'")
    )
    assert names("# new\n\n" + reworded) == first
    assert not {*names(MODULE.replace("navy", "blue"))} & {*first}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return captions.maskable[0]", r"bool of shape \(10,\).*shape \(24, 10\)"),
        ("return captions.maskable * rate", "float64"),
        ("pass", "returned None"),
        ("return captions.tokens != '[PAD]'", "special token"),
        ("return captions.wrods", r"line 2: mine:colours raised AttributeError.*wrods"),
    ],
)
def test_a_faulty_strategy_is_refused_in_preflight(tmp_path, body, expected):
    plan = plan_with(tmp_path, f"def colours(captions, rate, draws):\n    {body}\n")
    with pytest.raises(InputError, match=rf"mine\.py.*{expected}"):
        preflight(plan, set(), [])


def test_a_wrong_name_or_syntax_is_reported_with_its_place(tmp_path):
    with pytest.raises(InputError, match=r"does not define colour\. Did you mean 'colours'"):
        preflight(plan_with(tmp_path, MODULE, "grid: {strategies: [mine:colour]}"), set(), [])
    with pytest.raises(InputError, match=r"line 2: grid.strategies\[0\].*no mien\.py"):
        plan_with(tmp_path, MODULE, "grid: {strategies: [mien:colours]}")
    with pytest.raises(InputError, match=r"mine\.py, line 2"):
        plan_with(tmp_path, "x = 1\ndef colours(:\n")


def test_a_strategy_that_draws_its_own_numbers_is_refused_unless_it_says_so(tmp_path):
    chance = "np.random.random(c.maskable.shape)"
    module = f"import numpy as np\ncolours = lambda c, r, d: c.maskable & ({chance} < 0.5)"
    with pytest.raises(InputError, match="selects other tokens each time"):
        preflight(plan_with(tmp_path, module), set(), [])
    preflight(plan_with(tmp_path, module + "\ncolours.repeatable = False"), set(), [])


@pytest.mark.parametrize(
    ("arm", "keyword", "body", "told"),
    [
        ("mine:odd", "step", "c.words == 'zebra'", "selects no token in 4 batches"),
        ("mine:odd_matched", "step", "c.words == 'zebra'", "selects no token"),
        ("mine:odd_matched", "model", "c.words == 'zebra'", "selects no token"),
        ("mine:odd", "corpus", "c.maskable & (np.random.rand(*c.words.shape) < r)", "each time"),
        ("mine:odd", "step", "c.maskable & (step == 3)", None),
    ],
)
def test_a_run_is_refused_if_its_strategy_never_selects_or_cannot_be_repeated(
    tmp_path, arm, keyword, body, told
):
    module = f"import numpy as np\nodd = lambda c, r, d, {keyword}: {body}\nodd.needs_pmi = False"
    (tmp_path / "mine.py").write_text(module)
    results, names = prepare(tmp_path, f"{RETRIEVAL_ONLY}grid: {{strategies: [{arm}]}}")
    outcome = maskmill("train", results / "runs" / names[0], "--accelerator=cpu")
    assert outcome.code == (2 if told else 0)
    assert (told or "") in outcome.err
    assert (results / "runs" / names[0] / "result.json").exists() == (not told)


def test_a_run_trains_with_the_code_that_named_it(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    study = "grid: {strategies: [mine:nouns], rates: [1.0]}"
    run = copy_of(prepare(tmp_path, study), tmp_path / "copy")[0]
    (tmp_path / "mine.py").write_text(MODULE.replace("NOUN", "ADJ"))
    train(run)
    hidden = result(run)["training"]["word_classes"]
    assert {name for name, counts in hidden.items() if counts["selected"]} == {"NOUN"}
    assert hidden["NOUN"]["selected"] == hidden["NOUN"]["all"]


def test_a_strategy_shows_in_the_playground_and_in_the_mask_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MODULE)
    results, _ = prepare(tmp_path, STUDY)
    shown, _ = analysis.Playground(results=results).masks("a red ring", 0.15)["mine:colours"]
    assert shown == [("a", False), ("red", True), ("ring", False)]
    (tmp_path / "a.txt").write_text("a red ring\n")
    found = maskmill("mask", "a.txt", "--strategy=mine:colours", "--tokenizer=scenes", "--json")
    assert found.json["captions"][0]["selected"] == [False, True, False]


def test_a_module_that_cannot_be_imported_is_reported_when_the_study_is_read(tmp_path, capsys):
    plan_with(tmp_path, "import helpr\n" + MODULE)
    assert "No module named 'helpr'" in capsys.readouterr().err
