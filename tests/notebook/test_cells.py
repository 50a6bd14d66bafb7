"""Plug-ins that are defined in a notebook's cells."""

import sys

import numpy as np
import pytest
from helpers import write_study
from IPython.core.interactiveshell import InteractiveShell

from maskmill import InputError, Study, plugin_name
from maskmill.api.cells import module_code


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Return a function that runs a cell in IPython, and returns the notebook's variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    shell = InteractiveShell()

    def run(code):
        shell.run_cell(code).raise_error()
        return shell.user_ns

    yield run
    shell.cleanup()


def reloaded(definition):
    """Return the definition as a job would get it: from its module's code alone."""
    module = {}
    exec(module_code(definition), module)
    return module[definition.__name__]


def run_names(tmp_path, strategy):
    study = Study({"extends": write_study(tmp_path), "grid": {"strategies": [strategy]}})
    return {run["name"] for run in study.status()["runs"]}


def test_a_function_takes_along_what_it_uses_from_other_cells(cell):
    cell("import numpy as np\nfrom math import sqrt\nWEIGHTS = {'a': np.array([1.0, 4.0])}")
    cell("unrelated = open\ndef scaled(x):\n    return sqrt(x) * WEIGHTS['a']")
    mine = cell("def mine(x):\n    return np.sum(scaled(x))\nmine.needs_pmi = False")["mine"]
    assert reloaded(mine)(9) == 15
    assert reloaded(mine).needs_pmi is False
    assert "unrelated" not in module_code(mine)


def test_a_class_and_a_closure_are_saved(cell):
    cell("class Base:\n    factor = 3")
    names = cell(
        "class Loss(Base):\n    def loss(self, x):\n        return self.factor * x\n"
        "def make(power):\n    def raised(x):\n        return x**power\n    return raised\n"
        "cubed = make(3)"
    )
    assert reloaded(names["Loss"])().loss(2) == 6
    assert reloaded(names["cubed"])(2) == 8


STRATEGY = """
def mine(captions, rate, draws):  # {comment}
    return np.isin(captions.words, WORDS)
"""


def test_runs_are_renamed_by_what_the_strategy_uses_and_by_nothing_else(cell, tmp_path):
    cell("import numpy as np\nWORDS = {'red', 'blue'}")
    first = run_names(tmp_path, cell(STRATEGY.format(comment="one"))["mine"])
    assert run_names(tmp_path, cell(STRATEGY.format(comment="two"))["mine"]) == first
    assert not run_names(tmp_path, cell("WORDS = {'red'}")["mine"]) & first


@pytest.mark.parametrize(
    "definition",
    [
        "def mine(x, scale=scale):\n        return x * scale",
        "def mine(x, *, by=2 * scale):\n        return x * by / 2",
        "def mine(x, by=float(scale)):\n        return x * by",
        "def mine(x, by=scale, same=lambda y: y):\n        return same(x) * by",
        "import functools, operator\n"
        "    def mine(x, times=functools.partial(operator.mul, scale)):\n        return times(x)",
        "def times(x, by=scale):\n        return x * by\n"
        "    def mine(x, helper=times):\n        return helper(x)",
        "class Times:\n        def of(self, x, by=scale):\n            return x * by\n"
        "    def mine(x, kind=Times):\n        return kind().of(x)",
    ],
)
def test_a_default_argument_keeps_the_value_that_it_was_defined_with(cell, definition):
    made = cell(f"made = []\nfor scale in (3, 5):\n    {definition}\n    made.append(mine)")["made"]
    assert [reloaded(each)(10) for each in made] == [30, 50]


def test_a_decorator_whose_argument_has_moved_on_is_refused(cell):
    cell("def scaled(by):\n    return lambda f: setattr(f, '_by', by) or f")
    loop = "for scale in (3, 5):\n    @scaled(scale)\n    def mine():\n        pass\n"
    first, last = cell(f"made = []\n{loop}    made.append(mine)")["made"]
    assert reloaded(last)._by == 5
    with pytest.raises(InputError, match="the value that scale had then"):
        module_code(first)


