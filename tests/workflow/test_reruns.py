"""The real DAG on a study of seconds. Each test leaves the workspace finished."""

import json
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import nbformat
import papermill
import pytest
from helpers import ROOT, Workspace, maskmill, write_study

from maskmill.analysis import load_scores
from maskmill.study.notebooks import SHIPPED

pytestmark = pytest.mark.slow
ANALYSIS = ["notebook_cost", "notebook_rates", "report", "scores"]
ONE_CONFIG = ["finetune_group", "slice_scores"]


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("a user's folder"))
    write_study(space.folder, "grid: {shuffled_control: true}")  # One job does each config.
    space.out = space.folder / "results/study"
    space.first = space.snakemake(study="study.yaml").stdout
    return space


def jobs(space, *arguments):
    return space.jobs(*arguments, study="study.yaml")


def edit_grid(space, text):
    write_study(space.folder, f"grid: {{shuffled_control: true, {text}}}")


def trained(space):
    return {
        p: p.stat().st_mtime_ns for p in space.folder.glob("results/runs/*/weights.safetensors")
    }


def test_one_command_ends_in_the_report(space):
    scores, controls = (load_scores(space.out / name) for name in ("scores.csv", "controls.csv"))
    assert set(scores["task"]) == {"retrieval", "retrieval_zero_shot", "questions", "pairs"}
    assert set(scores["strategy"]) == {"pmi"}
    assert controls["run"].str.startswith("shuffled-uniform-0.15").all()
    assert scores["realised_rate"].between(0.05, 0.3).all()
    assert re.search(r"study \[[#.]+\] \d of \d models pretrained", space.first)
    report = (space.out / "report.html").read_text()
    assert "A &lt;b&gt;tiny&lt;/b&gt; study &amp; 100% $x$" in report
    assert "are no evidence about the papers" in report
    assert report.count('src="data:image/png') == 4
    assert not re.search(r'(src|href)="http', report)


def test_a_piped_run_prints_a_few_lines_and_ends_with_the_report_s_path(space):
    lines = space.first.splitlines()
    assert len(lines) < 20
    assert lines[-1] == "The report is results/study/report.html"


def test_snakemake_s_own_report_holds_the_figures_and_tables(space):
    space.snakemake("--report", "all.zip", study="study.yaml")
    names = {Path(name).name for name in zipfile.ZipFile(space.folder / "all.zip").namelist()}
    assert {"figure2.png", "cost.csv", "scores.csv"} <= names


def archive(space, out, *options):
    results = space.folder / "results"
    return maskmill("archive", "study", "--results", results, "--out", out, *options)


def test_an_archive_rebuilds_the_report_elsewhere(space, tmp_path):
    assert archive(space, tmp_path / "a.zip").code == 0
    shutil.unpack_archive(tmp_path / "a.zip", tmp_path)
    assert list(tmp_path.rglob("*.safetensors")) == []
    rebuilt = tmp_path / "study/results/study"
    for folder in ("figures", "tables"):
        shutil.rmtree(rebuilt / folder)
    (rebuilt / "report.html").unlink()
    unzipped = Workspace(tmp_path / "study", made=True)
    assert unzipped.jobs("--forcerun", "scores") == ANALYSIS
    for name in ("tables/cost.csv", "figures/figure2.png"):
        assert (rebuilt / name).read_bytes() == (space.out / name).read_bytes()
    assert (rebuilt / "report.html").read_text().count('src="data:image/png') == 4


def test_a_second_run_does_nothing(space):
    assert jobs(space) == []


def test_editing_a_notebook_reruns_the_notebooks_and_the_report(space):
    path = space.folder / "notebooks/rates.ipynb"
    shipped = path.read_bytes()
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("print('<i>mine', 6 * 7)"))
    nbformat.write(notebook, path)
    assert jobs(space) == ANALYSIS[:-1]
    assert "&lt;i&gt;mine 42" in (space.out / "report.html").read_text()
    path.write_bytes(shipped)


def test_adding_a_rate_runs_that_config_and_the_analysis_and_it_can_be_asked_for_alone(space):
    before = trained(space)
    edit_grid(space, "rates: [0.15, 0.6, 0.75]")
    assert jobs(space, "--dry-run") == sorted(2 * ONE_CONFIG + ANALYSIS)
    assert jobs(space, "results/study/configs/pmi-0.6.csv") == ONE_CONFIG
    one = load_scores(space.out / "configs/pmi-0.6.csv")
    assert set(one["rate"]) == {0.6}
    assert one["run"].nunique() == 7
    edit_grid(space, "rates: [0.15, 0.6]")
    assert jobs(space) == ANALYSIS
    assert set(load_scores(space.out / "scores.csv")["rate"]) == {0.15, 0.6}
    assert "pmi" in (space.out / "tables/cost.csv").read_text()
    assert before.items() < trained(space).items()


def test_losing_the_cache_or_editing_a_rule_reruns_nothing(space):
    cache = space.folder / "results/cache"
    snakefile = space.folder / "Snakefile"
    rule = shutil.copytree(ROOT / "workflow/rules", space.folder / "rules") / "pretrain.smk"
    snakefile.write_text(
        snakefile.read_text().replace("include: RULES", 'include: "rules/study.smk"')
    )
    cache.rename(cache.with_name("away"))
    rule.write_text(rule.read_text().replace("maskmill train", "maskmill  train"))
    assert jobs(space) == []
    cache.with_name("away").rename(cache)


