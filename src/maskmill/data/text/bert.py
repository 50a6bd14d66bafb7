"""Opening a pretrained BERT with transformers."""

from pathlib import Path
from typing import Any

from maskmill.data.fetch.hub import read_config
from maskmill.errors import InputError


def load_bert(folder: Path, key: str, needs_head: bool) -> tuple[Any, bool]:
    """A BertForMaskedLM, and whether its head is pretrained too. `key` names it in the study."""
    from transformers import BertForMaskedLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    config = read_config(folder)
    fix = f"Set {key} to one such as google-bert/bert-base-uncased."
    if config.get("model_type") != "bert":
        raise InputError(f"{folder}: this is not a BERT. {fix}")
    model, loading = BertForMaskedLM.from_pretrained(folder, output_loading_info=True)
    lacking = sorted(loading["missing_keys"])
    if needed := [name for name in lacking if needs_head or not name.startswith("cls.")]:
        raise InputError(f"{folder}: this BERT lacks {needed[0]}. {fix}")
    return model.float().eval(), not lacking
