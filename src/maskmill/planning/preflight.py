"""What must be in place before any job starts."""

import importlib.util
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from maskmill.data.fetch.crawl import CRAWL_FILE
from maskmill.data.fetch.integrity import is_published, record_path, verify
from maskmill.data.text.tags import require_tagger
from maskmill.errors import InputError, warn
from maskmill.files import nearest_existing, read_json
from maskmill.masking.trial import is_repeatable
from maskmill.planning.datasets import DataSet, missing_files
from maskmill.planning.paths import RESULT_FILE
from maskmill.planning.plan import Plan
from maskmill.planning.recipes import Pretraining, StoreRecipe
from maskmill.planning.specs import SPEC_FILE
from maskmill.planning.superseded import superseded
from maskmill.settings import plain

# A larger file is hashed by the job that prepares it, and not on a login node.
_QUICK_TO_HASH = 2 << 30
# Pretraining that took longer than this is not repeated without the user's word.
_PRECIOUS_SECONDS = 3600


def _past_tolerance(plan: Plan) -> Iterator[str]:
    """A store may have been built for another study, with other limits."""
    for store in {part.name: part for run in plan.to_do() for part in run.parts()}.values():
        if isinstance(store, StoreRecipe) and plan.done(store):
            facts, data = read_json(plan.output(store), "store"), plan.data.of(store)
            used, tolerance = sum(facts["texts"].values()), data.tolerance
            found = (
                tolerance.rejects_problem(facts["skipped"], used, store.source.own),
                tolerance.unknown_problem(facts.get("unknown_share") or 0),
            )
            yield from (f"The data set {data.name}: {problem}" for problem in found if problem)


def _cut_copies(data: DataSet) -> Iterator[str]:
    for file in data.wanted():
        recorded = file.path.is_file() and record_path(file.path).exists()
        if recorded and (fault := verify(file.path, quick=True)):
            yield (
                f"{file.path}: {fault}. Copy it again. If you replaced it on purpose, remove "
                f"{record_path(file.path).name}."
            )


def _cannot_download(plan: Plan, outputs: set[Path]) -> Iterator[str]:
    files = {f.path: f for d in plan.data.sets.values() for f in d.downloads() if f.path in outputs}
    if files and not shutil.which("curl"):
        yield "Downloading needs curl. Install it."
    for folder in {path.parent for path in files}:
        if not os.access(nearest_existing(folder), os.W_OK):
            yield (
                f"{folder} lacks files and cannot be written to. Give data=DIR a folder of your "
                "own, and name the read-only one in `mirrors`."
            )


def _other_copies(sets: list[DataSet]) -> Iterator[str]:
    """Shards that are there are never replaced, so a copy that the user names must be those."""
    for data in (data for data in sets if data.copy and not data.crawl):
        path = data.paths["shards"] / CRAWL_FILE
        facts = read_json(path, "crawl") if path.exists() else {}
        if data.copy not in (facts.get("from"), f"{facts.get('from')}@{facts.get('revision')}"):
            yield (
                f"`mirrors` names {data.copy}, but {path.parent} holds other shards. Move that "
                "folder away, or remove the entry."
            )


def _repeated_pretraining(plan: Plan, outputs: set[Path]) -> Iterator[str]:
    """Left to its default, `keep_out` follows the tasks, so a new task renames the pretraining."""
    seconds, earlier = 0.0, []
    for run in plan.runs if plan.study.pretrain.keep_out is None else ():
        if isinstance(run, Pretraining) and plan.output(run) in outputs and not plan.done(run):
            for result in plan.paths.runs.glob(f"{run.label}-{'?' * 10}/{RESULT_FILE}"):
                twin = read_json(result.with_name(SPEC_FILE), "spec")["recipe"]
                if twin | {"held_out": []} == plain(run) | {"held_out": []}:
                    seconds += read_json(result, "result")["training"]["seconds"]
                    earlier = twin.get("held_out", [])
    if seconds > _PRECIOUS_SECONDS:
        then = [name for name, store in plan.data.stores.items() if plain(store) in earlier]
        now = list(dict.fromkeys(task.data for task in plan.study.tasks.values()))
        reuse = (
            f"Set pretrain.keep_out to [{', '.join(then)}] to use them, with a check for leaks. "
        )
        if len(then) < len(earlier):
            reuse = "To use them, declare those data sets as they were, and list them in keep_out. "
        yield (
            f"Finished pretraining runs ({seconds / 3600:.1f} hours) differ from this study's "
            f"only in whose evaluation images they kept out. {reuse}Set pretrain.keep_out to "
            f"[{', '.join(now)}] to pretrain again."
        )


def _faulty_strategies(plan: Plan) -> Iterator[str]:
    told: set[str] = set()
    runs = [run for run in plan.to_do() if isinstance(run, Pretraining) and run.code]
    for run in {(r.strategy, r.rate, repr(r.strategy_options)): r for r in runs}.values():
        own = plan.study.own[str(run.strategy)]
        try:
            if not is_repeatable(own, [run.rate], run.strategy_options) and own.name not in told:
                told.add(own.name)
                warn(
                    f"{own} selects other tokens each time it is asked, so its runs cannot be "
                    "repeated. Take random numbers from its argument `draws`."
                )
        except InputError as error:
            yield str(error) if own.file in str(error) else f"{own.file}: {error}"


def _unofficial(data: DataSet) -> Iterator[Path]:
    for located in data.files.values():
        file, path = located.file, located.path
        if file.checksum and path.name == file.names[0] and path.is_file():
            quick = path.stat().st_size != file.size or path.stat().st_size < _QUICK_TO_HASH
            if quick and not is_published(file, path):
                yield path


def preflight(plan: Plan, outputs: set[Path], more: list[str]) -> None:
    """Name in one error all that the jobs with these `outputs` lack, and `more` problems."""
    sets = [d for d in plan.data.sets.values() if not plan.done(d.store)]
    preparing = [data for data in sets if plan.output(data.store) in outputs]
    problems = [*filter(None, map(missing_files, preparing)), *_cannot_download(plan, outputs)]
    problems += [text for data in preparing for text in _cut_copies(data)]
    fetching = [data for data in sets if outputs.intersection(data.to_fetch())]
    problems += [text for d in (*fetching, *preparing) for text in plan.data.unused_folders(d)]
    problems += [*_past_tolerance(plan), *_other_copies(sets), *superseded(plan, outputs)]
    problems += [*_repeated_pretraining(plan, outputs), *_faulty_strategies(plan), *more]
    for tagger in {data.store.text.tagger for data in preparing if data.store.tagged}:
        try:
            require_tagger(tagger)
        except InputError as error:
            problems.append(str(error))
    for logger in plan.study.compute.loggers:
        package = logger.path.partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            problems.append(f"compute.loggers: {logger.path} is in no installed package.")
    if problems:
        raise InputError(
            "\n".join([f"The study {plan.name} cannot start.", *dict.fromkeys(problems)])
        )
    if plan.record.clash:
        warn(
            f"The runs in {plan.study.record} read another file than {plan.record.clash}, so they "
            "are not mixed with yours, and the whole study is trained here."
        )
    elif plan.record.names:
        print(f"{len(plan.record.names)} finished runs are taken from {plan.study.record}.")
    for path in dict.fromkeys(path for data in preparing for path in _unofficial(data)):
        warn(
            f"{path} does not have the published checksum. It is used as it is, so scores may "
            "differ from those on the official file."
        )
