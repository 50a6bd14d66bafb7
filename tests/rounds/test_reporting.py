"""The figures, tables and archive of a study with a search, a sweep, looks and a baseline."""

import json
import shutil
from types import SimpleNamespace

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
from helpers import ROOT, maskmill
from pretended import claims_of, finished
from tiny_checkpoints import save_checkpoint

from maskmill import analysis
from maskmill.analysis import deciding
from maskmill.analysis.report.page import write_report
from maskmill.analysis.report.summary import what_was_run
from maskmill.planning.plan import Plan
from maskmill.study.notebooks import SHIPPED

STUDY = f"""
tasks: {{pairs: null, questions: null, retrieval: {{zero_shot: false}}}}
grid:
  strategies: [uniform]
  rates: [0.15, 0.6]
  finetune_seeds: [0]
  baselines: {{public: ./clip, again: ./clip}}
  sweep: {{pretrain.weight_decay: [1.0e-5, 0.1]}}
tune: {{over: {{pretrain.lr: [0.001, 0.01, 0.1], pretrain.mlm_image: [true, false]}}}}
analysis:
  looks: [3, 5]
  claims:
    ours: {{text: Ours is better, a: {{strategy: uniform}}, b: {{strategy: public}}}}
notebooks: {json.dumps(dict.fromkeys(SHIPPED))}
"""


def truth(arm, run):
    if arm == "public":
        return 40
    settings = run.parent.settings
    if settings.lr == 0.1:
        return None
    return (
        50
        + 300 * settings.lr
        + 5 * settings.mlm_image
        + 9 * run.parent.rate
        - 40 * settings.weight_decay
    )


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all")
    save_checkpoint("clip", folder / "clip")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return finished(folder, STUDY, truth)


def run_notebook(name, plan):
    parameters, *cells = (
        cell.source
        for cell in nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells
        if cell.cell_type == "code"
    )
    chosen = f"scores_path = {str(plan.table())!r}; out_dir = {str(plan.out)!r}"
    shown = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plt, "show", lambda: shown.append(plt.gcf().axes))
        exec("\n".join([parameters, chosen, *cells]), {})
    plt.close("all")
    return shown


def test_a_baseline_is_scored_once_and_a_claim_on_it_covers_the_other_side_s_seeds(plan):
    assert len(list(plan.paths.runs.glob("baseline-*"))) == 1
    row = claims_of(plan)["ours"]
    assert (row["verdict"], row["noise"], row["scope"]) == ("supported", "pretraining seeds", "")
    assert row["estimate"] == pytest.approx(53 + 5 + 9 * 0.375 - 0.4 - 40, abs=1)
    (axes,), *_ = run_notebook("rates", plan)
    (line,) = [line for line in axes.lines if line.get_label() == "public"]
    assert line.get_ydata() == pytest.approx([40, 40], abs=1)


def test_a_baseline_is_named_as_one_and_has_no_rate(plan):
    assert any("again is the same run as public: both name" in note for note in plan.notes)
    scores = analysis.load_scores(plan.table())
    opening = what_was_run(scores[scores["strategy"] == "public"], {})
    assert opening == "Pretrained elsewhere: public. Scored on retrieval (test)."
    found = analysis.compare(scores, {"strategy": "uniform"}, {"strategy": "public"})
    assert found.pooled["rate"] == [0.15, 0.6]


def test_a_baseline_s_earlier_score_does_not_spoil_a_claim_on_new_seeds(plan, monkeypatch):
    monkeypatch.chdir(plan.file.parent)
    file = plan.file.with_name("confirmed.yaml")
    file.write_text("extends: study\ngrid: {pretrain_seeds: [10, 11, 12, 13, 14]}")
    config = {"study": file, "results": plan.paths.results}
    other = Plan.from_config(config, plan.shipped_dir)
    deciding.decide(other)
    other = other.again()
    deciding.store_plan(other)
    assert [claim.exploratory for _, claim in other.rounds.planned.values()] == [""]


