"""Make a run folder from ViLT weights trained elsewhere, so that a study can finetune them."""

import re
from pathlib import Path
from typing import Any

from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from maskmill.errors import InputError
from maskmill.files import WEIGHTS_FILE, checksum, lease, read_text, write_json
from maskmill.models.vilt.importing import read_vilt
from maskmill.models.weights import save_model
from maskmill.parsing import lines
from maskmill.planning.paths import RESULT_FILE
from maskmill.settings import TextSettings
from maskmill.study.keys import NAME_PATTERN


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
