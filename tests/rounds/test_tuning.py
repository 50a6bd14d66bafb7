"""`tune`: the same search for every arm, on dev, decided once."""

import math
import re
import shutil

import pandas as pd
import pytest
from helpers import maskmill
from pretended import finished, one_round, seeds_of, train
from runs import plan_of
from tiny_checkpoints import save_checkpoint

from maskmill import analysis
from maskmill.analysis.scores import caveats
from maskmill.api.console.messages import winners
from maskmill.core.errors import InputError, MaskmillError
from maskmill.core.files import write_json
from maskmill.planning.plan import Plan
from maskmill.study.recipes.runs import FinetuneRecipe

GRID = """
tasks: {pairs: null, retrieval: null}
grid: {strategies: [uniform, span], rates: [0.15, 0.6], finetune_seeds: [0], pretrain_seeds: [0, 1]}
"""
TUNED = GRID + "tune: {over: {pretrain.lr: [1.0e-7, 0.001, 0.01, 10.0]}, seeds: [8, 9]}\n"
BEST = {("uniform", 0.15): 0.001, ("uniform", 0.6): 0.01, ("span", 0.15): 1e-7, ("span", 0.6): 0.01}


def peaked(arm, run):
    """Each config has its own best rate. The highest scores best of all, but diverges on seed 9."""
    lr = run.parent.settings.lr
    if lr == 10:
        return None if run.parent.seed == 9 else 99
    return 70 - 5 * abs(math.log10(lr / BEST[arm, run.parent.rate]))


