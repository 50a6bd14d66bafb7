"""The keys of a study that name a pretrained model, on Hugging Face or in a folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError
from maskmill.data.fetch.hub import name_of_folder
from maskmill.study.problems import Place

_KEYS = (
    "text.tokenizer",
    "model.init",
    "model.text_init",
    "editor",
    "images.backbone.name",
    "vilem.image.init",
    "vilem.text.init",
)
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?")


def _entries(values: dict[str, Any]) -> Iterator[tuple[Place, Any, str | int]]:
    """Yield the place of each model's name in one file's values, with its container and key."""
    variants = values.get("variants")
    grid = values.get("grid")
    roots: dict[Place, Any] = {(): values}
    if isinstance(variants, dict):
        roots |= {("variants", name): change for name, change in variants.items()}
    tune = values.get("tune")
    listings: dict[Place, Any] = {
        ("grid", "sweep"): grid.get("sweep") if isinstance(grid, dict) else None,
        ("tune", "over"): tune.get("over") if isinstance(tune, dict) else None,
    }
    for key in _KEYS:
        *sections, last = key.split(".")
        for start, node in roots.items():
            for section in sections:
                node = node.get(section) if isinstance(node, dict) else None
            if isinstance(node, dict) and last in node:
                yield (*start, *sections, last), node, last
        for start, listed in listings.items():
            if isinstance(listed, dict) and isinstance(listed.get(key), list):
                for n in range(len(listed[key])):
                    yield (*start, key, n), listed[key], n


def name_folders(
    values: dict[str, Any], beside: Path, models: Path | None, folders: dict[str, str]
) -> Iterator[tuple[Place, str]]:
    """Replace each model folder in one file's `values` by a name made from its content.

    Yield the problems found. Each folder is added to `folders` under its new name. A name that
    is already in the cache's `models` stays a Hugging Face name, even if a folder has it too.
    """
    for place, container, key in _entries(values):
        given = container[key]
        if not isinstance(given, str) or given == "scenes":
            continue
        is_hub_name = bool(_HUB_NAME.fullmatch(given))
        if is_hub_name and models and (models / given).is_dir():
            continue
        path = Path(given.replace("\\", "/")).expanduser()
        folder = next((each for each in (beside / path, path) if given and each.is_dir()), None)
        try:
            if folder:
                container[key] = name_of_folder(folder)
                folders[container[key]] = str(folder.absolute())
            elif not is_hub_name:
                raise InputError(
                    f"{given!r} is neither a folder nor a Hugging Face name. Check the path, or "
                    "write the name as owner/model."
                )
        except InputError as error:
            if not is_hub_name:
                yield place, str(error)
