"""Packing the views of all objectives into one pass through the model."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskmill.errors import InputError
from maskmill.models.packing import Inputs, Pairs, Reads, pack, patch_counts
from maskmill.objectives.api import View
from maskmill.training.step import Step

Views = dict[str, list[View]]  # by objective
# (image numbers or None, examples) -> their places among the images loaded so far
PlaceImages = Callable[[NDArray[np.integer] | None, int], NDArray[np.int64]]


def _pairs_name(view: View) -> str:
    return view.name.partition("/")[0]


def _problem(view: View, step: Step, twin: View) -> str | None:
    ids, read, targets = view.token_ids, view.read, view.targets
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
    same_pairs = twin is view or (
        np.array_equal(twin.token_ids, ids) and np.array_equal(twin.images, view.images)  # type: ignore[arg-type]
    )
    return None if same_pairs else "has the name of a view of other pairs. Rename it"


def check_views(views: Views, step: Step) -> None:
    first_of: dict[str, View] = {}
    for objective, listed in views.items():
        if not isinstance(listed, list | tuple) or not all(isinstance(v, View) for v in listed):
            raise InputError(f"{objective}: `views` must return a list of View.")
        for view in listed:
            if problem := _problem(view, step, first_of.setdefault(_pairs_name(view), view)):
                raise InputError(f"{objective}: its view {view.name!r} {problem}.")


def _pack(
    distinct: dict[str, View],
    step: Step,
    rows: slice,
    place_images: PlaceImages,
    images: list[NDArray],
    max_patches: int | None,
) -> tuple[Inputs, dict[str, slice]]:
    """Return the pairs of all views, example by example within each, and each view's share."""
    size, width = rows.stop - rows.start, max(v.token_ids.shape[-1] for v in distinct.values())
    ids, lengths, text_of, image_of, modality = (list[NDArray]() for _ in range(5))
    shares: dict[str, slice] = {}
    for name, view in distinct.items():
        own = view.token_ids[rows].reshape(-1, view.token_ids.shape[-1])
        texts = sum(map(len, ids)) + np.arange(len(own)).reshape(size, -1, 1)
        places = place_images(None if view.images is None else view.images[rows], size)[:, None]
        # A text's second image gets a modality of its own (ViLT's pair method).
        grids = np.broadcast_arrays(texts, places, 1 + np.arange(places.shape[2]))
        first = sum(map(len, text_of))
        shares[name] = slice(first, first + grids[0].size)
        ids.append(np.pad(own, ((0, 0), (0, width - own.shape[1]))))
        lengths.append((step.lengths if view.lengths is None else view.lengths)[rows].ravel())
        for listed, grid in zip((text_of, image_of, modality), grids, strict=True):
            listed.append(grid.ravel())
    sample = None
    if max_patches and (most := int(patch_counts(images).max())) > max_patches:
        orders = [
            step.draws[rows]
            .uniform(f"{name} patches", most)
            .repeat((share.stop - share.start) // size, axis=0)
            for name, share in shares.items()
        ]
        sample = max_patches, np.concatenate(orders)
    joined = map(np.concatenate, (ids, lengths, text_of, image_of, modality))
    all_ids, all_lengths, all_texts, all_images, kinds = joined
    return pack(all_ids, all_lengths, images, all_texts, all_images, kinds, sample), shares


def _tokens_read(view: View, pairs: Pairs, share: slice, rows: slice) -> NDArray[np.int64]:
    bounds = pairs.bounds.numpy().astype(np.int64)
    if not isinstance(view.read, str):
        pair, column = np.nonzero(view.read[rows].reshape(-1, view.read.shape[-1]))
        return bounds[share][pair] + column
    if view.read == "first":
        return bounds[share]
    return np.arange(bounds[share.start], bounds[share.stop])


def _reads_whole(view: View) -> bool:
    return isinstance(view.read, str) and view.read == "all"


def _reads(view: View, found: NDArray[np.int64], pairs: Pairs, share: slice, rows: slice) -> Reads:
    targets = slots = occupied = None
    if view.targets is not None:
        own = view.targets[rows]
        targets = torch.tensor(own if isinstance(view.read, str) else own[view.read[rows]])
    if _reads_whole(view):
        occupied = pairs.occupied[share].clone()
        slots = torch.from_numpy(np.flatnonzero(occupied.numpy()))
    return Reads(torch.from_numpy(found), slots, occupied, targets)


def pack_views(
    views: Views,
    step: Step,
    rows: slice,
    place_images: PlaceImages,
    images: list[NDArray],
    max_patches: int | None,
) -> tuple[Inputs | None, Tensor | None, dict[str, dict[str, Reads]]]:
    """Return the model's inputs, the tokens whose states it must give, and who gets which."""
    every = [view for listed in views.values() for view in listed]
    distinct = {_pairs_name(view): view for view in every}
    if not distinct:
        return None, None, {}
    inputs, shares = _pack(distinct, step, rows, place_images, images, max_patches)
    pairs = inputs.pairs
    wanted = {id(v): _tokens_read(v, pairs, shares[_pairs_name(v)], rows) for v in every}
    read = np.unique(np.concatenate(list(wanted.values())))
    reads = {
        objective: {
            view.name: _reads(
                view,
                np.searchsorted(read, wanted[id(view)]),
                pairs,
                shares[_pairs_name(view)],
                rows,
            )
            for view in listed
        }
        for objective, listed in views.items()
    }
    only_firsts = np.array_equal(read, pairs.starts.numpy())
    return inputs, None if only_firsts else torch.from_numpy(read), reads
