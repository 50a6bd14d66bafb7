"""Packing the views of all objectives into one pass through the model."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskmill.core.errors import InputError
from maskmill.models.packing import Inputs, Pairs, Reads, pack, patch_counts
from maskmill.objectives.api import View
from maskmill.training.images import ImageLoader
from maskmill.training.step import Step

Views = dict[str, list[View]]  # by objective


def _pairs_name(view: View) -> str:
    """Return the name before any "/". Views that agree in it share the same pairs."""
    return view.name.partition("/")[0]


def _view_problem(view: View, step: Step, first_of_name: View) -> str | None:
    """Return what is wrong with a view, as the end of a sentence, or None if it is valid.

    `first_of_name` is the first view with the same `_pairs_name`, whose pairs this one must match.
    """
    ids = view.token_ids
    read = view.read
    targets = view.targets
    if not isinstance(ids, np.ndarray) or ids.ndim not in (2, 3) or len(ids) != step.size:
        return f"needs `token_ids` as a NumPy array with a row for each of {step.size} examples"
    lengths = step.lengths if view.lengths is None else view.lengths
    if lengths.shape != ids.shape[:-1] or lengths.max() > ids.shape[-1]:
        return "has other texts than the step's, so it needs their `lengths`"
    for name, array in (("images", view.images), ("targets", targets)):
        if array is not None and (not isinstance(array, np.ndarray) or len(array) != step.size):
            return f"needs `{name}` as a NumPy array with a row for each of {step.size} examples"
    if isinstance(read, str):
        if read not in ("first", "all"):
            return f'reads {read!r}. Read "first", "all", or booleans for the tokens'
    elif getattr(read, "dtype", None) != np.bool_ or read.shape != ids.shape:
        return f"needs `read` as booleans of shape {ids.shape}"
    elif (read & (np.arange(ids.shape[-1]) >= lengths[..., None])).any():
        return "reads padding. Use `read & step.captions.maskable`"
    elif targets is not None and targets.shape[: ids.ndim] != ids.shape:
        return f"needs a target for each token, of shape {ids.shape}"
    elif view.images is not None and view.images.ndim > 1:
        return "reads single tokens, so it can have only one image an example"
    same_pairs = first_of_name is view or (
        np.array_equal(first_of_name.token_ids, ids)
        and np.array_equal(first_of_name.images, view.images)  # type: ignore[arg-type]
    )
    return None if same_pairs else "has the name of a view of other pairs. Rename it"


def check_views(views: Views, step: Step) -> None:
    """Raise InputError, naming the objective, if any of the views is malformed."""
    first_of: dict[str, View] = {}
    for objective, objective_views in views.items():
        is_list = isinstance(objective_views, list | tuple)
        if not is_list or not all(isinstance(view, View) for view in objective_views):
            raise InputError(f"{objective}: `views` must return a list of View.")
        for view in objective_views:
            first_of_name = first_of.setdefault(_pairs_name(view), view)
            problem = _view_problem(view, step, first_of_name)
            if problem:
                raise InputError(f"{objective}: its view {view.name!r} {problem}.")


def with_corrupted_texts(objective: str, views: list[View], step: Step) -> list[View]:
    """Return the objective's views, with the corrupted captions in place of the clean ones."""
    ids, lengths = step.masked_texts
    is_clean = [np.array_equal(view.token_ids, step.token_ids) for view in views]
    reads_tokens = any(not isinstance(view.read, str) for view in views)
    if (views and not any(is_clean)) or (reads_tokens and (lengths != step.lengths).any()):
        raise InputError(
            f"pretrain.masked_inputs: {objective} builds texts of its own, or reads tokens that "
            "are dropped. Take it off that list, and build its views from `step.corrupted`."
        )
    return [
        replace(view, token_ids=ids, lengths=lengths) if clean else view
        for view, clean in zip(views, is_clean, strict=True)
    ]


