import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import install
import pins
import pytest
from helpers import ROOT
from packaging.requirements import Requirement


@pytest.fixture
def venv(tmp_path):
    return tmp_path / ".venv"


@pytest.fixture
def uv_install(venv, monkeypatch):
    """Install into a pretended environment. Return the commands, and the pins that uv is given."""

    def run(build, fails=False):
        words = []
        pinned = []

        def succeeds(*command):
            words.extend(map(str, command))
            if command[1] == "venv":
                (command[-1] / "lib/python3/site-packages").mkdir(parents=True)
                (command[-1] / "bin").mkdir()
                (command[-1] / "bin/python").touch()
                return True
            files = [word.partition("=")[2] for word in words if word.startswith("--requirements=")]
            pinned.extend(Path(file).read_text() for file in files)
            return not fails

        monkeypatch.setattr(install, "succeeds", succeeds)
        install.install_packages(venv, install.PINS, ROOT, build=build)
        return words, "".join(pinned)

    monkeypatch.setattr(install, "find_uv", lambda: "uv")
    monkeypatch.setattr(install, "use_pip_settings", lambda: None)
    return run


def test_the_default_build_has_cuda_whatever_the_machine_has(uv_install):
    words, pinned = uv_install(None)
    assert not [word for word in words if "torch-backend" in word]
    assert "\nnvidia-cublas==" in pinned
    assert "--seed" in words  # So .venv has pip.


@pytest.mark.parametrize("build", ["cpu", "cu126"])
def test_another_build_of_torch_leaves_out_the_pinned_cuda_libraries(uv_install, build):
    words, pinned = uv_install(build)
    assert f"--torch-backend={build}" in words
    assert "--no-deps" not in words
    assert "\ntorch==2.14.1" in pinned
    assert "nvidia" not in pinned


def test_the_choice_of_torch_is_kept_and_a_new_one_starts_afresh(uv_install, venv):
    uv_install("cpu")
    assert uv_install(None) == ([], "")
    (venv / "maskmill-pins").write_text(f"{ROOT}\nof older pins\n")
    words, _ = uv_install(None)
    assert "--torch-backend=cpu" in words
    assert "venv" not in words
    (venv / "lib/python3/site-packages/en_core_web_sm").mkdir()
    (venv / "lib/python3/site-packages/nvidia").mkdir()
    uv_install("default")
    assert [path.name for path in venv.glob("lib/*/site-packages/*")] == ["en_core_web_sm"]


def test_a_failed_install_leaves_the_environment_and_its_choice_of_torch(uv_install, venv):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in venv.parent.rglob("*")}

    uv_install(None)
    before = files()
    with pytest.raises(SystemExit, match=r"as it was.*`./run setup default`"):
        uv_install("cu126", fails=True)
    assert files() == before
    assert uv_install(None) == ([], "")


def test_the_package_takes_any_torch_from_2_11_and_the_pins_name_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert all(each in wanted["torch"] for each in ("2.11.0+cu126", "2.14.1", "2.15.0"))
    assert "0.26.0+cu126" in wanted["torchvision"]
    assert "\ntorch==" in install.PINS.read_text()


def test_a_system_that_is_too_old_for_torch_is_told_so(monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.17"))
    with pytest.raises(SystemExit, match=r"glibc 2\.17, and torch needs 2\.28"):
        install.main([])


def test_an_unknown_build_is_refused_with_the_known_ones():
    with pytest.raises(SystemExit, match=r"auto is not a build of torch.*default, cpu, cu126"):
        install.main(["auto"])


def test_uv_is_given_the_mirrors_and_the_certificate_that_pip_uses(monkeypatch, tmp_path):
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = file:///overridden\ncert = /site.pem\n"
        f"extra-index-url =\n  file:///a\n  file:///b\nfind-links = {tmp_path} {tmp_path}/gone\n"
    )
    own = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "PIP_INDEX_URL": "file:///mirror"}
    run = subprocess.run
    monkeypatch.setattr("subprocess.run", lambda *words, **keys: run(*words, env=own, **keys))
    monkeypatch.setattr("os.environ", {})
    install.use_pip_settings()
    assert os.environ == {
        "UV_DEFAULT_INDEX": "file:///mirror",
        "UV_INDEX": "file:///a file:///b",
        "UV_INDEX_STRATEGY": "unsafe-best-match",
        "UV_FIND_LINKS": str(tmp_path),
        "SSL_CERT_FILE": "/site.pem",
    }


@pytest.mark.slow  # uv asks the package index.
@pytest.mark.parametrize(
    ("file", "old", "new", "told"),
    [
        ("pyproject.toml", "rich>=14.0", "rich==14.2.0", "+rich==14.2.0"),
        ("pyproject.toml", '"jupyterlab>=4.4",', "", "-jupyterlab=="),
        ("envs/requirements.txt", "\nappnope", "\n#appnope", "+appnope=="),
        ("envs/requirements.txt", "\nrich==", "\nrich>=", "-rich>="),
        ("envs/conda.yaml", "torch==2.14.1", "torch==2.13.0", "--- conda.yaml"),
    ],
)
def test_the_check_notices_drift(tmp_path, file, old, new, told):
    shutil.copytree(ROOT / "envs", tmp_path / "envs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / file).write_text((ROOT / file).read_text().replace(old, new))
    assert told in pins.differences(tmp_path)


@pytest.mark.parametrize(
    ("cuda", "tag", "build"), [("13.0", "+cu126", "cu126"), ("12.6", "", "default")]
)
def test_advice_names_the_other_build_of_torch_by_a_command_that_exists(
    tmp_path, monkeypatch, cuda, tag, build
):
    from maskmill.training import gpus

    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "V100")
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_80"])
    monkeypatch.setattr("sys.prefix", str(tmp_path / ".venv"))
    pin = f"torch==={version('torch').partition('+')[0]}{tag} "
    assert f"`{sys.executable} -m pip install {pin}" in gpus.architecture_problem(0)

    (tmp_path / ".venv").mkdir()
    for name in ("run", ".venv/maskmill-pins"):
        (tmp_path / name).touch()
    assert f"`{tmp_path}/run setup {build}`" in gpus.architecture_problem(0)
    monkeypatch.chdir(tmp_path)
    assert f"`./run setup {build}`" in gpus.architecture_problem(0)
