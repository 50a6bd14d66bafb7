"""One run is never reported as two arms."""

import pytest
from helpers import RETRIEVAL_ONLY, inherited, maskmill
from runs import plan_of, scores_of, trained


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("{vilem: {queue: 3}}", "vilem.queue has no effect on it"),
        ("{pmi: {min_count: 5}, editor: a/b}", "editor and pmi.min_count have no effect on it"),
        ("{pretrain: {strategy_options: {k: 1}}}", "pretrain.strategy_options.k has no effect"),
        ("{model: {layers: 2}}", "setting model.layers has no effect, as the study has that value"),
    ],
)
def test_an_inherited_variant_that_changes_nothing_is_merged(tmp_path, change, expected):
    text = f"variants: {{x: {change}}}\ngrid: {{strategies: [span+x, span]}}"
    plan = plan_of(tmp_path, inherited(tmp_path, text))
    assert {cell.strategy for cell in plan.cells} == {"span"}
    (note,) = plan.notes
    assert note.startswith(f"span+x is the same run as span: {expected}")
    assert plan.slices["configs/span+x-0.15"] == plan.slices["configs/span-0.15"]


def test_two_variants_and_two_strategies_can_be_one_run(tmp_path):
    variants = "variants: {a: {model: {layers: 1}}, b: {model: {layers: 1}, vilem: {queue: 1}}}\n"
    grid = "grid: {strategies: [span+a, span+b, no_mlm, no_mlm+no_image]}"
    plan = plan_of(tmp_path, inherited(tmp_path, variants + grid))
    assert {cell.strategy for cell in plan.cells} == {"span+a", "no_mlm"}
    assert "vilem.queue" in plan.notes[0]
    assert "pretrain.mlm_image" in plan.notes[1]
    plan = plan_of(tmp_path, RETRIEVAL_ONLY + "family: vilem\ngrid: {strategies: [vilem, uniform]}")
    assert "uniform is the same run as vilem: the choice of strategy has no" in plan.notes[0]


def test_a_variant_of_one_task_is_reported_on_that_task_alone(tmp_path):
    plan = plan_of(tmp_path, "grid: {sweep: {tasks.pairs.lr: [0.1]}}")
    assert {cell.task for cell in plan.cells if cell.strategy != "pmi"} == {"pairs"}
    assert plan.notes[0].startswith("On retrieval, retrieval_zero_shot, questions, pmi+tasks")


def test_the_terminal_and_the_report_explain_a_merge(tmp_path):
    text = "variants: {x: {vilem: {queue: 3}}}\n"
    text += "grid: {strategies: [span, span+x], finetune_seeds: [0]}"
    plan, _ = trained(tmp_path, inherited(tmp_path, RETRIEVAL_ONLY + text))
    assert set(scores_of(plan)["strategy"]) == {"span"}
    assert maskmill("report", plan.out).code == 0
    printed = maskmill("plan", tmp_path / "study.yaml", "--results", plan.paths.results).err
    for shown in (printed, (plan.out / "report.html").read_text()):
        assert "vilem.queue has no effect" in shown
