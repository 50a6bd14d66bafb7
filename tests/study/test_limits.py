"""Input past a limit, or of any odd shape, gets one message and no traceback."""

import json
import resource
import subprocess
import sys

import pytest
from helpers import STUDIES, maskmill
from hypothesis import given, settings
from hypothesis import strategies as st

from maskmill.core import limits
from maskmill.core.errors import InputError
from maskmill.core.parsing import NestingGuard
from maskmill.planning.config import as_typed
from maskmill.planning.plan import Plan


def nested(depth):
    return '{"image":"a.jpg","caption":' + "[" * depth + '"x"' + "]" * depth + "}"


TENS = str(list(range(1, 11)))
SWEEP = ", ".join(
    f"{key}: {TENS}"
    for key in ("model.layers", "model.heads", "pretrain.steps", "pretrain.batch_size")
)
BOMB = "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9 if n else 'x'}]\n" for n in range(12))
CHAIN = "".join(f"a{n}: &a{n} [{f'*a{n - 1}' if n else 'x'}]\n" for n in range(200))
# By file name: its content, and words that the error must have.
PAST_A_LIMIT = {
    "600.jsonl": (nested(600), "nested too deeply"),
    "2000.json": (f"[{nested(2000)}]", "nested too deeply"),
    "100000.json": (f"[{nested(100_000)}]", "nested too deeply"),
    "objects.json": ('{"a":\n' * 100_000, "nested too deeply"),
    "digits.jsonl": ('{"image": 1' + "0" * 5000 + "}", "too many digits"),
    "line.csv": ("image,caption\na.jpg," + "x" * limits.LINE_CHARACTERS, "line 2: over the limit"),
    "date.yaml": ("note: 2026-13-01", "looks like a date"),
    "deep.yaml": ("title: " + "[" * 1000 + "]" * 1000, "line 2: nested too deeply"),
    "loop.yaml": ("variants: &a {x: *a}", "line 2: *a is inside its own value"),
    "bomb.yaml": (BOMB, "with each alias written out"),
    "chain.yaml": (CHAIN, "nested too deeply"),
    "long.yaml": ("# " + "x" * 10**6, "over the limit of 200,000 characters"),
    "sweep.yaml": (f"grid: {{sweep: {{{SWEEP}}}}}", "10,000 combinations make 600,060 runs"),
    "seeds.yaml": (
        f"grid: {{pretrain_seeds: {list(range(99))}, finetune_seeds: {list(range(99))}}}",
        "scored runs, and the limit is 50,000",
    ),
}


def command_for(folder, name):
    """Write the oversized file `name`, and return the maskmill command that reads it."""
    content, _ = PAST_A_LIMIT[name]
    path = folder / name
    if name.endswith(".yaml"):
        path.write_text(f"extends: demo\n{content}\n")
        return ["plan", path, "--results", folder]
    path.write_text(f"{content}\n")
    return ["data", "check", path]


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_in_one_line_that_names_the_file(tmp_path, name):
    outcome = maskmill(*command_for(tmp_path, name))
    assert outcome.code == 2, outcome.err[:500]
    assert outcome.err.count("\n") == 1, outcome.err[:500]
    assert name in outcome.err
    assert PAST_A_LIMIT[name][1] in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["100000.json", "bomb.yaml", "sweep.yaml"])
def test_input_past_a_limit_is_refused_within_four_gigabytes(tmp_path, name):
    done = subprocess.run(
        [sys.executable, "-m", "maskmill", *command_for(tmp_path, name)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2, done.stderr
    assert PAST_A_LIMIT[name][1] in done.stderr, done.stderr


def depth_of(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(inner, list) else 0


def trees(leaves, keys):
    return st.recursive(
        leaves,
        lambda t: st.lists(t, max_size=3) | st.dictionaries(keys, t, max_size=4),
        max_leaves=12,
    )


AWKWARD = st.text('[]{}"\\a', max_size=6)


@given(trees(AWKWARD, AWKWARD), st.integers(1, 7))
def test_the_guard_counts_brackets_outside_strings_however_the_text_is_cut(value, size):
    def check_inside(brackets):
        text = ("[" * brackets + json.dumps(value) + "]" * brackets).encode()
        guard = NestingGuard("x")
        for start in range(0, len(text), size):
            guard.check(text[start : start + size])

    check_inside(limits.NESTING - depth_of(value))
    with pytest.raises(InputError):
        check_inside(limits.NESTING - depth_of(value) + 1)


LEAVES = st.sampled_from(
    [None, True, 0, -1, 0.5, 10**30, "", "a.jpg", "a b", "\0", "x" * 300, "['a']"]
)
DATA_KEYS = (
    "image caption images annotations sentences id file_name conversations from value 0 data"
)
DATA_KEYS += (
    " questions question_id regions image_urls captions split answers label identifier left_url"
)


@settings(max_examples=150)
@given(trees(LEAVES, st.sampled_from(DATA_KEYS.split())))
def test_no_json_gives_a_traceback(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(value))
    assert maskmill("data", "check", path).code in (0, 2)


PLACES = (
    "extends title record datasets datasets.scenes datasets.x.path datasets.x.reader family model"
)
PLACES += (
    " model.init text.tokenizer images.backbone pretrain pretrain.data pretrain.objectives tasks"
)
PLACES += " tasks.pairs.metrics grid grid.sweep grid.include grid.strategies variants variants.v"
PLACES += " notebooks notebooks.x.path labels analysis analysis.contrasts compute.loggers"


@settings(max_examples=80)
@given(
    st.sampled_from(PLACES.split()),
    trees(LEAVES, st.sampled_from(["path", "name", "model", "datasets", 1, None])),
)
def test_no_yaml_gives_a_traceback(tmp_path_factory, place, value):
    import yaml

    for key in reversed(place.split(".")):
        value = {key: value}
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.dump({"extends": "demo"} | value))
    assert maskmill("status", path, "--results", path.parent / "none").code in (0, 2)


@pytest.mark.parametrize(
    ("typed", "parsed"), [("007", 7), ("1e3", 1000.0), ("True", True), ("a #1", "a")]
)
def test_a_typed_folder_stays_text(typed, parsed):
    config = {"results": parsed, "slurm": True}
    assert as_typed(config, ["--config", f"results={typed}"]) == {"results": typed, "slurm": True}


@pytest.mark.parametrize("name", ["<b>", "{b}"])
def test_a_path_that_snakemake_would_expand_is_refused(tmp_path, name):
    (tmp_path / f"{name}.yaml").write_text("extends: demo")
    for config in ({"study": tmp_path / f"{name}.yaml"}, {"results": tmp_path / name}):
        with pytest.raises(InputError, match="Snakemake cannot use a path with"):
            Plan.from_config(config, STUDIES)
