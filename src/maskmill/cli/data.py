"""Commands that look at data without training."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from maskmill.cli import options
from maskmill.cli.options import Cache, Data, Json, Mirrors, Results, SiteFile, Study
from maskmill.core.errors import InputError, collected_warnings
from maskmill.core.settings import TextSettings

app = typer.Typer(help="Check a data set, or verify fetched files.", no_args_is_help=True)


def _print_check(report: dict[str, Any]) -> None:
    columns = ", ".join(f"{role}: {' + '.join(names)}" for role, names in report["columns"].items())
    print(f"Format:   {report['format']}" + (f" ({columns})" if columns else ""))
    print(f"Source:   {report['source']}")
    if not report["images_read"]:
        print(f"Images:   {report['images']} (named, not read)")
    print(*report["account"], sep="\n")
    if report["rejects"]:
        print("First rejects:")
    for reject in report["rejects"]:
        print(f"  {reject['place']}: {reject['reason']}")
    print("Examples:")
    for example in report["examples"]:
        target = "".join(f" -> {example[key]!r}" for key in ("answer", "label") if key in example)
        wrong = "".join(f", not {text!r}" for text in example.get("wrong", ()))
        print(f"  {' + '.join(example['images'])}: {example['text']!r}{target}{wrong}")


def _print_files(files: list[dict[str, Any]]) -> None:
    for file in files:
        remark = f": {file['remark']}" if file["remark"] else ""
        print(f"{file['state']:<10}{file['path']}{remark}")
    if not files:
        print("This study reads no source files, so there is nothing to verify.")


@app.command()
def check(
    path: Annotated[
        Path,
        Argument(help="The data: a table, a folder, shards, or a published data set's folder."),
    ],
    images: Annotated[
        Path | None,
        Option(help="The folder or archive with the images. Without it, only the text is read."),
    ] = None,
    format_: Annotated[
        str | None,
        Option("--format", help="The data's format, such as csv. Default: detected from the file."),
    ] = None,
    source: Annotated[
        str | None,
        Option(help="The kind of your own data, such as captions, questions, choices or classes."),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(help="The column that plays a role, as ROLE=NAME, such as text=alt."),
    ] = None,
    encoding: Annotated[
        str | None,
        Option(help="The text's encoding. Default: UTF-8, UTF-16 or cp1252, whichever fits."),
    ] = None,
    reader: Annotated[
        str | None, Option(help="A function of your own that yields records, as module:function.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="Count [UNK] tokens and cut texts with this tokenizer.")
    ] = None,
    max_tokens: Annotated[
        int, Option(min=3, max=128, help="The length to which a text is cut, as text.max_tokens.")
    ] = TextSettings.max_tokens,
    accept: Annotated[
        list[str] | None,
        Option(help="A doubt that you have looked into, such as unquoted_commas or new_split."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Read a data set as a study would. Print its format, its account and first examples."""
    from maskmill.data.check import check_data

    with collected_warnings() as warnings:
        report = check_data(
            path,
            images=images,
            format_=format_,
            name=source,
            columns=options.pairs("--column", column),
            encoding=encoding,
            function=reader,
            tokenizer=tokenizer,
            max_tokens=max_tokens,
            accept=tuple(accept or ()),
        )
    report["warnings"] = warnings
    if as_json:
        print(json.dumps(report))
    else:
        _print_check(report)
    if report["problems"]:
        raise InputError("\n".join(f"{path}: {problem}" for problem in report["problems"]))


@app.command()
def verify(
    study: Study = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    mirror: Mirrors = None,
    quick: Annotated[
        bool, Option("--quick", help="Compare only sizes and dates, without hashing the files.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check by their content that a study's source files and images are there and unchanged."""
    from maskmill.planning.sources import verify_study

    report = verify_study(options.open_study(study, site, data, results, cache, mirror), quick)
    if as_json:
        print(json.dumps(report))
    else:
        _print_files(report["files"])
    sys.stdout.flush()  # The list must come before the error, which goes to stderr.
    if not report["ok"]:
        raise InputError("\n".join(["Not all of the data is in place.", *report["advice"]]))
