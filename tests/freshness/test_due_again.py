"""The notice that says why a study pretrains again, and the line that keeps the earlier runs."""

import re

import pytest
from helpers import STUDIES, maskmill

from maskmill.planning import budget
from maskmill.planning.plan import Plan
from maskmill.planning.replaced import replacements, unchosen
from maskmill.study.recipes.runs import Pretraining
from maskmill.study.recipes.specs import write_spec


def plan_of(folder, *layers, name="mine"):
    """Return the plan of a study that has each of `layers` in a file that extends the last."""
    for number, text in enumerate(layers):
        stem = name if number == len(layers) - 1 else f"layer{number}"
        (folder / f"{stem}.yaml").write_text(f"extends: layer{number - 1}\n" * bool(number) + text)
    return Plan.from_config({"study": folder / f"{name}.yaml", "results": folder / "r"}, STUDIES)


def pretraining(plan):
    return {run.name: run for run in plan.runs if isinstance(run, Pretraining)}


def begin(plan, seconds=1):
    for run in pretraining(plan).values():
        folder = plan.paths.folder(run)
        write_spec(folder, run)
        plan.paths.scratch(folder, create=True)
        (folder / "device-seconds.json").write_text(f'{{"attempt": {seconds}}}')
    budget.publish(plan)
    return plan


SPAN = "extends: demo\ngrid: {strategies: [span, uniform], rates: [0.15]}\n"
VILEM = "extends: vilem-paper\ngrid: {strategies: [vilem], rates: [0.15], include: []}\n"
PAPER = "extends: paper\ngrid: {strategies: [uniform], rates: [0.15]}\n"
ONE_TASK = "extends: flickr8k\nrecord: null\ngrid: {strategies: [uniform], rates: [0.15]}\n"
TWO_TASKS = (
    ONE_TASK + "datasets: {nlvr2: {source: nlvr2}}\ntasks: {nlvr2: {data: nlvr2, splits: [dev]}}\n"
)


@pytest.mark.parametrize(
    ("before", "after", "keys"),
    [
        (SPAN + "pretrain: {literal_rates: true}", SPAN, "pretrain.literal_rates"),
        (SPAN, SPAN + "pretrain: {lr: 0.5}\nmodel: {layers: 1}", "pretrain.lr, model.layers"),
        (SPAN, SPAN + "pretrain: {mlm_image: false}", "pretrain.mlm_image"),
        (
            VILEM + "vilem: {fusion_blocks: last, raw_states: false}",
            VILEM,
            "vilem.fusion_blocks, vilem.raw_states",
        ),
        (ONE_TASK, TWO_TASKS, "pretrain.keep_out"),
        (PAPER.replace("paper", "paper-v1"), PAPER, "model.init, images.fast_resize"),
    ],
)
def test_the_notice_names_the_keys_and_its_line_brings_the_runs_back(tmp_path, before, after, keys):
    earlier = begin(plan_of(tmp_path, before))
    assert replacements(earlier) == []
    (notice,) = map(str, replacements(plan_of(tmp_path, after)))
    assert f" in {keys}. " in notice
    lines = "\n".join(re.findall("`(.*?)`", notice))
    assert pretraining(plan_of(tmp_path, after, lines)).keys() == pretraining(earlier).keys()


def test_edited_code_is_named_in_the_plan_and_new_cells_and_other_studies_are_not(tmp_path):
    code = "def pick(captions, rate, draws):\n    return captions.maskable & (draws < rate{})\n"
    own = "extends: demo\ngrid: {strategies: [picks:pick], rates: [0.15]}\n"
    (tmp_path / "picks.py").write_text(code.format(""))
    begin(plan_of(tmp_path, own))
    assert replacements(plan_of(tmp_path, own.replace("0.15", "0.15, 0.6"))) == []
    assert replacements(plan_of(tmp_path, own + "pretrain: {lr: 0.5}", name="other")) == []
    (tmp_path / "picks.py").write_text(code.format(" / 2"))
    printed = maskmill("plan", plan_of(tmp_path, own).file, "--results", tmp_path / "r").out
    assert "1 pretraining run(s) are due again" in printed
    assert "in your plug-ins' code or files." in printed


def test_costly_runs_are_not_repeated_for_a_default_until_the_study_states_it(tmp_path):
    begin(plan_of(tmp_path, ONE_TASK, name="other"), seconds=7200)
    (refusal,) = unchosen(plan_of(tmp_path, TWO_TASKS))
    keeping, repeating = re.findall("`(.*?)`", refusal)
    assert "nlvr2" in repeating
    assert "nlvr2" not in keeping
    for line in (keeping, repeating):
        assert list(unchosen(plan_of(tmp_path, TWO_TASKS + line))) == []
