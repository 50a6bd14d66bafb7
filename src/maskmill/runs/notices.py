"""What the terminal is told of a study's data and runs. Each job's own output goes to its log."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from maskmill.data.store.accounts import remarks
from maskmill.data.store.reading import REJECTED_FILE, STORE_FILE
from maskmill.errors import InputError, warn
from maskmill.files import read_json
from maskmill.planning.datasets import DataSet
from maskmill.planning.plan import Plan
from maskmill.runs.code_versions import mixed_code

_SECONDS = 2


def _of_data(plan: Plan, data: DataSet) -> Iterator[str]:
    folder = plan.paths.folder(data.store)
    facts = read_json(folder / STORE_FILE, "store")
    if skipped := facts["skipped"]:
        records = sum(facts["texts"].values()) + (rejected := sum(skipped.values()))
        listed = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
        yield (
            f"{rejected:,} of its {records:,} records are left out: {listed}. "
            f"{folder / REJECTED_FILE} has each one's place."
        )
    yield from remarks(facts)


class Notices:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._lock = plan, threading.Lock()
        self._waiting = list({data.store.name: data for data in plan.data.sets.values()}.values())

    def of_data(self) -> None:
        """Tell of each data set once, as soon as it is prepared."""
        with self._lock:
            for data in [data for data in self._waiting if self._plan.done(data.store)]:
                self._waiting.remove(data)
                with suppress(InputError):
                    for text in _of_data(self._plan, data):
                        warn(f"the data set {data.name}: {text}")

    def follow(self) -> None:
        def poll() -> None:
            while self._waiting:
                self.of_data()
                time.sleep(_SECONDS)

        threading.Thread(target=poll, daemon=True).start()

    def of_code(self) -> None:
        path = self._plan.out / "facts.json"
        if path.exists() and (caveat := mixed_code(read_json(path, "manifest").get("code", {}))):
            warn(caveat)
