"""Being told to stop. A handler only sets a flag: the loop saves between two steps."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

requested = threading.Event()
_WORKER_GRACE_SECONDS = 20


_USUAL_WAY_ON = "The same command goes on."
_way_on = _USUAL_WAY_ON


def _request(*_: Any) -> None:
    requested.set()


def request(how_to_go_on: str) -> None:
    global _way_on
    _way_on = how_to_go_on
    requested.set()


def way_on() -> str:
    """Return what to tell the user of a job that has stopped."""
    return _way_on


def heed_warning() -> None:
    """Slurm sends SIGUSR1 some minutes before the time limit."""
    global _way_on
    _way_on = _USUAL_WAY_ON
    requested.clear()
    signal.signal(signal.SIGUSR1, _request)


def heed_termination() -> None:
    signal.signal(signal.SIGTERM, _request)


@contextmanager
def termination_restored() -> Iterator[None]:
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def outlast_signals(_: int) -> None:
    """In a loader worker. Slurm signals it too, and its death would stop the save."""

    def linger(*_: Any) -> None:
        timer = threading.Timer(_WORKER_GRACE_SECONDS, os._exit, (1,))
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, linger)
