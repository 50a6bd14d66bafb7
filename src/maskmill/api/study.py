"""The class `Study`, which drives the same Snakemake workflow as the terminal does."""

import copy
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskmill.api.changes import Changes
from maskmill.api.console.summaries import Summary, plan_summary, status_summary
from maskmill.api.driving import run_snakemake
from maskmill.core.errors import InputError, MaskmillError, warn
from maskmill.core.files import WORKFLOW_FOLDER, Busy, lease, write_text
from maskmill.core.workspace import nearest_workspace, template
from maskmill.planning.inventory import outdated
from maskmill.planning.manifests import gather_finished
from maskmill.planning.origins import SOURCE_FOLDER, saved_study
from maskmill.planning.plan import Plan
from maskmill.planning.sources import check_sources
from maskmill.study.keys import NAME_PATTERN
from maskmill.study.loading import find_study, load_site, read_mapping

if TYPE_CHECKING:
    import pandas as pd

    from maskmill.analysis import Answers

PathLike = str | os.PathLike[str]
Names = str | Collection[str] | None


def _absolute(path: PathLike, base: Path = Path()) -> str:
    return str((base / Path(path).expanduser()).absolute())


def _workflow_config(workspace: Path | None, given: dict[str, PathLike | None]) -> dict[str, Any]:
    """Return the config that `snakemake` would have in the workspace, with absolute paths."""
    root = workspace or Path.cwd()
    config = read_mapping(root / "config/config.yaml") if workspace else {}
    for key in ("site", "data", "results", "cache"):
        if given[key] is not None:
            config[key] = _absolute(given[key] or ".")
        elif config.get(key):
            config[key] = _absolute(str(config[key]), root)
    if given["site"] is None and not Path(config.get("site") or "").is_file():
        config["site"] = str(template() / "slurm/site.yaml")
    site = load_site(Path(config["site"]))
    for key in ("data", "results"):
        config[key] = config.get(key) or _absolute(getattr(site, key) or key, root)
    cache = site.cache or Path(config["results"], "cache")
    config["cache"] = config.get("cache") or _absolute(cache, root)
    return config


