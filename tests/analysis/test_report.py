"""A new study's report, as a real browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from helpers import ROOT
from latex import compiles
from runs import copy_examples, scores_of, trained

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
  document.body.textContent = JSON.stringify({
    width: page.documentElement.scrollWidth,
    scrolling: [...page.querySelectorAll('body *')].filter(scrolls).length,
    first: [...page.querySelectorAll('header p, header li')].filter(seen).map(e => e.innerText),
    figure: seen(page.querySelector('header img')),
    dead_links: links.filter(a => !page.getElementById(a.hash.slice(1))).length,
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


def test_the_report_needs_no_other_file_and_the_terminal_gets_its_answers(out):
    report = html.unescape((out / "report.html").read_text())
    assert not re.search(r"(figures|tables)/\w+\.csv", report)
    first, *_ = json.loads((out / "findings.json").read_text())["sentences"]
    assert first.partition(". ")[2] in report


def test_the_tables_have_the_labels_and_compile(out):
    assert "Scene search (test) image R@1 |" in (out / "tables/table4.md").read_text()
    assert r"Rare \textless{}words\textgreater{} \& 100\%" in (out / "tables/where.tex").read_text()
    compiles(out / "tables")
