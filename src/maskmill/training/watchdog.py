"""Ending a rank that hangs, so that its job gives back its GPUs and resumes from a checkpoint.

The timer is faulthandler's. It needs no interpreter lock, so it also fires in a stuck kernel or
collective, and it prints where each thread was.
"""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import contextmanager

GPU_MINUTES = 10.0  # NCCL's own default
_START_UP_MINUTES = 30.0  # for trials, compiling and the first batch
_STDERR = 2

_limit_minutes: float | None = None
_is_watching = False


def set_limit(minutes: float | None) -> None:
    """Set how many minutes one step may take. None turns the watchdog off."""
    global _limit_minutes
    _limit_minutes = minutes


def _arm(minutes: float) -> None:
    faulthandler.dump_traceback_later(60 * minutes, exit=True, file=_STDERR)


def feed() -> None:
    """Restart the timer, because a step has ended."""
    if _limit_minutes and _is_watching:
        _arm(_limit_minutes)


@contextmanager
def watching() -> Iterator[None]:
    """End the process if, within this block, `feed` is not called in time.

    The wait for the first call may be longer, to allow for starting up.
    """
    global _is_watching
    if not _limit_minutes:
        yield
        return
    print(
        f"A rank whose step takes over {_limit_minutes:g} minutes (hang_minutes in the site file) "
        "ends here with `Timeout` and its stack.",
        file=sys.stderr,
        flush=True,
    )
    _arm(max(_limit_minutes, _START_UP_MINUTES))
    _is_watching = True
    try:
        yield
    finally:
        _is_watching = False
        faulthandler.cancel_dump_traceback_later()
