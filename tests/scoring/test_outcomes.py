"""Each query's outcome, from a run to a table."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, STUDIES, maskmill
from runs import plan_of, result, scores_of, trained

from maskmill import analysis
from maskmill.analysis.measures import headline
from maskmill.core.errors import InputError
from maskmill.data.sources import SOURCES
from maskmill.data.store.reading import Store
from maskmill.planning.inventory import outdated
from maskmill.planning.plan import Plan
from maskmill.planning.starting import write_manifests
from maskmill.scoring.metrics import strict_recalls
from maskmill.scoring.outcomes import read_outcomes

GRID = """\
grid: {strategies: [uniform, span, vilem_baseline], pretrain_seeds: [0, 1], finetune_seeds: [0]}
datasets: {swaps: {source: scene_contrasts, sizes: {dev: 2, test: 9}}}
"""
TASKS = "tasks: {swaps: {data: swaps}, retrieval: {metrics: [%s]}, questions: {metrics: [%s]}}"
METRICS = """
def reciprocal_rank(queries):
    return 100 / queries["rank"].where(queries["kind"] == "image")

def says_red(queries, *, texts, answers):
    return [answer == ["red"] or "red" in text.split() for text, answer in zip(texts, answers)]
"""
RUN = ["strategy", "pretrain_seed", "task", "metric"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outcomes")
    (folder / "mine.py").write_text(METRICS)
    plan, _ = trained(folder, GRID + TASKS % ("mine:reciprocal_rank", "mine:says_red"))
    return plan, scores_of(plan)


@pytest.fixture
def copied(study, tmp_path):
    """The same study in a folder that a test may change."""
    shutil.copytree(study[0].paths.results.parent, tmp_path, dirs_exist_ok=True)
    return reopened(tmp_path)


def reopened(folder):
    plan = Plan.from_config(
        {"study": folder / "study.yaml", "results": folder / "results"}, STUDIES
    )
    write_manifests(plan)
    return plan


def folder_of(plan, task, strategy="uniform"):
    cell = next(c for c in plan.cells if (c.task, c.strategy) == (task, strategy))
    return plan.paths.folder(cell.recipe)


def test_every_score_that_is_a_mean_is_the_mean_of_its_outcomes(study):
    plan, scores = study
    outcomes = analysis.load_outcomes(plan.out)
    means = outcomes.groupby(RUN, observed=True)["value"].agg(["mean", "size"])
    expected = scores[~scores["metric"].str.contains("medr|r_sum")].set_index(RUN)
    assert set(means.index) == set(expected.index)
    assert means.loc[expected.index, "mean"].tolist() == pytest.approx(expected["value"].tolist())
    assert means.loc[expected.index, "size"].tolist() == expected["queries"].tolist()
    assert set(scores["task"]) == {
        "retrieval",
        "retrieval_zero_shot",
        "questions",
        "pairs",
        "swaps",
    }


def test_an_outcome_names_its_image_and_describes_its_text_without_holding_it(study):
    plan, _ = study
    stored = read_outcomes(folder_of(plan, "retrieval") / "outcomes-test.parquet")
    store = Store(plan.paths.cache / "stores" / stored.facts["store"])
    queries = stored.table.to_pandas().groupby("kind")
    captions = queries.get_group("image")
    images = queries.get_group("text")
    rows = captions["row"].to_numpy(int)
    texts = store.values("text", rows)
    assert captions["words"].tolist() == [len(text.split()) for text in texts]
    assert captions["image"].tolist() == np.repeat(images["image"], 3).tolist()
    scenes = [name.partition("#")[0] for name in store.values("id", rows)]
    assert captions["image"].tolist() == [f"scene-{scene}.png" for scene in scenes]
    training = " ".join(store.values("text", store.rows(["train"])))
    counts = Counter(re.findall("[a-z]+", training.lower()))
    rarest = [min(counts[word] for word in re.findall("[a-z]+", text.lower())) for text in texts]
    assert captions["rarest"].tolist() == rarest
    assert (captions["nouns"] + captions["adjectives"]).between(2, captions["words"] - 1).all()
    stored_values = {str(value) for row in stored.table.to_pylist() for value in row.values()}
    assert not set(texts) & stored_values


def test_a_user_s_metric_follows_its_file_and_renames_no_run(study, copied):
    _, scores = study
    outcomes = analysis.load_outcomes(copied.out, "retrieval", "mine:reciprocal_rank")
    assert outcomes["value"].tolist() == pytest.approx((100 / outcomes["rank"]).tolist())
    assert 0 < scores.query("metric == 'mine:says_red'")["value"].iloc[0] < 100
    assert "mine:says_red" not in set(headline(scores)["metric"])
    folder = copied.paths.results.parent
    (folder / "mine.py").write_text(METRICS.replace("100 /", "50 /"))
    edited = plan_of(folder, GRID + TASKS % ("mine:reciprocal_rank", "mine:says_red"))
    assert edited.to_do() == []
    assert edited.table() in outdated(edited, ROOT / "notebooks").outputs
    before = scores.query("metric == 'mine:reciprocal_rank'")["value"]
    after = scores_of(reopened(folder)).query("metric == 'mine:reciprocal_rank'")["value"]
    assert after.tolist() == pytest.approx((before / 2).tolist())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('queries["rank"].mean()', "returned float64 of shape (). Return a number or a boolean"),
        ('queries["rnak"]', "mine.py, line 3: mine:reciprocal_rank raised KeyError"),
    ],
)
def test_a_faulty_metric_is_reported(copied, body, message):
    folder = copied.paths.results.parent
    old = '100 / queries["rank"].where(queries["kind"] == "image")'
    (folder / "mine.py").write_text(METRICS.replace(old, body))
    plan = reopened(folder)
    outcome = maskmill("scores", plan.out / "study.json", plan.paths.runs, plan.table())
    assert outcome.code == 2
    assert message in outcome.err
    (folder / "mine.py").write_text(METRICS.replace("(queries):", "(queries, k):"))
    with pytest.raises(InputError, match=r"cannot be called .*missing a required argument: 'k'"):
        reopened(folder)


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_rescoring_adds_the_same_outcomes_and_changes_nothing_else(copied):
    runs = [
        copied.paths.folder(cell.recipe) for cell in copied.cells if cell.recipe.parent.seed == 0
    ]
    for run in runs:  # As the first release wrote it.
        older = json.loads((run / "result.json").read_text())
        del older["outcomes"]
        strict = strict_recalls(read_outcomes(run / "outcomes-test.parquet"))
        for score in older["scores"]:
            score["value"] = strict.get(score["metric"], score["value"])
        (run / "result.json").write_text(json.dumps(older))
    before = [contents(run) for run in runs]
    for run in runs:
        (run / "outcomes-test.parquet").unlink()
    marked = scores_of(copied).query("recall == 'strict'")
    assert set(marked["pretrain_seed"]) == {0}
    with pytest.raises(InputError, match="have no outcomes"):
        analysis.load_outcomes(copied.out)
    lacking = analysis.Answers(copied.table()).arms[0]
    assert "pools older runs' strict recalls" in lacking["sentence"]
    assert any("leaves out the choice of test images" in note for note in lacking["notes"])
    parents = [copied.paths.folder(run) for run in copied.runs if run.label.endswith("-p0")]
    rescored = maskmill("rescore", *parents, "--json").json["runs"]
    assert {tuple(run["added"]) for run in rescored} == {("test",)}
    assert {run["largest_change"] for run in rescored} == {0}
    assert [contents(run) for run in runs] == before
    assert copied.table() in outdated(copied, ROOT / "notebooks").outputs
    assert "has its outcomes already" in maskmill("rescore", runs[0]).out


def test_a_run_that_cannot_be_rescored_is_left_as_it_is(copied):
    def refusal(run):
        (run / "outcomes-test.parquet").unlink(missing_ok=True)
        outcome = maskmill("rescore", run)
        assert outcome.code == 2
        assert not (run / "outcomes-test.parquet").exists()
        return outcome.err

    (folder_of(copied, "pairs") / "weights.safetensors").unlink()
    assert "weights.safetensors: missing" in refusal(folder_of(copied, "pairs"))
    run = folder_of(copied, "retrieval")
    value = f'"value": {result(run)["scores"][2]["value"]}'
    (run / "result.json").write_text((run / "result.json").read_text().replace(value, '"value": 1'))
    assert "and the run recorded 1.00" in refusal(run)
    shutil.rmtree(copied.paths.cache)
    assert "its data is not prepared" in refusal(run)


@pytest.mark.parametrize("damage", [lambda b: b[:-40], lambda b: b[:60] + b"\xff" * 9 + b[69:]])
def test_damaged_outcomes_are_refused_with_the_fix(copied, damage):
    path = folder_of(copied, "retrieval") / "outcomes-test.parquet"
    path.write_bytes(damage(path.read_bytes()))
    outcome = maskmill("scores", copied.out / "study.json", copied.paths.runs, copied.table())
    assert outcome.code == 2
    assert "maskmill rescore" in outcome.err


def test_another_run_s_outcomes_are_refused(copied):
    own, other = (folder_of(copied, "retrieval", arm) for arm in ("uniform", "vilem_baseline"))
    shutil.copy(other / "outcomes-test.parquet", own)
    outcome = maskmill("scores", copied.out / "study.json", copied.paths.runs, copied.table())
    assert outcome.code == 2
    assert f"{own.name}/outcomes-test.parquet: these are not this run's outcomes" in outcome.err


def test_scores_and_outcomes_say_how_their_runs_were_made(study):
    plan, scores = study
    sides = [{"strategy": "vilem_baseline", "rate": 0}, {"strategy": "uniform", "rate": 0.15}]
    for table in (scores, analysis.load_outcomes(plan.out)):
        (said,) = analysis.compare(table, *sides, task="retrieval").confounds
        assert "scorer (embeddings against the matching head) and in training FLOPs" in said


def test_errors_are_grouped_and_examples_need_the_data_and_no_record(copied, tmp_path):
    errors = analysis.Errors(copied.table())
    data = copied.out / "data.json"
    rows = errors.scores().query("task == 'retrieval' and strategy == 'span'")
    assert set(rows["by"]) == {"length", "word class", "rarity"}
    lengths = rows[rows["by"] == "length"]
    whole = analysis.load_scores(copied.table()).query("task == 'retrieval' and strategy == 'span'")
    expected = whole["value"][whole["metric"].str.fullmatch(r"image_r\d+")].mean()
    assert np.average(lengths["score"], weights=lengths["queries"]) == pytest.approx(expected)
    assert {task: len(each) for task, each in errors.examples(data, "span", 3).items()} == {
        "retrieval": 3,
        "questions": 3,
        "pairs": 3,
        "swaps": 3,
    }
    (tmp_path / "study.yaml").write_text((tmp_path / "study.yaml").read_text() + "record: kept")
    assert analysis.Errors(reopened(tmp_path).table()).examples(data, "span") == {}
    shutil.rmtree(copied.paths.cache)
    assert errors.examples(data, "span") == {}


def test_a_source_with_folds_is_scored_in_them_too(tmp_path, monkeypatch):
    assert SOURCES["coco"].fold_size == 1000
    monkeypatch.setitem(SOURCES, "scenes", replace(SOURCES["scenes"], fold_size=4))
    text = "tasks: {pairs: null, questions: null, retrieval: {finetune: false, zero_shot: false, "
    plan, _ = trained(tmp_path, text + "splits: [dev, test]}}\ngrid: {strategies: [span]}")
    scores = scores_of(plan).set_index(["split", "metric"])
    assert scores.loc[("test", "image_r1_1k"), "baseline"] == 25
    assert scores.loc[("test", "image_r5_1k"), "value"] == 100
    assert ("dev", "image_r1_1k") not in scores.index  # Its 10 images make no whole folds.
