"""The commands that the manual shows, in its order, with a study of seconds as the demo."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, STUDIES, TINY_STUDY, Workspace, maskmill, noise_image

from maskmill.study.notebooks import SHIPPED

pytestmark = pytest.mark.slow
# The order of mkdocs.yml. `data` comes late, because the score that it enters outdates the report.
ORDER = [
    *("index", "quickstart", "concepts", "workflow", "notebooks"),
    *("own-data", "zero-shot", "studies", "rounds", "extending", "losses", "image-masking"),
    *("training", "compute", "checkpoints"),
    *("analysis", "statistics", "outcomes", "models", "sharing"),
    *("cluster", "papers", "fetching", "masking", "vilt", "vilem", "results", "performance"),
    *("data", "development"),
]
REFERENCE = ["study-keys", "site-keys", "commands", "python-api"]  # These show no commands to run.
PAGES = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in ORDER)]
NOT_RUN = re.compile(
    # These install, never end, or are run by CI or by other tests.
    r"git |cd |source |conda |pip |\./run (test|lab|bench|setup|docs)|python (-m benchmarks|docs/)"
    r"|PYTHONPATH=src python -m benchmarks|snakemake search"
    # These need a Slurm, which tests/cluster starts for them.
    r"|maskmill (doctor|submit)"
    # This needs a file that only its authors have.
    r"|.* vilt_200k"
)
# These need a cluster, a download or minutes.
DRY_RUN = re.compile(r"(snakemake|\./run).*(--profile|study=(?!mine|demo\b(?!-)))")
ONLY_A_STUDY = re.compile(r"(?:snakemake --cores \w+|\./run) --config study=(\S+)")


def commands(page):
    """Each line of its shell blocks, and each command in the last column of a table."""
    text = page.read_text()
    for block, cell in re.findall(
        r"(?m)```sh\n([^`]*)```|\| `((?:snakemake|maskmill) [^`]*)`[^|]*\|$", text
    ):
        yield from (line.partition(" # ")[0].strip() for line in (block or cell).splitlines())


SHOWN = dict.fromkeys(command for page in PAGES for command in commands(page))
CHOSEN = [command for command in SHOWN if not NOT_RUN.match(command)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    Workspace(tmp_path := tmp_path_factory.mktemp("manual"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(STUDIES / "demo.yaml", tmp_path / "config/studies/full.yaml")
    tiny = TINY_STUDY.replace("extends: demo", "extends: full").replace("[pmi]", "[uniform]")
    only = f"notebooks: {dict.fromkeys(SHIPPED.keys() - {'rates'})}".replace("None", "null")
    (tmp_path / "config/studies/demo.yaml").write_text(tiny.replace("[0.15]", "[0.15, 0.6]") + only)
    first = (STUDIES / "quickstart.yaml").read_text().replace("steps: 400", "steps: 4")
    (tmp_path / "config/studies/quickstart.yaml").write_text(first.replace(", 1, 2, 3, 4, 5]", "]"))
    (tmp_path / "run").write_text('#!/bin/sh\nexec snakemake --cores all "$@"\n')
    (tmp_path / "run").chmod(0o755)
    (tmp_path / "mine.yaml").write_text("extends: demo\n")
    (module,) = re.findall(
        r"(?s)```python\n(# mine\.py.*?)```", (ROOT / "docs/extending.md").read_text()
    )
    (tmp_path / "mine.py").write_text(module)
    (tmp_path / "photos").mkdir()
    for n in range(3):
        noise_image(8, 8, n).save(tmp_path / f"photos/{n}.png")
    (tmp_path / "captions.csv").write_text("image,caption\n0.png,a dog\n1.png,a cat\n2.png,a cow\n")
    (tmp_path / "captions.txt").write_text("a red dog runs\n" * 12)
    shutil.copy(ROOT / "results/reference/scores.csv", tmp_path)
    record = "results/reference/flickr8k-findings"
    shutil.copytree(ROOT / record, tmp_path / record)
    return tmp_path


def test_the_manual_s_commands_are_found():
    assert len(CHOSEN) > 25
    assert {*ORDER, *REFERENCE} == {page.stem for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("command", CHOSEN)
def test_each_command_works(folder, command, bert, spacy_model, tiny_bert, monkeypatch):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if "RUN" in command:
        (run,) = folder.glob("results/runs/uniform-0.6-p0-scene_questions-f0-*")
        if "redo" in command:  # The default study follows it.
            run = run.with_name(pd.read_csv(folder / "results/quickstart/scores.csv")["run"][0])
        command = command.replace("RUN", run.name)
    if DRY_RUN.match(command):
        # Planning the study shows all that a dry run would, unless more than its name is typed.
        only_study = ONLY_A_STUDY.fullmatch(command)
        command = f"maskmill status {only_study[1]}" if only_study else f"{command} --dry-run"
    command += f" --editor {tiny_bert}" * ("maskmill edit" in command)
    monkeypatch.chdir(folder)
    if command.startswith("maskmill ") and not re.search(r"[&|<>*$]", command):
        outcome = maskmill(*shlex.split(command)[1:])  # This saves importing torch each time.
        code, printed = outcome.code, outcome.out + outcome.err
    else:
        done = subprocess.run(command, shell=True, env=env, capture_output=True, text=True)
        code, printed = done.returncode, done.stdout + done.stderr
    assert code == 0, printed[-3000:]
    assert "Traceback" not in printed
    assert printed.strip() or command.startswith("maskmill train")  # A finished run is skipped.
    for made in re.findall(r"(?:--out |snakemake )(\S*[./]\S+)", command):
        assert (folder / made).exists()
    if "--dry-run" in command:
        assert re.search("Job stats|Nothing to be done", printed)
