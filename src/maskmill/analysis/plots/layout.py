"""Panels, legends and axes for the notebooks' figures. The notebooks do the drawing."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

# Widths in inches, for a paper with two columns.
COLUMN = 3.4
PAGE = 7.0
_WIDTH_BY_PANELS_PER_ROW = {1: COLUMN, 2: 5.4, 3: PAGE}


def panels(count: int, size: tuple[float, float] | None = None) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `count` panels, with up to three in a row.

    `size` is (width, height) in inches.
    """
    columns = 2 if count == 4 else max(1, min(3, count))
    rows = max(1, math.ceil(count / columns))
    size = size or (_WIDTH_BY_PANELS_PER_ROW[columns], 2.2 * rows + 0.5)
    figure, grid = plt.subplots(rows, columns, figsize=size, squeeze=False)
    for axes in grid.flat[count:]:
        axes.set_axis_off()
    return figure, list(grid.flat[:count])


def legend(figure: Figure) -> None:
    """Add one legend above all panels, with each label once."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    if not entries:
        return
    entry_width = 0.45 + 0.05 * max(len(label) for label in entries)  # inches
    max_columns = max(1, int(figure.get_figwidth() / entry_width))
    rows = math.ceil(len(entries) / max_columns)
    columns = math.ceil(len(entries) / rows)
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=columns)


def rate_axis(
    axes: Axes, rates: Sequence[float] | None, label: str = "Nominal masking rate"
) -> None:
    """Format the x axis in percent, with ticks at `rates`, or at round numbers if that is None."""
    ticks = [] if rates is None else sorted(set(rates))
    if ticks:
        axes.set_xticks(ticks[:: 1 + len(ticks) // 7])
        axes.set_xlim(ticks[0] - 0.07, ticks[-1] + 0.07)
    else:  # Labels have no decimals, so a tick at 2.5% would show a wrong number.
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel(label)


def setting_axis(axes: Axes, values: Iterable[object], label: str) -> list[float]:
    """Make the x axis that of a setting, with a tick at each of its values. Return their places.

    Numbers that span a factor of ten get a log scale. Other values are spaced evenly.
    """
    given: list[Any] = list(values)
    levels = list(dict.fromkeys(given))
    are_numbers = all(isinstance(level, Real) and not isinstance(level, bool) for level in levels)
    levels = sorted(levels) if are_numbers else levels
    places = {level: level if are_numbers else number for number, level in enumerate(levels)}
    if are_numbers and levels and 0 < 10 * min(levels) <= max(levels):
        axes.set_xscale("log")
        axes.minorticks_off()
    names = [f"{level:g}" if are_numbers else str(level) for level in levels]
    axes.set_xticks(list(places.values()), names)
    axes.set_xlabel(label)
    return [places[value] for value in given]


def nudge(name: str, names: Sequence[str]) -> float:
    """Return a small shift along x, so that one line's error bars do not hide another's.

    The shift is at most 0.015, so that a point stays at its own rate among many lines.
    """
    step = min(0.006, 0.03 / len(names))
    return step * (list(names).index(name) - (len(names) - 1) / 2)


def interval_axes(names: Sequence[str], label: str, lines: int = 1) -> tuple[Figure, Axes]:
    """Return a figure with one named row for each estimate, from the top down, and a line at 0.

    `lines` is how many estimates share a row.
    """
    height = 0.75 + len(names) * (0.12 + 0.045 * lines)
    if lines > 1:
        height += 0.14 * lines  # for the legend
    figure, axes = plt.subplots(figsize=(COLUMN, height))
    axes.axvline(0, color="black", linewidth=0.7)
    axes.set_yticks(range(len(names)), [textwrap.fill(name, 28) for name in names])
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel=label)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return figure, axes
