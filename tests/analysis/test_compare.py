"""The difference between two sets of runs: what is pooled, and what its interval covers."""

import numpy as np
import pandas as pd
import planted
import pytest
import statsmodels.api as sm
from helpers import ROOT, maskmill
from outcomes import simulated
from scipy import stats

from maskmill import analysis
from maskmill.analysis.statistics.estimates import Estimate
from maskmill.analysis.statistics.matching import with_all_columns
from maskmill.analysis.statistics.pooling import by_run, pool
from maskmill.core.errors import InputError

HIGH = {"rate": 0.6}
LOW = {"rate": 0.15}
TWO_CELLS = {("uniform", 0.6): 52, ("uniform", 0.15): 50}
RECORD = ROOT / "results/reference/flickr8k"


def scores(seeds=3, measures=planted.MEASURES[:1], **options):
    return planted.grid(planted.story, pretraining=(seeds, 0.3), measures=measures, **options)


def seed_means(table, rate):
    return table[table["rate"] == rate].groupby("pretrain_seed")["value"].mean()


def test_paired_scores_give_the_paired_t_test():
    table = scores()
    expected = stats.ttest_rel(seed_means(table, 0.6), seed_means(table, 0.15))
    for found in (
        analysis.compare(table, HIGH, LOW, paired=True),
        analysis.compare(table.assign(pretrain_run="ours"), HIGH, LOW),
    ):
        assert found.p == pytest.approx(expected.pvalue)
        assert (found.low, found.high) == pytest.approx(expected.confidence_interval())


@pytest.mark.parametrize("paired", [None, True])
@pytest.mark.parametrize("others", [3, 5])
def test_seeds_that_pair_with_none_give_the_welch_test_which_is_widened_if_their_numbers_differ(
    paired, others
):
    table = scores(3 + others).query("strategy == 'span' and (rate == 0.6) == (pretrain_seed < 3)")
    welch = stats.ttest_ind(seed_means(table, 0.6), seed_means(table, 0.15), equal_var=False)
    found = analysis.compare(table, HIGH, LOW, paired=paired)
    assert found.estimate.value / found.estimate.se == pytest.approx(welch.statistic)
    if others == 3:
        assert found.p == pytest.approx(welch.pvalue)
        assert (found.low, found.high) == pytest.approx(welch.confidence_interval())
    else:
        assert 2 <= found.estimate.df < min(4, welch.df)
    assert ("seeds differ" in str(found)) == bool(paired)


def test_a_difference_of_two_gains_is_the_paired_t_test_of_the_gains(tmp_path):
    table = scores(4).assign(pretrain_run="ours")
    gains = [
        seed_means(rows, 0.6) - seed_means(rows, 0.15)
        for rows in (table[table["strategy"] == name] for name in ("uniform", "span"))
    ]
    expected = stats.ttest_rel(*gains)
    uniform = {"strategy": "uniform"}
    found = analysis.compare(table, HIGH | uniform, LOW | uniform, minus={"strategy": "span"})
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval())
    table.to_csv(tmp_path / "a.csv", index=False)
    sides = ["--a=rate=0.6,strategy=uniform", "--b=rate=0.15,strategy=uniform"]
    printed = maskmill("compare", tmp_path / "a.csv", *sides, "--minus=strategy=span", "--json")
    assert printed.json["p"] == pytest.approx(expected.pvalue)


@pytest.mark.parametrize(
    ("minus", "message"),
    [
        ({"strategy": "spam"}, "With `minus`.*Did you mean 'span'"),
        ({"strategy": "span"}, "The two differences have runs in common"),
        (LOW, "With `minus`.*a and b have runs in common"),
        ("span", "Give `minus` as a dict"),
    ],
)
def test_a_faulty_second_difference_is_named(minus, message):
    with pytest.raises(InputError, match=message):
        analysis.compare(scores(), HIGH, LOW, minus=minus)


