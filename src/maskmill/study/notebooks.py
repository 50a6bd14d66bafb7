"""The notebooks that analyse a study."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def _figure(name: str) -> tuple[str, ...]:
    return tuple(f"figures/{name}.{kind}" for kind in ("png", "pdf"))


def _table(name: str) -> tuple[str, ...]:
    return tuple(f"tables/{name}.{kind}" for kind in ("csv", "md", "tex"))


# Those in notebooks/, in the report's order, with the files that each writes.
_OF_MASKING = {
    "claims": _table("claims"),
    **{name: _figure(name) for name in ("figure1", "figure2", "figure3", "figure4")},
    **{name: _table(name) for name in ("table1", "table2", "table3", "table4")},
    **{name: _figure(name) for name in ("realised_rate", "word_classes", "image_use", "curves")},
    "cost": _table("cost"),
}
_OF_VILEM = {
    "vilem_claims": _table("vilem_claims"),
    **{f"vilem_table{n}": _table(f"vilem_table{n}") for n in (1, 2, 3, 4)},
    **{f"vilem_figure{n}": _figure(f"vilem_figure{n}") for n in (1, 2, 3, 4)},
    "bridge": _figure("bridge"),
    "vilem_training": _figure("vilem_training"),
    "cost": _OF_MASKING["cost"],
}
SETS = {"masking": _OF_MASKING, "vilem": _OF_VILEM}
SHIPPED = _OF_MASKING | _OF_VILEM
# These read what a run of ours records besides its scores.
NEED_OUR_RUNS = ("table1", "table3", "word_classes", "image_use", "curves", "cost")


@dataclass(frozen=True)
class Notebook:
    """shared: values for whichever of these parameters it has. own: values that it must take."""

    name: str
    source: Path
    products: tuple[str, ...] = ()
    shared: dict[str, Any] = field(default_factory=dict)
    own: dict[str, Any] = field(default_factory=dict)


def notebooks_of(
    sections: dict[str, Any], shared: dict[str, Any], shipped_dir: Path, of_set: str = "masking"
) -> list[Notebook]:
    """The set's notebooks, but for those that a study has set to null, then those it lists."""
    found = []
    for name in dict.fromkeys([*SETS[of_set], *sections]):
        if name not in sections:
            found.append(Notebook(name, shipped_dir / f"{name}.ipynb", SHIPPED[name], shared))
        elif section := sections[name]:
            source = Path(section.path) if section.path else shipped_dir / f"{name}.ipynb"
            products = () if section.path else SHIPPED[name]
            found.append(Notebook(name, source, products, shared, section.parameters))
    return found
