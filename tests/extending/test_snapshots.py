import pytest
from helpers import maskmill, noise_image
from runs import build, plan_of, result, scores_of, trained
from safetensors.torch import load_file

import maskmill as package
from maskmill.analysis.measures import headline
from maskmill.core.errors import InputError

GRID = "tasks: {pairs: null, questions: null}\n"
GRID += "grid: {strategies: [span, vilem_baseline], finetune_seeds: [0]}\n"


def test_snapshots_are_kept_and_scored_as_tasks_of_their_own(tmp_path):
    plan, _ = trained(tmp_path, GRID + "pretrain: {snapshots: [4, 1, 3]}")
    scores = scores_of(plan)
    assert set(scores["task"]) == {
        task + step
        for task in ("retrieval", "retrieval_zero_shot")
        for step in ("", "_step1", "_step3", "_step4")
    }
    assert set(headline(scores)["task"]) == {"retrieval"}
    for name, rows in scores.groupby("pretrain_run"):
        run = plan.paths.runs / name
        by_task = rows.groupby("task")
        assert result(run)["snapshots"]["4"] == result(run)["weights_sha256"]
        assert len({*result(run)["snapshots"].values()}) == 3
        values = by_task["value"].agg(list)
        assert values["retrieval_step4"] == values["retrieval"]
        early, late = (
            load_file(plan.paths.runs / by_task["run"].first()[task] / "weights.safetensors")
            for task in ("retrieval_step1", "retrieval")
        )
        image = noise_image(32, 32)
        text = "a red ring"
        first, last, final = (
            package.load(run / file).score(image, text).item()
            for file in ("weights-step1.safetensors", "weights-step4.safetensors", "")
        )
        assert first != last
        assert last == final
        assert any(not early[key].equal(late[key]) for key in late)


def test_a_snapshot_after_the_end_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"snapshots\[1\]: pretraining ends at step 4"):
        plan_of(tmp_path, "pretrain: {snapshots: [2, 5]}")
    plan = build(plan_of(tmp_path, "pretrain: {epochs: 1, snapshots: [26]}"))
    assert "ends at step 25, before 26" in maskmill("train", plan.paths.folder(plan.runs[0])).err