def test_the_error_over_images_is_the_cluster_robust_one():
    table = simulated(np.random.default_rng(0), TWO_CELLS, seeds=1, queries=3)
    table = table[table["query"] % 7 != 0]  # Images have unequal numbers of queries.
    high = table[table["rate"] == 0.6].set_index("query")
    low = table[table["rate"] == 0.15].set_index("query")
    differences = (high["value"] - low["value"]).to_numpy()
    model = sm.OLS(differences, np.ones(len(differences)))
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": high["image"]}, use_t=True)
    found = analysis.compare(table, HIGH, LOW)
    assert [found.low, found.high] == pytest.approx(expected.conf_int()[0])
    assert "for these pretrained models only" in str(found)


def test_the_variance_is_that_of_a_two_way_layout():
    table = simulated(np.random.default_rng(0), TWO_CELLS, seeds=4, images=30)
    cells = table.pivot_table("value", ["rate", "pretrain_seed"], "image")
    differences = (cells.loc[0.6] - cells.loc[0.15]).to_numpy()  # (4 seeds, 30 images)
    by_seed = differences.mean(axis=1)
    by_image = differences.mean(axis=0)
    residuals = differences - by_image - by_seed[:, None] + differences.mean()
    interaction = (residuals**2).sum() / (3 * 29)
    mean_squares = (
        max(30 * by_seed.var(ddof=1), interaction) + 4 * by_image.var(ddof=1) - interaction
    )
    found = analysis.compare(table, HIGH, LOW)
    assert found.difference == pytest.approx(differences.mean())
    assert found.estimate.se**2 == pytest.approx(mean_squares / (4 * 30))


def estimates(studies, **options):
    """Return an estimate for each simulated study. For speed, they are tasks of one table."""
    random = np.random.default_rng(1)
    tables = [simulated(random, TWO_CELLS, task=f"{n}", **options) for n in range(studies)]
    runs = by_run(with_all_columns(pd.concat(tables, ignore_index=True)))
    runs = runs.assign(weight=np.where(runs["rate"] == 0.6, 1, -1), term="")
    return [pool(study, paired=True) for _, study in runs.groupby("task")]


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 6, {("uniform", 0.6): range(3), ("uniform", 0.15): range(6)}])
@pytest.mark.parametrize(("seed_sd", "image_sd"), [(3, 0), (0, 20)])
def test_the_interval_covers_the_truth(seeds, seed_sd, image_sd):
    found = estimates(500, seeds=seeds, seed_sd=seed_sd, image_sd=image_sd)
    low, high = np.array([each.interval() for each in found]).T
    assert 0.93 <= np.mean((low < 2) & (high > 2)) <= (0.99 if seeds == 6 else 1)
    assert np.mean(low > 2) <= 0.05


@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize(("seed_sd", "image_se"), [(1, 0.15), (1, 1), (2, 0.35)])
def test_a_small_p_is_as_rare_as_it_says(count, seed_sd, image_se):
    """Draw the variances that `pool` would measure in 20,000 studies with no effect."""
    random = np.random.default_rng(0)
    seeds = random.normal(0, seed_sd, (20_000, count))
    values = seeds.mean(axis=1) + random.normal(0, image_se, len(seeds))
    noise = {"seed_df": count - 1, "interaction": 0.7**2 / count}
    noise |= {"image_variance": image_se**2, "images": 1000}
    p = np.array(
        [
            Estimate(value, "pretraining seeds", seed_variance=variance, **noise).p
            for value, variance in zip(values, seeds.var(axis=1, ddof=1) / count, strict=True)
        ]
    )
    assert np.mean(p < 0.05) <= 0.055
    assert np.mean(p < 0.005) <= 0.0065


