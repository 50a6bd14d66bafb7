"""What must be in place before any job starts."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from maskmill.data.download import matches
from maskmill.data.store import STORE_FILE
from maskmill.data.tags import require_tagger
from maskmill.errors import InputError
from maskmill.files import read_json, warn
from maskmill.study.places import Places
from maskmill.study.plan import Plan
from maskmill.study.recipes import StoreRecipe


def missing_files(store: StoreRecipe, places: Places, downloadable: bool = True) -> str | None:
    source, found = store.source, places.source_files(store)
    absent = [
        f"  {found[role]}" + "".join(f" or {name}" for name in file.names[1:])
        for role, file in source.files.items()
        if not found[role].exists() and not (downloadable and file.url)
    ]
    if not absent:
        return None
    origin = f"They come from {source.obtain}." if source.obtain else "The workflow fetches them."
    listed = "\n".join(absent)
    return f"{store.label} lacks these files:\n{listed}\n{origin} data=DIR names another folder."


def unofficial_files(store: StoreRecipe, places: Places) -> list[Path]:
    """The user's own files whose checksum is not the published one."""
    found = places.source_files(store)
    return [
        found[role]
        for role, file in store.source.files.items()
        if file.md5 and found[role].is_file() and not matches(file, found[role])
    ]


def file_sizes(store: StoreRecipe, places: Places) -> dict[str, list[str | int]]:
    found = places.source_files(store)
    return {role: [p.name, p.stat().st_size] for role, p in found.items() if p.is_file()}


def _changed_files(store: StoreRecipe, places: Places) -> Iterator[str]:
    built_from = read_json(places.folder(store) / STORE_FILE, "store")["files"]
    for role, (name, size) in file_sizes(store, places).items():
        if role in built_from and built_from[role][0] == name and built_from[role][1] != size:
            yield (
                f"{places.source_files(store)[role]} is not the file that {places.folder(store)} "
                f"was built from. To use it, set `revision: {store.dataset.revision + 1}` on this "
                "data set in the study, which makes new runs and keeps the old ones."
            )


def check_sources(plan: Plan) -> None:
    """Refuse to pass off runs on one version of a file as runs on another."""
    stores = [r for r in plan.recipes.values() if isinstance(r, StoreRecipe) and plan.done(r)]
    if changed := [text for store in stores for text in _changed_files(store, plan.places)]:
        raise InputError("\n".join(changed))


def preflight(plan: Plan) -> None:
    """Name all that is missing in one error."""
    stores = [recipe for recipe in plan.to_do() if isinstance(recipe, StoreRecipe)]
    problems = [text for store in stores if (text := missing_files(store, plan.places))]
    for tagger in {store.text.tagger for store in stores if store.tagged}:
        try:
            require_tagger(tagger)
        except InputError as error:
            problems.append(str(error))
    for logger in plan.study.compute.loggers:
        package = logger.path.partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            problems.append(f"compute.loggers: {logger.path} is in no installed package.")
    if problems:
        raise InputError("\n".join([f"The study {plan.name} cannot start.", *problems]))
    for path in (path for store in stores for path in unofficial_files(store, plan.places)):
        warn(
            f"{path} does not have the published checksum. It is used as it is, so scores may "
            "differ from those on the official file."
        )
