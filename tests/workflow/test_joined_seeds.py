"""With `group_pretraining`, one job does several seeds, so that they share its start-up."""

import pytest
import torch
from helpers import RETRIEVAL_ONLY, maskmill
from runs import build, plan_of

from maskmill.planning import plan as planning
from maskmill.runs.pretrain import Pretrainer

GRID = "grid: {rates: [0.15, 0.6], pretrain_seeds: [0, 1, 2, 3, 4], finetune_seeds: [0]}"


def planned(folder, monkeypatch, cpus):
    monkeypatch.setattr(planning, "usable_cpus", lambda: cpus)
    return plan_of(folder, RETRIEVAL_ONLY + GRID)


@pytest.mark.parametrize(("cpus", "sizes"), [(2, [5, 5]), (3, [3, 2, 3, 2]), (6, [1] * 10)])
def test_seeds_share_a_job_only_while_every_core_has_one(tmp_path, monkeypatch, cpus, sizes):
    plan = planned(tmp_path, monkeypatch, cpus)
    jobs = [plan.runs_of(receipt) for receipt in plan.jobs]
    assert [len(runs) / 3 for runs in jobs] == sizes
    assert sorted(run.name for runs in jobs for run in runs) == sorted(r.name for r in plan.runs)
    for runs in jobs:
        assert all(runs[n].parent is runs[n - n % 3] for n in range(len(runs)) if n % 3)
    assert sorted(plan.score_inputs()) == sorted(map(str, plan.jobs))
    assert len(plan.score_inputs("configs/pmi-0.6")) == len(sizes) / 2
    one_seed = plan.score_inputs("seeds/p1")
    assert all("-p1-" in folder for job in one_seed for folder in plan.job_folders(job))


def test_a_seed_that_diverges_fails_the_job_but_not_its_other_seeds(tmp_path, monkeypatch):
    plan = build(planned(tmp_path, monkeypatch, 2))
    runs = plan.runs_of(next(iter(plan.jobs)))[:6]
    real = Pretrainer.job

    def spoilt(pretrainer):
        job = real(pretrainer)
        if job.batches.seed == 0:
            torch.nn.init.constant_(job.learner.model.pooler["dense"].bias, torch.nan)
        return job

    monkeypatch.setattr(Pretrainer, "job", spoilt)
    outcome = maskmill("train", *map(plan.paths.folder, runs))
    assert outcome.code
    assert "the loss is nan" in outcome.err
    assert [plan.done(run) for run in runs] == [False] * 3 + [True] * 3
