"""Why a study is about to pretrain again: how its due runs differ from those that they replace."""

import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from maskmill.core.errors import InputError
from maskmill.core.files import read_json
from maskmill.models.families import load_family
from maskmill.planning.plan import Plan
from maskmill.runs.ledger import read_ledger
from maskmill.runs.meter import hours_spent
from maskmill.study.arms import is_matched
from maskmill.study.loading import read_layers
from maskmill.study.recipes.runs import Pretraining
from maskmill.study.recipes.specs import SPEC_FILE, read_spec
from maskmill.study.variants import flattened

# These can change though nobody edited them: with another task, or with another release.
_FOLLOWING_DEFAULTS = {
    "pretrain.keep_out",
    "pretrain.literal_rates",
    "vilem.fusion_blocks",
    "vilem.raw_states",
}
# Runs that took more device-hours than this are not repeated for a default alone.
_COSTLY_HOURS = 1
_CODE_FIELDS = ("code", "helpers", "keywords", "plugins", "files")
_SHOWN_KEYS = 8


@dataclass(frozen=True)
class _Unwritten:
    """A value that no line of a study states, such as code or the content of a table."""

    value: object


def _study_keys(run: Pretraining, plan: Plan) -> dict[str, object]:
    """Return what names a run, under the keys that a study gives it."""
    fields = asdict(run)
    own = f"{run.family}." if run.variant else ""  # A family with arms has a section of its own.
    if own:
        del fields["images"], fields["family_settings"]
        fields["model"] = asdict(run.model_settings(load_family(run.family)))
    names = {store.name: name for name, store in reversed(plan.data.stores.items())}
    held_out = [names.get(store.name) for store in run.held_out]
    keys: dict[str, object] = {
        "your plug-ins' code or files": _Unwritten([fields.pop(key, None) for key in _CODE_FIELDS]),
        "pretrain.keep_out": held_out if all(held_out) else _Unwritten(fields["held_out"]),
        "pretrain.literal_rates": not run.matched,
        "pretrain.objectives": _Unwritten(run.weights),
        "the data of pretrain.data, or `text`": _Unwritten(fields["stores"]),
        "pretrain.snapshots": run.snapshots,
    }
    sections = {
        "settings": f"{own}pretrain",
        "model": own.removesuffix(".") or "model",
        "images": "images",
        "strategy_options": "pretrain.strategy_options",
    }
    for field, prefix in sections.items():
        keys.update(flattened(fields.pop(field, None) or {}, prefix))
    keys.update(flattened((fields.pop("pmi") or {}).get("settings", {}), "pmi"))
    told = ("held_out", "matched", "objectives", "stores", "snapshots")
    return keys | {key: _Unwritten(value) for key, value in fields.items() if key not in told}


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, object]:
    """Return the old value of each key that differs."""
    return {key: old.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}


def _arm(run: Pretraining) -> tuple[object, ...]:
    """Return a run's place in a grid, which an edit of its settings does not change."""
    return run.strategy or run.arm, run.family_name, run.rate, run.seed, run.shuffled


def _former_runs(plan: Plan, due: list[Pretraining]) -> Iterator[tuple[Path, Pretraining]]:
    """Yield the begun and the recorded pretraining runs that the study does not ask for."""
    today = {run.name for run in plan.runs}
    endings = {f"-p{run.seed}" for run in due}
    for runs in filter(None, (plan.paths.runs, plan.record.runs)):
        for spec in sorted(runs.glob(f"*-p*-{'?' * 10}/{SPEC_FILE}")):
            folder = spec.parent
            may_match = folder.name[:-11].endswith(tuple(endings)) and folder.name not in today
            if may_match and plan.paths.has_begun(folder):
                with suppress(InputError):
                    yield folder, read_spec(folder, Pretraining)


