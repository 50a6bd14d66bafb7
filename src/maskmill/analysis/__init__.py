"""The statistics, claims and plots that the notebooks import. This package loads no torch."""

from maskmill.analysis import vilem
from maskmill.analysis.answers import Answers
from maskmill.analysis.claims.asking import comparable_tasks, judge_claims, published_claims
from maskmill.analysis.claims.judging import stated_verdicts, untestable_lines
from maskmill.analysis.claims.vilem import judge_vilem_claims, published_vilem_claims
from maskmill.analysis.datasets import StudyData
from maskmill.analysis.errors import Errors
from maskmill.analysis.facts import RunFacts, batch_sizes, pretraining_settings
from maskmill.analysis.measures import headline, papers_metrics
from maskmill.analysis.outcomes import load_outcomes
from maskmill.analysis.paper import CREDIT, published_competitiveness, published_gains
from maskmill.analysis.parameters.paths import find_data, find_scores
from maskmill.analysis.parameters.selection import Selection, choose
from maskmill.analysis.parameters.study import NotebookStudy, open_study
from maskmill.analysis.parameters.values import parse_choice, parse_names, parse_rate
from maskmill.analysis.plots.layout import interval_axes, legend, nudge, panels, rate_axis
from maskmill.analysis.plots.playground import Playground
from maskmill.analysis.plots.style import (
    measure_label,
    strategy_label,
    strategy_style,
    task_label,
    use_labels,
    use_style,
)
from maskmill.analysis.report.exports import save_figure, save_table, show_table
from maskmill.analysis.report.tables import beside_published, competitiveness_table, gain_table
from maskmill.analysis.scores import caveats, describe, load_scores, study_of
from maskmill.analysis.statistics.comparison import compare
from maskmill.analysis.statistics.competition import competitiveness
from maskmill.analysis.statistics.power import seeds_needed
from maskmill.analysis.statistics.summaries import (
    cell_means,
    compared_rates,
    error_note,
    noise_parts,
    rate_gain,
)

__all__ = [
    "CREDIT",
    "Answers",
    "Errors",
    "NotebookStudy",
    "Playground",
    "RunFacts",
    "Selection",
    "StudyData",
    "batch_sizes",
    "beside_published",
    "caveats",
    "cell_means",
    "choose",
    "comparable_tasks",
    "compare",
    "compared_rates",
    "competitiveness",
    "competitiveness_table",
    "describe",
    "error_note",
    "find_data",
    "find_scores",
    "gain_table",
    "headline",
    "interval_axes",
    "judge_claims",
    "judge_vilem_claims",
    "legend",
    "load_outcomes",
    "load_scores",
    "measure_label",
    "noise_parts",
    "nudge",
    "open_study",
    "panels",
    "papers_metrics",
    "parse_choice",
    "parse_names",
    "parse_rate",
    "pretraining_settings",
    "published_claims",
    "published_competitiveness",
    "published_gains",
    "published_vilem_claims",
    "rate_axis",
    "rate_gain",
    "save_figure",
    "save_table",
    "seeds_needed",
    "show_table",
    "stated_verdicts",
    "strategy_label",
    "strategy_style",
    "study_of",
    "task_label",
    "untestable_lines",
    "use_labels",
    "use_style",
    "vilem",
]
