import pytest
from helpers import STUDIES, write_study

from maskmill.core.errors import InputError
from maskmill.study.loading import find_study, load_study


def load(tmp_path, text):
    return load_study(write_study(tmp_path, text), STUDIES)


@pytest.mark.parametrize(
    ("text", "place", "expected"),
    [
        ("gird: {}", "line 2: gird", "Did you mean 'grid'?"),
        ("pretrain:\n  batchsize: 8", "line 3: pretrain.batchsize", "Did you mean 'batch_size'?"),
        ("tasks: {pairs: {setps: 8}}", "tasks.pairs.setps", "Did you mean 'steps'?"),
        ("images: {backbone: {name: a/b, gird: 2}}", "images.backbone.gird", "mean 'grid'?"),
        ("compute: {loggers: [{path: a.B, args: 1}]}", "loggers[0].args", "mean 'arguments'?"),
        ("grid:\n  rates:\n    - 0.15\n    - 60", "line 5: grid.rates[1]", "Did you mean 0.6?"),
        ("grid: {rates: [60%]}", "grid.rates[0]", "Did you mean 0.6?"),
        ("grid: {rates: ['0,6']}", "grid.rates[0]", "Did you mean 0.6?"),
        ("grid: {rates: ['0.6']}", "grid.rates[0]", "without quotes"),
        ("title:", "line 2: title", "has no value"),
        ("grid: {rates: [true]}", "grid.rates[0]", "valid number"),
        ("grid: {rates: [.nan]}", "grid.rates[0]", "finite"),
        ("grid: {rates: 0.6}", "grid.rates", "[0.6]"),
        ("grid: {rates: []}", "grid.rates", "at least one"),
        ("grid: {rates: [0.6, 0.60]}", "grid.rates[1]", "twice"),
        ("grid: {strategies: [unifrom]}", "grid.strategies[0]", "Did you mean 'uniform'?"),
        ("grid: {strategies: [whole-word]}", "grid.strategies[0]", "Did you mean 'whole_word'?"),
        ("model: {dropout: 10}", "model.dropout", "Did you mean 0.1?"),
        ("model: {heads: 5}", "model.heads", "Use 4."),
        ("model: {init: ../up}", "model.init", "owner/model"),
        ("pretrain: {steps: 0}", "pretrain.steps", "Did you mean 1?"),
        ("pretrain: {steps: 1e3}", "pretrain.steps", "Did you mean 1000?"),
        ("pretrain: {data: [questions]}", "pretrain.data[0]", "not a data set of captions"),
        ("pretrain: {corruption: {mask: 1}}", "pretrain.corruption", "add up to 1.2"),
        ("pretrain: {batch_size: 12}\ncompute: {micro_batch: 5}", "pretrain.batch_size", "4 or 6"),
        ("datasets: {scenes: {source: scense}}", "datasets.scenes.source", "mean 'scenes'?"),
        ("datasets: {scenes: {sizes: {tset: 5}}}", "sizes.tset", "Did you mean 'test'?"),
        ("tasks: {pairs: {splits: [train]}}", "tasks.pairs.splits[0]", "is training data"),
        ("tasks: {pairs: {train_splits: [test]}}", "tasks.pairs", "is training data"),
        ("tasks: {pairs: {zero_shot: true}}", "tasks.pairs.zero_shot", "for retrieval"),
        ("tasks: {'=1+1': {data: pairs}}", "tasks.=1+1", "cannot be a name"),
        ("version: 2", "line 2: version", "Upgrade"),
        ("title: a\ntitle: b", "line 3", "duplicate key"),
        ("grid:\n\trates: [0.1]", "line 3", "Indent with spaces"),
    ],
)
def test_an_error_names_the_file_the_place_and_the_fix(tmp_path, text, place, expected):
    with pytest.raises(InputError) as caught:
        load(tmp_path, text)
    (message,) = (line for line in str(caught.value).splitlines() if place in line)
    assert message.startswith(str(tmp_path / "study.yaml"))
    assert expected in message


def test_an_inherited_fault_is_reported_in_the_file_that_has_it(tmp_path):
    write_study(tmp_path, "grid: {rates: [60]}\nmodle: {}", "parent")
    (tmp_path / "child.yaml").write_text("extends: parent.yaml\ngrid: {finetune_seeds: [3]}\n")
    with pytest.raises(InputError, match=r"parent\.yaml, line 2.*\n.*parent\.yaml, line 3"):
        load_study(tmp_path / "child.yaml", STUDIES)


def test_real_captions_never_get_the_scenes_tags(tmp_path):
    with pytest.raises(InputError, match=r"text\.tagger.*Use en_core_web_sm"):
        load(tmp_path, "datasets: {photos: {source: flickr8k}}\npretrain: {data: [photos]}")


def test_extends_merges_mappings_replaces_lists_and_drops_nulls(tmp_path):
    study = load(
        tmp_path, "grid: {rates: [0.3]}\ntasks: {pairs: null}\npretrain: {lr: 1e-5, epochs: 2}"
    )
    assert study.grid.rates == (0.3,)
    assert study.grid.strategies == ("pmi",)
    assert list(study.tasks) == ["retrieval", "questions"]
    assert study.pretrain.lr == 1e-5
    assert study.pretrain.total_steps(20) == 5


def test_null_removes_an_inherited_variant(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("extends: flickr8k-small\nvariants: {contrastive: null}\ngrid: {include: []}")
    assert load_study(path, STUDIES).variants == {}


def test_a_loop_of_extends_is_refused_but_a_copy_may_extend_its_namesake(tmp_path):
    for name, parent in (("a", "b"), ("b", "a"), ("demo", "demo"), ("c", "flikr8k")):
        (tmp_path / f"{name}.yaml").write_text(f"extends: {parent}\n")
    assert load_study(tmp_path / "demo.yaml", STUDIES) == load_study(STUDIES / "demo.yaml", STUDIES)
    with pytest.raises(InputError, match="extending itself"):
        load_study(tmp_path / "a.yaml", STUDIES)
    with pytest.raises(InputError, match=r"c\.yaml, line 1: extends.*Did you mean 'flickr8k'"):
        load_study(tmp_path / "c.yaml", STUDIES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_study_reads_alike_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("extends: demo\r\ntitle: Café\r\n".encode(encoding))
    assert load_study(find_study(str(tmp_path / "a"), STUDIES), STUDIES).title == "Café"
