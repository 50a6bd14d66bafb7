import shutil
import subprocess
import sys

from helpers import ROOT

SKIPPING = """
import pytest

@pytest.mark.skipif(True, reason="there is no GPU")
def test_allowed(): ...

def test_other():
    pytest.skip("Chromium is not installed")
"""


def test_ci_fails_a_skip_that_is_not_listed(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(SKIPPING)
    options = ["--only-allowed-skips", "-o", f"pythonpath={ROOT / 'tests'}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "1 failed, 1 skipped" in done.stdout
    assert "not allowed: Chromium is not installed" in done.stdout
