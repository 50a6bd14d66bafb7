"""Running a frozen network over a store's images, once."""

from pathlib import Path

import torch

from maskmill.data.images.backbone import write_features
from maskmill.data.store.reading import FEATURES_FILE, Store
from maskmill.files import lease
from maskmill.planning.paths import Paths
from maskmill.planning.recipes import CachedImages
from maskmill.planning.specs import read_spec


def build_features(folder: Path, paths: Paths, threads: int) -> None:
    recipe = read_spec(folder, CachedImages)
    torch.set_num_threads(threads)
    store, encode = Store(paths.folder(recipe.store)), recipe.encoder(paths.models)
    with lease(folder):
        write_features(folder / FEATURES_FILE, store, encode)
