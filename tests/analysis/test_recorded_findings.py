"""The shipped verdicts of `flickr8k-findings`, computed again without any of maskmill's code."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from recomputing import by_seed, harmonic_df, variances
from scipy import special, stats

RECORD = ROOT / "results/reference/flickr8k-findings"
DRAWS = 40_000
FIVE = ["uniform", "whole_word", "noun_verb", "span", "pmi"]
QUESTIONS = json.loads((RECORD / "study.json").read_text())["analysis"]
QUESTIONS = QUESTIONS["claims"] | QUESTIONS["contrasts"]
RUNS = pd.read_csv(RECORD / "scores.csv").drop_duplicates("run")
SHIPPED = pd.read_csv(RECORD / "tables/findings.csv", index_col="question")


@cache
def cell(strategy="uniform", rate=0.6, task="retrieval"):
    return by_seed(RECORD, RUNS.query("strategy == @strategy and rate == @rate and task == @task"))


def interval(a, b):
    """Return the estimate of a - b, and the ends of its 95% interval."""
    if len(a) == len(b):
        of_seeds, of_images = variances(a - b)
        seed_df = len(a) - 1
    else:
        of_seeds, of_images = variances_with_shared_seeds(a, b)
        weights = [side.mean(axis=1).sem() ** 2 for side in (a, b)]
        seed_df = stats.hmean([len(a) - 1, len(b) - 1], weights=weights)
    df = harmonic_df(of_seeds, seed_df, of_images, a.shape[1])
    estimate = a.to_numpy().mean() - b.to_numpy().mean()
    return estimate, *stats.t.interval(0.95, df, estimate, np.sqrt(of_seeds + of_images))


def variances_with_shared_seeds(a, b):
    """As `variances`, where one side has more seeds. Each seed is a cluster across both sides."""
    of_a, of_b = ((side - side.mean()) / np.sqrt(len(side) * (len(side) - 1)) for side in (a, b))
    effects = of_a.sub(of_b, fill_value=0)
    interaction = np.square(effects.sem(axis=1)).sum()
    of_images = (a.mean() - b.mean()).sem() ** 2 - interaction
    return max(np.square(effects.mean(axis=1)).sum(), interaction), max(0, of_images)


def mean_of(strategies, rate):
    return sum(cell(strategy, rate) for strategy in strategies) / len(strategies)


def shipped(question):
    return SHIPPED.loc[question, ["estimate", "low", "high"]].tolist()


def test_the_gain_and_the_lead_of_uniform():
    gain = interval(mean_of(FIVE, 0.6), mean_of(FIVE, 0.15))
    assert shipped("F1") == pytest.approx(gain, abs=1e-4)
    assert shipped("F2") == pytest.approx(interval(cell(), mean_of(FIVE[1:], 0.6)), abs=1e-4)


def spread(rate, rng, arms=FIVE, seeds=slice(None)):
    """Return the strategies' spread without noise, and draws from its confidence distribution."""
    distances = [(cell(arm, rate) - mean_of(arms, rate))[seeds] for arm in arms]
    observed = sum(distance.to_numpy().mean() ** 2 for distance in distances) / 4
    of_seeds, of_images = np.sum([variances(each, False) for each in distances], axis=0) / 4
    count, images = distances[0].shape
    df = harmonic_df(of_seeds, 4 * (count - 1), of_images, images)
    noise = of_seeds + of_images
    # Draw a true noise, and then the noncentrality at which the observation has a random rank.
    true_noise = noise * df / rng.chisquare(df, DRAWS)
    statistic = 4 * observed / true_noise
    rank = rng.random(DRAWS)
    is_zero = stats.chi2.cdf(statistic, 4) < rank
    noncentrality = np.where(is_zero, 0, special.chndtrinc(statistic, 4, rank))
    return np.sqrt(max(0, observed - noise)), np.sqrt(noncentrality * true_noise / 4)


def test_the_fall_in_the_spread():
    rng = np.random.default_rng(0)
    (at_low, low_draws), (at_high, high_draws) = spread(0.15, rng), spread(0.6, rng)
    ends = np.quantile(low_draws - high_draws, [0.025, 0.975])
    assert shipped("F3")[0] == pytest.approx(at_low - at_high, abs=1e-4)
    assert shipped("F3")[1:] == pytest.approx(ends, abs=0.03)  # Both sides use random draws.


def test_at_equal_real_rates_the_spread_does_not_fall():
    """The reanalysis in docs/results.md: seeds 0 to 2, with the rate-matched arms at 15%."""
    rng = np.random.default_rng(0)
    matched = ["uniform", "whole_word", "noun_verb_matched", "span_matched", "pmi"]
    at_low, low_draws = spread(0.15, rng, matched, slice(3))
    at_high, high_draws = spread(0.6, rng, FIVE, slice(3))
    ends = np.quantile(low_draws - high_draws, [0.025, 0.975])
    assert [at_low - at_high, *ends] == pytest.approx([0.04, -0.23, 0.58], abs=0.03)


def test_the_record_has_its_two_planned_families_and_their_verdicts():
    judged = SHIPPED.dropna(subset="family").groupby("family")["verdict"].agg(list)
    assert judged.to_dict() == {"claims": ["inconclusive"] * 10, "findings": ["supported"] * 3}


@pytest.mark.parametrize("name", QUESTIONS)
def test_each_planned_question(name):
    question = QUESTIONS[name]

    def side(choice, **changes):
        chosen = {"task": question.get("task")} | choice | changes
        return cell(**{key: np.ravel(value).item() for key, value in chosen.items() if value})

    a, b = side(question["a"]), side(question["b"])
    if minus := question.get("minus"):
        a, b = a - b, side(question["a"], **minus) - side(question["b"], **minus)
    assert shipped(name) == pytest.approx(interval(a, b), abs=1e-4)
