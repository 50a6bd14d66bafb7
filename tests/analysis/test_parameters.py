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
from latex import compiles
from PIL import Image

from maskmill import analysis
from maskmill.analysis.parameters.paths import find_data, find_scores
from maskmill.analysis.parameters.values import parse_choice
from maskmill.core.errors import InputError
from maskmill.study.analysis import NotebookSection
from maskmill.study.notebooks import SHIPPED, notebooks_of

SETTINGS = {"focus": "uniform", "low": 0.15, "high": 0.6, "margin": 0.5}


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
        assert any(axes.has_data() for axes in figure.axes)
        plt.close("all")

    def display(shown, **_):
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
    assert parse_choice("mine", valid, "focus") == "mine"
    assert parse_choice("a, b", valid, "focus") == "a, b"
    assert "could be Mine or mine" in refusal(parse_choice, "MINE", valid, "focus")
    assert "takes one name" in refusal(parse_choice, "Mine, mine", valid, "focus")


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
    assert find_scores(typed).samefile(workspace / "results/reference/flickr8k/scores.csv")


def test_own_results_come_before_the_reference(workspace, lone_arm):
    own = lone_arm.rename(workspace / "results/flickr8k")
    assert find_scores("flickr8k").samefile(own / "scores.csv")


def test_a_missing_path_is_not_taken_for_a_name(workspace):
    assert "Valid: " in refusal(find_scores, "../results/flickr8k/scores.csv")


def test_data_may_be_unprepared_but_its_study_must_be_known(workspace):
    for typed in ("demo", "../results/demo/data.json", "flickr8k"):
        assert not find_data(typed).exists()
    for typed in ("demmo", "../results/demmo/data.json", None):
        assert "Valid: " in refusal(find_data, typed)
    data = workspace / "results/flickr8k-grid/data.json"
    data.parent.mkdir()
    data.touch()
    assert find_data("flickr8k").samefile(data)


def test_a_folder_without_data_is_known_from_any_working_directory(lone_arm, monkeypatch):
    (lone_arm / "scores.csv").rename(lone_arm / "mine.csv")
    assert find_data("results/lone").resolve() == lone_arm / "data.json"
    monkeypatch.chdir(lone_arm)
    assert find_data("data.json").resolve() == lone_arm / "data.json"


def test_two_equal_rates_are_refused(workspace, run):
    assert refusal(run, "gains", low=60).startswith("low and high are both 60%")


def test_a_case_that_was_not_recorded_is_refused(workspace, run):
    assert refusal(run, "vilem_examples", case=3).endswith("Valid: 0, 1, 2.")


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
    message = refusal(run, "competitiveness", **parameters)
    assert message.startswith(f"{next(iter(parameters))}: ")
    assert right_value in message.partition("Valid: ")[2]


def test_typed_parameters_choose_what_is_shown(workspace, run):
    typed = {"low": "15%", "high": 60, "strategies": "Span, PMI", "metrics": "text R@5"}
    run("gains", scores_path="Flickr8k", plus_minus="SD", **typed)
    table = pd.read_csv(workspace / "results/by-hand/tables/table4.csv")
    assert set(table["strategy"]) == {"span", "pmi"}
    assert set(table["metric"]) == {"text_r5"}
    assert set(table["high"]) == {0.6}


def test_a_default_that_the_study_lacks_is_explained(lone_arm, run, capsys):
    run("competitiveness", scores_path="lone")
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert "No run has the strategy uniform (this study has span)." in last_line
    assert "No run has the rate 15% (this study has 60%)." in last_line


def chosen_for(strategies, rates, sections=None, folder=ROOT / "notebooks", **options):
    configs = {(strategy, rate, "vqa") for strategy in strategies for rate in rates}
    found = notebooks_of(sections or {}, SETTINGS, folder, configs, **options)
    return {notebook.name: notebook for notebook in found}


