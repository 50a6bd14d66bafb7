"""The notebooks that analyse a study."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskmill.workspace import template


def _figure(name: str) -> tuple[str, ...]:
    return tuple(f"figures/{name}.{kind}" for kind in ("png", "pdf"))


def _table(name: str) -> tuple[str, ...]:
    return tuple(f"tables/{name}.{kind}" for kind in ("csv", "md", "tex"))


# The notebooks in notebooks/, in the report's order, with the files that each writes.
# Every study gets _FIRST and _LAST. Its families decide which sets come between them.
_FIRST = {"findings": (*_figure("findings"), *_table("findings"))}
_MASKING_NOTEBOOKS = {
    "claims": _table("claims"),
    **{name: _figure(name) for name in ("figure1", "figure2", "figure3", "figure4")},
    **{name: _table(name) for name in ("table1", "table2", "table3", "table4")},
    **{name: _figure(name) for name in ("realised_rate", "word_classes", "image_use", "curves")},
}
_VILEM_NOTEBOOKS = {
    "vilem_claims": _table("vilem_claims"),
    **{f"vilem_table{n}": _table(f"vilem_table{n}") for n in (1, 2, 3, 4)},
    **{f"vilem_figure{n}": _figure(f"vilem_figure{n}") for n in (1, 2, 3, 4)},
    "bridge": _figure("bridge"),
    "vilem_training": _figure("vilem_training"),
}
_LAST = {"errors": (*_figure("errors"), *_table("errors")), "cost": _table("cost")}
SETS = {"masking": _MASKING_NOTEBOOKS, "vilem": _VILEM_NOTEBOOKS}
SHIPPED = _FIRST | _MASKING_NOTEBOOKS | _VILEM_NOTEBOOKS | _LAST
# These need more than scores: they read what maskmill records while it trains.
NEED_OUR_RUNS = ("table1", "table3", "word_classes", "image_use", "curves", "errors", "cost")


@dataclass(frozen=True)
class Notebook:
    """A notebook to execute.

    products: the figures and tables that it writes, relative to the study's results.
    shared: the study's parameters, of which the notebook gets those that it declares.
    own: parameters that the study sets for this notebook alone, which it must declare.
    """

    name: str
    source: Path
    products: tuple[str, ...] = ()
    shared: dict[str, Any] = field(default_factory=dict)
    own: dict[str, Any] = field(default_factory=dict)


def _shipped_path(name: str, folder: Path) -> Path:
    """Prefer the workspace's copy. One that an earlier release made lacks newer notebooks."""
    own = folder / f"{name}.ipynb"
    return own if own.exists() else template() / "notebooks" / own.name


def notebooks_of(
    sections: dict[str, Any], shared: dict[str, Any], shipped_dir: Path, sets: Collection[str]
) -> list[Notebook]:
    """Return the shipped notebooks of `sets`, and then the others that a study lists.

    `sections` is the study's `notebooks`, in which null turns a notebook off.
    """
    in_sets = [name for key, names in SETS.items() if key in sets for name in names]
    found = []
    for name in dict.fromkeys([*_FIRST, *in_sets, *_LAST, *sections]):
        if name not in sections:
            found.append(Notebook(name, _shipped_path(name, shipped_dir), SHIPPED[name], shared))
        elif section := sections[name]:
            source = Path(section.path) if section.path else _shipped_path(name, shipped_dir)
            products = () if section.path else SHIPPED[name]
            found.append(Notebook(name, source, products, shared, section.parameters))
    return found


def data_notebook(shipped_dir: Path) -> Notebook:
    """Return the notebook that the target `prepare` runs."""
    return Notebook("data", shipped_dir / "data.ipynb")
