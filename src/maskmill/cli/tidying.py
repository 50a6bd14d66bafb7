"""Commands that delete what no study uses, that archive a study, and that migrate."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from maskmill.cli.options import Cache, Data, Json, Results, SiteFile, open_study, typed_config
from maskmill.core.errors import InputError, suggest

app = typer.Typer()


@app.command()
def clean(
    yes: Annotated[bool, Option("--yes", help="Delete them. Without it, only list them.")] = False,
    site: SiteFile = None,
    results: Results = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """List the runs and caches that no study uses, with their sizes, and delete them if asked.

    A study is in use while its folder in the results exists.
    """
    from rich.filesize import decimal
    from tabulate import tabulate

    from maskmill.planning.config import read_config
    from maskmill.planning.tidying.cleaning import delete, find_unused
    from maskmill.planning.tidying.usage import study_folders

    paths = read_config(typed_config(site=site, results=results, cache=cache)).paths
    unused = find_unused(paths)
    if yes:
        unused = delete(paths, unused)
    total = sum(each.bytes for each in unused)
    studies = [folder.name for folder in study_folders(paths.results)]
    if as_json:
        listed = [{"kind": e.kind, "path": str(e.path), "bytes": e.bytes} for e in unused]
        print(json.dumps({"unused": listed, "bytes": total, "deleted": yes, "studies": studies}))
        return
    if unused:
        rows = [(each.kind, decimal(each.bytes), each.path) for each in unused]
        print(tabulate(rows, tablefmt="plain", colalign=("left", "right", "left")))
        amount = f"{len(unused)} folder(s), of {decimal(total)}"
        print(f"Deleted {amount}." if yes else f"No study uses these {amount}. --yes deletes them.")
    else:
        print("Nothing is unused.")
    if studies:
        print(
            f"In use: {', '.join(studies)}. A changed study lets go of its old runs when you run "
            "it again. To let go of all its runs, delete its folder."
        )


@app.command()
def archive(
    study: Annotated[str, Argument(help="A study's name, its file, or its folder of results.")],
    out: Annotated[Path, Option(help="The zip file to write.")],
    weights: Annotated[bool, Option("--weights", help="Include the runs' weights.")] = False,
    include: Annotated[
        list[Path] | None,
        Option(help="A file or folder of the workspace to pack too, such as a notebook's table."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing zip.")] = False,
    site: SiteFile = None,
    results: Results = None,
    as_json: Json = False,
) -> None:
    """Write a finished study to one zip file, which unzips to a workspace with that study."""
    from rich.filesize import decimal

    from maskmill.planning.config import read_config
    from maskmill.planning.origins import require_own_folder, todays_plan
    from maskmill.planning.tidying.archiving import write_archive
    from maskmill.planning.tidying.usage import study_folders

    folder = Path(study).expanduser()
    is_file = folder.suffix.lower() in (".yaml", ".yml")
    if not (folder / "study.json").is_file():
        results_folder = read_config(typed_config(site=site, results=results)).paths.results
        folder = results_folder / (folder.stem if is_file else study)
        if not (folder / "study.json").is_file():
            started = [each.name for each in study_folders(results_folder)]
            raise InputError(
                f"{folder}: no such study has been run. Run it, or name its folder of results "
                f"with --results. {suggest(folder.name, started)}"
            )
    plan = todays_plan(folder)
    if is_file:
        named = open_study(study, site, None, folder.parent)
        require_own_folder(named)
        plan = plan or named
    if plan is None:
        raise InputError(f"{folder}: this study's file is not where it was. Name it, as STUDY.")
    files = write_archive(plan, out, weights, include or (), overwrite)
    size = out.stat().st_size
    told = f"Wrote {out}: {len(files)} files, {decimal(size)}. Its README.txt says how to use it."
    summary = {"archive": str(out), "files": len(files), "bytes": size}
    print(json.dumps(summary) if as_json else told)


@app.command()
def migrate(
    studies: Annotated[
        list[Path] | None,
        Argument(help="Study files. Default: those of the studies that have results."),
    ] = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Bring this workspace, or this unzipped archive, up to date after an upgrade of maskmill.

    Nothing is trained, and no file that you wrote or edited is lost.
    """
    from maskmill.planning.tidying.migrating import migrate as bring_up_to_date

    config = typed_config(site=site, data=data, results=results, cache=cache)
    changes = list(bring_up_to_date(config, studies or ()))
    print(json.dumps({"changes": changes}) if as_json else "\n".join(changes) or "Up to date.")
