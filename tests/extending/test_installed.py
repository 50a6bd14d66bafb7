"""The wheel, a workspace made from it, and the tutorial and the examples in that workspace."""

import os
import re
import subprocess
import sys
import sysconfig
import venv

import nbformat
import pandas as pd
import pytest
from helpers import ROOT, maskmill, noise_image

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs commands in the workspace. The environment borrows this one's libraries, but a folder
    named in a .pth file brings no .pth files of its own, so the checkout is not among them."""
    folder = tmp_path_factory.mktemp("installed")
    venv.create(folder / "env", symlinks=True)
    (packages,) = folder.glob("env/lib/python*/site-packages")
    pip, python = [sys.executable, "-m", "pip", "--quiet"], folder / "env/bin/python"
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wheel], check=True)
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*words, cwd=folder / "my space"):
        done = subprocess.run([python, *words], cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout + done.stderr

    assert str(packages) in run("-c", "import maskmill; print(maskmill.__file__)", cwd=folder)
    run(folder / "env/bin/maskmill", "init", "my space", cwd=folder)
    run.space = folder / "my space"
    return run


def test_both_profiles_find_their_study_in_a_new_workspace(installed):
    assert "results/quickstart/report.html" in installed("-m", "snakemake", "--dry-run")
    on_slurm = installed("-m", "snakemake", "--profile", "slurm", "--dry-run")
    assert "results/quickstart/report.html" in on_slurm
    assert (installed.space / "results/reference/flickr8k/scores.csv").exists()


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "notebooks").mkdir()
    refused = maskmill("init", tmp_path)
    assert refused.code == 2
    assert "notebooks" in refused.err
    assert list(tmp_path.iterdir()) == [tmp_path / "notebooks"]


def test_the_tutorial_ends_in_a_tuned_answer_with_its_interval(
    installed, spacy_model, bert, tiny_bert, hub_file
):
    hub_file("facebook/dinov2-small", "model.safetensors")
    rows = ["Image;Caption"]  # as a spreadsheet saves it in much of Europe
    for number in range(120):
        noise_image(32, 32, number).save(installed.space / f"notebooks/{number}.png")
        rows.append(f"{number}.png;A red dog runs on {number} green hills by the sea.")
    (installed.space / "notebooks/mine.csv").write_text("\n".join(rows))
    typed = "{table: mine.csv, rates: 30%, learning_rates: 1e-3, looks: 3, steps: '6'}"
    options = ["--parameters_yaml", typed, "--cwd", "notebooks"]
    installed("-m", "papermill", "notebooks/tutorial.ipynb", "executed.ipynb", *options)

    drawn = pd.read_csv(installed.space / "results/by-hand/figures/mine.csv")
    assert sorted(drawn["strategy"]) == sorted(
        ["uniform", "cell_my_strategy:my_strategy_matched"] * 3
    )
    assert drawn["realised_rate"].tolist() == pytest.approx([0.3] * 6, abs=0.03)
    cells = nbformat.read(installed.space / "executed.ipynb", 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    shown = [output.data["text/plain"] for output in outputs if "data" in output]
    assert any("8 of 8 models pretrained" in text for text in shown)
    assert re.match(r"mine, \w+\. .* [+-][\d.]+ points \(95% interval [+-].* 3 seeds", shown[-1])


TINY = """
datasets: {scenes: {sizes: {train: 40, dev: 10, test: 12}}}
pretrain: {steps: 6, batch_size: 8}
tasks: {retrieval: {steps: 3, batch_size: 4}}
"""


@pytest.mark.parametrize(
    ("example", "arms", "logged"),
    [
        (
            "own-loss",
            ["uniform+order", "uniform+sigmoid"],
            ["word_order:WordOrder", "sigmoid:Sigmoid"],
        ),
        pytest.param("own-model", ["uniform+cross"], ["mlm"], marks=pytest.mark.long),
        pytest.param(
            "own-strategies",
            ["rarity:rare_matched", "attention:attended"],
            ["mlm", "mlm"],
            marks=pytest.mark.long,
        ),
    ],
)
def test_each_example_goes_through_the_workflow_to_its_figures(installed, example, arms, logged):
    (installed.space / f"{example}.yaml").write_text(f"extends: examples/{example}.yaml{TINY}")
    figures = installed.space / f"results/{example}/figures"
    targets = [f"results/{example}/figures/{name}.png" for name in ("curves", "figure2")]
    installed("-m", "snakemake", *targets, "--cores=2", "--config", f"study={example}.yaml")
    assert set(pd.read_csv(figures / "figure2.csv")["strategy"]) == {"uniform", *arms}
    curves = pd.read_csv(figures / "curves.csv").set_index("strategy")
    for arm, name in zip(arms, logged, strict=True):
        assert curves.loc[arm, name].gt(0).sum() == 6
    rates = pd.read_csv(figures.parent / "scores.csv")["realised_rate"]
    assert rates.between(0.55, 0.65).all()
