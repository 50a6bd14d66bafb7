"""Write tables and figures. Names and captions are escaped, so that none is read as markup."""

import csv
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

from maskmill.analysis.measures import is_setting
from maskmill.analysis.parameters.values import parse_path
from maskmill.analysis.plots.layout import mark_inexact
from maskmill.core.errors import InputError
from maskmill.core.files import atomic, write_text

CAPTION = "caption"
SAVED = "saved"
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
_PAGE_WIDTH = 86  # characters of a table that fit in the text of LaTeX's `article`
_PAGE_ROWS = 44
_MAX_UNWRAPPED = 38  # A LaTeX column wraps if a cell has more characters than this.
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
    formats = []
    for column in zip(*cells, strict=True):
        if max(map(_width, column)) > _MAX_UNWRAPPED:
            formats.append(f"p{{{_MAX_UNWRAPPED / _PAGE_WIDTH:.2f}\\linewidth}}")
        elif any(re.fullmatch(_NUMBER, cell) for cell in column[1:]):
            formats.append("r")
        else:
            formats.append("l")
    return "".join(formats)


def _width(text: str) -> float:
    """Return a text's width in digits. Spaces and punctuation take less."""
    return len(text) - 0.35 * len(re.findall(r"[][ .,()]", text))


def _tabular(cells: list[list[str]]) -> str:
    header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in cells)
    opening = rf"\begin{{tabular}}{{{_latex_column_format(cells)}}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])


def to_latex(cells: list[list[str]], caption: str) -> str:
    """Return a LaTeX table that needs no package. The first row of `cells` is the header.

    Columns that do not fit the page continue beneath, with the first one repeated. Rows that do not
    fit continue in another float.
    """
    widths = [
        min(_MAX_UNWRAPPED, max(map(_width, column))) + 2 for column in zip(*cells, strict=True)
    ]
    parts = [[0]]
    for number in range(1, len(widths)):
        if len(parts[-1]) > 1 and sum(widths[n] for n in (*parts[-1], number)) > _PAGE_WIDTH:
            parts.append([0])
        parts[-1].append(number)
    header, *rows = cells
    per_float = max(1, _PAGE_ROWS // len(parts) - 2)
    lines = []
    for start in range(0, max(1, len(rows)), per_float):
        shown = [header, *rows[start : start + per_float]]
        tabulars = (_tabular([[row[n] for n in part] for row in shown]) for part in parts)
        lines += [r"\begin{table*}", r"\centering\scriptsize\setlength{\tabcolsep}{3pt}"]
        lines.append(rf"\caption{{{'Continued.' if start else _escape_latex(caption)}}}")
        lines += ["\n\\par\\medskip\n".join(tabulars), r"\end{table*}"]
    return "\n".join([*lines, ""])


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


def tell(text: str, role: str) -> None:
    """Show a line in the notebook. The report goes by its `role`, CAPTION or SAVED."""
    if text and get_ipython():
        display({"text/plain": text}, raw=True, metadata={role: True})
    elif text:
        print(text, file=sys.stderr)


def _caption(notes: Sequence[str]) -> str:
    return " ".join(filter(None, dict.fromkeys(notes)))


@contextmanager
def _saving(out_dir: object, kind: str, name: str, main: str) -> Iterator[Callable[[str], Path]]:
    """Yield a function from a suffix to a path. Afterwards, say where the files went."""
    folder = parse_path(out_dir, "out_dir") / kind
    stem = re.sub(r"(?i)\.(png|pdf|tex|md|csv)$", "", str(name))
    suffixes: list[str] = []

    def path_as(suffix: str) -> Path:
        suffixes.append(suffix)
        return folder / (stem + suffix)

    try:
        yield path_as
    except OSError as error:
        raise InputError(f"out_dir: {error.filename}: {error.strerror}. Name another.") from None
    others = ", ".join(suffix for suffix in suffixes if suffix != main)
    tell(f"Saved {path_as(main)}, and beside it {others}.", SAVED)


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
    header = [" ".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in flat]
    flat = flat.set_axis([text.strip() or text for text in header], axis="columns")
    cells = [list(flat.columns), *flat.astype("string").fillna("").to_numpy().tolist()]
    with _saving(out_dir, "tables", name, ".tex") as path_as:
        write_text(path_as(".md"), to_markdown(cells, _caption(notes)))
        write_text(path_as(".tex"), to_latex(cells, _caption(notes)))
        write_csv(flat if rows is None else rows, path_as(".csv"))
    return table


def save_figure(
    figure: Figure,
    out_dir: str | Path,
    name: str,
    notes: Sequence[str] = (),
    runs: pd.DataFrame | None = None,
) -> None:
    """Write figures/`name` as PNG and PDF, and the `notes` as its caption, in .txt and .tex.

    A point or bar whose error is NaN is drawn hollow, and the caption says so.
    runs: the rows from which it was drawn. They are saved as `name`.csv.
    """
    caption = _caption([*notes, mark_inexact(figure)])
    with _saving(out_dir, "figures", name, ".pdf") as path_as:
        for kind in ("png", "pdf"):
            with atomic(path_as(f".{kind}")) as partial:
                figure.savefig(partial, format=kind, bbox_inches="tight")
        write_text(path_as(".txt"), f"{caption}\n")
        write_text(path_as(".tex"), f"\\caption{{{_escape_latex(caption)}}}\n")
        if runs is not None:
            write_csv(runs, path_as(".csv"))
