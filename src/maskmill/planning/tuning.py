"""The search of `tune`: its runs on dev, and the grid as its winners make it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

from maskmill.core.errors import InputError
from maskmill.planning.decisions import Search, Settings, Trial
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.experiments import grid_points
from maskmill.study.recipes.grid import Varied, expand
from maskmill.study.recipes.paths import Paths
from maskmill.study.recipes.planner import Cell
from maskmill.study.rounds import combinations, dev_split, tuned_task
from maskmill.study.schema import GridFilter, LoadedStudy, Study, Winner
from maskmill.study.variants import as_text

Arm = tuple[str, float | None]  # a strategy and its rate
Guess = Callable[[list[Trial]], Trial]
_FIRST: Guess = itemgetter(0)


def arm_of(cell: Cell) -> Arm:
    return cell.strategy, getattr(cell.recipe.parent, "rate", None)


def arm_name(strategy: str, rate: float | None) -> str:
    return f"{strategy} at {100 * rate:g}%" if rate else strategy


def _on_dev(study: LoadedStudy) -> LoadedStudy:
    """Return the study that scores each arm and rate on dev alone, with the search's seeds."""
    assert study.tune
    task = tuned_task(study)

    def tasks(each: Study) -> dict[str, Any]:
        only_dev = replace(each.tasks[task], splits=(str(dev_split(each, task)),), zero_shot=False)
        return {"tasks": each.tasks | {task: only_dev}}

    cells = tuple(
        GridFilter(strategy=name, rate=rate, task=task, pretrain_seed=seed, finetune_seed=seed)  # type: ignore[arg-type]
        for name, rate in dict.fromkeys(point[:2] for point in grid_points(study))
        for seed in study.tune.seeds
    )
    cleared = {"strategies": (), "exclude": (), "shuffled_control": False, "baselines": {}}
    changes = cleared | {"include": cells, "finetune_seeds": study.tune.seeds}
    grid = study.grid.model_copy(update=changes)
    varied = {name: each.model_copy(update=tasks(each)) for name, each in study.varied.items()}
    return study.model_copy(update=tasks(study) | {"grid": grid, "varied": varied})


def _read_keys(trials: list[Trial], over: dict[str, tuple]) -> list[str]:
    """Return the keys whose values give an arm different runs, and those with only one value."""

    def is_read(key: str) -> bool:
        others = [repr(trial.settings | {key: None}) for trial in trials]
        return len({*zip(others, (repr(t.runs) for t in trials), strict=True)}) > len({*others})

    return [key for key, values in over.items() if len(values) == 1 or is_read(key)]


