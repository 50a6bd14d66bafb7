"""Which scores could be seen when a claim was first asked. A claim on those is exploratory."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from maskmill.core.errors import InputError
from maskmill.core.files import read_json
from maskmill.core.result import RESULT_FILE
from maskmill.planning.decisions import Asked, Scored
from maskmill.planning.plan import Plan
from maskmill.planning.rounds import config_of
from maskmill.study.analysis import Claim
from maskmill.study.recipes.runs import FinetuneRecipe
from maskmill.study.recipes.specs import read_spec


def scored_so_far(plan: Plan, *folders: Path | None) -> list[Scored]:
    """Return the configs and splits on which any study has scored one of this study's models.

    folders: those in which the runs are looked for.
    """
    recipes = [cell.recipe for cell in plan.rounds.grid.cells]
    starts = tuple({f"{recipe.parent.label}-{recipe.store.label}" for recipe in recipes})
    splits: dict[tuple[str, str], set[str]] = {}  # by the names of a model and its data
    for result in (path for runs in folders if runs for path in runs.glob(f"*/{RESULT_FILE}")):
        with suppress(InputError):  # It may be no scored run, or a copy that a person made.
            if result.parent.name.startswith(starts):
                run = read_spec(result.parent, FinetuneRecipe)
                known = splits.setdefault((run.parent.name, run.store.name), set())
                known.update(run.settings.splits)
    found: list[Scored] = []
    for cell in plan.rounds.grid.cells:
        run = cell.recipe
        was_redone = any(plan.paths.redone(each.name).exists() for each in (run, run.parent))
        seen = run.settings.splits if was_redone else splits.get((run.parent.name, run.store.name))
        if seen and not run.shuffled:
            found += [(*config_of(cell), split) for split in sorted(seen)]
    return list(dict.fromkeys(found))


def was_seen(compared: Collection[Sequence], seen: Collection[Sequence]) -> bool:
    """Return whether a comparison has a config and split among those that were `seen`.

    A model from elsewhere has no new seeds to offer, so it counts only against its like.
    """
    pretrained = [each for each in compared if each[1] is not None]
    return not set(map(tuple, seen)).isdisjoint(map(tuple, pretrained or compared))


def claims_as_asked(plan: Plan) -> dict[str, Asked]:
    """Return the claims of a study without looks, as they were stored or would be today."""
    rounds = plan.rounds
    found = {}
    # Until the search is decided, the claims' runs are not known.
    for name, claim in (
        () if rounds.looks or plan.is_searching else plan.study.analysis.claims.items()
    ):
        if claim and not claim.optional:
            test = rounds.test_of(claim)
            if claim.expect in ("higher", "lower"):  # Without looks, its margin decides nothing.
                del test["margin"]
            stored = next((each for each in rounds.decisions.asked if each.test == test), None)
            found[name] = stored or Asked(test=test, seen=_seen_now(plan, name, claim))
    return found


def _seen_now(plan: Plan, name: str, claim: Claim) -> list[Scored]:
    manifest = plan.out / "study.json"
    # A study that ran before it had a rounds.json has its claims in its manifest.
    with suppress(InputError, KeyError, ValidationError):
        earlier = read_json(manifest, "manifest")["analysis"]["claims"][name] | {"text": claim.text}
        if not plan.rounds.decisions.asked and claim == Claim.model_validate(earlier):
            return []
    # With no earlier claims to go by, a record's runs may have been made for this one.
    has_history = plan.rounds.decisions.asked or manifest.exists()
    return scored_so_far(plan, plan.paths.runs, plan.record.runs if has_history else None)
