"""Write report.html: a study's executed notebooks and facts, in one file that opens offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import nbformat
import pandas as pd
from bs4 import BeautifulSoup
from nbconvert.filters import markdown2html

from maskmill.analysis.measures import MEASURE, is_extra
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.plots.style import (
    measure_label,
    metric_label,
    strategy_label,
    task_label,
    use_labels,
)
from maskmill.analysis.report.markup import adapt_html, first_heading
from maskmill.analysis.report.summary import what_was_run
from maskmill.analysis.report.tables import mean_and_error_table
from maskmill.analysis.scores import caveats, describe, facts_of, pressing, study_of
from maskmill.analysis.statistics.summaries import cell_means, error_note
from maskmill.core.files import write_json, write_text
from maskmill.data.store.accounts import account
from maskmill.runs.seals import report_inputs, write_seal

_NO_STUDY = {"title": "Masking scores"}
_NO_FACTS: dict[str, Any] = {"data": {}, "pretraining": {}, "leaks": {}}


def _blocks(path: Path) -> list[dict[str, Any]]:
    """Return a notebook's prose and outputs, without code or the cells tagged `not-in-report`."""
    blocks = []
    for cell in nbformat.read(path, as_version=4).cells:
        tags = cell.metadata.get("tags", ())
        if "not-in-report" in tags:
            continue
        cell_blocks: list[dict[str, Any]] = []
        if cell.cell_type == "markdown":
            cell_blocks.append({"html": adapt_html(markdown2html(cell.source))})
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if "image/png" in data:
                cell_blocks.append({"png": data["image/png"]})
            elif "text/markdown" in data:
                cell_blocks.append({"html": adapt_html(markdown2html(data["text/markdown"]))})
            elif "text/html" in data:
                cell_blocks.append({"html": adapt_html(data["text/html"])})
            elif output.get("name") == "stdout" and cell_blocks and cell_blocks[-1].get("printed"):
                # A kernel sends printed text in pieces, which depend on its timing.
                cell_blocks[-1]["text"] += output["text"]
            elif output.get("name") != "stderr":
                text = output.get("text") or data.get("text/plain", "")
                cell_blocks.append({"text": text, "printed": "text" in output})
        blocks += [block | {"first": "first-screen" in tags} for block in cell_blocks]
    return blocks


def _section(path: Path) -> dict[str, Any]:
    """Return a notebook's section of the report."""
    blocks = _blocks(path)
    title = first_heading("".join(block.get("html", "") for block in blocks[:1])) or path.stem
    return {"name": path.stem, "title": title, "blocks": blocks}


def _score_table(scores: pd.DataFrame, means: pd.DataFrame) -> str:
    """Return one task's scores as HTML: a row for the baseline and each config, by metric."""
    labels = [
        strategy_label(strategy) + (f" {rate:g}" if rate >= 0 else "")
        for strategy, rate in zip(means["strategy"], means["rate"], strict=True)
    ]
    table = mean_and_error_table(means, "mean", labels)
    measures = scores.drop_duplicates(MEASURE).to_dict("records")
    by_label = {
        measure_label(row["task"], row["split"], row["metric"], separator=" "): row
        for row in measures
    }
    shown = [by_label[label] for label in table.index]
    if "baseline" in scores:
        baselines = ["" if pd.isna(row["baseline"]) else f"{row['baseline']:.2f}" for row in shown]
        table.insert(0, "Without the image", baselines)
    return table.T.set_axis([metric_label(row["metric"]) for row in shown], axis=1).to_html()


def _score_tables(scores: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the tables of each task and split, each with a note on its errors."""
    tables = []
    for (task, split), rows in scores.groupby(["task", "split"], sort=False):
        means = cell_means(rows)
        is_main = ~rows["metric"].map(is_extra).astype(bool)
        table = {"title": task_label(str(task)) + ("" if split == "unstated" else f" ({split})")}
        for name, part in (("main", rows[is_main]), ("extra", rows[~is_main])):
            shown = means.merge(part[MEASURE].drop_duplicates())
            table[name] = adapt_html(_score_table(part, shown)) if len(part) else ""
            table[f"{name}_note"] = error_note(shown)
        tables.append(table)
    return tables


def write_report(study_dir: Path, notebooks: Sequence[Path]) -> None:
    """Write `study_dir`/report.html from the executed `notebooks`, in their order."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("maskmill.analysis.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["adapt_html"] = adapt_html
    scores_path = study_dir / "scores.csv"
    use_labels(scores_path)
    study = _NO_STUDY | study_of(scores_path)
    inputs = report_inputs(study_dir, notebooks)
    scores = StudyOutcomes(scores_path).scores_with_images()
    controls = scores[:0]
    if (study_dir / "controls.csv").exists():
        controls = StudyOutcomes(study_dir / "controls.csv").scores_with_images()
    page = environment.get_template("report.html.jinja").render(
        study=study,
        account=account,
        caveats=caveats(scores_path),
        pressing=pressing(caveats(scores_path)),
        what_was_run=what_was_run(scores, study),
        summary=describe(scores, study),
        facts=_NO_FACTS | facts_of(scores_path),
        notebooks=[_section(path) for path in notebooks],
        scores=_score_tables(scores),
        controls=_score_tables(controls),
    )
    report = study_dir / "report.html"
    write_text(report, page)
    # The terminal repeats the answers on the first screen.
    answers = BeautifulSoup(page, "html.parser").select("header .answers li")
    findings = study_dir / "findings.json"
    write_json(findings, "manifest", {"sentences": [answer.get_text() for answer in answers]})
    write_seal(report, inputs, [report, findings])
