"""Checking a folder of LaTeX tables."""

import re
import shutil
import subprocess

import pytest


def compiles(folder, around=r"\input{%s}"):
    """Assert that each table with a ± explains it, and that pdfLaTeX fits them all on the page."""
    for table in folder.glob("*.tex"):
        head, _, body = table.read_text().partition(r"\begin{tabular}")
        if r"\pm" in body:
            assert r"\pm" in head, table.name
            assert "standard error" in head, table.name
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed, so the LaTeX tables are not compiled")
    tables = "".join(f"{around % p.name}\\clearpage\n" for p in folder.glob("*.tex"))
    page = f"\\documentclass{{article}}\\begin{{document}}\n{tables}\\end{{document}}"
    (folder / "all.latex").write_text(page)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.latex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Float too large" not in done.stdout
    too_wide = re.findall(r"Overfull \\hbox \(([\d.]+)pt", done.stdout)
    assert max(map(float, too_wide), default=0) < 10, done.stdout[-2000:]