@pytest.mark.parametrize(
    ("strategies", "rates", "names"),
    [
        (["uniform", "mine:a"], [0.15], "rates masks curves"),
        (["uniform", "mine:a"], [0.1, 0.9], "rates masks curves"),
        (planted.STRATEGIES, [0.15, 0.6], "gains rates competitiveness settings masks curves"),
        (["vilem", "vilem_baseline"], [0.15, 0.6], "vilem_tables vilem_examples curves"),
        (["imported"], [None], ""),
    ],
)
def test_a_study_runs_only_the_notebooks_that_apply(strategies, rates, names):
    assert list(chosen_for(strategies, rates)) == ["findings", *names.split(), "errors", "cost"]


def test_a_stored_study_s_notebook_names_still_choose_their_notebooks():
    sections = dict.fromkeys(["claims", "figure2", "figure3", "table4", "cost"])
    sections |= {"figure1": NotebookSection(parameters={"plus_minus": "sd"})}
    chosen = chosen_for(["uniform"], [0.15, 0.6], sections | {"vilem_table2": NotebookSection()})
    assert list(chosen) == ["findings", "gains", "masks", "curves", "errors", "vilem_tables"]
    assert chosen["gains"].own == {"plus_minus": "sd"}


def test_an_earlier_release_s_copy_of_a_notebook_is_not_run(tmp_path):
    (tmp_path / "errors.ipynb").write_text('{"cells": [], "metadata": {}}')
    shutil.copy(ROOT / "notebooks/cost.ipynb", tmp_path)
    chosen = chosen_for(["uniform"], [0.15], folder=tmp_path)
    assert chosen["errors"].source.samefile(ROOT / "notebooks/errors.ipynb")
    assert chosen["cost"].source == tmp_path / "cost.ipynb"


def test_a_report_overrides_every_choice_that_was_saved_in_a_notebook():
    given = {*chosen_for(["uniform"], [0.15])["findings"].shared}
    given |= {
        "scores_path",
        "data_path",
        "out_dir",
        "case",
        "words",
        "count",
    }  # The last three filter nothing.
    for name in SHIPPED:
        declared = {}
        exec(code_cells(name)[0], {}, declared)
        assert set(declared) <= given, name


def test_a_study_with_nothing_to_compare_gets_a_figure_of_its_scores(lone_arm, run):
    name, *_ = chosen_for(["span"], [0.6], has_facts=False)
    assert run(name, scores_path="lone", out_dir=lone_arm)["x_label"].startswith("Score")
    assert all((lone_arm / product).exists() for product in SHIPPED[name])


@pytest.mark.parametrize("notebook", ["data", "use_a_model"])
def test_a_study_that_is_not_run_yet_is_explained(workspace, run, capsys, notebook):
    run(notebook, data_path="demo", study_dir="demo")
    assert "`snakemake" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("notebook", SHIPPED)
def test_a_notebook_runs_as_it_ships_and_shows_nothing_empty(workspace, run, notebook):
    run(notebook)
    out = workspace / "results/by-hand"
    assert all((out / product).exists() for product in SHIPPED[notebook])
    if notebook == "masks":
        hidden = pd.read_csv(out / "figures/word_classes.csv").query("rate == 0.15")
        totals = hidden.groupby(["strategy", "word_class"])[["selected", "tokens"]].sum()
        shares = totals["selected"] / totals["tokens"]
        assert shares["uniform"].tolist() == pytest.approx(
            [0.15] * len(shares["uniform"]), abs=0.01
        )
        assert shares["noun_verb", "OTHER"] == 0
        probed = pd.read_csv(out / "figures/image_use.csv").query("rate > 0")
        assert (probed.query("strategy != 'uniform+no_image'")["benefit"] > 0).all()
    if notebook == "vilem_examples":
        assert len(list(out.glob("figures/vilem_figure?.png"))) == 4
    if notebook == "vilem_tables":
        compiles(out / "tables")


