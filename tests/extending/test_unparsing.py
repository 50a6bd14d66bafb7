"""A plug-in's text, and so its runs' names, is the same on every supported Python."""

import ast
import sys

import pytest
from helpers import ROOT

from maskmill.core.plugins import bare_code
from maskmill.core.unparsing import with_stable_quotes


# Each is as Python 3.11 writes it.
@pytest.mark.parametrize(
    "code",
    [
        """f"{row['arm']} won\"""",
        """f'{a}{{b}}\\n{c!r:>{width}.2f}'""",
        """f"{(a if b else 'c')}\"""",
        """f'{ {1: 2}[1]}'""",
        """f"{', '.join((f'{x}%' for x in xs))}\"""",
    ],
)
def test_f_strings_keep_the_quotes_of_python_3_11(tmp_path, code):
    (tmp_path / "mine.py").write_text(code)
    assert bare_code(tmp_path / "mine.py") == code
    assert with_stable_quotes(ast.parse(code)) == code


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Python 3.11 is the reference")
def test_our_quoting_equals_that_of_python_3_11_on_all_our_source():
    for path in sorted((ROOT / "src").rglob("*.py")):
        code = path.read_text()
        assert with_stable_quotes(ast.parse(code)) == ast.unparse(ast.parse(code)), path
