"""Exporting a run for transformers."""

import shutil
from pathlib import Path

from maskmill.errors import InputError
from maskmill.files import WEIGHTS_FILE
from maskmill.tensors import is_dual
from maskmill.vilt.exporting import export, transformers_classes
from maskmill.vilt.weights import load_model


def export_run(run: Path, folder: Path) -> list[str]:
    """Return the names of the transformers classes that load the folder."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: exists already. Name a new folder, so nothing is overwritten.")
    if is_dual(run / WEIGHTS_FILE):
        raise InputError(
            f"{run}: transformers has no class for ViLEM. Use it with `maskmill.load`."
        )
    model, tokenizer = load_model(run / WEIGHTS_FILE)
    if model.blueprint.images.backbone or model.blueprint.heads.text_only:
        raise InputError(
            f"{run}: this model does not read pixels, and transformers' ViLT reads nothing else. "
            "Use it with `maskmill.load`."
        )
    partial = folder.absolute().with_name(f".{folder.absolute().name}.exporting")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    export(model, tokenizer, partial)
    partial.replace(folder)
    return transformers_classes(model)
