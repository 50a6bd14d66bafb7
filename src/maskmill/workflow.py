"""What the Snakefile calls. Bad input ends Snakemake with a message and exit code 2."""

import atexit
import os
import re
import shutil
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from maskmill.api.console.log_handler import LogHandler
from maskmill.api.console.messages import looked
from maskmill.api.console.narrator import Narrator
from maskmill.api.console.progress import STATE_VARIABLE
from maskmill.cluster import driver, executor
from maskmill.cluster.checks import cluster_problems
from maskmill.cluster.policy import SubmissionPolicy
from maskmill.cluster.requests import Requests
from maskmill.core import codebase
from maskmill.core.errors import InputError, MaskmillError, silenced_warnings, warn
from maskmill.core.files import WORKFLOW_FOLDER, Busy, lease
from maskmill.core.workspace import notebooks_beside, template
from maskmill.data.fetch.locations import known_files
from maskmill.planning import budget, origins, starting
from maskmill.planning.config import as_typed
from maskmill.planning.decisions import Decisions
from maskmill.planning.demand import Demand
from maskmill.planning.inventory import Outdated, always_due, outdated, stale_markers
from maskmill.planning.notices import Notices
from maskmill.planning.plan import Plan
from maskmill.planning.preflight import preflight
from maskmill.planning.replaced import replacements, unchosen
from maskmill.planning.sources import SourceCheck, check_sources
from maskmill.study.loading import find_study
from maskmill.study.notebooks import SCORE_TABLE

__all__ = [
    "DOWNLOADABLE",
    "RULES",
    "SCORE_TABLE",
    "Requests",
    "adapt_executor",
    "demand_of",
    "fail",
    "find_img2dataset",
    "finish",
    "read_plan",
    "start",
    "study_flags",
]

DOWNLOADABLE = "|".join(sorted({re.escape(key) for key, _ in known_files()}))
# A queued job reads the Snakefile again when it starts. It finds here the study and the site as
# they were at its submission, whatever has been edited since.
_LAUNCH_VARIABLE = "MASKMILL_LAUNCH"
# A Snakemake that runs one round finds here what the user's command needs: every round, or only
# the search. That command is its own, less the arguments in `_ONE_ROUND`. The value is empty when
# the user's command is run again after its rounds.
_ROUND_VARIABLE = "MASKMILL_ROUND"
_ONE_ROUND = ["--until", "round"]
_next_command: list[str] = []
_held = ExitStack()  # The study's lease, until this process ends.


@dataclass
class _ParseState:
    """What the main process learnt as it read the Snakefile, to act on under the lease."""

    sources: SourceCheck
    outdated: Outdated
    notices: Notices
    narrator: Narrator
    config: Mapping[str, Any]
    rounds_wanted: str | None  # the value of _ROUND_VARIABLE
    demand: Demand = field(init=False)
    due: set[Path] = field(default_factory=set)  # the outputs of the jobs, once they start


_found: dict[Plan, _ParseState] = {}

RULES = str(template() / "workflow/rules/study.smk")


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


def read_plan(config: Mapping[str, Any], shipped_dir: Path, main_process: bool) -> Plan:
    """Return the study's plan. The Snakefile calls this as it is read, and it writes nothing."""
    # Jobs then find this environment's `maskmill`, whether or not it is activated.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with _no_traceback():
        if not main_process and _LAUNCH_VARIABLE in os.environ:
            return Plan.thaw(Path(os.environ[_LAUNCH_VARIABLE]))
        config = as_typed(config, sys.argv[1:])
        plan = Plan.from_config(config, shipped_dir)
        if main_process:
            origins.require_own_folder(plan)
            plan.check_targets(sys.argv[1:])
            sources = check_sources(plan).require()
            found = outdated(plan, notebooks_beside(shipped_dir))
            rounds_wanted = os.environ.pop(_ROUND_VARIABLE, None)
            _found[plan] = _ParseState(
                sources,
                found,
                Notices(plan, only_new=rounds_wanted is not None),
                Narrator(plan, plan.out / "report.html" in found.outputs),
                config,
                rounds_wanted,
            )
            atexit.register(_hand_over)
            LogHandler.narrator = _found[plan].narrator
            if rounds_wanted is None:  # Otherwise these have been printed.
                for note in (*plan.notes, *sources.warnings, *replacements(plan)):
                    warn(str(note))
    return plan


def demand_of(plan: Plan) -> Demand:
    """Return what gives each rule its first input function. To a queued job, nothing is stale."""
    if plan not in _found:
        return Demand(plan, set())
    found = _found[plan]
    # With nothing else to do, it is the report's job that gets the outdated files removed.
    report = [plan.out / "report.html"] if found.outdated.files else []
    own = always_due(plan, notebooks_beside(plan.shipped_dir))
    stale = {*stale_markers(plan), *found.outdated.outputs, *own, *report, plan.round_marker}
    found.demand = Demand(plan, stale)
    return found.demand