class Tuning:
    """Which settings each arm and rate of a study gets. A study without `tune` has no search.

    searches: by arm, its search as it was decided among `stored`, or else with no values yet.
    cells: the scored runs of all searches, by name.
    """

    def __init__(
        self, study: LoadedStudy, varied: Varied, paths: Paths, stored: list[Search]
    ) -> None:
        self._study = study
        self._varied = varied
        self._paths = paths
        self.searches: dict[Arm, Search] = {}
        self.cells: dict[str, Cell] = {}
        over = study.tune.over if study.tune else {}
        unread = set(over)
        for arm, trials in self._all_trials().items():
            keys = _read_keys(trials, over)
            unread -= set(keys)
            if keys and not self._given(arm):
                distinct = {tuple(trial.runs): trial for trial in reversed(trials)}
                trials = [trial for trial in trials if distinct[tuple(trial.runs)] is trial]
                for trial in trials:
                    trial.settings = {key: trial.settings[key] for key in keys}
                self.searches[arm] = _as_decided(arm, trials, stored)
        if unread:
            raise InputError(
                f"tune.over.{min(unread)}: its values all give the same runs on {tuned_task(study)}"
                ", which is the task that the search scores. Remove this key."
            )
        used = {name for each in self.searches.values() for t in each.trials for name in t.runs}
        self.cells = {name: cell for name, cell in self.cells.items() if name in used}

    def _all_trials(self) -> dict[Arm, list[Trial]]:
        trials: dict[Arm, list[Trial]] = {}
        for settings in combinations(self._study):
            task = tuned_task(self._study)
            runs: dict[Arm, set[str]] = {}
            for cell in expand(_on_dev(self._study.tuned(settings)), self._varied, self._paths):
                if cell.task in (task, task + ZERO_SHOT_SUFFIX):  # as ViLEM's may be called
                    self.cells.setdefault(cell.recipe.name, cell)
                    runs.setdefault(arm_of(cell), set()).add(cell.recipe.name)
            for arm, names in runs.items():
                trials.setdefault(arm, []).append(Trial(settings=settings, runs=sorted(names)))
        return trials

    def _given(self, arm: Arm) -> Winner | None:
        winners = self._study.tune.winners if self._study.tune else ()
        fitting = (w for w in winners if w.strategy == arm[0] and w.rate in (None, arm[1]))
        return next(fitting, None)

    @property
    def undecided(self) -> list[Search]:
        return [search for search in self.searches.values() if not search.winner]

    def settings(self, arm: Arm, guess: Guess = _FIRST) -> Settings:
        """Return an arm's winning settings. Until it has any, `guess` picks one of its trials."""
        search = self.searches.get(arm)
        chosen = (search.winner or guess(search.trials)) if search else self._given(arm)
        return chosen.settings if chosen else {}

    @cached_property
    def tried(self) -> dict[str, str]:
        """By run, the settings that an undecided search tries in it, as "+pretrain.lr=0.01"."""
        found = {}
        for trial in (trial for search in self.undecided for trial in search.trials):
            texts = [f"+{key}={as_text(value)}" for key, value in trial.settings.items()]
            for name in trial.runs:
                found[name] = "".join(texts)
                of_pretraining = (text for text in texts if not text.startswith("+tasks."))
                found[self.cells[name].recipe.parent.name] = "".join(of_pretraining)
        return found

    def grid(self, guess: Guess = _FIRST) -> list[Cell]:
        """Return the scored runs of the grid, in which each arm has its `settings`."""
        cells = expand(self._study, self._varied, self._paths)
        if not self._study.tune:
            return cells
        used = [self._given(arm_of(cell)) for cell in cells if not cell.recipe.shuffled]
        for n, winner in enumerate(self._study.tune.winners):
            if winner not in used:
                raise InputError(
                    f"tune.winners[{n}]: {arm_name(winner.strategy, winner.rate)} is not run, or "
                    "has an earlier entry. Change its rate, or remove it."
                )
        expanded: dict[str, list[Cell]] = {}
        by_arm: dict[tuple[Arm, bool], list[Cell]] = {}
        for arm, is_control in dict.fromkeys((arm_of(c), c.recipe.shuffled) for c in cells):
            settings = {} if is_control else self.settings(arm, guess)
            if repr(settings) not in expanded:
                tuned = self._study.tuned(settings)
                expanded[repr(settings)] = expand(tuned, self._varied, self._paths)
            by_arm[arm, is_control] = [
                cell
                for cell in expanded[repr(settings)]
                if (arm_of(cell), cell.recipe.shuffled) == (arm, is_control)
            ]
        return [cell for of_arm in by_arm.values() for cell in of_arm]

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of tables/tuning.csv. A key without effect on an arm has no value."""
        keys = dict.fromkeys(self._study.tune.over if self._study.tune else ())
        return [
            {"strategy": search.strategy, "rate": search.rate, **keys, **trial.settings}
            | {"value": trial.value, "chosen": trial.chosen}
            for search in self.searches.values()
            for trial in search.trials
            if search.winner
        ]

    def edges(self) -> Iterator[str]:
        """Yield a sentence for each end of a key's range at which a winner lies."""
        for key, values in self._study.tune.over.items() if self._study.tune else ():
            numbers: list[Any] = [value for value in values if type(value) in (int, float)]
            ends = {"lowest": min(numbers), "highest": max(numbers)} if len(numbers) > 1 else {}
            for end, value in ends.items():
                arms = [
                    arm_name(*arm)
                    for arm, search in self.searches.items()
                    if search.winner and search.winner.settings.get(key) == value
                ]
                if arms and value:  # No setting goes under 0.
                    yield (
                        f"At the edge: {key} = {as_text(value)}, the {end} value searched, won for "
                        f"{', '.join(arms)}. A value beyond it may be better."
                    )

    def caveats(self, cells: list[Cell]) -> Iterator[str]:
        """Yield what a reader of the winners' scores, in these `cells`, must be told."""
        study = self._study
        if not study.tune or self.undecided:
            return
        seeds = ", ".join(map(str, study.tune.seeds))
        if self.searches:
            task = tuned_task(study)
            split = dev_split(study, task)
            keys = ", ".join(study.tune.over)
            yield f"Tuned: {keys}, on {task} ({split}) with the seeds {seeds}."
            searched = {cell.recipe.store.name for cell in self.cells.values()}
            same_data = (cell.recipe for cell in cells if cell.recipe.store.name in searched)
            if any(split in recipe.settings.splits for recipe in same_data):
                yield f"The split {split} chose the winners, so it flatters their scores."
        if study.tune.winners:
            yield "The settings in tune.winners come from another study's search."
        yield from self.edges()
        arms = dict.fromkeys(
            arm_of(cell) for cell in cells if not (cell.recipe.shuffled or cell.experiment.baseline)
        )
        if untuned := [arm_name(*arm) for arm in arms if not self.settings(arm)]:
            yield f"Not tuned, as `tune` changes nothing in them: {', '.join(untuned)}."


def _as_decided(arm: Arm, trials: list[Trial], stored: list[Search]) -> Search:
    """Return an arm's search, with the values and the winner of a stored one of the same runs."""
    for search in stored:
        decided = {tuple(trial.runs): trial for trial in search.trials}
        if decided.keys() == {tuple(trial.runs) for trial in trials}:
            for trial in trials:
                trial.value = decided[tuple(trial.runs)].value
                trial.chosen = decided[tuple(trial.runs)].chosen
            break
    return Search(strategy=arm[0], rate=arm[1], trials=trials)
