"""A study as the workflow sees it: its jobs, and what each still needs."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from maskmill.data.fetch.integrity import is_cut
from maskmill.errors import InputError, suggest
from maskmill.files import read_json, write_json
from maskmill.models.api import Family
from maskmill.planning.caches import damaged_files
from maskmill.planning.config import WorkflowConfig, check_path, read_config
from maskmill.planning.datasets import DataSets
from maskmill.planning.earlier import EarlierRuns
from maskmill.planning.grid import expand, shortlister
from maskmill.planning.hardware import HardwareRequest, on_the_cluster, on_this_machine
from maskmill.planning.merging import merge
from maskmill.planning.order import queue_positions
from maskmill.planning.paths import ENTERED_FILE, RECEIPT_FILE
from maskmill.planning.planner import Cell, planner_of
from maskmill.planning.recipes import (
    AuditRecipe,
    FinetuneRecipe,
    Pretraining,
    Recipe,
    ScreenRecipe,
    StoreRecipe,
)
from maskmill.planning.record import Record
from maskmill.settings import ComputeSettings, plain
from maskmill.study.experiments import Experiment, experiments_of
from maskmill.study.loading import find_study, load_study
from maskmill.study.notebooks import Notebook, notebooks_of
from maskmill.study.schema import LoadedStudy

Run = Pretraining | FinetuneRecipe


class Plan:
    """Making one writes nothing."""

    def __init__(
        self, name: str, study: LoadedStudy, config: WorkflowConfig, tables: Any = None
    ) -> None:
        self.name, self.study, self._config = name, study, config
        self.paths, self.site, self.site_file = config.paths, config.site, config.site_file
        self.on_slurm, self.out = config.on_slurm, config.paths.results / name
        self.may_retrain = config.may_retrain
        self.data = DataSets(
            study, self.paths.data, config.mirrors, self.out / "inputs.json", tables
        )
        self.earlier = EarlierRuns(self.paths, study.record)
        merged = merge(expand(study, self.data.varied, self.paths, self.earlier))
        self.cells, self.slices = merged.cells, _slices(merged.kept_for)
        self.notes = [*merged.notes, *self.earlier.notes()]  # for the terminal and the report
        self.record = Record(study.record, self.cells, self.data)
        self.recipes: dict[Path, Recipe] = {}  # by folder; each comes after its parts
        for recipe in (*(cell.recipe for cell in self.cells), *self.data.stores.values()):
            self._add(recipe)
        self.runs: list[Run] = [r for r in self.recipes.values() if isinstance(r, Run)]
        self.incomplete = {
            folder / recipe.marker
            for folder, recipe in self.recipes.items()
            if recipe.cache_folder and damaged_files(recipe, folder)
        }
        # A shortlister is run even if the grid does not score it.
        shortlisters = (
            shortlister(study, variant, stores, task)
            for variant, stores in self.data.varied.items()
            for task in study.tasks
        )
        self._helpers = [
            c for c in shortlisters if c and self.paths.folder(c.recipe) in self.recipes
        ]
        self._experiments = {
            run.name: cell.experiment
            for cell in reversed((*self.cells, *self._helpers))
            for run in (cell.recipe, cell.recipe.parent)
        }
        self._alone = {self.paths.receipt(c.recipe): [c] for c in (*self._helpers, *self.cells)}
        self.jobs = self._groups() if study.compute.group_finetunes else self._alone
        self._joined = self._joined_parents()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], shipped_dir: Path) -> "Plan":
        """`config` is Snakemake's: the study's name or path, and where things go."""
        read, path = (
            read_config(config),
            find_study(str(config.get("study") or "demo"), shipped_dir),
        )
        check_path(path.stem, str(path))
        if path.stem in ("runs", "cache", "logs", "set-aside", "reference", "by-hand"):
            raise InputError(f"{path}: results/{path.stem} has another use. Rename the file.")
        return cls(path.stem, load_study(path, shipped_dir, read.paths.models), read)

    def freeze(self, path: Path) -> None:
        """Write what `thaw` needs to make this same plan, whatever is edited meanwhile."""
        frozen = {"name": self.name, "tables": self.data.tables}
        frozen["study"] = self.study.model_dump(mode="json")
        frozen["setting"] = TypeAdapter(WorkflowConfig).dump_python(self._config, mode="json")
        write_json(path, "manifest", frozen)

    @classmethod
    def thaw(cls, path: Path) -> "Plan":
        frozen = read_json(path, "manifest")
        known = frozen["setting"]
        known.setdefault("paths", known.pop("places", None))  # as the first release froze it
        setting = TypeAdapter(WorkflowConfig).validate_python(known)
        study = LoadedStudy.model_validate(frozen["study"])
        return cls(frozen["name"], study, setting, frozen["tables"])

    def _add(self, recipe: Recipe) -> None:
        if self.paths.folder(recipe) not in self.recipes:
            for part in recipe.parts():
                self._add(part)
            self.recipes[self.paths.folder(recipe)] = recipe

    def _groups(self) -> dict[Path, list[Cell]]:
        """By receipt: the finetunes of one parent that ask for the same hardware."""
        groups: dict[tuple[Any, ...], list[Cell]] = {}
        jobs = {}
        for cell in self.cells:
            if any(cell.recipe == helper.recipe for helper in self._helpers):  # Others wait for it.
                jobs[self.paths.receipt(cell.recipe)] = [cell]
                continue
            # With several devices, the batch size decides how many of them can be used.
            layout = cell.request.devices > 1 and cell.request.batch_size, cell.request.micro_batch
            key = self.paths.folder(cell.recipe.parent), cell.request.devices, *layout
            groups.setdefault(key, []).append(cell)
        for (parent, *_), cells in groups.items():
            names = " ".join(sorted(cell.recipe.name for cell in cells))
            jobs[parent / f"finetunes-{hashlib.sha256(names.encode()).hexdigest()[:10]}"] = cells
        return jobs

    def _joined_parents(self) -> dict[Path, Run]:
        """By receipt: the pretraining that a group's job does first, where it is its only job."""
        compute = self.study.compute
        if not (compute.group_finetunes and compute.group_pretraining) or self.on_slurm:
            return {}
        parents = {receipt: cells[0].recipe.parent for receipt, cells in self.jobs.items()}
        uses = Counter(
            p.name for p in (*parents.values(), *(h.recipe.parent for h in self._helpers))
        )
        joined: dict[Path, Run] = {}
        for receipt, parent in parents.items():
            if isinstance(parent, Pretraining) and uses[parent.name] == 1:
                requests = self.request(receipt), self.request(self.paths.receipt(parent))
                if {(d.devices, d.micro_batch) for d in requests} == {(1, requests[0].micro_batch)}:
                    joined[receipt] = parent
        return joined

    def _cells_of(self, receipt: Path) -> list[Cell]:
        return self.jobs.get(receipt) or self._alone.get(receipt, [])

    def runs_of(self, receipt: Path) -> list[Run]:
        """The runs of the job with this output, if it is a training job."""
        if cells := self._cells_of(receipt):
            first = [self._joined[receipt]] if receipt in self._joined else []
            return [*first, *{cell.recipe.name: cell.recipe for cell in cells}.values()]
        recipe = self.recipes.get(receipt.parent)
        return [recipe] if isinstance(recipe, Pretraining) and receipt.name == RECEIPT_FILE else []

    def request(self, receipt: Path) -> HardwareRequest:
        if cells := self._cells_of(receipt):
            return cells[0].request
        experiment = self._experiments[receipt.parent.name]
        return planner_of(experiment).pretraining_request(experiment.study)

    def experiment_of(self, run: Recipe) -> Experiment:
        """Return the arm that this run is for, with the settings of its variant."""
        return self._experiments[run.name]

    def compute(self, receipt: Path) -> ComputeSettings:
        wished: dict[str, Any] = asdict(self.study.compute) | {
            "loggers": self.study.compute.loggers
        }
        del wished["group_finetunes"], wished["group_pretraining"]
        wished |= self.site.model_dump(include={"keep_finetuned_weights", "hang_minutes"})
        compute = ComputeSettings(**wished)
        if self.on_slurm:
            return on_the_cluster(self.request(receipt), compute, self.site)
        return on_this_machine(self.request(receipt), compute)

    def queue_position(self, receipt: Path) -> int:
        """A job's place in the order, from 0."""
        return (
            self._queue_positions.get(self.runs_of(receipt)[0].name, 0)
            if self.runs_of(receipt)
            else 0
        )

    @cached_property
    def _queue_positions(self) -> dict[str, int]:
        return queue_positions(self.runs)

    def notebooks(self, shipped_dir: Path) -> list[Notebook]:
        study = self.study
        sets = {
            each.family.notebooks if each.arm in each.family.arms else Family.notebooks
            for each in experiments_of(study)
        }
        sets = sets or {Family.notebooks}  # It has only imported models.
        return notebooks_of(study.notebooks, study.analysis.parameters, shipped_dir, sets)

    def with_pretrain_seeds(self, seeds: tuple[int, ...]) -> "Plan":
        grid = self.study.grid.model_copy(update={"pretrain_seeds": seeds})
        study = self.study.model_copy(update={"grid": grid})
        return Plan(self.name, study, self._config, self.data.tables)

    def used(self) -> list[Recipe]:
        """The runs, and all that they read."""
        return self._reach(lambda recipe: True)

    def output(self, recipe: Recipe) -> Path:
        """The file that stands for this recipe in the DAG."""
        if recipe.cache_folder:
            return self.paths.folder(recipe) / recipe.marker
        return self.paths.receipt(recipe)

    def done(self, recipe: Recipe) -> bool:
        if recipe.cache_folder:
            return self.output(recipe).exists() and self.output(recipe) not in self.incomplete
        return recipe.name in self.record.names or self.paths.finished(recipe)

    def to_do(self) -> list[Recipe]:
        """The unfinished runs, and the unbuilt things that they need."""
        return self._reach(lambda recipe: not self.done(recipe))

    def _reach(self, wanted: Callable[[Recipe], bool]) -> list[Recipe]:
        found: dict[Path, Recipe] = {}
        waiting: list[Recipe] = list(self.runs)
        while waiting:
            recipe = waiting.pop()
            if self.paths.folder(recipe) not in found and wanted(recipe):
                found[self.paths.folder(recipe)] = recipe
                waiting += recipe.parts()
        return list(found.values())

    def model_files(self, recipe: Recipe) -> list[Path]:
        return [self.paths.models / file for file in recipe.model_files()]

    def to_fetch(self, recipe: Recipe) -> list[str]:
        """Return the files that are absent, and a model's that are cut off."""
        paths = [path for path in self.model_files(recipe) if not path.exists() or is_cut(path)]
        paths += self.data.of(recipe).to_fetch() if isinstance(recipe, StoreRecipe) else []
        return [str(path) for path in paths]

    def unprepared(self) -> list[Recipe]:
        """What is left to do, with every data set that the study declares, used or not."""
        declared = [data.store for data in self.data.sets.values() if not self.done(data.store)]
        return self.to_do() + declared

    def downloads(self) -> list[str]:
        return sorted({path for recipe in self.unprepared() for path in self.to_fetch(recipe)})

    def prepared(self) -> list[str]:
        """Every declared data set's store, and the screen that pretraining reads."""
        screens = [r for r in self.recipes.values() if isinstance(r, ScreenRecipe | AuditRecipe)]
        return [str(self.output(r)) for r in (*self.data.stores.values(), *screens)]

    def store_inputs(self, folder: Path) -> list[str]:
        """With one job, a store's rule does it all. With more, it follows theirs."""
        needed, recipe = self.needs(folder), self.recipes[folder]
        assert isinstance(recipe, StoreRecipe)
        if (jobs := self.data.of(recipe).jobs) == 1 or self.done(recipe):
            return needed
        return needed + [str(folder / f"jobs/{n}-of-{jobs}") for n in range(1, jobs + 1)]

    def needs(self, *folders: str | Path) -> list[str]:
        """The inputs of the jobs for `folders`. What is done needs nothing, so never reruns."""
        needed: list[str] = []
        for folder in map(Path, folders):
            if folder not in self.recipes:
                raise InputError(f"{folder} is not part of the study {self.name}.")
            if not self.done(recipe := self.recipes[folder]):
                parts = map(self.output, recipe.parts())
                needed += [str(path) for path in parts if not self._is_spared(path)]
                needed += self.to_fetch(recipe)
                if isinstance(recipe, Pretraining):  # A leak is told before days are spent.
                    needed += [str(self.output(audit)) for audit in self._audits]
        own = {str(self.output(self.recipes[Path(folder)])) for folder in folders}
        return [path for path in dict.fromkeys(needed) if path not in own]

    def _is_spared(self, output: Path) -> bool:
        """A finished run whose receipt is gone must not wait for GPUs to get another."""
        runs = self.runs_of(output)
        return bool(runs) and all(map(self.done, runs)) and not output.exists()

    @cached_property
    def _audits(self) -> list[AuditRecipe]:
        return [recipe for recipe in self.recipes.values() if isinstance(recipe, AuditRecipe)]

    def task_of(self, run: Recipe) -> str:
        cells = self._alone.get(self.paths.receipt(run))
        return cells[0].task if cells else "pretraining"

    def job_folders(self, receipt: str | Path) -> list[str]:
        return [str(self.paths.folder(run)) for run in self.runs_of(Path(receipt))]

    def trained_here(self, name: str | None) -> list[Cell]:
        """The cells of one slice, or of the study, that are not taken from the record."""
        listed = self.slices[name] if name else self.cells
        return [cell for cell in listed if cell.recipe.name not in self.record.names]

    def score_inputs(self, name: str | None = None) -> list[str]:
        """The receipts of one slice's runs, or of all, and any scores entered by hand."""
        cells = self.trained_here(name)
        folders = {self.paths.folder(cell.recipe) for cell in cells}
        # A group would run more than one task or one seed.
        jobs = self._alone if name and not name.startswith("configs/") else self.jobs
        receipts = [r for r, job in jobs.items() if self.paths.folder(job[0].recipe) in folders]
        joined = {self._joined[receipt].name for receipt in receipts if receipt in self._joined}
        parents = (cell.recipe.parent for cell in cells if cell.recipe.parent.name not in joined)
        receipts += dict.fromkeys(self.paths.receipt(p) for p in parents if isinstance(p, Recipe))
        entered = filter(Path.exists, (folder / ENTERED_FILE for folder in sorted(folders)))
        return [str(path) for path in (*receipts, *entered) if not self._is_spared(path)]

    @property
    def budget_file(self) -> Path:
        return self.paths.results / "logs" / self.name / "budget.json"

    def table(self, name: str | None = None) -> Path:
        """Return the file with one slice's scores, or with all."""
        return self.out / f"{name or 'scores'}.csv"

    def check_targets(self, arguments: Iterable[str]) -> None:
        for path in map(Path, arguments):
            kind = path.parent.name
            if path.parent.parent == self.out and kind in ("configs", "tasks", "seeds"):
                valid = [n.partition("/")[2] for n in self.slices if n.startswith(f"{kind}/")]
                if path.stem not in valid:
                    hint = suggest(path.stem, valid)
                    raise InputError(
                        f"{path}: the study {self.name} has no such {kind[:-1]}. {hint}"
                    )

    def compute_flags(self, receipt: str | Path) -> list[str]:
        values = asdict(compute := self.compute(Path(receipt)))
        del values["loggers"], values["keep_finetuned_weights"]
        if not self.on_slurm:
            del values["threads"]  # Snakemake says how many the job has got.
        words = [f"--{key.replace('_', '-')}={v}" for key, v in values.items() if v is not None]
        words += [f"--logger={json.dumps(plain(logger))}" for logger in compute.loggers]
        words += ["--discard-finetuned"] * (not compute.keep_finetuned_weights)
        words += [f"--budget={self.budget_file}"] if self.study.budget.gpu_hours else []
        return [*words, f"--cache={self.paths.cache}", "--wait", *["--srun"] * self.on_slurm]


def _slices(cells: list[tuple[Cell, Cell]]) -> dict[str, list[Cell]]:
    """Return the parts of a study that can be asked for alone, such as configs/uniform-0.6.

    `cells` has each arm's cell, and the one that stands for it if arms were merged.
    """
    slices: dict[str, dict[int, Cell]] = {}
    for cell, kept in cells:
        parent, seed = cell.recipe.parent, cell.recipe.seed
        names = [f"configs/{cell.config}"]
        if not cell.recipe.shuffled:
            names += [f"tasks/{cell.task}"]
            names += [] if seed is None else [f"seeds/f{seed}"]
            names += [f"seeds/p{parent.seed}"] if isinstance(parent, Pretraining) else []
        for name in names:
            slices.setdefault(name, {})[id(kept)] = kept
    return {name: list(found.values()) for name, found in slices.items()}
