"""Panels, legends and axes for the notebooks' figures. The notebooks do the drawing."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import ImageOps

from maskmill.analysis.datasets import Sample
from maskmill.study.arm_kinds import PAPER_STRATEGIES, is_vilem_arm

# Widths in inches, for a paper with two columns.
COLUMN = 3.4
PAGE = 7.0
_WIDTH_BY_PANELS_PER_ROW = {1: COLUMN, 2: 5.4, 3: PAGE}
_LEAST_RATE_RANGE = 0.1
_MOST_ARMS = 6  # in one figure
_PICTURE = (256, 256)  # pixels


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


def split_arms(rows: pd.DataFrame, name: str) -> dict[str, pd.DataFrame]:
    """Return the rows of each figure by its name: `name`, and among many arms `name`_2 and so on.

    Like arms stay together. The first arm is the reference in every figure but those of ViLEM.
    """
    arms = list(rows["strategy"].unique())
    if len(arms) <= _MOST_ARMS:
        return {name: rows}
    kinds: dict[tuple[bool, bool], list[str]] = {}
    for arm in arms:
        kinds.setdefault((is_vilem_arm(arm), arm not in PAPER_STRATEGIES), []).append(arm)
    parts: list[list[str]] = []
    for (is_vilem, _), alike in sorted(kinds.items()):
        reference = next(arm for arm in arms if is_vilem_arm(arm) == is_vilem)
        others = [arm for arm in alike if arm != reference]
        count = math.ceil(len(others) / (_MOST_ARMS - 1))
        if others or is_vilem:
            parts += [[reference, *part] for part in np.array_split(others, max(1, count))]
    names = [name, *(f"{name}_{number + 1}" for number in range(1, len(parts)))]
    return {key: rows[rows["strategy"].isin(part)] for key, part in zip(names, parts, strict=True)}


def mark_inexact(figure: Figure) -> str:
    """Draw hollow each point or bar whose error is NaN. If there is one, return a note on that."""
    note = ""
    for axes in figure.axes:
        for drawn in list(axes.containers):
            errors = drawn.errorbar if isinstance(drawn, BarContainer) else drawn
            if not isinstance(errors, ErrorbarContainer) or not errors.lines[2]:
                continue
            line, _, (bars, *_) = errors.lines
            lacks = np.array([len(segment) < 2 for segment in bars.get_segments()], bool)
            if isinstance(drawn, BarContainer):
                for patch in filter(Patch.get_fill, np.array(drawn.patches)[lacks]):
                    patch.set_edgecolor(patch.get_facecolor())
                    patch.set_fill(False)
            elif line and lacks.any():
                axes.plot(
                    *np.asarray(line.get_xydata())[lacks].T,
                    linestyle="",
                    marker=line.get_marker() if line.get_marker() != "None" else "o",
                    markersize=line.get_markersize() + 1,
                    color=line.get_color(),
                    markerfacecolor="white",
                    zorder=3,
                )
            if lacks.any():
                note = "A hollow mark has no measure of its noise, and is not exact."
    return note


def gallery(rows: Mapping[str, Sequence[Sample]]) -> Figure:
    """Return a figure with a titled row of examples for each entry, with their texts beneath."""
    columns = max([1, *map(len, rows.values())])
    figure = plt.figure(figsize=(max(COLUMN, 1.9 * columns), 2.5 * max(1, len(rows))))
    parts = figure.subfigures(max(1, len(rows)), squeeze=False).flat
    for part, (title, samples) in zip(parts, rows.items(), strict=False):
        part.suptitle(title, x=0.01, ha="left", fontsize=8, fontweight="bold")
        for number, sample in enumerate(samples, start=1):
            axes = part.add_subplot(1, columns, number, anchor="N", frameon=False)
            squares = (ImageOps.pad(image, _PICTURE, color="white") for image in sample.images)
            axes.imshow(np.hstack(list(map(np.asarray, squares))))
            lines = (textwrap.fill(line, 34, max_lines=4) for line in sample.text.splitlines())
            axes.set(xticks=[], yticks=[])
            axes.set_xlabel("\n".join(lines), fontsize=7, loc="left", multialignment="left")
    return figure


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
        low, high = axes.get_xlim()
        spare = max(0, _LEAST_RATE_RANGE - (high - low)) / 2
        axes.set_xlim(low - spare, high + spare)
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
