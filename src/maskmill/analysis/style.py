"""One look for every figure: a fixed colour and marker per strategy, legible without colour."""

import re
import textwrap
import zlib
from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from maskmill.files import atomic
from maskmill.masking.strategies import MATCHED_SUFFIX

# Okabe and Ito's colours, for colour-blind readers. Uniform is red, as in the paper.
_LOOKS = {
    "uniform": ("Uniform", "#D55E00", "o"),
    "whole_word": ("Whole word", "#0072B2", "s"),
    "noun_verb": ("Noun-verb", "#009E73", "^"),
    "span": ("Span", "#CC79A7", "D"),
    "pmi": ("PMI", "#56B4E9", "v"),
}
_SPARE = (("#E69F00", "P"), ("#000000", "X"), ("#888888", "*"))


def use_style() -> None:
    mpl.rcParams.update(
        {
            "figure.dpi": 130,
            "figure.constrained_layout.use": True,
            "figure.constrained_layout.hspace": 0.08,
            "figure.constrained_layout.wspace": 0.06,
            "savefig.dpi": 200,
            "font.size": 8,
            "axes.titlesize": 8,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.axisbelow": True,
            "axes.grid": True,
            "axes.grid.axis": "y",
            "grid.color": "#E5E5E5",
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
    return _LOOKS.get(base, (base,))[0] + (", matched" if base != strategy else "")


def strategy_style(strategy: str, bar: bool = False) -> dict[str, str]:
    """Keyword arguments for a line, or a bar. A rate-matched form is dashed, or hatched."""
    base = strategy.removesuffix(MATCHED_SUFFIX)
    spare = _SPARE[zlib.crc32(base.encode()) % len(_SPARE)]
    colour, marker = _LOOKS[base][1:] if base in _LOOKS else spare
    style = {"label": strategy_label(strategy), "color": colour}
    if bar:
        return style | {"hatchcolor": "white", "hatch": "" if base == strategy else "////"}
    return style | {"marker": marker, "linestyle": "-" if base == strategy else "--"}


def measure_label(task: str, split: str, metric: str, *, separator: str = "\n") -> str:
    name = re.sub(r"^(image|text)_r(\d+)$", r"\1 R@\2", metric)
    return f"{task} ({split}){separator}{name}"


def save_figure(figure: Figure, out_dir: str | Path, name: str, notes: Sequence[str] = ()) -> None:
    """Write figures/`name` as PNG and PDF. The `notes` go on the figure, so they travel with it."""
    width = int(figure.get_figwidth() * 19)
    if text := "\n".join(textwrap.fill(note, width) for note in notes if note):
        figure.text(0.01, -0.01, text, va="top", fontsize=6.5, color="#555555")
    for kind in ("png", "pdf"):
        with atomic(Path(out_dir) / "figures" / f"{name}.{kind}") as partial:
            figure.savefig(partial, format=kind, bbox_inches="tight")
