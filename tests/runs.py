"""Runs that are carried out in the test's own process, without Snakemake."""

import csv
import json
import shutil

import pandas as pd
from helpers import ROOT, STUDIES, maskmill, write_study

from maskmill.planning.plan import Plan
from maskmill.runs.starting import write_manifests, write_specs

_COMMANDS = {
    "stores": "store",
    "pmi": "pmi-groups",
    "edits": "edits",
    "features": "features",
    "screens": "screen",
}


def build(plan, fetch=False):
    """Write a plan's specs and build its data. `fetch` copies its pretrained models too."""
    write_manifests(plan)
    write_specs(plan)
    for place, recipe in plan.recipes.items():
        for file in recipe.model_files() if fetch else ():
            name, _, file = file.rpartition("/")
            outcome = maskmill("download-model", name, file, plan.paths.models)
            assert outcome.code == 0, outcome.err
        if recipe.cache_folder:
            outcome = maskmill(_COMMANDS[recipe.cache_folder], place, "--cache", plan.paths.cache)
            assert outcome.code == 0, outcome.err
    return plan


def plan_of(folder, text):
    config = {"study": write_study(folder, text), "results": folder / "results"}
    return Plan.from_config(config, STUDIES)


def prepare(folder, text):
    """A results folder with its data built and its specs written, and its runs in order."""
    plan = build(plan_of(folder, text))
    return plan.paths.results, [run.name for run in plan.runs]


def copy_of(prepared, folder):
    shutil.copytree(prepared[0], folder)
    return [folder / "runs" / name for name in prepared[1]]


def train(*arguments):
    outcome = maskmill("train", *arguments, "--accelerator", "cpu")
    assert outcome.code == 0, outcome.err


def result(run):
    return json.loads((run / "result.json").read_text())


def curves(run):
    return list(csv.DictReader((run / "curves.csv").read_text().splitlines()))


def column(run, name):
    return [float(row[name]) for row in curves(run)]


def trained(folder, text, *options, fetch=False):
    """Train the tiny study with `text` laid over it. Return its plan, and its runs' folders."""
    plan = build(plan_of(folder, text), fetch)
    train(*(runs := [plan.paths.folder(run) for run in plan.runs]), *options)
    return plan, runs


def scores_of(plan):
    """Gather the scores as the workflow does, and return them."""
    out = plan.out / "scores.csv"
    outcome = maskmill("scores", plan.out / "study.json", plan.paths.runs, out, "--whole-study")
    assert outcome.code == 0, outcome.err
    return pd.read_csv(out)


def copy_examples(folder):
    for module in (ROOT / "examples").glob("*.py"):
        shutil.copy(module, folder)
    return folder
