"""Opening a pretrained BERT with transformers."""

from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError
from maskmill.data.fetch.hub import read_config


def load_bert(folder: Path, key: str, needs_head: bool) -> tuple[Any, bool]:
    """Return the BertForMaskedLM in `folder`, and whether its MLM head is pretrained too.

    key: the study's key that names the model, for error messages.
    needs_head: refuse a checkpoint without the MLM head.
    """
    from transformers import BertForMaskedLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    config = read_config(folder)
    fix = f"Set {key} to one such as google-bert/bert-base-uncased."
    if config.get("model_type") != "bert":
        raise InputError(f"{folder}: this is not a BERT. {fix}")
    model, loading = BertForMaskedLM.from_pretrained(folder, output_loading_info=True)
    missing = sorted(loading["missing_keys"])
    needed = [name for name in missing if needs_head or not name.startswith("cls.")]
    if needed:
        raise InputError(f"{folder}: this BERT lacks {needed[0]}. {fix}")
    return model.float().eval(), not missing
