"""Requests to stop. A signal handler only sets a flag, and the loop saves between two steps."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

requested = threading.Event()  # set once this process has been asked to stop
_WORKER_GRACE_SECONDS = 20


_DEFAULT_ADVICE = "The same command goes on."
_advice = _DEFAULT_ADVICE


def _on_signal(*_: Any) -> None:
    request(_DEFAULT_ADVICE)


def request(advice: str) -> None:
    """Ask the job to stop. `advice` tells the user how to continue it."""
    global _advice
    _advice = advice
    requested.set()


def withdraw(advice: str) -> None:
    """Take back the request with this advice, unless another has come since."""
    if _advice == advice:
        requested.clear()


def resume_advice() -> str:
    """Return the sentence that tells the user how to continue a stopped job."""
    return _advice


def heed_warning() -> None:
    """Clear any earlier request, and make SIGUSR1 request a stop.

    Slurm sends SIGUSR1 some minutes before the time limit.
    """
    global _advice
    _advice = _DEFAULT_ADVICE
    requested.clear()
    signal.signal(signal.SIGUSR1, _on_signal)


@contextmanager
def on_termination() -> Iterator[None]:
    """Within this block, SIGTERM requests a stop, instead of ending the process."""
    before = signal.signal(signal.SIGTERM, _on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def delay_worker_exit(_: int) -> None:
    """Make a loader worker ignore SIGUSR1, and exit only some seconds after SIGTERM.

    Slurm signals the workers too, and a worker's death would interrupt the saving of a checkpoint.
    """

    def exit_later(*_: Any) -> None:
        timer = threading.Timer(_WORKER_GRACE_SECONDS, os._exit, (1,))
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, exit_later)