def _own_runs(plan: Plan) -> set[str]:
    """Return the names of the runs that this study has had."""
    names = set(read_ledger(plan.paths, plan.name))
    with suppress(InputError):
        listed = read_json(plan.out / "study.json", "manifest")["runs"]
        names |= {entry["pretrain_run"] for entry in listed}
    return names


def inline_yaml(value: object) -> str:
    """Return a value as one line of YAML, with its keys in their order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = True
    yaml.width = 10_000
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, text := io.StringIO())
    return text.getvalue().removesuffix("...\n").strip()  # The dots end a lone scalar.


def _yaml(values: Mapping[str, object]) -> str:
    """Return dotted keys as the lines of a study file."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, last = key.split(".")
        node = nested
        for section in sections:
            node = node.setdefault(section, {})
        node[last] = value

    return " and ".join(f"`{key}: {inline_yaml(value)}`" for key, value in nested.items())


@dataclass(frozen=True)
class Replacement:
    """Due runs that differ in one way from the runs that they replace."""

    folders: list[Path]  # of the replaced runs
    old: dict[str, object]  # by each key that differs
    new: dict[str, object]

    def __str__(self) -> str:
        more = len(self.old) - _SHOWN_KEYS
        keys = ", ".join(list(self.old)[:_SHOWN_KEYS]) + (f" and {more} more" if more > 0 else "")
        text = (
            f"{len(self.folders)} pretraining run(s) are due again, as they differ from earlier "
            f"ones, such as {self.folders[0]}, in {keys}."
        )
        if any(isinstance(value, _Unwritten) for value in self.old.values()):
            return f"{text} The earlier runs stay, and are used again if that is as it was."
        return f"{text} To go on with the earlier runs, put {_yaml(self.old)} in the study."


def replacements(plan: Plan) -> list[Replacement]:
    """Pair each pretraining run that has not begun with the most similar run that it replaces.

    That is a former run of this study, or any run that differs only in a key with a moving default.
    """
    runs = [run for run in plan.runs if isinstance(run, Pretraining)]
    due = [run for run in runs if not plan.done(run) and not plan.paths.started(run)]
    own = _own_runs(plan)
    former: dict[tuple[object, ...], dict[Path, dict[str, object]]] = {}
    for folder, run in _former_runs(plan, due) if due else ():
        former.setdefault(_arm(run), {})[folder] = _study_keys(run, plan)
    found: dict[str, Replacement] = {}
    tuned = {key for candidate in plan.study.candidates for key in candidate.settings}
    for run in due:
        keys = _study_keys(run, plan)
        # An arm that says `_matched` does not stand in for one that overshoots.
        asks_to_match = is_matched(plan.experiment_of(run).arm)
        candidates = {
            folder: old
            for folder, theirs in former.get(_arm(run), {}).items()
            if (old := _differences(theirs, keys))
            and (folder.name in own or old.keys() <= _FOLLOWING_DEFAULTS)
            and not old.keys() <= tuned
            and not (asks_to_match and "pretrain.literal_rates" in old)
        }
        if candidates:
            folder = min(candidates, key=lambda each: len(candidates[each]))
            old = candidates[folder]
            alike = repr([(k, isinstance(v, _Unwritten) or v) for k, v in old.items()])
            new = {key: keys.get(key) for key in old}
            found.setdefault(alike, Replacement([], old, new)).folders.append(folder)
    return list(found.values())


def unchosen(plan: Plan) -> Iterator[str]:
    """Yield an error for costly runs that would be repeated only because a default has moved."""
    costly = [
        each
        for each in replacements(plan)
        if each.old.keys() <= _FOLLOWING_DEFAULTS
        and sum(map(hours_spent, each.folders)) > _COSTLY_HOURS
    ]
    layers = read_layers(plan.file, plan.shipped_dir) if costly else []
    stated = {
        key for layer in layers[:1] for key, value in flattened(layer.values) if value is not None
    }
    for each in costly:
        if not each.old.keys() <= stated:
            yield f"{each} To pretrain again, put {_yaml(each.new)} there."
