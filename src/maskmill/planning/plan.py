"""The plan of a study: its jobs, and what each of them still needs.

A job is identified by its receipt, the file that Snakemake knows as its output.
"""

import hashlib
import json
import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from maskmill.core.errors import InputError, suggest
from maskmill.core.files import WORKFLOW_FOLDER, read_json, write_json
from maskmill.core.settings import ComputeSettings, plain
from maskmill.data.fetch.integrity import is_cut
from maskmill.planning.config import WorkflowConfig, check_path, read_config
from maskmill.planning.decisions import ROUNDS_FILE, Decisions
from maskmill.planning.order import queue_positions
from maskmill.planning.record import Record
from maskmill.planning.rounds import Rounds, config_of
from maskmill.study.experiments import Experiment
from maskmill.study.hardware import HardwareRequest, on_the_cluster, on_this_machine, usable_cpus
from maskmill.study.loading import find_study, load_study
from maskmill.study.notebooks import Notebook, notebooks_of
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import AuditRecipe, ScreenRecipe, StoreRecipe, damaged_files
from maskmill.study.recipes.datasets import DataSets
from maskmill.study.recipes.grid import shortlister
from maskmill.study.recipes.paths import ENTERED_FILE, RECEIPT_FILE, STOP_FILE
from maskmill.study.recipes.planner import Cell, request_of
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.schema import LoadedStudy

Run = Pretraining | FinetuneRecipe
_MOST_SEEDS_IN_A_JOB = 8


