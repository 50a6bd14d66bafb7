"""The paper's three findings, and the user's own questions."""

import json

import numpy as np
import pandas as pd
import planted
import pytest
from helpers import ROOT, STUDIES, maskmill, write_study
from outcomes import grid_of, simulated
from statsmodels.stats.multitest import multipletests

from maskmill import analysis
from maskmill.analysis.claims.findings import paper_findings
from maskmill.analysis.claims.verdicts import judge
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.report import analyse
from maskmill.analysis.scores import DEFAULT_SETTINGS
from maskmill.core.errors import InputError
from maskmill.study.loading import load_study

FIVE = planted.STRATEGIES


def drawing_together(strategy, rate, task="", metric=""):
    """Return true scores that gain 3 on average, and whose spread falls from 1.58 to 0."""
    return 3 if rate == 0.6 else FIVE.index(strategy) - 2


def grid(truth, seed=0, seeds=3, noise=0.1, measures=planted.MEASURES, **options):
    options = {"rates": (0.15, 0.6), "finetunes": 1, "sd": 0} | options
    return planted.grid(truth, seed, pretraining=(seeds, noise), measures=measures, **options)


def findings(table, **options):
    return {
        row["id"]: row
        for row in judge(paper_findings(Measurements(table), **DEFAULT_SETTINGS | options))
    }


def verdicts(found):
    return [row["verdict"] for row in found.values()]


def test_planted_findings_are_supported_with_an_estimate_for_each_task():
    def truth(strategy, rate, task, metric):
        return drawing_together(strategy, rate) * (2 if task == "vqa" else 1)

    found = findings(grid(truth))
    assert verdicts(found) == ["supported"] * 3
    assert not found["F1"]["analogue"]
    for name, size in (("F1", 3), ("F2", 0), ("F3", 2.5**0.5)):
        assert found[name]["low"] < 1.25 * size < found[name]["high"]
        by_task = {each["task"]: each["estimate"] for each in found[name]["tasks"]}
        expected = {"vqa": 2 * size, "nlvr2": size, "flickr30k": size, "coco": size}
        assert by_task == pytest.approx(expected, abs=0.2)
        assert found[name]["estimate"] == pytest.approx(np.mean(list(by_task.values())))


def test_the_opposites_of_the_findings_are_contradicted():
    def truth(strategy, rate, *_):
        return FIVE.index(strategy) - 5 if rate == 0.6 else 0

    found = findings(grid(truth))
    assert verdicts(found) == ["contradicted"] * 3
    assert found["F1"]["sentence"].startswith("Masking 60% is worse than masking 15%: ")


def test_the_three_findings_are_corrected_as_one_family():
    table = grid(lambda *_: 0, noise=0.3, measures=planted.MEASURES[:1])
    null = analysis.compare(table, {"rate": 0.6}, {"rate": 0.15})
    table.loc[table["rate"] == 0.6, "value"] -= null.low - 0.01  # just significant, alone
    alone = analysis.compare(table, {"rate": 0.6}, {"rate": 0.15})
    found = findings(table)
    assert 0.05 / 2 < alone.p < 0.05
    assert found["F1"]["p"] > 0.05
    assert found["F1"]["verdict"] == "inconclusive"


def test_seed_noise_is_taken_out_of_the_spread():
    """The strategies are level at both rates, and their runs are noisier at the low one."""
    table = grid(lambda *_: 0, noise=1, measures=planted.MEASURES[:1])
    low = table["rate"] == 0.15
    table.loc[low, "value"] = 50 + 4 * (table["value"][low] - 50)
    spreads = table.groupby(["rate", "strategy"])["value"].mean().groupby("rate").std()
    found = findings(table)["F3"]
    assert found["estimate"] < spreads[0.15] - spreads[0.6] - 0.5
    assert found["verdict"] == "inconclusive"


