"""Commands that analyse a table of scores."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from maskmill.cli.options import Json
from maskmill.errors import InputError

app = typer.Typer()
Paired = Annotated[
    bool | None, Option(help="Equal seeds share first weights and data order. Default: ours do.")
]
Shared = Annotated[list[str] | None, Option(help="For both sides. Several are pooled.")]


@app.command()
def analyze(
    scores: Annotated[Path, Argument(help="A scores.csv, from maskmill or any other code.")],
    out: Annotated[Path, Option(help="The folder for the figures, tables and report.")],
    focus: Annotated[str | None, Option(help="Held against the others. Default: uniform.")] = None,
    low: Annotated[float, Option(min=0, max=1)] = 0.15,
    high: Annotated[float, Option(min=0, max=1)] = 0.6,
    margin: Annotated[float, Option(help="Of equivalence, in points.")] = 0.5,
    paired: Paired = None,
    as_json: Json = False,
) -> None:
    """Rebuild the paper's figures and tables from a table of scores, and judge its findings."""
    from maskmill.analysis.report.analyse import analyse_scores

    given = {"low": low, "high": high, "focus": focus, "margin": margin, "paired": paired}
    found = analyse_scores(scores, out, given)
    if as_json:
        print(json.dumps(found))
        return
    for row in (*found["own"], *found["arms"]):
        print(row["sentence"])
    for row in found["findings"] if any(c["id"] == "M1" for c in found["claims"]) else ():
        print(f"{row['id']:<4}{row['verdict']:<14}{row['sentence']}")
    for row in found["claims"]:
        limits = ", ".join(filter(None, (row["scope"], "analogue" if row["analogue"] else "")))
        print(
            f"{row['id']:<4}{row['verdict']:<14}{row['claim']}" + (f" ({limits})" if limits else "")
        )
    print(f"Wrote {found['report']}")


def _values(given: list[str]) -> list[str]:
    return [value.strip() for text in given for value in text.split(",")]


def _choice(flag: str, given: list[str]) -> dict[str, list[str]]:
    """A comma starts another value, or with `=` after a column's name another column."""
    choice: dict[str, list[str]] = {}
    for text in given:
        column = ""
        for part in _values([text]):
            name, equals, value = part.partition("=")
            if equals and name.strip().isidentifier():
                column, part = name.strip().lower(), value.strip()
            if not column or not part:
                raise InputError(f"{flag} {text}: write it as COLUMN=VALUE, such as rate=0.6.")
            choice.setdefault(column, []).append(part)
    return choice


@app.command()
def compare(
    source: Annotated[Path, Argument(help="A study's folder, or a CSV of scores or outcomes.")],
    a: Annotated[list[str], Option("--a", help="COLUMN=VALUE[,VALUE], such as rate=0.6.")],
    b: Annotated[list[str], Option("--b", help="The same for the runs to subtract.")],
    metric: Shared = None,
    task: Shared = None,
    split: Shared = None,
    paired: Paired = None,
    effect: Annotated[
        float | None, Option(help="Also say how many seeds would show this many points.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Give the difference a - b between two sets of runs, with its 95% interval and p-value."""
    from maskmill.analysis import seeds_needed
    from maskmill.analysis.measurements import Measurements

    sides = _choice("--a", a), _choice("--b", b)
    given = {"metric": metric, "task": task, "split": split}
    shared = {column: _values(names) for column, names in given.items() if names}
    metrics = [name for each in (*sides, shared) for name in each.get("metric", ())]
    measured = Measurements.read(source, paired, metrics)
    try:
        found = measured.compare(*sides, shared)
        needed = None if effect is None else seeds_needed(effect, found)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    if as_json:
        print(json.dumps(found.as_dict() | ({"seeds_needed": asdict(needed)} if needed else {})))
    else:
        print(*filter(None, (found, needed)), sep="\n")
