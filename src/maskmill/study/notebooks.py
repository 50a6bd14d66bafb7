"""The notebooks that analyse a study."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskmill.core.workspace import template
from maskmill.study.analysis import Config, NotebookSection
from maskmill.study.arm_kinds import PAPER_STRATEGIES, is_vilem_arm, masking_strategies


def _figure(name: str) -> tuple[str, ...]:
    return tuple(f"figures/{name}.{kind}" for kind in ("png", "pdf"))


def _table(name: str) -> tuple[str, ...]:
    return tuple(f"tables/{name}.{kind}" for kind in ("csv", "md", "tex"))


SCORE_TABLE = _table("scores")  # The report's own step writes it.
# The notebooks in notebooks/, in the report's order, with the files that each is sure to write for
# a study that it applies to. It writes its other figures where the runs have what they show.
SHIPPED = {
    "findings": (*_figure("findings"), *_table("findings")),
    "tuning": (),
    "gains": (*_figure("figure1"), *_table("table4")),
    "rates": _figure("figure2"),
    "competitiveness": (*_figure("figure4"), *_table("table2")),
    "settings": (*_table("table1"), *_table("table3")),
    "vilem_tables": tuple(file for n in (1, 2, 3, 4) for file in _table(f"vilem_table{n}")),
    "vilem_examples": (),
    "masks": (),
    "curves": _figure("curves"),
    "errors": _table("errors"),
    "cost": _table("cost"),
}
# The names that stored study files have for the parts of these.
PARTS = {
    "findings": ("findings", "claims", "vilem_claims"),
    "gains": ("figure1", "table4"),
    "rates": ("figure2", "figure3", "realised_rate", "bridge"),
    "competitiveness": ("figure4", "table2"),
    "settings": ("table1", "table3"),
    "vilem_tables": tuple(f"vilem_table{n}" for n in (1, 2, 3, 4)),
    "vilem_examples": tuple(f"vilem_figure{n}" for n in (1, 2, 3, 4)),
    "masks": ("word_classes", "image_use"),
    "curves": ("curves", "vilem_training"),
}
KNOWN_NAMES = {*SHIPPED, *(part for parts in PARTS.values() for part in parts)}
# A report shows the whole study, whatever was chosen when a notebook was last saved by hand.
_UNFILTERED: dict[str, Any] = dict.fromkeys(("strategies", "tasks", "splits", "metrics", "paired"))
_UNFILTERED |= dict.fromkeys(("rates", "a", "b", "name", "size", "styles"))
_UNFILTERED |= {"published_only": False, "plus_minus": "se"}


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
    """Prefer the workspace's copy, unless an earlier release made it, for its own functions."""
    own = folder / f"{name}.ipynb"
    is_current = own.exists() and b'"maskmill_notebook"' in own.read_bytes()
    return own if is_current else template() / "notebooks" / own.name


def _applicable(
    configs: Collection[Config], shared: dict[str, Any], has_facts: bool, is_tuned: bool
) -> Iterator[str]:
    """Yield the shipped notebooks that have something to show for these configs."""
    arms = {strategy for strategy, rate, _ in configs if rate is not None and rate >= 0}
    compared = masking_strategies(arms, shared["focus"])
    rates: dict[tuple, set] = defaultdict(set)  # of each arm on each task
    rivals: dict[tuple, set] = defaultdict(set)  # at each rate on each task
    for strategy, rate, task in configs:
        if strategy in arms and not is_vilem_arm(strategy):
            rates[strategy, task].add(rate)
        if strategy in compared:
            rivals[rate, task].add(strategy)
    has_vilem = any(map(is_vilem_arm, arms))
    applies = {
        "findings": True,
        "tuning": is_tuned or (has_facts and any("=" in strategy for strategy in arms)),
        "gains": any({shared["low"], shared["high"]} <= each for each in rates.values()),
        "rates": len(rates) > 0,
        "competitiveness": any(shared["focus"] in at and len(at) > 2 for at in rivals.values()),
        "settings": has_facts and arms >= set(PAPER_STRATEGIES),
        "vilem_tables": has_vilem,
        "vilem_examples": has_facts and has_vilem,
        "masks": has_facts and len(compared) > 0,
        "curves": has_facts and len(arms) > 0,
        "errors": has_facts,
        "cost": has_facts,
    }
    return (name for name, does in applies.items() if does)


def _with_parts_merged(sections: dict[str, Any]) -> dict[str, NotebookSection | None]:
    """Read the name of a part, such as figure1, as the notebook that it is now in.

    That notebook is turned off with its first part, unless another part is asked for.
    """
    merged = {
        name: each for name, each in sections.items() if name in SHIPPED or (each and each.path)
    }
    for name, parts in PARTS.items():
        asked = [each for part in parts if (each := sections.get(part)) and not each.path]
        if name in sections:
            continue
        if asked:
            parameters = {key: value for each in asked for key, value in each.parameters.items()}
            merged[name] = NotebookSection(parameters={} if name == "findings" else parameters)
        elif parts[0] in sections:
            merged[name] = None
    return merged


def notebooks_of(
    sections: dict[str, Any],
    shared: dict[str, Any],
    shipped_dir: Path,
    configs: Collection[Config],
    has_facts: bool = True,
    is_tuned: bool = False,
) -> list[Notebook]:
    """Return the shipped notebooks that apply to `configs`, and then the others that a study lists.

    sections: the study's `notebooks`, in which null turns a notebook off.
    has_facts: maskmill made the runs, so there is more than their scores.
    """
    sections = _with_parts_merged(sections)
    applicable = list(_applicable(configs, shared, has_facts, is_tuned))
    found = []
    for name in dict.fromkeys([*applicable, *sections]):
        section = sections.get(name, NotebookSection())
        if section and section.path:
            found.append(Notebook(name, Path(section.path), (), shared, section.parameters))
        elif section:
            # The study's own parameters may leave nothing to draw.
            products = SHIPPED[name] if name in applicable and not section.parameters else ()
            source = _shipped_path(name, shipped_dir)
            found.append(Notebook(name, source, products, _UNFILTERED | shared, section.parameters))
    return found


def data_notebook(shipped_dir: Path) -> Notebook:
    """Return the notebook that the target `prepare` runs."""
    return Notebook("data", _shipped_path("data", shipped_dir))
