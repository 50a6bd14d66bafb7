"""Running a frozen network over a store's images, once."""

from pathlib import Path

import torch

from maskmill.data.images.backbone import write_features
from maskmill.data.store.reading import FEATURES_FILE, Store
from maskmill.planning.caches import building
from maskmill.planning.paths import Paths
from maskmill.planning.recipes import CachedImages
from maskmill.planning.specs import read_spec


def build_features(folder: Path, paths: Paths, threads: int) -> None:
    recipe = read_spec(folder, CachedImages)
    torch.set_num_threads(threads)
    with building(recipe, folder) as is_needed:
        if is_needed:
            store, encode = Store(paths.folder(recipe.store)), recipe.encoder(paths.models)
            write_features(folder / FEATURES_FILE, store, encode)