class Study:
    """A study, from a shipped study's name, a YAML file's path, or a dict of study keys.

    `results`, `data`, `cache` and `site` are as in `snakemake --config`. By default they are those
    of the workspace that the current folder is in. Outside one, results go to ./results.

    `name` names the study's folder in the results. Without it, a dict or a changed copy is named
    by a hash of its keys, so that it never replaces another study's report.

    In a dict, a strategy, loss, metric or reader may be the function or class itself. One that was
    defined in a cell is saved as it is at that moment. After an edit, make the study again.
    """

    def __init__(
        self,
        study: PathLike | Mapping[str, Any] = "demo",
        *,
        name: str | None = None,
        results: PathLike | None = None,
        data: PathLike | None = None,
        cache: PathLike | None = None,
        site: PathLike | None = None,
    ) -> None:
        workspace = nearest_workspace()
        self._root = workspace or template()
        given = {"results": results, "data": data, "cache": cache, "site": site}
        self._config = _workflow_config(workspace, given)
        self._base: Path | None = None  # the file that the changes extend
        self._changes: tuple[Changes, ...] = ()
        if isinstance(study, Mapping):
            keys = dict(study)
            extended = keys.pop("extends", None)
            self._base = None if extended is None else self._find(extended)
            self._changes = (Changes.of(keys),)
        else:
            self._base = self._find(study)
        self._settle(name)

    def copy(
        self, changes: Mapping[str, Any] | None = None, *, name: str | None = None, **sections: Any
    ) -> "Study":
        """Return a study with these changes, which are merged in as `extends` merges a file.

        `study.copy(grid={"rates": [0.3]})` is the same as `study.copy({"grid.rates": [0.3]})`.
        The two studies share the runs that they have in common.
        """
        keys = {**(changes or {}), **sections}
        if "extends" in keys:
            raise InputError("extends: a copy extends the study that it copies. Remove this key.")
        changed = copy.copy(self)
        if keys:
            changed._changes = (*self._changes, Changes.of(keys))
        changed._settle(name if name or keys else self.name)
        return changed

    def __repr__(self) -> str:
        return f"<Study {self.name}, with its results in {self.folder}>"

    @property
    def folder(self) -> Path:
        """The folder with this study's scores, figures, tables and report.html."""
        return Path(self._config["results"], self.name)

    def plan(
        self,
        gpu: str | None = None,
        calibrate: bool = False,
        pilot: "Study | PathLike | None" = None,
    ) -> Summary:
        """Estimate the runs, GPU-hours and disk. Return a dict, as `maskmill plan --json` prints.

        `gpu` is a type such as "h100". `calibrate` times real steps on this machine instead.
        `pilot` is a finished study or its folder, from which each claim's power is told.
        """
        found = pilot._gathered() if isinstance(pilot, Study) else nullcontext(pilot)
        with self._planned() as plan, found as folder:
            return plan_summary(plan, gpu, calibrate, Path(folder) if folder else None)

    def status(self) -> Summary:
        """Return each run's state and progress, as `maskmill status --json` prints them."""
        with self._planned() as plan:
            return status_summary(plan)

    def run(
        self,
        cores: int | None = None,
        *,
        slurm: bool = False,
        report: bool = True,
        verbose: bool = False,
    ) -> "Study":
        """Train what is not finished, show the progress, and return this study.

        An interrupt stops it, and the next call resumes. A failure raises `MaskmillError`.
        `cores` defaults to all. `slurm` submits the jobs to the cluster in the site file.
        With `report=False` it ends at the scores, and runs no notebook.
        """
        self._make([] if report else [str(self.folder / "scores.csv")], cores, slurm, verbose)
        return self

    def search(
        self, cores: int | None = None, *, slurm: bool = False, verbose: bool = False
    ) -> "pd.DataFrame":
        """Run only the search of `tune`, and return its table. No test split is scored.

        A search that is decided is not run again. The arguments are those of `run`.
        """
        import pandas as pd

        with self._planned() as plan:
            if not plan.rounds.tuning.searches:
                raise InputError(f"{self.name}: it has nothing to search. Give it `tune.over`.")
        if plan.is_searching:
            self._make(["search"], cores, slurm, verbose)
        with self._planned() as plan:
            return pd.DataFrame(plan.rounds.tuning.rows())

    def scores(self) -> "pd.DataFrame":
        """Return a row for each run and metric, with the columns of scores.csv.

        While the study is unfinished, this gives the finished runs, with a warning.
        """
        from maskmill.analysis import load_scores

        with self._gathered() as folder:
            return load_scores(folder / "scores.csv")

    def outcomes(self, task: Names = None, metric: Names = None) -> "pd.DataFrame":
        """Return a row for each run, metric and query, which `analysis.compare` takes."""
        from maskmill.analysis import load_outcomes

        with self._gathered() as folder:
            return load_outcomes(folder, task, metric)

    def answers(self) -> "Answers":
        """Return the verdicts on the study's claims, and its other answers."""
        from maskmill.analysis import Answers

        with self._gathered() as folder:
            return Answers(folder / "scores.csv")

    def _make(self, targets: list[str], cores: int | None, slurm: bool, verbose: bool) -> None:
        if cores is not None and (type(cores) is not int or cores < 1):
            raise InputError(f"cores={cores!r}: give a whole number from 1, or None for all.")
        self._require_current()
        config = {key: self._config[key] for key in ("site", "data", "results", "cache")}
        config["study"] = self._save()
        arguments = [*targets, f"--snakefile={self._root / 'Snakefile'}"]
        arguments += [f"--workflow-profile={self._shipped('profiles/default')}"]
        if slurm:
            arguments += [f"--profile={self._shipped('slurm')}"]
            arguments += [f"--local-cores={cores}"] if cores else []
        else:
            arguments += [f"--cores={cores or 'all'}"]
        arguments += ["--printshellcmds"] if verbose else []
        arguments += ["--config", *(f"{key}={value}" for key, value in config.items())]
        folders = [folder for changes in self._changes for folder in changes.folders]
        search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *folders]))
        run_snakemake(arguments, {"PYTHONPATH": search_path}, self.folder, slurm, verbose)

    def _require_current(self) -> None:
        for changes in self._changes:
            changes.require_current()

    def _shipped(self, part: str) -> Path:
        return self._root / part if (self._root / part).exists() else template() / part

    def _find(self, study: PathLike) -> Path:
        if not isinstance(study, str | os.PathLike):
            raise InputError(f"{study!r} is not a study. Give a name, a path or a dict.")
        try:
            return find_study(os.fspath(study), self._root / "config/studies").absolute()
        except InputError:
            saved = saved_study(os.fspath(study), Path(self._config["results"]))
            if saved is None:
                raise
            return saved.absolute()

    def _settle(self, name: str | None) -> None:
        """Give the study its name, and check it."""
        if name is not None and not re.fullmatch(NAME_PATTERN, str(name)):
            raise InputError(f"name={name!r}: use letters, digits, '_', '-' and '.'.")
        stem = self._base.stem if self._base else "study"
        if name is None and self._changes:
            is_shipped = self._base and self._base.parent == self._root / "config/studies"
            keys = [(changes.values, changes.modules) for changes in self._changes]
            content = repr(keys if is_shipped else (str(self._base), keys))
            name = f"{stem}-{hashlib.sha256(content.encode()).hexdigest()[:6]}"
        self.name = str(name or stem)
        if self.name != stem and not self._changes:
            self._changes = (Changes(),)
        if self._changes and self._base and self._base.parent == self.folder / SOURCE_FOLDER:
            raise InputError(f"name={self.name!r}: this study extends that one. Give another name.")
        with self._planned():
            pass

    def _write(self, folder: Path) -> Path:
        """Write the study's files, each of which extends the one before. Return the last one."""
        extended = str(self._base) if self._base else None
        if self._base and folder == self.folder / SOURCE_FOLDER:
            # With a relative path, a copy of the workspace extends its own file.
            extended = os.path.relpath(self._base.resolve(), folder.resolve())
        for number, changes in enumerate(self._changes, start=1):
            is_last = number == len(self._changes)
            file = f"{self.name}.yaml" if is_last else f"{self.name}.part{number}.yaml"
            write_text(folder / file, changes.yaml(extended))
            extended = file
            for module, code in changes.modules.items():
                write_text(folder / f"{module}.py", code)
        return folder / str(extended)

    def _save(self) -> Path:
        """Return the study's file. A dict is saved in the results, for the terminal to find."""
        if self._base and not self._changes:
            return self._base
        try:
            with lease(self.folder / WORKFLOW_FOLDER):
                shutil.rmtree(self.folder / SOURCE_FOLDER, ignore_errors=True)
                return self._write(self.folder / SOURCE_FOLDER)
        except Busy:
            raise InputError(
                f"{self.folder}: another Snakemake is running this study. Wait for it, or stop it. "
                "status() and scores() work meanwhile."
            ) from None

    @contextmanager
    def _planned(self) -> Iterator[Plan]:
        """Yield the plan of the study as its files are now. Nothing is written to the results."""
        self._require_current()
        with tempfile.TemporaryDirectory() as scratch:
            config = self._config | {"study": str(self._write(Path(scratch))), "slurm": False}
            try:
                yield Plan.from_config(config, self._root / "config/studies")
            except MaskmillError as error:  # A temporary file's name and lines would not help.
                place = rf"{re.escape(scratch)}/\S+\.yaml(, line \d+)?: "
                message = re.sub(place, "", str(error)).replace(f"{scratch}/", "")
                raise type(error)(message) from None

    @contextmanager
    def _gathered(self) -> Iterator[Path]:
        """Yield a folder with the scores of today's study, whatever its own folder holds."""
        with self._planned() as plan, tempfile.TemporaryDirectory() as scratch:
            for note in (*plan.notes, *check_sources(plan).require().warnings):
                warn(note)
            if plan.table() not in outdated(plan, self._root / "notebooks").outputs:
                yield plan.out
                return
            scores = gather_finished(plan, Path(scratch))
            if missing := sum(not plan.done(cell.recipe) for cell in plan.cells):
                warn(f"{self.name}: {missing} unfinished run(s) are left out.")
            yield scores.parent
