"""The figure of a study's training curves, for the report and for a cell that is still running."""

import io
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from maskmill.analysis.facts import RunFacts
from maskmill.analysis.plots.layout import legend, panels
from maskmill.analysis.plots.style import strategy_style, use_labels, use_style
from maskmill.core.errors import silenced_warnings

_Y_LABELS = {"mlm": "MLM loss", "itm": "Matching loss", "itm_accuracy": "Matching accuracy (%)"}
_Y_LABELS["contrastive"] = "Contrastive loss"


def draw_curves(curves: pd.DataFrame) -> Figure:
    """Draw the rows of `RunFacts.curves`, with a panel for each rate and logged quantity."""
    found = [
        (rate, quantity, logged)
        for rate, at_rate in curves.groupby("rate")
        for quantity in curves.columns[list(curves).index("step") + 1 :]
        if len(logged := at_rate.dropna(subset=quantity))  # An arm may lack a loss.
    ]
    figure, grid = panels(len(found))
    for axes, (rate, quantity, logged) in zip(grid, found, strict=True):
        for (strategy, _), rows in logged.groupby(["strategy", "run"], sort=False):
            style = strategy_style(str(strategy))
            style.setdefault("linewidth", 0.9)
            axes.plot(rows["step"], rows[quantity], markevery=0.25, **style)
        y_label = _Y_LABELS.get(quantity, quantity.replace("_", " ").capitalize())
        axes.set(title=f"Nominal rate {rate:.0%}", xlabel="Step", ylabel=y_label)
    legend(figure)
    return figure


def curves_picture(folder: Path) -> bytes:
    """Return a PNG of the losses so far of the study in `folder`, or nothing if it has none."""
    if not (folder / "study.json").exists():
        return b""
    with silenced_warnings():  # A job may be in the middle of a line.
        curves = RunFacts(folder).curves()
    if curves.empty:
        return b""
    use_labels(folder / "scores.csv")
    with plt.rc_context():
        use_style(curves["strategy"])
        figure = draw_curves(curves.loc[:, ~curves.columns.str.endswith("accuracy")])
        plt.close(figure)
        picture = io.BytesIO()
        figure.savefig(picture, dpi="figure")
    return picture.getvalue()
