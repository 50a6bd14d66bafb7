"""Keep envs/ in step with pyproject.toml.

python envs/pins.py            check: resolve again with uv, and compare
python envs/pins.py --write    pin again; arguments after it are uv's
"""

import difflib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER = "# Written by `python envs/pins.py --write`. Do not edit.\n"
# It needs pandas 2, so it has an environment of its own. It imports wandb, which we never enable.
IMG2DATASET = "img2dataset==1.47.0\nwandb<0.23"


def pin_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def conda_file(pins: list[str]) -> str:
    """conda supplies Python and curl. The packages are pip's, so both routes run the same code."""
    head = "name: maskmill\nchannels: [conda-forge, nodefaults]\ndependencies:\n"
    tools = "".join(f"  - {tool}\n" for tool in ("python=3.11", "curl", "pip", "pip:"))
    return HEADER + head + tools + "".join(f'      - "{pin}"\n' for pin in pins)


def _resolve(root: Path, path: Path, arguments: list[str], wanted: str = "") -> list[str]:
    """uv keeps the versions that the file at `path` already has, where it can."""
    resolve = [sys.executable, "-m", "uv", "pip", "compile", *arguments]
    options = ["--universal", "--python-version=3.11", "--no-header", "--no-annotate", "--quiet"]
    subprocess.run([*resolve, *options, "-o", path], input=wanted, text=True, cwd=root, check=True)
    pins = pin_lines(path.read_text())
    path.write_text(HEADER + "".join(f"{pin}\n" for pin in pins))
    return pins


def write(root: Path, folder: Path, uv_arguments: list[str]) -> None:
    """Pin the project in `root`, in the files of `folder`."""
    ours = ["pyproject.toml", "--extra", "dev", *uv_arguments]
    pins = _resolve(root, folder / "requirements.txt", ours)
    (folder / "conda.yaml").write_text(conda_file(pins))
    # It asks for the dataclasses backport, which Python 3.11 cannot install.
    crawler = ["-", "--no-emit-package", "dataclasses", *uv_arguments]
    _resolve(root, folder / "img2dataset.txt", crawler, IMG2DATASET)


def differences(root: Path = ROOT) -> str:
    """Return what pinning again would change, as a diff."""
    lines: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        write(root, fresh := shutil.copytree(root / "envs", Path(scratch, "envs")), [])
        for name in ("requirements.txt", "conda.yaml", "img2dataset.txt"):
            old = (root / "envs" / name).read_text().splitlines()
            new = (fresh / name).read_text().splitlines()
            lines += difflib.unified_diff(old, new, name, name, n=0, lineterm="")
    return "\n".join(lines)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write(ROOT, ROOT / "envs", sys.argv[2:])
    elif out_of_step := differences():
        sys.exit(f"{out_of_step}\nRun `python envs/pins.py --write`.")
    else:
        print("The pins are in step with pyproject.toml.")
