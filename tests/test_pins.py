import os
import shutil
from pathlib import Path

import install
import pins
import pytest
from helpers import ROOT


@pytest.fixture
def uv_install(tmp_path, monkeypatch):
    """Install into a pretended environment. Return the commands, and the pins that uv is given."""
    commands = []

    def succeeds(*command):
        commands.append(list(map(str, command)))
        (tmp_path / "bin").mkdir(exist_ok=True)
        (tmp_path / "bin/python").touch()
        return True

    def run(build):
        commands.clear()
        install.install_packages(tmp_path, install.PINS, ROOT, build=build)
        words = [word for command in commands for word in command]
        files = [word.partition("=")[2] for word in words if word.startswith("--requirements=")]
        return words, "".join(Path(file).read_text() for file in files)

    monkeypatch.setattr(install, "succeeds", succeeds)
    monkeypatch.setattr(install, "find_uv", lambda: "uv")
    monkeypatch.setattr(install, "use_pip_index", lambda: None)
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


def test_the_choice_of_torch_is_kept_and_a_new_one_starts_afresh(uv_install, tmp_path):
    uv_install("cpu")
    assert uv_install(None) == ([], "")
    (tmp_path / "maskmill-pins").write_text(f"{ROOT}\nof older pins\n")
    words, _ = uv_install(None)
    assert "--torch-backend=cpu" in words
    assert "--clear" not in words
    assert "--clear" in uv_install("default")[0]


def test_an_unknown_build_is_refused_with_the_known_ones():
    with pytest.raises(SystemExit, match=r"auto is not a build of torch.*default, cpu, cu126"):
        install.main(["auto"])


def test_uv_is_given_the_mirror_that_pip_uses(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "file:///mirror/simple")
    monkeypatch.setenv("UV_DEFAULT_INDEX", "")
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    install.use_pip_index()
    assert os.environ["UV_DEFAULT_INDEX"] == "file:///mirror/simple"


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
