"""Write report.html: a study's executed notebooks and facts, in one file that opens offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import nbformat
import pandas as pd
from bs4 import BeautifulSoup
from nbconvert.filters import markdown2html

from maskmill.analysis.measures import MEASURE, is_extra, main_tasks, papers_metrics
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.plots.style import measure_label, strategy_label, task_label, use_labels
from maskmill.analysis.report.exports import CAPTION, SAVED, save_table
from maskmill.analysis.report.markup import adapt_html, first_heading, with_code
from maskmill.analysis.report.summary import what_was_run
from maskmill.analysis.report.tables import score_table
from maskmill.analysis.scores import caveats, describe, facts_of, pressing, study_of
from maskmill.analysis.statistics.summaries import cell_means, error_note
from maskmill.core.files import write_json, write_text
from maskmill.data.store.accounts import account
from maskmill.runs.seals import report_inputs, write_seal
from maskmill.study.notebooks import SCORE_TABLE

_NO_STUDY: dict[str, Any] = {"title": "Masking scores"}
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
            if SAVED in output.get("metadata", {}):
                continue
            if CAPTION in output.get("metadata", {}):
                if cell_blocks and cell_blocks[-1].get("caption") == "":
                    cell_blocks[-1]["caption"] = data["text/plain"]
                else:
                    cell_blocks.append({"text": data["text/plain"]})
            elif "image/png" in data:
                cell_blocks.append({"png": data["image/png"], "caption": ""})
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


def _score_tables(scores: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the tables of each task and split, each with a note on its errors."""
    tables = []
    for (task, split), rows in scores.groupby(["task", "split"], sort=False):
        means = cell_means(rows)
        is_main = ~rows["metric"].map(is_extra).astype(bool)
        table = {"title": task_label(str(task)) + ("" if split == "unstated" else f" ({split})")}
        for name, part in (("main", rows[is_main]), ("extra", rows[~is_main])):
            shown = means.merge(part[MEASURE].drop_duplicates())
            table[name] = adapt_html(score_table(shown, part).to_html()) if len(part) else ""
            table[f"{name}_note"] = error_note(shown, intervals=True)
        tables.append(table)
    return tables


def _save_main_table(scores: pd.DataFrame, study_dir: Path, remarks: list[str]) -> list[Path]:
    """Write tables/scores, with the paper's metrics on the main tasks. Return its files."""
    main = papers_metrics(scores[scores["task"].isin(main_tasks(scores["task"]))])
    main = main[main["metric"] != "r_sum"]
    means = cell_means(main if len(main) else scores)
    (task, split), *others = dict.fromkeys(zip(means["task"], means["split"], strict=True))
    on = "" if others else f" on {measure_label(task, split, '', separator='')}"
    notes = [f"Mean scores in percent{on}.", error_note(means, intervals=True), *remarks]
    save_table(score_table(means, scores), study_dir, "scores", notes, means)
    return [study_dir / file for file in SCORE_TABLE]


def write_report(study_dir: Path, notebooks: Sequence[Path]) -> None:
    """Write `study_dir`/report.html from the executed `notebooks`, in their order."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("maskmill.analysis.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"adapt_html": adapt_html, "with_code": with_code}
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
        arms={
            run["pretrain_run"]: strategy_label(run["strategy"])
            for run in reversed(study.get("runs", ()))
        },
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
    tables = _save_main_table(scores, study_dir, caveats(scores_path))
    write_seal(report, inputs, [report, findings, *tables])
