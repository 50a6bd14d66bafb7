"""Bad input stops Snakemake before any job, with a message and exit code 2."""

import pytest
import stand_ins
from helpers import STUDIES, Workspace, write_study

from maskmill.core.errors import InputError
from maskmill.planning.plan import Plan

pytestmark = pytest.mark.slow


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


def refusal(space, *arguments, **options):
    """Assert that Snakemake refuses cleanly before any run exists, and return its output."""
    done = space.snakemake(*arguments, check=False, **options)
    assert done.returncode == 2, done.stdout
    assert "Traceback" not in done.stdout
    assert not (space.folder / "results/runs").exists()
    return done.stdout


def test_a_faulty_study(space):
    write_study(space.folder, "grid: {rates: [60], strategies: [unifrom]}")
    output = refusal(space, study="study.yaml")
    assert (
        "study.yaml, line 2: grid.rates[0]: 60 is not a rate from 0 to 1. Did you mean 0.6?"
        in output
    )
    assert "Did you mean 'uniform'?" in output


def test_a_misspelt_study_key_or_config(space):
    assert "Did you mean 'flickr8k'?" in refusal(space, study="flikr8k")
    assert "Did you mean 'results'?" in refusal(space, result="x")
    assert "mean 'uniform-0.6'?" in refusal(
        space, "results/demo/configs/uniform-0.60.csv", study="demo"
    )


def test_a_missing_tagger(space):
    (space.folder / "sitecustomize.py").write_text(
        "import sys\nsys.modules['en_core_web_sm'] = None\n"
    )
    stand_ins.flickr8k(space.folder / "data")
    output = refusal(space, study="flickr8k", env={"PYTHONPATH": str(space.folder)})
    assert "python -m spacy download en_core_web_sm" in output


def test_the_paper_study_plans_without_its_data_and_names_every_missing_file(space, server):
    jobs = space.jobs("--dry-run", study="paper")
    assert jobs.count("pretrain") == 25
    assert jobs.count("finetune") == 300 + 50
    output = refusal(space, study="paper", mirrors=server.mirrors)
    for path in ("flickr30k/flickr30k-images.zip", "nlvr2/test1_img.zip"):
        assert f"data/{path}" in output
    assert "Ask for the images with the form at https://" in output
    assert server.requests == []


def test_flickr8k_s_zips_are_downloaded_only_if_absent(space):
    assert space.jobs("--dry-run", study="flickr8k").count("download") == 2
    stand_ins.flickr8k(space.folder / "mine")
    assert "download" not in space.jobs("--dry-run", "--forceall", study="flickr8k", data="mine")


@pytest.mark.parametrize(
    ("target", "told"),
    [("results/demo/scores.csv", "as in `--config study=demo`"), ("search", "has no `tune`")],
)
def test_a_target_that_is_not_this_study_s_is_explained(target, told):
    with pytest.raises(InputError, match=told):
        Plan.from_config({}, STUDIES).check_targets([target])
