"""A table or an image that changes under a study is noticed, and a harmless change is not."""

import json
import os
import shutil
from unittest.mock import patch

import pytest
from helpers import maskmill
from own_data import COUNT, declare, own_plan, paint, write_own
from runs import build, train

from maskmill.core.errors import InputError
from maskmill.data.store import ledger, parts
from maskmill.planning import sources
from maskmill.planning.preflight import preflight
from maskmill.planning.sources import check_sources
from maskmill.planning.starting import repair, write_specs

pytestmark = pytest.mark.usefixtures("bert", "spacy_model")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, bert, spacy_model):
    folder = write_own(tmp_path_factory.mktemp("own"))
    plan = build(own_plan(folder))
    repair(plan)
    train(*map(plan.paths.folder, plan.runs))
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    """A copy, of which every file has a new date."""
    return shutil.copytree(finished, tmp_path / "copy", copy_function=shutil.copyfile)


def problems_in(folder):
    return "\n".join(check_sources(own_plan(folder)).problems)


def warnings_in(folder):
    return "\n".join(check_sources(own_plan(folder)).warnings)


def assert_no_change_is_found(folder):
    found = check_sources(own_plan(folder))
    assert found.problems == []
    assert found.warnings == []


def forget_ledgers(folder):
    shutil.rmtree(folder / "results/.sources")
    next(folder.glob("results/cache/stores/*/sources.arrow")).unlink()


AFTER = {
    "as it is": lambda folder: None,
    "cache deleted": lambda folder: shutil.rmtree(folder / "results/cache"),
    "store of an earlier release": forget_ledgers,
}


@pytest.mark.parametrize("after", AFTER.values(), ids=AFTER)
def test_any_one_image_is_noticed_though_it_keeps_its_size_and_date(folder, after):
    after(folder)
    assert_no_change_is_found(folder)
    check_sources(own_plan(folder)).keep()
    for number in (1, 13, 27):
        path = folder / f"photos/{number:03}.bmp"
        before = path.stat()
        paint(folder, number, seed=1)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert problems_in(folder).startswith(f"{path} has changed since the data set mine")
        assert "`revision: 2`" in problems_in(folder)
        paint(folder, number)
        assert_no_change_is_found(folder)


def test_a_missing_image_does_not_hide_changed_ones(folder):
    for number in range(COUNT):
        paint(folder, number, seed=1)
    (folder / "photos/000.bmp").unlink()
    assert "001.bmp and 28 more have changed, and" in problems_in(folder)
    assert "000.bmp is missing" in problems_in(folder)
    declare(folder, "revision: 2")
    assert_no_change_is_found(folder)


def test_unchanged_files_are_not_read_once_their_dates_are_kept(folder):
    with patch.object(ledger, "file_hash", wraps=ledger.file_hash) as hashing:
        check_sources(own_plan(folder)).keep()
        assert hashing.call_count == COUNT
        paint(folder, 99)  # The table does not name it.
        assert_no_change_is_found(folder)
        assert hashing.call_count == COUNT


def test_past_its_budget_the_quick_check_stops_and_the_full_one_finds_the_change(
    folder, monkeypatch
):
    monkeypatch.setattr(sources, "QUICK_BYTES", 0)
    verify = ("data", "verify", folder / "own.yaml", "--results", folder / "results")
    paint(folder, 5, seed=1)
    assert problems_in(folder).startswith("30 files of the data set mine have new dates")
    assert "005.bmp has changed" in maskmill(*verify).err
    paint(folder, 5)
    assert maskmill(*verify).code == 0
    assert_no_change_is_found(folder)


def test_data_that_is_gone_keeps_its_results_but_trains_no_more_and_a_mistyped_path_is_refused(
    folder,
):
    repair(own_plan(folder))
    for keys, wrong in (({"path": "claened/captions.csv"}, "path"), ({"images": "v2"}, "images")):
        declare(folder, **keys)
        with pytest.raises(InputError, match=f"datasets.mine.{wrong}: there is no"):
            own_plan(folder)
    declare(folder)
    shutil.rmtree(folder / "photos")
    (folder / "captions.csv").unlink()
    assert problems_in(folder) == ""
    assert "gone, so the results are of the data set mine as" in warnings_in(folder)
    assert own_plan(folder).to_do() == []
    study = folder / "own.yaml"
    study.write_text(study.read_text().replace("steps: 2", "steps: 3"))
    assert "set `accept: [missing_files]`" in problems_in(folder)
    study.write_text(study.read_text().replace("photos,", "photos, accept: [missing_files],"))
    assert problems_in(folder) == ""


def test_a_folder_that_holds_only_other_images_has_changed(folder):
    for path in list((folder / "photos").iterdir()):
        path.rename(path.with_name(f"new-{path.name}"))
    assert "000.bmp and 29 more are missing" in problems_in(folder)


def test_runs_restored_beside_a_store_of_other_images_are_noticed(folder):
    shutil.rmtree(folder / "results/cache")
    paint(folder, 3, seed=1)
    build(own_plan(folder))
    assert "003.bmp has changed" in problems_in(folder)
    forget_ledgers(folder)
    assert "do not all hold the same data" in problems_in(folder)


