"""Have uv build an environment from its pins. This file needs the standard library alone.

python envs/install.py               .venv, with maskmill and spaCy's model
python envs/install.py cpu           the same, with another build of torch: cpu, cu126 or default
python envs/install.py img2dataset   .venv-img2dataset
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = ROOT / "envs/requirements.txt"
MODEL = "en_core_web_sm"
MODEL_VERSION = "3.8.0"
MODEL_WHEEL = (
    "https://github.com/explosion/spacy-models/releases/download/"
    f"{MODEL}-{MODEL_VERSION}/{MODEL}-{MODEL_VERSION}-py3-none-any.whl"
)
# The default is PyPI's build, for CUDA 13. cu126 runs on a V100, and on drivers from 525. uv's
# `auto` is not offered: on a login node with no GPU, it would install the CPU build for the jobs.
TORCH_BUILDS = ("default", "cpu", "cu126")
_GPU_LIBRARIES = re.compile(r"nvidia-|cuda-|triton==")
_FAILED = "Error: the install failed, for the reason above. Run ./run again to go on."


def succeeds(*command: str | Path, quiet: bool = False) -> bool:
    return subprocess.run(command, capture_output=quiet, check=False).returncode == 0


def require(*command: str | Path) -> None:
    if not succeeds(*command):
        sys.exit(_FAILED)


def find_uv() -> Path:
    """Return the pinned uv, which pip installs into .venv-uv the first time."""
    (pin,) = (line for line in PINS.read_text().splitlines() if line.startswith("uv=="))
    folder = ROOT / ".venv-uv" / pin.removeprefix("uv==")
    if not (folder / "bin/uv").exists():
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-user", "--upgrade")
        require(*pip, "--root-user-action=ignore", f"--target={folder}", pin)
    return folder / "bin/uv"


def use_pip_index() -> None:
    """Give uv the package index that pip is set to use. Many clusters reach only a mirror."""
    command = (sys.executable, "-m", "pip", "config", "list")
    settings = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    # The environment's value comes first in this list, as it does for pip.
    index = re.search(r"(?m)^[^=]*\.index-url='(.+)'$", settings)
    if index:
        os.environ.setdefault("UV_DEFAULT_INDEX", index[1])


def pins_for(build: str, pins: Path, venv: Path) -> Path:
    """Return the pins to install. Another build of torch brings its own GPU libraries, or none."""
    if build == "default":
        return pins
    lines = [line for line in pins.read_text().splitlines() if not _GPU_LIBRARIES.match(line)]
    reduced = venv / f"maskmill-pins-{build}.txt"
    reduced.write_text("\n".join(lines) + "\n")
    return reduced


def install_packages(venv: Path, pins: Path, *project: Path, build: str | None = None) -> None:
    """Install again whenever the pins change or the folder moves. The last `build` is kept."""
    python = venv / "bin/python"
    stamp = venv / "maskmill-pins"
    choice = venv / "maskmill-torch"
    earlier_build = choice.read_text() if choice.exists() else "default"
    build = build or earlier_build
    described = (pins, *(folder / "pyproject.toml" for folder in project))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in described))
    wanted = f"{ROOT}\n{digest.hexdigest()}\n"
    found = stamp.read_text() if stamp.exists() else ""
    if found == wanted and python.exists() and build == earlier_build:
        return

    print(f"Installing into {venv}. The first time, this takes a few minutes.", flush=True)
    uv = find_uv()
    use_pip_index()
    has_moved = bool(found) and not found.startswith(f"{ROOT}\n")
    # Two builds of torch would overwrite each other's libraries.
    if has_moved or build != earlier_build or not python.exists():
        require(uv, "venv", "--quiet", "--clear", "--seed", f"--python={sys.executable}", venv)
    choice.write_text(build)
    install = (uv, "pip", "install", "--quiet", "--compile-bytecode", f"--python={python}")
    # The default pins are complete. Another build of torch must be free to add its libraries.
    source = "--no-deps" if build == "default" else f"--torch-backend={build}"
    editable = [f"--editable={folder}" for folder in project]
    require(*install, source, f"--requirements={pins_for(build, pins, venv)}", *editable)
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


def main(arguments: list[str]) -> None:
    if arguments == ["img2dataset"]:
        install_packages(ROOT / ".venv-img2dataset", ROOT / "envs/img2dataset.txt")
        return
    if arguments and (len(arguments) > 1 or arguments[0] not in TORCH_BUILDS):
        given = " ".join(arguments)
        sys.exit(f"Error: {given} is not a build of torch. Give one of {', '.join(TORCH_BUILDS)}.")
    install_packages(ROOT / ".venv", PINS, ROOT, build=arguments[0] if arguments else None)
    install_model(ROOT / ".venv")


if __name__ == "__main__":
    main(sys.argv[1:])
