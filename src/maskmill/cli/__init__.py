"""The `maskmill` command. To start quickly, each subcommand imports its code only when it runs."""

import io
import sys

import typer

from maskmill.cli import analysis, data, models, steps, studies, text, tidying
from maskmill.core.errors import MaskmillError
from maskmill.core.files import DISK_FULL

app = typer.Typer(
    help="Rerun, check and extend studies of masking in vision-language pretraining.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _commands in (text, studies, tidying, analysis, models, steps):
    app.add_typer(_commands.app)
app.add_typer(data.app, name="data")


def main() -> None:
    """Run the command line. Errors that a user can fix are printed without a traceback."""
    # A user's text may have characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="maskmill")
    except MaskmillError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno in DISK_FULL:
            where = f"{error.filename}: " if error.filename else ""
            fix = "Free some space and run the same command, which goes on from what was saved."
            print(f"Error: {where}{error.strerror}. {fix}", file=sys.stderr)
            sys.exit(1)
        if error.filename is None:
            raise
        print(f"Error: {error.filename}: {error.strerror}. Check that path.", file=sys.stderr)
        sys.exit(2)
