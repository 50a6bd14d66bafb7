"""A study as the workflow sees it: its jobs, and what each still needs."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from maskmill.data import hub
from maskmill.data.editing.cache import EDITS_FILE
from maskmill.data.leaks import SCREEN_FILE
from maskmill.data.pmi_files import TABLE_FILE
from maskmill.data.store import FEATURES_FILE, STORE_FILE
from maskmill.data.text import TOKENIZER_FILE
from maskmill.errors import InputError, suggest
from maskmill.files import read_json, write_json, write_text
from maskmill.settings import ComputeSettings, plain
from maskmill.study.arms import VILEM_ARMS
from maskmill.study.cache import forget_if_holed
from maskmill.study.config import Setting, setting_of
from maskmill.study.datasets import WHEREABOUTS_FILE, DataSets
from maskmill.study.grid import Cell, demand_of, expand, shortlisters
from maskmill.study.hardware import Demand, on_the_cluster, on_this_machine
from maskmill.study.loading import find_study, load_study
from maskmill.study.notebooks import Notebook, notebooks_of
from maskmill.study.order import ranks
from maskmill.study.places import ENTERED_FILE, RECEIPT_FILE, RESULT_FILE
from maskmill.study.recipes import (
    AuditRecipe,
    EditsRecipe,
    FeaturesRecipe,
    PmiRecipe,
    Pretraining,
    PretrainRecipe,
    Recipe,
    ScreenRecipe,
    StatesRecipe,
    StoreRecipe,
    VilemRecipe,
    parts_of,
    write_spec,
)
from maskmill.study.record import Record
from maskmill.study.schema import LoadedStudy, Study

_BUILT = {
    StoreRecipe: STORE_FILE,
    FeaturesRecipe: FEATURES_FILE,
    StatesRecipe: FEATURES_FILE,
    EditsRecipe: EDITS_FILE,
    PmiRecipe: TABLE_FILE,
    ScreenRecipe: SCREEN_FILE,
    AuditRecipe: SCREEN_FILE,
}


class Plan:
    def __init__(self, name: str, study: LoadedStudy, setting: Setting, tables: Any = None) -> None:
        self.name, self.study, self._setting = name, study, setting
        self.places, self.site, self.site_file = setting.places, setting.site, setting.site_file
        self.on_slurm, self.out = setting.on_slurm, setting.places.results / name
        self.data = DataSets(
            study, self.places.data, setting.mirrors, self.out / "inputs.json", tables
        )
        self.cells = expand(study, self.data.varied, self.places)
        self.record = Record(study.record, self.cells, self.data)
        self.recipes: dict[Path, Recipe] = {}  # by folder; each comes after its parts
        for recipe in (*(cell.recipe for cell in self.cells), *self.data.stores.values()):
            self._add(recipe)
        self.runs = [recipe for recipe in self.recipes.values() if type(recipe) not in _BUILT]
        self.slices = _slices(self.cells)
        # A shortlister is run even if the grid does not score it.
        self._helpers = [
            replace(cell, variant=variant)
            for variant, stores in self.data.varied.items()
            for cell in shortlisters(study.variant(variant), stores).values()
            if self.places.folder(cell.recipe) in self.recipes
        ]
        self._variants = {
            run.name: cell.variant
            for cell in reversed((*self.cells, *self._helpers))
            for run in (cell.recipe, cell.recipe.parent)
        }
        self._alone = {self.places.receipt(c.recipe): [c] for c in (*self._helpers, *self.cells)}
        self.jobs = self._groups() if study.compute.group_finetunes else self._alone
        self._joined = self._joined_parents()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], shelf: Path) -> "Plan":
        """`config` is Snakemake's: the study's name or path, and where things go."""
        setting, path = setting_of(config), find_study(str(config.get("study") or "demo"), shelf)
        if path.stem in ("runs", "cache", "logs", "set-aside", "reference", "by-hand"):
            raise InputError(f"{path}: results/{path.stem} has another use. Rename the file.")
        return cls(path.stem, load_study(path, shelf), setting)

    def freeze(self, path: Path) -> None:
        """Write what `thaw` needs to make this same plan, whatever is edited meanwhile."""
        frozen = {"name": self.name, "tables": self.data.tables}
        frozen["study"] = self.study.model_dump(mode="json")
        frozen["setting"] = TypeAdapter(Setting).dump_python(self._setting, mode="json")
        write_json(path, "manifest", frozen)

    @classmethod
    def thaw(cls, path: Path) -> "Plan":
        frozen = read_json(path, "manifest")
        setting = TypeAdapter(Setting).validate_python(frozen["setting"])
        study = LoadedStudy.model_validate(frozen["study"])
        return cls(frozen["name"], study, setting, frozen["tables"])

    def _add(self, recipe: Recipe) -> None:
        if self.places.folder(recipe) not in self.recipes:
            for part in parts_of(recipe):
                self._add(part)
            self.recipes[self.places.folder(recipe)] = recipe

    def _groups(self) -> dict[Path, list[Cell]]:
        """By receipt: the finetunes of one parent that ask for the same hardware."""
        groups: dict[tuple[Any, ...], list[Cell]] = {}
        jobs = {}
        for cell in self.cells:
            if any(cell.recipe == helper.recipe for helper in self._helpers):  # Others wait for it.
                jobs[self.places.receipt(cell.recipe)] = [cell]
                continue
            # With several devices, the batch size decides how many of them can be used.
            layout = cell.demand.devices > 1 and cell.demand.batch_size, cell.demand.micro_batch
            key = self.places.folder(cell.recipe.parent), cell.demand.devices, *layout
            groups.setdefault(key, []).append(cell)
        for (parent, *_), cells in groups.items():
            names = " ".join(sorted(cell.recipe.name for cell in cells))
            jobs[parent / f"finetunes-{hashlib.sha256(names.encode()).hexdigest()[:10]}"] = cells
        return jobs

    def _joined_parents(self) -> dict[Path, Recipe]:
        """By receipt: the pretraining that a group's job does first, where it is its only job."""
        compute = self.study.compute
        if not (compute.group_finetunes and compute.group_pretraining) or self.on_slurm:
            return {}
        parents = {receipt: cells[0].recipe.parent for receipt, cells in self.jobs.items()}
        uses = Counter(
            p.name for p in (*parents.values(), *(h.recipe.parent for h in self._helpers))
        )
        joined: dict[Path, Recipe] = {}
        for receipt, parent in parents.items():
            if isinstance(parent, Recipe) and uses[parent.name] == 1:
                demands = self.demand(receipt), self.demand(self.places.receipt(parent))
                if {(d.devices, d.micro_batch) for d in demands} == {(1, demands[0].micro_batch)}:
                    joined[receipt] = parent
        return joined

    def _cells_of(self, receipt: Path) -> list[Cell]:
        return self.jobs.get(receipt) or self._alone.get(receipt, [])

    def runs_of(self, receipt: Path) -> list[Recipe]:
        """The runs of the job with this output, if it is a training job."""
        if cells := self._cells_of(receipt):
            first = [self._joined[receipt]] if receipt in self._joined else []
            return [*first, *{cell.recipe.name: cell.recipe for cell in cells}.values()]
        recipe = self.recipes.get(receipt.parent)
        return [recipe] if isinstance(recipe, Pretraining) and receipt.name == RECEIPT_FILE else []

    def demand(self, receipt: Path) -> Demand:
        if cells := self._cells_of(receipt):
            return cells[0].demand
        study = self.study.variant(self._variants.get(receipt.parent.name, ""))
        if study.vilem and isinstance(self.recipes.get(receipt.parent), VilemRecipe):
            return demand_of(study, "vilem.pretrain", study.vilem.pretrain)
        return demand_of(study, "pretrain", study.pretrain)

    def study_of(self, run: Recipe) -> Study:
        """The study as this run's variant has it."""
        return self.study.variant(self._variants[run.name])

    def compute(self, receipt: Path) -> ComputeSettings:
        wished: dict[str, Any] = asdict(self.study.compute) | {
            "loggers": self.study.compute.loggers
        }
        del wished["group_finetunes"], wished["group_pretraining"]
        compute = ComputeSettings(**wished, keep_finetuned_weights=self.site.keep_finetuned_weights)
        if self.on_slurm:
            return on_the_cluster(self.demand(receipt), compute, self.site)
        return on_this_machine(self.demand(receipt), compute)

    def rank(self, receipt: Path) -> int:
        """A job's place in the order, from 0."""
        return self._ranks.get(self.runs_of(receipt)[0].name, 0) if self.runs_of(receipt) else 0

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return ranks(self.runs)

    def notebooks(self, shelf: Path) -> list[Notebook]:
        study = self.study
        of_vilem = any(arm in VILEM_ARMS for arm in study.grid.arms)
        return notebooks_of(study.notebooks, study.analysis.model_dump(), shelf, of_vilem)

    def used(self) -> list[Recipe]:
        """The runs, and all that they read."""
        return self._reach(lambda recipe: True)

    def output(self, recipe: Recipe) -> Path:
        """The file that stands for this recipe in the DAG."""
        if type(recipe) in _BUILT:
            return self.places.folder(recipe) / _BUILT[type(recipe)]
        return self.places.receipt(recipe)

    def done(self, recipe: Recipe) -> bool:
        if type(recipe) in _BUILT:
            return self.output(recipe).exists()
        return recipe.name in self.record.names or self.places.finished(recipe)

    def to_do(self) -> list[Recipe]:
        """The unfinished runs, and the unbuilt things that they need."""
        return self._reach(lambda recipe: not self.done(recipe))

    def _reach(self, wanted: Callable[[Recipe], bool]) -> list[Recipe]:
        found: dict[Path, Recipe] = {}
        waiting = list(self.runs)
        while waiting:
            recipe = waiting.pop()
            if self.places.folder(recipe) not in found and wanted(recipe):
                found[self.places.folder(recipe)] = recipe
                waiting += parts_of(recipe)
        return list(found.values())

    def model_files(self, recipe: Recipe) -> list[Path]:
        names: list[str | None] = []
        files: tuple[str, ...] = hub.NETWORK_FILES
        if isinstance(recipe, StoreRecipe) and recipe.text.tokenizer != "scenes":
            return [self.places.models / recipe.text.tokenizer / TOKENIZER_FILE]
        if isinstance(recipe, FeaturesRecipe):
            names = [recipe.backbone.name]
        elif isinstance(recipe, StatesRecipe):
            names = [recipe.image.init]
        elif isinstance(recipe, EditsRecipe):
            names, files = [recipe.editor], (*files, hub.VOCABULARY_FILE)
        elif isinstance(recipe, PretrainRecipe):
            names = [recipe.model.init]
        elif isinstance(recipe, VilemRecipe):
            names = [recipe.model.image.init, recipe.model.text.init]
        return [self.places.models / name / file for name in names if name for file in files]

    def to_fetch(self, recipe: Recipe) -> list[str]:
        """Only what is absent: a file that Snakemake is told of, it may delete and fetch again."""
        paths = [path for path in self.model_files(recipe) if not path.exists()]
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
                needed += [str(self.output(part)) for part in parts_of(recipe)]
                needed += self.to_fetch(recipe)
                if isinstance(recipe, Pretraining):  # A leak is told before days are spent.
                    needed += [str(self.output(audit)) for audit in self._audits]
        own = {str(self.output(self.recipes[Path(folder)])) for folder in folders}
        return [path for path in dict.fromkeys(needed) if path not in own]

    @cached_property
    def _audits(self) -> list[AuditRecipe]:
        return [recipe for recipe in self.recipes.values() if isinstance(recipe, AuditRecipe)]

    def task_of(self, run: Recipe) -> str:
        cells = self._alone.get(self.places.receipt(run))
        return cells[0].task if cells else "pretraining"

    def job_folders(self, receipt: str | Path) -> list[str]:
        return [str(self.places.folder(run)) for run in self.runs_of(Path(receipt))]

    def _trained_here(self, name: str | None) -> list[Cell]:
        """The cells of one slice, or of the study, that are not taken from the record."""
        listed = self.slices[name] if name else self.cells
        return [cell for cell in listed if cell.recipe.name not in self.record.names]

    def score_inputs(self, name: str | None = None) -> list[str]:
        """The receipts of one slice's runs, or of all, and any scores entered by hand."""
        cells = self._trained_here(name)
        folders = {self.places.folder(cell.recipe) for cell in cells}
        # A group would run more than one task or one seed.
        jobs = self._alone if name and not name.startswith("configs/") else self.jobs
        receipts = [r for r, job in jobs.items() if self.places.folder(job[0].recipe) in folders]
        joined = {self._joined[receipt].name for receipt in receipts if receipt in self._joined}
        parents = (cell.recipe.parent for cell in cells if cell.recipe.parent.name not in joined)
        receipts += dict.fromkeys(self.places.receipt(p) for p in parents if isinstance(p, Recipe))
        optional = [*(f / ENTERED_FILE for f in sorted(folders)), self._outdated_file(name)]
        return [str(path) for path in (*receipts, *filter(Path.exists, optional))]

    def _table(self, name: str | None) -> Path:
        return self.out / f"{name or 'scores'}.csv"

    def _outdated_file(self, name: str | None) -> Path:
        return self._table(name).with_name(f".{self._table(name).stem}.outdated")

    def _mark_outdated(self) -> None:
        """Give a table of scores a changed input if one of its runs is gone, or was done again.

        Snakemake would see neither: it misses no receipt of a table that exists, and takes a new
        empty file for the old one.
        """

        @cache  # A run is in several tables.
        def finished(folder: Path) -> float:
            result = folder / RESULT_FILE
            return result.stat().st_mtime_ns if result.exists() else math.inf

        for name in (name for name in (None, *self.slices) if self._table(name).exists()):
            made = self._table(name).stat().st_mtime_ns
            folders = (self.places.folder(cell.recipe) for cell in self._trained_here(name))
            if all(finished(folder) <= made for folder in folders):
                self._outdated_file(name).unlink(missing_ok=True)
            else:
                write_text(self._outdated_file(name), str(made))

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
        return [*words, f"--cache={self.places.cache}", "--wait", *["--srun"] * self.on_slurm]

    def refresh(self) -> None:
        """Bring the files that decide what reruns in line with the run folders and the cache."""
        self.data.remember()
        for recipe in (recipe for recipe in self.recipes.values() if type(recipe) in _BUILT):
            forget_if_holed(recipe, self.output(recipe))
        # A receipt must not outlive its run. A finished run must not wait for GPUs to get one.
        for receipt in {*self.jobs, *map(self.places.receipt, self.runs)}:
            if not all(map(self.done, self.runs_of(receipt))):
                receipt.unlink(missing_ok=True)
            elif not receipt.exists() and receipt.parent.exists():
                receipt.touch()
        self._mark_outdated()

    def write_specs(self) -> None:
        built = [r for r in self.recipes.values() if type(r) in _BUILT and not self.done(r)]
        for recipe in self.to_do() + built:
            write_spec(self.places.folder(recipe), recipe)
            if isinstance(recipe, StoreRecipe):
                self.data.of(recipe).write_whereabouts(self.places.folder(recipe))
            elif isinstance(recipe, PretrainRecipe) and recipe.code:
                module = {"paths": {"module": self.study.own[recipe.strategy].file}}
                write_json(self.places.folder(recipe) / WHEREABOUTS_FILE, "manifest", module)


def _slices(cells: list[Cell]) -> dict[str, list[Cell]]:
    """The parts of a study that can be asked for alone, such as configs/uniform-0.6."""
    slices: dict[str, list[Cell]] = {}
    for cell in cells:
        parent, seed = cell.recipe.parent, cell.recipe.seed
        names = [f"configs/{cell.config}"]
        if not cell.recipe.shuffled:
            names += [f"tasks/{cell.task}", *[f"seeds/f{seed}"] * (seed is not None)]
            names += [f"seeds/p{parent.seed}"] if isinstance(parent, Pretraining) else []
        for name in names:
            slices.setdefault(name, []).append(cell)
    return slices
