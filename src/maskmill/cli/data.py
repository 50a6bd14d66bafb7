"""Commands that look at data without training."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from maskmill.cli.options import (
    Cache,
    Data,
    Json,
    Mirrors,
    Results,
    SiteFile,
    Study,
    open_study,
    pairs,
)
from maskmill.errors import InputError

app = typer.Typer(help="Check a data set, or verify fetched files.", no_args_is_help=True)


def _print_check(found: dict[str, Any]) -> None:
    columns = ", ".join(f"{role}: {' + '.join(names)}" for role, names in found["columns"].items())
    print(f"Format:   {found['format']}" + (f" ({columns})" if columns else ""))
    print(f"Source:   {found['source']}")
    print(f"Images:   {found['images']}" + ("" if found["images_read"] else " (named, not read)"))
    splits = ", ".join(f"{split} {count}" for split, count in found["splits"].items())
    print(f"Texts:    {found['texts']}" + (f" ({splits})" if splits else ""))
    print(f"Rejected: {found['rejected']}")
    for reason, count in found["reasons"].items():
        print(f"  {count} {reason}")
    for reject in found["rejects"]:
        print(f"    {reject['place']}: {reject['reason']}")
    print("Examples:")
    for example in found["examples"]:
        more = "".join(f" -> {example[key]!r}" for key in ("answer", "label") if key in example)
        print(f"  {' + '.join(example['images'])}: {example['text']!r}{more}")


@app.command()
def check(
    path: Annotated[Path, Argument(help="A table, a folder, shards, or a published set's folder.")],
    images: Annotated[
        Path | None, Option(help="A folder or an archive. Without it, only the text is read.")
    ] = None,
    format_: Annotated[str | None, Option("--format", help="Default: told from the file.")] = None,
    source: Annotated[
        str | None, Option(help="captions, questions, statements or statement_pairs.")
    ] = None,
    column: Annotated[list[str] | None, Option(help="ROLE=NAME, such as text=alt.")] = None,
    encoding: Annotated[str | None, Option(help="Default: UTF-8, UTF-16 or cp1252.")] = None,
    reader: Annotated[str | None, Option(help="module:function that yields records.")] = None,
    tokenizer: Annotated[str | None, Option(help="Count its [UNK] tokens in the text.")] = None,
    as_json: Json = False,
) -> None:
    """Read a data set as a study would. Print its format, counts, rejects and first examples."""
    from maskmill.data.check import Options, check_data

    columns = pairs("--column", column)
    found = check_data(path, Options(images, format_, source, columns, encoding, reader, tokenizer))
    if as_json:
        print(json.dumps(found))
    else:
        _print_check(found)
    if found["problems"]:
        raise InputError("\n".join(f"{path}: {problem}" for problem in found["problems"]))


@app.command()
def verify(
    study: Study = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    mirror: Mirrors = None,
    quick: Annotated[bool, Option("--quick", help="Trust sizes and dates.")] = False,
    as_json: Json = False,
) -> None:
    """Check by their content that a study's source files and images are there and unchanged."""
    from maskmill.planning.verify import verify_study

    found = verify_study(open_study(study, site, data, results, cache, mirror), quick)
    if as_json:
        print(json.dumps(found))
    for file in () if as_json else found["files"]:
        print(f"{file['state']:<10}{file['path']}" + f": {file['remark']}" * bool(file["remark"]))
    if not as_json and not found["files"]:
        print("This study reads no source files, so there is nothing to verify.")
    sys.stdout.flush()
    if not found["ok"]:
        raise InputError("\n".join(["Not all of the data is in place.", *found["advice"]]))
