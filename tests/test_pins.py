import shutil

import pins
import pytest
from helpers import ROOT


def test_the_pins_are_in_step():
    assert pins.problems() == []


@pytest.mark.parametrize(
    ("file", "old", "new", "told"),
    [
        ("pyproject.toml", "torch==2.14.1", "torch==2.15.0", "torch==2.15.0 is needed"),
        ("pyproject.toml", '"jupyterlab>=4.4",', "", "nothing needs jupyterlab"),
        ("envs/requirements.txt", "\nappnope", "\n#appnope", "on macOS, appnope"),
        ("envs/requirements.txt", "\nrich==", "\nrich>=", "not an exact pin"),
        ("envs/conda.yaml", "torch==2.14.1", "torch==2.13.0", "conda.yaml differs"),
    ],
)
def test_the_check_notices_drift(tmp_path, file, old, new, told):
    shutil.copytree(ROOT / "envs", tmp_path / "envs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / file).write_text((ROOT / file).read_text().replace(old, new))
    assert any(told in problem for problem in pins.problems(tmp_path))