def find_img2dataset(config: Mapping[str, Any], root: Path) -> str:
    """Return the program that the config names, or else our own, which a rule installs."""
    named = config.get("img2dataset")
    program = shutil.which(os.path.expanduser(named)) if named else None  # noqa: PTH111
    with _no_traceback():
        if named and not program:
            raise InputError(f"--config img2dataset: {named} is not a program. Check the path.")
    return str(Path(program).absolute() if program else root / ".venv-img2dataset/bin/img2dataset")


def study_flags(config: Mapping[str, Any], shipped_dir: Path) -> list[str]:
    """Return the workflow's config as the arguments of a command that takes a study."""
    config = as_typed(config, sys.argv[1:])
    words = [str(find_study(str(config.get("study") or "quickstart"), shipped_dir))]
    words += [f"--{k}={config[k]}" for k in ("site", "data", "results", "cache") if config.get(k)]
    return words + [f"--mirror={key}={to}" for key, to in (config.get("mirrors") or {}).items()]


def _lock_study(plan: Plan) -> None:
    """Keep other Snakemake processes out of this study until this one ends."""
    try:
        _held.enter_context(lease(plan.out / WORKFLOW_FOLDER))
    except Busy:
        raise InputError(
            f"{plan.out}: another Snakemake is running this study. Wait for it, or stop it. "
            "`maskmill status` and the target `partial` work meanwhile."
        ) from None


def start(plan: Plan, workflow: Any) -> None:
    """Check the study and write its inputs, before its first job. A dry run never gets here."""
    found = _found[plan]
    outputs = found.due = found.demand.start()
    if not found.demand.asked:  # The targets only read, as `partial` and `verify` do.
        return
    is_submitting = driver.SUBMIT_VARIABLE in os.environ
    if plan.round_marker in outputs and not (found.rounds_wanted or is_submitting):
        _run_again("all" if plan.table() in outputs else "search")
    prepared = {plan.output(recipe) for recipe in plan.recipes.values()}
    queues = plan.on_slurm and any(output in prepared or output in plan.jobs for output in outputs)
    with _no_traceback():
        if plan.on_slurm != workflow.non_local_exec:
            raise InputError(
                "Use Slurm through `--profile slurm` alone. A `--configfile` replaces the "
                "profile's, so name that one too: `--configfile slurm/study.yaml yours.yaml`."
            )
        if plan.on_slurm and not isinstance(workflow.executor_settings, executor.ExecutorSettings):
            raise InputError(
                "The profile's executor is not `maskmill`, so a run would end with its first "
                "time limit. `maskmill migrate` updates slurm/config.yaml."
            )
        runs = {run.name: run for output in outputs for run in plan.runs_of(output)}.values()
        problems: list[str | None] = [*cluster_problems(plan, outputs, queues)]
        # A later look that does not fit the budget is no error: the study ends without it.
        if not (plan.rounds.could_stop and plan.round_marker in outputs):
            problems.append(budget.excess(plan, runs))
        if runs:
            problems += unchosen(plan)
        if plan.cells and all(cell.recipe.shuffled for cell in plan.unstopped(plan.cells)):
            problems.append(f"No run is left to report on. {plan.stop_notice()}")
        preflight(plan, outputs, list(filter(None, problems)))
        if plan.rounds.looks:
            _deciding().claims_as_planned(plan)  # It refuses a claim that cannot be judged.
        if is_submitting:
            print(driver.submit(plan, sys.argv[1:]))
            raise SystemExit(0)
        _lock_study(plan)
        origins.require_own_folder(plan)
        found.sources.keep()
        if plan.rounds.decisions != Decisions.read(plan.rounds_file, plan.recorded_rounds):
            _run_again()  # Another Snakemake has ended a round since this one read the study.
        if plan.rounds.looks and not plan.is_searching:
            _deciding().store_plan(plan)
        if found.rounds_wanted and plan.rounds.could_stop and _deciding().falls_short(plan):
            _stop_for_budget(plan)
        starting.remove_outdated(plan, outdated(plan, notebooks_beside(plan.shipped_dir), outputs))
        starting.repair(plan)
        starting.write_manifests(plan)
        starting.write_specs(plan)
        budget.publish(plan)
        starting.register_use(plan)
        if plan.on_slurm:
            launch = plan.paths.results / "logs" / plan.name / f"launch-{uuid.uuid4().hex[:8]}.json"
            plan.freeze(launch)
            os.environ[_LAUNCH_VARIABLE] = str(launch.absolute())
    _end_with_caller(plan)
    found.notices.follow()
    found.narrator.start()


