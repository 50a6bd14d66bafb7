"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from maskmill.core.errors import InputError

if TYPE_CHECKING:
    from maskmill.planning.plan import Plan

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Study = Annotated[str | None, Argument(help="A study's name or path. Default: the config's.")]
SiteFile = Annotated[Path | None, Option(help="A site file. Default: slurm/site.yaml.")]
Data = Annotated[Path | None, Option(help="The folder with the sources' files.")]
Results = Annotated[Path | None, Option(help="The folder with the runs and the studies' results.")]
Cache = Annotated[Path | None, Option(help="Prepared data. Default: cache, in the results.")]
Mirrors = Annotated[list[str] | None, Option(help="KEY=PLACE, as in `mirrors`.")]
Run = Annotated[Path, Argument(help="A run's name, as `status` lists it, or its folder.")]
Threads = Annotated[int, Option(min=1, help="CPU threads, over all devices.")]


def pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    """Parse the values of a repeated option, each of which is KEY=VALUE."""
    for text in given or ():
        if "=" not in text:
            raise InputError(f"{flag} {text}: write it as KEY=VALUE.")
    return dict(text.split("=", 1) for text in given or ())


def typed_config(**given: object) -> dict[str, Any]:
    """Return this folder's workflow config, overlaid with the options that the user typed."""
    from maskmill.study.loading import read_mapping

    path = Path("config/config.yaml")
    saved = read_mapping(path) if path.exists() else {}
    return saved | {key: value for key, value in given.items() if value}


def run_folder(run: Path, results: Path | None) -> Path:
    """Return the folder of a run, given that folder or the run's name."""
    from maskmill.planning.config import read_config

    if run.exists() or len(run.parts) > 1:
        return run.resolve() if run.name in ("", "..") else run
    return read_config(typed_config(results=results)).paths.runs / run


def open_study(
    study: str | None,
    site: Path | None,
    data: Path | None,
    results: Path | None,
    cache: Path | None = None,
    mirrors: list[str] | None = None,
) -> "Plan":
    """Plan the study as Snakemake would from this folder, given the same values."""
    from maskmill.core.workspace import shipped
    from maskmill.planning.config import read_config
    from maskmill.planning.origins import saved_study
    from maskmill.planning.plan import Plan
    from maskmill.study.loading import find_study

    folders = {"data": data, "results": results, "cache": cache}
    config = typed_config(study=study, site=site, mirrors=pairs("--mirror", mirrors), **folders)
    studies = shipped("config/studies")
    try:
        find_study(str(config.get("study") or "quickstart"), studies)
    except InputError:  # It may be the name or the folder of a study that has been run.
        saved = saved_study(str(study), read_config(config).paths.results)
        if saved is None:
            raise
        config["study"] = saved
        if results is None and Path(str(study), "study.json").is_file():
            config["results"] = Path(str(study)).absolute().parent
    return Plan.from_config(config, studies)
