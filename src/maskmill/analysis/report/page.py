"""Write report.html: a study's executed notebooks and facts, in one file that opens offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import nbformat
import pandas as pd
from nbconvert.filters import markdown2html

from maskmill.analysis.measures import MEASURE, is_extra
from maskmill.analysis.plots.style import (
    measure_label,
    metric_label,
    strategy_label,
    task_label,
    use_labels,
)
from maskmill.analysis.report.markup import adapt_html, first_heading
from maskmill.analysis.report.summary import what_was_run, why_recalls_differ
from maskmill.analysis.report.tables import mean_and_error_table
from maskmill.analysis.scores import caveats, describe, facts_of, load_scores, study_of
from maskmill.analysis.statistics.summaries import cell_means, error_note
from maskmill.files import write_text
from maskmill.planning.manifests import GENERATED_CAVEAT
from maskmill.planning.seals import report_inputs, write_seal

_NO_STUDY = {"title": "Masking scores", "caveats": []}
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


def _section(path: Path, study_dir: Path) -> dict[str, Any]:
    """Return a notebook's section of the report, with the runs behind its figure, if saved."""
    drawn_from = study_dir / "figures" / f"{path.stem}.csv"
    runs = []
    if drawn_from.exists():
        rows = pd.read_csv(drawn_from, dtype=str, keep_default_na=False)
        keys = ["strategy", "rate", "pretrain_seed", "finetune_seed", "task"]
        named = rows[["run"] if "run" in rows else [key for key in keys if key in rows]]
        runs = [" ".join(row) for row in named.drop_duplicates().to_numpy()]
    blocks = _blocks(path)
    title = first_heading("".join(block.get("html", "") for block in blocks[:1])) or path.stem
    return {"name": path.stem, "title": title, "blocks": blocks, "runs": runs}


def _score_table(scores: pd.DataFrame) -> str:
    """Return one task's scores as HTML: a row for the baseline and each config, by metric."""
    means = cell_means(scores)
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
        table.insert(0, "By chance or majority", baselines)
    return table.T.set_axis([metric_label(row["metric"]) for row in shown], axis=1).to_html()


def _score_tables(path: Path) -> dict[str, Any]:
    """Return the tables of each task and split in a CSV of scores, and a note on their errors."""
    if not path.exists():
        return {"tables": []}
    scores = load_scores(path).fillna({"rate": -1})  # An imported model has no rate.
    differences = why_recalls_differ(scores, path)
    tables = []
    for (task, split), rows in scores.groupby(["task", "split"], sort=False):
        is_main = ~rows["metric"].map(is_extra).astype(bool)
        main = adapt_html(_score_table(rows[is_main])) if is_main.any() else ""
        extra = adapt_html(_score_table(rows[~is_main])) if not is_main.all() else ""
        title = task_label(str(task)) + ("" if split == "unstated" else f" ({split})")
        why = differences.get((str(task), str(split)))
        tables.append({"title": title, "main": main, "extra": extra, "why": why})
    return {"tables": tables, "note": error_note(cell_means(scores))}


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
    study = _NO_STUDY | study_of(scores_path) | {"caveats": caveats(scores_path)}
    inputs = report_inputs(study_dir, notebooks)
    page = environment.get_template("report.html.jinja").render(
        study=study,
        generated=GENERATED_CAVEAT,
        urgent=facts_of(scores_path).get("caveats", []),
        what_was_run=what_was_run(load_scores(scores_path), study),
        summary=describe(scores_path).split("\n")[1:],
        facts=_NO_FACTS | facts_of(scores_path),
        notebooks=[_section(path, study_dir) for path in notebooks],
        scores=_score_tables(scores_path),
        controls=_score_tables(study_dir / "controls.csv"),
    )
    report = study_dir / "report.html"
    write_text(report, page)
    write_seal(report, inputs, [report])
