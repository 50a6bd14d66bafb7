"""The loader that strategies, objectives and families share."""

import sys

import pytest
from runs import plan_of

from maskmill.errors import InputError
from maskmill.plugins import find_plugin, user_errors

FILES = {
    "mine.py": "import json\nimport numpy\nfrom lib import deep\n\n\n"
    "def pick(captions, rate, draws):\n    import late\n"
    "    return captions.maskable & (deep.value() + late.VALUE > 0)\n",
    "late.py": "VALUE = 1  # imported inside a function\n",
    "lib/__init__.py": "",
    "lib/deep.py": "from .deeper import VALUE\n\n\ndef value():\n    return 10 // VALUE\n",
    "lib/deeper.py": "VALUE = 2\n",
    "unused.py": "VALUE = 3\n",
    "json.py": "raise SystemExit('the standard library comes first')\n",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lib").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_loader_finds_the_user_s_modules_at_any_depth_and_no_library(folder):
    helpers = find_plugin("mine:pick", [folder]).helpers
    assert list(helpers) == ["late.py", "lib/__init__.py", "lib/deep.py", "lib/deeper.py"]


@pytest.mark.parametrize(
    ("file", "text", "renames"),
    [
        ("lib/deeper.py", "VALUE = 5", True),
        ("late.py", "VALUE = 5", True),
        ("late.py", '"""A docstring."""\nVALUE = (1)', False),
        ("unused.py", "VALUE = 5", False),
    ],
)
def test_editing_a_helper_renames_the_runs(folder, file, text, renames):
    def names():
        return {run.name for run in plan_of(folder, "grid: {strategies: [mine:pick]}").runs}

    before = names()
    (folder / file).write_text(text)
    assert names() & before == (set() if renames else before)


def test_each_version_runs_its_own_helpers_in_one_process_even_once_the_files_are_gone(folder):
    first = find_plugin("lib.deep:value", [folder])
    (folder / "lib/deeper.py").write_text("VALUE = 5")
    second = find_plugin("lib.deep:value", [folder])
    (folder / "lib/deeper.py").unlink()
    assert first.load()() == 5
    assert second.load()() == 2
    assert "lib" not in sys.modules


def test_an_error_shows_the_user_s_frames_and_none_of_ours(folder):
    (folder / "lib/deeper.py").write_text("VALUE = 0")
    (folder / "outer.py").write_text("import lib.deep\n\n\ndef run():\n    lib.deep.value()\n")
    with pytest.raises(InputError) as caught, user_errors("outer:run"):
        find_plugin("outer:run", [folder]).load()()
    first, *frames = str(caught.value).splitlines()
    assert first.startswith(f"{folder}/lib/deep.py, line 5: outer:run raised ZeroDivisionError")
    assert [line.strip() for line in frames] == [
        f"{folder}/outer.py, line 5, in run",
        "lib.deep.value()",
        f"{folder}/lib/deep.py, line 5, in value",
        "return 10 // VALUE",
    ]


def test_a_module_that_no_longer_imports_still_names_its_finished_runs(folder):
    (folder / "mine.py").write_text("import not_installed_here\npick = not_installed_here.pick")
    assert plan_of(folder, "grid: {strategies: [mine:pick]}").runs[0].pmi
