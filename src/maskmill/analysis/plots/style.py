"""One look for every figure: a fixed colour and marker per strategy, legible without colour."""

import re
import zlib
from collections.abc import Iterable

import matplotlib as mpl

from maskmill.masking.strategies import MATCHED_SUFFIX

# Okabe and Ito's colours, for colour-blind readers. Uniform is red, as in the paper.
_LOOKS = {
    "uniform": ("Uniform", "#D55E00", "o"),
    "whole_word": ("Whole word", "#0072B2", "s"),
    "noun_verb": ("Noun-verb", "#009E73", "^"),
    "span": ("Span", "#CC79A7", "D"),
    "pmi": ("PMI", "#56B4E9", "v"),
    "no_mlm": ("No MLM", "#555555", "x"),
    "uniform_edited": ("Uniform, BERT's edits", "#E69F00", "P"),
    "vilem": ("ViLEM", "#332288", "h"),
    "vilem_baseline": ("Baseline", "#000000", "X"),
    "vilem_no_function_words": ("ViLEM, no prepositions or articles", "#44AA99", "<"),
    "vilem_no_synonyms": ("ViLEM, no synonyms", "#882255", ">"),
}
_SPARE_COLOURS = ("#E69F00", "#000000", "#888888", "#332288", "#999933", "#882255", "#44AA99")
_SPARE_MARKERS = "PX*hp<>"
_own: list[str] = []


def use_style(strategies: Iterable[str] = ()) -> None:
    """Given a study's `strategies`, its own ones get colours that differ, in every figure alike."""
    _own[:] = sorted({name.removesuffix(MATCHED_SUFFIX) for name in strategies} - _LOOKS.keys())
    mpl.rcParams.update(
        {
            "figure.dpi": 130,
            "figure.constrained_layout.use": True,
            "figure.constrained_layout.hspace": 0.08,
            "figure.constrained_layout.wspace": 0.06,
            "savefig.dpi": 300,
            "font.size": 8,
            "axes.titlesize": 8,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.axisbelow": True,
            "axes.grid": True,
            "axes.grid.axis": "y",
            "grid.color": "#E5E5E5",
            "legend.columnspacing": 1.0,
            "legend.handlelength": 1.6,
            "legend.fontsize": 7.5,
            "legend.frameon": False,
            "errorbar.capsize": 1.5,
            "lines.linewidth": 1.2,
            "lines.markersize": 4,
            "pdf.fonttype": 42,
            "text.parse_math": False,
        }
    )


def strategy_label(strategy: str) -> str:
    base = strategy.removesuffix(MATCHED_SUFFIX)
    # matplotlib leaves a label with a leading underscore out of the legend.
    return re.sub("^_", " _", _LOOKS.get(base, (base,))[0]) + (
        ", matched" if base != strategy else ""
    )


def strategy_style(strategy: str, bar: bool = False) -> dict[str, str]:
    """Keyword arguments for a line, or a bar. A rate-matched form is dashed and hollow, or
    hatched."""
    base = strategy.removesuffix(MATCHED_SUFFIX)
    place = _own.index(base) if base in _own else zlib.crc32(base.encode())
    spare = _SPARE_COLOURS[place % 7], _SPARE_MARKERS[(place + place // 7) % 7]
    colour, marker = _LOOKS[base][1:] if base in _LOOKS else spare
    style = {"label": strategy_label(strategy), "color": colour}
    if bar:
        return style | {"hatchcolor": "white", "hatch": "" if base == strategy else "////"}
    form = {"linestyle": "-"} if base == strategy else {"linestyle": "--", "mfc": "white"}
    return style | form | {"marker": marker}


def metric_label(metric: str) -> str:
    return (
        "R@S" if metric == "r_sum" else re.sub(r"^(image|text|video)_r(\d+)$", r"\1 R@\2", metric)
    )


def measure_label(task: str, split: str, metric: str, *, separator: str = "\n") -> str:
    name = metric_label(metric)
    return f"{task}{f' ({split})' * (split != 'unstated')}{separator}{name}"