def test_forcing_a_training_rule_trains_nothing_again(space):
    before = trained(space)
    target = "results/study/configs/pmi-0.15.csv"
    assert jobs(space, target, "--forcerun", "finetune_group") == ONE_CONFIG
    assert trained(space) == before
    jobs(space)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_planning_writes_nothing_even_when_there_is_much_to_repair(space, tmp_path):
    other = Workspace(tmp_path)
    write_study(tmp_path, "grid: {shuffled_control: true}")
    assert "finetune_group" in jobs(other, "--dry-run")
    assert not (tmp_path / "results").exists()

    subprocess.run(["cp", "-a", space.folder / "results", tmp_path], check=True)
    next(tmp_path.glob("results/cache/stores/scene_pairs-*/parts/texts-*")).unlink()
    next(tmp_path.glob("results/runs/pmi-0.15-p0-scene_pairs-f0-*/result.json")).unlink()
    before = files_in(tmp_path / "results")
    assert jobs(other, "--dry-run") == sorted([*ONE_CONFIG, *ANALYSIS, "store"])
    for command in ("plan", "status"):
        assert (
            maskmill(command, tmp_path / "study.yaml", "--results", tmp_path / "results").code == 0
        )
    assert files_in(tmp_path / "results") == before


def test_a_removed_run_is_made_again_with_the_same_scores(space):
    before = (space.out / "scores.csv").read_text()
    shutil.rmtree(next(space.folder.glob("results/runs/pmi-0.15-p0-scene_pairs-f1-*")))
    assert jobs(space, "--dry-run") == sorted(ONE_CONFIG + ANALYSIS)
    assert jobs(space, "results/study/configs/pmi-0.15.csv") == ONE_CONFIG
    assert jobs(space, "results/study/scores.csv") == ["scores"]
    assert (space.out / "scores.csv").read_text() == before
    jobs(space)


def test_one_task_or_one_seed_can_be_asked_for_and_a_partial_report_marks_the_rest(space):
    edit_grid(space, "rates: [0.15, 0.6], finetune_seeds: [0, 1, 2]")
    assert jobs(space, "results/study/seeds/f2.csv", "--dry-run") == [
        *6 * ["finetune"],
        "slice_scores",
    ]
    assert jobs(space, "results/study/tasks/pairs.csv") == ["finetune", "finetune", "slice_scores"]
    assert jobs(space, "partial") == ["partial"]
    report = (space.out / "partial/report.html").read_text()
    assert "Unfinished: 5 of 24 scored runs are missing" in report
    edit_grid(space, "rates: [0.15, 0.6]")
    jobs(space)


def test_a_purge_of_single_files_is_mended_and_a_moved_folder_trains_nothing(space, tmp_path):
    moved = Workspace(tmp_path)
    for name in ("results", "study.yaml", "tiny.yaml"):
        subprocess.run(["cp", "-R", space.folder / name, tmp_path], check=True)
    for part in tmp_path.glob("results/cache/stores/scene_pairs-*/parts/texts-*"):
        part.unlink()
    maskmill("redo", next(tmp_path.glob("results/runs/pmi-0.15-p0-scene_pairs-f0-*")))
    ran = moved.jobs("results/study/scores.csv", study="study.yaml")
    assert ran == ["finetune_group", "scores", "store"]
    assert (tmp_path / "results/study/scores.csv").read_text() == (
        space.out / "scores.csv"
    ).read_text()


def test_an_own_notebook_joins_with_its_parameters(space):
    cells = ["scores_path = None\nword = 'a'", "print(word, len(open(scores_path).read()) > 0)"]
    cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
    cells[0].metadata["tags"] = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), space.folder / "my notebook.ipynb")
    mine = {"path": "my notebook.ipynb", "parameters": {"word": "$(second) <i>"}}
    listed = dict.fromkeys(SHIPPED) | {"mine": mine}
    write_study(space.folder, f"notebooks: {json.dumps(listed)}", "own")
    space.snakemake(study="own.yaml")
    assert "$(second) &lt;i&gt; True" in (space.folder / "results/own/report.html").read_text()


def test_the_notebook_on_using_a_model_runs(space):
    folder = space.folder / "notebooks"
    executed = papermill.execute_notebook(
        folder / "use_a_model.ipynb",
        None,
        {"study_dir": str(space.out), "strategy": "pmi", "rate": 0.15},
        cwd=folder,
    )
    answer, judged = (each.data["text/plain"] for each in executed.cells[-1].outputs)
    assert re.search(r"upper left object\? +[a-z]+", answer)
    assert re.search(r"red square. +0\.\d+", judged)


def test_an_exported_model_is_imported_and_finetuned_to_the_same_scores(space):
    runs = space.folder / "results/runs"
    ours = load_scores(space.out / "configs/pmi-0.15.csv")
    assert maskmill("export", runs / ours["pretrain_run"][0], space.folder / "hf").code == 0
    assert maskmill("import", space.folder / "hf", runs / "theirs").code == 0
    text = "grid: {strategies: [], imported: [theirs]}\ntasks: {pairs: null, questions: null}"
    write_study(space.folder, text, "imported")
    space.snakemake(study="imported.yaml")
    theirs = load_scores(space.folder / "results/imported/scores.csv")
    assert (
        theirs["value"].tolist() == ours[ours["task"].str.startswith("retrieval")]["value"].tolist()
    )
    write_study(space.folder, text + "\nmodel: {layers: 3}", "imported")
    assert (
        "needs model.layers to be 2" in space.snakemake(study="imported.yaml", check=False).stdout
    )
