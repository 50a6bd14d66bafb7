"""Reading a study file and those it extends, with errors that point at the line."""

import itertools
import os
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from maskmill.core.errors import InputError, suggest, warn
from maskmill.core.files import FORMATS
from maskmill.core.plugin_inputs import with_inputs
from maskmill.core.plugins import Plugin, find_plugin, is_plugin
from maskmill.data.readers.archives import outer_file
from maskmill.data.readers.functions import check_reader
from maskmill.masking.plugin import PluginStrategy, find_own_strategy
from maskmill.models.families import load_family
from maskmill.objectives.registry import check_objective_name, plugin_needs
from maskmill.study.arms import BASELINE_PREFIX, split_arm, strategy_of
from maskmill.study.checks import listed_strategies, problems
from maskmill.study.effects import unread_keys
from maskmill.study.experiments import task_problems, variant_experiment_problems
from maskmill.study.metrics import check_metric
from maskmill.study.pretrained import Pretrained
from maskmill.study.problems import Place
from maskmill.study.questions import label_problems, question_problems
from maskmill.study.rounds import combinations, looked_at_seeds, round_problems, tuned_arm_problems
from maskmill.study.schema import Candidate, LoadedStudy, Study
from maskmill.study.site import Site
from maskmill.study.size import size_problems
from maskmill.study.variants import nested, variant_problems, variants_of, with_sweep
from maskmill.study.yaml_files import read_yaml

# In these sections, a null removes an inherited entry.
_REMOVABLE_ENTRIES = (("datasets",), ("tasks",), ("variants",), ("grid", "baselines"))
M = typing.TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Layer:
    """One YAML file in a chain of `extends`."""

    path: Path
    values: dict[str, Any]
    marked: Any  # the same values, with their line numbers


def find_study(name: str, shipped_dir: Path, beside: Path = Path()) -> Path:
    """Find a study file by its path, or by its name in `beside` or in `shipped_dir`."""
    for path in (
        beside / Path(name).expanduser(),
        beside / f"{name}.yaml",
        shipped_dir / f"{name}.yaml",
    ):
        if path.is_file():
            return path
    hint = suggest(Path(name).stem, sorted(path.stem for path in shipped_dir.glob("*.yaml")))
    raise InputError(f"{name!r} is neither a file nor a study in {shipped_dir}. {hint}")


def _parse(path: Path, example: str = "extends: demo") -> Layer:
    values, marked = read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected `key: value` lines, such as `{example}`.")
    for named in ("datasets", "notebooks"):
        _anchor_paths(values.get(named), path.parent)
    if isinstance(values.get("variants"), dict):
        for change in values["variants"].values():
            if isinstance(change, dict):
                _anchor_paths(change.get("datasets"), path.parent)
    if isinstance(values.get("record"), str):
        values["record"] = os.path.abspath(path.parent / Path(values["record"]).expanduser())  # noqa: PTH100
    return Layer(path, values, marked)


def _anchor_paths(named: Any, folder: Path) -> None:
    """Make the paths of data sets or notebooks absolute, if they exist relative to `folder`."""
    sections = named.values() if isinstance(named, dict) else ()
    for section, key in itertools.product(sections, ("path", "images")):
        if isinstance(section, dict) and isinstance(section.get(key), str):
            section[key] = os.path.expanduser(section[key].replace("\\", "/"))  # noqa: PTH111
            if outer_file(folder / section[key]).exists():
                section[key] = str((folder / section[key]).absolute())


def read_layers(path: Path, shipped_dir: Path) -> list[Layer]:
    """Read the study's own file, and then each file that it extends."""
    layers = [_parse(path)]
    while (parent := layers[-1].values.pop("extends", None)) is not None:
        child = layers[-1].path
        where = _describe_place(layers[-1:], ("extends",))
        # A copy named demo.yaml that extends demo means the shipped one.
        own_name = str(parent) == child.stem
        try:
            found = find_study(str(parent), shipped_dir, shipped_dir if own_name else child.parent)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if any(found.samefile(layer.path) for layer in layers):
            raise InputError(f"{where}: {found} ends up extending itself. Remove one `extends`.")
        layers.append(_parse(found))
    return layers


def _merge(base: Any, change: Any, place: Place = ()) -> Any:
    """Apply `change` to `base`. Mappings merge by key. Lists, sweeps and the rest are replaced."""
    if not isinstance(change, dict) or place in (("grid", "sweep"), ("tune", "over")):
        return change
    merged = dict(base) if isinstance(base, dict) else {}
    if "epochs" in change and "steps" not in change:
        merged.pop("steps", None)  # An inherited step count would silently win.
    if place == ("pretrain",) and (change.get("steps") or change.get("epochs")):
        merged.pop("flops", None)  # So would an inherited budget.
    for key, value in change.items():
        if value is None and place in _REMOVABLE_ENTRIES and key in merged:
            del merged[key]
        else:
            merged[key] = _merge(merged.get(key), value, (*place, key))
    return merged


