"""The loader that strategies, objectives and families share."""

import sys

import pytest
from helpers import RETRIEVAL_ONLY, maskmill
from runs import plan_of, prepare, train

from maskmill.core.errors import InputError
from maskmill.core.plugins import find_plugin, user_errors
from maskmill.core.settings import plain
from maskmill.planning.preflight import preflight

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


PICK = (
    "\ndef pick(captions, rate, draws, {options}):\n    return captions.maskable & ({scale} > 0)\n"
)
STUDY = RETRIEVAL_ONLY + "grid: {strategies: [user:pick], finetune_seeds: [0]}\n"
COMPILED = "import os, pyarrow\nread = lambda file: int(pyarrow.memory_map(file).read())\n"
ELSEWHERE = "sys.path.insert(0, str(HERE / 'elsewhere'))\n"


@pytest.fixture
def user_of(tmp_path, monkeypatch):
    """Return a function that writes the strategy user:pick, beside the files that it may use."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "on_path"), *sys.path])
    for name, text in {
        "elsewhere/far.py": "import farther\nSCALE = 1 * farther.SCALE",
        "elsewhere/farther.py": "SCALE = 1",
        "on_path/pack/__init__.py": "",
        "on_path/pack/inner.py": "SCALE = 1",
        "near.py": "SCALE = 1",
        "scale1.txt": "1",
        "lists/scale.txt": "1",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def write(top, scale, options=""):
        imports = "import importlib, pathlib, sys\nHERE = pathlib.Path(__file__).parent\n"
        code = imports + top + PICK.format(options=options, scale=scale)
        (tmp_path / "user.py").write_text(code + "pick.needs_pmi = False")

    yield write
    for name in ("far", "farther", "pack", "pack.inner", "near"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("top", "scale", "edited"),
    [
        (ELSEWHERE + "from far import SCALE", "SCALE", "elsewhere/far.py"),
        (ELSEWHERE + "import far", "far.SCALE", "elsewhere/farther.py"),
        ("from pack.inner import SCALE", "SCALE", "on_path/pack/inner.py"),
        ("", "importlib.import_module('near').SCALE", "near.py"),
        ("SCALE = int((HERE / f'scale{1}.txt').read_text())", "SCALE", "scale1.txt"),
        ("", "int((HERE / 'lists' / 'scale.txt').read_text())", "lists/scale.txt"),
        ("import numpy\nPATH = 'scale1.txt'", "numpy.loadtxt(PATH)", "scale1.txt"),
        ("", "int(open(path).read())", "lists/scale.txt"),
        # pyarrow opens a file where Python does not see it.
        (COMPILED, "read(os.path.join(HERE, 'lists', 'scale.txt'))", "lists/scale.txt"),
        (COMPILED, "read(f'{HERE}/lists/scale.txt')", "lists/scale.txt"),
        (COMPILED + "open('log.txt', 'w')", "read('scale1.txt')", "scale1.txt"),
    ],
)
def test_a_module_anywhere_and_a_file_that_is_read_are_part_of_the_name(
    tmp_path, user_of, top, scale, edited
):
    has_option = "(path)" in scale
    user_of(top, scale, "path" if has_option else "")
    study = STUDY + has_option * f"pretrain: {{strategy_options: {{path: {edited}}}}}"
    plan = plan_of(tmp_path, study)
    assert str(tmp_path) not in repr(plain(plan.runs[0]))
    preflight(plan, set(), [])
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("1", "2"))
    assert plan_of(tmp_path, study).runs[0].name != plan.runs[0].name


def test_a_table_that_the_module_caches_names_its_runs_from_the_first_start(tmp_path, user_of):
    caching = (
        "F = HERE / f'cache{1}.txt'\nS = int(F.read_text()) if F.exists() else F.write_text('1')"
    )
    user_of(caching, "S")
    assert "cache1.txt" in plan_of(tmp_path, STUDY).runs[0].helpers


def test_a_log_that_the_strategy_writes_renames_nothing(tmp_path, user_of):
    user_of("", "open('log.txt', 'a').write('called')")
    plan = plan_of(tmp_path, STUDY)
    preflight(plan, set(), [])
    assert (tmp_path / "log.txt").exists()
    assert plan_of(tmp_path, STUDY).runs[0].name == plan.runs[0].name


@pytest.mark.parametrize(
    ("scale", "file"),
    [
        ("int(open(f'scale{1}.txt').read())", "scale1.txt"),
        ("importlib.import_module('ne' + 'ar').SCALE", "near.py"),
    ],
)
def test_a_file_that_only_a_call_reveals_is_refused(tmp_path, user_of, scale, file):
    user_of("", scale)
    with pytest.raises(InputError, match=f"{file} is not part of the run's name"):
        preflight(plan_of(tmp_path, STUDY), set(), [])


def test_a_job_refuses_a_file_that_was_edited_after_its_run_was_named(tmp_path, user_of):
    user_of("", "int(open('scale1.txt').read())")
    results, names = prepare(tmp_path, STUDY)
    (tmp_path / "scale1.txt").write_text("2")
    outcome = maskmill("train", results / "runs" / names[0], "--accelerator=cpu")
    assert outcome.code == 2
    assert "scale1.txt is not part of the run's name" in outcome.err
    (tmp_path / "scale1.txt").write_text("1")
    train(results / "runs" / names[0])
