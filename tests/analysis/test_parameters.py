"""What people type in a notebook's parameters cell, and what the notebooks do with it."""

import json
import shutil
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import planted
import pytest
from helpers import ROOT
from PIL import Image

from maskmill import analysis
from maskmill.errors import InputError
from maskmill.study.notebooks import SHIPPED

DRAWING = [name for name, products in SHIPPED.items() if f"figures/{name}.png" in products]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Return a workspace with the reference results, and work in its notebooks folder."""
    left_out = shutil.ignore_patterns("runs", "figures", "tables")
    shutil.copytree(ROOT / "results/reference", tmp_path / "results/reference", ignore=left_out)
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    return tmp_path


@pytest.fixture
def lone_arm(workspace):
    """Return the folder of a study that ran only span masking at 60%."""
    folder = workspace / "results/lone"
    (folder / "notebooks").mkdir(parents=True)
    scores = planted.grid(planted.story, measures=planted.MEASURES[:1], rates=(0.6,))
    scores.query("strategy == 'span'").to_csv(folder / "scores.csv", index=False)
    return folder


def code_cells(notebook):
    cells = nbformat.read(ROOT / f"notebooks/{notebook}.ipynb", 4).cells
    return [cell.source for cell in cells if cell.cell_type == "code"]


@pytest.fixture
def run(monkeypatch):
    """Return a function that runs a notebook in this process, and returns its variables.

    It fails if the notebook shows an empty table, an empty panel, or a figure with nothing on it.
    """

    def show_figure():
        figure = plt.gcf()
        panels = [axes for axes in figure.axes if axes.axison]
        assert all(axes.has_data() for axes in panels)
        if not any(axes.has_data() for axes in figure.axes):
            assert figure.texts[0].get_text().endswith(".")
        plt.close("all")

    def display(shown):
        assert not (isinstance(shown, pd.DataFrame) and shown.empty)

    def run_cells(notebook, **parameters):
        parameters_cell, *cells = code_cells(notebook)
        variables = {}
        exec(parameters_cell, variables)
        variables |= parameters
        for cell in cells:
            exec(cell, variables)
        return variables

    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", show_figure)
    monkeypatch.setattr("IPython.display.display", display)
    with matplotlib.rc_context(), pd.option_context("display.max_colwidth", 50):
        yield run_cells


def refusal(function, *arguments, **options):
    """Return the message of the InputError, which must be one line."""
    with pytest.raises(InputError) as caught:
        function(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("typed", "rate"),
    [
        *((typed, 0.6) for typed in (60, 60.0, "60", "60%", " 60 % ", "0.6", 0.6)),
        *((typed, 1) for typed in (1, "1", 100, "100%")),
        *((typed, 0) for typed in (0, "0%")),
        ("1%", 0.01),
        (33.3, 0.333),
    ],
)
def test_a_rate_is_a_share_or_a_percentage(typed, rate):
    assert analysis.parse_rate(typed) == rate


@pytest.mark.parametrize("typed", [1.5, "0.6%"])
def test_an_ambiguous_rate_is_refused(typed):
    assert "is ambiguous" in refusal(analysis.parse_rate, typed)


@pytest.mark.parametrize("typed", [-1, 101, "0,6", "", "high", "nan", True, None, [0.15, 0.6]])
def test_a_value_that_is_not_a_rate_is_refused(typed):
    assert refusal(analysis.parse_rate, typed, "low").startswith("low: ")


@pytest.mark.parametrize("typed", ["span, Whole Word", ["SPAN", "whole-word"], "span,whole_word,"])
def test_names_come_in_any_case_as_a_list_or_with_commas(workspace, typed):
    chosen = analysis.open_study("flickr8k").choose(typed, metrics="Image R@1")
    assert chosen.names == {"strategy": ["span", "whole_word"], "metric": ["image_r1"]}


def test_an_exact_name_wins_and_an_ambiguous_one_is_refused():
    valid = ["Mine", "mine", "a, b"]
    assert analysis.parse_choice("mine", valid, "focus") == "mine"
    assert analysis.parse_choice("a, b", valid, "focus") == "a, b"
    assert "could be Mine or mine" in refusal(analysis.parse_choice, "MINE", valid, "focus")
    assert "takes one name" in refusal(analysis.parse_choice, "Mine, mine", valid, "focus")


@pytest.mark.parametrize("working_dir", [".", "notebooks", "results/lone/notebooks"])
@pytest.mark.parametrize(
    "typed",
    [
        "flickr8k",
        "Flickr8K",
        "flickr8k-grid",
        ["flickr8k"],
        "results/reference/flickr8k",
        "results/reference/flickr8k/study.json",
        Path("results/reference/flickr8k/scores.csv"),
    ],
)
def test_a_study_is_found_by_name_folder_or_file(
    workspace, lone_arm, monkeypatch, working_dir, typed
):
    monkeypatch.chdir(workspace / working_dir)
    assert analysis.find_scores(typed).samefile(workspace / "results/reference/flickr8k/scores.csv")


def test_own_results_come_before_the_reference(workspace, lone_arm):
    own = lone_arm.rename(workspace / "results/flickr8k")
    assert analysis.find_scores("flickr8k").samefile(own / "scores.csv")


def test_a_missing_path_is_not_taken_for_a_name(workspace):
    assert "Valid: " in refusal(analysis.find_scores, "../results/flickr8k/scores.csv")


def test_data_may_be_unprepared_but_its_study_must_be_known(workspace):
    for typed in ("demo", "../results/demo/data.json", "flickr8k"):
        assert not analysis.find_data(typed).exists()
    for typed in ("demmo", "../results/demmo/data.json", None):
        assert "Valid: " in refusal(analysis.find_data, typed)
    data = workspace / "results/flickr8k-grid/data.json"
    data.parent.mkdir()
    data.touch()
    assert analysis.find_data("flickr8k").samefile(data)


def test_a_folder_without_data_is_known_from_any_working_directory(lone_arm, monkeypatch):
    (lone_arm / "scores.csv").rename(lone_arm / "mine.csv")
    assert analysis.find_data("results/lone").resolve() == lone_arm / "data.json"
    monkeypatch.chdir(lone_arm)
    assert analysis.find_data("data.json").resolve() == lone_arm / "data.json"


def test_two_equal_rates_are_refused(workspace, run):
    assert refusal(run, "table4", low=60).startswith("low and high are both 60%")


def test_a_case_that_was_not_recorded_is_refused(workspace, run):
    assert refusal(run, "vilem_figure1", case=3).endswith("Valid: 0, 1, 2.")


@pytest.mark.parametrize(
    ("parameters", "right_value"),
    [
        ({"scores_path": "flikr8k"}, "flickr8k"),
        ({"focus": "spam"}, "span"),
        ({"strategies": "uniform, spam"}, "span"),
        ({"tasks": "vqa"}, "retrieval"),
        ({"splits": "train"}, "test"),
        ({"metrics": "R@2"}, "image_r1"),
        ({"high": 65}, "60%"),
    ],
)
def test_a_wrong_value_is_refused_with_the_right_ones(workspace, run, parameters, right_value):
    message = refusal(run, "table2", **parameters)
    assert message.startswith(f"{next(iter(parameters))}: ")
    assert right_value in message.partition("Valid: ")[2]


def test_typed_parameters_choose_what_is_shown(workspace, run):
    typed = {"low": "15%", "high": 60, "strategies": "Span, PMI", "metrics": "text R@5"}
    run("table4", scores_path="Flickr8k", plus_minus="SD", **typed)
    table = pd.read_csv(workspace / "results/by-hand/tables/table4.csv")
    assert set(table["strategy"]) == {"span", "pmi"}
    assert set(table["metric"]) == {"text_r5"}
    assert set(table["high"]) == {0.6}


def test_a_default_that_the_study_lacks_is_explained(lone_arm, run, capsys):
    run("table2", scores_path="lone")
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert "No run has the strategy uniform (this study has span)." in last_line
    assert "No run has the rate 15% (this study has 60%)." in last_line


@pytest.mark.parametrize("notebook", SHIPPED)
def test_a_report_builds_with_values_that_its_study_lacks(lone_arm, run, monkeypatch, notebook):
    monkeypatch.chdir(lone_arm / "notebooks")
    places = {"scores_path": "../scores.csv", "data_path": "../data.json", "out_dir": ".."}
    run(notebook, **places, focus="pmi", low=0.2, high=0.3, strategies="pmi")
    for product in SHIPPED[notebook]:
        assert (lone_arm / product).exists()


@pytest.mark.parametrize("notebook", ["data", "use_a_model"])
def test_a_study_that_is_not_run_yet_is_explained(workspace, run, capsys, notebook):
    run(notebook, data_path="demo", study_dir="demo")
    assert "`./run" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("study", ["flickr8k", "vilem", "demo-wide"])
@pytest.mark.parametrize("notebook", SHIPPED)
def test_no_notebook_shows_anything_empty_for_a_reference_study(workspace, run, notebook, study):
    run(notebook, scores_path=study)


@pytest.mark.parametrize(
    "notebook",
    [name if name == "figure2" else pytest.param(name, marks=pytest.mark.slow) for name in DRAWING],
)
def test_one_cell_redraws_and_saves_an_edited_figure(workspace, run, notebook):
    variables = run(notebook)
    (cell,) = (cell for cell in code_cells(notebook) if f'name = "{notebook}"' in cell)
    figures = workspace / "results/by-hand/figures"
    original = figures / f"{notebook}.png"

    exec(cell.replace(f'name = "{notebook}"', 'name = "again"'), variables)
    assert (figures / "again.png").read_bytes() == original.read_bytes()

    width = Image.open(original).width
    exec(cell.replace("size = None", "size = (9, 5)"), variables)
    assert Image.open(original).width > width


def test_saving_a_figure_twice_leaves_one_note_on_it(tmp_path):
    figure, _ = analysis.panels(1)
    for note in ("First.", "Second."):
        analysis.save_figure(figure, tmp_path, "mine", [note])
    plt.close(figure)
    assert [text.get_text() for text in figure.texts] == ["Second."]


@pytest.mark.parametrize("notebook", ["findings", "claims"])
def test_a_notebook_judges_by_the_margin_that_its_study_planned(lone_arm, run, notebook):
    assert run(notebook, scores_path="lone")["margin"] == 0.5
    plan = {"format": "maskmill.manifest", "version": 1, "analysis": {"margin": 1.5}}
    (lone_arm / "study.json").write_text(json.dumps(plan))
    scores = pd.read_csv(lone_arm / "scores.csv")
    scores.assign(run="any").to_csv(lone_arm / "scores.csv", index=False)
    assert run(notebook, scores_path="lone")["margin"] == 1.5
    assert run(notebook, scores_path="lone", margin=2)["margin"] == 2


def test_no_own_strategy_is_drawn_like_a_built_in_arm():
    own = [f"mine{number}" for number in range(14)]
    built_in = ["no_mlm", "uniform_edited", "vilem", "vilem_baseline", "vilem_no_synonyms"]
    arms = [*planted.STRATEGIES, *built_in, "vilem_no_function_words", *own]
    analysis.use_style(arms)
    styles = [analysis.strategy_style(arm) for arm in arms]
    assert len({(style["color"], style["marker"]) for style in styles}) == len(arms)
