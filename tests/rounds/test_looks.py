"""`analysis.looks`: seeds are added only for open claims, and the verdicts keep their level."""

import math
import shutil

import numpy as np
import pytest
from helpers import ROOT, maskmill
from pretended import claims_of, finished, one_round, seeds_of, train
from runs import plan_of
from scipy import stats

from maskmill.analysis import Answers, deciding
from maskmill.analysis.claims.looks import look_at, settle
from maskmill.analysis.claims.own import own_questions
from maskmill.analysis.claims.verdicts import Result
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.statistics.comparison import Comparison
from maskmill.analysis.statistics.estimates import BOTH_NOISES, Estimate
from maskmill.api.console.messages import looked
from maskmill.core.errors import InputError, MaskmillError
from maskmill.planning.decisions import Family, PlannedClaim

GRID = """
tasks: {pairs: null, retrieval: null}
grid: {strategies: [uniform, span, pmi, whole_word, noun_verb], finetune_seeds: [0]}
"""
STUDY = f"""{GRID}
analysis:
  looks: [3, 5, 8]
  claims:
    clear: {{text: Span wins, a: {{strategy: span}}, b: {{strategy: uniform}}}}
    small: {{text: PMI wins, a: {{strategy: pmi}}, b: {{strategy: uniform}}, margin: 3}}
    noisy: {{text: Words win, a: {{strategy: whole_word}}, b: {{strategy: uniform}}}}
"""
RECORD = ROOT / "results/reference/flickr8k-findings"


def truth(arm, run):
    return 50 + {"span": 25, "whole_word": 3 * (-1) ** run.parent.seed}.get(arm, 0)


def verdicts(plan):
    return {
        name: (row["verdict"], row["looks"][-1]["seeds"], row["exploratory"])
        for name, row in claims_of(plan).items()
    }


VERDICTS = {
    "clear": ("supported", 3, False),
    "small": ("negligible", 5, False),
    "noisy": ("inconclusive", 8, False),
}


@pytest.fixture(scope="module")
def settled(tmp_path_factory):
    return finished(tmp_path_factory.mktemp("looks"), STUDY, truth)


@pytest.fixture
def copied(settled, tmp_path):
    shutil.copytree(settled.paths.results, tmp_path / "results")
    return tmp_path


def test_seeds_are_added_only_for_the_arms_of_open_claims(settled):
    assert verdicts(settled) == VERDICTS
    counts = {"uniform": 8, "span": 3, "pmi": 5, "whole_word": 8, "noun_verb": 3}
    assert seeds_of(settled) == {arm: set(range(count)) for arm, count in counts.items()}
    assert len(list(settled.paths.runs.glob("*/outcomes-test.parquet"))) == sum(counts.values())


def test_a_look_takes_its_first_seeds_and_spends_its_share(settled):
    measured = Measurements.read(settled.out)
    first = measured.only([0, 1, 2], [("span", 0.15, "questions"), ("uniform", 0.15, "questions")])
    found = first.compare({"strategy": "span"}, {"strategy": "uniform"}).estimate
    row = claims_of(settled)["clear"]
    half_width = stats.t.isf(0.025 * 3 / 16, found.df) * found.se
    assert (row["estimate"], row["high"]) == pytest.approx((found.value, found.value + half_width))
    assert row["p"] == pytest.approx(3 * found.p * 16 / 3)
    assert "99.1% interval" in row["sentence"]
    answers = Answers(settled.table())
    assert {row["verdict"] for row in answers.arms + answers.findings} <= {
        "estimate",
        "not testable",
    }


