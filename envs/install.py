"""Build an environment from its pins. Standard library only.

python envs/install.py               .venv, with maskmill and spaCy's model
python envs/install.py cu126         the same, with another build of torch; `default` goes back
python envs/install.py img2dataset   .venv-img2dataset
"""

import hashlib
import importlib.util
import re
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
# The pinned torch is built for CUDA 13. This build runs on a V100, and on drivers from 525.
TORCH_BUILDS = ("default", "cu126")
_TORCH, _ITS_LIBRARIES = r"torch(vision)?==", r"nvidia-|cuda-|triton=="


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


def install_pins(python: Path, pins: Path, build: str) -> bool:
    """The pins are complete, so pip resolves nothing. Another torch brings its own libraries."""
    install = (python, "-m", "pip", "install", "--quiet", "--no-deps")
    if build == "default":
        return succeeds(*install, "--requirement", pins)
    lines = pins.read_text().splitlines()
    others = python.parents[1] / "maskmill-pins-without-torch.txt"
    others.write_text("\n".join(x for x in lines if not re.match(f"{_TORCH}|{_ITS_LIBRARIES}", x)))
    torch = [line.split()[0] for line in lines if re.match(_TORCH, line)]
    by_uv = (python, "-m", "uv", "pip", "install", "--python", python, "--constraint", others)
    return succeeds(*install, "--requirement", others) and succeeds(
        *by_uv, f"--torch-backend={build}", *torch
    )


def install_packages(venv: Path, pins: Path, *project: Path, build: str | None = None) -> None:
    """Install again whenever the pins change or the folder moves. The last `build` is kept."""
    python, stamp, choice = venv / "bin/python", venv / "maskmill-pins", venv / "maskmill-torch"
    earlier = choice.read_text() if choice.exists() else "default"
    build = build or earlier
    described = (pins, *(folder / "pyproject.toml" for folder in project))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in described))
    wanted = f"{ROOT}\n{digest.hexdigest()}\n"
    found = stamp.read_text() if stamp.exists() else ""
    if found == wanted and python.exists() and build == earlier:
        return
    print(f"Installing into {venv}. The first time, this takes a few minutes.", flush=True)
    pip = (str(python), "-m", "pip")
    moved = found and not found.startswith(f"{ROOT}\n")
    is_kept = not moved and build == earlier  # Two builds' libraries would overwrite each other.
    usable = is_kept and python.exists() and succeeds(*pip, "--version", quiet=True)
    if is_made := usable or create(venv):
        choice.write_text(build)
    if not (
        is_made
        and install_pins(python, pins, build)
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
    elif (chosen := next(iter(sys.argv[1:]), None)) not in (None, *TORCH_BUILDS):
        sys.exit(f"Error: {chosen} is no build of torch. Give {' or '.join(TORCH_BUILDS)}.")
    else:
        install_packages(ROOT / ".venv", ROOT / "envs/requirements.txt", ROOT, build=chosen)
        install_model(ROOT / ".venv")
