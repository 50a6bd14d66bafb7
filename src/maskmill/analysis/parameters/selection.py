"""Choose the strategies, tasks, splits and metrics that a notebook shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.measures import headline
from maskmill.analysis.parameters.values import match_name, split_names, unknown_name_error

# The parameters of `choose`, in its order, by the column that each selects from.
_PARAMETERS = {"strategy": "strategies", "task": "tasks", "split": "splits", "metric": "metrics"}


@dataclass(frozen=True)
class Selection:
    """The strategies, tasks, splits and metrics that a notebook is to show."""

    names: dict[str, list]  # by column; a column that is left out keeps all its values

    def of(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the chosen rows. A choice of splits keeps published rows, and one of rates
        keeps baselines.
        """
        for column, names in self.names.items():
            if column in rows:
                kept = [*names, paper.SPLIT] if column == "split" else names
                rows = rows[rows[column].isin(kept) | rows[column].isna()]
        return rows

    def headline(self, rows: pd.DataFrame, main: bool = True) -> pd.DataFrame:
        """Return the chosen rows. If no metric was chosen, `analysis.headline` picks them."""
        rows = self.of(rows)
        return rows if "metric" in self.names else headline(rows, main)


def choose(
    rows: pd.DataFrame,
    *given: object,
    labels: Mapping[str, str] | None = None,
    on_unknown: Callable[[str, str, list[str]], None] | None = None,
) -> Selection:
    """Check the `given` strategies, tasks, splits and metrics, each in the rows that are left.

    None chooses all of a kind. An unknown name is an error. If `on_unknown` is given, it is called
    instead, with the column, the name and the valid names.
    """
    chosen: dict[str, list[str]] = {}
    for (column, parameter), value in zip(_PARAMETERS.items(), given, strict=False):
        if column not in rows:
            continue
        valid = list(Selection(chosen).of(rows)[column].unique())
        for typed in split_names(value, [*valid, *(labels or {}).values()]):
            name = match_name(typed, valid, parameter, labels or {})
            if name is None:
                if on_unknown is None:
                    raise unknown_name_error(typed, valid, parameter)
                on_unknown(column, typed, valid)
            chosen.setdefault(column, []).append(name or typed)
    return Selection(chosen)
