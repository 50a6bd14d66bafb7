"""Labels and styles. Each strategy has one colour and marker, so figures read in grey too."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import matplotlib as mpl

from maskmill.analysis.scores import study_of
from maskmill.masking.strategies import MATCHED_SUFFIX

# Each built-in arm's (label, colour, marker). The colours suit colour-blind readers, and those of
# the five strategies are Okabe and Ito's. Uniform is red, as in the paper.
_STYLES = {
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
_SPARE_COLOURS = ("#004488", "#117733", "#888888", "#AA4499", "#999933", "#663311", "#DDAA33")
_SPARE_MARKERS = "*pP><Xh"
_own_strategies: list[str] = []  # set by use_style
_labels: dict[str, str] = {}  # set by use_labels


def use_labels(scores_path: str | Path) -> None:
    """From now on, show strategies, variants and tasks by the `labels` of these scores' study."""
    _labels.clear()
    _labels.update(study_of(scores_path).get("labels", {}))


def use_style(strategies: Iterable[str] = ()) -> None:
    """Set matplotlib's defaults, and give the user's own `strategies` distinct, stable colours."""
    base_names = {name.removesuffix(MATCHED_SUFFIX) for name in strategies}
    _own_strategies[:] = sorted(base_names - _STYLES.keys())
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
    """Return the name to show for a strategy: the study's own label, or else the built-in one."""
    arm, _, variant = strategy.partition("+")
    base = arm.removesuffix(MATCHED_SUFFIX)
    if strategy in _labels:
        label = _labels[strategy]
        # Tables have a column for each label, so no two strategies may share one.
        if label in [style[0] for name, style in _STYLES.items() if name not in _labels]:
            label += f" ({strategy})"
    elif variant and (arm in _labels or base in _labels or variant in _labels):
        label = f"{strategy_label(arm)} + {_labels.get(variant, variant)}"
    elif variant:
        label = strategy
    else:
        built_in = _STYLES[base][0] if base in _STYLES else base
        label = _labels.get(base) or built_in
        if base != arm:
            label += ", matched"
    # matplotlib leaves a label with a leading underscore out of the legend.
    return re.sub("^_", " _", label)


def label_in_sentence(strategy: str) -> str:
    label = strategy_label(strategy)
    return "uniform" if label == "Uniform" else label


def task_label(task: str) -> str:
    """Return the name to show for a task. Its zero-shot and snapshot forms share its label."""
    if task in _labels:
        return _labels[task]
    base, zero_shot, step = re.findall(r"(?s)^(.*?)(_zero_shot)?(?:_step(\d+))?$", task)[0]
    if base not in _labels:
        return task
    label = _labels[base]
    if zero_shot:
        label += ", zero-shot"
    if step:
        label += f", step {step}"
    return label


def _colour_and_marker(base: str) -> tuple[str, str]:
    if base in _STYLES:
        _, colour, marker = _STYLES[base]
        return colour, marker
    index = _own_strategies.index(base) if base in _own_strategies else zlib.crc32(base.encode())
    # The markers shift by one each time that the colours run out, so that the pairs stay distinct.
    cycle, colour_index = divmod(index, len(_SPARE_COLOURS))
    return _SPARE_COLOURS[colour_index], _SPARE_MARKERS[(index + cycle) % len(_SPARE_MARKERS)]


def strategy_style(strategy: str, bar: bool = False) -> dict[str, str]:
    """Return matplotlib's keyword arguments for a strategy's line, or with `bar` for its bar.

    A rate-matched strategy gets a dashed line with hollow markers, or a hatched bar.
    """
    base = strategy.removesuffix(MATCHED_SUFFIX)
    is_matched = base != strategy
    colour, marker = _colour_and_marker(base)
    style = {"label": strategy_label(strategy), "color": colour}
    if bar:
        return style | {"hatchcolor": "white", "hatch": "////" if is_matched else ""}
    if is_matched:
        return style | {"linestyle": "--", "mfc": "white", "marker": marker}
    return style | {"linestyle": "-", "marker": marker}


def metric_label(metric: str) -> str:
    """Return the name to show for a metric, such as "image R@1" for image_r1."""
    label = re.sub(r"^(image|text|video)_r(\d+)(?=$|_1k$)", r"\1 R@\2", metric)
    if label != metric:
        label = label.replace("_1k", ", 1K folds")
    label = re.sub(r"^(image|text|video)_medr$", r"\1 median rank", label)
    return _labels.get(metric, "R@S" if metric == "r_sum" else label)


def measure_label(task: str, split: str, metric: str, *, separator: str = "\n") -> str:
    """Return a label such as "coco (test)", then `separator`, then "image R@1"."""
    split_label = "" if split == "unstated" else f" ({split})"
    return f"{task_label(task)}{split_label}{separator}{metric_label(metric)}"
