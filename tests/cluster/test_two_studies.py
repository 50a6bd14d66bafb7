"""Two studies at once that share runs. Snakemake must not delete what the other one has made."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import RETRIEVAL_ONLY, Workspace, write_study
from runs import build, plan_of

ENV = {"PYTHONPATH": str(Path(__file__).with_name("pretended_gpus")), "STAND_IN": "train"}


@pytest.mark.slow
def test_a_job_spares_another_study_s_output_as_it_starts_and_when_it_fails(tmp_path):
    workspace = Workspace(tmp_path)
    text = RETRIEVAL_ONLY + "grid: {strategies: [uniform], rates: [0.15, 0.3, 0.45]}"
    plan = build(plan_of(tmp_path, text))
    write_study(tmp_path, text, "twin")
    targets = [
        f"results/runs/{run.name}/receipt" for run in plan.runs if not hasattr(run, "parent")
    ]
    first, second, third = (tmp_path / target for target in targets)
    brake = tmp_path / "brake-0.15"
    brake.touch()
    with ThreadPoolExecutor() as pool:
        options = {"study": "study.yaml", "cores": 1, "env": ENV, "check": False}
        held_up = pool.submit(workspace.snakemake, *targets, **options)
        try:
            while not (tmp_path / "brake.at").exists():
                assert not held_up.done(), held_up.result().stdout
                time.sleep(0.1)
            workspace.snakemake(*targets[1:], study="twin.yaml", env=ENV)
            second.write_text("the twin's")
            third.write_text("the twin's")
            log = tmp_path / f"results/logs/train/{third.parent.name}.log"
            log.unlink()
            (log / "in the way").mkdir(parents=True)  # The third job fails to open its log.
        finally:
            brake.unlink()
    assert held_up.result().returncode == 1, held_up.result().stdout
    assert first.exists()
    assert [second.read_text(), third.read_text()] == ["the twin's"] * 2
