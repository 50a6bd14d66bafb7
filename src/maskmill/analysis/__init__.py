"""Scores and outcomes to answers, figures and tables. This package loads no torch.

These names are the ones that the manual teaches. The shipped notebooks import a few more from the
package's modules, and those may change.
"""

from maskmill.analysis.answers import Answers
from maskmill.analysis.datasets import StudyData
from maskmill.analysis.differences import Differences
from maskmill.analysis.errors import Errors
from maskmill.analysis.facts import RunFacts
from maskmill.analysis.outcomes import load_outcomes
from maskmill.analysis.parameters.study import open_study
from maskmill.analysis.parameters.values import parse_names, parse_number, parse_path, parse_rate
from maskmill.analysis.plots.curves import draw_curves
from maskmill.analysis.plots.layout import legend, nudge, panels, rate_axis, setting_axis
from maskmill.analysis.plots.playground import Playground
from maskmill.analysis.plots.style import strategy_label, strategy_style, use_labels, use_style
from maskmill.analysis.report.exports import save_figure, save_table
from maskmill.analysis.scores import load_scores
from maskmill.analysis.statistics.comparison import compare
from maskmill.analysis.statistics.power import seeds_needed
from maskmill.analysis.statistics.summaries import (
    cell_means,
    competitiveness,
    error_note,
    rate_gain,
)

__all__ = [
    "Answers",
    "Differences",
    "Errors",
    "Playground",
    "RunFacts",
    "StudyData",
    "cell_means",
    "compare",
    "competitiveness",
    "draw_curves",
    "error_note",
    "legend",
    "load_outcomes",
    "load_scores",
    "nudge",
    "open_study",
    "panels",
    "parse_names",
    "parse_number",
    "parse_path",
    "parse_rate",
    "rate_axis",
    "rate_gain",
    "save_figure",
    "save_table",
    "seeds_needed",
    "setting_axis",
    "strategy_label",
    "strategy_style",
    "use_labels",
    "use_style",
]
