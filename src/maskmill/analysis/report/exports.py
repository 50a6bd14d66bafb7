"""Write tables and figures. Names and captions are escaped, so that none is read as markup."""

import csv
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from maskmill.analysis.measures import is_setting
from maskmill.analysis.plots.layout import legend
from maskmill.core.files import atomic, write_text

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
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
_MAX_UNWRAPPED = 45  # A LaTeX column wraps if a cell has more characters than this.
_NUMBER = r"[-+]?[\d.,]+(e[-+]?\d+)?( ± [\d.]+)?( \(.*\))?"


def _escape_formula(cell: Any) -> Any:
    """Put a quote before a text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str) or not cell.startswith(tuple("=+-@\t\r")):
        return cell
    is_negative_number = re.fullmatch(r"-[\d.]+( ± [\d.]+)?", cell)
    return cell if is_negative_number else f"'{cell}"


def write_csv(rows: pd.DataFrame, path: Path) -> None:
    """Write `rows` in a form that is safe to open in a spreadsheet. Scores get four decimals."""
    rows = rows.drop(columns="deviation", errors="ignore")  # It holds a number for each image.
    safe = rows.round({name: 4 for name in rows if not is_setting(str(name))})
    safe = safe.map(_escape_formula).rename(columns=_escape_formula)
    write_text(path, safe.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_MINIMAL))


def _escape_latex(text: str) -> str:
    pieces = []
    for character in text:
        if character in _LATEX_ESCAPES:
            pieces.append(_LATEX_ESCAPES[character])
        elif not (character.isascii() or "À" <= character <= "ÿ"):
            # pdfLaTeX fails on most characters beyond Latin-1, so write the code point.
            pieces.append(f"U+{ord(character):04X}")
        elif character.isprintable():
            pieces.append(character)
    return re.sub(r"^-(?=\d)", "$-$", "".join(pieces))


def _latex_column_format(cells: list[list[str]]) -> str:
    """Wrap columns of long text, align columns of numbers right, and the others left."""
    columns = list(zip(*cells, strict=True))
    wrapping = [max(map(len, column)) > _MAX_UNWRAPPED for column in columns]
    formats = []
    for column, wraps in zip(columns, wrapping, strict=True):
        if wraps:
            formats.append(f"p{{{0.6 / sum(wrapping):.2f}\\linewidth}}")
        elif any(re.fullmatch(_NUMBER, cell) for cell in column[1:]):
            formats.append("r")
        else:
            formats.append("l")
    return "".join(formats)


def to_latex(cells: list[list[str]], caption: str) -> str:
    """Return a LaTeX table that needs no package. The first row of `cells` is the header."""
    header, *rows = ([_escape_latex(cell) for cell in row] for row in cells)
    # The columns are numbered, because a Styler refuses two columns with the same name.
    table = pd.DataFrame(rows, columns=range(len(header))).style.hide(axis="index")
    table = table.format_index(lambda number: header[int(str(number))], axis="columns")
    commands: Any = [
        {"selector": "centering", "props": r":\scriptsize"},
        *({"selector": f"{at}rule", "props": ":hline"} for at in ("top", "mid", "bottom")),
    ]
    return table.set_table_styles(commands).to_latex(
        column_format=_latex_column_format(cells),
        environment="table*",
        caption=_escape_latex(caption),
    )


def _escape_markdown(text: str) -> str:
    entities = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": " "}
    with_backslash = {character: f"\\{character}" for character in "\\`*_[]|$~#"}
    return text.translate(str.maketrans(entities | with_backslash))


def to_markdown(cells: list[list[str]], caption: str) -> str:
    """Return a Markdown table under its caption. The first row of `cells` is the header."""
    header, *rows = ([_escape_markdown(cell) for cell in row] for row in cells)
    # With no alignment the cells are not padded, so a changed number is a one-line diff.
    table = pd.DataFrame(rows, columns=header).to_markdown(
        index=False, tablefmt="github", stralign=None, disable_numparse=True
    )
    return f"{_escape_markdown(caption)}\n\n{table}\n"


def save_table(
    table: pd.DataFrame,
    out_dir: str | Path,
    name: str,
    notes: Sequence[str] = (),
    rows: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Write tables/`name` as Markdown, LaTeX and CSV, and return `table`.

    The `notes` are its caption. If `rows` is given, the CSV holds that instead of `table`: the same
    numbers in tidy form.
    """
    flat = table
    if not isinstance(table.index, pd.RangeIndex):
        names = [name or " " * level for level, name in enumerate(table.index.names)]
        flat = table.rename_axis(names).reset_index(allow_duplicates=True)
    if flat.columns.empty:
        flat = pd.DataFrame(columns=["nothing was run"])
    cells = [list(map(str, flat.columns)), *flat.astype("string").fillna("").to_numpy().tolist()]
    caption = " ".join(filter(None, notes))
    path = Path(out_dir).expanduser() / "tables" / name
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
        print(empty, end="\n" * bool(empty))
    else:
        display(save_table(table, out_dir, name, notes, rows))


def save_figure(
    figure: Figure,
    out_dir: str | Path,
    name: str,
    notes: Sequence[str] = (),
    runs: pd.DataFrame | None = None,
) -> None:
    """Write figures/`name` as PNG and PDF. The `notes` are printed under the figure.

    runs: the rows from which it was drawn. They are saved as `name`.csv.
    """
    for earlier in list(figure.texts):  # The same figure may be saved again after an edit.
        if earlier.get_label() == _NOTES_LABEL:
            earlier.remove()
    width = int(figure.get_figwidth() * 21)  # characters per line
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
    folder = Path(out_dir).expanduser() / "figures"
    name = re.sub(r"\.(png|pdf)$", "", name)
    for kind in ("png", "pdf"):
        with atomic(folder / f"{name}.{kind}") as partial:
            figure.savefig(partial, format=kind, bbox_inches="tight")
    if runs is not None:
        write_csv(runs, folder / f"{name}.csv")


def show_figure(
    figure: Figure,
    out_dir: str | Path,
    name: str,
    notes: Sequence[str] = (),
    runs: pd.DataFrame | None = None,
    *,
    empty: str = "",
) -> None:
    """Save a figure as `save_figure` does, and show it in the notebook with one legend.

    A figure with nothing on it is neither saved nor shown. The sentence `empty` is printed instead.
    """
    if any(axes.has_data() for axes in figure.axes):
        if not figure.legends:
            legend(figure)
        save_figure(figure, out_dir, name, notes, runs)
        plt.show()
    else:
        plt.close(figure)
        print(empty, end="\n" * bool(empty))