def scored(plan):
    return [run for run in plan.runs if isinstance(run, FinetuneRecipe)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return finished(tmp_path_factory.mktemp("tuned"), TUNED, peaked)


@pytest.fixture
def copied(tuned, tmp_path):
    shutil.copytree(tuned.paths.results, tmp_path / "results")
    (tmp_path / "results/study/.origin.json").unlink()
    return tmp_path


def test_the_search_is_on_dev_and_only_its_winners_are_scored_on_test(tuned, tmp_path):
    search = scored(plan_of(tmp_path, TUNED))
    assert len(search) == 4 * 4 * 2
    assert {(run.settings.splits, run.parent.seed, run.seed) for run in search} == {
        (("dev",), 8, 8),
        (("dev",), 9, 9),
    }
    on_test = {path.parent.name for path in tuned.paths.runs.glob("*/outcomes-test.parquet")}
    scores = analysis.load_scores(tuned.table())
    assert on_test == set(scores["run"])
    assert set(scores["pretrain_seed"]) == {0, 1}
    assert scores.groupby(["strategy", "rate"])["pretrain.lr"].max().to_dict() == BEST


def test_the_table_has_every_trial_and_a_diverged_one_loses(tuned):
    table = pd.read_csv(tuned.out / "tables/tuning.csv")
    assert list(table) == ["strategy", "rate", "pretrain.lr", "value", "chosen"]
    chosen = table[table["chosen"]].set_index(["strategy", "rate"])
    assert chosen["pretrain.lr"].to_dict() == BEST
    assert chosen["value"].tolist() == pytest.approx([70] * 4, abs=1)
    assert table["value"].isna().tolist() == (table["pretrain.lr"] == 10).tolist()


def test_a_winner_at_the_edge_is_named(tuned):
    (edge,) = tuned.rounds.tuning.edges()
    assert "1e-07, the lowest value searched, won for span at 15%." in edge
    assert edge in (tuned.out / "study.json").read_text()


@pytest.mark.parametrize("rest", [GRID, "extends: searched\n"])
def test_the_printed_winners_give_another_study_the_same_runs(tuned, tmp_path, rest):
    (tmp_path / "searched.yaml").write_text("extends: tiny" + TUNED)
    other = plan_of(tmp_path, rest + "\n".join(winners(tuned)))
    assert not other.rounds.is_pending
    assert [run.name for run in scored(other)] == [cell.recipe.name for cell in tuned.cells]


def test_winners_outlast_the_search_s_runs_and_an_edit_that_is_undone(tuned, copied):
    wider = TUNED.replace("10.0]", "10.0, 0.1]")
    assert len([run for run in plan_of(copied, wider).to_do() if not run.cache_folder]) == 4 * 2 * 2
    one_round(copied, wider, lambda *_: 90)
    assert {cell.recipe.parent.settings.lr for cell in plan_of(copied, wider).cells} == {0.1}
    for run in copied.glob("results/runs/*-p[89]-*"):
        shutil.rmtree(run)
    again = plan_of(copied, TUNED)
    assert again.to_do() == []
    assert again.rounds.tuning.rows() == tuned.rounds.tuning.rows()


def test_a_queued_job_sees_the_round_in_which_it_was_submitted(tmp_path):
    searching = plan_of(tmp_path, TUNED)
    searching.freeze(tmp_path / "launch.json")
    one_round(tmp_path, TUNED, peaked)
    thawed = Plan.thaw(tmp_path / "launch.json")
    assert list(thawed.jobs) == list(searching.jobs)
    assert "--may-diverge" in thawed.compute_flags(next(iter(thawed.jobs)))
    final = plan_of(tmp_path, TUNED)
    assert "--may-diverge" not in final.compute_flags(next(iter(final.jobs)))


def test_clean_keeps_the_search(tuned):
    listed = maskmill("clean", "--results", tuned.paths.results, "--json").json
    assert all(re.search(r"-p9-", each["path"]) for each in listed["unused"])
    assert len(listed["unused"]) == 2 * 4  # the diverged runs, and their pretraining


def test_an_arm_whose_every_value_diverges_stops_the_study_with_its_name(tmp_path):
    with pytest.raises(MaskmillError, match="diverged for span at 15%, span at 60%"):
        one_round(tmp_path, TUNED, lambda arm, run: None if arm == "span" else 50)
    assert len(plan_of(tmp_path, TUNED).rounds.tuning.undecided) == 2


def test_variants_tasks_and_vilem_each_get_the_keys_that_they_read(tmp_path):
    text = """
variants: {wide: {model: {width: 32}}}
grid:
  strategies: [uniform, uniform+wide, vilem, no_mlm]
  finetune_seeds: [0]
  shuffled_control: true
  exclude: [{strategy: uniform+wide, task: retrieval}]
  include: [{strategy: span, rate: 0.3, pretrain_seed: 5, task: pairs}]
tune: {task: retrieval, over: {pretrain.lr: [0.1, 0.2, 0.3], vilem.pretrain.lr: [0.4, 0.5]}}
"""
    untuned = plan_of(tmp_path, text.rpartition("tune")[0])
    plan = finished(tmp_path, text, lambda arm, run: 100 * run.parent.settings.lr)
    trials = {arm: len(search.trials) for arm, search in plan.rounds.tuning.searches.items()}
    assert trials == {
        **{("uniform", 0.15): 3, ("uniform+wide", 0.15): 3, ("vilem", 0.15): 2},
        **{("no_mlm", 0.0): 3, ("span", 0.3): 3},
    }
    assert sorted((c.config, c.task) for c in plan.cells) == sorted(
        (c.config, c.task) for c in untuned.cells
    )
    rates = {(cell.config, cell.recipe.parent.settings.lr) for cell in plan.cells}
    assert {each for each in rates if each[1] != 0.3} == {
        ("vilem-0.15", 0.5),
        ("shuffled-uniform-0.15", untuned.study.pretrain.lr),
    }


def test_a_task_that_the_grid_excludes_can_serve_the_search_alone(tmp_path, monkeypatch):
    save_checkpoint("clip", tmp_path / "clip")
    monkeypatch.chdir(tmp_path)
    imported = {"imported": {"requires": {}}, "weights_sha256": "any"}
    write_json(tmp_path / "results/runs/theirs/result.json", "result", imported)
    text = """
tasks:
  pairs: null
  questions: null
  retrieval: {zero_shot: false}
  cheap: {data: scenes, splits: [dev], finetune: false, captions_per_image: 1}
grid:
  finetune_seeds: [0]
  exclude: [{task: cheap}]
  baselines: {public: ./clip}
  imported: [theirs]
  shuffled_control: true
tune: {task: cheap, over: {pretrain.lr: [0.1, 0.2]}}
"""
    assert {run.settings.captions_per_image for run in scored(plan_of(tmp_path, text))} == {1}
    plan = finished(tmp_path, text, lambda arm, run: 40)
    assert {(cell.strategy, cell.task) for cell in plan.cells} == {
        ("pmi", "retrieval"),
        ("public", "retrieval"),
        ("theirs", "retrieval"),
        ("uniform", "retrieval"),  # the control
    }
    told = " ".join(caveats(plan.table()))
    assert "on cheap (dev)" in told
    assert "flatters" not in told
    assert "The task cheap" not in told


@pytest.mark.parametrize(("data", "is_said"), [("scenes", True), ("pairs", False)])
def test_only_the_split_that_chose_the_winners_flatters_them(tmp_path, data, is_said):
    text = f"""
tasks:
  pairs: null
  questions: null
  retrieval: {{zero_shot: false}}
  other: {{data: {data}, splits: [dev], steps: 2, batch_size: 4, lr: 0.1}}
grid: {{finetune_seeds: [0], strategies: [uniform]}}
tune: {{task: retrieval, over: {{pretrain.lr: [0.1, 0.2]}}}}
"""
    plan = finished(tmp_path, text, lambda arm, run: 40)
    assert ("flatters" in " ".join(caveats(plan.table()))) == is_said


def test_a_finetuning_key_is_searched_on_one_pretrained_model(tmp_path):
    plan = plan_of(tmp_path, GRID + "tune: {over: {tasks.questions.lr: [0.1, 0.2, 0.3]}}")
    assert (len(plan.runs), len(scored(plan))) == (4 + 12, 12)
    train(plan, lambda *_: 50, plan.runs[:3])
    assert (
        "search is not decided"
        in maskmill("partial", plan.file, "--results", plan.paths.results).err
    )


OVER = "over: {pretrain.lr: [0.1, 0.2]}"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (f"tune: {{{OVER}}}", r"tune\.task: name the task"),
        (f"{GRID}tune: {{{OVER}, seeds: [7, 1]}}", r"line 5: tune\.seeds\[1\]: .* the seed 1 too"),
        (f"{GRID}tune: {{{OVER}, task: question}}", "Did you mean 'questions'"),
        (f"{GRID}tune: {{}}", "nothing to search"),
        (
            f"{GRID}tune: {{over: {{pretrain.lr: [0.1, -1]}}}}",
            r"tune\.over\.pretrain\.lr: -1 is not",
        ),
        (f"{GRID}tune: {{over: {{pretrain.lr: [0.1, 0.1]}}}}", "listed twice"),
        (f"{GRID}tune: {{over: {{pretrain.lrr: [0.1]}}}}", "Did you mean 'lr'"),
        (f"{GRID}tune: {{over: {{grid.rates: [0.1]}}}}", "cannot be tuned"),
        (f"{GRID}tune: {{over: {{tasks.questions.splits: [dev]}}}}", "changes what is scored"),
        (f"{GRID}tune: {{over: {{vilem.queue: [3, 4]}}}}", "no effect on any run"),
        ("tune: {task: questions, over: {tasks.pairs.lr: [0.1, 0.2]}}", "same runs on questions"),
        (
            f"grid: {{sweep: {{pretrain.lr: [1.0]}}}}\ntune: {{{OVER}, task: pairs}}",
            "sets this too",
        ),
        (
            f"grid: {{strategies: [pmi, vilem]}}\ntune: {{{OVER}, task: pairs}}",
            "vilem cannot do pairs",
        ),
        (
            f"tasks: {{pairs: {{train_splits: [train, dev]}}}}\ntune: {{{OVER}, task: pairs}}",
            "no dev split",
        ),
        ("tune: {winners: [{strategy: pim, settings: {pretrain.lr: 1}}]}", "Did you mean 'pmi'"),
        (
            GRID + "tune: {winners: [{strategy: span, rate: 0.3, settings: {pretrain.lr: 1}}]}",
            r"winners\[0\]: span at 30% is not run",
        ),
        ("tune: {over: {tasks.retrieval.wrong_captions: [swap, replace]}}", "what is scored"),
    ],
)
def test_a_faulty_search_is_refused(tmp_path, text, told):
    with pytest.raises(InputError, match=told):
        plan_of(tmp_path, text)