@pytest.mark.slow
def test_three_noisy_seeds_against_five_give_a_small_p_no_more_often_than_it_says():
    random = np.random.default_rng(0)
    runs = pd.DataFrame({"pretrain_seed": [0, 1, 2, 0, 1, 2, 3, 4], "weight": [1] * 3 + [-1] * 5})
    runs = runs.assign(strategy="a", rate=runs["weight"], task="t", split="test", metric="m")
    runs = runs.assign(finetune_seed=0, term="")
    values = random.normal(0, [2] * 3 + [1] * 5, (4000, 8))
    p = np.array([pool(runs.assign(value=each), paired=True).p for each in values])
    assert np.mean(p < 0.05) <= 0.055
    assert np.mean(p < 0.005) <= 0.0075


@pytest.mark.parametrize("seeds", [1, 2, 3])
def test_seeds_that_tie_still_leave_the_noise_of_the_images(seeds):
    """Each seed gains on four images and loses on four, but on other images than the next seed."""
    rows = [
        ("uniform", rate, seed, image, 100 * ((image - 8 * seed - 4 * (rate == 0.6)) % 30 < 4))
        for rate in (0.15, 0.6)
        for seed in range(seeds)
        for image in range(30)
    ]
    table = pd.DataFrame(rows, columns=["strategy", "rate", "pretrain_seed", "image", "value"])
    found = analysis.compare(table.assign(split="dev"), HIGH, LOW, paired=True)
    by_image = table.pivot_table("value", "image", "rate").diff(axis=1)[0.6]
    assert found.estimate.se >= by_image.sem() - 1e-9 > 0
    assert "30 dev images" in str(found)
    assert ("for these pretrained models only" in str(found)) == (seeds < 3)


@pytest.mark.parametrize(
    ("of_span", "said"),
    [
        ({}, ""),
        ({"realised_rate": 0.605, "flops": 1.01e12}, ""),
        ({"scorer": "dual"}, "differ in scorer (embeddings against the matching head)"),
        ({"split": "dev"}, "differ in split (dev against test)"),
        ({"realised_rate": 0.71}, "differ in real masking rate (71.0% against 60.0%)"),
        ({"realised_rate": 0.0}, ""),
        ({"flops": 3e12}, "differ in training FLOPs (3e+12 against 1e+12)"),
        ({"flops": np.nan, "examples": 300}, "differ in training FLOPs (300 against 100 examples)"),
        ({"code": "2"}, "differ in the code or libraries"),
        ({"recall": "strict"}, "pools older runs' strict recalls"),
        ({"status": "unfinished"}, "some of its seeds are unfinished"),
    ],
)
def test_a_contrast_says_what_else_differs_in_its_own_sentence(of_span, said):
    table = scores(measures=planted.MEASURES[2:3], rates=(0.6,))
    table = table.assign(scorer="joint", realised_rate=0.6, flops=1e12, examples=100.0)
    table = table.assign(code="1", recall="", status="")
    for column, value in of_span.items():
        table.loc[table["strategy"] == "span", column] = value
    span = {"strategy": "span", "split": of_span.get("split", "test")}
    sentence = str(analysis.compare(table, span, {"strategy": "uniform", "split": "test"}))
    assert said in sentence.splitlines()[0]
    assert (", but " in sentence.splitlines()[0]) == bool(said)


def test_without_the_images_the_interval_would_not_cover_it():
    found = estimates(120, seeds=6, seed_sd=0, image_sd=20)
    covered = [abs(each.value - 2) < each.interval()[1] - each.value for each in found]
    by_seeds = [
        abs(each.value - 2) < stats.t.ppf(0.975, 5) * each.seed_variance**0.5 for each in found
    ]
    assert np.mean(covered) > 0.9
    assert np.mean(by_seeds) < 0.6


