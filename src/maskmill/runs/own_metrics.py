"""A user's own metric: a function that gives a value for each query of a finished run.

It is computed from the outcomes whenever scores are gathered, so it is not part of a run's name.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.plugin_inputs import only_named_files
from maskmill.core.plugins import Plugin, user_errors
from maskmill.data.store.reading import STORE_FILE, Store
from maskmill.scoring.metrics import is_retrieval, ranks
from maskmill.scoring.outcomes import Outcomes
from maskmill.study.metrics import STORE_COLUMNS


def _from_store(plugin: Plugin, keyword: str, outcomes: Outcomes, stores: Path) -> list[object]:
    """Return the values of the metric's argument `keyword` from the data store, one per query.

    A query that is an image has no row in the store, and gets None.
    """
    folder = stores / str(outcomes.facts["store"])
    if not (folder / STORE_FILE).exists():
        raise InputError(
            f"{plugin.file}: {plugin.name} reads `{keyword}`, and {folder} is not prepared. "
            "Run the target `prepare` first."
        )
    store = Store(folder)
    if store.facts["fingerprint"] != outcomes.facts["fingerprint"]:
        raise InputError(
            f"{folder}: holds other data than the runs were scored on, so {plugin.name} cannot "
            f"be given `{keyword}`. Restore the data."
        )
    rows = outcomes.table["row"].to_pylist()
    text_rows = np.array([row for row in rows if row is not None])
    values = iter(store.values(STORE_COLUMNS[keyword], text_rows))
    return [None if row is None else next(values) for row in rows]


def own_values(plugin: Plugin, outcomes: Outcomes, stores: Path) -> NDArray[np.float64]:
    """Return the metric's value for each query, with NaN for those that it leaves out."""
    function = cast(Callable[..., object], plugin.load())
    parameters = inspect.signature(function).parameters
    arguments = {
        keyword: _from_store(plugin, keyword, outcomes, stores)
        for keyword in STORE_COLUMNS
        if keyword in parameters
    }
    queries = outcomes.table.to_pandas()
    if is_retrieval(outcomes):
        queries["rank"] = ranks(outcomes)
    with user_errors(plugin.name), only_named_files([plugin]):
        returned = np.asarray(function(queries, **arguments))
    if returned.shape != (len(outcomes.table),) or returned.dtype.kind not in "biuf":
        raise InputError(
            f"{plugin.file}: {plugin.name} returned {returned.dtype} of shape {returned.shape}. "
            f"Return a number or a boolean for each of the {len(outcomes.table)} rows of "
            "`queries`, with NaN for a row that does not count."
        )
    values = 100.0 * returned if returned.dtype == bool else returned.astype(float)
    if np.isinf(values).any():
        raise InputError(
            f"{plugin.file}: {plugin.name} returned an infinite value. Return a finite number, or "
            "NaN for a row that does not count."
        )
    return values
