"""Choose the strategies, tasks, splits and metrics that a notebook shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.measures import headline
from maskmill.analysis.parameters.values import match_name, split_names, unknown_name_error

_PARAMETER_OF_COLUMN = {
    "strategy": "strategies",
    "task": "tasks",
    "split": "splits",
    "metric": "metrics",
}


@dataclass(frozen=True)
class Selection:
    """The strategies, tasks, splits and metrics that a notebook is to show."""

    names: dict[str, list[str]]  # by column; a column that is left out keeps all its values

    def of(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the chosen rows. A choice of splits never removes published rows."""
        for column, names in self.names.items():
            if column in rows:
                kept = [*names, paper.SPLIT] if column == "split" else names
                rows = rows[rows[column].isin(kept)]
        return rows

    def headline(self, rows: pd.DataFrame, main: bool = True) -> pd.DataFrame:
        """Return the chosen rows. If no metric was chosen, `analysis.headline` picks them."""
        rows = self.of(rows)
        return rows if "metric" in self.names else headline(rows, main)


def make_selection(
    rows: pd.DataFrame,
    typed_by_column: Mapping[str, object],
    labels: Mapping[str, str],
    on_unknown: Callable[[str, str, list[str]], None] | None = None,
) -> Selection:
    """Check each column's typed names against the rows that the earlier columns leave.

    An unknown name is an error. If `on_unknown` is given, it is called instead, with the column,
    the name and the valid names.
    """
    chosen: dict[str, list[str]] = {}
    for column, value in typed_by_column.items():
        if column not in rows:
            continue
        parameter = _PARAMETER_OF_COLUMN[column]
        valid = list(Selection(chosen).of(rows)[column].unique())
        for typed in split_names(value, valid):
            name = match_name(typed, valid, parameter, labels)
            if name is None:
                if on_unknown is None:
                    raise unknown_name_error(typed, valid, parameter)
                on_unknown(column, typed, valid)
            chosen.setdefault(column, []).append(name or typed)
    return Selection(chosen)


def choose(
    rows: pd.DataFrame,
    strategies: object = None,
    tasks: object = None,
    splits: object = None,
    metrics: object = None,
) -> Selection:
    """Check names against any table, such as a published one. None chooses all of a kind."""
    typed = {"strategy": strategies, "task": tasks, "split": splits, "metric": metrics}
    return make_selection(rows, typed, labels={})
