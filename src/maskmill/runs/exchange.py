"""Making a run of ViLT weights that were trained elsewhere, and exporting one for transformers."""

import re
import shutil
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError
from maskmill.core.files import WEIGHTS_FILE, checksum, lease, read_text, write_json
from maskmill.core.parsing import lines
from maskmill.core.settings import TextSettings
from maskmill.core.tensors import stored_format
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from maskmill.models.vilt.exporting import export, transformers_classes
from maskmill.models.vilt.importing import read_vilt
from maskmill.models.vilt.model import Vilt
from maskmill.models.weights import load_model, save_model
from maskmill.study.keys import NAME_PATTERN
from maskmill.study.recipes.paths import RESULT_FILE


def import_run(
    source: Path, folder: Path, tokenizer: str, heads: int | None, answers: Path | None
) -> dict[str, Any]:
    """Write the weights in `source` as a finished run in `folder`.

    tokenizer: the name of the tokenizer to use if `source` has none of its own.
    heads, answers: the number of attention heads, and a file with one answer per line. An original
        checkpoint records neither.
    Returns the source's name, and under "requires" the settings that a study must have to use it.
    """
    if not re.fullmatch(NAME_PATTERN, folder.name):
        raise InputError(f"{folder}: name the run with letters, digits, '_', '-' and '.'.")
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder}: exists already. Name a new run, so nothing is overwritten.")
    answer_list = tuple(line for _, line in lines(read_text(answers))) if answers else ()
    model = read_vilt(source, TextSettings(tokenizer), heads, answer_list)
    blueprint = model.blueprint
    tokenizer_file = source / TOKENIZER_FILE
    if tokenizer_file.is_file():
        text_tokenizer = TextTokenizer(read_text(tokenizer_file, "utf-8"), str(tokenizer_file))
    else:
        text_tokenizer = load_tokenizer(tokenizer)
    if text_tokenizer.size != blueprint.vocabulary:
        raise InputError(
            f"{source}: the model has {blueprint.vocabulary} tokens and the tokenizer has "
            f"{text_tokenizer.size}. Name the right one with --tokenizer."
        )
    shape_keys = {
        "model": ("width", "layers", "heads", "mlp_ratio"),
        "images": ("size", "patch"),
        "text": ("max_tokens",),
    }
    requires = {
        f"{section}.{key}": getattr(getattr(blueprint, section), key)
        for section, keys in shape_keys.items()
        for key in keys
    }
    imported = {"source": source.absolute().name, "requires": requires | {"images.backbone": None}}
    with lease(folder):
        save_model(folder / WEIGHTS_FILE, model, text_tokenizer)
        result = {"imported": imported, "weights_sha256": checksum(folder / WEIGHTS_FILE)}
        write_json(folder / RESULT_FILE, "result", result)
    return imported


def export_run(run: Path, folder: Path) -> list[str]:
    """Write the run's model to `folder`. Return the transformers classes that load it, by name."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: exists already. Name a new folder, so nothing is overwritten.")
    other_families = {"dual_weights": "ViLEM", "family_weights": "this family"}
    other_family = other_families.get(stored_format(run / WEIGHTS_FILE))
    if other_family:
        raise InputError(
            f"{run}: only a ViLT can be exported, and not {other_family}. "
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