def test_a_swept_setting_is_a_column_that_compare_selects(tmp_path):
    sweep = "sweep: {pretrain.lr: [1.0e-7, 2.0e-7], pretrain.mlm_image: [true, false]}, "
    text = GRID.replace("rates: [0.15, 0.6]", f"{sweep}rates: [0.6]")

    def truth(arm, run):
        settings = run.parent.settings
        return 50 + 4 * (settings.lr == 2e-7) + 10 * settings.mlm_image + 20 * ("span" in arm)

    plan = finished(tmp_path, text, truth)
    assert seeds_of(plan)["span+pretrain.lr=1e-07+pretrain.mlm_image=false"] == {0, 1}
    outcomes = analysis.load_outcomes(plan.out)
    assert set(outcomes["pretrain.lr"]) == {1e-7, 2e-7, plan.study.pretrain.lr}
    found = analysis.compare(outcomes, {"pretrain.lr": 2e-7}, {"pretrain.lr": 1e-7})
    assert (found.difference, len(found.pooled["strategy"])) == (pytest.approx(4, abs=0.5), 8)
    # The plain arms have a third rate, and no match without the image.
    sides = ("--a", "pretrain.mlm_image=true,strategy=span", "--b", "pretrain.mlm_image=false")
    found = maskmill("compare", plan.out, *sides, "--json").json
    assert (found["difference"], len(found["pooled"]["strategy"])) == (
        pytest.approx(10, abs=0.7),
        4,
    )
    sides = ({"strategy": "span", "pretrain.lr": 1e-7}, {"strategy": "uniform"})
    assert analysis.compare(outcomes, *sides).difference == pytest.approx(20, abs=0.7)
