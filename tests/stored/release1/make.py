"""How the files beside this one were made. It runs only with the package of commit 1ad8bb4:

PYTHONPATH=CHECKOUT_OF_1ad8bb4/src python tests/stored/release1/make.py
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
TIMINGS = {"samples_per_second", "flop_utilisation", "data_wait_share", "seconds"}
# Stops `maskmill train` as Slurm's warning would, so that it saves a checkpoint at step 2.
STOPPING = """
from maskmill.cli import main
from maskmill.training import loop, stopping
accumulate = loop._Module._accumulate
def stop_in_step_1(module, batches):
    if module._step == 1:
        stopping.requested.set()
    return accumulate(module, batches)
loop._Module._accumulate = stop_in_step_1
main()
"""
OWN_STUDY = """\
extends: study
datasets: {questions: null, pairs: null, swaps: null, clips: null}
tasks: {questions: null, pairs: null, swaps: null, clips: null}
grid: {strategies: ["mine:colours"], include: [], shuffled_control: false}
"""


def run(*words, cwd, check=True):
    subprocess.run([sys.executable, *map(str, words)], cwd=cwd, check=check)


def write(name, content):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def pack(name, folder, paths):
    def anonymous(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(HERE / name, "w:gz") as archive:
        for path in sorted(paths):
            archive.add(path, path.relative_to(folder), filter=anonymous)


def numbers(folder):
    found = {"scores": json.loads((folder / "result.json").read_text()).get("scores")}
    if (folder / "curves.csv").exists():
        rows = list(csv.DictReader((folder / "curves.csv").read_text().splitlines()))
        found["curves"] = {k: [float(row[k]) for row in rows] for k in rows[0] if k not in TIMINGS}
    return found


def make(space):
    from maskmill.study.plan import Plan

    run("-m", "maskmill", "init", space, cwd=HERE)
    os.chdir(space)
    shelf = space / "config/studies"
    plans = {p.stem: Plan.from_config({"study": p}, shelf) for p in sorted(shelf.glob("*.yaml"))}
    write("names.json", {name: [each.name for each in plan.runs] for name, plan in plans.items()})

    for name in ("study.yaml", "mine.py", "palette.py"):
        shutil.copy(HERE / name, space)
    (space / "own.yaml").write_text(OWN_STUDY)
    snakemake = ("-m", "snakemake", "--cores=1")
    run(*snakemake, "results/own/scores.csv", "--config", "study=own.yaml", cwd=space)
    kept = ["Snakefile", "workflow", "profiles", "slurm", "config", "notebooks", "own.yaml"]
    kept += ["study.yaml", "mine.py", "palette.py", "results/own/scores.csv"]
    files = ("spec.json", "result.json", "weights.safetensors", "curves.csv", "receipt")
    finished = [path for name in files for path in space.glob(f"results/runs/*/{name}")]
    pack("workspace.tar.gz", space, [*(space / name for name in kept), *finished])

    run(*snakemake, "results/study/scores.csv", "--config", "study=study.yaml", cwd=space)
    plan = Plan.from_config({"study": "study.yaml"}, shelf)
    write("numbers.json", {each.name: numbers(plan.places.folder(each)) for each in plan.runs})

    labels = ("pmi-0.3-p0", "pmi-0.3-p0-scene_pairs-f0", "vilem-0.3-p0", "vilem-0.3-p0-scenes-f0")
    halves = space / "halves"
    for recipe in (each for each in reversed(plan.runs) if each.label in labels):
        folder = plan.places.folder(recipe).absolute()
        (half := halves / recipe.name).mkdir(parents=True)
        whole = shutil.move(folder, space / "whole")
        folder.mkdir()
        shutil.copy(Path(whole, "spec.json"), folder)
        run("-c", STOPPING, "train", folder, "--accelerator=cpu", cwd=space, check=False)
        shutil.copy(plan.places.scratch(folder) / "resume.safetensors", half)
        shutil.copy(folder / "curves.csv", half)
        for name in ("weights.safetensors", "result.json"):
            shutil.copy(Path(whole, name), half)
        shutil.rmtree(folder)
        shutil.move(whole, folder)
    pack("checkpoints.tar.gz", halves, halves.iterdir())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
