"""The shipped notebooks, run from top to bottom."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pandas as pd
import planted
import pytest
from helpers import ROOT, maskmill
from latex import compiles
from PIL import Image

from maskmill import analysis
from maskmill.study.notebooks import SHIPPED

pytestmark = pytest.mark.slow
AWKWARD_NAME = "=<b>_a&b%$x$|\\"
NO_TORCH = "import sys\nassert 'torch' not in sys.modules"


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
    verdicts = pd.read_csv(out / "tables/claims.csv")["verdict"].tolist()
    assert verdicts == [row["verdict"] for row in found["claims"]]
    assert verdicts.count("supported") == 13
    for name in ("figure1", "figure2", "figure3"):
        assert {(213, 94, 0), (204, 121, 167)} <= colours(out / f"figures/{name}.png")
    report = (out / "report.html").read_text()
    assert report.index("supported") < report.index("data:image/png")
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
    outcome = maskmill("analyze", tmp_path / "a.csv", "--out", out, "--focus", AWKWARD_NAME)
    assert outcome.code == 0, outcome.err
    table = pd.read_csv(out / "tables/table4.csv")
    assert table["strategy"].tolist() == [f"'{AWKWARD_NAME}", "whole_word", "noun_verb", "span"]
    assert table["se"].isna().all()
    pmi_colour = (86, 180, 233)  # PMI has one rate, so it has a score but no gain.
    assert pmi_colour in colours(out / "figures/figure2.png")
    assert pmi_colour not in colours(out / "figures/figure1.png")
    report = (out / "report.html").read_text()
    assert "<b>_a" not in report
    assert "Not run: pmi at 0.75" in report
    assert "=&lt;b&gt;\\_a&amp;b%\\$x\\$\\|\\\\" in (out / "tables/table4.md").read_text()
    compiles(out / "tables")


def execute(path, parameters=""):
    """Run a notebook's code cells as one script in a new process, and return what it printed."""
    cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    if path.stem in SHIPPED:
        cells.append(NO_TORCH)
    script = "\n".join([cells[0], parameters, *cells[1:]])
    command = [sys.executable, "-c", f"import matplotlib; matplotlib.use('agg')\n{script}"]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert done.returncode == 0, f"{path.name}\n{done.stderr}"
    return done.stdout


def test_every_notebook_runs_in_a_fresh_clone_and_the_analysis_without_torch(tmp_path):
    for folder in ("notebooks", "results/reference"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    paths = [path for path in tmp_path.glob("notebooks/*.ipynb") if path.stem != "tutorial"]
    with ThreadPoolExecutor(2) as pool:
        printed = dict(zip((path.stem for path in paths), pool.map(execute, paths), strict=True))
    heading = "Masking rates and strategies on Flickr8k\nSeeds: n = 3 to 5 for pretraining"
    assert printed["figure1"].startswith(heading)
    assert "./run prepare" in printed["data"]
    assert "`./run`" in printed["use_a_model"]
    out = tmp_path / "results/by-hand"
    assert all((out / product).exists() for products in SHIPPED.values() for product in products)
    hidden = pd.read_csv(out / "figures/word_classes.csv").query("rate == 0.15")
    shares = (
        (hidden["selected"] / hidden["tokens"])
        .groupby([hidden["strategy"], hidden["word_class"]])
        .mean()
    )
    assert shares["uniform"].tolist() == pytest.approx([0.15] * len(shares["uniform"]), abs=0.01)
    assert shares["noun_verb", "NOUN"] > 0.4
    assert shares["noun_verb", "OTHER"] == 0
    probed = pd.read_csv(out / "figures/image_use.csv")
    # The true image helps every model that learned to fill in masks while it saw the image.
    with_image = probed.query("rate > 0 and strategy != 'uniform+no_image'")
    assert (with_image["true_image"] > with_image["other_image"]).all()
    assert probed.query("strategy == 'uniform+no_image'")["benefit"].mean() < 0.5
    assert (208, 0, 0) in colours(out / "figures/vilem_figure4.png")  # the true image's frame
    compiles(out / "tables")


def test_the_published_numbers_need_no_scores(tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    for name in ("figure1", "table2", "table4", "claims"):
        execute(tmp_path / f"notebooks/{name}.ipynb", "published_only = True")
    tables = tmp_path / "results/by-hand/tables"
    assert "| vqa (published) accuracy | 1.64 ± 0.46 |" in (tables / "table4.md").read_text()
    assert "| 0.33 (36 pairs" in (tables / "table2.md").read_text()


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