def test_choices_are_shown_by_group_beside_the_score_without_the_image(tmp_path, monkeypatch):
    save_checkpoint("clip", tmp_path / "clip")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sugar.csv").write_text("image,text,wrong\na.png,a cat,a dog\n")
    words = "text: {tokenizer: ./clip, tagger: en_core_web_sm, max_tokens: 9}"
    (tmp_path / "base.yaml").write_text(f"extends: tiny\n{words}")
    text = """extends: base
datasets: {sugar: {source: choices, path: sugar.csv}}
tasks: {pairs: null, questions: null, retrieval: null, sugar: {data: sugar}}
grid: {strategies: [], baselines: {public: ./clip}, shuffled_control: false}
"""
    plan = finished(tmp_path, text, lambda *_: 70)
    write_report(plan.out, [])
    assert "Scored on sugar (test)." in (plan.out / "report.html").read_text()
    monkeypatch.setattr(analysis.Errors, "examples", lambda *_: {})  # No data is prepared.
    (axes, *_), *_ = run_notebook("errors", plan)
    assert axes.get_legend_handles_labels()[1] == ["Without the image", "public"]
    table = pd.read_csv(plan.out / "tables/errors.csv")
    assert table["rate"].isna().all()
    score = table["score"][0]
    assert f"| 200 | 0.0 | {score:.2f} (" in (plan.out / "tables/errors.md").read_text()
    ((axes,),) = run_notebook("findings", plan)
    assert axes.get_legend_handles_labels()[1] == ["public", "Without the image"]


def test_the_real_share_of_hidden_patches_is_an_axis(plan, tmp_path):
    scores = pd.read_csv(plan.table())
    scores["realised_image_rate"] = scores["rate"] / 2
    scores.to_csv(tmp_path / "scores.csv", index=False)
    copy = SimpleNamespace(table=lambda: tmp_path / "scores.csv", out=tmp_path)
    *_, (axes,) = run_notebook("rates", copy)
    assert axes.get_xlabel() == "Realised image masking rate"
    assert axes.lines[0].get_xdata().tolist() == [0.075, 0.3]


def test_the_search_and_the_sweep_have_their_settings_as_axes(plan):
    (by_lr, by_image), (by_decay,) = run_notebook("tuning", plan)
    assert (by_lr.get_xlabel(), by_lr.get_xscale()) == ("pretrain.lr", "log")
    assert [tick.get_text() for tick in by_image.get_xticklabels()] == ["True", "False"]
    assert by_decay.get_xticks().tolist() == [1e-5, 0.01, 0.1]
    drawn = pd.read_csv(plan.out / "figures/sweep_pretrain.weight_decay.csv")
    by_value = drawn.groupby("pretrain.weight_decay")["mean"].mean()
    assert by_value[1e-5] - by_value[0.1] == pytest.approx(4, abs=0.7)
    assert "diverged" in (plan.out / "tables/search.md").read_text()


def test_the_findings_list_each_look(plan):
    run_notebook("findings", plan)
    assert pd.read_csv(plan.out / "tables/looks.csv")["level"].tolist() == [0.9812]


def test_an_archive_has_the_decisions_and_is_planned_without_the_checkpoint(
    plan, tmp_path, monkeypatch
):
    monkeypatch.chdir(plan.file.parent)
    write_report(plan.out, [])
    archived = maskmill("archive", plan.file, "--out", tmp_path / "a.zip")
    assert archived.code == 0, archived.err
    shutil.unpack_archive(tmp_path / "a.zip", tmp_path)
    monkeypatch.chdir(tmp_path / "study")
    unzipped = Plan.from_config({"study": "study.yaml"}, tmp_path / "study/config/studies")
    assert unzipped.to_do() == []
    assert unzipped.rounds.summary() == plan.rounds.summary()
