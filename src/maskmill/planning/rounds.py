"""Which runs a study asks for now, given its file and what its earlier rounds have decided.

A round trains some runs and ends in a decision. The search of `tune` is one round, and each of
`analysis.looks` is another. `analysis.deciding` makes the decisions, and `workflow.py` then plans
the study again.
"""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

from pydantic import JsonValue

from maskmill.planning.decisions import Decisions, Family, PlannedClaim
from maskmill.planning.tuning import Tuning, arm_of
from maskmill.study.analysis import Claim, Config
from maskmill.study.recipes.grid import Varied
from maskmill.study.recipes.merging import merge
from maskmill.study.recipes.paths import Paths
from maskmill.study.recipes.planner import Cell
from maskmill.study.schema import LoadedStudy


def config_of(cell: Cell) -> Config:
    return *arm_of(cell), cell.task


class Rounds:
    """A study's place in its rounds. One without `tune` or `analysis.looks` has none to go.

    grid: the runs of the last look, for every arm. Until the search is decided they only stand in.
    claims: by name, the claims that looks judge.
    planned: by name, those of them that are stored, as the study has them today.
    held_up: the configs with a run that the user has stopped. Their claims take no look.
    """

    def __init__(
        self, study: LoadedStudy, varied: Varied, paths: Paths, decisions: Decisions
    ) -> None:
        self.study = study
        self.decisions = decisions
        self.tuning = Tuning(study, varied, paths, decisions.searches)
        self.grid = merge(self.tuning.grid())
        self.held_up: set[Config] = set()
        self.looks = list(study.analysis.looks)
        asked = study.analysis.asked_of(()).claims if self.looks else {}
        self.claims = {name: claim for name, claim in asked.items() if claim}
        self.find_planned()

    def find_planned(self) -> None:
        """Look up each claim among the decisions. Call this again after changing those."""
        self.planned: dict[str, tuple[Family, PlannedClaim]] = {
            name: (family, stored)
            for name, claim in self.claims.items()
            for family in (() if self.tuning.undecided else self.decisions.families)
            for stored in family.claims
            if stored.asked == self.test_of(claim) and self._still_holds(family, stored)
        }
        self._seeds: dict[Config, int] = {}  # for the configs that go beyond the first look
        for name, (_, stored) in self.planned.items():
            seeds = self.next_look(name) or stored.looks[-1].seeds
            for config in stored.configs:
                self._seeds[config] = max(seeds, self._seeds.get(config, self.looks[0]))

    def test_of(self, claim: Claim) -> dict[str, JsonValue]:
        """Return all that decides a claim's test. Its name and its words do not."""
        analysis = self.study.analysis
        test = claim.model_dump(mode="json", exclude_defaults=True, exclude={"text"})
        test |= {"margin": claim.margin or analysis.margin, "variance": analysis.variance}
        for metric in claim.metric or ():
            if own := self.study.plugins.get(metric):
                test[metric] = _digest([own.code, repr(own.helpers)])
        return test

    def has_seed(self, cell: Cell, seeds: int) -> bool:
        """Return whether a cell has one of the first `seeds` seeds, or needs none."""
        seed = getattr(cell.recipe.parent, "seed", None)
        return (
            cell.recipe.shuffled or seed is None or seed in self.study.grid.pretrain_seeds[:seeds]
        )

    def cells_of(self, configs: Collection[Config], seeds: int) -> list[Cell]:
        """Return the runs of these configs that a look at this many seeds takes."""
        return [
            cell
            for cell in self.grid.cells
            if config_of(cell) in configs
            and self.has_seed(cell, seeds)
            and not cell.recipe.shuffled
        ]

    def digests(self, configs: Collection[Config], looks: list[int]) -> list[str]:
        """Return a digest of each look's runs."""
        return [_digest([cell.recipe.name for cell in self.cells_of(configs, n)]) for n in looks]

    def _still_holds(self, family: Family, claim: PlannedClaim) -> bool:
        """Return whether the study has a claim's runs, and its looks unless it is settled."""
        if claim.is_settled:
            taken = len(claim.looks)
            return self.digests(claim.configs, family.looks[:taken]) == claim.runs[:taken]
        return family.looks == self.looks and self.digests(claim.configs, self.looks) == claim.runs

    @property
    def are_used(self) -> bool:
        return bool(self.study.tune or self.looks or self.decisions.families)

    @property
    def is_out_of_budget(self) -> bool:
        cap = self.study.budget.gpu_hours
        return bool(cap and self.decisions.stopped_at and cap <= self.decisions.stopped_at)

    def next_look(self, name: str) -> int | None:
        """Return the seeds at which a claim is judged next, or None if it has ended."""
        taken = self.planned[name][1].looks if name in self.planned else []
        if taken and (self.planned[name][1].is_settled or self.is_out_of_budget):
            return None
        return self.looks[len(taken)] if len(taken) < len(self.looks) else None

    def waits(self, name: str) -> bool:
        """Return whether a claim's next look lacks a run that the user has stopped."""
        configs = self.planned[name][1].configs if name in self.planned else ()
        return bool(self.next_look(name)) and not self.held_up.isdisjoint(configs)

    @property
    def open(self) -> list[str]:
        """The claims that are judged at the end of this round, once the search is decided."""
        return [name for name in self.claims if self.next_look(name) and not self.waits(name)]

    @property
    def is_pending(self) -> bool:
        """Whether today's runs end in a decision, so that more may follow."""
        return bool(self.tuning.undecided or self.open)

    @property
    def could_stop(self) -> bool:
        """Whether this round adds seeds for a claim that has an answer without them."""
        return any(self.next_look(name) != self.looks[0] for name in self.open)

    def is_reached(self, cell: Cell) -> bool:
        """Return whether the looks so far, and the next one, take this cell's seed."""
        return not self.looks or self.has_seed(
            cell, self._seeds.get(config_of(cell), self.looks[0])
        )

    def settings(self, cell: Cell) -> dict[str, JsonValue]:
        """Return a cell's value of each swept or tuned key that has an effect on it."""
        swept = self.grid.swept.get((cell.task, cell.recipe.name), {})
        return swept if cell.recipe.shuffled else swept | self.tuning.settings(arm_of(cell))

    def outlook(self) -> str:
        """Say what this round is for, and that more may follow. Without a round, return ""."""
        if self.tuning.undecided:
            count = sum(len(search.trials) for search in self.tuning.undecided)
            looks = f", with at least {self.looks[0]} seeds" if self.looks else ""
            return (
                f"This round is the search, which scores {count} settings on dev. More runs "
                f"follow: those of the winners{looks}."
            )
        if not self.open:
            return ""
        seeds = min(self.next_look(name) or 0 for name in self.open)
        last = self.looks[-1]
        more = (
            f"More runs may follow, up to {last} seeds" if seeds < last else "It is the last look"
        )
        return f"This round judges {', '.join(self.open)} at {seeds} seeds. {more}."

    def summary(self) -> dict[str, Any]:
        """Return the decisions that hold today, as the analysis reads them from study.json."""
        splits = {split for cell in self.grid.cells for split in cell.recipe.settings.splits}
        stored = (claim for family in self.decisions.families for claim in family.claims)
        claims = {
            name: {
                "configs": family.configs,
                "planned": family.looks,
                "stored": family.stored,
                "waits": self.waits(name),
                **claim.model_dump(mode="json", include={"exploratory", "looks"}),
            }
            for name, (family, claim) in self.planned.items()
        }
        return {
            "tuning": self.tuning.rows(),
            "edges": list(self.tuning.edges()),
            "seeds": list(self.study.grid.pretrain_seeds) if self.looks else [],
            "claims": claims,
            "out_of_budget": self.is_out_of_budget,
            # Whether any claim of this study, past or present, was judged on today's splits.
            "looked": any(claim.looks and splits & set(claim.splits) for claim in stored),
        }

    def caveats(self) -> Iterator[str]:
        yield from self.tuning.caveats(self.grid.cells)
        if self.looks:
            yield (
                f"Claims are judged at {', '.join(map(str, self.looks))} pretraining seeds, until "
                "they are settled. Only their verdicts and intervals allow for that, and an early "
                "stop tends to exaggerate an estimate."
            )
        held = [claim for _, claim in self.planned.values()]
        for family in self.decisions.families if self.looks else ():
            for claim in family.claims:
                if claim.looks and claim not in held:
                    last = claim.looks[-1]
                    yield (
                        f"An earlier plan's claim {claim.name} was {last.verdict} at {last.seeds} "
                        "seeds, and was then changed or removed. It still counts in the correction "
                        "of the claims that were planned with it."
                    )


def _digest(texts: list[str]) -> str:
    return hashlib.sha256(" ".join(sorted(texts)).encode()).hexdigest()[:16]
