"""The one way in which the shipped notebooks show, caption and save their figures and tables."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from IPython import display
from matplotlib.figure import Figure

from maskmill.analysis.parameters.study import NotebookStudy
from maskmill.analysis.parameters.values import parse_size
from maskmill.analysis.plots.layout import legend, mark_inexact
from maskmill.analysis.plots.style import restyle
from maskmill.analysis.report.exports import CAPTION, save_figure, save_table, tell


class Output:
    """A notebook's results. The arguments after `study` are its parameters, as they were typed.

    A saved caption has the study's caveats too. One that is shown does not repeat them.
    """

    def __init__(
        self,
        study: NotebookStudy | None,
        out_dir: str | Path,
        name: object = None,
        size: object = None,
        styles: object = None,
    ) -> None:
        self._caveats = study.caveats if study else []
        self._warnings = study.warnings if study else []
        self._out_dir = out_dir
        self._name = str(name or "").strip()
        self._first = ""  # the usual name of the first figure
        self._size = parse_size(size)
        restyle(styles)

    def figure(
        self,
        figure: Figure,
        name: str,
        notes: Sequence[str] = (),
        runs: pd.DataFrame | None = None,
        *,
        empty: str = "",
        has_images: bool = False,
    ) -> None:
        """Show a figure with its legend and its caption, and save it as `save_figure` does.

        empty: is printed in place of a figure with nothing on it.
        has_images: it holds the data's images, so it is saved only under a name of the user's.
        """
        if not any(axes.has_data() for axes in figure.axes):
            plt.close(figure)
            print(empty, end="\n" * bool(empty))
            return
        if self._size:
            figure.set_size_inches(self._size)
        if not figure.legends:
            legend(figure)
        notes = [*notes, mark_inexact(figure)]
        plt.show()
        tell(" ".join(filter(None, notes)), CAPTION)
        self._first = self._first or name
        if self._name:
            name = self._name if name == self._first else f"{Path(self._name).stem}_{name}"
        if self._name or not has_images:
            save_figure(figure, self._out_dir, name, [*notes, *self._warnings], runs)

    def table(
        self,
        table: pd.DataFrame,
        name: str,
        notes: Sequence[str] = (),
        rows: pd.DataFrame | None = None,
        *,
        empty: str = "Nothing was run for this table.",
    ) -> None:
        """Show a table under its caption, or else the sentence `empty`. Save it in either case."""
        if table.empty:
            notes = [*notes, empty]
            print(empty, end="\n" * bool(empty))
        else:
            tell("\n".join(filter(None, notes)), CAPTION)
            is_numbered = isinstance(table.index, pd.RangeIndex) and len(table.columns) > 1
            display.display(
                table.set_index(table.columns[0]).rename_axis(None) if is_numbered else table
            )
        save_table(table, self._out_dir, name, [*notes, *self._caveats], rows)
