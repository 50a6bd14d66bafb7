import shutil

import install
import pins
import pytest
from helpers import ROOT


def test_another_build_of_torch_leaves_out_the_pinned_cuda_libraries(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(install, "succeeds", lambda *command: not commands.append(command))
    assert install.install_pins(tmp_path / "bin/python", ROOT / "envs/requirements.txt", "cu126")
    assert commands[1][-3:] == ("--torch-backend=cu126", "torch==2.14.1", "torchvision==0.29.1")
    others = commands[0][-1].read_text()
    assert ("\nuv==" in others, "nvidia" in others, "\ntorch==" in others) == (True, False, False)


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
