"""What the Snakefile calls. Bad input ends Snakemake with a message and exit code 2."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskmill.data.fetching.locations import known_files
from maskmill.errors import InputError, MaskmillError
from maskmill.study.loading import find_study
from maskmill.study.plan import Plan
from maskmill.study.preflight import check_sources, preflight
from maskmill.study.progress import show_progress

DOWNLOADABLE = "|".join(sorted({re.escape(key) for key, _ in known_files()}))


@contextmanager
def _no_traceback() -> Iterator[None]:
    try:
        yield
    except MaskmillError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None
    except OSError as error:
        print(f"Error: {error.filename}: {error.strerror}. Check that folder.", file=sys.stderr)
        raise SystemExit(2) from None


def open_plan(config: Mapping[str, Any], shelf: Path, main_process: bool) -> Plan:
    # Jobs then find this environment's `maskmill`, whether or not it is activated.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with _no_traceback():
        plan = Plan.from_config(config, shelf)
        if main_process:
            plan.check_targets(sys.argv[1:])
            check_sources(plan)
            plan.refresh()
    return plan


def find_img2dataset(config: Mapping[str, Any], root: Path) -> str:
    """The one that the config names, or else our own, which a rule installs when it is needed."""
    named = config.get("img2dataset")
    program = shutil.which(os.path.expanduser(named)) if named else None  # noqa: PTH111
    with _no_traceback():
        if named and not program:
            raise InputError(f"--config img2dataset: {named} is not a program. Check the path.")
    return str(Path(program).absolute() if program else root / ".venv-img2dataset/bin/img2dataset")


def study_flags(config: Mapping[str, Any], shelf: Path) -> list[str]:
    """The workflow's config, as the arguments of a command that takes a study."""
    words = [str(find_study(str(config.get("study") or "demo"), shelf))]
    words += [f"--{key}={config[key]}" for key in ("data", "results", "cache") if config.get(key)]
    return words + [f"--mirror={key}={to}" for key, to in (config.get("mirrors") or {}).items()]


def start(plan: Plan, jobs: Iterable[Any]) -> None:
    """Called with the jobs to run, before the first one. A dry run never gets here."""
    with _no_traceback():
        preflight(plan, {Path(output) for job in jobs for output in job.output})
        plan.write_specs()
    show_progress(plan)
