"""What the notebooks import. No torch."""

from maskmill.analysis.datasets import StudyData
from maskmill.analysis.scores import caveats, describe, headline, load_scores
from maskmill.analysis.statistics import cell_means, compared_rates, error_note, rate_gain
from maskmill.analysis.style import (
    measure_label,
    save_figure,
    strategy_label,
    strategy_style,
    use_style,
)
from maskmill.analysis.tables import gain_table

__all__ = [
    "StudyData",
    "caveats",
    "cell_means",
    "compared_rates",
    "describe",
    "error_note",
    "gain_table",
    "headline",
    "load_scores",
    "measure_label",
    "rate_gain",
    "save_figure",
    "strategy_label",
    "strategy_style",
    "use_style",
]