class Plan:
    """A study, expanded into recipes and jobs. Making a plan writes nothing.

    out: the study's own folder in the results.
    cells: the scored runs that are due so far, given its `rounds`. `slices` has the subsets that
        can be asked for alone. The runs of an undecided search are in `searching` instead.
    recipes: by folder, everything that is run or built. Each comes after the recipes it reads.
    runs: the pretraining and finetuning runs among those.
    stopped: the names of the runs that `maskmill stop` had taken out when the plan was made, and
        of those that need them. They are in no job, and in no table.
    incomplete: the completion markers of cache folders with missing or truncated files.
    jobs: by receipt, the cells of each finetuning or scoring job.
    notes: remarks for the terminal and the report.
    """

    def __init__(
        self,
        name: str,
        study: LoadedStudy,
        config: WorkflowConfig,
        tables: Any = None,
        decisions: Decisions | None = None,
        supposed: list[Cell] | None = None,
        stopped: Iterable[str] | None = None,
    ) -> None:
        self.name = name
        self.file = config.study_file
        self.shipped_dir = config.shipped_dir
        self.study = study
        self._config = config
        self.paths = config.paths
        self.site = config.site
        self.site_file = config.site_file
        self.on_slurm = config.on_slurm
        self.out = config.paths.results / name
        self.data = DataSets(study, self.paths, config.mirrors, self.out / "inputs.json", tables)

        self.rounds_file = self.out / ROUNDS_FILE
        self.recorded_rounds = Path(study.record, f"rounds/{name}.json") if study.record else None
        decisions = decisions or Decisions.read(self.rounds_file, self.recorded_rounds)
        self.rounds = Rounds(study, self.data.varied, self.paths, decisions)
        grid = self.rounds.grid
        tuning = self.rounds.tuning
        self.is_searching = bool(tuning.undecided)

        def due(cells: list[Cell]) -> list[Cell]:
            return [] if self.is_searching else list(filter(self.rounds.is_reached, cells))

        self.cells = supposed or due(grid.cells)
        self.slices = {name: due(cells) for name, cells in _slices(grid.kept_for).items()}
        self.notes = [*study.notes, *grid.notes]
        self.record = Record(study.record, self.cells, self.data, self.paths)
        trials = [trial for search in tuning.undecided for trial in search.trials]
        self.searching = [tuning.cells[name] for trial in trials for name in trial.runs]
        # What is left of a decided search is kept, and what is gone of it is not trained again.
        searched = [
            cell
            for cell in tuning.cells.values()
            if self.paths.finished(cell.recipe) and self.paths.finished(cell.recipe.parent)
        ]
        all_cells = [*self.searching, *self.cells, *searched]

        self.recipes: dict[Path, Recipe] = {}
        for recipe in (*(cell.recipe for cell in all_cells), *self.data.stores.values()):
            self._add(recipe)
        self.runs: list[Run] = [run for run in self.recipes.values() if isinstance(run, Run)]
        if stopped is None:
            unrecorded = (run for run in self.runs if run.name not in self.record.names)
            stopped = (run.name for run in unrecorded if self.paths.stopped(run))
        self.stopped = set(stopped)
        judged = (cell for cell in self.cells if not cell.recipe.shuffled)
        self.rounds.held_up = {
            config_of(each) for each in judged if each.recipe.name in self.stopped
        }
        self.incomplete = {
            folder / recipe.marker
            for folder, recipe in self.recipes.items()
            if recipe.cache_folder and damaged_files(recipe, folder)
        }

        # A shortlister is run even if the grid does not score it.
        reranking = {id(c.experiment.study): c.experiment for c in all_cells if c.recipe.rerank}
        shortlisters = (
            shortlister(arm.loaded, arm.variant, self.data.varied[arm.variant], task)
            for arm in reranking.values()
            for task in study.tasks
        )
        self._shortlisters = [
            cell for cell in shortlisters if cell and self.paths.folder(cell.recipe) in self.recipes
        ]
        # The order is reversed so that the first arm which uses a run is the one that is kept.
        self._experiments = {
            run.name: cell.experiment
            for cell in reversed((*all_cells, *self._shortlisters))
            for run in (cell.recipe, cell.recipe.parent)
        }
        self._single_jobs = {
            self.paths.receipt(cell.recipe): [cell] for cell in (*self._shortlisters, *all_cells)
        }
        self.jobs = self._grouped_jobs() if study.compute.group_finetunes else self._single_jobs
        self._joined_pretraining = self._find_joined_pretraining()
        self._join_seeds()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], shipped_dir: Path) -> "Plan":
        """Plan the study that Snakemake's `config` names, by its path or in `shipped_dir`."""
        workflow_config = read_config(config)
        path = find_study(str(config.get("study") or "quickstart"), shipped_dir)
        check_path(path.stem, str(path))
        if path.stem in ("runs", "cache", "logs", "set-aside", "reference", "by-hand"):
            raise InputError(f"{path}: results/{path.stem} has another use. Rename the file.")
        study = load_study(path, shipped_dir, workflow_config.paths.models)
        located = replace(workflow_config, study_file=path.absolute(), shipped_dir=shipped_dir)
        return cls(path.stem, study, located)

    def freeze(self, path: Path) -> None:
        """Write what `thaw` needs to make this same plan, whatever is edited meanwhile."""
        frozen = {
            "name": self.name,
            "tables": self.data.tables,
            "decisions": self.rounds.decisions.model_dump(mode="json"),
            "stopped": sorted(self.stopped),
            "study": self.study.model_dump(mode="json"),
            "setting": TypeAdapter(WorkflowConfig).dump_python(self._config, mode="json"),
        }
        write_json(path, "manifest", frozen)

    @classmethod
    def thaw(cls, path: Path) -> "Plan":
        """Make the plan that `freeze` wrote to `path`."""
        frozen = read_json(path, "manifest")
        config = TypeAdapter(WorkflowConfig).validate_python(frozen["setting"])
        study = LoadedStudy.model_validate(frozen["study"])
        decisions = Decisions.model_validate(frozen.get("decisions", {}))
        stopped = frozen.get("stopped", ())
        return cls(frozen["name"], study, config, frozen["tables"], decisions, stopped=stopped)

    def again(self, supposed: list[Cell] | None = None) -> "Plan":
        """Plan the same study after its newest decisions, or with the `supposed` cells."""
        decisions = self.rounds.decisions
        return Plan(self.name, self.study, self._config, self.data.tables, decisions, supposed)

    def _add(self, recipe: Recipe) -> None:
        if self.paths.folder(recipe) not in self.recipes:
            for part in recipe.parts():
                self._add(part)
            self.recipes[self.paths.folder(recipe)] = recipe

    def unstopped(self, cells: Iterable[Cell]) -> list[Cell]:
        return [cell for cell in cells if cell.recipe.name not in self.stopped]

    def stop_notice(self) -> str:
        """Say which runs the user has stopped, and how to bring them back. With none, return ""."""
        folders = (self.paths.folder(run) for run in self.runs if run.name in self.stopped)
        return " ".join(
            f"{folder.name} was stopped, and is left out until you type `maskmill resume "
            f"{shlex.quote(str(folder))}`."
            for folder in folders
            if (folder / STOP_FILE).exists()
        )

    def _grouped_jobs(self) -> dict[Path, list[Cell]]:
        """Put the finetunes of one parent that ask for the same hardware into one job."""
        groups: dict[tuple[Any, ...], list[Cell]] = {}
        jobs = {}
        for cell in self.unstopped((*self.searching, *self.cells)):
            # Other runs wait for a shortlister, and a baseline has no folder for a group's receipt.
            is_shortlister = any(cell.recipe == each.recipe for each in self._shortlisters)
            if is_shortlister or cell.experiment.baseline:
                jobs[self.paths.receipt(cell.recipe)] = [cell]
                continue
            # With several devices, the batch size decides how many of them can be used.
            request = cell.request
            batch_size = request.batch_size if request.devices > 1 else None
            parent = self.paths.folder(cell.recipe.parent)
            key = (parent, request.devices, batch_size, request.micro_batch)
            groups.setdefault(key, []).append(cell)
        return jobs | {self._group_receipt(cells): cells for cells in groups.values()}

    def _group_receipt(self, cells: list[Cell]) -> Path:
        names = " ".join(sorted(cell.recipe.name for cell in cells))
        digest = hashlib.sha256(names.encode()).hexdigest()[:10]
        return self.paths.folder(cells[0].recipe.parent) / f"finetunes-{digest}"

    def _find_joined_pretraining(self) -> dict[str, Run]:
        """Return, by name, the pretraining runs that their jobs of grouped finetunes do first.

        A run is joined to a job only if no other job needs it, and both take one device alike.
        """
        compute = self.study.compute
        if not (compute.group_finetunes and compute.group_pretraining) or self.on_slurm:
            return {}
        parents = {receipt: cells[0].recipe.parent for receipt, cells in self.jobs.items()}
        uses = Counter(parent.name for parent in parents.values())
        uses.update(cell.recipe.parent.name for cell in self._shortlisters)
        joined: dict[str, Run] = {}
        for receipt, parent in parents.items():
            if isinstance(parent, Pretraining) and uses[parent.name] == 1:
                finetuning = self.request(receipt)
                pretraining = self.request(self.paths.receipt(parent))
                on_one_device = finetuning.devices == pretraining.devices == 1
                if on_one_device and finetuning.micro_batch == pretraining.micro_batch:
                    joined[parent.name] = parent
        return joined

    def _join_seeds(self) -> None:
        """Let one job do several seeds of a config, as long as there is a job for every core.

        Starting a process takes most of the time that a small run spends outside its steps.
        """
        by_config: dict[str, list[Path]] = {}
        for receipt, (first, *_) in self.jobs.items():
            parent = first.recipe.parent.name
            if parent in self._joined_pretraining and parent not in self.record.names:
                by_config.setdefault(first.config, []).append(receipt)
        at_once = max(1, usable_cpus() // self.study.compute.threads)
        size = min(_MOST_SEEDS_IN_A_JOB, sum(map(len, by_config.values())) // at_once)
        for receipts in by_config.values() if size > 1 else ():
            count = math.ceil(len(receipts) / size)
            for start in range(count):  # Seeds are dealt in turn, so added ones go to every job.
                cells = [cell for each in receipts[start::count] for cell in self.jobs.pop(each)]
                self.jobs[self._group_receipt(cells)] = cells

    def _cells_of(self, receipt: Path) -> list[Cell]:
        return self.jobs.get(receipt) or self._single_jobs.get(receipt, [])

    def receipt_of(self, wildcards: Any) -> Path:
        """Return the output of the training job with these wildcards."""
        job = wildcards.get("job")
        folder = self.paths.runs / wildcards.get("name", "")
        return folder / (f"finetunes-{job}" if job else RECEIPT_FILE)

    def runs_of(self, receipt: Path) -> list[Run]:
        """Return the runs of the job with this output, in order, or [] if it trains nothing."""
        if cells := self._cells_of(receipt):
            joined = self._joined_pretraining if receipt in self.jobs else {}
            runs = ((joined.get(cell.recipe.parent.name), cell.recipe) for cell in cells)
            return list({run.name: run for pair in runs for run in pair if run}.values())
        recipe = self.recipes.get(receipt.parent)
        return [recipe] if isinstance(recipe, Pretraining) and receipt.name == RECEIPT_FILE else []

    def request(self, receipt: Path) -> HardwareRequest:
        """Return the hardware that the study asks for the job with this output."""
        if cells := self._cells_of(receipt):
            return cells[0].request
        return request_of(self._experiments[receipt.parent.name])

    def variant_of(self, run: Run) -> str:
        """Return what sets a run apart from its plain arm's, which its name hides in a hash."""
        tried = self.rounds.tuning.tried.get(run.name, "")
        return (self.experiment_of(run).variant + tried).removeprefix("+")

    def experiment_of(self, run: Recipe) -> Experiment:
        """Return the arm that this run is for, with the settings of its variant."""
        return self._experiments[run.name]

    def compute(self, receipt: Path) -> ComputeSettings:
        """Return the hardware that the job gets, on this machine or on the cluster."""
        settings = asdict(self.study.compute)
        settings["loggers"] = self.study.compute.loggers  # `asdict` turns them into dictionaries.
        del settings["group_finetunes"], settings["group_pretraining"]
        settings |= self.site.model_dump(include={"keep_finetuned_weights", "hang_minutes"})
        if settings["runs_per_gpu"] == "auto":
            settings["runs_per_gpu"] = None
        compute = ComputeSettings(**settings)
        if self.on_slurm:
            return on_the_cluster(self.request(receipt), compute, self.site)
        return on_this_machine(self.request(receipt), compute)

    def queue_position(self, receipt: Path) -> int:
        """Return the job's position in the queue, from 0. Lower positions run first."""
        runs = self.runs_of(receipt)
        return self._queue_positions.get(runs[0].name, 0) if runs else 0

    @cached_property
    def _queue_positions(self) -> dict[str, int]:
        return queue_positions(self.runs)

    def notebooks(self, shipped_dir: Path) -> list[Notebook]:
        """Return the notebooks that analyse this study, in the report's order."""
        study = self.study
        cells = self.unstopped(self.cells) if self.stopped else self.rounds.grid.cells
        configs = {config_of(cell) for cell in cells if not cell.recipe.shuffled}
        parameters = study.analysis.parameters
        is_tuned = bool(self.rounds.tuning.searches)
        return notebooks_of(study.notebooks, parameters, shipped_dir, configs, is_tuned=is_tuned)

    def with_pretrain_seeds(self, seeds: tuple[int, ...]) -> "Plan":
        """Return the plan of the same study with other pretraining seeds."""
        grid = self.study.grid.model_copy(update={"pretrain_seeds": seeds})
        study = self.study.model_copy(update={"grid": grid})
        plan = Plan(self.name, study, self._config, self.data.tables)
        return plan.again(plan.rounds.grid.cells) if plan.is_searching else plan

    def used(self) -> list[Recipe]:
        """Return the runs, and every recipe that they read, directly or not."""
        return self._reachable(lambda recipe: True)

    def output(self, recipe: Recipe) -> Path:
        """Return the file that stands for this recipe in Snakemake's DAG."""
        if recipe.cache_folder:
            return self.paths.folder(recipe) / recipe.marker
        return self.paths.receipt(recipe)

    def done(self, recipe: Recipe) -> bool:
        """Return whether a cache folder is complete, or a run is finished or recorded.

        In a search, a run that has diverged is done too: it has lost.
        """
        if recipe.cache_folder:
            return self.output(recipe).exists() and self.output(recipe) not in self.incomplete
        if self.is_searching and self.paths.diverged(recipe):
            return True
        return recipe.name in self.record.names or self.paths.finished(recipe)

    def to_do(self) -> list[Recipe]:
        """Return the unfinished runs, and the unbuilt cache folders that they need."""
        return self._reachable(lambda recipe: not self.done(recipe))

    def _reachable(self, wanted: Callable[[Recipe], bool]) -> list[Recipe]:
        """Walk from the runs to the recipes that they read, stopping at any not `wanted`."""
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
        """Return the files to download for a recipe: absent ones, and truncated model files."""
        paths = [path for path in self.model_files(recipe) if not path.exists() or is_cut(path)]
        if isinstance(recipe, StoreRecipe):
            paths += self.data.of(recipe).to_fetch()
        return [str(path) for path in paths]

    def unprepared(self) -> list[Recipe]:
        """Return what is left to do, and every unbuilt store, even one that no run uses."""
        declared = [data.store for data in self.data.sets.values() if not self.done(data.store)]
        return self.to_do() + declared

    def downloads(self) -> list[str]:
        """Return every file that the study still has to download."""
        return sorted({path for recipe in self.unprepared() for path in self.to_fetch(recipe)})

    def prepared(self) -> list[str]:
        """Return the outputs of data preparation: every store, leak screen and audit."""
        screens = [r for r in self.recipes.values() if isinstance(r, ScreenRecipe | AuditRecipe)]
        return [str(self.output(r)) for r in (*self.data.stores.values(), *screens)]

    def store_inputs(self, folder: Path) -> list[str]:
        """Return the inputs of a store's rule.

        A large store is built by several jobs, and its rule then waits for their receipts.
        """
        needed = self.needs(folder)
        recipe = self.recipes[folder]
        assert isinstance(recipe, StoreRecipe)
        jobs = self.data.of(recipe).jobs
        if jobs == 1 or self.done(recipe):
            return needed
        return needed + [str(folder / f"jobs/{job}-of-{jobs}") for job in range(1, jobs + 1)]

    def needs(self, *folders: str | Path) -> list[str]:
        """Return the inputs of the jobs for `folders`.

        A finished recipe has no inputs, so Snakemake never reruns it.
        """
        needed: list[str] = []
        for folder in map(Path, folders):
            if folder not in self.recipes:
                raise InputError(f"{folder} is not part of the study {self.name}.")
            recipe = self.recipes[folder]
            if not self.done(recipe):
                parts = map(self.output, recipe.parts())
                needed += [str(path) for path in parts if not self._is_done_without_receipt(path)]
                needed += self.to_fetch(recipe)
                # Audits come first, so that a leak is reported before days of pretraining.
                if isinstance(recipe, Pretraining):
                    needed += [str(self.output(audit)) for audit in self._audits]
        own = {str(self.output(self.recipes[Path(folder)])) for folder in folders}
        return [path for path in dict.fromkeys(needed) if path not in own]

    def _is_done_without_receipt(self, output: Path) -> bool:
        """Return whether a job's runs are finished though its receipt is gone.

        Such a receipt is left out of the DAG, as the job would queue for GPUs only to rewrite it.
        """
        runs = self.runs_of(output)
        return bool(runs) and all(map(self.done, runs)) and not output.exists()

    @cached_property
    def _audits(self) -> list[AuditRecipe]:
        return [recipe for recipe in self.recipes.values() if isinstance(recipe, AuditRecipe)]

    def task_of(self, run: Recipe) -> str:
        """Return the name of a run's task, or "pretraining"."""
        cells = self._single_jobs.get(self.paths.receipt(run))
        return cells[0].task if cells else "pretraining"

    def job_folders(self, receipt: str | Path) -> list[str]:
        """Return the folders of the runs of the job with this output."""
        return [str(self.paths.folder(run)) for run in self.runs_of(Path(receipt))]

    def trained_here(self, name: str | None) -> list[Cell]:
        """Return the cells of the slice `name`, or of the study, that the record lacks."""
        listed = self.slices[name] if name else self.cells
        return [cell for cell in listed if cell.recipe.name not in self.record.names]

    def score_inputs(self, name: str | None = None) -> list[str]:
        """Return the inputs of a table of scores: its runs' receipts, and any entered scores.

        `name` is a slice, or None for the whole study. A table waits for the round that decides
        its runs: a slice only for the search, and the whole study for each look too.
        """
        if self.is_searching or (self.rounds.is_pending and not name):
            return [str(self.round_marker)]
        return self._inputs_of(self.trained_here(name), name)

    @property
    def round_marker(self) -> Path:
        """The output of the job that ends a round."""
        return self.out / WORKFLOW_FOLDER / "round"

    def round_inputs(self) -> list[str]:
        """Return the receipts of this round's runs."""
        return self._inputs_of(self.searching or self.trained_here(None))

    def _inputs_of(self, cells: list[Cell], name: str | None = None) -> list[str]:
        cells = self.unstopped(cells)
        folders = {self.paths.folder(cell.recipe) for cell in cells}
        # A grouped job would run more than the one task or seed that such a slice asks for.
        jobs = self._single_jobs if name and not name.startswith("configs/") else self.jobs
        receipts = [
            receipt for receipt, job in jobs.items() if self.paths.folder(job[0].recipe) in folders
        ]
        joined = {run.name for receipt in receipts for run in self.runs_of(receipt)}
        parents = (cell.recipe.parent for cell in cells if cell.recipe.parent.name not in joined)
        receipts += dict.fromkeys(
            self.paths.receipt(parent) for parent in parents if isinstance(parent, Recipe)
        )
        entered = filter(Path.exists, (folder / ENTERED_FILE for folder in sorted(folders)))
        return [
            str(path) for path in (*receipts, *entered) if not self._is_done_without_receipt(path)
        ]

    @property
    def budget_file(self) -> Path:
        return self.paths.results / "logs" / self.name / "budget.json"

    def table(self, name: str | None = None) -> Path:
        """Return the file with one slice's scores, or with all."""
        return self.out / f"{name or 'scores'}.csv"

    def check_targets(self, arguments: Iterable[str]) -> None:
        """Refuse a target on the command line that is another study's, or that this one lacks."""
        for path in map(Path, arguments):
            if path == Path("search") and not self.rounds.are_used:
                raise InputError(f"search: the study {self.name} has no `tune`. Add one.")
            owner = next((at.name for at in path.parents if at.parent == self.paths.results), "")
            # The user's own rules may write to other folders.
            if owner != self.name and (self.shipped_dir / f"{owner}.yaml").exists():
                raise InputError(
                    f"{path}: this command runs the study {self.name}. Name the other one, as in "
                    f"`--config study={owner}`."
                )
            kind = path.parent.name
            if path.parent.parent == self.out and kind in ("configs", "tasks", "seeds"):
                valid = [n.partition("/")[2] for n in self.slices if n.startswith(f"{kind}/")]
                if path.stem not in valid:
                    hint = suggest(path.stem, valid)
                    raise InputError(
                        f"{path}: the study {self.name} has no such {kind[:-1]}. {hint}"
                    )

    def compute_flags(self, receipt: str | Path) -> list[str]:
        """Return the command-line flags that give a training job its hardware and loggers."""
        compute = self.compute(Path(receipt))
        values = asdict(compute)
        del values["loggers"], values["keep_finetuned_weights"]
        if not self.on_slurm:
            del values["threads"]  # Snakemake says how many the job has got.
        flags = [
            f"--{key.replace('_', '-')}={value}"
            for key, value in values.items()
            if value is not None
        ]
        flags += [f"--logger={json.dumps(plain(logger))}" for logger in compute.loggers]
        if not compute.keep_finetuned_weights:
            flags.append("--discard-finetuned")
        if self.study.budget.gpu_hours:
            flags.append(f"--budget={self.budget_file}")
        if self.is_searching:
            flags.append("--may-diverge")
        flags += [f"--cache={self.paths.cache}", "--wait"]
        if self.on_slurm:
            flags.append("--srun")
        return flags


def _slices(cells: list[tuple[Cell, Cell]]) -> dict[str, list[Cell]]:
    """Return the parts of a study that can be asked for alone, such as configs/uniform-0.6.

    `cells` has each arm's cell, and the one that stands for it if arms were merged.
    """
    slices: dict[str, dict[int, Cell]] = {}
    for cell, kept in cells:
        parent = cell.recipe.parent
        names = [f"configs/{cell.config}"]
        if not cell.recipe.shuffled:
            names.append(f"tasks/{cell.task}")
            if cell.recipe.seed is not None:
                names.append(f"seeds/f{cell.recipe.seed}")
            if isinstance(parent, Pretraining):
                names.append(f"seeds/p{parent.seed}")
        for name in names:
            slices.setdefault(name, {})[id(kept)] = kept
    return {name: list(found.values()) for name, found in slices.items()}
