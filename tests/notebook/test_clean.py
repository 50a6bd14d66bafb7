"""`maskmill clean`, on studies that were trained in this process."""

import shutil
from pathlib import Path

import pytest
from helpers import RETRIEVAL_ONLY, STUDIES, maskmill, write_study
from runs import build, plan_of, trained

from maskmill.cluster import driver
from maskmill.core import slurm
from maskmill.core.errors import InputError
from maskmill.core.files import lease, write_text
from maskmill.planning import budget
from maskmill.planning.origins import note_origin, register_user, require_own_folder
from maskmill.planning.plan import Plan
from maskmill.planning.starting import register_use
from maskmill.runs.ledger import Watch

BOTH = RETRIEVAL_ONLY + "grid: {strategies: [uniform, pmi], finetune_seeds: [0]}"
UNIFORM = BOTH.replace(", pmi", "")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    trained(folder, BOTH)
    return folder


@pytest.fixture
def results(finished, tmp_path, monkeypatch):
    """The results of a study of uniform and PMI masking that has since dropped PMI."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "space"))
    return build(plan_of(tmp_path / "space", UNIFORM)).paths.results


def unused(results, *options):
    listed = maskmill("clean", "--results", results, "--json", *options).json["unused"]
    return sorted(f"{each['kind']} {each['path'].rpartition('/')[2][:-11]}" for each in listed)


def files_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def is_of_pmi(path):
    return "/runs/pmi-" in str(path) or "/cache/pmi/" in str(path)


OF_PMI = [
    "PMI table paper",
    "run pmi-0.15-p0",
    "run pmi-0.15-p0-scenes-f0",
    "run pmi-0.15-p0-scenes-zero_shot",
]


def test_unused_runs_and_caches_are_listed_with_their_sizes_and_kept(results):
    before = files_in(results)
    assert unused(results) == OF_PMI
    of_pmi = [size for path, size in before.items() if is_of_pmi(path)]
    assert maskmill("clean", "--json").json["bytes"] == sum(of_pmi)
    assert "--yes deletes them" in maskmill("clean").out
    assert files_in(results) == before


def test_yes_deletes_them_and_leaves_the_study_finished(results):
    before = files_in(results)
    assert unused(results, "--yes") == OF_PMI
    kept = {path: size for path, size in before.items() if not is_of_pmi(path)}
    assert files_in(results) == kept
    assert plan_of(results.parent, UNIFORM).to_do() == []


def test_a_copy_of_the_study_file_from_before_the_edit_keeps_its_runs(results):
    write_study(results.parent, BOTH, "as_it_was")
    (results.parent / "notes.yaml").write_text("shopping: [milk]")
    assert unused(results) == []


def test_two_workspaces_that_link_to_one_results_folder_cannot_share_a_name(tmp_path, monkeypatch):
    def plan_in(name, text):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        Path("results").symlink_to(tmp_path / "scratch")
        return Plan.from_config({"study": write_study(Path(), text)}, STUDIES)

    (tmp_path / "scratch").mkdir()
    first = plan_in("a", BOTH)
    note_origin(first)
    require_own_folder(first)
    with pytest.raises(InputError, match=r"holds the results of \S+/a/study.yaml"):
        require_own_folder(plan_in("b", UNIFORM))


def test_deleting_a_study_s_folder_releases_all_but_what_a_person_put_there(results):
    (results / "runs/imported").mkdir()
    (results / "runs/imported/weights.safetensors").write_text("no spec, so not ours to remake")
    shutil.rmtree(results / "study")
    maskmill("clean", "--yes")
    assert [path.name for path in results.glob("runs/*")] == ["imported"]
    assert list(results.glob("cache/*/*/spec.json")) == []


def other_study(results, **config):
    path = write_study(results.parent, BOTH, "other")
    return build(Plan.from_config({"study": path, "results": results} | config, STUDIES))


def test_what_another_study_shares_is_kept(results):
    other_study(results)
    assert unused(results) == []


def test_a_cache_that_another_results_folder_uses_is_kept(results):
    elsewhere = results.with_name("elsewhere")
    other_study(elsewhere, cache=results / "cache")
    register_user(results / "cache", elsewhere)
    assert unused(results) == OF_PMI[1:]


def test_what_the_study_s_file_asks_for_today_is_kept(results):
    write_study(results.parent, BOTH)
    assert unused(results) == []


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("from_inside", [True, False])
def test_a_moved_or_copied_workspace_goes_by_its_own_file(
    results, monkeypatch, relocate, from_inside
):
    new = results.parent.parent / "deeper/new"
    new.parent.mkdir()
    relocate(results.parent, new)
    monkeypatch.chdir(new if from_inside else new.parent)
    assert unused(new / "results") == OF_PMI
    write_study(new, BOTH)
    assert unused(new / "results") == []


def test_a_study_whose_file_is_lost_keeps_every_run_that_it_has_had(results):
    budget.publish(plan_of(results.parent, BOTH))
    budget.publish(plan_of(results.parent, UNIFORM))
    (results.parent / "study.yaml").rename(results.parent / "renamed.yaml")
    assert unused(results) == []
    (results / "study/.origin.json").unlink()
    assert "maskmill migrate" in maskmill("clean", "--yes").err
    assert len(list(results.glob("runs/pmi-*"))) == 3


def test_another_file_of_the_same_name_is_refused_the_folder(results):
    (results.parent / "second").mkdir()
    path = write_study(results.parent / "second", BOTH)
    second = Plan.from_config({"study": path, "results": results}, STUDIES)
    with pytest.raises(InputError, match="which has the same name"):
        require_own_folder(second)
    require_own_folder(plan_of(results.parent, BOTH))


@pytest.mark.parametrize("linked", ["runs", "study", "cache"])
def test_a_link_behind_which_it_cannot_see_stops_it(results, linked):
    away = (results / linked).rename(results.parent / "away")
    (results / linked).symlink_to(away if linked == "runs" else "/not/mounted")
    before = files_in(results.parent)
    refused = maskmill("clean", "--yes")
    assert refused.code == 2
    assert f"results/{linked}: this" in refused.err
    assert files_in(results.parent) == before


@pytest.mark.parametrize("pattern", ["runs", "runs/*"])
def test_runs_that_another_workspace_links_to_are_kept(results, pattern):
    elsewhere = results.with_name("elsewhere")
    for path in results.glob(pattern):
        link = elsewhere / path.relative_to(results)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    register_use(other_study(elsewhere))
    assert unused(results) == []


def test_hours_stay_spent_after_an_edit_a_redo_and_a_clean(results):
    for run in results.glob("runs/*"):
        (run / "device-seconds.json").write_text('{"attempt": 3600}')
    budget.publish(plan_of(results.parent, BOTH))
    redone = next(results.glob("runs/uniform-*-f0-*"))
    (redone / "device-seconds.json").write_text('{"attempt": 3600, "since": 3600}')
    assert maskmill("redo", redone).code == 0
    edited = plan_of(results.parent, UNIFORM + "\npretrain: {lr: 0.5}\nbudget: {gpu_hours: 7}")
    budget.publish(build(edited))
    assert len(unused(results, "--yes")) == 6
    assert budget.spent(edited) == 7
    assert "has spent 7 GPU-hours" in budget.used_up(edited)
    assert Watch(edited.budget_file, edited.paths, 1, True).used_up()
    assert "Spent: 7 device-hours" in maskmill("status", "study.yaml").out


def test_a_running_finetune_is_kept_with_all_that_it_reads(results):
    with lease(next(results.glob("runs/pmi-*-f0-*"))):
        assert unused(results, "--yes") == ["run pmi-0.15-p0-scenes-zero_shot"]


def test_the_runs_of_a_queued_job_are_kept(results, monkeypatch):
    parent = next(results.glob("runs/pmi-0.15-p0-??????????")).name
    job = slurm.SlurmJob("7", "PENDING", "maskmill", f"rule_finetune_group_wildcards_{parent}_ab")
    monkeypatch.setattr(slurm, "jobs_for", lambda _: [job])
    assert unused(results) == []


def test_nothing_is_deleted_while_a_submitted_study_waits_in_the_queue(results, monkeypatch):
    job = slurm.SlurmJob("7", "PENDING", driver._driver_name(plan_of(results.parent, UNIFORM)), "")
    (results / "logs/study").mkdir(parents=True, exist_ok=True)
    (results / "logs/study/snakemake.log").touch()
    monkeypatch.setattr(slurm, "jobs", lambda _: [job])
    assert "job 7 is queued to run a study" in maskmill("clean", "--yes").err
    assert len(list(results.glob("runs/pmi-*"))) == 3


def test_a_results_folder_that_shares_the_cache_and_cannot_be_seen_stops_it(results):
    register_user(results / "cache", results.with_name("unmounted"))
    assert "unmounted uses " in maskmill("clean", "--yes").err
    assert len(list(results.glob("cache/pmi/*"))) == 1


def test_a_study_file_with_a_typo_stops_it(results):
    write_study(results.parent, BOTH + "\ngird: {}")
    assert "Did you mean 'grid'" in maskmill("clean", "--yes").err
    assert len(list(results.glob("runs/pmi-*"))) == 3


def test_a_downloaded_model_is_deleted_and_one_that_a_person_put_there_is_not(results):
    for name in ("org/fetched", "mine"):
        write_text(results / f"cache/models/{name}/config.json", "{}")
    write_text(results / "logs/download/org/fetched/config.json.log", "")
    maskmill("clean", "--yes")
    assert [path.parent.name for path in results.glob("cache/models/**/*.json")] == ["mine"]


def test_nothing_is_deleted_if_a_study_s_list_of_runs_is_cut_off(results):
    manifest = results / "study/study.json"
    manifest.write_text(manifest.read_text()[:200])
    before = files_in(results)
    refused = maskmill("clean", "--yes")
    assert refused.code == 2
    assert "study/study.json" in refused.err
    assert files_in(results) == before
