"""Ending a process that hangs, so that its job gives back its GPUs and resumes from a checkpoint.

The timer is faulthandler's. It needs no interpreter lock, so it also fires in a stuck kernel or
collective, and it prints where each thread was.
"""

import faulthandler
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

GPU_MINUTES = 10.0  # NCCL's own default
# In a Slurm job this names a file, which is touched as the timer restarts. By that the workflow
# finds the hangs that no timer inside the job can: a frozen node, or a job that never got going.
PULSE_VARIABLE = "MASKMILL_PULSE"
_RESTARTS_PER_LIMIT = 100  # Each restart starts a thread, so not every batch gets one.
_STDERR = 2

_limit_minutes: float | None = None
_watched_pid: int | None = None  # A forked loader worker must leave the timer alone.
_next_restart = 0.0


def set_limit(minutes: float | None) -> None:
    """Set how many minutes may pass between two calls of `feed`. None means any number."""
    global _limit_minutes
    _limit_minutes = minutes
    _restart()


def _restart() -> None:
    global _next_restart
    if _watched_pid != os.getpid():
        return
    if not _limit_minutes:
        faulthandler.cancel_dump_traceback_later()
        return
    faulthandler.dump_traceback_later(60 * _limit_minutes, exit=True, file=_STDERR)
    _next_restart = time.monotonic() + 60 * _limit_minutes / _RESTARTS_PER_LIMIT
    with suppress(KeyError, OSError):
        os.utime(os.environ[PULSE_VARIABLE])


def feed() -> None:
    """Report progress. Every loop that can take minutes calls this once a batch."""
    if _limit_minutes and time.monotonic() >= _next_restart:
        _restart()


@contextmanager
def _watch(pid: int | None) -> Iterator[None]:
    def switch_to(new: int | None) -> None:
        global _watched_pid
        if _watched_pid == os.getpid():
            faulthandler.cancel_dump_traceback_later()
        _watched_pid = new
        _restart()

    before = _watched_pid
    switch_to(pid)
    try:
        yield
    finally:
        switch_to(before)


@contextmanager
def watching() -> Iterator[None]:
    """End the process if, within this block, `feed` is not called in time."""
    if _limit_minutes:
        print(
            f"A process that makes no progress for {_limit_minutes:g} minutes (hang_minutes in "
            "the site file) ends here with `Timeout` and its stack.",
            file=sys.stderr,
            flush=True,
        )
    with _watch(os.getpid()):
        yield


@contextmanager
def paused() -> Iterator[None]:
    """Stop the timer while this process waits for another, which has a timer of its own."""
    with _watch(None):
        yield
