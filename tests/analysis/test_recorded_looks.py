"""The shipped studies with looks: their intervals, computed again, and their processors."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import ROOT
from recomputing import by_seed, harmonic_df, variances
from scipy import stats

STUDIES = ["flickr8k-rates", "flickr8k-patches", "flickr8k-wording", "flickr8k-gain"]


def trained_runs(record):
    runs = pd.read_csv(record / "scores.csv").drop_duplicates("run")
    return runs.dropna(subset="pretrain_seed")


@cache
def by_config(record, task):
    runs = trained_runs(record).query("task == @task")
    return {config: by_seed(record, each) for config, each in runs.groupby(["strategy", "rate"])}


def config_of(side):
    return np.ravel(side["strategy"]).item(), np.ravel(side.get("rate") or 0).item()


def signs(claim):
    """Return the sign with which each config enters a claim."""
    found = {config_of(claim["a"]): 1, config_of(claim["b"]): -1}
    if minus := claim.get("minus"):
        found |= {config_of(claim["a"] | minus): -1, config_of(claim["b"] | minus): 1}
    return found


def moderated(of_seeds, seeds, cells, terms):
    """Return the seeds' variance of a signed sum of `terms` configs, and its degrees of freedom."""
    means = pd.concat({str(key): cell.mean(axis=1) for key, cell in cells.items()})
    table = means.rename_axis(["config", "seed"]).reset_index(name="score")
    fit = smf.ols("score ~ C(config) + C(seed)", table).fit()
    blend = ((seeds - 1) * of_seeds + 4 * terms * fit.mse_resid / seeds) / (seeds + 3)
    return max(of_seeds, blend), seeds + 3


@pytest.mark.parametrize("name", STUDIES)
def test_each_look_at_each_claim(name):
    record = ROOT / "results/reference" / name
    study = json.loads((record / "study.json").read_text())
    analysis, rounds = study["analysis"], study["rounds"]
    assert rounds["claims"].keys() == analysis["claims"].keys()
    for key, claim in analysis["claims"].items():
        stored = rounds["claims"][key]
        assert stored["looks"]
        assert not stored["exploratory"]
        whole = by_config(record, np.ravel(claim.get("task") or "retrieval").item())
        for look in stored["looks"]:
            seeds = look["seeds"]
            cells = {config: cell.sort_index().iloc[:seeds] for config, cell in whole.items()}
            terms = [sign * cells[config] for config, sign in signs(claim).items()]
            difference = sum(terms)
            of_seeds, of_images = variances(difference)
            seed_df = seeds - 1
            if analysis.get("variance") == "moderated":
                of_seeds, seed_df = moderated(of_seeds, seeds, cells, len(terms))
            df = harmonic_df(of_seeds, seed_df, of_images, difference.shape[1])
            share = seeds / sum(analysis["looks"])
            estimate, error = difference.to_numpy().mean(), np.sqrt(of_seeds + of_images)
            ends = stats.t.interval(1 - 0.05 * share, df, estimate, error)
            shipped = [look[column] for column in ("estimate", "low", "high")]
            assert shipped == pytest.approx([estimate, *ends], abs=1e-4), (key, seeds)
            if claim.get("expect") == "equivalent":
                # The interval does not show this verdict. Its family can at most double the p.
                p = stats.t.sf((analysis["margin"] - abs(estimate)) / error, df) / share
                assert min(p, 1) - 1e-4 <= look["p"] <= 2 * p + 1e-4, (key, seeds)


@pytest.mark.parametrize("name", STUDIES)
def test_the_arms_of_a_seed_share_their_processor_and_their_code(name):
    record = ROOT / "results/reference" / name
    for seed, runs in trained_runs(record).groupby("pretrain_seed"):
        results = (record / "runs" / run / "result.json" for run in runs["pretrain_run"])
        made = [json.loads(path.read_text())["provenance"] for path in results]
        assert len({(each["machine"], each["code"]["digest"]) for each in made}) == 1, seed
