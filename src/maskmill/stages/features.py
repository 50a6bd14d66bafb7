"""Running the frozen backbone over a store's images, once."""

from pathlib import Path

import torch

from maskmill.data.backbone import Backbone, write_features
from maskmill.data.corpus import FEATURES_FILE
from maskmill.data.store import Store
from maskmill.files import lease
from maskmill.study.places import Places
from maskmill.study.recipes import FeaturesRecipe, read_spec


def build_features(folder: Path, places: Places, threads: int) -> None:
    recipe = read_spec(folder, FeaturesRecipe)
    torch.set_num_threads(threads)
    store, backbone = Store(places.folder(recipe.store)), Backbone(recipe.backbone, places.models)
    with lease(folder):
        write_features(folder / FEATURES_FILE, store, backbone)
