"""Running Snakemake as a child process: showing its progress, stopping it, raising its error."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from maskmill.api.console.narrator import FAILURE_PREFIX
from maskmill.api.console.progress import STATE_VARIABLE
from maskmill.core.errors import InputError, Interrupted, MaskmillError

_POLL_SECONDS = 0.25
_SAVING_SECONDS = 120  # for the jobs to save their checkpoints
_QUOTED_LINES = 20
_DRAWING_SHARE = 0.05  # of one core's time
_UNSHOWN = re.compile(
    r"Using (workflow specific )?profile|Config file |Will exit after|Terminating processes"
)


def _kernel_view(stack: ExitStack, folder: Path) -> Callable[[str], None]:
    """Return a function that shows the progress in a cell, above the study's growing curves."""
    from IPython.display import Image, Pretty, display

    from maskmill.analysis.plots.curves import curves_picture

    text_handle = display(Pretty("Starting."), display_id=True)
    figure_handle = display(Pretty(""), display_id=True)
    next_drawing = 0.0

    def draw() -> None:
        nonlocal next_drawing
        started = time.monotonic()
        if picture := curves_picture(folder):
            figure_handle.update(Image(picture))
        next_drawing = started + (time.monotonic() - started) / _DRAWING_SHARE

    def show(text: str) -> None:
        text_handle.update(Pretty(text))
        if time.monotonic() >= next_drawing:
            draw()

    stack.callback(draw)
    return show


def _progress_view(stack: ExitStack, folder: Path) -> Callable[[str], None]:
    """Return a function that shows the progress in place of what it showed last."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _kernel_view(stack, folder)
    console = Console(stderr=True)
    if console.is_terminal:
        live = stack.enter_context(Live(console=console, auto_refresh=False))
        return lambda text: live.update(Text(text), refresh=True)
    headings: set[str] = set()

    def print_new_bar(text: str) -> None:
        heading = text.partition("\n")[0]
        bar = heading.partition("]")[0]
        if bar not in headings:
            headings.add(bar)
            print(heading, file=sys.stderr, flush=True)

    return print_new_bar


class _Output:
    """Passes on what Snakemake prints, but holds back everything from its first error on."""

    def __init__(self, path: Path, verbose: bool) -> None:
        self._path = path
        self._verbose = verbose
        self._offset = 0
        self.lines: list[str] = []
        self.error: list[str] = []

    def read(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole_lines + newline)
        for line in whole_lines.decode(errors="replace").splitlines():
            self.lines.append(line)
            if self.error or line.startswith(FAILURE_PREFIX):
                self.error.append(line)
            if self._verbose or not (self.error or _UNSHOWN.match(line)):
                print(line, flush=True)

    def exception(self, exit_code: int) -> MaskmillError:
        if self._verbose and exit_code != InputError.exit_code:
            return MaskmillError("The study failed. The cause and its log are named above.")
        if not self.error:
            ending = "\n".join(self.lines[-_QUOTED_LINES:])
            return MaskmillError(
                f"Snakemake ended with the code {exit_code}. Its logs are in "
                f"{Path('.snakemake/log').absolute()}, and it last printed:\n{ending}"
            )
        kind = InputError if exit_code == InputError.exit_code else MaskmillError
        return kind("\n".join(self.error).removeprefix(FAILURE_PREFIX))


def _stop(process: subprocess.Popen[bytes], on_slurm: bool) -> bool:
    """Have the jobs save and end. Return False if a second interrupt, or a hang, killed them."""
    # On SIGINT, Snakemake cancels its Slurm jobs. On SIGTERM, local training saves a checkpoint.
    request = signal.SIGINT if on_slurm else signal.SIGTERM
    deadline = time.monotonic() + _SAVING_SECONDS
    with suppress(KeyboardInterrupt, ProcessLookupError):
        os.killpg(process.pid, request)
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    has_ended = process.poll() is not None
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return has_ended


def run_snakemake(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    on_slurm: bool,
    verbose: bool,
) -> None:
    """Run Snakemake for the study whose results are in `folder`."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        state_file = scratch / "progress.json"
        output = _Output(scratch / "output.txt", verbose)
        show = _progress_view(stack, folder)
        variables = {**os.environ, **environment, STATE_VARIABLE: str(state_file)}
        variables.pop("MPLBACKEND", None)  # Jupyter sets one that works only in a kernel.
        with (scratch / "output.txt").open("wb") as file:
            # In a session of its own, Snakemake gets no interrupt but the one that we pass on.
            process = subprocess.Popen(
                [sys.executable, "-m", "snakemake", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=variables,
                start_new_session=True,
            )
        shown = ""
        try:
            while True:
                has_ended = process.poll() is not None
                progress = json.loads(state_file.read_text()) if state_file.exists() else shown
                if progress != shown:
                    show(progress)
                    shown = progress
                output.read()
                if has_ended:
                    break
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            print("Stopping. Interrupt again to kill the jobs before they have saved.", flush=True)
            has_saved = _stop(process, on_slurm)
            show(shown.partition("\n")[0])  # Its other lines say what was training.
            how = "has stopped" if has_saved else "was killed, and keeps its last checkpoints"
            raise Interrupted(f"The study {how}. Call run() again to resume it.") from None
        except BaseException:
            _stop(process, on_slurm)
            raise
    if process.returncode:
        raise output.exception(process.returncode) from None
    if not shown:
        show("Every run is finished.")