def _applied(values: dict[str, Any], changes: list[dict], pretrained: Pretrained) -> dict[str, Any]:
    """Merge each change into `values`, after the keys that the models which it names decide."""
    for change in changes:
        values = reduce(_merge, [*pretrained.implied(change), change], values)
    return values


def _describe_place(layers: list[Layer], place: Place) -> str:
    """Return "file, line N: dotted.key" for the line that sets `place`, or comes closest."""
    best_depth = 0
    where = str(layers[0].path)
    for layer in layers:
        node = layer.marked
        for depth, step in enumerate(place, start=1):
            try:
                line = node.lc.data[step][0] + 1
            except (AttributeError, KeyError, TypeError):
                break
            if depth > best_depth:
                best_depth = depth
                where = f"{layer.path}, line {line}"
            node = node[step]
    dotted = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    return f"{where}: {dotted.removeprefix('.')}"


def _keys_at(place: Place, root: type[BaseModel]) -> list[str]:
    """Return the keys that the schema `root` allows in the mapping at `place`."""
    kind: Any = root
    for step in place:
        if typing.get_origin(kind) is dict:
            kind = typing.get_args(kind)[1]
        elif typing.get_origin(kind) is tuple:
            kind = typing.get_args(kind)[0]
        else:
            kind = typing.get_type_hints(kind)[str(step)]
        if type(None) in typing.get_args(kind):  # Take X from `X | None`.
            kind = typing.get_args(kind)[0]
    if is_dataclass(kind):
        return [field.name for field in fields(kind)]
    assert issubclass(kind, BaseModel)
    return [*kind.model_fields, *(["extends"] if kind is Study else [])]


def _explain(error: ErrorDetails, root: type[BaseModel]) -> str:
    """Reword one of pydantic's errors so that it says what to change."""
    value = error["input"]
    kind = error["type"]
    context = error.get("ctx", {})
    if kind in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"unknown key. {suggest(error['loc'][-1], _keys_at(error['loc'][:-1], root))}"
    if error["loc"] == ("version",):
        name = root.__name__.lower()
        return f"this release reads {name} files up to version {FORMATS[name]}. Upgrade maskmill."
    if kind == "literal_error":
        valid = re.findall(r"'(.*?)'", context["expected"])
        return f"{value!r} is not valid. {suggest(value, valid)}"
    if kind == "value_error":
        return str(context["error"])
    if kind == "missing":
        return "this key is required. Add it, or extend a study that has it."
    if value is None:
        return "this has no value. Give it one, or remove the line."
    if kind == "too_short":
        return "this is empty. Give it at least one entry."
    if kind == "string_pattern_mismatch":
        return f"{value!r} cannot be a name. Use letters, digits, '_', '-' and '.'."
    if kind == "tuple_type":
        return f"{value!r} is not a list. Write it in brackets: [{value}]."
    if kind in ("dict_type", "dataclass_type", "model_type"):
        return f"expected indented `key: value` lines here, and found {value!r}."
    return f"{value!r} is not valid: {error['msg'].replace('Input', 'it')}.{_suggest_number(error)}"


def _suggest_number(error: ErrorDetails) -> str:
    """Return " Did you mean N?" with the number that the user probably meant, or ""."""
    value = error["input"]
    context = error.get("ctx", {})
    if isinstance(value, str):  # such as "15%" or "0,15"
        typed = re.fullmatch(r"\s*(\d+(?:[.,]\d{1,2})?|\d*\.\d+)\s*(%?)\s*", value)
        if not typed or error["type"] not in ("int_type", "float_type"):
            return ""
        value = float(typed[1].replace(",", ".")) / (100 if typed[2] else 1)
    elif error["type"] == "int_type" and isinstance(value, float) and abs(value) < 2**53:
        value = round(value)
    elif 1 in (context.get("le"), context.get("lt")) and 1 < value < 100:
        value /= 100  # It is probably a percentage.
    else:
        value = context.get("ge", context.get("le"))  # the limit that was crossed
        if value is None:
            return ""
    unquoted = " Write it without quotes." if error["input"] == f"{value:g}" else ""
    return f" Did you mean {value:g}?{unquoted}"


def _error_for(layers: list[Layer], found: list[tuple[Place, str]]) -> InputError:
    return InputError(
        "\n".join(f"{_describe_place(layers, place)}: {text}" for place, text in found)
    )


