"""Commands that analyse a table of scores."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from maskmill.cli.options import Json
from maskmill.core.errors import InputError, warn

app = typer.Typer()
Paired = Annotated[
    bool | None,
    Option(
        help="Whether runs with the same seed share their initial weights and data order, so that "
        "they can be compared in pairs. Default: only if maskmill made the runs."
    ),
]


@app.command()
def analyze(
    scores: Annotated[Path, Argument(help="A scores.csv, from maskmill or any other code.")],
    out: Annotated[Path, Option(help="The folder for the figures, tables and report.")],
    focus: Annotated[
        str | None,
        Option(
            help="The strategy that is compared with all the others. Default: that of the study "
            "that made the scores, or else uniform."
        ),
    ] = None,
    low: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="The lower masking rate to compare. Default: the study's, or else 0.15.",
        ),
    ] = None,
    high: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="The higher masking rate to compare. Default: the study's, or else 0.6.",
        ),
    ] = None,
    margin: Annotated[
        float | None,
        Option(
            help="Scores that differ by fewer points than this count as equivalent. Default: the "
            "margin of the study that made the scores, or else 0.5."
        ),
    ] = None,
    paired: Paired = None,
    as_json: Json = False,
) -> None:
    """Write the figures, tables and report of a table of scores, and print its answers."""
    from maskmill.analysis.report.analyse import analyse_scores
    from maskmill.planning.origins import require_current

    require_current(scores)
    parameters = {"low": low, "high": high, "focus": focus, "margin": margin, "paired": paired}
    summary = analyse_scores(scores, out, parameters)
    if as_json:
        print(json.dumps(summary))
        return
    print(*summary["sentences"], f"Wrote {summary['report']}", sep="\n")


def _split_at_commas(texts: list[str]) -> list[str]:
    return [value.strip() for text in texts for value in text.split(",")]


def _parse_selection(flag: str, texts: list[str]) -> dict[str, list[str]]:
    """Parse the values of --a or --b into the accepted values of each column.

    "rate=0.6,0.75,strategy=span" gives {"rate": ["0.6", "0.75"], "strategy": ["span"]}.
    """
    selection: dict[str, list[str]] = {}
    for text in texts:
        column = ""
        for part in _split_at_commas([text]):
            name, equals, after_equals = part.partition("=")
            if equals and "+" not in name:  # An arm of a sweep has = in its name.
                column = name.strip() if "." in name else name.strip().lower()
                value = after_equals.strip()
            else:
                value = part  # This is another value of the previous column.
            if not column or not value:
                raise InputError(f"{flag} {text}: write it as COLUMN=VALUE, such as rate=0.6.")
            selection.setdefault(column, []).append(value)
    return selection


@app.command()
def compare(
    source: Annotated[Path, Argument(help="A study's folder, or a CSV of scores or outcomes.")],
    a: Annotated[
        list[str],
        Option("--a", help="The first set of runs, as COLUMN=VALUE[,VALUE], such as rate=0.6."),
    ],
    b: Annotated[list[str], Option("--b", help="The runs to subtract, written like --a.")],
    minus: Annotated[
        list[str] | None,
        Option(help="Subtract the same difference in these other runs, written like --a."),
    ] = None,
    metric: Annotated[
        list[str] | None, Option(help="The metric to compare. Several metrics are pooled.")
    ] = None,
    task: Annotated[
        list[str] | None, Option(help="The task to compare on. Several tasks are pooled.")
    ] = None,
    split: Annotated[
        list[str] | None, Option(help="The split to compare on. Several splits are pooled.")
    ] = None,
    paired: Paired = None,
    effect: Annotated[
        float | None,
        Option(help="Also print how many seeds would detect a difference of this many points."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the difference a - b between two sets of runs, with its 95% interval and p-value."""
    from maskmill.analysis import seeds_needed
    from maskmill.analysis.measurements import Measurements, scores_file
    from maskmill.planning.origins import require_current

    sides = (_parse_selection("--a", a), _parse_selection("--b", b))
    options = {"metric": metric, "task": task, "split": split}
    shared = {column: _split_at_commas(texts) for column, texts in options.items() if texts}
    changes = _parse_selection("--minus", minus) if minus else None
    require_current(scores_file(source))
    measurements = Measurements.read(source, paired)
    try:
        comparison = measurements.compare(*sides, shared, changes)
        needed = None if effect is None else seeds_needed(effect, comparison)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    if measurements.study.get("analysis", {}).get("looks"):
        warn(
            "this study added seeds until its claims were settled, and this p and interval do not "
            "allow for that. The verdicts in its report do."
        )
    if as_json:
        extra = {"seeds_needed": asdict(needed)} if needed else {}
        print(json.dumps(comparison.as_dict() | extra))
        return
    print(comparison)
    if needed:
        print(needed)
