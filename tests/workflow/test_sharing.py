"""Archives, records and outdated tables, on a study that was trained in this process."""

import json
import shutil
import socket
import zipfile
from pathlib import Path

import nbformat
import pytest
from helpers import RETRIEVAL_ONLY, STUDIES, TINY_STUDY, maskmill
from own_data import declare, write_own
from runs import build, copy_examples, scores_of, train

from maskmill.analysis.report.notebook import run_notebook
from maskmill.analysis.report.page import write_report
from maskmill.core.errors import InputError
from maskmill.planning.origins import require_current
from maskmill.planning.plan import Plan
from maskmill.study.notebooks import SHIPPED

NOTEBOOKS = dict.fromkeys(SHIPPED) | {"mine": {"path": "mine.ipynb"}}
STUDY = f"""\
# canary-in-a-comment
extends: bases/tiny.yaml
record: kept
{RETRIEVAL_ONLY}
grid: {{strategies: [rarity:rare], finetune_seeds: [0]}}
notebooks: {json.dumps(NOTEBOOKS)}
compute:
  loggers:
    - path: pytorch_lightning.loggers.CSVLogger
      arguments: {{save_dir: logs, prefix: canary-logger-key}}
"""
CELL = """\
import os, socket
open("../../../key.txt").read()
print(open("../../../extra.txt").read(), os.getcwd(), "on", socket.gethostname())
"""


def plan_here(name="study"):
    return Plan.from_config({"study": f"{name}.yaml"}, STUDIES)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = copy_examples(tmp_path_factory.mktemp("it's mine"))
    (folder / "bases").mkdir()
    (folder / "bases/tiny.yaml").write_text(TINY_STUDY)
    (folder / "study.yaml").write_text(STUDY)
    (folder / "key.txt").write_text("canary-file-key")
    (folder / "extra.txt").write_text("one")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    nbformat.write(notebook, folder / "mine.ipynb")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        plan = build(plan_here())
        train(*map(plan.paths.folder, plan.runs))
        scores_of(plan)
        run_notebook(*plan.notebooks(Path()), plan.out)
        write_report(plan.out, [plan.out / "notebooks/mine.ipynb"])
        (plan.out / "notes.txt").write_text("canary-note")
    return folder