def _pack(
    distinct: dict[str, View],
    step: Step,
    rows: slice,
    images: ImageLoader,
) -> tuple[Inputs, dict[str, slice]]:
    """Pack the pairs of all views, for the examples in `rows`.

    The pairs are ordered by view, and within a view by example. Return the model's inputs, and
    each view's slice of the pairs.
    """
    size = rows.stop - rows.start
    width = max(view.token_ids.shape[-1] for view in distinct.values())
    # Each list gets one array per view. The first two have a row per text, the others per pair.
    ids, lengths, text_of, image_of, modality = (list[NDArray]() for _ in range(5))
    spans: dict[str, slice] = {}
    for name, view in distinct.items():
        view_ids = view.token_ids[rows].reshape(-1, view.token_ids.shape[-1])
        view_lengths = step.lengths if view.lengths is None else view.lengths
        view_images = None if view.images is None else view.images[rows]
        # Broadcasting (examples, texts, 1) with (examples, 1, images) gives each example's pairs.
        text_indices = sum(map(len, ids)) + np.arange(len(view_ids)).reshape(size, -1, 1)
        image_indices = images.load(view_images)[:, None]
        # A text's second image gets a modality of its own (ViLT's pair method).
        modalities = 1 + np.arange(image_indices.shape[2])
        pair_texts, pair_images, pair_modalities = np.broadcast_arrays(
            text_indices, image_indices, modalities
        )
        first_pair = sum(map(len, text_of))
        spans[name] = slice(first_pair, first_pair + pair_texts.size)
        ids.append(np.pad(view_ids, ((0, 0), (0, width - view_ids.shape[1]))))
        lengths.append(view_lengths[rows].ravel())
        text_of.append(pair_texts.ravel())
        image_of.append(pair_images.ravel())
        modality.append(pair_modalities.ravel())
    sample = None
    most_patches = int(patch_counts(images.loaded, images.kept).max())
    if most_patches > step.settings.max_patches:
        # Within a view, all the pairs of one example use the same draws to pick patches.
        patch_draws = []
        for name, span in spans.items():
            per_example = step.draws[rows].uniform(f"{name} patches", most_patches)
            patch_draws.append(per_example.repeat((span.stop - span.start) // size, axis=0))
        sample = step.settings.max_patches, np.concatenate(patch_draws)
    inputs = pack(
        np.concatenate(ids),
        np.concatenate(lengths),
        images.loaded,
        np.concatenate(text_of),
        np.concatenate(image_of),
        np.concatenate(modality),
        sample,
        images.kept,
    )
    return inputs, spans


def _tokens_read(view: View, pairs: Pairs, span: slice, rows: slice) -> NDArray[np.int64]:
    """Return the indices of the packed tokens that a view reads. `span` is its slice of `pairs`."""
    bounds = pairs.bounds.numpy().astype(np.int64)
    if not isinstance(view.read, str):
        pair, column = np.nonzero(view.read[rows].reshape(-1, view.read.shape[-1]))
        return bounds[span][pair] + column
    if view.read == "first":
        return bounds[span]
    return np.arange(bounds[span.start], bounds[span.stop])


def _reads_all_tokens(view: View) -> bool:
    return isinstance(view.read, str) and view.read == "all"


def _reads(
    view: View, state_rows: NDArray[np.int64], pairs: Pairs, span: slice, rows: slice
) -> Reads:
    """Describe a view's outputs. `state_rows` are its rows among the model's output states."""
    targets = slots = occupied = None
    if view.targets is not None:
        local_targets = view.targets[rows]
        if not isinstance(view.read, str):
            local_targets = local_targets[view.read[rows]]
        targets = torch.tensor(local_targets)
    if _reads_all_tokens(view):
        occupied = pairs.occupied[span].clone()
        slots = torch.from_numpy(np.flatnonzero(occupied.numpy()))
    return Reads(torch.from_numpy(state_rows), slots, occupied, targets)


def pack_views(
    views: Views,
    step: Step,
    rows: slice,
    images: ImageLoader,
) -> tuple[Inputs | None, Tensor | None, dict[str, dict[str, Reads]]]:
    """Pack the views' pairs for the examples in `rows`, as one input of the model.

    The result has three parts:
    - the model's inputs, or None if there are no views;
    - the indices of the tokens whose states are needed, or None for just each pair's first token;
    - by objective and then by view, which of those states the view gets.
    """
    # A view of the corrupted captions shares no pairs with a view of the clean ones.
    masked = step.settings.masked_inputs
    named = [
        (_pairs_name(view) + (" masked" if objective in masked else ""), objective, view)
        for objective, objective_views in views.items()
        for view in objective_views
    ]
    if not named:
        return None, None, {}
    inputs, spans = _pack({name: view for name, _, view in named}, step, rows, images)
    pairs = inputs.pairs
    tokens_of = [_tokens_read(view, pairs, spans[name], rows) for name, _, view in named]
    read = np.unique(np.concatenate(tokens_of))
    reads: dict[str, dict[str, Reads]] = {objective: {} for objective in views}
    for (name, objective, view), tokens in zip(named, tokens_of, strict=True):
        state_rows = np.searchsorted(read, tokens)
        reads[objective][view.name] = _reads(view, state_rows, pairs, spans[name], rows)
    only_first_tokens = np.array_equal(read, pairs.starts.numpy())
    return inputs, None if only_first_tokens else torch.from_numpy(read), reads
