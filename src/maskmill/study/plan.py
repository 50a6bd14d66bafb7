"""A study as the workflow sees it: its jobs, what each still needs, and its manifests."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from maskmill.data import hub
from maskmill.data.corpus import FEATURES_FILE
from maskmill.data.leaks import SCREEN_FILE
from maskmill.data.pmi_files import TABLE_FILE
from maskmill.data.store import STORE_FILE
from maskmill.errors import InputError, suggest
from maskmill.files import write_json
from maskmill.settings import plain
from maskmill.study.datasets import DataSets
from maskmill.study.grid import Cell, expand
from maskmill.study.loading import find_study, load_study
from maskmill.study.places import ENTERED_FILE, Places
from maskmill.study.recipes import (
    AuditRecipe,
    FeaturesRecipe,
    FinetuneRecipe,
    PmiRecipe,
    PretrainRecipe,
    Recipe,
    ScreenRecipe,
    StoreRecipe,
    features_of,
    write_spec,
)
from maskmill.study.schema import Study

_CONFIG_KEYS = ("study", "data", "results", "cache", "mirrors", "img2dataset")
_BUILT = {
    StoreRecipe: STORE_FILE,
    FeaturesRecipe: FEATURES_FILE,
    PmiRecipe: TABLE_FILE,
    ScreenRecipe: SCREEN_FILE,
    AuditRecipe: SCREEN_FILE,
}


def parts_of(recipe: Recipe) -> list[Recipe]:
    """The recipes whose results this one reads."""
    parts: list[Any] = []
    match recipe:
        case FinetuneRecipe():
            parts = [recipe.parent, recipe.store, features_of(recipe.store, recipe.images)]
            parts += [recipe.audit]
        case PretrainRecipe():
            features = [features_of(store, recipe.images) for store in recipe.stores]
            parts = [*recipe.stores, *features, recipe.pmi, recipe.screen]
        case ScreenRecipe():
            parts = [*recipe.stores, *recipe.held_out]
        case AuditRecipe():
            parts = [recipe.screen, *recipe.screen.stores, recipe.store]
        case PmiRecipe():
            parts = [*recipe.stores]
        case FeaturesRecipe():
            parts = [recipe.store]
    return [part for part in parts if isinstance(part, Recipe)]


class Plan:
    def __init__(self, name: str, study: Study, places: Places, mirrors: Any = None) -> None:
        self.name, self.study, self.places = name, study, places
        self.out = places.results / name
        self.data = DataSets(study, places.data, mirrors, memory=self.out / "inputs.json")
        self.cells = expand(study, self.data.stores, places)
        self.recipes: dict[Path, Recipe] = {}  # by folder; each comes after its parts
        self.configs: dict[str, list[Cell]] = {}
        for cell in self.cells:
            self._add(cell.recipe)
            self.configs.setdefault(cell.recipe.parent.config, []).append(cell)
        for store in self.data.stores.values():
            self._add(store)
        self.jobs = self._finetune_jobs()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], shelf: Path) -> "Plan":
        """`config` is Snakemake's: the study's name or path, and where things go."""
        for key, value in config.items():
            if key not in _CONFIG_KEYS:
                raise InputError(f"--config {key}: unknown key. {suggest(key, _CONFIG_KEYS)}")
            if key != "mirrors" and re.search("[{}]", str(value)):
                raise InputError(f"--config {key}: Snakemake cannot use a path with braces in it.")
        folders = {k: str(config[k]) for k in ("data", "results", "cache") if config.get(k)}
        path = find_study(str(config.get("study") or "demo"), shelf)
        if path.stem in ("runs", "cache", "logs"):
            raise InputError(f"{path}: results/{path.stem} has another use. Rename the file.")
        return cls(path.stem, load_study(path, shelf), Places.of(**folders), config.get("mirrors"))

    def _add(self, recipe: Recipe) -> None:
        if self.places.folder(recipe) not in self.recipes:
            for part in parts_of(recipe):
                self._add(part)
            self.recipes[self.places.folder(recipe)] = recipe

    def _finetune_jobs(self) -> dict[Path, list[Cell]]:
        """By receipt. A job is one run, or with `group_finetunes` all those of one parent."""
        if not self.study.compute.group_finetunes:
            return {self.places.receipt(cell.recipe): [cell] for cell in self.cells}
        groups: dict[tuple[Path, int | None], list[Cell]] = {}
        for cell in self.cells:
            key = self.places.folder(cell.recipe.parent), cell.micro_batch
            groups.setdefault(key, []).append(cell)
        jobs = {}
        for (parent, _), cells in groups.items():
            names = " ".join(sorted(cell.recipe.name for cell in cells))
            jobs[parent / f"finetunes-{hashlib.sha256(names.encode()).hexdigest()[:10]}"] = cells
        return jobs

    @property
    def runs(self) -> list[Recipe]:
        return [recipe for recipe in self.recipes.values() if type(recipe) not in _BUILT]

    def output(self, recipe: Recipe) -> Path:
        """The file that stands for this recipe in the DAG."""
        if type(recipe) in _BUILT:
            return self.places.folder(recipe) / _BUILT[type(recipe)]
        return self.places.receipt(recipe)

    def done(self, recipe: Recipe) -> bool:
        if type(recipe) in _BUILT:
            return self.output(recipe).exists()
        return self.places.finished(recipe)

    def to_do(self) -> list[Recipe]:
        """The unfinished runs, and the unbuilt things that they need."""
        found: dict[Path, Recipe] = {}
        waiting = self.runs
        while waiting:
            recipe = waiting.pop()
            if self.places.folder(recipe) not in found and not self.done(recipe):
                found[self.places.folder(recipe)] = recipe
                waiting += parts_of(recipe)
        return list(found.values())

    def model_files(self, recipe: Recipe) -> list[Path]:
        name, files = None, hub.NETWORK_FILES
        if isinstance(recipe, StoreRecipe) and recipe.text.tokenizer != "scenes":
            return [self.places.models / recipe.text.tokenizer / hub.TOKENIZER_FILE]
        if isinstance(recipe, FeaturesRecipe):
            name = recipe.backbone.name
        elif isinstance(recipe, PretrainRecipe):
            name = recipe.model.init
        return [self.places.models / name / file for file in files] if name else []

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
                if isinstance(recipe, PretrainRecipe):  # A leak is told before days are spent.
                    needed += [str(self.output(audit)) for audit in self._audits]
        return list(dict.fromkeys(needed))

    @cached_property
    def _audits(self) -> list[AuditRecipe]:
        return [recipe for recipe in self.recipes.values() if isinstance(recipe, AuditRecipe)]

    def job_folders(self, receipt: str | Path) -> list[str]:
        folders = [self.places.folder(cell.recipe) for cell in self.jobs[Path(receipt)]]
        return [str(folder) for folder in dict.fromkeys(folders)]

    def score_inputs(self, config: str | None = None) -> list[str]:
        """The receipts of one config's runs, or of all, and any scores entered by hand."""
        cells = self.configs[config] if config else self.cells
        folders = {self.places.folder(cell.recipe) for cell in cells}
        receipts = [
            r for r, job in self.jobs.items() if self.places.folder(job[0].recipe) in folders
        ]
        parents = (cell.recipe.parent for cell in cells)
        receipts += dict.fromkeys(self.places.receipt(p) for p in parents if isinstance(p, Recipe))
        entered = [f / ENTERED_FILE for f in sorted(folders) if (f / ENTERED_FILE).exists()]
        return [str(path) for path in (*receipts, *entered)]

    def check_targets(self, arguments: Iterable[str]) -> None:
        for path in map(Path, arguments):
            if path.parent == self.out / "configs" and path.stem not in self.configs:
                hint = suggest(path.stem, self.configs)
                raise InputError(f"{path}: the study {self.name} has no such config. {hint}")

    def compute_flags(self, receipt: str | None = None) -> list[str]:
        compute = self.study.compute
        job = self.jobs.get(Path(receipt)) if receipt else None
        values = {
            "cache": self.places.cache,
            "devices": compute.devices,
            "workers": compute.workers,
            "micro-batch": job[0].micro_batch if job else compute.micro_batch,
            "accelerator": compute.accelerator,
            "precision": compute.precision,
            "checkpoint-minutes": compute.checkpoint_minutes,
        }
        words = [w for key, v in values.items() if v is not None for w in (f"--{key}", str(v))]
        words += [w for logger in compute.loggers for w in ("--logger", json.dumps(plain(logger)))]
        return words

    def refresh(self) -> None:
        """Bring the files that decide what reruns in line with the study and the run folders."""
        write_json(self.out / "study.json", "manifest", self._manifest(self.cells))
        self.data.remember()
        write_json(self.out / "data.json", "manifest", self._data_manifest())
        for config, cells in self.configs.items():
            manifest = {"runs": self._manifest(cells)["runs"]}
            write_json(self.out / "configs" / f".{config}.json", "manifest", manifest)
        # A receipt must not outlive its run, as when someone removes a run to redo it.
        for receipt, cells in self.jobs.items():
            if not all(self.done(cell.recipe) for cell in cells):
                receipt.unlink(missing_ok=True)
        for recipe in self.runs:
            if not self.done(recipe):
                self.places.receipt(recipe).unlink(missing_ok=True)

    def write_specs(self) -> None:
        built = [r for r in self.recipes.values() if type(r) in _BUILT and not self.done(r)]
        for recipe in self.to_do() + built:
            write_spec(self.places.folder(recipe), recipe)
            if isinstance(recipe, StoreRecipe):
                self.data.of(recipe).write_whereabouts(self.places.folder(recipe))

    def _data_manifest(self) -> dict[str, Any]:
        def place(recipe: Recipe) -> str:
            return os.path.relpath(self.places.folder(recipe), self.out)

        sets = {n: {"source": s.label, "store": place(s)} for n, s in self.data.stores.items()}
        screens = [place(r) for r in self.recipes.values() if isinstance(r, ScreenRecipe)]
        return {"datasets": sets, "screen": next(iter(screens), None)}

    def _manifest(self, cells: list[Cell]) -> dict[str, Any]:
        runs = []
        for cell in cells:
            recipe, parent = cell.recipe, cell.recipe.parent
            ours = parent if isinstance(parent, PretrainRecipe) else None
            runs.append(
                {
                    "strategy": ours.arm if ours else parent.name,
                    "rate": ours.rate if ours else None,
                    "pretrain_seed": ours.seed if ours else None,
                    "finetune_seed": recipe.seed,
                    "task": cell.task,
                    "run": recipe.name,
                    "pretrain_run": parent.name,
                    "control": recipe.shuffled,
                }
            )
        title = self.study.title or self.name
        return {"name": self.name, "title": title, "caveats": _caveats(self), "runs": runs}


def _caveats(plan: Plan) -> list[str]:
    """What a reader of this study's numbers must be told. Worked out, so never out of date."""
    study, caveats = plan.study, [plan.study.note] if plan.study.note else []
    if any(cell.recipe.store.source.generated for cell in plan.cells):
        caveats.append(
            "Generated scenes: these scores test the pipeline and say nothing about the papers."
        )
    if backbone := study.images.backbone:
        caveats.append(
            f"Frozen backbone: the {backbone.grid} x {backbone.grid} feature grid of "
            f"{backbone.name} stands in for image patches, unlike in the paper's ViLT."
        )
    for name, task in study.tasks.items():
        if task.captions_per_image:
            caveats.append(
                f"The task {name} scores only {task.captions_per_image} of each image's captions."
            )
    return caveats