def _validated(
    root: type[M], values: dict[str, Any], layers: list[Layer], at: Callable[[Any], Place] = tuple
) -> M:
    """Validate `values`. `at` maps an error's place to where the files spell it."""
    try:
        return root.model_validate(values)
    except ValidationError as failure:
        # pydantic also calls a list too short when it has refused its entries.
        errors = [
            each for each in failure.errors() if each["type"] != "too_short" or not each["input"]
        ]
        found = []
        for error in errors:
            steps = [step for step in error["loc"] if step != "[key]"]
            found.append((at(steps), _explain(error, root)))
        raise _error_for(layers, found) from None


def _changed(
    study: Study,
    values: dict[str, Any],
    at: Callable[[Place], Place],
    layers: list[Layer],
    pretrained: Pretrained,
) -> Study:
    """Check and return the study that a variant or a search makes of `study`, with these values."""
    varied = _validated(Study, values, layers, at)
    found = [*problems(varied), *pretrained.problems(varied)]
    for name in varied.tasks.keys() ^ study.tasks.keys():
        found.append((("tasks", name), "a variant cannot add or remove a task. Use grid.exclude."))
    _raise_if_any(layers, found, at)
    return varied


def _plugin_folders(layers: list[Layer]) -> list[Path]:
    return [*(layer.path.parent for layer in layers), Path()]


@contextmanager
def _errors_at(layers: list[Layer], place: Place) -> Iterator[None]:
    """Put the file and line of `place` before any InputError that the block raises."""
    try:
        yield
    except InputError as error:
        raise _error_for(layers, [(place, str(error))]) from None


def _own_strategies(study: Study, layers: list[Layer]) -> dict[str, PluginStrategy]:
    own = {}
    for place, listed in listed_strategies(study):
        name = strategy_of(split_arm(listed)[0])
        if is_plugin(name) and name not in own:
            with _errors_at(layers, place):
                own[name] = find_own_strategy(name, _plugin_folders(layers))
            try:
                own[name].load()
            except InputError as error:  # Its finished runs can still be analysed.
                warn(f"no run of {name} can start until this is mended: {error}")
    return own


def _load_plugins(
    study: Study, at: Callable[[Place], Place], layers: list[Layer]
) -> dict[str, Plugin]:
    """Load the user's family, objectives, metrics and readers, so that faults show at once."""
    folders = _plugin_folders(layers)
    found = {}
    objective_places: dict[str, Place] = {
        name: ("pretrain", "objectives", name)
        for name, weight in study.pretrain.objectives.items()
        if weight
    }
    if is_plugin(study.family):
        with _errors_at(layers, at(("family",))):
            found[study.family] = with_inputs(find_plugin(study.family, folders))
            defaults = map(check_objective_name, load_family(found[study.family]).objectives)
            objective_places = dict.fromkeys(defaults, ("family",)) | objective_places
        folders = [*folders, Path(found[study.family].file).parent]
    for name, place in objective_places.items():
        if is_plugin(name):
            with _errors_at(layers, at(place)):
                found[name] = with_inputs(find_plugin(name, folders))
                plugin_needs(found[name])
    masking = study.pretrain.image_masking
    if masking and is_plugin(masking.strategy):
        with _errors_at(layers, at(("pretrain", "image_masking", "strategy"))):
            found[masking.strategy] = with_inputs(find_plugin(masking.strategy, folders))
            found[masking.strategy].load()
    for task, section in study.tasks.items():
        for n, name in enumerate(section.metrics):
            with _errors_at(layers, at(("tasks", task, "metrics", n))):
                found[name] = with_inputs(find_plugin(name, folders))
                check_metric(found[name])
    for dataset, declared in study.datasets.items():
        if declared.reader:
            with _errors_at(layers, at(("datasets", dataset, "reader"))):
                found[declared.reader] = with_inputs(find_plugin(declared.reader, folders))
                check_reader(found[declared.reader])
    return found


def _raise_if_any(
    layers: list[Layer], found: Iterable[tuple[Place, str]], at: Callable[[Place], Place] = tuple
) -> None:
    if placed := list(dict.fromkeys((at(place), text) for place, text in found)):
        raise _error_for(layers, placed)