def test_a_look_is_not_taken_again_when_its_runs_change(copied):
    for run in copied.glob("results/runs/span_matched-*"):
        shutil.rmtree(run)
    plan = finished(copied, STUDY, lambda *_: 50)
    assert verdicts(plan) == VERDICTS
    assert "its runs have changed since the look" in claims_of(plan)["clear"]["sentence"]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("text: Span wins", "text: Spans are best", {}),
        ("[3, 5, 8]", "[3, 5, 8, 9]", {"noisy": ("inconclusive", 9, True)}),
        ("margin: 3", "margin: 30", {"small": ("negligible", 3, True)}),
        ("finetune_seeds: [0]", "finetune_seeds: [0], rates: [0.15, 0.6]", {}),
        ("{strategy: whole_word}", "{strategy: noun_verb}", {"noisy": ("inconclusive", 8, True)}),
        (
            "finetune_seeds: [0]",
            "finetune_seeds: [0], pretrain_seeds: [0, 1, 2, 3, 4, 6, 8, 10]",
            {"noisy": ("inconclusive", 8, True)},
        ),
    ],
)
def test_an_edit_after_a_look_marks_only_the_claims_that_it_changes(copied, old, new, changed):
    plan = finished(copied, STUDY.replace(old, new), truth)
    assert verdicts(plan) == VERDICTS | changed
    assert sum("after the fact" in line for line in looked(plan)) == len(changed)
    assert not plan_of(copied, STUDY).rounds.is_pending


def test_new_settings_after_a_look_are_exploratory_and_so_is_dropping_the_looks(copied):
    one_round(copied, STUDY + "pretrain: {lr: 0.1}", truth)
    planned = plan_of(copied, STUDY + "pretrain: {lr: 0.1}").rounds.planned
    assert {claim.exploratory for _, claim in planned.values()} == {
        "it was added or changed after this study's first score"
    }
    plain = finished(copied, STUDY.replace("looks: [3, 5, 8]", ""), truth)
    assert all(row["exploratory"] for row in claims_of(plain).values())


def test_a_removed_claim_still_counts_in_its_family(settled, tmp_path):
    one_round(tmp_path, STUDY, truth)
    plan = finished(tmp_path, STUDY.rpartition("    noisy")[0], truth)
    assert claims_of(plan)["small"]["p"] == claims_of(settled)["small"]["p"]
    assert "claim noisy was inconclusive at 3 seeds" in (plan.out / "study.json").read_text()


@pytest.mark.parametrize(("splits", "is_exploratory"), [("dev", False), ("dev, test", True)])
def test_a_claim_on_a_model_that_was_scored_on_test_is_exploratory(
    tmp_path, splits, is_exploratory
):
    text = f"tasks: {{questions: {{splits: [{splits}]}}}}\ngrid: {{strategies: [span]}}"
    train(plan_of(tmp_path, text), truth)
    plan = plan_of(tmp_path, STUDY)
    deciding.store_plan(plan)
    marked = {name for name, (_, claim) in plan.rounds.planned.items() if claim.exploratory}
    assert marked == ({"clear"} if is_exploratory else set())


def test_a_plan_may_be_edited_until_its_first_score(tmp_path):
    deciding.store_plan(plan_of(tmp_path, STUDY.replace("margin: 3", "margin: 1")))
    plan = plan_of(tmp_path, STUDY)
    deciding.store_plan(plan)
    train(plan, truth, plan.runs[:4])  # It is killed here.
    with pytest.raises(MaskmillError, match="cannot be decided"):
        deciding.decide(plan)
    assert verdicts(finished(tmp_path, STUDY, truth)) == VERDICTS


def test_a_plan_outlasts_an_edit_that_is_undone_before_its_first_look(tmp_path):
    plan = plan_of(tmp_path, STUDY)
    deciding.store_plan(plan)
    train(plan, truth)
    deciding.store_plan(
        plan_of(
            tmp_path,
            STUDY.replace("  looks", "  margin: 2\n  looks").replace("margin: 3", "margin: 4"),
        )
    )
    assert verdicts(finished(tmp_path, STUDY, truth)) == VERDICTS


def test_new_settings_between_the_first_score_and_the_first_look_are_exploratory(tmp_path):
    plan = plan_of(tmp_path, STUDY)
    deciding.store_plan(plan)
    train(plan, truth)
    plan = plan_of(tmp_path, STUDY + "pretrain: {lr: 0.1}")
    deciding.store_plan(plan)
    assert [bool(claim.exploratory) for _, claim in plan.rounds.planned.values()] == 3 * [True]


