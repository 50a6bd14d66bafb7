"""The `maskmill` command. Each command imports its stage when it runs, to start quickly."""

import sys

import typer

from maskmill.cli import data, models, steps, text
from maskmill.errors import MaskmillError

app = typer.Typer(
    help="Rerun, check and extend studies of masking in vision-language pretraining.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _commands in (text, models, steps):
    app.add_typer(_commands.app)
app.add_typer(data.app, name="data")


def main() -> None:
    try:
        app(prog_name="maskmill")
    except MaskmillError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"Error: {error.filename}: {error.strerror}. Check that path.", file=sys.stderr)
        sys.exit(2)
