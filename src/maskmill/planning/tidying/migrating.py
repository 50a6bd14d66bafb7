"""`maskmill migrate`: the one place that knows what earlier releases stored in another way.

Each step looks at what is there, so the command can be repeated.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, silenced_warnings
from maskmill.core.files import WORKFLOW_FOLDER, checksum, lease, read_json, write_json, write_text
from maskmill.core.result import RESULT_FILE, read_result
from maskmill.core.settings import plain
from maskmill.core.workspace import copy_parts, shipped, template, template_files
from maskmill.planning import budget, origins
from maskmill.planning.config import read_config
from maskmill.planning.plan import Plan
from maskmill.planning.replaced import replacements
from maskmill.planning.tidying.usage import study_folders
from maskmill.runs.execute import lock_run
from maskmill.runs.ledger import ledger_file, save_ledger
from maskmill.runs.provenance import ATTEMPTS_FILE
from maskmill.runs.steering import finetunes_of
from maskmill.study.loading import find_study
from maskmill.study.recipes.paths import Paths
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.recipes.specs import SPEC_FILE, read_spec

# The start of the checksum of each file that a release put in a workspace, and that today's
# version may replace. A study is listed only if today's version has the same runs.
_RELEASED = Path(__file__).with_name("released.txt")
_UPDATED_PARTS = ("Snakefile", "profiles", "slurm", "config", "notebooks", "envs")


def _open_archive() -> Iterator[str]:
    """Give an archive from before archives were workspaces the config that makes it one."""
    if Path("archive.json").is_file() and not Path("config/config.yaml").exists():
        name = read_json(Path("archive.json"), "archive")["study"]
        if not Path(f"study/{name}.yaml").is_file():
            raise InputError(
                f"This archive has no study file. `maskmill analyze results/{name}/scores.csv "
                "--out analysis` makes its report again."
            )
        write_text(Path("config/config.yaml"), f"study: {json.dumps(f'study/{name}.yaml')}\n")
        yield "Made this archive a workspace."


def _update_workspace(paths: Paths) -> Iterator[str]:
    """Replace the unedited files that an earlier release put here, and add those that are new."""
    if not Path("config/config.yaml").is_file() or template().samefile(Path()):
        return
    snakefile = Path("Snakefile")
    if snakefile.is_file() and b"open_plan" in snakefile.read_bytes():
        aside = paths.set_aside()
        aside.mkdir(parents=True)
        for old in filter(Path.exists, (Path("workflow/rules"), snakefile)):
            shutil.move(old, aside)
        yield f"Moved the old Snakefile and its rules to {aside}. Copy any rules of yours back."
    released = set(_RELEASED.read_text().split())
    current = set(template_files(_UPDATED_PARTS))
    here = [path for part in _UPDATED_PARTS for path in (Path(part), *Path(part).rglob("*"))]
    for path in filter(Path.is_file, here):
        is_current = path in current and checksum(path) == checksum(template() / path)
        if checksum(path)[:12] in released and not is_current:
            path.unlink()
    if added := [str(path) for path in current if not path.exists()]:
        copy_parts(added, Path())
        yield f"Updated {len(added)} file(s) of the workspace that you had not edited."
    local_profile = Path("profiles/default/config.yaml")
    if not re.search(r"(?m)^logger:", local_profile.read_text()):
        write_text(local_profile, f"{local_profile.read_text().rstrip()}\nlogger: maskmill\n")
        yield f"{local_profile} now names the logger maskmill."
    profile = Path("slurm/config.yaml").read_text()
    if re.search(r"(?m)^executor: *slurm\b", profile):
        renamed = re.sub(r"(?m)^(executor: *)slurm\b", r"\1maskmill", profile)
        write_text(Path("slurm/config.yaml"), re.sub(r"(?m)^slurm-", "maskmill-", renamed))
        yield "slurm/config.yaml now names the executor maskmill."


def _noted_file(folder: Path) -> Path | None:
    """Return the file of the study in `folder`, which an earlier release noted by its full path."""
    note = folder.parent / "logs" / folder.name / "origin.json"
    candidates = []
    if note.is_file():
        origin = read_json(note, "manifest")
        # The workspace may have been moved or copied since, so this one's file comes first.
        within = Path(os.path.relpath(origin["study"], origin["folder"]))
        candidates = [within, Path(origin["study"])]
    candidates += [folder / origins.SOURCE_FOLDER / f"{folder.name}.yaml"]
    candidates += [Path(f"study/{folder.name}.yaml")]
    with suppress(InputError):
        candidates.append(find_study(folder.name, shipped("config/studies")))
    return next(filter(Path.is_file, candidates), None)


def _rename(folder: Path, recipe: Pretraining | FinetuneRecipe, paths: Paths) -> None:
    """Give the run in `folder`, and its checkpoints, the name and the spec of `recipe`."""
    target = folder.with_name(recipe.name)
    if paths.has_begun(target):
        return
    with lock_run(folder):
        scratch = paths.scratch(folder)
        shutil.rmtree(target, ignore_errors=True)  # It holds at most a spec.
        folder.rename(target)
        write_json(target / SPEC_FILE, "spec", {"recipe": plain(recipe)})
        if scratch and scratch.is_dir():
            scratch.rename(str(paths.scratch(target)))


def _may_be_adopted(old: Path, run: Pretraining, paths: Paths) -> bool:
    """Return whether `old` is of the first release, and no helper is known to have changed."""
    noted = old / "helpers.json"  # The second release wrote this when it first reused the run.
    if noted.exists():
        digest = hashlib.sha256(json.dumps(run.helpers, sort_keys=True).encode()).hexdigest()
        return bool(read_json(noted, "manifest")["sha256"] == digest)
    # Later releases record their code: in the result, or else beside the checkpoints.
    if (old / RESULT_FILE).exists():
        return "code" not in read_result(old).get("provenance", {})
    scratch = paths.scratch(old)
    return scratch is not None and not (scratch / ATTEMPTS_FILE).exists()


def _adopt_runs(plan: Plan) -> Iterator[str]:
    """Rename the runs that the first release named without their strategy's helper modules."""
    for run in plan.runs:
        if not isinstance(run, Pretraining) or not run.helpers or plan.done(run):
            continue
        for runs in filter(None, (plan.paths.runs, plan.record.runs)):
            old = runs / replace(run, helpers=None).name
            if plan.paths.has_begun(runs / run.name) or not _may_be_adopted(old, run, plan.paths):
                continue
            for folder in finetunes_of(old, replace(run, helpers=None)):
                _rename(folder, replace(read_spec(folder, FinetuneRecipe), parent=run), plan.paths)
            _rename(old, run, plan.paths)
            yield (
                f"{old} is now {run.name}, which takes {', '.join(run.helpers)} to be as when it "
                "was trained. If not, set it aside with `maskmill redo`."
            )