def test_open_strategies_and_recalls_are_pooled_in_the_cells_that_both_sides_have():
    table = scores(measures=planted.MEASURES[2:8], sd=0)
    extras = table.assign(metric=table["metric"] + "_1k", value=0.0)
    incomplete = pd.concat([table, extras]).query("strategy != 'uniform' or rate != 0.15")
    found = analysis.compare(incomplete, HIGH, LOW)
    others = table[table["strategy"] != "uniform"]
    assert found.difference == pytest.approx(
        (seed_means(others, 0.6) - seed_means(others, 0.15)).mean()
    )
    assert found.pooled["metric"] == planted.RECALLS
    assert found.notes == ("Left out, as a side lacks runs: strategy uniform.",)


def test_a_list_is_compared_only_at_the_rates_that_have_all_of_it():
    table = scores().query("strategy != 'pmi' or rate == 0.6")
    found = analysis.compare(table, {"strategy": "uniform"}, {"strategy": ["span", "pmi"]})
    means = table[table["rate"] == 0.6].groupby("strategy")["value"].mean()
    assert found.difference == pytest.approx(means["uniform"] - (means["span"] + means["pmi"]) / 2)


def test_a_cell_with_few_seeds_is_left_out_or_limits_the_result():
    table = scores().query("strategy != 'pmi' or rate == 0.6 or pretrain_seed == 0")
    assert "under three pretraining seeds: strategy pmi." in str(analysis.compare(table, HIGH, LOW))
    pmi = {"strategy": "pmi"}
    assert analysis.compare(table, HIGH | pmi, LOW | pmi).estimate.scope
    first = pmi | {"pretrain_seed": 0}
    found = analysis.compare(table, HIGH | first, LOW | first)
    assert "these pretrained models only. The interval covers 3 finetuning seeds" in str(found)


def test_one_run_a_side_has_a_difference_and_no_interval():
    found = analysis.compare(scores(1, finetunes=1), HIGH, LOW).as_dict()
    assert found["difference"] == pytest.approx(3.4, abs=0.6)
    assert found["low"] is None
    assert found["high"] is None
    assert found["p"] is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "other"}, "several tasks: vqa, other"),
        ({"split": "dev"}, "several splits: test, dev"),
        ({"strategy": "vilem"}, "several families: vilt, vilem"),
        ({}, "same measurement twice: strategy uniform, rate 0.6"),
    ],
)
def test_tasks_splits_and_families_are_pooled_only_if_listed(change, message):
    table = scores().query("strategy == 'uniform'")
    both = pd.concat([table, table.assign(**change, value=table["value"] * 3)])
    with pytest.raises(InputError, match=message):
        analysis.compare(both, HIGH, LOW)
    for column, other in change.items():
        named = {column: [table[column].iloc[0], other]}
        alone = analysis.compare(table, HIGH, LOW).difference
        assert analysis.compare(both, HIGH | named, LOW | named).difference == pytest.approx(
            2 * alone
        )


@pytest.mark.parametrize(
    "change", [{"strategy": "uniform+deep"}, {"task": "vqa_step5"}, {"task": "vqa_zero_shot"}]
)
def test_variants_and_snapshots_are_left_out_and_named(change):
    table = scores().query("strategy == 'uniform'")
    both = pd.concat([table, table.assign(**change, value=table["value"] * 3)])
    found = analysis.compare(both, HIGH, LOW)
    assert found.difference == pytest.approx(analysis.compare(table, HIGH, LOW).difference)
    assert found.notes[0].endswith(f": {next(iter(change.values()))}.")


def test_two_tasks_of_one_model_are_paired_by_default():
    table = scores(finetunes=1).query("strategy == 'uniform' and rate == 0.6")
    early = table.assign(task="vqa_step5", value=table["value"] - [1, 1.1, 1.2])
    found = analysis.compare(pd.concat([table, early]), {"task": "vqa"}, {"task": "vqa_step5"})
    assert found.estimate.by_seed == pytest.approx({0: 1, 1: 1.1, 2: 1.2})


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"rate": 60}, LOW, "No run has the rate 60.* Valid: 0.15, 0.3"),
        ({"stratgy": "span"}, LOW, "no column 'stratgy'. Did you mean 'strategy'"),
        ({"strategy": "Span"}, {"strategy": "pmi"}, "Did you mean 'span'"),
        (HIGH, HIGH, "runs in common"),
        ({"rate": [0.6, 0.15]}, LOW, "runs in common"),
        (0.6, 0.15, "Give each side as a dict"),
        ({"rate": []}, LOW, "empty"),
    ],
)
def test_a_faulty_side_is_named(a, b, message):
    with pytest.raises(InputError, match=message):
        analysis.compare(scores(), a, b)


