"""`maskmill plan --calibrate`, against a clock that only the work itself moves."""

from types import SimpleNamespace

import pytest
from helpers import maskmill, write_study
from runs import build, plan_of

from maskmill.planning.pricing import calibrate
from maskmill.scoring import joint, timing
from maskmill.training.learner import Learner

PER_EXAMPLE = 0.5
PER_PAIR = 0.01
PER_IMAGE = 0.2
START_UP = 7.0


@pytest.fixture
def clock(monkeypatch):
    """Training an example, scoring a pair and embedding an image each take a known time."""
    now = SimpleNamespace(seconds=0.0)

    def add_cost(owner, name, seconds):
        real = getattr(owner, name)

        def timed(*arguments):
            returned = real(*arguments)
            now.seconds += seconds(returned, *arguments)
            return returned

        monkeypatch.setattr(owner, name, timed)

    add_cost(Learner, "losses", lambda _, learner, batch: PER_EXAMPLE * batch.size)
    add_cost(joint.PairScorer, "scores", lambda scores, *_: PER_PAIR * scores.size)
    add_cost(timing, "pack_examples", lambda inputs, *_: PER_PAIR * len(inputs.pairs.starts))
    add_cost(timing, "embed_images", lambda vectors, *_: PER_IMAGE * len(vectors))
    monkeypatch.setattr(calibrate, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(calibrate, "_start_up", lambda: START_UP)


def seconds_by_stage(folder):
    """Return the calibrated plan's seconds for each stage."""
    plan = ("plan", folder / "study.yaml", "--results", folder / "results", "--json")
    timed = maskmill(*plan, "--calibrate").json
    assumed = maskmill(*plan).json
    assert timed["eflop"] == assumed["eflop"]
    assert timed["device"].startswith("CPU")
    return {row["stage"]: 3600 * row["gpu_hours"] for row in timed["stages"]}


def test_each_stage_takes_its_examples_and_its_pairs_times_their_time(tmp_path, clock):
    write_study(tmp_path, "grid: {finetune_seeds: [0]}\ncompute: {group_finetunes: false}")
    seconds = seconds_by_stage(tmp_path)
    # A step's time is reported during the next, so one step counts as set-up too.
    pretraining = (4 + 1) * 8 * PER_EXAMPLE
    finetuning = (3 + 1) * 4 * PER_EXAMPLE
    gallery = 12 * 36 * PER_PAIR
    assert seconds["pretraining"] == pytest.approx(START_UP + pretraining)
    assert seconds["retrieval"] == pytest.approx(START_UP + finetuning + gallery)
    assert seconds["retrieval_zero_shot"] == pytest.approx(START_UP + gallery)
    for task in ("questions", "pairs"):
        assert 0 < seconds[task] - START_UP - finetuning < 200 * PER_PAIR
    assert not (tmp_path / "results/runs").exists()


def test_a_dual_encoder_is_timed_by_the_images_that_it_embeds(tmp_path, clock):
    text = "tasks: {pairs: null, questions: null}\ncompute: {group_finetunes: false}\n"
    build(plan_of(tmp_path, text + "grid: {strategies: [vilem_baseline], finetune_seeds: [0]}"))
    assert seconds_by_stage(tmp_path) == pytest.approx(
        {
            "pretraining": START_UP + (4 + 1) * 8 * PER_EXAMPLE,
            "retrieval": START_UP + (3 + 1) * 4 * PER_EXAMPLE + 12 * PER_IMAGE,
            "retrieval_zero_shot": START_UP + 12 * PER_IMAGE,
        }
    )
