"""Writing tables and figures. Whatever a name or a caption holds, it stays text."""

import csv
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from maskmill.files import atomic, write_text

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}
_NOTES_LABEL = "notes"  # marks the text that `save_figure` puts under a figure
_PROSE_FROM = 45  # A column with a cell this long wraps.
_NUMBER = r"[-+]?[\d.,]+(e[-+]?\d+)?( ± [\d.]+)?( \(.*\))?"


def _inert(cell: Any) -> Any:
    """A spreadsheet would take it for a formula."""
    risky = isinstance(cell, str) and cell[:1] in tuple("=+-@\t\r")
    return f"'{cell}" if risky and not re.fullmatch(r"-[\d.]+( ± [\d.]+)?", cell) else cell


def write_csv(rows: pd.DataFrame, path: Path) -> None:
    safe = rows.round(4).map(_inert).rename(columns=_inert)
    write_text(path, safe.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_MINIMAL))


def _latex_text(text: str) -> str:
    """pdfLaTeX stops at most characters beyond Latin-1, so those are written as their code."""
    escaped = (
        _LATEX.get(c, c if c.isascii() or "À" <= c <= "ÿ" else f"U+{ord(c):04X}") for c in text
    )
    return re.sub(r"^-(?=\d)", "$-$", "".join(c for c in escaped if c.isprintable()))


def to_latex(cells: list[list[str]], caption: str) -> str:
    """A table that needs no package."""
    columns = list(zip(*cells, strict=True))
    prose = [max(map(len, column)) > _PROSE_FROM for column in columns]
    layout = "".join(
        f"p{{{0.6 / sum(prose):.2f}\\linewidth}}"
        if wraps
        else "r"
        if any(re.fullmatch(_NUMBER, cell) for cell in column[1:])
        else "l"
        for column, wraps in zip(columns, prose, strict=True)
    )
    header, *rows = ([_latex_text(cell) for cell in row] for row in cells)
    # Numbered columns, since a Styler refuses two of one name.
    table = pd.DataFrame(rows, columns=range(len(header))).style.hide(axis="index")
    table = table.format_index(lambda number: header[int(str(number))], axis="columns")
    commands: Any = [
        {"selector": "centering", "props": r":\scriptsize"},
        *({"selector": f"{at}rule", "props": ":hline"} for at in ("top", "mid", "bottom")),
    ]
    return table.set_table_styles(commands).to_latex(
        column_format=layout, environment="table*", caption=_latex_text(caption)
    )


def _markdown_text(text: str) -> str:
    entities = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": " "}
    return "".join(entities.get(c, f"\\{c}" if c in "\\`*_[]|$~#" else c) for c in text)


def to_markdown(cells: list[list[str]], caption: str) -> str:
    header, *rows = ([_markdown_text(cell) for cell in row] for row in cells)
    # With no alignment the cells are not padded, so a changed number is a one-line diff.
    table = pd.DataFrame(rows, columns=header).to_markdown(
        index=False, tablefmt="github", stralign=None, disable_numparse=True
    )
    return f"{_markdown_text(caption)}\n\n{table}\n"


def save_table(
    table: pd.DataFrame,
    out_dir: str | Path,
    name: str,
    notes: Sequence[str] = (),
    rows: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Write tables/`name` as Markdown, LaTeX and CSV, and return `table`. The `notes` are its
    caption. The CSV has `rows`, the same numbers in tidy form, if they are given."""
    flat = table if isinstance(table.index, pd.RangeIndex) else table.rename_axis("").reset_index()
    flat = flat if len(flat.columns) else pd.DataFrame(columns=["nothing was run"])
    cells = [list(map(str, flat.columns)), *flat.astype("string").fillna("").to_numpy().tolist()]
    caption, path = " ".join(filter(None, notes)), Path(out_dir) / "tables" / name
    write_text(path.with_name(f"{name}.md"), to_markdown(cells, caption))
    write_text(path.with_name(f"{name}.tex"), to_latex(cells, caption))
    write_csv(flat if rows is None else rows, path.with_name(f"{name}.csv"))
    return table


def show_table(
    table: pd.DataFrame,
    out_dir: str | Path,
    name: str,
    notes: Sequence[str] = (),
    rows: pd.DataFrame | None = None,
    *,
    empty: str = "Nothing was run for this table.",
) -> None:
    """Save a table as `save_table` does, and show it in the notebook.

    If the table has no rows, the sentence `empty` is printed instead, and joins the caption.
    """
    from IPython.display import display

    if table.empty:
        save_table(table, out_dir, name, [*notes, empty], rows)
        print(empty)
    else:
        display(save_table(table, out_dir, name, notes, rows))


def save_figure(
    figure: Figure,
    out_dir: str | Path,
    name: str,
    notes: Sequence[str] = (),
    runs: pd.DataFrame | None = None,
) -> None:
    """Write figures/`name` as PNG and PDF. The `notes` go on the figure, so they travel with it.

    `runs`, the rows that it was drawn from, go beside it as `name`.csv, and into the report.
    """
    for earlier in list(figure.texts):  # The same figure may be saved again after an edit.
        if earlier.get_label() == _NOTES_LABEL:
            earlier.remove()
    width = int(figure.get_figwidth() * 21)
    unbroken = (note.replace(" = ", "\N{NBSP}=\N{NBSP}") for note in notes if note)
    if text := "\n".join(textwrap.fill(note, width) for note in unbroken):
        figure.text(
            0.01,
            -0.01,
            text,
            va="top",
            fontsize=6,
            color="#555555",
            parse_math=False,
            label=_NOTES_LABEL,
        )
    folder = Path(out_dir) / "figures"
    for kind in ("png", "pdf"):
        with atomic(folder / f"{name}.{kind}") as partial:
            figure.savefig(partial, format=kind, bbox_inches="tight")
    if runs is not None:
        write_csv(runs, folder / f"{name}.csv")
