"""Get tokenizers and pretrained networks, from Hugging Face or from a user's folder.

Their files are copied into the cache, so that later steps need neither the network nor that folder.
In this module `models` is the cache's folder of models, and `name` is a model's name on the hub,
a name from `name_of_folder` or, where `models` is None, the path of a folder.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError
from maskmill.core.files import atomic, checksum, read_json, read_text, write_json
from maskmill.core.parsing import parse_json
from maskmill.data.fetch.integrity import is_cut, write_record
from maskmill.data.sources import scene_language
from maskmill.data.text.tokenizer import TOKENIZER_FILE, TextTokenizer, definition_of

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PROCESSOR_FILE = "preprocessor_config.json"
VOCABULARY_FILE = "vocab.txt"
NETWORK_FILES = (CONFIG_FILE, WEIGHTS_FILE)
_WHOLE_PROCESSOR_FILE = "processor_config.json"  # transformers 5 puts an image processor in here.
_PICKLED_FILE = "pytorch_model.bin"
_SHARD_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_ORIGIN_FILE = "origin.json"  # In a cached model's folder, it names the user's folder to copy from.
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model")
# The commits of the models that the shipped studies name. A run's name has only a model's name, so
# the weights behind that name must never change.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "google/bert_uncased_L-2_H-128_A-2": "30b0a37ccaaa32f332884b96992754e246e48c5f",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/deit_base_patch16_224.fb_in1k": "b78cc5532a69df6bcad9c3a8d76653fd20b31ac6",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k": "063c6c38a5d8510b2e57df480445e94b231dad2c",
}


class NoSuchFile(InputError):
    """A model is known not to have a file. A download that merely failed never raises this."""


@cache
def _cached_checksum(path: Path, _size_and_ctime: tuple[int, int]) -> str:
    """Return a file's SHA-256. The second argument only keys the cache, so that edits are seen."""
    return checksum(path)


def holds_model(folder: Path) -> bool:
    """Return whether a folder has a network's config, or a tokenizer."""
    return any((folder / file).exists() for file in (CONFIG_FILE, TOKENIZER_FILE, VOCABULARY_FILE))


def name_of_folder(folder: Path) -> str:
    """Name a user's model by its content, so that moving it renames no run and editing it does."""
    files = [path for path in sorted(folder.iterdir()) if path.suffix in _MODEL_SUFFIXES]
    if not holds_model(folder):
        raise InputError(
            f"{folder} has no {CONFIG_FILE} or {TOKENIZER_FILE}. Name a folder that "
            "`save_pretrained` wrote."
        )
    digest = hashlib.sha256()
    for path in files:
        # Other .bin files are left out, because trainers save their optimiser beside a model.
        if path.is_file() and (path.suffix != ".bin" or path.name == _PICKLED_FILE):
            size_and_ctime = (path.stat().st_size, path.stat().st_ctime_ns)
            digest.update(f"{path.name} {_cached_checksum(path, size_and_ctime)}\n".encode())
    return f"folder/{digest.hexdigest()[:16]}"


def write_origin(name: str, folder: Path, models: Path) -> None:
    """Record in the cache that the files of the model `name` come from the user's `folder`."""
    write_json(models / name / _ORIGIN_FILE, "manifest", {"folder": str(folder)})


def _user_folder(name: str, models: Path | None) -> Path | None:
    """Return the user's folder that holds the model, or None if the model is on the hub."""
    if models and (models / name / _ORIGIN_FILE).is_file():
        folder = Path(read_json(models / name / _ORIGIN_FILE, "manifest")["folder"])
        if not folder.is_dir() or name_of_folder(folder) != name:
            raise InputError(
                f"{folder}: this folder changed after the study started. Start the study again."
            )
        return folder
    path = Path(name).expanduser()
    return path if not models and path.is_dir() else None


def _repository(name: str) -> tuple[str, str | None]:
    """Return a model's name on the hub, and its commit if that is fixed."""
    repository, _, commit = name.partition("@")
    return repository, commit or REVISIONS.get(repository)


def pinned(name: str, models: Path | None) -> str:
    """Return a hub model's name as NAME@COMMIT, which stands for its content.

    A model that is in `models` already keeps its commit, whatever the hub has by now.
    """
    repository, commit = _repository(name)
    fetched = sorted(models.glob(f"{repository}@*")) if models and not commit else []
    if len(fetched) == 1:
        commit = fetched[0].name.partition("@")[2]
    # Hugging Face's cache keeps a file in a folder that has its commit's name.
    return f"{repository}@{commit or _download(name, CONFIG_FILE).parent.name}"


def _download(name: str, file: str) -> Path:
    """Return a model's file in Hugging Face's own cache, downloading it if it is not there."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    name, revision = _repository(name)
    absent = NoSuchFile(f"{name}: this model has no {file}. Name one that has this file.")
    try:
        cached = try_to_load_from_cache(name, file, revision=revision)
        if cached is None:
            cached = hf_hub_download(name, file, revision=revision)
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
        raise absent from None
    except Exception as error:  # huggingface_hub's errors and its HTTP client's share no base.
        # A mirror may answer 404 without the header from which the client knows what is missing.
        response = getattr(error.__cause__ or error, "response", None)
        if getattr(response, "status_code", None) == 404 and file != CONFIG_FILE:
            raise absent from None
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = (
            f"cannot get {file} from Hugging Face ({reason}). Check the name and the network. "
            "If the model is gated or private, log in with `hf auth login`"
        )
    else:
        if isinstance(cached, str):
            return Path(cached)
        raise absent  # The client's cache remembers that the file does not exist.
    raise InputError(f"{name}: {problem}. You can also give the path of a folder that holds it.")


def locate(name: str, file: str, models: Path | None = None) -> Path:
    """Return a model's file: from `models` if it is there, else from a user's folder or the hub."""
    if models and (models / name / file).is_file():
        return models / name / file
    folder = _user_folder(name, models)
    if folder:
        if not (folder / file).is_file():
            raise NoSuchFile(f"{folder}: has no {file}. Save the whole model there.")
        return folder / file
    return _download(name, file)


def network_folder(name: str, models: Path | None = None) -> Path:
    """Return the folder with a network's config and weights, downloading them if need be."""
    config = locate(name, CONFIG_FILE, models)
    locate(name, WEIGHTS_FILE, models)
    return config.parent