def test_without_looks_only_a_claim_that_follows_its_scores_is_exploratory(tmp_path):
    def marked(text):
        claims = claims_of(finished(tmp_path, text, truth))
        return {name for name, row in claims.items() if row["exploratory"]}

    plain = STUDY.replace("looks: [3, 5, 8]", "margin: 1")
    first = plain.rpartition("    noisy")[0]
    assert marked(first) == set()
    (tmp_path / "results/study/rounds.json").unlink()  # as an earlier release left the study
    assert marked(first) == set()
    assert marked(plain.replace("margin: 1", "margin: 2").replace("clear", "renamed")) == {"noisy"}
    assert marked(plain.replace("margin: 3", "expect: lower")) == {"small", "noisy"}
    assert marked(plain) == {"noisy"}


def test_another_margin_in_a_notebook_does_not_reword_a_stored_verdict(copied):
    plan = finished(copied, STUDY.replace(", margin: 3", "") + "  margin: 3", truth)
    assert Answers(plan.table(), margin=0.1).claims == Answers(plan.table()).claims


def test_a_claim_on_one_recall_is_another_test_than_one_on_their_mean(tmp_path):
    text = STUDY.replace("retrieval: null", "questions: null")
    text = text.replace("{strategy: whole_word}", "{strategy: span}, metric: image_r1")
    assert len(deciding.claims_as_planned(plan_of(tmp_path, text))) == 3


def test_a_budget_leaves_the_open_claims_inconclusive_until_it_is_raised(tmp_path):
    def within(hours):
        return f"{STUDY}budget: {{gpu_hours: {hours}}}"

    one_round(tmp_path, within(41), truth)  # 30 hours, and the next look takes 12
    plan = plan_of(tmp_path, within(41))
    assert plan.rounds.could_stop
    assert deciding.falls_short(plan)
    assert not deciding.falls_short(plan_of(tmp_path, within(43)))
    deciding.stop_for_budget(plan)
    row = claims_of(finished(tmp_path, within(41), truth))["small"]
    assert (row["verdict"], len(row["looks"])) == ("inconclusive", 1)
    assert "The budget ended it at 3 seeds" in row["sentence"]
    assert verdicts(finished(tmp_path, within(100), truth)) == VERDICTS


def test_a_record_keeps_the_looks(copied):
    text = STUDY + "record: kept"
    file = plan_of(copied, text).file
    assert maskmill("record", file, "--results", copied / "results").code == 0
    shutil.rmtree(copied / "results")
    assert plan_of(copied, text).to_do() == []
    assert verdicts(finished(copied, text, None)) == VERDICTS


def test_a_damaged_file_of_decisions_is_refused(copied):
    path = copied / "results/study/rounds.json"
    path.write_text(path.read_text().replace('"supported"', '"proved"'))
    with pytest.raises(InputError, match=r"rounds\.json: it has been edited or damaged"):
        plan_of(copied, STUDY)


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("[3, 5, 8]", "[2, 5]", r"looks\[0\]: 2 is not valid"),
        ("[3, 5, 8]", "[5, 3]", r"Write \[3, 5\]"),
        (STUDY[STUDY.index("  claims") :], "", "nothing to judge"),
        ("seeds: [0]", "seeds: [0], exclude: [{pretrain_seed: 0}]", "looks chooses the"),
        ("analysis:", "tune: {over: {pretrain.lr: [1.0]}, seeds: [7]}\nanalysis:", "the seed 7"),
        (
            "pairs: null, ",
            "",
            r"line \d+: analysis.claims.clear.task: .*several tasks: pairs, questions",
        ),
        ("pairs: null, ", "pairs: null, questions: {splits: [dev, test]}, ", "clear.split: "),
        ("margin: 3", "metric: image_r1", "small: no look could judge this"),
        ("{strategy: whole_word}", "{strategy: span}", "noisy: it makes the same test as clear"),
    ],
)
def test_faulty_looks_are_refused_before_any_run(tmp_path, old, new, told):
    with pytest.raises(InputError, match=told):
        deciding.claims_as_planned(plan_of(tmp_path, STUDY.replace(old, new)))


