"""What the Snakefile calls. Bad input ends Snakemake with a message and exit code 2."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskmill.errors import MaskmillError
from maskmill.study.plan import Plan
from maskmill.study.preflight import check_sources, preflight
from maskmill.study.progress import show_progress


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


def start(plan: Plan) -> None:
    """Called when there are jobs to run, before the first one. A dry run never gets here."""
    with _no_traceback():
        preflight(plan)
        plan.write_specs()
    show_progress(plan)
