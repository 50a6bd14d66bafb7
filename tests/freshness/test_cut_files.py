"""A truncated cache is rebuilt, a truncated result is refused, and mixed code is flagged."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import RETRIEVAL_ONLY, maskmill
from own_data import own_plan, write_own
from runs import build, plan_of, result, scores_of, train, trained

from maskmill.analysis import load_scores
from maskmill.analysis.scores import caveats
from maskmill.core import codebase
from maskmill.core.errors import InputError
from maskmill.core.settings import ComputeSettings
from maskmill.planning.inventory import stale_markers
from maskmill.planning.starting import repair
from maskmill.runs import provenance
from maskmill.runs.code_versions import code_versions
from maskmill.runs.meter import Meter
from maskmill.training.curves import CurveFile

STUDY = RETRIEVAL_ONLY + "grid: {finetune_seeds: [0]}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    plan, _ = trained(folder, STUDY)
    scores_of(plan)
    return folder


@pytest.fixture
def plan(finished, tmp_path):
    return plan_of(shutil.copytree(finished, tmp_path / "copy"), STUDY)


def cut(path, size=None):
    """Truncate a file to `size` bytes, or to half, and return what it held before."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2 if size is None else size])
    return content


def gather_scores(plan):
    return maskmill(
        "scores", plan.out / "study.json", plan.paths.runs, plan.table(), "--whole-study"
    )


def scored_run(plan):
    return plan.paths.folder(plan.cells[0].recipe)


CACHE_FILES = [
    *(f"stores/scenes-*/{name}" for name in ("rows-test.i32", "store.json", "tokenizer.json")),
    *(f"stores/scenes-*/parts/{name}-*" for name in ("texts", "images")),
    *("pmi/*/table.arrow", "pmi/*/groups-*"),
]


@pytest.mark.parametrize("pattern", CACHE_FILES)
def test_a_cut_file_of_the_cache_is_built_again_as_it_was(plan, pattern):
    assert stale_markers(plan) == set()
    path = next(plan.paths.cache.glob(pattern))
    whole = cut(path)
    plan = plan_of(plan.paths.results.parent, STUDY)
    assert any(path.is_relative_to(marker.parent) for marker in stale_markers(plan))
    repair(plan)
    build(plan)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("pattern", ["screens/*/rows-*", "screens/*/screen.json"])
def test_a_cut_screen_is_built_again_as_it_was(tmp_path, pattern):
    plan = own_plan(write_own(tmp_path))
    build(plan)
    path = next(plan.paths.cache.glob(pattern))
    whole = cut(path)
    plan = own_plan(tmp_path)
    repair(plan)
    build(plan)
    assert path.read_bytes() == whole


def test_a_job_does_not_score_part_of_a_split(plan):
    run = scored_run(plan)
    (run / "result.json").unlink()
    cut(next(plan.paths.cache.glob("stores/scenes-*/rows-test.i32")), 16)
    outcome = maskmill("train", run)
    assert outcome.code == 2
    assert "rows-test.i32: it should hold 60 examples" in outcome.err


@pytest.mark.parametrize(
    ("name", "fix"), [("result.json", "redo"), ("outcomes-test.parquet", "rescore")]
)
def test_a_cut_result_is_refused_with_its_fix(plan, name, fix):
    path = scored_run(plan) / name
    cut(path)
    message = gather_scores(plan).err
    assert str(path) in message
    assert f"maskmill {fix}" in message


def test_outcomes_that_are_lost_are_not_taken_for_those_of_an_older_run(plan):
    (scored_run(plan) / "outcomes-test.parquet").unlink()
    assert "it is missing. Restore it, or run `maskmill rescore" in gather_scores(plan).err


