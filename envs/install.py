"""Have uv build an environment from its pins. This file needs the standard library alone.

python envs/install.py               .venv, with maskmill and spaCy's model
python envs/install.py cpu           the same, with another build of torch: cpu, cu126 or default
python envs/install.py img2dataset   .venv-img2dataset
"""

import hashlib
import os
import platform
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
_MIN_GLIBC = (2, 28)  # torch has no wheels for an older one
# pip's settings for reaching packages, and the variable that tells each to uv.
_UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "cert": "SSL_CERT_FILE",
}


class InstallError(Exception):
    """A command has failed, and has printed why."""


def succeeds(*command: str | Path, quiet: bool = False) -> bool:
    return subprocess.run(command, capture_output=quiet, check=False).returncode == 0


def require(*command: str | Path) -> None:
    if not succeeds(*command):
        raise InstallError


def find_uv() -> Path:
    """Return the pinned uv, which pip installs into .venv-uv the first time."""
    (pin,) = (line for line in PINS.read_text().splitlines() if line.startswith("uv=="))
    folder = ROOT / ".venv-uv" / pin.removeprefix("uv==")
    if not (folder / "bin/uv").exists():
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-user", "--upgrade")
        require(*pip, "--root-user-action=ignore", f"--target={folder}", pin)
    return folder / "bin/uv"


def use_pip_settings() -> None:
    """Have uv reach packages as pip is set to. Many clusters reach only a mirror."""
    command = (sys.executable, "-m", "pip", "config", "list")
    settings = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    for key, variable in _UV_VARIABLES.items():
        values = dict(re.findall(rf"(?m)^(:env:|install|global)\.{key}='(.+)'$", settings))
        value = values.get(":env:") or values.get("install") or values.get("global") or ""
        words = value.replace("\\n", " ").split()
        if key == "find-links":  # pip passes over a folder that is missing, and uv would fail.
            value = ",".join(word for word in words if "://" in word or Path(word).exists())
        elif key == "extra-index-url" and words:
            value = " ".join(words)
            os.environ.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # as pip does
        if value:
            os.environ.setdefault(variable, value)


def pins_for(build: str, pins: Path, venv: Path) -> Path:
    """Return the pins to install. Another build of torch brings its own GPU libraries, or none."""
    if build == "default":
        return pins
    lines = [line for line in pins.read_text().splitlines() if not _GPU_LIBRARIES.match(line)]
    reduced = venv / f"maskmill-pins-{build}.txt"
    reduced.write_text("\n".join(lines) + "\n")
    return reduced


def _install(uv: Path, venv: Path, pins: Path, project: tuple[Path, ...], build: str) -> None:
    """Install into `venv`. uv fetches every package before it changes any."""
    install = (uv, "pip", "install", "--quiet", "--compile-bytecode", f"--python={venv}/bin/python")
    # The default pins are complete. Another build of torch must be free to add its libraries.
    source = "--no-deps" if build == "default" else f"--torch-backend={build}"
    editable = [f"--editable={folder}" for folder in project]
    require(*install, source, f"--requirements={pins_for(build, pins, venv)}", *editable)
    (venv / "maskmill-torch").write_text(build)


def _replace(uv: Path, venv: Path, pins: Path, project: tuple[Path, ...], build: str) -> None:
    """Build a new environment beside `venv`, and put it in its place only once it is complete."""
    # On NFS, the old files that a running job has open cannot be deleted.
    beside = tempfile.TemporaryDirectory(
        "", f"{venv.name}-", venv.parent, ignore_cleanup_errors=True
    )
    with beside as scratch:
        new = Path(scratch, venv.name)
        require(uv, "venv", "--quiet", "--relocatable", "--seed", f"--python={sys.executable}", new)
        _install(uv, new, pins, project, build)
        for kept in venv.glob(f"lib/python*/site-packages/{MODEL}*"):  # It is hard to get again.
            for site_packages in new.glob("lib/python*/site-packages"):
                shutil.copytree(kept, site_packages / kept.name)
        if venv.exists():
            venv.rename(Path(scratch, "old"))
        new.rename(venv)


def install_packages(venv: Path, pins: Path, *project: Path, build: str | None = None) -> None:
    """Install again whenever the pins change or the folder moves. The last `build` is kept."""
    exists = (venv / "bin/python").exists()
    stamp = venv / "maskmill-pins"
    choice = venv / "maskmill-torch"
    earlier_build = choice.read_text() if choice.exists() else "default"
    build = build or earlier_build
    described = (pins, *(folder / "pyproject.toml" for folder in project))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in described))
    wanted = f"{ROOT}\n{digest.hexdigest()}\n"
    found = stamp.read_text() if stamp.exists() else ""
    if found == wanted and exists and build == earlier_build:
        return

    print(f"Installing into {venv}. The first time, this takes a few minutes.", flush=True)
    has_moved = bool(found) and not found.startswith(f"{ROOT}\n")
    # Two builds of torch would overwrite each other's libraries.
    starts_afresh = has_moved or build != earlier_build or not exists
    try:
        uv = find_uv()
        use_pip_settings()
        (_replace if starts_afresh else _install)(uv, venv.resolve(), pins, project, build)
    except (InstallError, OSError) as error:
        reason = str(error) or "the reason is above"
        kept = (
            f" {venv} is as it was, with torch's {earlier_build} build."
            if found and project
            else ""
        )
        advice = "Run the same command to try again."
        if build != "default":
            advice += (
                f" The {build} build comes from PyTorch's own index. If that is out of reach, run "
                "`./run setup default`."
            )
        sys.exit(f"Error: the install failed ({reason}).{kept} {advice}")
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
    library, version = platform.libc_ver()
    if library == "glibc" and tuple(map(int, version.split(".")[:2])) < _MIN_GLIBC:
        sys.exit(
            f"Error: this system has glibc {version}, and torch needs 2.28 or later. Use a newer "
            "login node, or a container of a newer Linux."
        )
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
