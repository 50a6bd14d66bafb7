"""Small files in version 1 of every stored format. They are never made again: a change to a format
adds a folder for its new version, and these must still open."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import STUDIES, maskmill, noise_image
from runs import result, train

import maskmill as package
from maskmill.analysis import load_scores
from maskmill.cluster.attempts import AttemptFiles, Attempts
from maskmill.core.errors import InputError
from maskmill.core.files import FORMATS, WEIGHTS_FILE, read_json
from maskmill.core.settings import BackboneSettings, ImageSettings
from maskmill.data.edits.cache import Edits
from maskmill.data.fetch.integrity import verify
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.ledger import Differences, Ledger
from maskmill.data.store.reading import Store
from maskmill.data.text.pmi_files import read_table
from maskmill.masking import Draws
from maskmill.masking.editing import Editing
from maskmill.planning.decisions import Decisions
from maskmill.planning.plan import Plan
from maskmill.runs.ledger import Watch
from maskmill.runs.seals import check_sealed
from maskmill.scoring.metrics import scores_of
from maskmill.scoring.outcomes import read_outcomes
from maskmill.study.loading import load_site
from maskmill.study.recipes.paths import Paths

HERE = Path(__file__).with_name("version1")


@pytest.fixture
def plan(tmp_path):
    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True)
    return Plan.from_config({"study": HERE / "study.yaml", "results": tmp_path}, STUDIES)


def test_every_format_has_a_file_here():
    content = b" ".join(path.read_bytes() for path in HERE.rglob("*") if path.is_file())
    typed = {path.stem for path in HERE.glob("*.yaml")}
    assert {kind for kind in FORMATS if f"maskmill.{kind}".encode() not in content} == typed


def test_stored_winners_and_looks_are_read():
    decisions = Decisions.read(HERE / "rounds.json")
    assert [search.winner.settings for search in decisions.searches] == 2 * [{"pretrain.lr": 0.01}]
    (claim,) = decisions.families[0].claims
    assert [(look.seeds, look.verdict) for look in claim.looks] == [
        (3, "inconclusive"),
        (4, "contradicted"),
    ]


def test_stored_runs_are_found_and_give_their_scores(plan, tmp_path):
    assert plan.to_do() == []
    out = tmp_path / "new.csv"
    gathered = maskmill("scores", HERE / "study.json", plan.paths.runs, out)
    assert gathered.code == 0
    stored = load_scores(HERE / "scores.csv")
    assert load_scores(out)[stored.columns].equals(stored)
    assert stored.query("split == 'server'")["value"].item() == 12.5


@pytest.mark.parametrize(
    ("run", "score"),
    [("pmi-0.15-p0-e39b71edcd", 0.0153985), ("vilem-0.15-p0-f531219f10", -0.791799)],
)
def test_stored_weights_score_as_they_did(run, score):
    found = package.load(HERE / "runs" / run).score(noise_image(8, 8), "a red ring")
    assert found.item() == pytest.approx(score, abs=1e-5)


def test_a_user_s_family_opens_from_its_stored_code():
    (run,) = HERE.glob("family/*")
    found = package.load(run, trust_code=True).score(noise_image(8, 8), "a red ring")
    assert found.item() == pytest.approx(-0.0008623, abs=1e-5)


def test_a_run_finishes_from_a_stored_checkpoint_store_groups_and_embeddings(plan):
    first, last = (plan.paths.folder(run) for run in (plan.runs[0], plan.runs[-1]))
    for run in (first, last):
        for name in ("result.json", WEIGHTS_FILE):
            (run / name).unlink()
    scratch = plan.paths.scratch(first, create=True)
    scratch.mkdir(parents=True)
    shutil.copy(HERE / "resume.safetensors", scratch)
    train(first, last)
    assert "training from step 3 of 4" in (first / "log.txt").read_text()
    assert all(row in result(last)["scores"] for row in result(HERE / "runs" / last.name)["scores"])


def test_a_run_from_before_outcomes_is_rescored_to_the_stored_ones(plan):
    run = plan.paths.runs / "pmi-0.15-p0-scenes-f0-8acc78ca62"
    before = (run / "result.json").read_bytes()
    assert maskmill("rescore", run, "--json").json["runs"][0]["largest_change"] == 0
    assert (run / "result.json").read_bytes() == before
    stored, made = (read_outcomes(folder / "outcomes-test.parquet") for folder in (HERE, run))
    assert scores_of(stored) == scores_of(made)


def test_a_stored_ledger_and_seal_still_detect_a_changed_file(tmp_path):
    folder = shutil.copytree(HERE / "watched", tmp_path / "watched")
    found = Differences()
    ledger = Ledger.read(folder / "sources.arrow")
    ledger.compare({"table": folder / "scores.csv"}, found, budget=1e6, hash_all=True)
    assert found == Differences(redated=1)
    check_sealed(folder / "scores.csv")
    (folder / "scores.csv").write_text("strategy,ra")
    ledger.compare({"table": folder / "scores.csv"}, found, budget=1e6, hash_all=True)
    assert found.changed == [folder / "scores.csv"]
    with pytest.raises(InputError, match="cut off"):
        check_sealed(folder / "scores.csv")


def test_the_other_stored_files_open():
    store, pmi, edits = (
        next((HERE / "cache" / kind).iterdir()) for kind in ("stores", "pmi", "edits")
    )
    store = Store(store)
    images = ImageSettings(backbone=BackboneSettings("any"))
    corpus = Corpus(store, ["train"], images, features=HERE, screen=HERE)
    assert len(corpus) == 20
    assert corpus.images(np.array([0]))[0].tolist() == [[[32] * 3] * 2] * 2
    assert "there is" in read_table(pmi / "table.arrow").spell(2)
    edited = Edits(edits, store).edit(corpus.rows, Editing(1.0), Draws.keyed(0, 0, corpus.rows))
    assert (edited.changed == (edited.token_ids != store.token_ids[corpus.rows])).all()
    assert edited.changed.sum() > 100
    assert verify(HERE / "list.tsv") is None
    assert read_json(HERE / "crawl.json", "crawl")["shards"]["00000.tar"]["images"] == 1
    assert load_site(HERE / "site.yaml").gpus_per_node == 4


def test_stored_cluster_logs_open(tmp_path):
    logs = shutil.copytree(HERE / "logs", tmp_path / "logs")
    files = AttemptFiles(tmp_path)
    files.write("receipt", Attempts(0))
    shutil.copy(logs / "attempts.json", next((logs / "attempts").iterdir()))
    assert files.read("receipt") == Attempts([False, False, 120, 0], 1.1, ["node1"], "7")
    assert read_json(logs / "doctor.json", "doctor")["layout"] == [2, 2]
    (tmp_path / "runs/a").mkdir(parents=True)
    (tmp_path / "runs/a/device-seconds.json").write_text('{"first": 3600}')
    assert (
        "is 0.5" in Watch(logs / "study/budget.json", Paths.of(results=tmp_path), 1, True).used_up()
    )