STEADY_SPREAD = dict(zip(FIVE, (-0.5, -2, -1, 1, 2), strict=True))
NULLS = {
    "all level": lambda strategy, rate: 0,
    "a steady spread, and uniform at the margin": lambda strategy, rate: STEADY_SPREAD[strategy],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NULLS)
def test_a_null_effect_is_seldom_supported(name):
    random = np.random.default_rng(0)
    means = grid_of(NULLS[name], FIVE)
    studies = [findings(simulated(random, means, 3, 40, 0.7, 3, queries=1)) for _ in range(100)]
    null = ("F1", "F3") if name == "all level" else ("F1", "F2", "F3")
    false_positives = []
    for study in studies:
        false_positives.append(any(study[key]["verdict"] == "supported" for key in null))
    assert np.mean(false_positives) <= 0.05
    assert np.mean([study["F3"]["low"] <= 0 <= study["F3"]["high"] for study in studies]) >= 0.92


@pytest.mark.parametrize("seeds", [1, 2])
def test_with_few_pretraining_seeds_every_verdict_is_limited_to_these_models(seeds):
    table = grid(drawing_together, seeds=seeds, noise=0, sd=0.05, finetunes=3)
    for row in findings(table).values():
        assert row["verdict"] == "supported"
        assert row["sentence"].startswith("For these pretrained models only, ")
    assert {row["scope"] for row in findings(grid(drawing_together)).values()} == {""}


def test_other_rates_do_not_stand_in_for_those_that_were_asked():
    found = findings(grid(planted.story, rates=(0.3, 0.75)))
    assert verdicts(found) == ["not testable"] * 3
    assert "`analysis.low` and `analysis.high`" in found["F1"]["sentence"]


def test_a_finding_that_lacks_runs_is_not_testable():
    table = grid(drawing_together)
    assert verdicts(findings(table.query("strategy == 'uniform'")))[1:] == ["not testable"] * 2
    assert verdicts(findings(table.query("rate == 0.6"))) == [
        "not testable",
        "supported",
        "not testable",
    ]
    incomplete = findings(table.query("strategy != 'pmi' or rate != 0.15 or task != 'vqa'"))
    assert "Left out, as a side lacks runs: strategy pmi." in incomplete["F1"]["notes"]


def test_splits_variants_and_vilem_stay_out_of_the_findings():
    table = grid(drawing_together, measures=planted.MEASURES[:1])
    uniform = table.query("strategy == 'uniform'").assign(value=lambda rows: 90 * rows["rate"])
    others = [uniform.assign(strategy=name) for name in ("uniform+deep", "vilem", "span_matched")]
    mixed = findings(
        pd.concat([table.assign(split="dev", value=table["value"] * 2), table, *others])
    )
    for name, row in findings(table).items():
        assert mixed[name]["estimate"] == pytest.approx(row["estimate"])
    assert [each["split"] for each in mixed["F1"]["tasks"]] == ["dev", "test"]


def test_the_record_states_its_pooled_gain_as_chosen_after_the_fact(tmp_path, monkeypatch):
    monkeypatch.setattr(analyse, "build_report", lambda notebooks, out: out / "report.html")
    scores = ROOT / "results/reference/flickr8k/scores.csv"
    first, *others = maskmill("analyze", scores, "--out", tmp_path, "--json").json["findings"]
    assert [row["id"] for row in (first, *others)] == ["F1", "F2", "F3"]
    assert first["sentence"] == (
        "Masking 60% beats masking 15%: the difference is +1.98 points "
        "(95% interval +1.61 to +2.35), but the sides differ in real masking rate (62.9% against "
        "19.6%), and this test was chosen after the fact."
    )
    assert any("leaves out the choice of test images" in note for note in first["notes"])


