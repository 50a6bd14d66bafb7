"""Weights on a file system that a group shares, where jobs get killed."""

import os
import signal
import stat
import subprocess
import sys

import pytest
import torch

from maskmill.core.files import lease
from maskmill.core.tensors import load_tensors, save_tensors

# The system kills this script when the file that it saves passes 4 kB.
KILLED = """
import pathlib, resource, signal, sys, torch
from maskmill.core.tensors import save_tensors
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
save_tensors(pathlib.Path(sys.argv[1]), "weights", {"w": torch.zeros(9999)}, {})
"""


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_the_umask_decides_who_can_read_weights(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        save_tensors(tmp_path / "weights", "weights", {"w": torch.ones(2)}, {})
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "weights").stat().st_mode) == mode


def test_a_killed_save_keeps_the_old_file_and_the_next_job_clears_the_rest(tmp_path):
    path = tmp_path / "weights"
    save_tensors(path, "weights", {"w": torch.ones(2)}, {})
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGXFSZ
    assert len(list(tmp_path.iterdir())) > 1
    with lease(tmp_path):
        assert {each.name for each in tmp_path.iterdir()} == {"weights", ".lease"}
    assert load_tensors(path, "weights")[0]["w"].tolist() == [1, 1]
