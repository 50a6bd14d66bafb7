"""Recording what made a run: its code, its libraries, its device and its source files."""

import importlib.metadata
import json
import os
import platform
import shutil
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from maskmill import codebase
from maskmill.data.store.ledger import LEDGER_FILE
from maskmill.files import atomic, is_cut_json, write_text
from maskmill.planning.paths import Paths
from maskmill.planning.progress import Meter
from maskmill.runs.result import CodeVersion, DataFacts, Provenance
from maskmill.settings import ComputeSettings, plain

_PACKAGES = (
    *("maskmill", "torch", "pytorch-lightning", "numpy", "pillow"),
    *("transformers", "tokenizers", "timm", "pyarrow", "spacy"),
)
_ATTEMPTS_FILE = "code.json"  # in the run's scratch folder


def code_version() -> CodeVersion:
    """It is worked out once, so call it before the package's files can have been edited."""
    (commit, dirty), version = codebase.commit(), importlib.metadata.version("maskmill")
    return {
        "version": version,
        "commit": commit,
        "dirty": dirty,
        "digest": codebase.training_digest(),
    }


def note_attempt(scratch: Path) -> list[CodeVersion]:
    """Note this attempt's code, and return any other that an earlier attempt had."""
    path, ours = scratch / _ATTEMPTS_FILE, code_version()
    noted = json.loads(path.read_bytes()) if path.exists() and not is_cut_json(path) else []
    earlier = [code for code in noted if code["digest"] != ours["digest"]]
    write_text(path, json.dumps([*earlier, ours]))
    return earlier


def provenance(compute: ComputeSettings, meter: Meter, earlier: list[CodeVersion]) -> Provenance:
    from maskmill.training import hardware

    packages = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": f"{platform.system()} {platform.machine()}",
        "code": code_version(),
        "earlier_code": earlier,
        "packages": packages,
        "compute": {key: value for key, value in plain(compute).items() if key != "loggers"}
        | {"accelerator": hardware.accelerator(compute), "precision": hardware.precision(compute)},
        "device": hardware.device_name(compute),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "device_seconds": meter.total(),
        "scoring_seconds": round(meter.scoring_seconds, 2),
    }


def keep_ledgers(paths: Paths, data: Mapping[str, DataFacts]) -> None:
    """Copy the ledgers of the stores that a run has read to the results."""
    for store, facts in data.items():
        built = paths.cache / "stores" / store / LEDGER_FILE
        if built.exists() and not (kept := paths.ledger(store, facts["fingerprint"])).exists():
            with atomic(kept) as partial:
                shutil.copyfile(built, partial)
