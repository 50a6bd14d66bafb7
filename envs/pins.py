"""Keep envs/ in step with pyproject.toml.

python envs/pins.py            check, in the installed environment
python envs/pins.py --write    pin again, with uv (`pip install uv`); arguments after it are uv's
"""

import importlib.metadata
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
HEADER = "# Written by `python envs/pins.py --write`. Do not edit.\n"
# It needs pandas 2, so it has an environment of its own. It imports wandb, which we never enable.
IMG2DATASET = "img2dataset==1.47.0\nwandb<0.23"
PLATFORMS = {
    "Linux": {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"},
    "macOS": {"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64"},
}


def pin_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def conda_file(pins: list[str]) -> str:
    """conda supplies Python and curl. The packages are pip's, so both routes run the same code."""
    head = "name: maskmill\nchannels: [conda-forge, nodefaults]\ndependencies:\n"
    tools = "".join(f"  - {tool}\n" for tool in ("python=3.11", "curl", "pip", "pip:"))
    return HEADER + head + tools + "".join(f'      - "{pin}"\n' for pin in pins)


def _applies(requirement: Requirement, platform: dict[str, str], extras: set[str]) -> bool:
    marker = requirement.marker
    return not marker or any(marker.evaluate(platform | {"extra": e}) for e in {"", *extras})


def _unmet(wanted: list[Requirement], pins: list[str], system: str) -> Iterator[str]:
    """Follow the dependencies as `system` would, through the metadata that is installed here."""
    platform = PLATFORMS[system]
    versions = {
        canonicalize_name(pin.name): next(iter(pin.specifier)).version
        for pin in map(Requirement, pins)
        if _applies(pin, platform, set())
    }
    waiting, seen, used, whole = list(wanted), set(), set(), True
    while waiting:
        if (requirement := waiting.pop()) in seen:
            continue
        seen.add(requirement)
        used.add(name := canonicalize_name(requirement.name))
        if name not in versions or not requirement.specifier.contains(versions[name], True):
            yield f"on {system}, {requirement} is needed and the pin is {versions.get(name)}"
            continue
        try:
            needs = map(Requirement, importlib.metadata.requires(name) or ())
        except importlib.metadata.PackageNotFoundError:  # One for the other system alone.
            whole = False
            continue
        waiting += [need for need in needs if _applies(need, platform, requirement.extras)]
    if whole:
        yield from (f"on {system}, nothing needs {name}" for name in sorted(set(versions) - used))


def problems(root: Path = ROOT) -> list[str]:
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    wanted = [*map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"])]
    pins = pin_lines((root / "envs/requirements.txt").read_text())
    if loose := [pin for pin in pins if [s.operator for s in Requirement(pin).specifier] != ["=="]]:
        return [f"{pin} is not an exact pin" for pin in loose]
    found = [problem for system in PLATFORMS for problem in _unmet(wanted, pins, system)]
    if (root / "envs/conda.yaml").read_text() != conda_file(pins):
        found.append("envs/conda.yaml differs from envs/requirements.txt")
    return found


def _resolve(path: Path, arguments: list[str], wanted: str = "") -> list[str]:
    # uv keeps the versions that the file already has, where it can.
    resolve = ["uv", "pip", "compile", *arguments, "--universal", "--python-version", "3.11"]
    style = ["--no-header", "--no-annotate", "--quiet", "-o", str(path)]
    subprocess.run([*resolve, *style], input=wanted, text=True, cwd=ROOT, check=True)
    pins = pin_lines(path.read_text())
    path.write_text(HEADER + "".join(f"{pin}\n" for pin in pins))
    return pins


def write(uv_arguments: list[str]) -> None:
    ours = ["pyproject.toml", "--extra", "dev", *uv_arguments]
    pins = _resolve(ROOT / "envs/requirements.txt", ours)
    (ROOT / "envs/conda.yaml").write_text(conda_file(pins))
    # It asks for the dataclasses backport, which Python 3.11 cannot install.
    crawler = ["-", "--no-emit-package", "dataclasses", *uv_arguments]
    _resolve(ROOT / "envs/img2dataset.txt", crawler, IMG2DATASET)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write(sys.argv[2:])
    elif out_of_step := problems():
        sys.exit("\n".join([*out_of_step, "Run `python envs/pins.py --write`."]))
    else:
        print("The pins are in step with pyproject.toml.")
