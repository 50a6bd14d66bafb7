"""Names, numbers, checkpoints and a workspace of the first release. release1/make.py made them."""

import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import ROOT, STUDIES, Workspace, maskmill
from runs import build, curves, result, train
from safetensors.torch import load_file

from maskmill.analysis import load_scores
from maskmill.models.vilt.model import Vilt
from maskmill.planning.plan import Plan

HERE = Path(__file__).with_name("release1")
NAMES, NUMBERS = (json.loads((HERE / f"{name}.json").read_text()) for name in ("names", "numbers"))
with tarfile.open(HERE / "checkpoints.tar.gz") as _archive:
    HALF_DONE = [name for name in _archive.getnames() if "/" not in name]


def unpack(name, folder):
    with tarfile.open(HERE / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


def as_released(name):
    """Return the name that the first release gave this run.

    It differs only for a strategy that imports a helper module, which is now part of the hash.
    """
    if name in NUMBERS or not name.startswith("mine."):
        return name
    (found,) = (old for old in NUMBERS if old[:-10] == name[:-10])
    return found


@pytest.mark.parametrize("study", NAMES)
def test_every_shipped_study_keeps_its_run_names(study, tmp_path):
    today = f"{study}-v1" if (STUDIES / f"{study}-v1.yaml").exists() else study
    if study == "all-data":  # Its runs are paper's.
        today = "paper-v1"
    if study == "demo":  # It has no record, so it takes the new default, as a user's study does.
        today = tmp_path / "demo.yaml"
        today.write_text("extends: demo\npretrain: {literal_rates: true}")
    plan = Plan.from_config({"study": today, "results": tmp_path}, STUDIES)
    assert [run.name for run in plan.runs] == NAMES[study]


class ReleasedDropout(torch.nn.Dropout):
    """Drops the units that ViLT dropped on a CPU in that release, so that its losses still hold."""

    def forward(self, x):
        if not (self.training and self.p):
            return x
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        hits = random.poisson(-np.log1p(-self.p) * x.numel())
        dropped = torch.from_numpy(random.integers(0, max(1, x.numel()), hits))
        return x.flatten().index_fill(0, dropped, 0).view(x.shape) / (1 - self.p)


@pytest.fixture(scope="module", autouse=True)
def _released_dropout():
    build_vilt = Vilt.__init__

    def with_released_dropout(self, blueprint):
        build_vilt(self, blueprint)
        for part in (self, *self.transformer.blocks):
            part.drop = ReleasedDropout(part.drop.p)

    with patch.object(Vilt, "__init__", with_released_dropout):
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_bert):
    """The results folder, and its run folders by their released names."""
    results = tmp_path_factory.mktemp("release1")
    plan = build(Plan.from_config({"study": HERE / "study.yaml", "results": results}, STUDIES))
    train(*map(plan.paths.folder, plan.runs))
    return results, {as_released(run.name): plan.paths.folder(run) for run in plan.runs}


@pytest.mark.parametrize("name", NUMBERS)
def test_every_family_and_task_gives_its_losses_learning_rates_and_scores(trained, name):
    folder = trained[1][name]
    expected = NUMBERS[name]
    for column, values in expected.get("curves", {}).items():
        found = [float(row[column]) for row in curves(folder)]
        assert found == pytest.approx(values, rel=1e-3, abs=1e-5), column
    scores = result(folder).get("scores")
    if scores:  # It has more metrics now.
        known = {(row["split"], row["metric"]) for row in expected["scores"]}
        scores = [row for row in scores if (row["split"], row["metric"]) in known]
    if expected["scores"] is None:  # A pretraining run has no scores.
        assert scores is None
    else:
        assert scores == [pytest.approx(row) for row in expected["scores"]]


@pytest.mark.parametrize("name", HALF_DONE)
def test_a_half_done_checkpoint_resumes_to_the_same_weights(trained, tmp_path, name):
    results = shutil.copytree(trained[0], tmp_path / "results")
    stored = unpack("checkpoints.tar.gz", tmp_path / "stored")
    run = results / "runs" / name
    for parent in HALF_DONE:  # A checkpoint knows the checksum of its parent's weights.
        for file in ("weights.safetensors", "result.json"):
            shutil.copy(stored / parent / file, results / "runs" / parent)
    for file in ("weights.safetensors", "result.json", "trained.json", "log.txt"):
        (run / file).unlink()
    shutil.copy(stored / name / "curves.csv", run)
    scratch = results / "cache/runs" / f"{name}.{(run / '.scratch').read_text()}"
    scratch.mkdir(parents=True)
    shutil.copy(stored / name / "resume.safetensors", scratch)

    train(run)

    assert "training from step 2 of" in (run / "log.txt").read_text()
    losses = [float(row["loss"]) for row in curves(run)]
    assert losses == pytest.approx(NUMBERS[name]["curves"]["loss"], rel=1e-3)
    found, expected = (load_file(f / "weights.safetensors") for f in (run, stored / name))
    assert found.keys() == expected.keys()
    gaps = torch.cat([(found[key] - expected[key]).abs().ravel() for key in expected])
    # Adam scales up the rounding in a gradient that is near 0, such as that of a key's bias.
    assert gaps.quantile(0.97) < 1e-5


@pytest.fixture
def workspace(tmp_path):
    shutil.copytree(ROOT / "envs", tmp_path / "envs")  # The archive leaves the pins out.
    return Workspace(unpack("workspace.tar.gz", tmp_path), made=True)


def test_runs_of_a_strategy_with_a_helper_are_migrated_and_then_follow_it(workspace, monkeypatch):
    monkeypatch.chdir(workspace.folder)

    def plan():
        return Plan.from_config({"study": "own.yaml"}, STUDIES)

    weights = sorted(path.read_bytes() for path in Path().glob("results/runs/*/*.safetensors"))
    assert "takes palette.py to be as when" in maskmill("migrate", "own.yaml").out
    assert plan().to_do() == []
    assert weights == sorted(p.read_bytes() for p in Path().glob("results/runs/*/*.safetensors"))
    assert maskmill("migrate", "own.yaml").out == "Up to date.\n"
    Path("palette.py").write_text('COLOURS = ["blue"]\n')
    maskmill("migrate", "own.yaml")
    assert not any(map(plan().done, plan().runs))


@pytest.mark.slow
def test_a_workspace_with_its_own_copy_of_the_old_rules_runs_once_migrated(workspace, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    before = load_scores("results/own/scores.csv")
    assert maskmill("migrate", "own.yaml").code == 0
    assert workspace.jobs("results/own/scores.csv", study="own.yaml") == ["scores"]
    kept = before.columns.drop(["run", "pretrain_run"])
    assert load_scores("results/own/scores.csv")[kept].equals(before[kept])
    assert "executor: maskmill" in Path("slurm/config.yaml").read_text()
