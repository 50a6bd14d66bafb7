"""Rules that span several keys of a study."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from maskmill.core.errors import InputError, suggest
from maskmill.core.parsing import check_encoding
from maskmill.core.plugins import is_plugin
from maskmill.data.readers.detection import FORMATS
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import CHOOSING, PLACEHOLDER
from maskmill.data.sources.own import NEEDS, roles_of
from maskmill.masking.plugin import SUPPLIED
from maskmill.masking.strategies import NO_MLM
from maskmill.models.shapes import size_faults
from maskmill.study.arm_kinds import is_vilem_arm
from maskmill.study.arms import MASKING_ARMS
from maskmill.study.notebooks import KNOWN_NAMES, SHIPPED
from maskmill.study.problems import (
    Place,
    Problems,
    caption_problems,
    caption_sets,
    repeats,
    training_problems,
    within,
)
from maskmill.study.schema import (
    DatasetSection,
    Study,
    TaskSection,
)

ZERO_SHOT_SUFFIX = "_zero_shot"
_FROZEN_AUGMENT = "a frozen backbone's features are computed once. Set it to false."


def problems(study: Study) -> Problems:
    """Yield the problems of a study whose values have each passed the schema."""
    # The other checks look up each data set's source, so those must be valid first.
    if dataset_problems := list(_all_dataset_problems(study)):
        yield from dataset_problems
        return
    yield from _input_problems(study)
    yield from _grid_problems(study)
    yield from _analysis_problems(study)
    if (
        study.grid.strategies
        or study.grid.include
        or study.grid.shuffled_control
        or any(task.rerank for task in study.tasks.values())
    ):
        yield from _pretrain_problems(study)
    for name, task in study.tasks.items():
        yield from within(("tasks", name), _task_problems(study, task))
        if task.zero_shot and name + ZERO_SHOT_SUFFIX in study.tasks:
            yield ("tasks", name + ZERO_SHOT_SUFFIX), f"{name}'s zero-shot scores take this name."
        for step in study.pretrain.snapshots:
            taken = f"{name}_step{step}"
            if taken in study.tasks:
                yield ("tasks", taken), f"{name}'s scores at that snapshot take this name."


def listed_strategies(study: Study) -> Iterator[tuple[Place, str]]:
    """Yield each name in `grid.strategies` and `grid.include`, with its place."""
    for n, name in enumerate(study.grid.strategies):
        yield ("grid", "strategies", n), name
    for n, cells in enumerate(study.grid.include):
        for name in cells.strategy or ():
            yield ("grid", "include", n, "strategy"), name


def _all_dataset_problems(study: Study) -> Problems:
    for name, dataset in study.datasets.items():
        if dataset.source not in SOURCES:
            hint = suggest(dataset.source, SOURCES)
            yield ("datasets", name, "source"), f"{dataset.source!r} is not a source. {hint}"
            continue
        yield from within(("datasets", name), _dataset_problems(dataset))


def _dataset_problems(dataset: DatasetSection) -> Problems:
    source = SOURCES[dataset.source]
    sizes = source.held_out_splits if source.own else source.sizes
    for split, size in dataset.sizes.items():
        if split not in sizes:
            yield ("sizes", split), f"{dataset.source} has no such size. {suggest(split, sizes)}"
        elif size < 0:
            yield ("sizes", split), f"{size} is negative. Give a number of images."
    for key in ("min_coverage", "threads"):
        if getattr(dataset, key) != getattr(DatasetSection, key) and not source.links:
            yield (key,), f"this is for lists of URLs, not {dataset.source}. Remove it."
    if dataset.largest_regions and dataset.source != "visual_genome":
        yield ("largest_regions",), f"this is for visual_genome, not {dataset.source}. Remove it."
    for n, split in enumerate(dataset.leave_out):
        if split not in source.optional:
            hint = suggest(split, source.optional)
            yield ("leave_out", n), f"{dataset.source} cannot do without {split!r}. {hint}"
    if source.own:
        yield from _own_dataset_problems(dataset)
        return
    for key in ("path", "images", "format", "columns", "encoding", "reader", "accept"):
        if getattr(dataset, key):
            message = (
                f"this is for your own data: {', '.join(NEEDS)}. Point to {dataset.source}'s files "
                "with `mirrors` in the workflow's config."
            )
            yield (key,), message


def _own_dataset_problems(dataset: DatasetSection) -> Problems:
    if not dataset.path:
        yield ("path",), "give the path of your table, folder or shards, or name another `source`."
    if dataset.format and dataset.format not in FORMATS:
        yield ("format",), f"{dataset.format!r} is not a format. {suggest(dataset.format, FORMATS)}"
    if dataset.reader and not is_plugin(dataset.reader):
        yield ("reader",), f"{dataset.reader!r} is not a function. Write it as module:function."
    for key in ("format", "encoding"):
        if dataset.reader and getattr(dataset, key):
            yield (key,), "your reader opens the files itself. Remove this."
    try:
        check_encoding(dataset.encoding or "utf-8")
    except InputError as error:
        yield ("encoding",), str(error)
    roles = roles_of(dataset.source)
    for role in dataset.columns or ():
        if role not in roles:
            yield ("columns", role), f"{dataset.source} has no such role. {suggest(role, roles)}"


def _input_problems(study: Study) -> Problems:
    if not study.images.backbone:
        yield from size_faults(("images",), study.images.size, study.images.patch)
    if (study.images.divisor or 0) % study.images.patch:
        yield ("images", "divisor"), f"this must be a multiple of the patch, {study.images.patch}."
    used = {task.data for task in study.tasks.values()} | set(study.pretrain.data)
    sources = [dataset.source for name, dataset in study.datasets.items() if name in used]
    real = [source for source in sources if not SOURCES[source].generated]
    betters = {"tokenizer": "google-bert/bert-base-uncased", "tagger": "en_core_web_sm"}
    if not (study.grid.names or study.grid.imported):  # Each baseline has its own.
        del betters["tokenizer"]
    for key, better in betters.items():
        if real and getattr(study.text, key) == "scenes":
            yield ("text", key), f"this knows the scenes' words, not {real[0]}'s. Use {better}."


def _grid_problems(study: Study) -> Problems:
    grid = study.grid
    for key in ("strategies", "rates", "pretrain_seeds", "finetune_seeds", "imported"):
        yield from repeats(("grid", key), getattr(grid, key))
    if not (grid.strategies or grid.imported or grid.baselines or grid.include):
        yield ("grid", "strategies"), "there is nothing to run. Name a strategy, such as uniform."
    for name in grid.baselines:
        if name in (*grid.arms, *grid.imported, *MASKING_ARMS, NO_MLM) or is_vilem_arm(name):
            yield ("grid", "baselines", name), "an arm has such a name. Choose another."
    yield from _grid_filter_problems(study)
    sources = [
        study.datasets[task.data].source
        for task in study.tasks.values()
        if task.data in study.datasets
    ]
    if grid.shuffled_control and all(SOURCES[source].kind != "captions" for source in sources):
        yield ("grid", "shuffled_control"), "the control needs a retrieval task. Set it to false."


def _analysis_problems(study: Study) -> Problems:
    analysis = study.analysis
    arms = study.grid.names
    if "focus" in analysis.model_fields_set and analysis.focus not in arms:
        yield (
            ("analysis", "focus"),
            f"{analysis.focus!r} is not run. {suggest(analysis.focus, arms)}",
        )
    if analysis.low >= analysis.high:
        yield ("analysis", "low"), f"{analysis.low:g} is not under high. Swap them."
    for name, notebook in study.notebooks.items():
        if not (notebook and notebook.path) and name not in KNOWN_NAMES:
            hint = suggest(name, SHIPPED)
            yield ("notebooks", name), f"give your notebook's `path`, or name one of ours. {hint}"
        elif name == "data":
            yield ("notebooks", name), "the target `prepare` has this name. Choose another."
        elif notebook and notebook.path and not Path(notebook.path).is_file():
            yield ("notebooks", name, "path"), f"there is no {notebook.path} beside this file."


def _grid_filter_problems(study: Study) -> Problems:
    grid = study.grid
    axes: dict[str, tuple] = {
        "strategy": grid.strategies,
        "rate": grid.rates,
        "task": tuple(study.tasks),
        "pretrain_seed": grid.pretrain_seeds,
        "finetune_seed": grid.finetune_seeds,
    }
    for key in ("exclude", "include"):
        for n, cells in enumerate(getattr(grid, key)):
            given = cells.model_dump(exclude_none=True)
            if not given:
                yield ("grid", key, n), "this names no cell. Give a strategy, rate, task or seed."
            for axis, values in given.items():
                # `include` may add any value but a task. An unknown value in `exclude` is a typo,
                # which would leave in the runs that were meant.
                if key == "include" and axis != "task":
                    continue
                for value in values:
                    if value not in axes[axis]:
                        hint = suggest(value, map(str, axes[axis]))
                        yield ("grid", key, n, axis), f"{value} is not in this study. {hint}"


def _pretrain_problems(study: Study) -> Problems:
    pretrain = study.pretrain
    if not pretrain.data:
        hint = suggest("", caption_sets(study))
        yield ("pretrain", "data"), f"name the data to pretrain on. {hint}"
    yield from caption_problems(("pretrain", "data"), pretrain.data, study)
    for n, name in enumerate(pretrain.keep_out or ()):
        if name not in study.datasets:
            hint = suggest(name, study.datasets)
            yield ("pretrain", "keep_out", n), f"{name!r} is not in datasets. {hint}"
    total = sum(vars(pretrain.corruption).values())
    if not math.isclose(total, 1):
        yield ("pretrain", "corruption"), f"its shares add up to {total:g}. Make it 1."
    if pretrain.augment and study.images.backbone:
        yield ("pretrain", "augment"), _FROZEN_AUGMENT
    yield from repeats(("pretrain", "snapshots"), pretrain.snapshots)
    for name in pretrain.strategy_options.keys() & {*SUPPLIED, "captions", "rate", "draws"}:
        yield ("pretrain", "strategy_options", name), "maskmill supplies this. Use another name."
    yield from training_problems(("pretrain",), pretrain, study)


def _task_problems(study: Study, task: TaskSection) -> Problems:
    if task.data not in study.datasets:
        yield ("data",), f"{task.data!r} is not in datasets. {suggest(task.data, study.datasets)}"
        return
    name = study.datasets[task.data].source
    source = SOURCES[name]
    yield from repeats(("metrics",), task.metrics)
    for key in ("train_splits", "splits"):
        yield from repeats((key,), getattr(task, key))
        for n, split in enumerate(getattr(task, key)):
            if split not in source.splits:
                yield (key, n), f"{name} has no split {split!r}. {suggest(split, source.splits)}"
            elif split in study.datasets[task.data].leave_out:
                yield (key, n), f"datasets.{task.data} leaves {split!r} out. Remove it here too."
    if not task.splits:
        yield ("splits",), f"name a split to score. {suggest('', source.splits)}"
    # The source's own training splits are pretrained on, and are prepared with faults left out.
    trained = {*task.train_splits, *source.train_splits}
    for n, split in enumerate(task.splits):
        if split in trained:
            held_out = suggest("", (s for s in source.splits if s not in trained))
            yield ("splits", n), f"{split!r} is training data, so it cannot be scored. {held_out}"
    kind = "choices" if task.wrong_captions else source.kind
    for key, is_read, use in (
        ("zero_shot", kind in ("captions", *CHOOSING), "retrieval, choices and classes"),
        ("vilem", kind == "captions", "retrieval"),
        ("rerank", kind == "captions", "retrieval"),
        ("captions_per_image", source.kind == "captions", "a data set of captions"),
        ("wrong_captions", source.kind == "captions", "a data set of captions"),
        ("prompts", kind == "classes", "classes"),
    ):
        if getattr(task, key) and not is_read:
            held = kind if source.kind == "captions" else source.kind
            yield (key,), f"this is for {use}, and this task has {held}. Remove it."
    for key in ("prompts", "wrong_captions"):
        yield from repeats((key,), getattr(task, key))
    for n, prompt in enumerate(task.prompts):
        if not re.search(PLACEHOLDER, prompt):
            yield ("prompts", n), f"{prompt!r} has no place for a class's name. Put {{}} there."
    if task.augment and study.images.backbone:
        yield ("augment",), _FROZEN_AUGMENT
    if not task.finetune and source.kind in ("questions", "statements"):
        yield ("finetune",), f"{source.kind} need a new head, so they need finetuning. Remove this."
    if task.zero_shot and not task.finetune:
        yield ("zero_shot",), "this task is scored without finetuning already. Remove this."
    if task.scorer == "dual" and (task.rerank or source.kind in ("questions", "statements")):
        yield ("scorer",), "this task needs a model that fuses. Remove this."
    if task.scorer == "dual" and task.text_only:
        yield ("text_only",), "the dual scorer has nothing to embed without an image. Remove one."
    yield from training_problems((), task, study)
