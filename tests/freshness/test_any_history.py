"""Whatever was edited, restored, cut or deleted, a rerun leaves what a first run would.

The planner, the removals and the steps are the real ones. A loop stands in for Snakemake, which
here remakes only what it is told to, and notebooks run in this process.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import nbformat
import pytest
from helpers import RETRIEVAL_ONLY, STUDIES, TINY_STUDY
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from runs import build, train

from maskmill.analysis.report import notebook as notebooks
from maskmill.core import codebase
from maskmill.planning import starting
from maskmill.planning.inventory import always_due, outdated
from maskmill.planning.manifests import manifests
from maskmill.planning.plan import Plan
from maskmill.runs import seals
from maskmill.runs.scores import enter_score, gather
from maskmill.study.notebooks import SHIPPED

RATES = ([0.15], [0.6], [0.15, 0.6])
NO_SHIPPED_NOTEBOOKS = dict.fromkeys(SHIPPED)


def plan_in(folder, rates, names):
    (folder / "tiny.yaml").write_text(TINY_STUDY)
    listed = NO_SHIPPED_NOTEBOOKS | {name: {"path": f"{name}.ipynb"} for name in names}
    grid = f"grid: {{strategies: [uniform], rates: {rates}, finetune_seeds: [0]}}"
    text = f"extends: tiny\n{RETRIEVAL_ONLY}{grid}\nnotebooks: {json.dumps(listed)}"
    (folder / "study.yaml").write_text(text)
    return Plan.from_config(
        {"study": folder / "study.yaml", "results": folder / "results"}, STUDIES
    )


def execute(source, written, cwd, **_):
    """Stand in for papermill: write the figure that the notebook's one cell names.

    Its content depends on the scores, a helper module and the package's code.
    """
    figure = nbformat.read(source, 4).cells[0].source
    helper = cwd.parents[2] / "helper.py"
    path = cwd.parent / "figures" / figure
    path.parent.mkdir(exist_ok=True)
    drawn = (cwd.parent / "scores.csv").read_text() + helper.read_text() + codebase.package_digest()
    path.write_text(drawn)
    shutil.copyfile(source, written)


def write_report(out, executed):
    inputs = seals.report_inputs(out, executed)
    shown = [out / "scores.csv", *executed, *sorted(out.glob("figures/*"))]
    (out / "report.html").write_text("".join(path.read_text() for path in shown))
    seals.write_seal(out / "report.html", inputs, [out / "report.html"])


def make(plan, slice_only=False):
    """Stand in for Snakemake: remake the outdated outputs, or only the tables of the tasks."""
    found = outdated(plan, Path(), () if slice_only else always_due(plan, Path()))
    wanted = plan.notebooks(Path())
    starting.remove_outdated(plan, found)
    starting.write_manifests(plan)
    table_folder = "tasks" if slice_only else plan.name
    for each in manifests(plan):
        if each.table in found.outputs and each.table.parent.name == table_folder:
            gather(each.path, plan.paths.runs, each.table, not slice_only, None)
    executed = [plan.out / f"notebooks/{notebook.name}.ipynb" for notebook in wanted]
    for notebook, path in zip(wanted, executed, strict=True):
        if path in found.outputs and not slice_only:
            notebooks.run_notebook(notebook, plan.out)
    if plan.out / "report.html" in found.outputs and not slice_only:
        write_report(plan.out, executed)


def visible_files(out):
    return {p.relative_to(out): p.read_bytes() for p in out.rglob("[!.]*") if p.is_file()}


class History(RuleBasedStateMachine):
    def __init__(self, runs):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=runs.parent.parent))
        shutil.copytree(
            runs,
            self.folder / "results/runs",
            ignore=shutil.ignore_patterns("*.safetensors", "tensorboard"),
        )
        self.rates = RATES[0]
        self.names = ("a", "b")
        self.code = "first"
        self.plans = {}
        self.out = self.folder / "results/study"
        for name in self.names:
            self.edit_notebook(name, "one")
        self.edit_helper("1")
        self.rerun(slice_only=False)
        self.back_up()

    def write_with_old_date(self, path, text):
        """Every edit looks like a file that was restored with its old date."""
        path.write_text(text)
        os.utime(path, (0, 0))

    @rule(rates=st.sampled_from(RATES), names=st.sampled_from([("a",), ("b", "a"), ("a", "b")]))
    def edit_study(self, rates, names):
        self.rates = rates
        self.names = names

    @rule(name=st.sampled_from("ab"), figure=st.sampled_from(["one", "two"]))
    def edit_notebook(self, name, figure):
        cell = nbformat.v4.new_code_cell(f"{name}-{figure}.png", id="x")
        self.write_with_old_date(
            self.folder / f"{name}.ipynb", nbformat.writes(nbformat.v4.new_notebook(cells=[cell]))
        )

    @rule(text=st.sampled_from("12"))
    def edit_helper(self, text):
        self.write_with_old_date(self.folder / "helper.py", text)

    @rule(code=st.sampled_from(["first", "second"]))
    def edit_package(self, code):
        self.code = code

    @rule(value=st.sampled_from([None, 7.0, 8.0]))
    def enter(self, value):
        for run in self.folder.glob("results/runs/*-f0-*"):
            (run / "entered.json").unlink(missing_ok=True)
            if value:
                enter_score(run, "server", "accuracy", value)

    @rule(which=st.integers(0, 60), delete=st.booleans())
    def cut_or_delete(self, which, delete):
        if files := sorted(
            path for path in self.out.rglob("*") if path.is_file() and "seal" not in path.name
        ):
            path = files[which % len(files)]
            if delete:
                path.unlink()
            else:
                os.truncate(path, path.stat().st_size // 2)

    @rule()
    def back_up(self):
        shutil.rmtree(self.folder / "backup", ignore_errors=True)
        shutil.copytree(self.out, self.folder / "backup")

    @rule(which=st.integers(0, 60) | st.none())
    def restore(self, which):
        """Restore all of the backup, or one file of it."""
        backup = self.folder / "backup"
        if which is None:
            shutil.rmtree(self.out)
            shutil.copytree(backup, self.out)
        elif files := sorted(
            name
            for name in visible_files(backup)
            if name.parts[0] != "figures" or (self.out / name).exists()
        ):
            name = files[which % len(files)]
            (self.out / name).parent.mkdir(exist_ok=True)
            shutil.copy2(backup / name, self.out / name)

    @rule(slice_only=st.booleans())
    def rerun(self, slice_only):
        key = (str(self.rates), self.names)
        if key not in self.plans:
            self.plans[key] = plan_in(self.folder, self.rates, self.names)
        plan = self.plans[key]
        with patch.object(codebase, "package_digest", lambda: self.code):
            make(plan, slice_only)
            left = visible_files(self.out)
            assert outdated(plan, Path()).files == set()
            kept = self.out.rename(self.folder / "kept")
            make(plan)
            make(plan, slice_only=True)
        first = visible_files(self.out)
        shutil.rmtree(self.out)
        kept.rename(self.out)
        if slice_only:  # No notebook ran, so their figures may be of an earlier helper.
            left = {name: content for name, content in left.items() if name.suffix == ".csv"}
        assert left.items() <= first.items()
        if not slice_only:
            assert {name.parts[0] for name in first.keys() - left.keys()} <= {"tasks"}

    def teardown(self):
        self.rerun(slice_only=False)
        shutil.rmtree(self.folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    plan = build(plan_in(tmp_path_factory.mktemp("history"), RATES[-1], ()))
    train(*map(plan.paths.folder, plan.runs))
    return plan.paths.runs


def test_a_rerun_leaves_what_a_first_run_would(runs):
    with (
        patch.object(notebooks.papermill, "execute_notebook", execute),
        patch.object(notebooks.papermill, "inspect_notebook", lambda _: {}),
    ):
        options = settings(max_examples=12, stateful_step_count=10)
        run_state_machine_as_test(lambda: History(runs), settings=options)