def test_the_command_judges_by_the_margin_that_the_study_planned(tmp_path, monkeypatch):
    monkeypatch.setattr(analyse, "build_report", lambda notebooks, out: out / "report.html")
    study = tmp_path / "study"
    study.mkdir()
    table = pd.read_csv(ROOT / "results/reference/flickr8k/scores.csv")
    assert answers_of(study, table, analysis={"margin": 5}).findings[1]["verdict"] == "supported"

    def verdict_on_f2(*options):
        command = ("analyze", study / "scores.csv", "--out", tmp_path / "out", "--json")
        return maskmill(*command, *options).json["findings"][1]["verdict"]

    assert verdict_on_f2() == "supported"
    assert verdict_on_f2("--margin", "0.5") == "inconclusive"


def test_the_command_compares_the_strategy_and_rates_that_the_study_chose(tmp_path, monkeypatch):
    monkeypatch.setattr(analyse, "build_report", lambda notebooks, out: out / "report.html")
    study = tmp_path / "study"
    study.mkdir()
    table = pd.read_csv(ROOT / "results/reference/flickr8k/scores.csv")
    usual = answers_of(study, table).findings
    chosen = {"focus": "span", "low": 0.3, "high": 0.75}
    table["rate"] = table["rate"].replace({0.15: 0.3, 0.3: 0.2, 0.6: 0.75, 0.75: 0.9})
    own = answers_of(study, table, analysis=chosen).findings
    assert own[0]["estimate"] == pytest.approx(usual[0]["estimate"])
    assert "span" in own[1]["sentence"].lower()

    command = ("analyze", study / "scores.csv", "--out", tmp_path / "out", "--json")
    summary = maskmill(*command).json
    assert (summary["low"], summary["high"]) == (0.3, 0.75)
    assert [row["sentence"] for row in summary["findings"]] == [row["sentence"] for row in own]
    assert maskmill(*command, "--low", "0.45").json["low"] == 0.45


def answers_of(folder, table, **study):
    table.assign(run="any").to_csv(folder / "scores.csv", index=False)
    stamp = {"format": "maskmill.manifest", "version": 1}
    (folder / "study.json").write_text(json.dumps(stamp | study))
    analysis.use_labels(folder / "scores.csv")
    return analysis.Answers(folder / "scores.csv")


def test_each_new_arm_is_compared_with_its_reference(tmp_path):
    table = grid(
        lambda strategy, rate, *_: FIVE.index(strategy) * rate, measures=planted.MEASURES[:1]
    )
    table = table.replace({"whole_word": "mine:a", "noun_verb": "mine:a+deep", "span": "no_mlm"})
    table = table.query("strategy != 'no_mlm' or rate == 0.6")
    table.loc[table["strategy"] == "no_mlm", "rate"] = 0
    answers = answers_of(tmp_path, table, labels={"mine:a": "<i>Mine</i>", "deep": "4 layers"})
    references = {row["arm"]: row["reference"] for row in answers.arms}
    assert references == {
        "mine:a": "uniform",
        "mine:a+deep": "mine:a",
        "no_mlm": "uniform",
        "pmi": "uniform",
    }
    first = answers.leading[0]
    assert first["estimate"] == pytest.approx((0.15 + 0.6) / 2, abs=0.1)
    assert first["where"].startswith("It does best on masking 60%")
    assert "&lt;i&gt;Mine&lt;/i&gt; + 4 layers is better than" in answers.html(answers.leading)


