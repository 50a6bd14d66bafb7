"""Being told to stop. A handler only sets a flag: the loop saves between two steps."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

requested = threading.Event()
_WORKER_GRACE_SECONDS = 20


def _request(*_: Any) -> None:
    requested.set()


def heed_warning() -> None:
    """Slurm sends SIGUSR1 some minutes before the time limit."""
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