def test_a_cut_table_is_refused_even_if_it_ends_with_a_whole_line(plan):
    whole = cut(plan.table(), plan.table().read_bytes().index(b"image_r5,") + 10)
    with pytest.raises(InputError, match=r"scores\.csv: it was cut off or edited"):
        load_scores(plan.table())
    plan.table().write_bytes(b"".join(whole.splitlines(keepends=True)[:3]))
    with pytest.raises(InputError, match="Run the study"):
        load_scores(plan.table())


@pytest.mark.parametrize("lost", [3, 30, 10**6])
def test_cut_curves_block_no_score_and_a_resumed_run_drops_the_half_line(plan, lost):
    before = plan.table().read_text()
    path = plan.paths.folder(plan.runs[0]) / "curves.csv"
    whole = cut(path, -lost).decode()
    assert gather_scores(plan).code == 0
    assert plan.table().read_text() == before
    CurveFile(path, start=4)
    assert path.read_text().splitlines() == whole.splitlines()[: 4 if lost < 100 else 0]


def test_a_run_records_its_code_and_a_table_of_several_versions_is_flagged(plan, monkeypatch):
    run = scored_run(plan)
    made = result(run)["provenance"]
    assert made["code"]["digest"] == codebase.training_digest()
    assert (made["code"]["commit"], made["code"]["dirty"]) == codebase.commit()
    assert {"maskmill", "torch", "transformers"} <= made["packages"].keys()
    assert torch.cpu.get_capabilities()["cpu_name"] in made["machine"]
    assert torch.backends.cpu.get_cpu_capability() in made["machine"]
    assert not any("different code" in text for text in caveats(plan.table()))
    (run / "result.json").unlink()
    monkeypatch.setattr(codebase, "training_digest", lambda: "0123456789abcdef")
    train(run)
    scores_of(plan)
    assert maskmill("report", plan.out).code == 0
    limits = (plan.out / "report.html").read_text().partition("Limits of this study</h2>")[2]
    assert "mix runs made by different code" in limits
    assert f"(code 01234567), such as {run.name}" in limits


def test_another_version_of_torch_is_other_code(plan):
    run = scored_run(plan)
    content = result(run)
    content["provenance"]["packages"]["torch"] = "1.0"
    (run / "result.json").write_text(json.dumps(content))
    scores_of(plan)
    assert ", torch 1.0, such as" in caveats(plan.table())[-1]


def test_a_run_resumed_after_an_upgrade_is_listed_under_both_versions(plan, tmp_path, monkeypatch):
    finished = result(scored_run(plan))
    installed = finished["provenance"]["packages"]
    for version in ("1.0", "1.0", installed["torch"]):
        monkeypatch.setattr(
            provenance, "_installed_packages", lambda v=version: installed | {"torch": v}
        )
        finished["provenance"]["earlier_code"] = provenance.note_attempt(tmp_path)
    versions = code_versions({"run": finished})
    assert [label.rpartition(" torch ")[2] for label in versions] == ["1.0", installed["torch"]]
    assert list(versions.values()) == [["run"], ["run"]]


def test_an_upgrade_during_a_run_is_not_recorded_as_used(tmp_path, monkeypatch):
    provenance.note_attempt(tmp_path)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "999")
    recorded = provenance.provenance(ComputeSettings(accelerator="cpu"), Meter(tmp_path, 1), [])
    assert recorded["packages"]["numpy"] == np.__version__


def test_the_digests_follow_the_package_s_files(tmp_path, monkeypatch):
    monkeypatch.setattr(codebase, "PACKAGE", tmp_path)
    seen = []
    for name in ("training/loop.py", "analysis/report.css", "training/__pycache__/loop.pyc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
        seen.append((codebase.training_digest.__wrapped__(), codebase.package_digest.__wrapped__()))
    training_digests, package_digests = zip(*seen, strict=True)
    assert len(set(training_digests)) == 1  # Only loop.py counts.
    assert len(set(package_digests)) == 2  # report.css counts too, and the .pyc does not.
    assert codebase.commit.__wrapped__() == (None, None)
