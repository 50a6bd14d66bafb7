"""Rules that span several keys of a study."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from maskmill.data.formats.detection import FORMATS
from maskmill.data.sources import SOURCES
from maskmill.data.sources.own import NEEDS, roles_of
from maskmill.data.stream import Layout
from maskmill.errors import InputError, suggest
from maskmill.study.arms import MORE_DATA_SUFFIX, VILEM_ARMS, VILT_ARMS, kinds_for
from maskmill.study.notebooks import SHIPPED
from maskmill.study.schema import (
    DatasetSection,
    PretrainSection,
    Study,
    TaskSection,
    VilemPretrainSection,
)

Place = tuple[str | int, ...]
Problems = Iterator[tuple[Place, str]]
ZERO_SHOT_SUFFIX = "_zero_shot"
_HUB_NAME = r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?"


def problems(study: Study) -> Problems:
    if unknown := list(_datasets(study)):
        yield from unknown
        return
    yield from _model(study)
    yield from _grid(study)
    yield from _vilem(study)
    yield from _analysis(study)
    if (
        study.grid.strategies
        or study.grid.include
        or study.grid.shuffled_control
        or _uses_vilem(study)
    ):
        yield from _pretrain(study)
    for name, task in study.tasks.items():
        yield from ((("tasks", name, *place), text) for place, text in _task(study, task))
        if task.zero_shot and name + ZERO_SHOT_SUFFIX in study.tasks:
            yield ("tasks", name + ZERO_SHOT_SUFFIX), f"{name}'s zero-shot scores take this name."


def listed_strategies(study: Study) -> Iterator[tuple[Place, str]]:
    yield from ((("grid", "strategies", n), name) for n, name in enumerate(study.grid.strategies))
    for n, cells in enumerate(study.grid.include):
        yield from ((("grid", "include", n, "strategy"), name) for name in cells.strategy or ())


def _repeats(place: Place, values: tuple) -> Problems:
    for n, value in enumerate(values):
        if value in values[:n]:
            yield (*place, n), f"{value} is listed twice. Remove one."


def _datasets(study: Study) -> Problems:
    for name, dataset in study.datasets.items():
        if dataset.source not in SOURCES:
            hint = suggest(dataset.source, SOURCES)
            yield ("datasets", name, "source"), f"{dataset.source!r} is not a source. {hint}"
            continue
        yield from ((("datasets", name, *place), text) for place, text in _dataset(dataset))


def _dataset(dataset: DatasetSection) -> Problems:
    source = SOURCES[dataset.source]
    sizes = source.held_out_splits if source.own else source.sizes
    for split, size in dataset.sizes.items():
        if split not in sizes:
            yield ("sizes", split), f"{dataset.source} has no such size. {suggest(split, sizes)}"
        elif size < 0:
            yield ("sizes", split), f"{size} is negative. Give a number of images."
    if dataset.min_coverage and not source.links:
        yield ("min_coverage",), f"this is for lists of URLs, not {dataset.source}. Remove it."
    if not source.own:
        for key in (k for k in ("path", "images", "format", "columns") if getattr(dataset, k)):
            told = (
                f"this is for your own data: {', '.join(NEEDS)}. Point to {dataset.source}'s files"
            )
            yield (key,), f"{told} with `mirrors` in the workflow's config."
        return
    if not dataset.path:
        yield ("path",), "give the path of your table, folder or shards, or name another `source`."
    if dataset.format and dataset.format not in FORMATS:
        yield ("format",), f"{dataset.format!r} is not a format. {suggest(dataset.format, FORMATS)}"
    roles = roles_of(dataset.source)
    for role in (role for role in dataset.columns or () if role not in roles):
        yield ("columns", role), f"{dataset.source} has no such role. {suggest(role, roles)}"


def _heads(place: Place, width: int, heads: int) -> Problems:
    if width % heads:
        fitting = [n for n in range(1, width + 1) if width % n == 0]
        nearest = min(fitting, key=lambda n: abs(n - heads))
        yield (*place, "heads"), f"{heads} does not divide width {width}. Use {nearest}."


def _size(place: Place, size: int, patch: int) -> Problems:
    if size % patch:
        nearest = max(1, round(size / patch)) * patch
        yield (*place, "size"), f"{size} is no multiple of the patch size. Use {nearest}."


def _uses_vilem(study: Study) -> bool:
    reranks = any(task.rerank for task in study.tasks.values())
    return reranks or any(arm in VILEM_ARMS for arm in study.grid.arms)


def _vilem_training(place: Place, settings: VilemPretrainSection, study: Study) -> Problems:
    yield from (((*place, *more), text) for more, text in _training(settings, study))
    if settings.augment and study.vilem and study.vilem.image.frozen:
        yield (*place, "augment"), "a frozen encoder's states are computed once. Set it to false."


def _vilem(study: Study) -> Problems:
    if not _uses_vilem(study):
        return
    if not (vilem := study.vilem):
        yield ("vilem",), "ViLEM and `rerank` need this section. Extend a shipped study, or add it."
        return
    image, text = vilem.image, vilem.text
    yield from _heads(("vilem", "image"), image.width, image.heads)
    yield from _heads(("vilem", "text"), text.width, text.heads)
    yield from _size(("vilem", "image"), image.size, image.patch)
    yield from _vilem_training(("vilem", "pretrain"), vilem.pretrain, study)
    if len(vilem.depths) > text.layers:
        yield ("vilem", "fusion_layers"), f"the text has {text.layers} layers. Use no more."
    if image.frozen and not image.init:
        yield ("vilem", "image", "frozen"), "it would stay random. Name its weights in `init`."
    if text.init and study.text.tokenizer == "scenes":
        yield ("vilem", "text", "init"), "it needs its own vocabulary. Name it in text.tokenizer."
    if not vilem.more_data and any(arm.endswith(MORE_DATA_SUFFIX) for arm in study.grid.arms):
        yield ("vilem", "more_data"), "the grid has an arm with more data. Name that data here."
    yield from _captions(("vilem", "more_data"), vilem.more_data, study)
    for n, name in enumerate(vilem.more_data):
        if name in study.pretrain.data:
            yield ("vilem", "more_data", n), f"{name} is in pretrain.data already. Remove one."
    for name, task in study.tasks.items():
        if task.vilem:
            place, size = ("tasks", name, "vilem"), task.vilem.size or image.size
            yield from _vilem_training(place, task.vilem, study)
            yield from _size(place, size, image.patch) if task.vilem.size else ()
            if image.frozen and size != image.size:
                yield (*place, "size"), "a frozen encoder keeps its size. Remove this."


def _model(study: Study) -> Problems:
    model, images = study.model, study.images
    yield from _heads(("model",), model.width, model.heads)
    yield from () if images.backbone else _size(("images",), images.size, images.patch)
    if images.backbone and model.init:
        yield ("model", "init"), "a ViT's weights take pixels. Remove this, or images.backbone."
    names = {
        ("text", "tokenizer"): study.text.tokenizer,
        ("model", "init"): model.init,
        ("editor",): study.editor,
        ("vilem", "image", "init"): study.vilem.image.init if study.vilem else None,
        ("vilem", "text", "init"): study.vilem.text.init if study.vilem else None,
        ("images", "backbone", "name"): images.backbone.name if images.backbone else None,
    }
    for place, name in names.items():
        if name is not None and not re.fullmatch(_HUB_NAME, name):
            yield place, f"{name!r} is not a Hugging Face name. Write it as owner/model."
    used = {task.data for task in study.tasks.values()} | set(study.pretrain.data)
    real = [d.source for n, d in study.datasets.items() if n in used]
    real = [source for source in real if not SOURCES[source].generated]
    for key, better in (
        ("tokenizer", "google-bert/bert-base-uncased"),
        ("tagger", "en_core_web_sm"),
    ):
        if real and getattr(study.text, key) == "scenes":
            yield ("text", key), f"this knows the scenes' words, not {real[0]}'s. Use {better}."


def _grid(study: Study) -> Problems:
    grid = study.grid
    for key in ("strategies", "rates", "pretrain_seeds", "finetune_seeds", "imported"):
        yield from _repeats(("grid", key), getattr(grid, key))
    if not (grid.strategies or grid.imported or grid.include):
        yield ("grid", "strategies"), "there is nothing to run. Name a strategy, such as uniform."
    yield from _cells(study)
    sources = [
        study.datasets[t.data].source for t in study.tasks.values() if t.data in study.datasets
    ]
    if grid.shuffled_control and all(SOURCES[source].kind != "captions" for source in sources):
        yield ("grid", "shuffled_control"), "the control needs a retrieval task. Set it to false."


def _analysis(study: Study) -> Problems:
    analysis, arms = study.analysis, study.grid.names
    if "focus" in analysis.model_fields_set and analysis.focus not in arms:
        yield (
            ("analysis", "focus"),
            f"{analysis.focus!r} is not run. {suggest(analysis.focus, arms)}",
        )
    if analysis.low >= analysis.high:
        yield ("analysis", "low"), f"{analysis.low:g} is not under high. Swap them."
    for name, notebook in study.notebooks.items():
        if not (notebook and notebook.path) and name not in SHIPPED:
            hint = suggest(name, SHIPPED)
            yield ("notebooks", name), f"give your notebook's `path`, or name one of ours. {hint}"
        elif name == "data":
            yield ("notebooks", name), "the target `prepare` has this name. Choose another."
        elif notebook and notebook.path and not Path(notebook.path).is_file():
            yield ("notebooks", name, "path"), f"there is no {notebook.path} beside this file."


def _cells(study: Study) -> Problems:
    grid = study.grid
    axes = {"strategy": grid.strategies, "rate": grid.rates, "task": tuple(study.tasks)}
    axes |= {"pretrain_seed": grid.pretrain_seeds, "finetune_seed": grid.finetune_seeds}
    for key in ("exclude", "include"):
        for n, cells in enumerate(getattr(grid, key)):
            if not (given := cells.model_dump(exclude_none=True)):
                yield ("grid", key, n), "this names no cell. Give a strategy, rate, task or seed."
            for axis, values in given.items():
                # Excluding what is not there is a slip that would leave the cell in.
                for value in values if key == "exclude" or axis == "task" else ():
                    if value not in axes[axis]:
                        hint = suggest(value, map(str, axes[axis]))
                        yield ("grid", key, n, axis), f"{value} is not in this study. {hint}"


def _training(
    settings: PretrainSection | TaskSection | VilemPretrainSection, study: Study
) -> Problems:
    if settings.steps is None and settings.epochs is None:
        yield ("steps",), "neither steps nor epochs is set. Set one."
    try:
        devices = settings.devices or study.compute.devices
        Layout(settings.batch_size, devices, settings.micro_batch or study.compute.micro_batch)
    except InputError as error:
        yield ("batch_size",), str(error)


def _caption_sets(study: Study) -> list[str]:
    return [n for n, d in study.datasets.items() if SOURCES[d.source].kind == "captions"]


def _captions(place: Place, names: tuple[str, ...], study: Study) -> Problems:
    yield from _repeats(place, names)
    for n, name in enumerate(names):
        if name not in (valid := _caption_sets(study)):
            yield (*place, n), f"{name!r} is not a data set of captions. {suggest(name, valid)}"


def _pretrain(study: Study) -> Problems:
    pretrain = study.pretrain
    if not pretrain.data:
        hint = suggest("", _caption_sets(study))
        yield ("pretrain", "data"), f"name the data to pretrain on. {hint}"
    yield from _captions(("pretrain", "data"), pretrain.data, study)
    for n, name in enumerate(pretrain.keep_out or ()):
        if name not in study.datasets:
            hint = suggest(name, study.datasets)
            yield ("pretrain", "keep_out", n), f"{name!r} is not in datasets. {hint}"
    if not math.isclose(total := sum(vars(pretrain.corruption).values()), 1):
        yield ("pretrain", "corruption"), f"its shares add up to {total:g}. Make it 1."
    yield from ((("pretrain", *place), text) for place, text in _training(pretrain, study))


def _task(study: Study, task: TaskSection) -> Problems:
    if task.data not in study.datasets:
        yield ("data",), f"{task.data!r} is not in datasets. {suggest(task.data, study.datasets)}"
        return
    name = study.datasets[task.data].source
    source = SOURCES[name]
    arms = [*study.grid.arms, *VILT_ARMS[: len(study.grid.imported)]]
    if arms and not any(source.kind in kinds_for(arm) for arm in arms):
        able = "vilem" if source.kind == "clips" else "uniform"
        yield ("data",), f"no model in the grid takes {source.kind}. Add the strategy {able}."
        return
    for key in ("train_splits", "splits"):
        yield from _repeats((key,), getattr(task, key))
        for n, split in enumerate(getattr(task, key)):
            if split not in source.splits:
                yield (key, n), f"{name} has no split {split!r}. {suggest(split, source.splits)}"
    if not task.splits:
        yield ("splits",), f"name a split to score. {suggest('', source.splits)}"
    # The source's own training splits are pretrained on, and are prepared with faults left out.
    trained = {*task.train_splits, *source.train_splits}
    for n, split in enumerate(task.splits):
        if split in trained:
            held_out = suggest("", (s for s in source.splits if s not in trained))
            yield ("splits", n), f"{split!r} is training data, so it cannot be scored. {held_out}"
    if source.kind != "captions":
        for key in ("zero_shot", "captions_per_image", "vilem", "rerank"):
            if getattr(task, key):
                yield (key,), f"this is for retrieval, and {name} holds {source.kind}. Remove it."
    if task.augment and study.images.backbone:
        yield ("augment",), "a frozen backbone's features are computed once. Set it to false."
    yield from _training(task, study)