@pytest.mark.parametrize(
    ("asked", "verdict"),
    [
        ({}, "supported"),
        ({"expect": "lower"}, "contradicted"),
        ({"expect": "no_worse"}, "supported"),
        ({"expect": "equivalent"}, "contradicted"),
        ({"expect": "equivalent", "margin": 4}, "supported"),
        ({"expect": "equivalent", "by": 3}, "supported"),
        ({"by": 4}, "contradicted"),
        ({"split": ["dev"]}, "not testable"),
    ],
)
def test_the_claims_and_contrasts_of_a_study_are_judged(tmp_path, asked, verdict):
    sides = {"a": {"rate": [0.6]}, "b": {"rate": [0.15]}, "task": ["coco"]}
    own = {
        "claims": {"more": sides | {"text": "More helps."} | asked},
        "contrasts": {"gain": sides},
    }
    answers = answers_of(
        tmp_path,
        grid(drawing_together, measures=planted.MEASURES[-6:]),
        analysis=own | {"exploratory": ["gain"]},
    )
    claim, contrast = answers.leading
    assert claim["verdict"] == verdict
    assert contrast["sentence"].startswith("60% against 15%: ")
    assert contrast["sentence"].endswith("chosen after the fact.")
    assert contrast["estimate"] == pytest.approx(3, abs=0.1)


def test_a_claim_whose_runs_are_unfinished_counts_in_the_correction(tmp_path):
    table = grid(drawing_together, measures=planted.MEASURES[-6:])
    more = {"a": {"rate": [0.6]}, "b": {"rate": [0.15]}, "task": ["coco"]}
    later = more | {"a": {"rate": [0.9]}}
    own = {
        "claims": {"more": more, "later": later},
    }
    claim, untested = answers_of(tmp_path, table, analysis=own).leading
    (alone,) = answers_of(tmp_path, table, analysis={"claims": {"more": more}}).leading
    assert untested["verdict"] == "not testable"
    assert claim["p"] / alone["p"] == pytest.approx(2)


def test_each_family_is_corrected_alone_and_a_contrast_gets_no_verdict(tmp_path):
    table = grid(drawing_together, noise=1, measures=planted.MEASURES[:1])

    def gain(strategy, **keys):
        return {"a": {"strategy": [strategy], "rate": [0.6]}, "b": {"rate": [0.15]}} | keys

    claims = {"a": gain("uniform"), "b": gain("whole_word"), "c": gain("span", family="other")}
    answers = answers_of(
        tmp_path, table, analysis={"claims": claims, "contrasts": {"d": gain("pmi")}}
    )
    alone = [analysis.compare(table, each["a"], each["b"]).p for each in claims.values()]
    expected = [*multipletests(alone[:2], method="holm")[1], alone[2]]
    assert [row["p"] for row in answers.claims] == pytest.approx(expected)
    assert (answers.contrasts[0]["verdict"], answers.contrasts[0]["p"]) == ("estimate", None)


def test_one_difference_never_gets_two_verdicts(tmp_path):
    table = grid(drawing_together, noise=1, measures=planted.MEASURES[:1])
    table = table.query("strategy in ('uniform', 'pmi')")
    backwards = {"a": {"rate": [0.15]}, "b": {"rate": [0.6]}, "expect": "lower"}
    later = {f"later{n}": backwards | {"b": {"rate": [0.9]}} for n in range(5)}
    answers = answers_of(tmp_path, table, analysis={"claims": {"less": backwards} | later})
    claim, finding = answers.claims[0], answers.findings[0]
    assert finding["p"] == claim["p"]
    assert (finding["verdict"], finding["family"]) == (claim["verdict"], "claims")
    assert [row["verdict"] for row in answers.arms] == ["estimate"]


@pytest.mark.parametrize("survivors", [2, 0])
def test_an_arm_that_diverged_gets_no_verdict(tmp_path, survivors):
    table = grid(drawing_together, measures=planted.MEASURES[:1])
    table = table.query("strategy != 'pmi' or pretrain_seed < @survivors")
    table = table.assign(status=np.where(table["strategy"] == "pmi", "diverged", ""))
    claims = {
        name: {"a": {"strategy": [name]}, "b": {"strategy": ["uniform"]}} for name in FIVE[-2:]
    }
    missing = [{"strategy": "pmi", "control": False, "diverged": True}]
    answers = answers_of(tmp_path, table, analysis={"claims": claims}, missing=missing)
    assert answers.claims[0]["verdict"] == "supported"
    for row in (answers.claims[1], *answers.findings):
        assert (row["verdict"], row["estimate"]) == ("not testable", None)
        assert row["sentence"].startswith("pmi diverged")
    if survivors:
        with pytest.raises(InputError, match="pmi diverged"):
            analysis.compare(table, {"rate": 0.6}, {"rate": 0.15})


