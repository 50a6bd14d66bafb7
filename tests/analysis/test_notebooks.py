"""`maskmill analyze` from a CSV to its report, and the notebooks that are in no report."""

import re

import nbformat
import pandas as pd
import planted
import pytest
from helpers import ROOT, maskmill
from latex import compiles
from PIL import Image

from maskmill import analysis

pytestmark = pytest.mark.slow
AWKWARD_NAME = "=<b>_a&b%$x$|\\"


def colours(path):
    return {rgba[:3] for _, rgba in Image.open(path).getcolors(10**6)}


def test_analyze_recovers_effects_planted_in_the_whole_grid(tmp_path):
    planted.grid(planted.story, sd=0.01).drop(columns="split").to_csv(
        tmp_path / "a.csv", index=False
    )
    out = tmp_path / "out"
    found = maskmill("analyze", tmp_path / "a.csv", "--out", out, "--json").json
    table = pd.read_csv(out / "tables/table4.csv")
    for rows in (pd.DataFrame(found["gains"]), table[table["source"] == "ours"]):
        expected = [planted.gain(row.strategy, row.task, row.metric) for row in rows.itertuples()]
        starts = rows["strategy"].map(lambda name: planted.story(name, 0.15, "vqa", "accuracy"))
        assert len(rows) == 70
        assert (rows["gain"] + starts - expected).abs().max() < 0.04
    published = table.query("source == 'published' and task == 'vqa' and strategy == 'uniform'")
    assert published["gain"].item() == 1.64
    shares = pd.read_csv(out / "tables/table2.csv").query("source == 'ours'").groupby("rate")
    assert shares["competitiveness"].mean().tolist() == pytest.approx([0.5, 1], abs=0.02)
    verdicts = pd.read_csv(out / "tables/findings.csv").dropna(subset="verdict")["verdict"]
    assert verdicts.tolist() == [row["verdict"] for row in found["findings"]]
    for name in ("figure1", "figure2", "figure3"):
        assert {(213, 94, 0), (204, 121, 167)} <= colours(out / f"figures/{name}.png")
    report = (out / "report.html").read_text()
    assert report.index("supported") < report.index("data:image/png")
    assert "The other metrics</h3>" in report
    assert not re.search(r'(src|href)="http', report)


def test_analyze_copes_with_one_seed_a_missing_cell_and_awkward_names(tmp_path):
    scores = planted.grid(
        planted.story, finetunes=1, measures=planted.MEASURES[:1], rates=(0.3, 0.75)
    )
    scores = scores.query("strategy != 'pmi' or rate == 0.3").replace(
        {"uniform": AWKWARD_NAME, "vqa": "_é中"}
    )
    scores.to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    out = tmp_path / "out"
    options = ("--focus", AWKWARD_NAME, "--low=0.3", "--high=0.75")
    outcome = maskmill("analyze", tmp_path / "a.csv", "--out", out, *options)
    assert outcome.code == 0, outcome.err
    table = pd.read_csv(out / "tables/table4.csv")
    assert table["strategy"].tolist() == [f"'{AWKWARD_NAME}", "whole_word", "noun_verb", "span"]
    assert table["se"].isna().all()
    pmi_colour = (51, 34, 136)  # PMI has one rate, so it has a score but no gain.
    assert pmi_colour in colours(out / "figures/figure2.png")
    assert pmi_colour not in colours(out / "figures/figure1.png")
    report = (out / "report.html").read_text()
    assert "<b>_a" not in report
    assert "Not run: pmi at 0.75" in report
    assert "=&lt;b&gt;\\_a&amp;b%\\$x\\$\\|\\\\" in (out / "tables/table4.md").read_text()
    compiles(out / "tables")


@pytest.mark.parametrize("name", ["start", "playground"])
def test_a_notebook_that_needs_no_results_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells
    variables = {}
    exec("\n".join(cell.source for cell in cells if cell.cell_type == "code"), variables)
    assert {"study", "playground"} & set(variables)


def test_the_playground_shows_five_strategies_and_escapes_the_caption():
    playground = analysis.Playground()
    masks = playground.masks("a navy blue square and a red ring", 0.15)
    assert list(masks) == list(planted.STRATEGIES)
    _, span_rate = masks["span"]
    _, matched_span_rate = playground.masks("a navy blue square", 0.15, matched=True)["span"]
    assert span_rate > 0.25
    assert matched_span_rate < 0.25
    assert "<script" not in playground.html("<script>", 1)
    assert playground.html("", 0.5).count("<tr>") == 6
