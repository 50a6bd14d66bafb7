"""Which code is this? A version number does not tell, since researchers edit the package."""

import hashlib
import importlib.metadata
import json
import subprocess
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parent
# Nothing in these can change what a run computes.
_AROUND_RUNS = {"analysis", "api", "cli", "cluster", "console"}
_AROUND_RUNS |= {"workflow.py", "compat.py", "inference.py"}


def _digest(left_out: set[str]) -> str:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*")):
        parts = path.relative_to(PACKAGE).parts
        is_litter = any(part.startswith(".") or part == "__pycache__" for part in parts)
        if path.is_file() and not is_litter and parts[0] not in {"template", *left_out}:
            digest.update("/".join(parts).encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


@cache
def package_digest() -> str:
    return _digest(set())


@cache
def training_digest() -> str:
    return _digest(_AROUND_RUNS)


def _git(*arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE), *arguments]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


@cache
def commit() -> tuple[str | None, bool | None]:
    """Return the package's commit, and whether it differs from it. None: that is not known."""
    # An environment inside a user's own repository is not a checkout of ours.
    if _git("ls-files", "__init__.py") and (head := _git("rev-parse", "HEAD")):
        return head.strip(), bool(_git("status", "--porcelain", "--", "."))
    origin = importlib.metadata.distribution("maskmill").read_text("direct_url.json") or "{}"
    return json.loads(origin).get("vcs_info", {}).get("commit_id"), None
