"""The watchdog's timer, around waits for other ranks and in loader workers."""

import os
from unittest.mock import patch

import pytest

from maskmill.core import distributed, watchdog


@pytest.fixture
def timer(monkeypatch):
    """Replace faulthandler's timer by a list, which holds its seconds while it runs."""
    running = []

    def start(seconds, **_):
        running[:] = [seconds]

    monkeypatch.setattr("faulthandler.dump_traceback_later", start)
    monkeypatch.setattr("faulthandler.cancel_dump_traceback_later", running.clear)
    watchdog.set_limit(2)
    yield running
    watchdog.set_limit(None)


@pytest.mark.parametrize(
    ("wait", "collective"),
    [
        (distributed.barrier, "barrier"),
        (lambda: distributed.broadcast_from_rank0(1), "broadcast_object_list"),
        (lambda: distributed.all_gather_objects(1), "all_gather_object"),
    ],
)
def test_a_rank_is_watched_from_the_start_except_while_it_waits_for_another(
    timer, wait, collective
):
    during = []
    with (
        patch.object(distributed, "world_size", lambda: 2),
        patch(f"torch.distributed.{collective}", lambda *_, **__: during.append(list(timer))),
        watchdog.watching(),
    ):
        assert timer == [120]
        wait()
        assert timer == [120]
    assert during == [[]]
    assert timer == []


def test_progress_touches_the_job_s_pulse_but_not_from_a_loader_worker(
    timer, tmp_path, monkeypatch
):
    pulse = tmp_path / "pulse"
    pulse.touch()
    monkeypatch.setenv(watchdog.PULSE_VARIABLE, str(pulse))
    monkeypatch.setattr(watchdog, "_RESTARTS_PER_LIMIT", float("inf"))
    with watchdog.watching():
        os.utime(pulse, (0, 0))
        with patch("os.getpid", return_value=-1):
            watchdog.feed()
        assert pulse.stat().st_mtime == 0
        watchdog.feed()
        assert pulse.stat().st_mtime > 0
