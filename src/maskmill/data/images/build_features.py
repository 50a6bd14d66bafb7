"""The workflow step that caches a frozen network's features for a store's images."""

from pathlib import Path

import torch

from maskmill.data.images.backbone import write_features
from maskmill.data.store.reading import FEATURES_FILE, Store
from maskmill.planning.cache_recipes import CachedImages
from maskmill.planning.caches import building
from maskmill.planning.paths import Paths
from maskmill.planning.specs import read_spec


def build_features(folder: Path, paths: Paths, threads: int) -> None:
    """Write the features that the spec in `folder` describes, unless they exist already."""
    recipe = read_spec(folder, CachedImages)
    torch.set_num_threads(threads)
    with building(recipe, folder) as is_needed:
        if is_needed:
            store = Store(paths.folder(recipe.store))
            encode = recipe.encoder(paths.models)
            write_features(folder / FEATURES_FILE, store, encode)
