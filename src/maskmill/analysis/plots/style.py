"""Labels and styles. Each strategy has one colour and marker, so figures read in grey too."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D

from maskmill.analysis.parameters.values import match_name, unknown_name_error
from maskmill.analysis.plots.colours import next_colour
from maskmill.analysis.scores import study_of
from maskmill.core.errors import InputError
from maskmill.masking.strategies import MATCHED_SUFFIX
from maskmill.study.arm_kinds import is_vilem_arm

_LABELS = {
    "uniform": "Uniform",
    "whole_word": "Whole word",
    "noun_verb": "Noun-verb",
    "span": "Span",
    "pmi": "PMI",
    "no_mlm": "No MLM",
    "uniform_edited": "Uniform, BERT's edits",
    "vilem": "ViLEM",
    "vilem_baseline": "Baseline",
    "vilem_no_function_words": "ViLEM, no prepositions or articles",
    "vilem_no_synonyms": "ViLEM, no synonyms",
}
# The paper's strategies look the same in every study. Uniform is red, as in the paper.
_COLOURS = {
    "uniform": "#D55E00",
    "whole_word": "#0072B2",
    "noun_verb": "#009E73",
    "span": "#CC79A7",
    "pmi": "#332288",
}
_MARKERS = "os^DvP*Xp<>h"
_colours: dict[str, str] = {}  # by arm, in the order in which they were given
_overrides: dict[str, dict[str, Any]] = {}  # set by restyle
_labels: dict[str, str] = {}  # set by use_labels


def use_labels(scores_path: str | Path) -> None:
    """From now on, show strategies, variants and tasks by the `labels` of these scores' study."""
    _labels.clear()
    _labels.update(study_of(scores_path).get("labels", {}))


def use_style(strategies: Iterable[str] = ()) -> None:
    """Set matplotlib's defaults, and give the `strategies` colours that are far apart."""
    names = list(dict.fromkeys(strategies))
    _overrides.clear()
    _colours.clear()
    _colours.update({name: colour for name, colour in _COLOURS.items() if name in names})
    for name in names:
        _colour(name)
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
        if label in [text for name, text in _LABELS.items() if name not in _labels]:
            label += f" ({strategy})"
    elif variant and (arm in _labels or base in _labels or variant in _labels):
        label = f"{strategy_label(arm)} + {_labels.get(variant, variant)}"
    elif variant:
        label = strategy
    else:
        label = _labels.get(base) or _LABELS.get(base, base)
        if base != arm:
            label += ", matched"
    # matplotlib leaves a label with a leading underscore out of the legend.
    return re.sub("^_", " _", label)


def config_label(strategy: str, rate: float) -> str:
    """Return a name such as "Span, 60%". An arm that masks nothing has no rate in it."""
    return strategy_label(strategy) + (f", {100 * rate:g}%" if rate > 0 else "")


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


def _colour(strategy: str) -> str:
    if strategy not in _colours:
        is_free = strategy in _COLOURS and not _colours.keys() - _COLOURS.keys()
        rivals = [_colours[arm] for arm in _colours if is_vilem_arm(arm) == is_vilem_arm(strategy)]
        colour = _COLOURS[strategy] if is_free else next_colour(_colours.values(), rivals)
        _colours[strategy] = colour
    return _colours[strategy]


def restyle(styles: object) -> None:
    """Change how some arms are drawn, given matplotlib's arguments by each arm's name or label."""
    example = 'Write it as {"span": {"color": "black", "label": "Spans"}}.'
    styles = styles or {}
    if not isinstance(styles, Mapping):
        raise InputError(f"styles: {styles!r} is no dict. {example}")
    _overrides.clear()
    labels = {name: strategy_label(name) for name in _colours}
    for typed, style in styles.items():
        name = match_name(str(typed), list(labels), "styles", labels)
        if name is None:
            raise unknown_name_error(str(typed), list(labels), "styles")
        try:
            given = style if isinstance(style, Mapping) else {"color": style}
            _overrides[name] = normalize_kwargs(dict(given), Line2D)
            Line2D([], [], **_overrides[name])
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"styles: {typed}: {str(error).splitlines()[0]}. {example}") from None


def strategy_style(strategy: str, bar: bool = False) -> dict[str, Any]:
    """Return matplotlib's keyword arguments for a strategy's line, or with `bar` for its bar.

    A rate-matched strategy gets a dashed line, or a hatched bar.
    """
    is_matched = strategy.endswith(MATCHED_SUFFIX)
    style = {"label": strategy_label(strategy), "color": _colour(strategy)}
    own = _overrides.get(strategy, {})
    if bar:
        style |= {"hatchcolor": "white", "hatch": "////" if is_matched else ""}
        return style | {key: own[key] for key in ("label", "color", "alpha") if key in own}
    place = list(dict.fromkeys([*_COLOURS, *_colours])).index(strategy)
    marker = _MARKERS[place % len(_MARKERS)]
    return style | {"linestyle": "--" if is_matched else "-", "marker": marker} | own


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
