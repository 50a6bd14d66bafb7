"""A recipe holds everything that decides a result, and nothing else. Its hash names its folder.

Raise a recipe's `recipe_version` when a fix changes its results. Add fields with `opt_in`.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import TypeAdapter, ValidationError

from maskmill.core.settings import plain
from maskmill.data.fetch import hub


class Recipe:
    """Everything that decides a result, and nothing else. Subclasses are frozen dataclasses."""

    # Only a recipe that is built in the cache has these two.
    cache_folder: ClassVar[str | None] = None  # the cache's subfolder for this kind of recipe
    marker: ClassVar[str] = ""  # the completion marker: the file that is written last

    @property
    def label(self) -> str:
        """The readable part of the name. It depends on the recipe alone, not on the study."""
        raise NotImplementedError

    @cached_property
    def name(self) -> str:
        """The name of the recipe's folder: its label, and a hash of its fields."""
        canonical = json.dumps(plain(self), sort_keys=True, separators=(",", ":"))
        return f"{self.label}-{hashlib.sha256(canonical.encode()).hexdigest()[:10]}"

    def parts(self) -> list["Recipe"]:
        """Return the recipes whose results this one reads."""
        return []

    def model_files(self) -> list[str]:
        """Return the pretrained models' files that are read, relative to `Paths.models`."""
        return []

    def files(self, folder: Path) -> dict[Path, int | None]:
        """Return the files of a built folder besides its marker.

        Each raw array comes with its size in bytes. JSON and Arrow files come with None.
        """
        return {}


def present(*parts: object) -> list[Recipe]:
    """Return those of `parts` that are recipes, leaving out None and imported models."""
    return [part for part in parts if isinstance(part, Recipe)]


def network_files(*names: str | None) -> list[str]:
    """Return the files that each named pretrained network needs. None is skipped."""
    return [f"{name}/{file}" for name in names if name for file in hub.NETWORK_FILES]


T = TypeVar("T")


def _leaf_dataclasses(base: type) -> Iterator[type]:
    """Yield the dataclasses at or below `base` that have no subclass."""
    subclasses: list[type] = base.__subclasses__()
    if subclasses:
        yield from (each for subclass in subclasses for each in _leaf_dataclasses(subclass))
    elif is_dataclass(base):
        yield base


@cache
def _adapter(kind: type) -> TypeAdapter:
    return TypeAdapter(kind)


def parse_as(content: object, *bases: type[T]) -> T | None:
    """Return `content` as the first class that it fits, since a spec does not name its class."""
    for base in bases:
        for kind in _leaf_dataclasses(base):
            with suppress(ValidationError):
                return _adapter(kind).validate_python(content)
    return None
