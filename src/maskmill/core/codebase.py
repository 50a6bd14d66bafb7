"""Identifying the package's code. A version number is not enough, since researchers edit it."""

import hashlib
import importlib.metadata
import json
import subprocess
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# Nothing in these can change what a run computes.
_NOT_USED_BY_RUNS = {"analysis", "api", "cli", "cluster", "planning", "workflow.py"}


def _digest(left_out: set[str]) -> str:
    """Hash the package's files, except the template and the top-level names in `left_out`."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*")):
        parts = path.relative_to(PACKAGE).parts
        is_ignored = any(part.startswith(".") or part == "__pycache__" for part in parts)
        if path.is_file() and not is_ignored and parts[0] not in {"template", *left_out}:
            digest.update("/".join(parts).encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


@cache
def package_digest() -> str:
    """Return a short hash of the package's code."""
    return _digest(set())


@cache
def training_digest() -> str:
    """Return a short hash of only the code that can change what a run computes."""
    return _digest(_NOT_USED_BY_RUNS)


def _git(*arguments: str) -> str | None:
    """Run git in the package's folder. Return its output, or None if it fails."""
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE), *arguments]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


@cache
def commit() -> tuple[str | None, bool | None]:
    """Return the package's git commit, and whether its files differ from that commit.

    Either is None if it is not known.
    """
    # The package must be tracked by git: it may only be installed inside a user's own repository.
    if _git("ls-files", "__init__.py"):
        head = _git("rev-parse", "HEAD")
        if head:
            is_modified = bool(_git("status", "--porcelain", "--", "."))
            return head.strip(), is_modified
    origin = importlib.metadata.distribution("maskmill").read_text("direct_url.json") or "{}"
    return json.loads(origin).get("vcs_info", {}).get("commit_id"), None
