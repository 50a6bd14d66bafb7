"""Tokenizers and pretrained networks, copied from Hugging Face so that later steps are offline."""

import shutil
from pathlib import Path
from typing import Any

from maskmill.data.fetching.integrity import write_record
from maskmill.data.sources import scene_language
from maskmill.data.text import TOKENIZER_FILE, WordPieces
from maskmill.errors import InputError
from maskmill.files import atomic, parse_json, read_text

VOCABULARY_FILE = "vocab.txt"
NETWORK_FILES = ("config.json", "model.safetensors")


def locate(name: str, file: str, models: Path | None = None) -> Path:
    """A model's file: from the folder `models`/`name` if it is there, else from the hub."""
    if models and (models / name / file).is_file():
        return models / name / file
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file))
    except Exception as error:  # Its errors share no base class with those of its HTTP client.
        by_hand = f", or put the file in {models / name}" if models else ""
        raise InputError(
            f"{name}: cannot get {file} from Hugging Face ({str(error).splitlines()[0]}). "
            f"Check the name and the network{by_hand}."
        ) from None


def network_folder(name: str, models: Path | None = None) -> Path:
    config, _ = (locate(name, file, models) for file in NETWORK_FILES)
    return config.parent


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / NETWORK_FILES[0]
    return parse_json(read_text(path), str(path))


def fetch(name: str, file: str, models: Path) -> None:
    found, place = locate(name, file, models), models / name / file
    if found != place:
        with atomic(place) as partial:
            shutil.copyfile(found, partial)
            write_record(place, partial, f"Hugging Face: {name}")


def load_tokenizer(name: str, models: Path | None = None) -> WordPieces:
    if name == "scenes":
        return WordPieces.from_pieces(scene_language.PIECES)
    path = locate(name, TOKENIZER_FILE, models)
    return WordPieces(read_text(path), str(path))