def _migrate_study(file: Path, config: Mapping[str, Any]) -> Iterator[str]:
    with silenced_warnings():
        plan = Plan.from_config({**config, "study": file}, shipped("config/studies").absolute())
    origins.require_own_folder(plan)
    with lease(plan.out / WORKFLOW_FOLDER):
        yield from _adopt_runs(plan)
        if not origins.study_file(plan.out):
            origins.note_origin(plan)
            yield f"Noted that {plan.out} holds the results of {file}."
        manifest = plan.out / "study.json"
        if manifest.is_file() and not ledger_file(plan.paths, plan.name).exists():
            listed = read_json(manifest, "manifest")["runs"]
            names = (entry[key] for entry in listed for key in ("pretrain_run", "run"))
            save_ledger(plan.paths, plan.name, names)
        budget.keep_account(plan)
    yield from (f"{plan.name}: {notice}" for notice in replacements(plan))


def migrate(config: Mapping[str, Any], studies: Sequence[Path]) -> Iterator[str]:
    """Bring the workspace and its `studies` up to date, and yield a line on each change.

    Without `studies`, take every study that has results.
    """
    paths = read_config(config).paths
    yield from _open_archive()
    yield from _update_workspace(paths)
    files = list(studies)
    for folder in () if studies else study_folders(paths.results):
        if (folder / ".analyzed").exists():
            continue
        if file := origins.study_file(folder) or _noted_file(folder):
            files.append(file)
        else:
            yield f"{folder}: its study's file was not found. Name it: `maskmill migrate FILE`."
    for file in files:
        try:
            yield from _migrate_study(file, config)
        except InputError as error:
            yield f"{file} is not migrated. Mend it, and run this again. {error}"
