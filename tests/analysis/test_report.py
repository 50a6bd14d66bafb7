"""A new study's report, as a real browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import nbformat
import pandas as pd
import pytest
from helpers import ROOT, noise_image
from latex import compiles
from runs import copy_examples, scores_of, trained

from maskmill import analysis
from maskmill.analysis.report.notebook import run_notebook
from maskmill.analysis.report.page import write_report

pytestmark = pytest.mark.slow
STUDY = """
tasks: {pairs: null, questions: null, retrieval: {metrics: [ranks:reciprocal_rank]}}
grid:
  strategies: [uniform, rarity:rare_matched]
  rates: [0.15, 0.6]
  pretrain_seeds: [0, 1]
  finetune_seeds: [0]
labels: {rarity:rare: "Rare <words> & 100%", retrieval: Scene search}
notebooks: {findings: {}, gains: {}, errors: {}, rates: null}
"""
# The report goes in a frame of the screen's size, since a headless window cannot be that narrow.
PROBE = """
<iframe srcdoc="%s" style="width: %dpx; height: %dpx; border: 0" onload="
  const page = this.contentDocument;
  const seen = e => e.getBoundingClientRect().bottom <= this.clientHeight;
  page.querySelectorAll('details').forEach(e => e.open = true);
  const scrolls = e => e.scrollWidth > e.clientWidth + 1
    && getComputedStyle(e).overflowX != 'visible';
  const links = [...page.querySelectorAll('nav a')];
  const wide = page.querySelector('#errors img');
  const narrow = wide.width;
  document.body.textContent = JSON.stringify({
    width: page.documentElement.scrollWidth,
    scrolling: [...page.querySelectorAll('body *')].filter(scrolls).length,
    first: [...page.querySelectorAll('header p, header li')].filter(seen).map(e => e.innerText),
    figure: seen(page.querySelector('header img')),
    dead_links: links.filter(a => !page.getElementById(a.hash.slice(1))).length,
    enlarged: (wide.click(), wide.width / narrow),
    contents: links.map(a => a.innerText),
  })"></iframe>
"""


def measure_in_browser(report, width, height):
    """Open the report on a screen of this size, and return what PROBE measures."""
    browser = shutil.which("chromium")
    if not browser:
        pytest.skip("Chromium is not installed")
    probe = report.with_name("probe.html")
    probe.write_text(PROBE % (html.escape(report.read_text()), width, height))
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", f"--user-data-dir={report.with_name('browser')}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [browser, *flags, "--dump-dom", probe.as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", page, re.DOTALL)[1]))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    plan, _ = trained(copy_examples(tmp_path_factory.mktemp("report")), STUDY)
    scores_of(plan)
    notebooks = plan.notebooks(ROOT / "notebooks")
    for notebook in notebooks:
        run_notebook(notebook, plan.out)
    write_report(plan.out, [plan.out / f"notebooks/{each.name}.ipynb" for each in notebooks])
    return plan.out


@pytest.mark.parametrize(("width", "height"), [(390, 844), (1440, 900)])
def test_the_first_screen_answers_and_nothing_scrolls_sideways(out, width, height):
    page = measure_in_browser(out / "report.html", width, height)
    assert page["width"] <= width
    assert page["scrolling"] == 0
    what, caveat, answer, *_ = page["first"]
    assert what.startswith("8 pretraining runs of ViLT on scenes: Uniform and Rare <words> & 100%")
    assert "no evidence about the papers" in caveat
    # After four steps, either arm may lead.
    assert re.search(
        "Rare <words> & 100%, matched is (better|worse) than uniform on Scene s", answer
    )
    assert re.search("95% interval .* It does best on .* and worst on", answer)
    assert page["figure"]
    assert page["contents"][:2] == ["Findings", "The gain from a higher masking rate"]
    assert page["dead_links"] == 0
    assert page["enlarged"] > (2 if width < 500 else 1)


def test_the_report_names_only_files_that_exist_and_the_terminal_gets_its_answers(out):
    report = html.unescape((out / "report.html").read_text())
    named = set(re.findall(r"[\w/]+\.(?:csv|tex|pdf|json)\b", re.sub("base64,[^>]*", "", report)))
    assert "tables/scores.tex" in named
    assert [name for name in named if not (out / name).exists()] == []
    assert report.count("no evidence about the papers") == 1
    assert "no evidence about the papers" in (out / "figures/figure1.txt").read_text()
    first, *_ = json.loads((out / "findings.json").read_text())["sentences"]
    assert first.partition(". ")[2] in report


def test_the_tables_have_the_labels_and_compile(out):
    assert "Scene search (test) image R@1 |" in (out / "tables/table4.md").read_text()
    assert r"Rare \textless{}words\textgreater{} \& 100\%" in (out / "tables/where.tex").read_text()
    compiles(out / "tables")
    compiles(out / "figures", r"\begin{figure}\input{%s}\end{figure}")


def test_the_table_for_a_paper_has_each_arm_s_mean_and_interval(out):
    runs = pd.read_csv(out / "scores.csv").query("task == 'retrieval' and metric == 'image_r5'")
    mean = runs.query("strategy == 'uniform' and rate == 0.6")["value"].mean()
    header, _, *rows = (out / "tables/scores.md").read_text().splitlines()[2:]
    (row,) = (row for row in rows if row.startswith("| Uniform, 60% |"))
    cell = row.split("|")[header.split("|").index(" image R@5 ")]
    shown, low, high = map(float, re.findall(r"-?[\d.]+", cell))
    assert 0 <= low < shown == round(mean, 1) < high <= 100


def test_the_largest_differences_have_both_ranks_and_their_photographs(out):
    found = analysis.Differences(out, "Rare <words> & 100%, matched, 15%", "uniform").largest(2)
    assert set(zip(found["query"], found["ahead"], strict=True)) == {
        (query, side) for query in ("caption", "image") for side in "ab"
    }
    assert ((found["a"] < found["b"]) == (found["ahead"] == "a")).all()
    ranks = (
        analysis.load_outcomes(out, "retrieval", "image_r1")
        .groupby(["strategy", "rate", "query"])["rank"]
        .median()
    )
    ratios = ranks["uniform", 0.6] / ranks["rarity:rare_matched", 0.15]
    best = found.query("query == 'caption' and ahead == 'a'").iloc[0]
    assert best["b"] / best["a"] == pytest.approx(ratios.max())
    assert best["sample"].text
    assert best["sample"].images[0].size == (32, 32)


def test_the_model_notebook_ranks_a_user_s_files_under_their_names(out, tmp_path, capsys):
    for seed, name in enumerate(("dog.png", "a, cat.JPG")):
        noise_image(40, 30, seed).save(tmp_path / name)
    first, *cells = (
        cell.source
        for cell in nbformat.read(ROOT / "notebooks/use_a_model.ipynb", 4).cells
        if cell.cell_type == "code"
    )
    variables = {}
    exec(first, variables)
    variables |= {"study_dir": out, "rate": "15%", "image_paths": str(tmp_path)}
    variables["texts"] = "a red, xylophonic square"
    exec("\n".join(cells), variables)
    ranking = variables["ranking"].sort_values("image_rank")
    assert set(ranking["image"]) == {"dog.png", "a, cat.JPG"}
    assert ranking["score"].is_monotonic_decreasing
    assert "words that this model does not know" in capsys.readouterr().err
    variables["model"].score(tmp_path / "dog.png", "red " * 40)
    assert "1 text(s) are cut to 32 tokens" in capsys.readouterr().err