def test_an_arm_without_a_rate_meets_the_rate_that_is_named():
    table = analysis.load_scores(RECORD / "scores.csv")
    with pytest.raises(InputError, match=r"share no rate.*Name it on both sides"):
        analysis.compare(table, {"strategy": "uniform"}, {"strategy": "no_mlm"})
    found = analysis.compare(
        table, {"strategy": "uniform"} | HIGH, {"strategy": "no_mlm"}, "image_r10"
    )
    assert found.difference == pytest.approx(17.1 - 6.7, abs=0.1)


def test_the_command_gives_the_pooled_gain_of_the_reference_study():
    five = f"strategy={','.join(planted.STRATEGIES)}"
    found = maskmill(
        "compare", RECORD, "--a", "rate=60%", "--a", five, "--b=rate=.15", "--json"
    ).json
    assert list(found["by_seed"].values()) == pytest.approx([1.83, 2.13, 1.99], abs=0.005)
    assert "leaves out the choice of test images" in found["notes"][0]
    refused = maskmill("compare", RECORD, "--a", "0.6", "--b", "rate=0.15")
    assert refused.code == 2
    assert "COLUMN=VALUE" in refused.err


def test_the_command_reads_outcomes_as_a_spreadsheet_saves_them(tmp_path):
    table = simulated(np.random.default_rng(0), TWO_CELLS, images=20)
    table.rename(columns=str.title).to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    found = maskmill("compare", tmp_path / "a.csv", "--a=rate=0.6", "--b=rate=0.15", "--json").json
    assert found["low"] == pytest.approx(analysis.compare(table, HIGH, LOW).low)
    assert found["images"] == 20


def test_seeds_needed_is_statsmodels_sample_size():
    for effect in (0.3, 1, 2):
        expected = sm.stats.TTestPower().solve_power(effect / 0.8, alpha=0.05, power=0.8)
        assert analysis.seeds_needed(effect, seed_sd=0.8).seeds == np.ceil(expected)


def test_seeds_needed_says_when_the_test_set_is_the_limit():
    pilot = analysis.compare(simulated(np.random.default_rng(0), TWO_CELLS, seeds=6), HIGH, LOW)
    small = analysis.seeds_needed(2, pilot)
    large = analysis.seeds_needed(6, pilot)
    assert small.seeds is None
    assert small.test_set_is_the_limit
    assert str(small).startswith("The test set is the limit")
    assert small.smallest_effect == pytest.approx(2.8 * 10 * 2**0.5 / 10, rel=0.25)
    assert 3 <= large.seeds <= 6
    assert analysis.seeds_needed(50, seed_sd=0.1).seeds == 3
    with pytest.raises(InputError, match="pilot has under three pretraining seeds"):
        analysis.seeds_needed(1, analysis.compare(scores(1), HIGH, LOW))


@pytest.mark.slow
def test_that_many_seeds_show_the_effect_four_times_in_five():
    noise = {"seed_sd": 1, "image_sd": 3, "images": 100}
    sd_of_one_seed = (2 * (1 + (8**2 + 5**2 / 2) / 100)) ** 0.5
    seeds = analysis.seeds_needed(2, seed_sd=sd_of_one_seed, image_se=3 * 2**0.5 / 10).seeds
    significant = [each.p < 0.05 for each in estimates(400, seeds=seeds, **noise)]
    assert 0.76 < np.mean(significant) < 0.9
