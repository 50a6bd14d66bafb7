"""One look for every figure: a fixed colour and marker per strategy, legible without colour."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import matplotlib as mpl

from maskmill.analysis.scores import study_of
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
_labels: dict[str, str] = {}


def use_labels(scores_path: str | Path) -> None:
    """From now on, show strategies, variants and tasks by the `labels` of these scores' study."""
    _labels.clear()
    _labels.update(study_of(scores_path).get("labels", {}))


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
    arm, _, variant = strategy.partition("+")
    base = arm.removesuffix(MATCHED_SUFFIX)
    if strategy in _labels:
        label = _labels[strategy]
        # Tables have a column for each label, so no two strategies may share one.
        is_taken = any(label == ours[0] and name not in _labels for name, ours in _LOOKS.items())
        label += f" ({strategy})" if is_taken else ""
    elif variant and (arm in _labels or base in _labels or variant in _labels):
        label = f"{strategy_label(arm)} + {_labels.get(variant, variant)}"
    elif variant:
        label = strategy
    else:
        label = _labels.get(base) or _LOOKS.get(base, (base,))[0]
        label += ", matched" if base != arm else ""
    # matplotlib leaves a label with a leading underscore out of the legend.
    return re.sub("^_", " _", label)


def task_label(task: str) -> str:
    if task in _labels:
        return _labels[task]
    base, zero_shot, step = re.findall(r"(?s)^(.*?)(_zero_shot)?(?:_step(\d+))?$", task)[0]
    if base not in _labels:
        return task
    return ", ".join(
        [_labels[base], *["zero-shot"] * bool(zero_shot), *[f"step {step}"] * bool(step)]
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
    label = re.sub(r"^(image|text|video)_r(\d+)(?=$|_fair$|_1k$)", r"\1 R@\2", metric)
    if label != metric:
        label = label.replace("_fair", ", fair").replace("_1k", ", 1K folds")
    label = re.sub(r"^(image|text|video)_medr$", r"\1 median rank", label)
    return _labels.get(metric, "R@S" if metric == "r_sum" else label)


def measure_label(task: str, split: str, metric: str, *, separator: str = "\n") -> str:
    where = "" if split == "unstated" else f" ({split})"
    return f"{task_label(task)}{where}{separator}{metric_label(metric)}"
