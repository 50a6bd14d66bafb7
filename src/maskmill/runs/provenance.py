"""Recording what made a run: its code, its libraries, its device and its source files."""

import importlib.metadata
import json
import os
import platform
import shutil
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from maskmill.core import codebase
from maskmill.core.files import atomic, is_invalid_json, write_text
from maskmill.core.result import CodeVersion, DataFacts, Provenance
from maskmill.core.settings import ComputeSettings, plain
from maskmill.data.store.ledger import LEDGER_FILE
from maskmill.runs.meter import Meter
from maskmill.study.recipes.paths import Paths

_PACKAGES = (
    *("maskmill", "torch", "pytorch-lightning", "numpy", "pillow"),
    *("transformers", "tokenizers", "timm", "pyarrow", "spacy"),
)
ATTEMPTS_FILE = "code.json"  # in the run's scratch folder


def code_version() -> CodeVersion:
    """Return the package's version, commit and digest.

    The commit and digest are cached, so call this early, before the package's files can be edited.
    """
    (commit, dirty) = codebase.commit()
    version = importlib.metadata.version("maskmill")
    return {
        "version": version,
        "commit": commit,
        "dirty": dirty,
        "digest": codebase.training_digest(),
    }


@cache
def _installed_packages() -> dict[str, str]:
    """Return the versions as of this process's first run. It never loads a later upgrade."""
    packages = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return packages


def note_attempt(scratch: Path) -> list[CodeVersion]:
    """Record this attempt's code and libraries, and return the earlier attempts that differ."""
    path = scratch / ATTEMPTS_FILE
    current = code_version()
    current["packages"] = packages = _installed_packages()
    recorded = json.loads(path.read_bytes()) if path.exists() and not is_invalid_json(path) else []
    earlier = [
        code
        for code in recorded
        if code["digest"] != current["digest"] or code.get("packages", packages) != packages
    ]
    write_text(path, json.dumps([*earlier, current]))
    return earlier


def provenance(compute: ComputeSettings, meter: Meter, earlier: list[CodeVersion]) -> Provenance:
    """Return the record of what finished a run. `earlier` is what `note_attempt` returned."""
    from maskmill.training import hardware

    settings = {key: value for key, value in plain(compute).items() if key != "loggers"}
    settings["accelerator"] = hardware.accelerator(compute)
    settings["precision"] = hardware.precision(compute)
    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": hardware.machine_name(),
        "code": code_version(),
        "earlier_code": earlier,
        "packages": _installed_packages(),
        "compute": settings,
        "device": hardware.device_name(compute),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "device_seconds": meter.total(),
        "scoring_seconds": round(meter.scoring_seconds, 2),
    }


def keep_ledgers(paths: Paths, data: Mapping[str, DataFacts]) -> None:
    """Copy the ledger of each store that a run has read from the cache to the results."""
    for store, facts in data.items():
        built = paths.cache / "stores" / store / LEDGER_FILE
        if not built.exists():
            continue
        kept = paths.ledger(store, facts["fingerprint"])
        if not kept.exists():
            with atomic(kept) as partial:
                shutil.copyfile(built, partial)