@pytest.fixture
def here(finished, tmp_path, monkeypatch):
    """Work in a copy of the finished workspace."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))
    return Path.cwd()


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_an_archive_is_a_finished_workspace_with_nothing_private_in_it(
    finished, tmp_path, monkeypatch
):
    monkeypatch.chdir(finished)
    out = tmp_path / "a.zip"
    refused = maskmill("archive", "study", "--out", out, "--include", "extra.txt")
    assert "--include" in refused.err
    assert "key.txt" in refused.err
    assert list(tmp_path.iterdir()) == []

    included = ("--include", "extra.txt", "--include", "key.txt")
    done = maskmill("archive", "study", "--out", out, "--weights", *included)
    assert done.code == 0, done.err
    with zipfile.ZipFile(out) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
        archive.extractall(tmp_path)
    assert files.pop("study/key.txt") == b"canary-file-key"
    for name, content in files.items():
        assert socket.gethostname() not in name
        for private in ("canary", str(finished.parent), f"on {socket.gethostname()}", "/tmp/"):
            assert private.encode() not in content, name
    assert sum(name.endswith("weights.safetensors") for name in files) == 2

    before = out.read_bytes()
    assert "--overwrite" in maskmill("archive", "study", "--out", out, *included).err
    assert out.read_bytes() == before

    monkeypatch.chdir(tmp_path / "study")
    assert plan_here().to_do() == []
    original = (finished / "results/study/scores.csv").read_text()
    scores_of(plan_here())
    assert Path("results/study/scores.csv").read_text() == original


def test_a_plug_in_s_far_helper_is_archived_and_its_file_only_when_named(here):
    for folder in ("lib", "exp"):
        Path(folder).mkdir()
    Path("lib/far_scale.py").write_text("SCALE = 0.5")
    Path("exp/shift.txt").write_text("0.1")
    Path("exp/picks.py").write_text(
        "import sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
        "sys.path.insert(0, str(HERE.parent / 'lib'))\nfrom far_scale import SCALE\n"
        "SHIFT = float((HERE / 'shift.txt').read_text())\n"
        "def pick(captions, rate, draws):\n"
        "    drawn = draws.per_unit('word', captions.word_ids)\n"
        "    return (captions.word_ids >= 0) & (drawn < rate * SCALE + SHIFT)\n"
    )
    Path("exp/far.yaml").write_text(
        f"extends: ../bases/tiny.yaml\n{RETRIEVAL_ONLY}grid: {{strategies: [picks:pick]}}\n"
        f"notebooks: {json.dumps(dict.fromkeys(SHIPPED))}"
    )
    plan = build(plan_here("exp/far"))
    train(*map(plan.paths.folder, plan.runs))
    scores_of(plan)
    write_report(plan.out, [])
    assert "shift.txt" in maskmill("archive", "far", "--out", "a.zip").err
    done = maskmill("archive", "far", "--out", "a.zip", "--include", "exp/shift.txt")
    assert done.code == 0, done.err
    assert "far/lib/far_scale.py" in zipfile.ZipFile("a.zip").namelist()


@pytest.mark.usefixtures("bert", "spacy_model")
def test_own_data_stays_at_home_and_its_runs_keep_their_names(tmp_path, monkeypatch):
    monkeypatch.chdir(write_own(tmp_path))
    declare(tmp_path, path=tmp_path / "captions.csv", images=tmp_path / "photos")
    plan = build(plan_here("own"))
    train(*map(plan.paths.folder, plan.runs))
    scores_of(plan)
    write_report(plan.out, [])
    done = maskmill("archive", "own", "--out", "a.zip")
    assert done.code == 0, done.err
    shutil.unpack_archive("a.zip", "elsewhere")
    monkeypatch.chdir("elsewhere/own")
    for path in filter(Path.is_file, Path().rglob("*")):
        assert path.suffix != ".bmp"
        assert str(tmp_path).encode() not in path.read_bytes(), path
    assert plan_here("own").to_do() == []


@pytest.mark.parametrize("change", ["setting", "redo", "enter", "cut"])
def test_outdated_results_of_a_copy_are_neither_archived_nor_compared(here, change):
    table = Path("results/study/scores.csv")
    require_current(table)
    run = next(here.glob("results/runs/*-f0-*"))
    if change == "setting":
        edit("bases/tiny.yaml", "\npretrain: {steps: 4", "\npretrain: {steps: 5")
    elif change == "redo":
        maskmill("redo", run)
    elif change == "enter":
        maskmill("enter", run, "--split", "server", "--value", 7)
    else:
        table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="Run the study"):
        require_current(table)
    for named in ("study", "study.yaml", "results/study"):
        assert "Run the study again" in maskmill("archive", named, "--out", "a.zip").err


def test_redo_and_enter_come_before_the_record(here):
    assert len(maskmill("record", "study.yaml", "--json").json["recorded"]) == 3
    assert len(plan_here().record.names) == 3
    run = next(here.glob("results/runs/*-f0-*"))
    maskmill("enter", run, "--split", "server", "--value", 77)
    assert 77 in set(scores_of(build(plan_here()))["value"])
    maskmill("record", "study.yaml")
    assert len(plan_here().record.names) == 3
    maskmill("redo", next(here.glob("results/runs/*-p0-??????????")))
    assert not any(map(plan_here().done, plan_here().runs))


def test_a_recorded_run_is_never_replaced_by_other_weights(here):
    maskmill("record", "study.yaml")
    for result in here.glob("kept/runs/*/result.json"):  # Another machine rounded otherwise.
        edit(result, '_sha256": "', '_sha256": "other')
    before = {path: path.read_bytes() for path in here.glob("kept/runs/*/*")}
    Path("more.yaml").write_text("extends: study\ngrid: {finetune_seeds: [0, 1]}")
    plan = build(plan_here("more"))
    train(*map(plan.paths.folder, plan.runs))
    refused = maskmill("record", "more.yaml")
    assert "recorded with other weights" in refused.err
    assert {path: path.read_bytes() for path in here.glob("kept/runs/*/*")} == before


def test_a_run_whose_loss_is_not_finite_is_known_to_have_diverged(here):
    Path("hot.yaml").write_text("extends: study\npretrain: {lr: 1.0e+30}")
    plan = build(plan_here("hot"))
    assert not any(map(plan.paths.diverged, plan.runs))
    assert maskmill("train", plan.paths.folder(plan.runs[0]), "--accelerator=cpu").code == 1
    assert all(map(plan.paths.diverged, plan.runs))