def test_plan_gives_the_least_and_the_most_and_each_claim_s_power(settled, tmp_path):
    tune = "tune: {over: {pretrain.steps: [40, 4, 8]}}"
    file = plan_of(tmp_path, STUDY + tune).file
    options = ("--results", tmp_path / "results", "--pilot", settled.out, "--json")
    found = maskmill("plan", file, *options).json
    assert found["least"]["runs"] == 2 * (15 + 15)
    assert found["most"]["runs"] == 2 * (15 + 4 * 8 + 3)
    assert found["most"]["eflop"] > 100 / 60 * found["least"]["eflop"]
    power = {row["id"]: row for row in found["power"]}
    assert [row["can_settle"] for row in power.values()] == [True, True, False]
    assert power["noisy"]["level"] == pytest.approx(0.05 * 8 / 16 / 3)


def test_the_moderated_variance_agrees_with_an_independent_fit_of_the_record():
    measured = Measurements.read(RECORD)
    measured.study["analysis"]["variance"] = "moderated"
    found = {each.id: each.result for each in own_questions(measured, "claims", 1.5)}
    # The intervals are from a fit of score = config + seed, written without maskmill's code.
    expected = {
        "Q1_rise": (9.29, 16.0),
        "Q6_edits": (-5.52, -2.25),
        "Q4": (0.9, 4.06),
        "Q7": (-2.03, 0.17),
    }
    for name, ends in expected.items():
        assert (found[name].low, found[name].high) == pytest.approx(ends, abs=0.02), name


def simulate(random, effects, looks, margin, seed_sd=1.0):
    """Run a family of claims with these true effects, whose noise is like the record's."""
    asked = {"margin": margin}
    claims = [
        PlannedClaim(name=str(n), asked=asked, configs=[], splits=[], runs=[])
        for n in range(len(effects))
    ]
    family = Family(name="", stored="", looks=looks, configs=[], claims=claims)
    values = [random.normal(random.normal(true, 0.15), seed_sd, looks[-1]) for true in effects]
    for n in looks:
        judged = []
        for claim, by_seed in zip(family.claims, values, strict=True):
            if not claim.is_settled:
                variance = by_seed[:n].var(ddof=1) / n
                parts = (variance, n - 1, 0.7**2 / n, 0.15**2, 1000)
                found = Estimate(by_seed[:n].mean(), BOTH_NOISES, n, n, True, *parts)
                result = Result.of(Comparison(found, {}, ((("arm", 0.15, "task", "test"), 1),)))
                claim.looks.append(look_at(result, asked, n, looks))
                judged.append(claim)
        settle(family, judged)
    return [claim.looks[-1] for claim in family.claims]


def is_false(verdict, true, margin):
    wrong = {"supported": true <= 0, "contradicted": true >= 0, "negligible": abs(true) >= margin}
    return wrong.get(verdict, False)


@pytest.mark.parametrize(
    ("effects", "margin", "studies"), [([0], 0.1, 1500), ([0, 0, 0, 1.5, 9], 1.5, 400)]
)
def test_false_verdicts_stay_within_five_percent_of_families(effects, margin, studies):
    random = np.random.default_rng(0)
    errors = 0
    for _ in range(studies):
        ends = zip(simulate(random, effects, [3, 5, 8, 12], margin), effects, strict=True)
        errors += any(is_false(look.verdict, true, margin) for look, true in ends)
    assert 0 < errors < 0.05 * studies + math.sqrt(0.05 * studies)


def test_a_clear_effect_takes_far_fewer_seeds_than_the_last_look():
    random = np.random.default_rng(0)
    ends = [simulate(random, [2.4], [3, 5, 8, 12, 20], 0.5)[0] for _ in range(200)]
    assert {look.verdict for look in ends} == {"supported"}
    assert np.mean([look.seeds for look in ends]) < 7.5
