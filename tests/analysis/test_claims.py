import planted
import pytest

from maskmill import analysis
from maskmill.analysis.claims.asking import ask
from maskmill.analysis.claims.masking import CLAIMS


def verdicts(rows):
    found = {}
    for row in rows.itertuples():
        found.setdefault(row.verdict, []).append(int(row.id[1:]))
    return found


def test_the_published_tables():
    rows = analysis.published_claims().set_index("id", drop=False)
    assert verdicts(rows) == {
        "supported": [1, 6, 7, 12, 16, 17],
        "contradicted": [2, 3, 8, 9, 13],
        "inconclusive": [10, 11, 14],
        "not testable": [4, 5, 15, 18],
    }
    assert "flickr30k (published) text R@1, noun_verb (-1.80)" in rows.loc["M1", "numbers"]
    assert rows.loc["M10", "on_means"] == "holds"
    for reading, alone, corrected in (("se", 14, 3), ("sd", 20, 4)):
        told = analysis.published_claims(reading).set_index("id").loc["M3", "numbers"]
        assert f"Shown true: {corrected};" in told
        assert f"{alone} are significant before" in told
    assert 2 in verdicts(analysis.published_claims("sd"))["supported"]


def test_planted_effects_are_recovered_and_their_opposites_refused():
    rows = analysis.judge_claims(planted.grid(planted.story, sd=0.01))
    assert verdicts(rows) == {
        "supported": [1, 2, 3, 4, 5, 8, 10, 11, 12, 13, 14, 16, 17],
        "contradicted": [6, 7, 9, 15],
        "not testable": [18],
    }
    assert not rows["analogue"].any()
    turned = verdicts(analysis.judge_claims(planted.grid(lambda *c: -planted.story(*c), sd=0.01)))
    assert {1, 2, 3, 4, 10, 12, 13, 14, 16} <= set(turned["contradicted"])


def test_strategies_that_draw_together():
    def truth(strategy, rate, *_):
        return planted.STRATEGIES.index(strategy) * (rate < 0.5)

    assert 15 in verdicts(analysis.judge_claims(planted.grid(truth)))["supported"]


def test_other_tasks_give_analogues_and_another_focus_its_own_verdicts():
    scores = planted.grid(planted.story, sd=0.01).replace({"flickr30k": "mine", "uniform": "ours"})
    rows = analysis.judge_claims(scores, focus="ours")
    assert rows[~rows["analogue"]]["id"].tolist() == ["M6", "M7", "M8", "M9", "M18"]
    assert {10, 14} <= set(verdicts(rows)["supported"])
    assert {8, 10, 14} <= set(verdicts(analysis.judge_claims(scores))["not testable"])


def test_one_seed_or_a_hole_supports_nothing_that_needs_it():
    scores = planted.grid(planted.story)
    alone = verdicts(analysis.judge_claims(scores[scores["finetune_seed"] == 0]))
    assert set(alone) == {"inconclusive", "not testable"}
    holed = analysis.judge_claims(scores.query("not (strategy == 'pmi' and task == 'vqa')"))
    assert {1, 10, 14} <= set(verdicts(holed)["not testable"])
    assert 16 in verdicts(holed)["supported"]


def test_the_seeds_that_an_open_claim_needs_settle_it():
    def truth(_, rate, *__):
        return 1.0 * (rate == 0.6)

    options = {"sd": 1, "measures": planted.MEASURES[:1], "rates": (0.15, 0.6)}
    rows = analysis.judge_claims(planted.grid(truth, finetunes=12, **options)).set_index("id")
    assert rows.loc["M3", "verdict"] == "inconclusive"
    seeds = int(rows.loc["M3", "seeds_needed"].removeprefix("about "))
    more = analysis.judge_claims(planted.grid(truth, 1, finetunes=seeds, **options))
    assert (seeds > 12, 3 in verdicts(more)["supported"]) == (True, True)


def but(odd, change):
    """A strong effect for every claim, with the `odd` strategy's gain changed."""

    def truth(strategy, rate, task, _):
        gain = 9 + 9 * (strategy == "uniform" and task == "vqa")
        return (change(gain, task) if strategy == odd else gain) * (rate == 0.6)

    return truth


JUST_FALSE = {
    "nothing": (lambda *_: 0, "M1 M2 M3 M4 M5 M10 M12 M13 M14 M15 M16 M17"),
    "one cell does not gain": (but("pmi", lambda g, t: g * (t == "vqa")), "M1 M2 M3 M16 M17"),
    "a rival is level": (but("pmi", lambda g, t: 18 if t == "vqa" else g), "M10"),
    "a rival is at the margin": (but("pmi", lambda g, t: g + 0.5), "M11"),
    "the focus is at the margin": (but("uniform", lambda g, t: g + 0.5), "M11"),
    "the spread is the same": (lambda s, *_: planted.STRATEGIES.index(s), "M15"),
    "at the edge of near": (lambda s, r, *_: (2.4 if s == "uniform" else 1) * (r == 0.6), "M6"),
}


@pytest.mark.parametrize("pretraining", [(1, 0), (3, 0.05)], ids=["finetuning", "both noises"])
@pytest.mark.parametrize(("truth", "ids"), JUST_FALSE.values(), ids=JUST_FALSE)
def test_a_claim_that_is_just_false_is_seldom_supported(truth, ids, pretraining):
    """With the fewest measures, where Holm's correction helps least."""
    measures = [("vqa", "accuracy"), ("coco", "image_r1"), ("coco", "image_r5")]
    claims, studies = [claim for claim in CLAIMS if claim.id in ids.split()], 100
    supported = dict.fromkeys(ids.split(), 0)
    for seed in range(studies):
        question = ask(planted.grid(truth, seed, 0.05, pretraining, measures, (0.15, 0.6, 0.75)))
        for claim in claims:
            supported[claim.id] += claim.test(question).verdict() == "supported"
    # At a true rate of 5%, over 10 of 100 has a chance of 1%.
    assert max(supported.values()) <= 10, supported
