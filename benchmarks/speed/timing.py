"""Timing two ways of doing the same work, turn by turn."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

Work = Callable[[], Any]


@dataclass(frozen=True)
class Setup:
    device: torch.device
    seconds: float  # for the timed turns of a row; each side gets three at least
    small: bool = False  # a tiny model in place of base size, to try the rows out

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.on_gpu, cache_enabled=False)


def _once(work: Work, setup: Setup) -> float:
    started = perf_counter()
    work()
    if setup.on_gpu:
        torch.cuda.synchronize()
    return perf_counter() - started


def race(
    ours: Work, peer: Work, setup: Setup, items: int, floor: tuple[Work, float] | None = None
) -> dict[str, Any]:
    """Items per second by each side's median turn, after a turn each to warm up.

    floor: some work, and how many times it we cannot do without. It takes its turn too, and gives
    the `ceiling`: the ratio if all else that we do took no time.
    """
    sides = (ours, peer, floor[0]) if floor else (ours, peer)
    for work in sides * (3 if setup.on_gpu else 1):
        _once(work, setup)
    turns: list[list[float]] = []
    while len(turns) < 3 or sum(map(sum, turns)) < setup.seconds:
        turns.append([_once(work, setup) for work in sides])
    mine, theirs, *least = (statistics.median(side) for side in zip(*turns, strict=True))
    row = {"ratio": theirs / mine, "ours": items / mine, "peer": items / theirs}
    ratios = [turn[1] / turn[0] for turn in turns]
    spread = {"turns": len(turns), "lowest": min(ratios), "highest": max(ratios)}
    return row | spread | ({"ceiling": theirs / (least[0] * floor[1])} if floor else {})


def require_agreement(what: str, ours: Any, theirs: Any, tolerance: float) -> float:
    """The largest difference. Timing two things that disagree would mean nothing."""
    gap = float(
        (torch.as_tensor(ours).float().cpu() - torch.as_tensor(theirs).float().cpu()).abs().max()
    )
    if not gap <= tolerance:
        raise SystemExit(f"Error: {what} differs from the peer's by {gap:g}, over {tolerance:g}.")
    return gap
