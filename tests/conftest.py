import importlib.util
import os
import sys

import pytest
from helpers import ROOT, SHARED, build_store
from hypothesis import settings
from loopback import serving

from maskmill.core.errors import InputError
from maskmill.data.fetch.hub import load_tokenizer, locate

# Two test processes share two cores, and more threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--only-allowed-skips",
        action="store_true",
        help="fail a test that is skipped for a reason which tests/allowed_skips.txt does not list",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("only_allowed_skips"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in (ROOT / "tests/allowed_skips.txt").read_text().splitlines():
            report.outcome = "failed"
            report.longrepr = f"skipped, for a reason that is not allowed: {reason}"
    return report


def pytest_collection_modifyitems(config, items):
    if "long" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    # The Slurm tests and the manual's take longest, so they start first.
    items.sort(
        key=lambda item: ("cluster" not in item.fixturenames, item.path.stem != "test_manual")
    )


@pytest.fixture(scope="session")
def hub_file():
    def get(name, file):
        try:
            return locate(name, file)
        except InputError:
            pytest.skip(f"{name} cannot be downloaded here")

    return get


@pytest.fixture(scope="session")
def bert(hub_file):
    hub_file("google-bert/bert-base-uncased", "tokenizer.json")
    return load_tokenizer("google-bert/bert-base-uncased")


@pytest.fixture(scope="session")
def spacy_model():
    if importlib.util.find_spec("en_core_web_sm") is None:
        pytest.skip("spaCy's en_core_web_sm is not installed")


@pytest.fixture(scope="session")
def img2dataset():
    if not (ROOT / ".venv-img2dataset/maskmill-pins").exists():
        pytest.skip("img2dataset is not installed: run `python envs/install.py img2dataset`")
    return str(ROOT / ".venv-img2dataset/bin/img2dataset")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", f"127.0.0.1,{os.environ.get('no_proxy', '')}")
    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def real_data():
    if not (SHARED / "flickr8k").exists():
        pytest.skip("no real data: MASKMILL_TEST_DATA names its folder")
    return SHARED


@pytest.fixture(scope="session")
def scene_stores(tmp_path_factory):
    sizes = {"train": 40, "dev": 10, "test": 12}
    return {
        name: build_store(tmp_path_factory.mktemp(name), name, sizes=sizes)
        for name in ("scenes", "scene_questions", "scene_pairs")
    }


@pytest.fixture(autouse=True)
def _labels():
    """A study's labels hold for the whole process, as they do in a notebook."""
    yield
    if "maskmill.analysis" in sys.modules:
        sys.modules["maskmill.analysis"].use_labels(ROOT / "scores.csv")


@pytest.fixture(autouse=True)
def _torch_state():
    """Training in this process sets torch's threads and rounding, which later tests mind."""
    yield
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
        sys.modules["torch"].set_flush_denormal(False)


@pytest.fixture(scope="session")
def tiny_bert(hub_file):
    for file in ("config.json", "model.safetensors", "vocab.txt"):
        hub_file(name := "google/bert_uncased_L-2_H-128_A-2", file)
    return name
