"""Checking, before any job starts, that the jobs have all that they need."""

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
from maskmill.planning.cache_recipes import StoreRecipe
from maskmill.planning.datasets import DataSet, missing_files
from maskmill.planning.plan import Plan
from maskmill.planning.recipes import Pretraining

# A larger file is hashed by the job that prepares it, and not on a login node.
_QUICK_TO_HASH = 2 << 30


def _tolerance_problems(plan: Plan) -> Iterator[str]:
    """Check built stores against this study's limits. Another study may have built them."""
    parts = {part.name: part for run in plan.to_do() for part in run.parts()}
    for store in parts.values():
        if isinstance(store, StoreRecipe) and plan.done(store):
            facts = read_json(plan.output(store), "store")
            data = plan.data.of(store)
            found = data.tolerance.problems(facts, store.source.own)
            yield from (f"The data set {data.name}: {problem}" for problem in found)


def _damaged_copies(data: DataSet) -> Iterator[str]:
    """Check each file against the record that was written when it was downloaded."""
    for file in data.wanted():
        recorded = file.path.is_file() and record_path(file.path).exists()
        if recorded and (fault := verify(file.path, quick=True)):
            yield (
                f"{file.path}: {fault}. Copy it again. If you replaced it on purpose, remove "
                f"{record_path(file.path).name}."
            )


def _download_problems(plan: Plan, outputs: set[Path]) -> Iterator[str]:
    files = outputs & {file.path for data in plan.data.sets.values() for file in data.downloads()}
    if files and not shutil.which("curl"):
        yield "Downloading needs curl. Install it."
    for folder in {path.parent for path in files}:
        if not os.access(nearest_existing(folder), os.W_OK):
            yield (
                f"{folder} lacks files and cannot be written to. Give data=DIR a folder of your "
                "own, and name the read-only one in `mirrors`."
            )


def _mismatched_shards(sets: list[DataSet]) -> Iterator[str]:
    """Check that existing shards are the copy that `mirrors` names. They are never replaced."""
    for data in sets:
        if not data.copy or data.crawl:
            continue
        path = data.paths["shards"] / CRAWL_FILE
        facts = read_json(path, "crawl") if path.exists() else {}
        if data.copy not in (facts.get("from"), f"{facts.get('from')}@{facts.get('revision')}"):
            yield (
                f"`mirrors` names {data.copy}, but {path.parent} holds other shards. Move that "
                "folder away, or remove the entry."
            )


def _faulty_strategies(plan: Plan) -> Iterator[str]:
    """Try the user's strategies on sample captions. Yield errors, and warn of hidden randomness."""
    warned: set[str] = set()
    runs = [run for run in plan.to_do() if isinstance(run, Pretraining) and run.code]
    distinct = {(run.strategy, run.rate, repr(run.strategy_options)): run for run in runs}
    for run in distinct.values():
        own = plan.study.own[str(run.strategy)]
        try:
            if not is_repeatable(own, [run.rate], run.strategy_options) and own.name not in warned:
                warned.add(own.name)
                warn(
                    f"{own} selects other tokens each time it is asked, so its runs cannot be "
                    "repeated. Take random numbers from its argument `draws`."
                )
        except InputError as error:
            yield str(error) if own.file in str(error) else f"{own.file}: {error}"


def _unofficial_files(data: DataSet) -> Iterator[Path]:
    """Yield the files that have a published file's name and not its checksum."""
    for located in data.files.values():
        file = located.file
        path = located.path
        if file.checksum and path.name == file.names[0] and path.is_file():
            size = path.stat().st_size
            is_quick_to_check = size != file.size or size < _QUICK_TO_HASH
            if is_quick_to_check and not is_published(file, path):
                yield path


def preflight(plan: Plan, outputs: set[Path], more: list[str]) -> None:
    """Raise one error that lists all that the jobs with these `outputs` lack.

    `more` has further problems to list, which the caller has found.
    """
    unbuilt = [data for data in plan.data.sets.values() if not plan.done(data.store)]
    preparing = [data for data in unbuilt if plan.output(data.store) in outputs]
    fetching = [data for data in unbuilt if outputs.intersection(data.to_fetch())]
    problems = list(filter(None, map(missing_files, preparing)))
    problems += _download_problems(plan, outputs)
    for data in preparing:
        problems += _damaged_copies(data)
    for data in (*fetching, *preparing):
        problems += plan.data.unused_folders(data)
    problems += _tolerance_problems(plan)
    problems += _mismatched_shards(unbuilt)
    problems += _faulty_strategies(plan)
    problems += more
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
    for path in dict.fromkeys(path for data in preparing for path in _unofficial_files(data)):
        warn(
            f"{path} does not have the published checksum. It is used as it is, so scores may "
            "differ from those on the official file."
        )
