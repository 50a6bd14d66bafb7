"""Runs that are carried out in the test's own process, without Snakemake."""

import csv
import json
import shutil

from helpers import SHELF, maskmill, write_study

from maskmill.study.manifests import write_manifests
from maskmill.study.plan import Plan
from maskmill.study.recipes import EditsRecipe, PmiRecipe, StoreRecipe

_COMMANDS = {StoreRecipe: "store", PmiRecipe: "pmi-groups", EditsRecipe: "edits"}


def prepare(folder, text):
    """A results folder with its data built and its specs written, and its runs in order."""
    plan = Plan.from_config(
        {"study": write_study(folder, text), "results": folder / "results"}, SHELF
    )
    write_manifests(plan)
    plan.write_specs()
    for place, recipe in plan.recipes.items():
        if command := _COMMANDS.get(type(recipe)):
            assert maskmill(command, place, "--cache", plan.places.cache).code == 0
    return plan.places.results, [run.name for run in plan.runs]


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
