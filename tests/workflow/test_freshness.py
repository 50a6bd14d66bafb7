"""The real workflow redoes what is stale after a restore or an edit, and locks out a second run."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from helpers import ROOT, Workspace, maskmill
from own_data import STUDY, paint, write_own
from PIL import Image

from maskmill.analysis import load_scores

pytestmark = pytest.mark.slow
SCENES = STUDY.replace("mine", "scenes").replace(
    "tagger: en_core_web_sm", "tokenizer: scenes, tagger: scenes"
)
SCENES = SCENES.replace("notebooks: {", "notebooks: {mine: {path: mine.ipynb}, ")
SCENES += "datasets: {scenes: {source: scenes, sizes: {train: 40, dev: 10, test: 12}}}\n"
CELL = "import helper, os\nos.makedirs('../tables', exist_ok=True)\n"
CELL += "open(f'../tables/{helper.NAME}', 'w').write(open('../scores.csv').read())"


def set_up(folder):
    space = Workspace(folder)
    (folder / "scenes.yaml").write_text(SCENES)
    (folder / "helper.py").write_text("NAME = 'one.txt'")
    cell = nbformat.v4.new_code_cell("import sys\nsys.path.append('../../..')\n" + CELL)
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), folder / "mine.ipynb")
    space.results = folder / "results"
    space.out = folder / "results/scenes"
    return space


def edit(path, old, new):
    """Replace text in a file but keep its date, so that Snakemake alone would not notice."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def copy(source, to):
    subprocess.run(["cp", "-a", source, to], check=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    space = set_up(tmp_path_factory.mktemp("first checkout"))
    space.snakemake("all", "results/scenes/tasks/retrieval.csv", study="scenes.yaml")
    return space


@pytest.fixture
def space(finished, tmp_path):
    """Return a new workspace with a copy of the finished study's results."""
    space = set_up(tmp_path)
    for name in ("mine.ipynb", "results"):
        copy(finished.folder / name, tmp_path)
    return space


def jobs(space, *arguments, **options):
    return space.jobs(*arguments, study="scenes.yaml", **options)


def test_another_checkout_and_a_cut_table(space):
    assert jobs(space, "results/scenes/scores.csv") == []
    whole = (space.out / "scores.csv").read_text()
    edit(space.out / "scores.csv", whole[whole.index("image_r5,") + 10 :], "")
    assert jobs(space) == ["notebook_mine", "report", "scores"]
    assert (space.out / "tables/one.txt").read_text() == whole


def test_a_restored_backup_does_not_pass_for_the_edited_study(space):
    copy(space.results, space.folder / "backup")
    edit(space.folder / "scenes.yaml", "rates: [0.15]", "rates: [0.6]")
    jobs(space)
    assert [path.name for path in space.out.glob("configs/*.csv")] == ["uniform-0.6.csv"]
    shutil.rmtree(space.results)
    copy(space.folder / "backup", space.results)
    assert "finetune_group" in jobs(space)
    assert set(load_scores(space.out / "scores.csv")["rate"]) == {0.6}
    assert not (space.results / "set-aside").exists()


def test_a_notebook_s_helper_is_followed_and_a_user_s_edit_is_kept(space):
    edit(space.folder / "helper.py", "one", "another")
    assert jobs(space) == ["notebook_mine", "report"]
    assert [path.name for path in space.out.rglob("*.txt")] == ["another.txt"]
    edit(space.out / "notebooks/mine.ipynb", "import sys", "import sys  # my thought")
    (space.out / "notes.txt").write_text("mine")
    assert jobs(space) == ["notebook_mine", "report"]
    assert sorted(path.name for path in space.out.rglob("*.txt")) == ["another.txt", "notes.txt"]
    assert "my thought" in next(space.results.glob("set-aside/*/scenes/notebooks/*")).read_text()


def test_a_removed_score_leaves_no_table_or_report_that_shows_it(space):
    run = next(space.results.glob("runs/*zero_shot*"))
    maskmill("enter", run, "--split", "server", "--value", 77.7)
    jobs(space, "all", "results/scenes/tasks/retrieval.csv")
    (run / "entered.json").unlink()
    assert jobs(space, "results/scenes/scores.csv") == ["scores"]
    assert not [p for p in space.out.rglob("*.*") if p.is_file() and b"77.7" in p.read_bytes()]


def test_edited_code_remakes_the_report_and_is_flagged_in_it(space):
    package = shutil.copytree(ROOT / "src", space.folder / "src") / "maskmill"
    for name in ("workflow", "notebooks"):
        shutil.copytree(ROOT / name, package / "template" / name)
    env = {"PYTHONPATH": str(package.parent)}
    edit(package / "analysis/report/page.py", "Mean scores in percent", "CHANGED")
    assert jobs(space, env=env) == ["notebook_mine", "report", "scores", "slice_scores"]
    report = (space.out / "report.html").read_text()
    assert "CHANGED" in (space.out / "tables/scores.md").read_text()
    assert "different code" not in report
    edit(package / "training/loop.py", '["peak_lr"] * factor', '["peak_lr"] * 0')
    edit(space.folder / "scenes.yaml", "rates: [0.15]", "rates: [0.15], pretrain_seeds: [0, 1]")
    assert "different code" in space.snakemake(study="scenes.yaml", env=env).stdout
    assert "different code" in (space.out / "report.html").read_text()


def test_a_refused_second_command_leaves_the_first_to_finish(space):
    edit(space.folder / "scenes.yaml", "rates: [0.15]", "rates: [0.15, 0.6]")
    waiting = (
        "import os, time\nwhile not os.path.exists('../../../go'): time.sleep(0.1)\nimport helper"
    )
    edit(space.folder / "mine.ipynb", "import helper", waiting.replace("\n", "\\n"))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(space.snakemake, study="scenes.yaml", check=False)
        while not (first.done() or list(space.results.glob("runs/uniform-0.6*/spec.json"))):
            time.sleep(0.1)
        manifest = (space.out / "study.json").read_text()
        edit(space.folder / "scenes.yaml", "0.6]", "0.6, 0.75]")
        try:
            assert "finetune_group" in jobs(space, "--dry-run")
            second = space.snakemake(study="scenes.yaml", check=False)
        finally:
            (space.folder / "go").touch()
    assert second.returncode == 2
    assert "another Snakemake is running" in second.stdout
    assert (space.out / "study.json").read_text() == manifest
    assert not list(space.results.glob("runs/uniform-0.75*"))
    assert "was edited while it ran" in first.result().stdout
    assert first.result().returncode == 1


def test_recording_a_running_study_is_no_edit(space):
    (space.folder / "scenes.yaml").write_text(SCENES + "record: kept\n")
    recording = "import os; os.system('cd ../../.. && maskmill record scenes.yaml'); import helper"
    edit(space.folder / "mine.ipynb", "import helper", recording)
    finished = space.snakemake(study="scenes.yaml", check=False)
    assert list(space.folder.glob("kept/runs/*/result.json"))
    assert finished.returncode == 0, finished.stdout


@pytest.mark.parametrize("jobs_per_store", [1, 2])
def test_two_studies_build_one_store_and_one_run_at_once(tmp_path, jobs_per_store):
    space = set_up(tmp_path)
    edit(tmp_path / "scenes.yaml", "source: scenes", f"source: scenes, jobs: {jobs_per_store}")
    shutil.copy(tmp_path / "scenes.yaml", tmp_path / "twin.yaml")

    def run(name):
        space.snakemake(f"results/{name}/scores.csv", study=f"{name}.yaml", cores=1)
        return (space.results / name / "scores.csv").read_text()

    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(run, ("scenes", "twin")))) == 1


@pytest.mark.parametrize("folder", ["007", "1e3"])
def test_a_results_folder_that_looks_like_a_number(tmp_path, folder):
    printed = set_up(tmp_path).snakemake("--dry-run", study="scenes.yaml", results=folder).stdout
    assert f"output: {folder}/scenes/report.html" in printed


@pytest.mark.usefixtures("bert", "spacy_model")
def test_a_thin_image_is_shown_rejects_are_reported_and_their_return_stops_the_study(tmp_path):
    space = Workspace(write_own(tmp_path))
    Image.new("1", (200_000, 1)).save(tmp_path / "photos/000.bmp")
    (tmp_path / "photos/005.bmp").unlink()
    capped = ["sh", "-c", 'ulimit -d 3000000; exec "$@"', "sh", sys.executable, "-m", "snakemake"]
    arguments = ["prepare", "--cores=1", "--config", "study=own.yaml"]
    done = subprocess.run([*capped, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Rejected: 1 of 30 records (1 texts of missing" in done.stderr
    paint(tmp_path, 5)
    refused = space.snakemake(study="own.yaml", check=False)
    assert refused.returncode == 2
    assert "005.bmp has appeared" in refused.stdout