def _deciding() -> Any:
    """Import the statistics, which takes a second, only for a study that has rounds."""
    from maskmill.analysis import deciding

    return deciding


def _run_again(rounds_wanted: str = "") -> NoReturn:
    """End this Snakemake, and let it become the user's command again, or one round of that.

    A round's runs are known only when the round before has ended. So each round is a Snakemake of
    its own, in the same process, and any of them can be killed and resumed as a plain study can.
    """
    if "snakemake" not in sys.argv[0]:
        raise MaskmillError("A study with rounds needs the command `snakemake`, or maskmill.Study.")
    arguments = sys.argv[1:]
    at = arguments.index("--") if "--" in arguments else len(arguments)
    options = arguments[:at]
    if any(state.rounds_wanted for state in _found.values()):
        options = options[: -len(_ONE_ROUND)]
    os.environ[_ROUND_VARIABLE] = rounds_wanted
    if rounds_wanted:
        options += _ONE_ROUND
    _next_command[:] = [sys.executable, "-m", "snakemake", *options, *arguments[at:]]
    raise SystemExit(0)


def _hand_over() -> None:
    """Start the command that `_run_again` chose, now that Snakemake has tidied up."""
    if _next_command:
        sys.stdout.flush()
        os.execv(sys.executable, _next_command)


def _stop_for_budget(plan: Plan) -> NoReturn:
    _deciding().stop_for_budget(plan)
    warn("budget.gpu_hours does not reach the next look, so the open claims stay inconclusive.")
    _run_again()


def _end_round(plan: Plan, rounds_wanted: str) -> NoReturn:
    _deciding().decide(plan)
    os.environ[budget.UNDER_WAY_VARIABLE] = "1"  # No forecast ends the study in a later round.
    after = plan.again()
    print(*(["The search is decided."] if plan.is_searching else looked(after)), sep="\n")
    _run_again(rounds_wanted if rounds_wanted == "all" and after.rounds.is_pending else "")


def _end_with_caller(plan: Plan) -> None:
    """Stop when the notebook's kernel that started this workflow dies, so none is left unseen."""
    caller = os.getppid()

    def watch() -> None:
        while os.getppid() == caller:
            time.sleep(1)
        # Local jobs save and end. Slurm's jobs go on, and the next call adopts them.
        os.killpg(0, signal.SIGKILL if plan.on_slurm else signal.SIGTERM)

    if STATE_VARIABLE in os.environ and os.getpgrp() == os.getpid():
        threading.Thread(target=watch, daemon=True).start()


def finish(plan: Plan) -> None:
    """Called when every job has succeeded."""
    found = _found[plan]
    found.narrator.stop()
    found.notices.of_data()
    found.notices.of_code()
    with _no_traceback():
        if found.due:
            budget.keep_account(plan)
        if found.rounds_wanted:
            _end_round(plan, found.rounds_wanted)
        if _was_edited_meanwhile(plan, found):
            raise MaskmillError(
                "The study, its data or its code was edited while it ran, so its results are "
                "outdated already. Run the same command again, which keeps the finished runs."
            )
    found.narrator.succeed(has_only_read=not found.demand.asked)


def fail(plan: Plan) -> None:
    """Called when a job has failed, and the others have ended."""
    _found[plan].narrator.stop()
    with suppress(OSError):  # The job may have failed of a full disk.
        budget.keep_account(plan)
    if _found[plan].narrator.has_only_stops:  # Planned again, the study does without those runs.
        with _no_traceback():
            _run_again(_found[plan].rounds_wanted or "")
    if told := budget.used_up(plan):
        if _found[plan].rounds_wanted and plan.rounds.could_stop:
            _stop_for_budget(plan)
        print(f"Error: {told}", file=sys.stderr)


def _was_edited_meanwhile(plan: Plan, found: _ParseState) -> bool:
    """Return whether a table or report that was just made no longer matches the study."""
    made = {path for path in found.due if path.is_relative_to(plan.out) and path.exists()}
    if not made or not plan.file.exists():
        return False
    codebase.package_digest.cache_clear()
    try:
        with silenced_warnings():
            today = Plan.from_config(found.config, plan.shipped_dir)
        if today.study.record == plan.study.record:
            today.record = plan.record  # `maskmill record` may have added the same runs to it.
        check_sources(today).require()
        stale = outdated(today, notebooks_beside(plan.shipped_dir))
    except MaskmillError:
        return True
    return bool(made & (stale.outputs | stale.files))


def adapt_executor(plan: Plan, workflow: Any) -> None:
    """Called as the Snakefile is read, which is before Snakemake makes its executor."""
    if plan.on_slurm and workflow.is_main_process:
        executor.install(workflow, SubmissionPolicy(plan))