def _add_candidates(
    study: LoadedStudy,
    values: dict[str, dict[str, Any]],
    layers: list[Layer],
    pretrained: Pretrained,
) -> None:
    """Check each setting that `tune` may give an arm, as a variant is checked, and add it.

    values: those of each variant of the study, and its own under "".
    """
    assert study.tune
    offered: list[tuple[Place, dict]] = [(("tune", "over"), each) for each in combinations(study)]
    for n, winner in enumerate(study.tune.winners):
        offered.append((("tune", "winners", n, "settings"), winner.settings))
    for start, settings in offered:

        def at(place: Place, start: Place = start) -> Place:
            return *start, ".".join(map(str, place))

        changes = [nested(key, value) for key, value in settings.items()]
        studies = {
            variant: _changed(study, _applied(each, changes, pretrained), at, layers, pretrained)
            for variant, each in values.items()
            if not variant.startswith(BASELINE_PREFIX)
        }
        study.candidates.append(Candidate(settings=settings, studies=studies))
        study.plugins.update(_load_plugins(studies[""], at, layers))
        tuned = study.tuned(settings)
        for variant in studies:
            _raise_if_any(layers, variant_experiment_problems(tuned, variant), at)
        _raise_if_any(layers, unread_keys(tuned, reduce(_merge, changes, {}), []), at)


def is_shipped_layer(layer: Layer, shipped_dir: Path) -> bool:
    return layer.path.absolute().parent.resolve() == shipped_dir.resolve()


def _own_values(layer: Layer, shipped_dir: Path) -> dict[str, Any]:
    """Return the values with which a study's own file means to change its runs.

    A shipped study also holds the settings of arms that only the studies extending it have.
    """
    if not is_shipped_layer(layer, shipped_dir):
        return layer.values

    def without(values: Any, *keys: str) -> Any:
        return {key: value for key, value in (values or {}).items() if key not in keys}

    tasks = {
        name: without(task, "vilem") for name, task in without(layer.values.get("tasks")).items()
    }
    return without(layer.values, "vilem", "editor", "pmi", "variants") | {"tasks": tasks}


def load_study(path: Path, shipped_dir: Path, models: Path | None = None) -> LoadedStudy:
    """Read and check a study. An error lists every problem that the failing stage has found.

    `models` is the cache's folder of pretrained models.
    """
    layers = read_layers(path, shipped_dir)
    pretrained = Pretrained(models)
    merged: dict[str, Any] = {}
    for layer in reversed(layers):
        is_shipped = is_shipped_layer(layer, shipped_dir)
        _raise_if_any([layer], pretrained.read(layer.values, layer.path.parent, is_shipped))
        merged = _applied(merged, [layer.values], pretrained)
    study = _validated(Study, merged, layers)
    _raise_if_any(layers, list(size_problems(study)))
    _raise_if_any(layers, [*problems(study), *variant_problems(study), *pretrained.problems(study)])
    variants = variants_of(study)
    _raise_if_any(layers, round_problems(study, variants))
    values = {variant.name: _applied(merged, variant.changes, pretrained) for variant in variants}
    varied = {
        each.name: _changed(study, values[each.name], each.place, layers, pretrained)
        for each in variants
    }
    plugins = _load_plugins(study, tuple, layers)
    for variant in variants:
        plugins |= _load_plugins(varied[variant.name], variant.place, layers)
    seeds = looked_at_seeds(study)
    grid = with_sweep(study.grid).model_copy(update={"pretrain_seeds": seeds})
    sections: dict[str, Any] = dict(study) | {"grid": grid}
    loaded = LoadedStudy.model_construct(
        **sections,
        varied=varied,
        own=_own_strategies(study, layers),
        plugins=plugins,
        folders=pretrained.folders,
        without_mask=pretrained.without_mask,
    )
    _raise_if_any(layers, list(variant_experiment_problems(loaded, "")))
    for variant in variants:
        _raise_if_any(layers, variant_experiment_problems(loaded, variant.name), variant.place)
    _raise_if_any(
        layers, [*task_problems(loaded), *question_problems(loaded), *tuned_arm_problems(loaded)]
    )
    _raise_if_any(layers, list(label_problems(loaded, layers[0].values.get("labels") or ())))
    _raise_if_any(layers, list(unread_keys(loaded, _own_values(layers[0], shipped_dir), variants)))
    if study.tune:
        _add_candidates(loaded, {"": merged} | values, layers, pretrained)
    if seeds[: len(study.grid.pretrain_seeds)] != study.grid.pretrain_seeds[: len(seeds)]:
        loaded.notes.append(
            f"grid.pretrain_seeds lists fewer seeds than the last look takes, so the looks use 0 "
            f"to {seeds[-1]} instead."
        )
    return loaded


def load_site(path: Path) -> Site:
    """Read and check a site file. A key with no value takes its default."""
    layer = _parse(path, "partition: gpu")
    given = {key: value for key, value in layer.values.items() if value is not None}
    return _validated(Site, given, [layer])


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML file of `key: value` lines, such as the workflow's config."""
    return _parse(path, "study: demo").values