def test_an_error_bar_is_that_of_the_finding_beside_it():
    record = ROOT / "results/reference/flickr8k-findings"
    scores = analysis.open_study(record).scores.query("strategy == 'span' and metric == 'text_r5'")
    (gain,) = analysis.rate_gain(scores, 0.15, 0.6).itertuples()
    outcomes = analysis.load_outcomes(record, "retrieval", "text_r5")
    found = analysis.compare(outcomes, {"strategy": "span", "rate": 0.6}, {"rate": 0.15})
    assert (gain.ci_low, gain.ci_high) == pytest.approx((found.low, found.high), abs=1e-4)
    assert gain.images == 1000


def test_a_study_chooses_its_headline_and_can_compare_two_gains(tmp_path):
    high, low = ({"strategy": ["uniform"], "rate": [rate]} for rate in (0.6, 0.15))
    contrast = {"a": high, "b": low, "minus": {"strategy": ["span"]}, "task": ["vqa"]}
    own = {"contrasts": {"more": contrast}, "headline": ["F1", "more"]}
    answers = answers_of(tmp_path, grid(planted.story), analysis=own)
    assert [row["id"] for row in answers.leading] == ["F1", "more"]
    assert [row["id"] for row in answers.others] == ["F2", "F3"]
    assert answers.contrasts[0]["estimate"] == pytest.approx(2.05, abs=0.1)
    assert "less the same with Span" in answers.contrasts[0]["sentence"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "analysis: {contrasts: {x: {a: {strategy: pim}, b: {rate: 0.15}}}}",
            "x.a.strategy: .*'pmi'",
        ),
        ("analysis: {contrasts: {x: {a: {rate: 0.15}, b: {rate: 0.15}}}}", "the same as `a`"),
        (
            "analysis: {contrasts: {x: {a: {rate: 0.15}, b: {rate: 0}, minus: {rate: 0}}}}",
            "x.minus: this gives no second difference",
        ),
        ("analysis: {headline: [F4]}", "F4 is no finding, contrast or claim"),
        (
            "analysis: {claims: {x: {a: {rate: 0.15}, b: {rate: 0}}}}",
            "x.text: this key is required",
        ),
        ("analysis: {contrasts: {x: {a: {rat: 1}, b: {}}}}", "Did you mean 'rate'"),
        ("analysis: {contrasts: {x: {a: {rate: 0}, b: {}, metric: R@1}}}", "R@1 is not a metric"),
        ("analysis: {exploratory: [F4]}", "F4 is no finding"),
        ("labels: {retreival: A}", "Did you mean 'retrieval'"),
        ("labels: {pmi: A, pairs: A}", "pmi has this label too"),
        ("tasks: {pairs: {metrics: [mrr]}}", "Name one as module:function"),
    ],
)
def test_a_faulty_question_is_refused_before_anything_is_trained(tmp_path, text, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        load_study(write_study(tmp_path, text), STUDIES)


def test_plan_warns_of_one_pretraining_seed_and_prices_three(tmp_path):
    def plan(text, *flags):
        return maskmill("plan", write_study(tmp_path, text), "--results", tmp_path, *flags)

    control = "grid: {shuffled_control: true, pretrain_seeds: [%s]}"
    one = plan(control % "4", "--json").json
    three = plan(control % "4, 5, 6", "--json").json
    assert one["with_three_seeds"]["runs"] == three["runs"]
    assert one["with_three_seeds"]["gpu_hours"] == pytest.approx(three["gpu_hours"])
    assert three["with_three_seeds"] is None
    assert "these pretrained models only" in plan("").out
