"""Helpers that carry out runs in the test's own process, without Snakemake."""

import csv
import json
import shutil

import pandas as pd
from helpers import ROOT, STUDIES, maskmill, write_study

from maskmill.planning.plan import Plan
from maskmill.planning.starting import write_manifests, write_specs

# The command that builds each kind of cache folder.
COMMANDS = {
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
    for folder, recipe in plan.recipes.items():
        if fetch:
            for model_file in recipe.model_files():
                name, _, file = model_file.rpartition("/")
                outcome = maskmill("download-model", name, file, plan.paths.models)
                assert outcome.code == 0, outcome.err
        if recipe.cache_folder:
            outcome = maskmill(COMMANDS[recipe.cache_folder], folder, "--cache", plan.paths.cache)
            assert outcome.code == 0, outcome.err
    return plan


def plan_of(folder, text):
    """Write the tiny study with the YAML `text` laid over it, and return its plan."""
    config = {"study": write_study(folder, text), "results": folder / "results"}
    return Plan.from_config(config, STUDIES)


def prepare(folder, text):
    """Build a study's data and specs. Return its results folder, and its runs' names in order."""
    plan = build(plan_of(folder, text))
    return plan.paths.results, [run.name for run in plan.runs]


def copy_of(prepared, folder):
    """Copy the results folder that `prepare` returned, and return the runs' folders in the copy."""
    shutil.copytree(prepared[0], folder)
    return [folder / "runs" / name for name in prepared[1]]


def train(*arguments):
    """Run `maskmill train` on the CPU, and require it to succeed."""
    outcome = maskmill("train", *arguments, "--accelerator", "cpu")
    assert outcome.code == 0, outcome.err


def result(run):
    return json.loads((run / "result.json").read_text())


def curves(run):
    """Return the rows of a run's curves.csv, with their values as strings."""
    return list(csv.DictReader((run / "curves.csv").read_text().splitlines()))


def column(run, name):
    """Return one column of a run's curves.csv, as numbers."""
    return [float(row[name]) for row in curves(run)]


def trained(folder, text, *options, fetch=False):
    """Train the tiny study with `text` laid over it. Return its plan, and its runs' folders."""
    plan = build(plan_of(folder, text), fetch)
    runs = [plan.paths.folder(run) for run in plan.runs]
    train(*runs, *options)
    return plan, runs


def scores_of(plan):
    """Gather the scores as the workflow does, and return them."""
    out = plan.out / "scores.csv"
    outcome = maskmill("scores", plan.out / "study.json", plan.paths.runs, out, "--whole-study")
    assert outcome.code == 0, outcome.err
    return pd.read_csv(out)


def copy_examples(folder):
    """Copy the example plug-ins to `folder`, and return that folder."""
    for module in (ROOT / "examples").glob("*.py"):
        shutil.copy(module, folder)
    return folder
