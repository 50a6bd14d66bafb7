"""Checking, before any job starts, that the jobs have all that they need."""

import functools
import importlib.util
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from maskmill.core.errors import InputError, silenced_warnings, warn
from maskmill.core.files import nearest_existing, read_json
from maskmill.data.fetch.crawl import CRAWL_FILE
from maskmill.data.fetch.integrity import is_unofficial, record_path, unofficial_problem, verify
from maskmill.data.sources.own import first_texts
from maskmill.data.store.finishing import token_facts
from maskmill.data.store.reading import Store
from maskmill.data.text.language import BY_WORDS, language_problems
from maskmill.data.text.pmi_files import table_problem
from maskmill.data.text.tags import require_tagger
from maskmill.masking.strategies import STRATEGIES
from maskmill.masking.trial import try_strategy
from maskmill.planning.plan import Plan
from maskmill.study.recipes.caches import StoreRecipe
from maskmill.study.recipes.datasets import DataSet, missing_files
from maskmill.study.recipes.runs import Pretraining

# A larger file is hashed by the job that prepares it, and not on a login node.
_QUICK_TO_HASH = 2 << 30
_READS_TAGS = re.compile(r"\.(tags|classes)\b")  # in the source of a user's strategy


def _built_problems(plan: Plan) -> Iterator[str]:
    """Check the built stores and PMI tables that unfinished runs read.

    Another study may have built them, with other limits.
    """
    parts = {part.name: part for run in plan.to_do() for part in run.parts()}
    new_runs = (r for r in plan.to_do() if isinstance(r, Pretraining) and not plan.paths.started(r))
    new_tables = {run.pmi.name for run in new_runs if run.pmi}
    for part in filter(plan.done, parts.values()):
        # A run that has begun may end, so that its work is not lost.
        if part.name in new_tables and (problem := table_problem(plan.output(part))):
            yield f"pmi: {problem}"
        if isinstance(part, StoreRecipe):
            facts = read_json(plan.output(part), "store")
            data = plan.data.of(part)
            if "cut" not in facts and (part.source.own or data.tolerance.max_cut is not None):
                store = Store(plan.paths.folder(part))
                facts |= token_facts(store.text_parts, store.tokenizer)
            problems = data.tolerance.problems(facts, part.source.own)
            yield from (f"The data set {data.name}: {problem}" for problem in problems)


def _first_texts(plan: Plan, data: DataSet) -> list[str]:
    if plan.done(data.store):
        return Store(plan.paths.folder(data.store)).text_parts[0].table["text"][:5000].to_pylist()
    with silenced_warnings():  # The job that prepares the data gives them.
        return [] if missing_files(data) else first_texts(data.store.label, data.reading)


def _language_problems(plan: Plan, outputs: set[Path]) -> Iterator[str]:
    """Refuse to mask a user's captions by words or word classes that cannot be found in them."""
    texts_of = functools.cache(lambda store: _first_texts(plan, plan.data.sets[store]))
    due = (run for output in outputs for run in plan.runs_of(output) if not plan.done(run))
    for run in {run.arm: run for run in due if isinstance(run, Pretraining)}.values():
        strategy = STRATEGIES.get(run.strategy or "")
        by_words = run.strategy in BY_WORDS or bool(run.editor)
        reads_tags = strategy.needs_classes if strategy else _READS_TAGS.search(run.code or "")
        for data in (plan.data.of(store) for store in run.stores if store.source.own):
            if by_words or reads_tags:
                tagger = data.store.text.tagger if reads_tags else None
                texts = texts_of(data.name)
                for problem in language_problems(texts, run.arm, by_words, tagger, data.accept):
                    yield f"The data set {data.name}: {problem}"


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
    """Try the user's strategies on sample captions, and yield their errors."""
    runs = [run for run in plan.to_do() if isinstance(run, Pretraining) and run.code]
    distinct = {(run.strategy, run.rate, repr(run.strategy_options)): run for run in runs}
    for run in distinct.values():
        own = plan.study.own[str(run.strategy)]
        try:
            try_strategy(own, run.rate, run.strategy_options)
        except InputError as error:
            yield str(error) if own.file in str(error) else f"{own.file}: {error}"


def _unofficial_files(data: DataSet) -> Iterator[str]:
    """Refuse the files that have a published file's name and not its checksum."""
    for located in data.files.values():
        if located.path.is_file() and not located.unchecked:
            size = located.path.stat().st_size
            is_quick_to_check = size != located.file.size or size < _QUICK_TO_HASH
            if is_quick_to_check and is_unofficial(located.file, located.path):
                yield unofficial_problem(data.store.label, located.path)


def _idle_sharing(plan: Plan) -> Iterator[str]:
    """Refuse a number of runs per GPU in a study whose runs could never share one."""
    compute = plan.study.compute
    if compute.runs_per_gpu in ("auto", 1):
        return
    receipts = (*plan.jobs, *map(plan.paths.receipt, plan.runs))
    if compute.accelerator == "cpu":
        reason = "compute.accelerator is cpu. Set that to auto"
    elif all(plan.compute(receipt).devices > 1 for receipt in receipts):
        reason = "every run takes several GPUs. Set `devices` to 1"
    else:
        return
    yield f"compute.runs_per_gpu has no effect, as {reason}, or remove runs_per_gpu."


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
        problems += list(_damaged_copies(data)) or _unofficial_files(data)
    for data in (*fetching, *preparing):
        problems += plan.data.unused_folders(data)
    problems += _built_problems(plan)
    problems += _language_problems(plan, outputs)
    problems += _mismatched_shards(unbuilt)
    problems += _faulty_strategies(plan)
    problems += _idle_sharing(plan)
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
    for data in preparing:
        if data.store.recipe_version > 1:
            warn(
                f"An earlier release misread the data set {data.name}: its splits, columns, copies "
                "of images or deep images. It is prepared and trained on again under new names, "
                "and the old runs are kept."
            )
