"""The figures, tables and archive of a study with a search, a sweep, looks and a baseline."""

import json
import shutil

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
from helpers import ROOT, maskmill
from pretended import claims_of, finished
from tiny_checkpoints import save_checkpoint

from maskmill.analysis.report.page import write_report
from maskmill.planning.plan import Plan
from maskmill.study.notebooks import SHIPPED

STUDY = f"""
tasks: {{pairs: null, questions: null, retrieval: {{zero_shot: false}}}}
grid:
  strategies: [uniform]
  rates: [0.15, 0.6]
  finetune_seeds: [0]
  baselines: {{public: ./clip}}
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
