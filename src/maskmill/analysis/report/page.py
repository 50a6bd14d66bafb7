"""report.html: a study's executed notebooks and its facts, in one file that opens offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import nbformat
import pandas as pd
from markupsafe import Markup
from nbconvert.filters import markdown2html

from maskmill.analysis.plots.style import measure_label, strategy_label
from maskmill.analysis.report.tables import spread_table
from maskmill.analysis.scores import MEASURE, describe, facts_of, load_scores, study_of
from maskmill.analysis.statistics.summaries import cell_means, error_note
from maskmill.files import write_text

_NO_STUDY = {"title": "Masking scores", "caveats": []}
_NO_FACTS: dict[str, Any] = {"data": {}, "pretraining": {}, "leaks": {}}


def _blocks(path: Path) -> list[dict[str, Any]]:
    """A notebook's prose and outputs, without its code or the cells tagged `not-in-report`."""
    blocks = []
    for cell in nbformat.read(path, as_version=4).cells:
        if "not-in-report" in cell.metadata.get("tags", ()):
            continue
        if cell.cell_type == "markdown":
            blocks.append({"html": Markup(markdown2html(cell.source))})
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if "image/png" in data:
                blocks.append({"png": data["image/png"]})
            elif "text/html" in data:
                blocks.append({"html": Markup(data["text/html"])})
            elif output.get("name") != "stderr":
                blocks.append({"text": output.get("text") or data.get("text/plain", "")})
    return blocks


def _section(path: Path, study_dir: Path) -> dict[str, Any]:
    """With the runs that its figure was drawn from, if it has saved those."""
    drawn_from, runs = study_dir / "figures" / f"{path.stem}.csv", []
    if drawn_from.exists():
        rows = pd.read_csv(drawn_from, dtype=str, keep_default_na=False)
        keys = ["strategy", "rate", "pretrain_seed", "finetune_seed", "task"]
        named = rows[["run"] if "run" in rows else [key for key in keys if key in rows]]
        runs = [" ".join(row) for row in named.drop_duplicates().to_numpy()]
    return {"name": path.stem, "blocks": _blocks(path), "runs": runs}


def _score_table(scores: pd.DataFrame) -> Markup:
    """One task's scores: a row per config under the baseline, and a column per measure."""
    means = cell_means(scores)
    labels = [
        strategy_label(strategy) + (f" {rate:g}" if rate >= 0 else "")
        for strategy, rate in zip(means["strategy"], means["rate"], strict=True)
    ]
    table = spread_table(means, "mean", labels)
    if "baseline" not in scores:
        return Markup(table.T.to_html(border=0))
    baselines = {
        measure_label(*row[MEASURE], separator=" "): f"{row['baseline']:.2f}"
        for _, row in scores.dropna(subset="baseline").drop_duplicates(MEASURE).iterrows()
    }
    table.insert(
        0, "By chance or majority", [baselines.get(measure, "") for measure in table.index]
    )
    return Markup(table.T.to_html(border=0))


def _score_tables(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"tables": []}
    scores = load_scores(path).fillna({"rate": -1})  # An imported model has no rate.
    return {
        "tables": [_score_table(rows) for _, rows in scores.groupby("task", sort=False)],
        "note": error_note(cell_means(scores)),
    }


def write_report(study_dir: Path, notebooks: Sequence[Path]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("maskmill.analysis.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html.jinja").render(
        study=_NO_STUDY | study_of(study_dir / "scores.csv"),
        summary=describe(study_dir / "scores.csv").split("\n")[1:],
        facts=_NO_FACTS | facts_of(study_dir / "scores.csv"),
        notebooks=[_section(path, study_dir) for path in notebooks],
        scores=_score_tables(study_dir / "scores.csv"),
        controls=_score_tables(study_dir / "controls.csv"),
    )
    write_text(study_dir / "report.html", page)
