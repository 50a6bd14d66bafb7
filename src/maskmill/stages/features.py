"""Running a frozen network over a store's images, once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from maskmill.data.backbone import Backbone, write_features
from maskmill.data.squares import to_squares
from maskmill.data.store import FEATURES_FILE, Store
from maskmill.files import lease
from maskmill.study.places import Places
from maskmill.study.recipes import FeaturesRecipe, StatesRecipe, read_spec


def _encoder(recipe: FeaturesRecipe | StatesRecipe, models: Path) -> Any:
    if isinstance(recipe, FeaturesRecipe):
        return Backbone(recipe.backbone, models).features
    from maskmill.vilem.pretrained import pretrained_image_encoder

    encoder, _ = pretrained_image_encoder(recipe.image, recipe.depths, models)

    @torch.inference_mode()
    def states(images: Sequence[Image.Image]) -> Any:
        return encoder(torch.from_numpy(to_squares(images, recipe.image.size))).half().numpy()

    return states


def build_features(folder: Path, places: Places, threads: int) -> None:
    recipe: Any = read_spec(folder, FeaturesRecipe, StatesRecipe)
    torch.set_num_threads(threads)
    store, encode = Store(places.folder(recipe.store)), _encoder(recipe, places.models)
    with lease(folder):
        write_features(folder / FEATURES_FILE, store, encode)