def test_a_value_that_a_cell_sets_in_a_module_is_saved(cell, tmp_path, monkeypatch):
    (tmp_path / "my_config.py").write_text("SCALE = 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    cell("import my_config\nmy_config.SCALE = 0.1")
    code = module_code(cell("def mine():\n    return my_config.SCALE")["mine"])
    assert "my_config.SCALE = 0.1" in code


def test_a_default_argument_that_is_still_right_leaves_the_code_as_it_is(cell):
    mine = cell("SCALE = 2\ndef mine(x, a=SCALE, b=1 / 3):\n    return x")["mine"]
    assert module_code(mine) == "SCALE = 2\n\n\ndef mine(x, a=SCALE, b=1 / 3):\n    return x\n"


@pytest.mark.parametrize(
    "edit", ["WORDS = ['blue']", STRATEGY.format(comment="").replace("np.isin", "~np.isin")]
)
def test_a_study_whose_strategy_was_edited_since_is_refused_until_the_edit_has_a_study(
    cell, tmp_path, edit
):
    def study_of(names):
        return Study({"extends": write_study(tmp_path), "grid.strategies": [names["mine"]]})

    first = study_of(cell("import numpy as np\nWORDS = ['red']" + STRATEGY.format(comment="")))
    cell(STRATEGY.format(comment="Only a comment is new."))
    before = first.status()
    edited = cell(edit)
    for method in (first.run, first.scores, first.outcomes):
        with pytest.raises(InputError, match=r"mine, or something that it uses, has changed"):
            method()
    assert study_of(edited).status() != before
    assert first.status() == before


def test_a_name_that_was_taken_before_an_edit_stands_for_the_edited_function(cell, tmp_path):
    first = cell("import numpy as np\nWORDS = ['red']" + STRATEGY.format(comment=""))["mine"]
    name = plugin_name(first)
    edited = cell(STRATEGY.format(comment="").replace("np.isin", "~np.isin"))["mine"]
    assert run_names(tmp_path, name) == run_names(tmp_path, edited) != run_names(tmp_path, first)


def test_an_attribute_that_a_later_line_gives_a_class_is_saved(cell):
    cell("class Loss:\n    weight = 1.0\n    def loss(self):\n        return self.weight")
    assert reloaded(cell("Loss.weight = 0.2")["Loss"])().loss() == 0.2


def test_editing_a_module_that_a_cell_imports_renames_the_runs(cell, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "lib")
    (tmp_path / "lib/my_words.py").write_text("WORDS = ['red']")
    code = STRATEGY.format(comment="").replace("WORDS", "my_words.WORDS")
    mine = cell("import numpy as np\nimport my_words" + code)["mine"]
    first = run_names(tmp_path, mine)
    (tmp_path / "lib/my_words.py").write_text("WORDS = ['blue']")
    assert not run_names(tmp_path, mine) & first


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("mine = lambda captions, rate, draws: 1", "Define it with `def` or `class`"),
        ("def mine():\n    return missing", "mine uses missing, which is not defined"),
        ("items = iter([])\ndef mine():\n    return items", "uses items, of type list_iterator"),
        ("big = list(range(10**6))\ndef mine():\n    return big", "over 1,000,000 characters"),
    ],
)
def test_what_cannot_be_saved_is_refused_with_the_fix(cell, code, told):
    with pytest.raises(InputError, match=told):
        module_code(cell(code)["mine"])


def test_numpy_values_and_dotted_keys_give_the_same_runs_as_plain_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = Study(write_study(tmp_path))
    plain = study.copy(grid={"rates": [0.25, 0.5]})
    other = study.copy({"grid.rates": np.array([0.25, 0.5])})
    assert plain.status() == other.status()
    assert plain.plan()["pretrain_runs"] == 2
    assert study.plan()["pretrain_runs"] == 1


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"grid": {"rate": [0.5]}}, r"^grid\.rate: .*Did you mean 'rates'"),
        ({"grid": {"strategies": ["unifrom"]}}, "Did you mean 'uniform'"),
        ({"title": object()}, "title: a study cannot hold"),
    ],
)
def test_a_wrong_key_is_refused_at_once_and_nothing_is_written(
    tmp_path, monkeypatch, changes, told
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=told):
        Study("demo").copy(changes)
    assert list(tmp_path.iterdir()) == []
