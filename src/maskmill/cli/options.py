"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Data = Annotated[Path, Option(help="The folder with the sources' files.")]
Results = Annotated[Path, Option(help="The folder with the runs and the studies' results.")]
Cache = Annotated[Path | None, Option(help="Prepared data. Default: cache, in the results.")]
Threads = Annotated[int, Option(min=1, help="CPU threads, over all devices.")]
