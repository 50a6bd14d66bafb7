"""Build an environment from its pins. Standard library only.

python envs/install.py               .venv, with maskmill and spaCy's model
python envs/install.py img2dataset   .venv-img2dataset
"""

import hashlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL, MODEL_VERSION = "en_core_web_sm", "3.8.0"
MODEL_WHEEL = (
    "https://github.com/explosion/spacy-models/releases/download/"
    f"{MODEL}-{MODEL_VERSION}/{MODEL}-{MODEL_VERSION}-py3-none-any.whl"
)


def succeeds(*command: str | Path, quiet: bool = False) -> bool:
    return subprocess.run(command, capture_output=quiet, check=False).returncode == 0


def create(venv: Path) -> bool:
    if importlib.util.find_spec("ensurepip"):
        return succeeds(sys.executable, "-m", "venv", "--clear", venv)
    # Debian ships Python without ensurepip. The outer pip can then install one.
    outer_pip = (sys.executable, "-m", "pip", "--python", str(venv / "bin/python"))
    return succeeds(sys.executable, "-m", "venv", "--clear", "--without-pip", venv) and succeeds(
        *outer_pip, "install", "pip"
    )


def install_packages(venv: Path, pins: Path, *project: Path) -> None:
    """Install again whenever the pins change or the folder moves."""
    python, stamp = venv / "bin/python", venv / "maskmill-pins"
    described = (pins, *(folder / "pyproject.toml" for folder in project))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in described))
    wanted = f"{ROOT}\n{digest.hexdigest()}\n"
    found = stamp.read_text() if stamp.exists() else ""
    if found == wanted and python.exists():
        return
    print(f"Installing into {venv}. The first time, this takes a few minutes.", flush=True)
    pip = (str(python), "-m", "pip")
    moved = found and not found.startswith(f"{ROOT}\n")
    usable = not moved and python.exists() and succeeds(*pip, "--version", quiet=True)
    if not (
        (usable or create(venv))
        # The pins are complete, so there is nothing for pip to resolve.
        and succeeds(*pip, "install", "--quiet", "--no-deps", "--requirement", pins)
        and all(succeeds(*pip, "install", "--quiet", "--no-deps", "--editable", p) for p in project)
    ):
        sys.exit("Error: the install failed, for the reason above. Run ./run again to go on.")
    stamp.write_text(wanted)


def model_from_conda(site_packages: Path) -> bool:
    for tool in filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))):
        with tempfile.TemporaryDirectory() as scratch:
            prefix = Path(scratch, "model")
            channel = ("--override-channels", "--channel", "conda-forge")
            create_empty = (tool, "create", "--yes", "--prefix", str(prefix), *channel)
            package = f"spacy-model-{MODEL}={MODEL_VERSION}"
            # conda needs a Python in the prefix to place the files; micromamba does not.
            for extra in ((), ("python=3.11",)):
                if succeeds(*create_empty, "--no-deps", package, *extra, quiet=True):
                    for record in prefix.rglob(f"{MODEL}-*.dist-info"):
                        # The record goes last: it is what marks the model as installed.
                        for folder in (record.with_name(MODEL), record):
                            shutil.copytree(folder, site_packages / folder.name, dirs_exist_ok=True)
                        return True
                shutil.rmtree(prefix, ignore_errors=True)
    return False


def install_model(venv: Path) -> None:
    """The model is not on PyPI. The demo does without it, so failing here is no error."""
    site_packages = next(venv.glob("lib/python*/site-packages"))
    if any(site_packages.glob(f"{MODEL}-*.dist-info")):
        return
    print(f"Getting spaCy's {MODEL}.", flush=True)
    pip = (str(venv / "bin/python"), "-m", "pip", "install", "--no-deps")
    from_wheel = succeeds(*pip, "--retries", "0", "--timeout", "10", MODEL_WHEEL, quiet=True)
    if not (from_wheel or model_from_conda(site_packages)):
        print(
            f"Warning: {MODEL} came neither from GitHub nor from conda-forge. The demo needs no "
            "such model. For real captions, put micromamba or conda on the PATH and run "
            "`./run setup`.",
            file=sys.stderr,
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["img2dataset"]:
        install_packages(ROOT / ".venv-img2dataset", ROOT / "envs/img2dataset.txt")
    else:
        install_packages(ROOT / ".venv", ROOT / "envs/requirements.txt", ROOT)
        install_model(ROOT / ".venv")
