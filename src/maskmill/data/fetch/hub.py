"""Tokenizers and pretrained networks, from Hugging Face or from a folder of the user's.

They are copied into the cache, so that later steps need neither the network nor that folder.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from maskmill.data.fetch.integrity import is_cut, write_record
from maskmill.data.sources import scene_language
from maskmill.data.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from maskmill.errors import InputError
from maskmill.files import atomic, checksum, read_json, read_text, write_json
from maskmill.parsing import parse_json

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PROCESSOR_FILE = "preprocessor_config.json"
VOCABULARY_FILE = "vocab.txt"
NETWORK_FILES = (CONFIG_FILE, WEIGHTS_FILE)
_PICKLED_FILE = "pytorch_model.bin"
_SHARD_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_ORIGIN_FILE = "origin.json"  # in a model's folder of the cache: the user's folder that it is from
_READ_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model")


@cache
def _checksum(path: Path, _state: tuple[int, int]) -> str:
    return checksum(path)


def name_of_folder(folder: Path) -> str:
    """Name a user's model by its content, so that moving it renames no run and editing it does."""
    files = [path for path in sorted(folder.iterdir()) if path.suffix in _READ_SUFFIXES]
    if not {CONFIG_FILE, TOKENIZER_FILE, VOCABULARY_FILE} & {path.name for path in files}:
        raise InputError(
            f"{folder} has no {CONFIG_FILE} or {TOKENIZER_FILE}. Name a folder that "
            "`save_pretrained` wrote."
        )
    digest = hashlib.sha256()
    for path in files:
        # Trainers also save their optimiser beside a model.
        if path.is_file() and (path.suffix != ".bin" or path.name == _PICKLED_FILE):
            state = path.stat().st_size, path.stat().st_ctime_ns
            digest.update(f"{path.name} {_checksum(path, state)}\n".encode())
    return f"folder/{digest.hexdigest()[:16]}"


def write_origin(name: str, folder: Path, models: Path) -> None:
    write_json(models / name / _ORIGIN_FILE, "manifest", {"folder": str(folder)})


def _folder_of(name: str, models: Path | None) -> Path | None:
    if models and (models / name / _ORIGIN_FILE).is_file():
        folder = Path(read_json(models / name / _ORIGIN_FILE, "manifest")["folder"])
        if not folder.is_dir() or name_of_folder(folder) != name:
            raise InputError(f"{folder}: it changed after the study started. Start it again.")
        return folder
    path = Path(name).expanduser()
    return path if not models and path.is_dir() else None


def _download(name: str, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file))
    except errors.GatedRepoError:
        problem = (
            f"this model is gated. Ask for access at huggingface.co/{name}, and then log in with "
            "`hf auth login` or set HF_TOKEN"
        )
    except errors.RepositoryNotFoundError:
        problem = (
            "Hugging Face has no such model, or it is private. Check the name. For a private "
            "model, log in with `hf auth login` or set HF_TOKEN"
        )
    except errors.RemoteEntryNotFoundError:
        problem = f"this model has no {file}. Name one that has"
    except Exception as error:  # Its errors share no base class with those of its HTTP client.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = (
            f"cannot get {file} from Hugging Face ({reason}). Check the name and the network. "
            "If the model is gated or private, log in with `hf auth login`"
        )
    raise InputError(f"{name}: {problem}. You can also give the path of a folder that holds it.")


def locate(name: str, file: str, models: Path | None = None) -> Path:
    """Return a model's file: from `models` if it is there, else from its folder or the hub."""
    if models and (models / name / file).is_file():
        return models / name / file
    if folder := _folder_of(name, models):
        if not (folder / file).is_file():
            raise InputError(f"{folder}: has no {file}. Save the whole model there.")
        return folder / file
    return _download(name, file)


def network_folder(name: str, models: Path | None = None) -> Path:
    config, _ = (locate(name, file, models) for file in NETWORK_FILES)
    return config.parent


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG_FILE
    return parse_json(read_text(path, "utf-8"), str(path))


def read_processor(folder: Path) -> dict[str, Any]:
    """Return how a transformers model wants its pixels scaled, or nothing if it does not say."""
    path = folder / PROCESSOR_FILE
    return parse_json(read_text(path, "utf-8"), str(path)) if path.is_file() else {}


def _convert_weights(name: str, models: Path, to: Path) -> None:
    """Write sharded or pickled weights as one safetensors file. No pickled code runs."""
    try:
        shards = json.loads(read_text(locate(name, _SHARD_INDEX_FILE, models), "utf-8"))[
            "weight_map"
        ]
        paths = [locate(name, shard, models) for shard in sorted(set(shards.values()))]
    except InputError:
        paths = [locate(name, _PICKLED_FILE, models)]
    from maskmill.tensors import join_as_safetensors

    join_as_safetensors(paths, to)


def _convert_tokenizer(name: str, models: Path | None) -> str:
    """Return the tokenizer.json of a model that ships only its vocabulary."""
    if not (source := _folder_of(name, models)):
        locate(name, CONFIG_FILE, models)  # A model that is not there is then told without delay.
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source or name)
    except Exception as error:  # It raises whatever the tokenizer's class does.
        raise InputError(str(error)) from None
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(
        tokenizer.all_special_ids
    ):
        raise InputError("it has no fast tokenizer")
    return tokenizer.backend_tokenizer.to_str()


def _copy(name: str, file: str, models: Path) -> None:
    place = models / name / file
    if place.is_file() and not is_cut(place):
        return
    place.unlink(missing_ok=True)
    with atomic(place) as partial:
        try:
            shutil.copyfile(locate(name, file, models), partial)
        except InputError as missing:
            try:
                if file == WEIGHTS_FILE:
                    _convert_weights(name, models, partial)
                elif file == TOKENIZER_FILE:
                    partial.write_text(_convert_tokenizer(name, models), "utf-8")
                else:
                    raise
            except InputError:
                raise missing from None
        write_record(place, partial, f"Hugging Face: {name}")


def fetch(name: str, file: str, models: Path) -> None:
    """Copy a model's file into `models`. With its config goes its image processor, if any."""
    if file == CONFIG_FILE:
        locate(name, file, models)
        with suppress(InputError):
            _copy(name, PROCESSOR_FILE, models)
    _copy(name, file, models)


def load_tokenizer(name: str, models: Path | None = None) -> TextTokenizer:
    if name == "scenes":
        return TextTokenizer.from_pieces(scene_language.PIECES)
    try:
        path = locate(name, TOKENIZER_FILE, models)
    except InputError as missing:
        try:
            return TextTokenizer(_convert_tokenizer(name, models), name)
        except InputError:
            raise missing from None
    return TextTokenizer(read_text(path, "utf-8"), str(path))
