"""Reading scores.csv, and the tables of means and gains."""

import shutil
import subprocess
import sys

import pandas as pd
import planted
import pytest
from helpers import ROOT, maskmill
from scipy import stats

from maskmill import analysis
from maskmill.analysis.report.tables import gain_table
from maskmill.analysis.scores import describe
from maskmill.core.errors import InputError

HEADER = "strategy,rate,pretrain_seed,finetune_seed,task,split,metric,value"


@pytest.fixture
def scores_of(tmp_path):
    def load(*rows, header=HEADER):
        (tmp_path / "scores.csv").write_text("\n".join([header, *rows]))
        return analysis.load_scores(tmp_path / "scores.csv")

    return load


def cell(rate, values, strategy="uniform", seed=0, split="test"):
    """Return a CSV line for each value, as the finetuning seeds of one pretraining run."""
    return [
        f"{strategy},{rate},{seed},{finetune_seed},vqa,{split},accuracy,{value}"
        for finetune_seed, value in enumerate(values)
    ]


def test_a_gain_and_its_error_match_the_welch_test(scores_of):
    scores = scores_of(*cell(0.15, [1, 2, 3]), *cell(0.6, [2, 4, 6]))
    (gain,) = analysis.rate_gain(scores, 0.15, 0.6).itertuples()
    assert gain.gain == pytest.approx(2, abs=1e-3)
    assert gain.se == pytest.approx(1.291, abs=1e-3)
    assert gain.n == 3
    assert gain.gain / gain.se == pytest.approx(
        stats.ttest_ind([2, 4, 6], [1, 2, 3], equal_var=False)[0]
    )
    assert gain.noise == "finetuning noise only"


def test_pretraining_seeds_are_the_replicates_where_there_are_several(scores_of):
    means = analysis.cell_means(scores_of(*cell(0.6, [0, 1, 2]), *cell(0.6, [5], seed=1)))
    (row,) = means.to_dict("records")
    assert row["mean"] == 3
    assert row["se"] == pytest.approx(2)
    assert row["n"] == 2
    assert row["noise"] == "pretraining seeds"


def test_splits_are_not_pooled_one_run_has_no_error_and_no_cell_is_invented(scores_of):
    scores = scores_of(
        *cell(0.15, [1]),
        *cell(0.6, [3]),
        *cell(0.15, [10], split="dev"),
        *cell(0.6, [40], split="dev"),
        *cell(0.15, [1, 1], "span"),
        *cell(0.6, [1, 3], "span"),
        *cell(0.6, [9], "pmi"),
    )
    gains = analysis.rate_gain(scores, 0.15, 0.6)
    assert gain_table(gains).to_dict() == {
        "Uniform": {"vqa (test) accuracy": "2.00", "vqa (dev) accuracy": "30.00"},
        "Span": {"vqa (test) accuracy": "1.00 ± 1.00", "vqa (dev) accuracy": "not run"},
    }
    assert "(n = 2), but not the choice of test images. A single run" in analysis.error_note(gains)


def test_an_older_table_gets_todays_recalls_and_its_strict_ones_are_marked(scores_of):
    rows = [
        f"uniform,0.6,{seed},,coco,test,{metric},{value},run{seed}"
        for seed, metric, value in [
            *[(0, "image_r1", 10), (0, "text_r1", 20), (0, "r_sum", 30)],
            *[(0, "image_r1_fair", 11), (0, "text_r1_fair", 22), (1, "image_r1", 12)],
        ]
    ]
    scores = scores_of(*rows, header=f"{HEADER},run")
    assert sorted(scores[["metric", "value", "recall"]].itertuples(index=False, name=None)) == [
        ("image_r1", 11, ""),
        ("image_r1", 12, "strict"),
        ("r_sum", 33, ""),
        ("text_r1", 22, ""),
    ]
    assert "uniform has runs without outcomes" in analysis.error_note(analysis.cell_means(scores))


@pytest.mark.parametrize("lost", [1, 14])
@pytest.mark.parametrize("study", ["flickr8k", "."], ids=["today's", "older"])
def test_a_cut_copy_of_a_study_s_scores_is_refused(tmp_path, study, lost):
    record = ROOT / "results/reference" / study
    for name in ("study.json", "facts.json"):
        shutil.copy(record / name, tmp_path)
    lines = (record / "scores.csv").read_text().splitlines(keepends=True)
    (tmp_path / "scores.csv").write_text("".join(lines[:-lost]))
    refused = maskmill("compare", tmp_path, "--a=rate=0.6", "--b=rate=0.15")
    assert refused.code == 2
    assert "scores.csv: it is cut off" in refused.err


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_copy_from_a_spreadsheet_reads_like_the_original(scores_of, delimiter):
    rows = cell(0.6, [1.5, 2])
    header, *saved = ((row + ",").replace(",", delimiter) for row in (HEADER.upper(), *rows))
    assert scores_of(*saved, "", header=header).equals(scores_of(*rows))


def test_names_stay_text(scores_of):
    scores = scores_of("NA,0.6,0,,007,null,accuracy,1")
    assert scores.loc[0, ["strategy", "task", "split"]].tolist() == ["NA", "007", "null"]
    assert pd.isna(scores.loc[0, "finetune_seed"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (cell(60, [1]), "line 2: rate is 60"),
        (cell(0.6, [1, "n/a"]), "line 3: value is 'n/a'"),
        (cell(0.6, [""]), "line 2: value is empty"),
        (cell("", [1]), "line 2: rate is empty"),
        (cell("NaN", [1]), "line 2: rate is 'NaN'"),
        (cell(0.6, ["1,5"]), "line 2: 9 cells under 8"),
        (cell(0.6, [1]) + cell("0.60", [2]), "line 3: repeats line 2's measurement"),
    ],
)
def test_a_faulty_row_is_named(scores_of, rows, message):
    with pytest.raises(InputError, match=message):
        scores_of(*rows)


def test_planning_and_analysis_load_no_torch():
    modules = "maskmill.analysis, maskmill.workflow, maskmill.cli"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_strategies_with_the_same_missing_cells_are_named_together(tmp_path):
    scores = planted.grid(planted.story, measures=planted.MEASURES[:2], finetunes=1)
    scores = scores.query("strategy in ('uniform', 'noun_verb', 'pmi') or rate in (0.15, 0.6)")
    scores.query("strategy != 'pmi' or rate != 0.3 or task != 'vqa'").to_csv(tmp_path / "a.csv")
    summary = describe(analysis.load_scores(tmp_path / "a.csv"), {})
    assert "Not run: whole_word, span at 0.3, 0.45, 0.75; pmi at 0.3 (vqa)." in summary


@pytest.mark.parametrize("arms", [1, 5, 14, 60])
def test_a_nudged_point_stays_near_its_rate_and_apart_from_the_others(arms):
    names = [f"arm{number}" for number in range(arms)]
    shifts = {analysis.nudge(name, names) for name in names}
    assert len(shifts) == arms
    assert max(map(abs, shifts)) <= 0.015
