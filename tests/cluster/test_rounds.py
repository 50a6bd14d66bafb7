"""A search and two looks on a real Slurm, with one command that is killed on the way."""

import json

import pandas as pd
import pytest
from helpers import write_study

from maskmill.analysis import Answers

pytestmark = pytest.mark.long
STUDY = """
tasks: {pairs: null, questions: null}
grid: {strategies: [uniform], finetune_seeds: [0]}
tune: {over: {tasks.retrieval.lr: [1.0e+30, 0.001]}}
analysis:
  looks: [3, 4]
  margin: 0.001
  claims:
    helps: {text: Finetuning helps, a: {task: retrieval}, b: {task: retrieval_zero_shot}}
"""


def test_a_study_is_tuned_and_judged_through_a_kill(cluster):
    write_study(cluster.folder, STUDY)
    out = cluster.folder / "results/study"
    target = "results/study/scores.csv"

    def planned():
        path = out / "rounds.json"
        return path.exists() and json.loads(path.read_text())["families"]

    first = cluster.start(*cluster.on_slurm(targets=[target]))
    (family,) = cluster.until(planned, 900)
    assert not list(cluster.folder.glob("results/runs/*/outcomes-test.parquet"))
    cluster.until(lambda: any("-p0-" in job for job in cluster.jobs_seen()))
    first.kill()
    first.wait()
    cluster.maskmill("submit", "study.yaml", target)
    cluster.until_idle(1500)

    log = (cluster.folder / "results/logs/study/snakemake.log").read_text()
    assert "settings: {tasks.retrieval.lr: 0.001}" in log
    assert pd.read_csv(out / "tables/tuning.csv")["value"].isna().tolist() == [True, False]
    (claim,) = Answers(out / "scores.csv").claims
    assert [look["seeds"] for look in claim["looks"]] == [3, 4]
    assert not claim["exploratory"]
    assert planned()[0]["stored"] == family["stored"]
    trainings = [job for job in cluster.jobs_seen() if "pretrain" in job or "finetune" in job]
    assert len(trainings) == len(set(trainings)) == 2 * 5