def prepare(folder):
    plan = own_plan(folder)
    write_specs(plan)
    store = plan.paths.folder(plan.data.stores["mine"])
    return store, maskmill("store", store)


def test_every_record_is_used_or_listed_and_restored_images_are_noticed(tmp_path):
    write_own(tmp_path)
    with (tmp_path / "captions.csv").open("a") as table:
        table.write("000.bmp,a second caption,train\n002.bmp,,train\n029.bmp,a leak,train\n")
    (tmp_path / "photos/000.bmp").unlink()
    (tmp_path / "photos/001.bmp").write_bytes(b"cut")
    declare(tmp_path, "max_rejected: 0.2")
    store, _ = prepare(tmp_path)
    facts = json.loads((store / "store.json").read_text())
    listed = map(json.loads, (store / "rejected.jsonl").read_text().splitlines())
    lines = sorted(int(each["place"].rpartition("line ")[2]) for each in listed)
    assert facts["records"] == 33
    assert sum(facts["texts"].values()) == 28
    assert lines == [2, 3, 32, 33, 34]
    assert_no_change_is_found(tmp_path)
    paint(tmp_path, 0).rename(tmp_path / "photos/000.BMP")
    assert "000.BMP has appeared" in problems_in(tmp_path)
    paint(tmp_path, 1)
    assert "001.bmp has changed" in problems_in(tmp_path)


def test_too_many_rejects_stop_the_study_until_they_are_mended_or_allowed(tmp_path):
    write_own(tmp_path)
    for number in range(2):
        (tmp_path / f"photos/{number:03}.bmp").unlink()
    store, outcome = prepare(tmp_path)
    assert "2 of its 30 records are rejected (2 texts of missing" in outcome.err
    assert outcome.code == 2
    assert not (store / "store.json").exists()
    declare(tmp_path, "max_rejected: 0.3")
    assert prepare(tmp_path)[1].code == 0
    declare(tmp_path)
    with pytest.raises(InputError, match="2 of its 30 records are rejected"):
        preflight(own_plan(tmp_path), set(), [])


def test_text_that_is_mostly_unknown_stops_the_study(tmp_path):
    write_own(tmp_path, "แมวนอนบนเก้าอี้")
    assert "100% of the tokens are [UNK]" in prepare(tmp_path)[1].err
    tokenizer = ("--tokenizer", "google-bert/bert-base-uncased")
    checked = maskmill("data", "check", tmp_path / "captions.csv", *tokenizer, "--json")
    assert checked.json["unknown_share"] == 1
    assert "text.tokenizer" in checked.err
    assert "[UNK]" in maskmill("mask", tmp_path / "captions.csv").err


@pytest.mark.parametrize("while_it_runs", [False, True])
def test_a_table_edited_after_planning_is_not_stored_under_its_old_name(tmp_path, while_it_runs):
    table = write_own(tmp_path) / "captions.csv"
    original = table.read_text()
    inspect = parts.inspect
    plan = own_plan(tmp_path)
    write_specs(plan)
    store = plan.paths.folder(plan.data.stores["mine"])

    def edit():
        table.write_text(original.replace("dog", "cat"))

    def edit_and_inspect(*arguments):
        edit()
        return inspect(*arguments)

    if not while_it_runs:
        edit()
    with patch.object(parts, "inspect", edit_and_inspect if while_it_runs else inspect):
        assert "has changed since the workflow started" in maskmill("store", store).err
    table.write_text(original)
    assert maskmill("store", store).code == 0
    assert b"cat" not in (store / "parts/texts-00000.arrow").read_bytes()


def test_a_folder_s_image_that_keeps_its_size_is_noticed(tmp_path):
    write_own(tmp_path)
    for image in (tmp_path / "photos").glob("*.bmp"):
        image.with_suffix(".txt").write_text("a dog")
    declare(tmp_path, path="photos", images="null")
    assert prepare(tmp_path)[1].code == 0
    assert_no_change_is_found(tmp_path)
    paint(tmp_path, 4, seed=1)
    assert "004.bmp has changed" in problems_in(tmp_path)


def test_a_reader_s_code_and_every_file_in_its_folder_name_the_store(tmp_path):
    write_own(tmp_path)
    (tmp_path / "photos/words.xml").write_text("a dog")
    code = "def read(path):\n    for image in sorted(path.glob('*.bmp')):\n        yield "
    code += "{'image': image, 'text': (path / 'words.xml').read_text()}\n"
    (tmp_path / "mine.py").write_text(code)
    declare(tmp_path, "reader: 'mine:read'", path="photos")
    store, outcome = prepare(tmp_path)
    assert "Texts by split: train 24, dev 3, test 3." in outcome.out
    names = {store.name}
    for file, text in (("mine.py", code + "X = 1"), ("photos/words.xml", "a cat")):
        (tmp_path / file).write_text(text)
        names.add(own_plan(tmp_path).data.stores["mine"].name)
    assert len(names) == 3
