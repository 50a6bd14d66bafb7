"""`Study` in a real Jupyter kernel, in a folder that is no workspace."""

import re
import time
from pathlib import Path

import pytest
from helpers import RETRIEVAL_ONLY, ROOT, maskmill, write_study
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.slow

DEFINITIONS = """
import numpy as np
import maskmill
from maskmill import analysis

COLOURS = ["red", "green", "blue"]

def colours(captions, rate, draws):
    return np.isin(captions.words, COLOURS)

base = maskmill.Study("study.yaml")
"""


class Kernel:
    def __init__(self, folder):
        self.folder = folder
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.start_kernel(cwd=folder)
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, code, interrupt_when=None):
        """Run a cell. Return the texts that it showed, in order, and its error's name or None."""
        shown = []
        pending = [interrupt_when] if interrupt_when else []

        def note(message):
            content = message["content"]
            text = content.get("text") or content.get("data", {}).get("text/plain")
            text = text or "\n".join(content.get("traceback", ()))
            if text:
                shown.append(text)
            if pending and re.search(pending[0], text):
                pending.clear()
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=note, timeout=600)
        return shown, reply["content"].get("ename")

    def value(self, code):
        shown, error = self.run(code)
        assert error is None, shown
        return shown[-1]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k")
    grid = "grid: {strategies: [uniform], finetune_seeds: [0]}\npretrain: {steps: 30}\n"
    write_study(folder, RETRIEVAL_ONLY + grid)
    kernel = Kernel(folder)
    assert kernel.run(DEFINITIONS) == ([], None)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_a_strategy_and_a_loss_from_cells_reach_an_interval(kernel):
    loss = (ROOT / "examples/sigmoid.py").read_text()
    shown, error = kernel.run(
        loss
        + """
study = base.copy(
    {"pretrain.objectives": {Sigmoid: 1.0}},
    grid={"strategies": ["uniform", colours], "pretrain_seeds": [0, 1]},
    name="mine",
).run()
"""
    )
    assert error is None, shown
    bars = re.findall(r"(\d+) of 4 models pretrained", "\n".join(shown))
    assert bars[0] == "0"
    assert bars[-1] == "4"
    assert "8 of 8 task runs scored" in "".join(shown)
    assert "running notebooks (" in "".join(shown)
    assert f"The report is {kernel.folder}/results/mine/report.html" in "".join(shown)
    curves = next(kernel.folder.glob("results/runs/cell_colours*-p0-??????????/curves.csv"))
    assert "cell_Sigmoid:Sigmoid" in curves.read_text()
    assert kernel.value("sorted(set(study.scores().strategy))") == (
        "['cell_colours:colours', 'uniform']"
    )
    sides = "{'strategy': maskmill.plugin_name(colours)}, {'strategy': 'uniform'}"
    contrast = kernel.value(f"analysis.compare(study.outcomes(), {sides}, task='retrieval')")
    assert "95% interval" in contrast


def test_the_terminal_finds_a_study_that_was_made_in_a_cell(kernel, monkeypatch):
    monkeypatch.chdir(kernel.folder)
    assert {run["state"] for run in maskmill("status", "mine", "--json").json["runs"]} == {"done"}


def test_an_interrupt_stops_every_job_and_the_next_call_resumes(kernel):
    kernel.run("long = base.copy({'pretrain.steps': 1500}, name='long')")
    shown, error = kernel.run("long.run(report=False)", interrupt_when="display.Image object")
    assert error == "Interrupted"
    assert shown[-1] == "The study has stopped. Call run() again to resume it."
    bars = [text for text in shown if "models pretrained" in text]
    assert re.search(r"training .* loss [\d.]+, from [\d.]+", bars[-2])
    assert "training" not in bars[-1] + kernel.value("long.status()")
    assert int(kernel.value("int(analysis.RunFacts(long.folder).curves().step.max())")) > 0
    (step,) = kernel.folder.glob("results/cache/runs/*/step")
    saved = step.read_text()
    assert 0 < int(saved) < 1500
    progress = next(kernel.folder.glob(f"results/runs/{step.parent.stem}/progress.json"))
    last_written = progress.stat().st_mtime
    time.sleep(2)
    assert progress.stat().st_mtime == last_written

    shown, error = kernel.run("long.run(report=False)")
    assert error is None, shown
    assert f"step {int(saved)}" in (progress.parent / "log.txt").read_text()


def test_a_failure_is_one_message_with_the_cause_and_the_log(kernel):
    shown, error = kernel.run("""
def fragile(captions, rate, draws, *, step):
    if step == 2:
        raise RuntimeError("no luck at step 2")
    return captions.maskable

base.copy(grid={"strategies": [fragile]}).run()
""")
    assert error == "MaskmillError"
    assert "no luck at step 2" in shown[-1]
    assert len(shown[-1].splitlines()) < 15
    log = re.search(r"Its log is (.*)", shown[-1])[1]
    assert "no luck at step 2" in Path(log).read_text()
