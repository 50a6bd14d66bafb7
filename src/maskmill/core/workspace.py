"""A folder in which Snakemake runs studies, made from the installed package."""

import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.core.files import write_text

# pyproject.toml puts these in the wheel, with the rules, which a workspace includes from there.
PARTS = (
    "profiles",
    "slurm",
    "config",
    "notebooks",
    "examples",
    "envs",
    "results/reference",
    "Snakefile",
)
_IGNORED = ".snakemake/\n/.venv*/\n/data/\n/results/*\n!/results/reference/\n.ipynb_checkpoints/\n"


def template() -> Path:
    """Return the folder with the shipped studies and notebooks: in the wheel, or the checkout."""
    package = Path(__file__).parents[1]
    return package / "template" if (package / "template").is_dir() else package.parents[1]


def setup_command() -> str | None:
    """Return the `run setup` that built this environment, or None if pip or conda did."""
    environment = Path(sys.prefix)
    script = environment.with_name("run") if environment.name == ".venv" else None
    if not (script and script.is_file() and (environment / "maskmill-pins").exists()):
        return None
    return "./run setup" if script.parent == Path.cwd() else f"{shlex.quote(str(script))} setup"


def shipped(part: str) -> Path:
    """Return the current workspace's `part`, such as notebooks, or else the shipped one."""
    return Path(part) if Path("Snakefile").exists() and Path(part).exists() else template() / part


def notebooks_beside(studies_dir: Path) -> Path:
    """Return the notebooks folder of the workspace whose config/studies is `studies_dir`."""
    return studies_dir.parents[1] / "notebooks"


def nearest_workspace() -> Path | None:
    """Return the current folder, or the nearest above it, that has maskmill's Snakefile."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        snakefile = folder / "Snakefile"
        has_files = snakefile.is_file() and (folder / "config/config.yaml").is_file()
        if has_files and b"maskmill" in snakefile.read_bytes():
            return folder
    return None


def template_files(parts: Iterable[str]) -> Iterator[Path]:
    """Yield the files of these parts of a workspace, as paths within it."""
    for part in parts:
        source = template() / part
        for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
            within = file.relative_to(template())
            if file.is_file() and not {"__pycache__", ".ipynb_checkpoints"} & {*within.parts}:
                yield within


def copy_parts(parts: Iterable[str], folder: Path) -> None:
    for file in template_files(parts):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(template() / file, folder / file)  # Writable, even if the package is not.


def create_workspace(folder: Path) -> None:
    """Copy the shipped studies, notebooks and profiles to `folder`. Nothing is overwritten."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file. Name a folder.")
    if taken := [part for part in PARTS if (folder / part).exists()]:
        raise InputError(f"{folder}: it has {', '.join(taken)} already. Name a new folder.")
    copy_parts(PARTS, folder)
    if not (folder / ".gitignore").exists():
        write_text(folder / ".gitignore", _IGNORED)
