"""Runs of the full-size studies that were made with the first release's settings.

Those studies have since come closer to their papers, which renames every run. No one should pay
for a second grid without having chosen to.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.files import is_invalid_json, read_json
from maskmill.planning.plan import Plan
from maskmill.planning.recipes import Pretraining
from maskmill.planning.specs import SPEC_FILE
from maskmill.settings import plain

# Each image encoder's initial weights in this release, and those that the first release used.
_EARLIER_WEIGHTS = {
    "google/vit-base-patch32-384": "timm/vit_base_patch32_384.augreg_in21k_ft_in1k",
    "timm/deit_base_patch16_224.fb_in1k": "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
_CHANGED_KEYS = ("min_count", "largest_regions", "fusion_blocks", "raw_states", "fast_resize")


def _as_earlier(value: Any) -> Any:
    """Return a recipe with the earlier weights, and without the other settings that changed."""
    if isinstance(value, dict):
        return {key: _as_earlier(item) for key, item in value.items() if key not in _CHANGED_KEYS}
    if isinstance(value, list):
        return list(map(_as_earlier, value))
    return _EARLIER_WEIGHTS.get(value, value)


def _earlier_versions(plan: Plan, run: Pretraining) -> Iterator[Path]:
    """Yield the folders of this run's earlier versions that were finished or begun."""
    for spec in plan.paths.runs.glob(f"{run.label}-{'?' * 10}/{SPEC_FILE}"):
        if (
            spec.parent in plan.recipes
            or is_invalid_json(spec)
            or not plan.paths.has_begun(spec.parent)
        ):
            continue
        stored = read_json(spec, "spec")["recipe"]
        is_earlier = any(name in str(stored) for name in _EARLIER_WEIGHTS.values())
        if is_earlier and _as_earlier(stored) == _as_earlier(plain(run)):
            yield spec.parent


def superseded(plan: Plan, outputs: set[Path]) -> Iterator[str]:
    """Yield an error message if `outputs` would repeat runs made with the earlier settings.

    A study that has begun a run with the current settings has made its choice, and is not stopped.
    """
    runs = [run for run in plan.runs if isinstance(run, Pretraining)]
    runs = [run for run in runs if any(name in str(plain(run)) for name in _EARLIER_WEIGHTS)]
    trains = any(plan.runs_of(output) for output in outputs)
    if not trains or any(map(plan.paths.started, runs)):
        return
    folders = sorted({folder for run in runs for folder in _earlier_versions(plan, run)})
    if folders:
        yield (
            f"{len(folders)} pretraining run(s), such as {folders[0]}, were made with the first "
            "release's settings for this study, and would be trained again with today's. To go on "
            "with them, run or extend paper-v1, paper-lite-v1 or vilem-paper-v1. To train today's "
            "study as well, add `--config retrain=true`. docs/studies.md lists what differs."
        )
