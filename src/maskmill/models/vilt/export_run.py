"""Export a finished run as a folder that transformers can load."""

import shutil
from pathlib import Path

from maskmill.errors import InputError
from maskmill.files import WEIGHTS_FILE
from maskmill.models.vilt.exporting import export, transformers_classes
from maskmill.models.vilt.model import Vilt
from maskmill.models.weights import load_model
from maskmill.tensors import stored_format


def export_run(run: Path, folder: Path) -> list[str]:
    """Write the run's model to `folder`. Return the transformers classes that load it, by name."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: exists already. Name a new folder, so nothing is overwritten.")
    other_families = {"dual_weights": "ViLEM", "family_weights": "your own family"}
    other_family = other_families.get(stored_format(run / WEIGHTS_FILE))
    if other_family:
        raise InputError(
            f"{run}: transformers has no class for {other_family}. "
            "Use this run with `maskmill.load`."
        )
    model, tokenizer = load_model(run / WEIGHTS_FILE)
    assert isinstance(model, Vilt)
    if model.blueprint.model.text_init or not tokenizer.is_bert_like:
        raise InputError(
            f"{run}: transformers' ViLT has a ViT's blocks and BERT's tokenizer, and this model "
            "does not. Use this run with `maskmill.load`."
        )
    if model.blueprint.images.backbone or model.blueprint.heads.text_only:
        raise InputError(
            f"{run}: this model does not read pixels, and transformers' ViLT reads nothing else. "
            "Use this run with `maskmill.load`."
        )
    # Write to a hidden folder and rename it, so that `folder` is never left half written.
    partial = folder.absolute().with_name(f".{folder.absolute().name}.exporting")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    export(model, tokenizer, partial)
    partial.replace(folder)
    return transformers_classes(model)
