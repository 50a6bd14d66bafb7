"""Holding a pretrained model's name to one set of weights, within one results folder.

A run's name has only the model's name, and Hugging Face may serve other weights under it once the
cache has been purged.
"""

from maskmill.core.errors import InputError
from maskmill.core.files import read_json, write_json
from maskmill.data.fetch.hub import WEIGHTS_FILE
from maskmill.data.fetch.integrity import record_path
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.paths import Paths


def pinned_weights(recipe: Recipe, paths: Paths) -> dict[str, str]:
    """Return the SHA-256 of each downloaded model that a run reads, by the model's name.

    The first run to read a model pins it. Raise InputError if its weights are now others.
    """
    hashes = {}
    for file in (file for part in (recipe, *recipe.parts()) for file in part.model_files()):
        name = file.removesuffix(f"/{WEIGHTS_FILE}")
        record = record_path(paths.models / file)
        if name == file or not record.exists():
            continue
        hashes[name] = read_json(record, "download")["sha256"]
        pin = paths.results / ".sources" / f"{name.replace('/', '--')}.json"
        if not pin.exists():
            write_json(pin, "download", {"sha256": hashes[name]})
        if read_json(pin, "download")["sha256"] != hashes[name]:
            raise InputError(
                f"{paths.models / name}: these are not the weights that the earlier runs in "
                f"{paths.results} read, whose checksum is in {pin}. Put those there, and remove "
                "any features made since. Or give this study another results folder."
            )
    return hashes
