"""Warnings about a study's data and runs, for the terminal. A job's own output goes to its log."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from maskmill.core.errors import InputError, warn
from maskmill.core.files import read_json
from maskmill.data.store.accounts import account, store_warnings
from maskmill.data.store.reading import REJECTED_FILE, STORE_FILE
from maskmill.planning.plan import Plan
from maskmill.runs.code_versions import mixed_code
from maskmill.study.recipes.datasets import DataSet

_POLL_SECONDS = 2


def _data_warnings(plan: Plan, data: DataSet) -> Iterator[str]:
    folder = plan.paths.folder(data.store)
    facts = read_json(folder / STORE_FILE, "store")
    if facts["skipped"]:
        yield f"{' '.join(account(facts))} {folder / REJECTED_FILE} has each reject's place."
    elif facts.get("merged_copies") or facts.get("cut", {}).get("texts"):
        yield " ".join(account(facts))
    if unofficial := facts.get("unofficial_files"):
        yield f"{', '.join(unofficial)}: not the published checksum, so scores may differ."
    yield from store_warnings(facts)


class Notices:
    """Prints the warnings that would otherwise be seen only in the logs of a study's jobs."""

    def __init__(self, plan: Plan, only_new: bool = False) -> None:
        self._plan = plan
        self._lock = threading.Lock()
        by_store = {data.store.name: data for data in plan.data.sets.values()}
        # The data sets that are not yet reported. With `only_new`, a prepared one has been.
        self._waiting = [d for d in by_store.values() if not (only_new and plan.done(d.store))]

    def of_data(self) -> None:
        """Print the warnings of each data set that has been prepared since the last call."""
        with self._lock:
            for data in [data for data in self._waiting if self._plan.done(data.store)]:
                self._waiting.remove(data)
                with suppress(InputError):
                    for text in _data_warnings(self._plan, data):
                        warn(f"the data set {data.name}: {text}")

    def follow(self) -> None:
        """Call `of_data` from a background thread, until every data set is prepared."""

        def poll() -> None:
            while self._waiting:
                self.of_data()
                time.sleep(_POLL_SECONDS)

        threading.Thread(target=poll, daemon=True).start()

    def of_code(self) -> None:
        """Warn if the gathered scores mix runs that were made by different code."""
        path = self._plan.out / "facts.json"
        if path.exists():
            caveat = mixed_code(read_json(path, "manifest").get("code", {}))
            if caveat:
                warn(caveat)
