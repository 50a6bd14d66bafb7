"""The verdicts on the masking paper's claims, for its own tables and for planted effects."""

import planted
import pytest

from maskmill import analysis
from maskmill.analysis.claims.asking import ask
from maskmill.analysis.claims.masking import CLAIMS


def verdicts(rows):
    """Map each verdict to the numbers of the claims that got it."""
    found = {}
    for row in rows.itertuples():
        found.setdefault(row.verdict, []).append(int(row.id[1:]))
    return found


def test_the_published_tables_get_the_known_verdicts():
    rows = analysis.published_claims().set_index("id", drop=False)
    assert verdicts(rows) == {
        "supported": [1, 6, 7, 12, 16, 17],
        "contradicted": [2, 3, 8, 9, 13],
        "inconclusive": [10, 11, 14],
        "not testable": [4, 5, 15, 18],
    }
    assert "flickr30k (published) text R@1, noun_verb (-1.80)" in rows.loc["M1", "numbers"]
    assert rows.loc["M10", "on_means"] == "holds"
    for reading, uncorrected, corrected in (("se", 14, 3), ("sd", 20, 4)):
        numbers = analysis.published_claims(reading).set_index("id").loc["M3", "numbers"]
        assert f"Shown true: {corrected};" in numbers
        assert f"{uncorrected} are significant before" in numbers
    assert 2 in verdicts(analysis.published_claims("sd"))["supported"]


def test_planted_effects_are_recovered_and_their_opposites_refused():
    rows = analysis.judge_claims(planted.grid(planted.story, sd=0.01))
    assert verdicts(rows) == {
        "supported": [1, 2, 3, 4, 5, 8, 10, 11, 12, 13, 14, 16, 17],
        "contradicted": [6, 7, 9, 15],
        "not testable": [18],
    }
    assert not rows["analogue"].any()
    opposite_scores = planted.grid(lambda *cell: -planted.story(*cell), sd=0.01)
    opposite = verdicts(analysis.judge_claims(opposite_scores))
    assert {1, 2, 3, 4, 10, 12, 13, 14, 16} <= set(opposite["contradicted"])


def test_strategies_that_draw_together_support_m15():
    def truth(strategy, rate, *_):
        return planted.STRATEGIES.index(strategy) if rate < 0.5 else 0

    assert 15 in verdicts(analysis.judge_claims(planted.grid(truth)))["supported"]


def test_other_tasks_give_analogues_and_another_focus_its_own_verdicts():
    scores = planted.grid(planted.story, sd=0.01).replace({"flickr30k": "mine", "uniform": "ours"})
    rows = analysis.judge_claims(scores, focus="ours")
    assert rows[~rows["analogue"]]["id"].tolist() == ["M6", "M7", "M8", "M9", "M18"]
    assert {10, 14} <= set(verdicts(rows)["supported"])
    assert {8, 10, 14} <= set(verdicts(analysis.judge_claims(scores))["not testable"])


def test_one_seed_or_a_missing_cell_supports_nothing_that_needs_it():
    scores = planted.grid(planted.story)
    one_seed = verdicts(analysis.judge_claims(scores[scores["finetune_seed"] == 0]))
    assert set(one_seed) == {"inconclusive", "not testable"}
    incomplete = analysis.judge_claims(scores.query("not (strategy == 'pmi' and task == 'vqa')"))
    assert {1, 10, 14} <= set(verdicts(incomplete)["not testable"])
    assert 16 in verdicts(incomplete)["supported"]


def test_the_seeds_that_an_open_claim_needs_settle_it():
    def truth(_, rate, *__):
        return 1.0 if rate == 0.6 else 0.0

    options = {"sd": 1, "measures": planted.MEASURES[:1], "rates": (0.15, 0.6)}
    rows = analysis.judge_claims(planted.grid(truth, finetunes=12, **options)).set_index("id")
    assert rows.loc["M3", "verdict"] == "inconclusive"
    seeds = int(rows.loc["M3", "seeds_needed"].removeprefix("about "))
    more = analysis.judge_claims(planted.grid(truth, 1, finetunes=seeds, **options))
    assert seeds > 12
    assert 3 in verdicts(more)["supported"]


def strong_gains_except(odd_strategy, change):
    """Return true scores with large gains. `change(gain, task)` alters one strategy's gain."""

    def truth(strategy, rate, task, _):
        if rate != 0.6:
            return 0
        gain = 18 if strategy == "uniform" and task == "vqa" else 9
        return change(gain, task) if strategy == odd_strategy else gain

    return truth


def at_the_edge_of_m6(strategy, rate, *_):
    """Uniform gains 2.4, which is the stated 1.6 plus its tolerance of 0.8."""
    if rate != 0.6:
        return 0
    return 2.4 if strategy == "uniform" else 1


# Each case has true scores, and the claims that those scores make barely false.
JUST_FALSE = {
    "nothing": (lambda *_: 0, "M1 M2 M3 M4 M5 M10 M12 M13 M14 M15 M16 M17"),
    "one cell does not gain": (
        strong_gains_except("pmi", lambda gain, task: gain if task == "vqa" else 0),
        "M1 M2 M3 M16 M17",
    ),
    "a rival is level": (
        strong_gains_except("pmi", lambda gain, task: 18 if task == "vqa" else gain),
        "M10",
    ),
    "a rival is at the margin": (strong_gains_except("pmi", lambda gain, _: gain + 0.5), "M11"),
    "the focus is at the margin": (
        strong_gains_except("uniform", lambda gain, _: gain + 0.5),
        "M11",
    ),
    "the spread is the same": (lambda strategy, *_: planted.STRATEGIES.index(strategy), "M15"),
    "at the edge of near": (at_the_edge_of_m6, "M6"),
}


@pytest.mark.parametrize("pretraining", [(1, 0), (3, 0.05)], ids=["finetuning", "both noises"])
@pytest.mark.parametrize(("truth", "ids"), JUST_FALSE.values(), ids=JUST_FALSE)
def test_a_claim_that_is_just_false_is_seldom_supported(truth, ids, pretraining):
    """The grid has few measures, because that is where Holm's correction helps least."""
    measures = [("vqa", "accuracy"), ("coco", "image_r1"), ("coco", "image_r5")]
    claims = [claim for claim in CLAIMS if claim.id in ids.split()]
    supported = dict.fromkeys(ids.split(), 0)
    for seed in range(100):
        question = ask(planted.grid(truth, seed, 0.05, pretraining, measures, (0.15, 0.6, 0.75)))
        for claim in claims:
            supported[claim.id] += claim.test(question).verdict() == "supported"
    # At a true rate of 5%, over 10 of 100 has a chance of 1%.
    assert max(supported.values()) <= 10, supported