def read_config(folder: Path, file: str = CONFIG_FILE) -> dict[str, Any]:
    """Return the content of config.json, or of another JSON file, in a model's folder."""
    path = folder / file
    return parse_json(read_text(path, "utf-8"), str(path))


def _processor_file(name: str, models: Path | None) -> Path | None:
    """Return the file with a model's image processor. A whole processor's goes before its own."""
    for file in (PROCESSOR_FILE, _WHOLE_PROCESSOR_FILE):
        with suppress(NoSuchFile):
            path = locate(name, file, models)
            whole = path.with_name(_WHOLE_PROCESSOR_FILE)
            parts = read_config(whole.parent, whole.name) if whole.is_file() else {}
            return whole if "image_processor" in parts else path
    return None


def read_processor(name: str, models: Path | None = None) -> dict[str, Any]:
    """Return a transformers model's settings for preprocessing images, or {} if it has none."""
    path = _processor_file(name, models)
    content = read_config(path.parent, path.name) if path else {}
    return content.get("image_processor", content)


def _convert_weights(name: str, models: Path, destination: Path) -> None:
    """Write sharded or pickled weights as one safetensors file. No pickled code runs."""
    try:
        index = json.loads(read_text(locate(name, _SHARD_INDEX_FILE, models), "utf-8"))
        shards = sorted(set(index["weight_map"].values()))
        paths = [locate(name, shard, models) for shard in shards]
    except NoSuchFile:
        paths = [locate(name, _PICKLED_FILE, models)]
    from maskmill.core.tensors import join_as_safetensors

    join_as_safetensors(paths, destination)


def _convert_tokenizer(name: str, models: Path | None) -> str:
    """Return the text of a tokenizer.json for a model that ships only its vocabulary."""
    folder = _user_folder(name, models)
    if not folder:
        # If there is no such model, this fails before the slow import of transformers.
        locate(name, CONFIG_FILE, models)
    from transformers import AutoTokenizer

    repository, revision = _repository(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder or repository, revision=revision)
    except Exception as error:  # Each class of tokenizer raises errors of its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name}: it has no {TOKENIZER_FILE}, and none can be made ({reason})."
        ) from None
    definition = definition_of(tokenizer)
    if not definition:
        raise InputError(f"{name}: it has no {TOKENIZER_FILE}. Name a model with a fast tokenizer.")
    return definition


def _usable(name: str, file: str, models: Path | None) -> Path:
    """Return a model's file as `locate` does, but for a tokenizer that must be converted."""
    path = locate(name, file, models)
    config = {}
    if file == TOKENIZER_FILE and not (models and path.is_relative_to(models)):
        with suppress(NoSuchFile):
            config = read_config(locate(name, CONFIG_FILE, models).parent)
    if config.get("model_type") == "siglip":  # Its file keeps punctuation that its class removes.
        raise NoSuchFile(f"{name}: its {file} is not the tokenizer that transformers uses.")
    return path


def _copy_to_cache(name: str, file: str, models: Path) -> None:
    """Copy a model's file into `models`, unless a complete copy is there.

    If the model has its weights or its tokenizer only in another format, they are converted.
    """
    destination = models / name / file
    if destination.is_file() and not is_cut(destination):
        return
    destination.unlink(missing_ok=True)
    with atomic(destination) as partial:
        try:
            shutil.copyfile(_usable(name, file, models), partial)
        except NoSuchFile as missing:
            try:
                if file == WEIGHTS_FILE:
                    _convert_weights(name, models, partial)
                elif file == TOKENIZER_FILE:
                    partial.write_text(_convert_tokenizer(name, models), "utf-8")
                else:
                    raise
            except NoSuchFile:
                raise missing from None
        write_record(
            destination, partial, f"Hugging Face: {'@'.join(filter(None, _repository(name)))}"
        )


def _takes_pixels(config: dict[str, Any]) -> bool:
    """Return whether a model may have an image processor. timm's and text models have none."""
    is_text_model = "vocab_size" in config and not {"image_size", "vision_config"} & config.keys()
    return "architecture" not in config and not is_text_model


def fetch(name: str, file: str, models: Path) -> None:
    """Copy a model's file into `models`. The config brings the image processor's file, if any."""
    sees = file == CONFIG_FILE and _takes_pixels(read_config(locate(name, file, models).parent))
    if sees and (processor := _processor_file(name, models)):
        _copy_to_cache(name, processor.name, models)
    _copy_to_cache(name, file, models)


def load_tokenizer(name: str, models: Path | None = None) -> TextTokenizer:
    """Return a model's tokenizer. The name "scenes" gives the one for the generated scenes."""
    if name == "scenes":
        return TextTokenizer.from_pieces(scene_language.PIECES)
    try:
        path = _usable(name, TOKENIZER_FILE, models)
    except NoSuchFile:
        return TextTokenizer(_convert_tokenizer(name, models), name)
    return TextTokenizer(read_text(path, "utf-8"), str(path))