def test_the_published_numbers_need_no_scores(workspace, run):
    for name in ("gains", "competitiveness"):
        run(name, scores_path="none", published_only=True)
    tables = workspace / "results/by-hand/tables"
    assert "| vqa (published) accuracy | 1.64 ± 0.46 |" in (tables / "table4.md").read_text()
    assert "| 0.33 (36 pairs" in (tables / "table2.md").read_text()


def test_a_figure_takes_its_name_size_rates_and_styles_as_people_type_them(
    workspace, run, monkeypatch, capsys
):
    monkeypatch.setenv("HOME", str(workspace))
    typed = {"strategies": "Span, matched, Uniform", "rates": "15, 60%", "metrics": "image R@1"}
    typed |= {"name": "talk.PNG", "size": "9 x 5", "styles": {"UNIFORM": {"color": "#123456"}}}
    run("rates", out_dir="~/figs", **typed)
    figure = workspace / "figs/figures/talk.png"
    assert f"Saved {figure.with_suffix('.pdf')}" in capsys.readouterr().err
    assert Image.open(figure).width == pytest.approx(9 * 300, rel=0.02)
    assert (0x12, 0x34, 0x56, 255) in {rgba for _, rgba in Image.open(figure).getcolors(10**6)}
    drawn = pd.read_csv(figure.with_suffix(".csv"))
    assert set(drawn["strategy"]) == {"span_matched", "uniform"}
    assert set(drawn["rate"]) == {0.15, 0.6}
    assert figure.with_name("talk_realised_rate.png").exists()


@pytest.mark.parametrize(
    ("notebook", "parameters"),
    [
        ("rates", {"rates": 30, "strategies": "span"}),
        ("curves", {"high": 90, "strategies": "span"}),
        ("rates", {"styles": {"Spam": "black"}}),
        ("rates", {"styles": {"Span": {"colour": "black"}}}),
        ("rates", {"styles": "black"}),
        ("rates", {"size": 5}),
        ("rates", {"size": "wide"}),
        ("settings", {"out_dir": None}),
        ("settings", {"out_dir": "~nobody at all/figures"}),
        ("rates", {"styles": {"Span": "blurple"}}),
        ("settings", {"out_dir": "../results/reference/scores.csv"}),
        ("gains", {"published_only": "maybe"}),
        ("findings", {"margin": "-1"}),
        ("vilem_examples", {"words": "1.5"}),
    ],
)
def test_a_wrong_value_gets_one_line_that_names_it(workspace, run, notebook, parameters):
    assert refusal(run, notebook, **parameters).startswith(f"{next(iter(parameters))}: ")


def test_a_flag_in_quotes_means_what_it_says(workspace, run):
    assert run("gains", scores_path="flickr8k", published_only="False")["study"]


def test_a_table_may_have_several_levels_in_its_index(tmp_path):
    scores = planted.grid(planted.story, measures=planted.MEASURES[:1])
    analysis.save_table(scores.pivot_table("value", ["strategy", "rate"]), tmp_path, "mine")
    assert list(pd.read_csv(tmp_path / "tables/mine.csv")) == ["strategy", "rate", "value"]
    analysis.save_table(scores.pivot_table("value", "rate", ["task", "strategy"]), tmp_path, "mine")
    assert list(pd.read_csv(tmp_path / "tables/mine.csv"))[:2] == ["rate", "vqa noun_verb"]


def test_a_notebook_judges_by_the_margin_that_its_study_planned(lone_arm, run):
    notebook = "findings"
    assert run(notebook, scores_path="lone")["margin"] == 0.5
    plan = {"format": "maskmill.manifest", "version": 1, "analysis": {"margin": 1.5}}
    (lone_arm / "study.json").write_text(json.dumps(plan))
    scores = pd.read_csv(lone_arm / "scores.csv")
    scores.assign(run="any").to_csv(lone_arm / "scores.csv", index=False)
    assert run(notebook, scores_path="lone")["margin"] == 1.5
    assert run(notebook, scores_path="lone", margin="2")["margin"] == 2
