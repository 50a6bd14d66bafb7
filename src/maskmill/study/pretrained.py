"""The keys of a study that name a pretrained model, and the keys that follow from that model."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError
from maskmill.core.files import read_json, write_json
from maskmill.data.fetch import hub
from maskmill.models.configs import SHAPE_KEYS, checkpoint_keys, shape_of
from maskmill.study.problems import Place, Problems
from maskmill.study.schema import Study
from maskmill.study.variants import CHECKPOINT, flattened, nested

# The keys whose model decides the shape of its section, each with the key of its patch size.
_ENCODERS = {
    "model.init": "images.patch",
    "model.text_init": None,
    "vilem.image.init": "vilem.image.patch",
    "vilem.text.init": None,
}
_KEYS = (CHECKPOINT, *_ENCODERS, "text.tokenizer", "editor", "images.backbone.name")
_DECIDED_FILE = "study-keys.json"  # in an archive, in place of a model's own files
# What a checkpoint's folder must hold, each with a pattern for the names of its files.
_PARTS = {"weights": r"\.(safetensors|bin)$", "tokenizer": r"^(tokenizer\.json|vocab\.)|\.model$"}
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?(@[0-9a-f]{40})?")


def _entries(values: dict[str, Any]) -> Iterator[tuple[str, Place, Any, str | int]]:
    """Yield each model's key and place in one file's values, and its container and index there."""
    variants = values.get("variants")
    grid = values.get("grid")
    roots: dict[Place, Any] = {(): values}
    if isinstance(variants, dict):
        roots |= {("variants", name): change for name, change in variants.items()}
    tune = values.get("tune")
    listings: dict[Place, Any] = {
        ("grid", "sweep"): grid.get("sweep") if isinstance(grid, dict) else None,
        ("tune", "over"): tune.get("over") if isinstance(tune, dict) else None,
    }
    for key in _KEYS:
        *sections, last = key.split(".")
        for start, node in roots.items():
            for section in sections:
                node = node.get(section) if isinstance(node, dict) else None
            if isinstance(node, dict) and last in node:
                yield key, (*start, *sections, last), node, last
        for start, listed in listings.items():
            if isinstance(listed, dict) and isinstance(listed.get(key), list):
                for n in range(len(listed[key])):
                    yield key, (*start, key, n), listed[key], n
    baselines = grid.get("baselines") if isinstance(grid, dict) else None
    for name in baselines if isinstance(baselines, dict) else ():
        yield CHECKPOINT, ("grid", "baselines", name), baselines, name


@dataclass
class Pretrained:
    """The pretrained models that a study's files name."""

    models: Path | None  # the cache's folder of models
    folders: dict[str, str] = field(default_factory=dict)  # the user's, by their names
    without_mask: set[str] = field(default_factory=set)  # the tokenizers with no mask token
    # By a key and the model that it names: the values of the other keys that this model decides.
    _decided: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)

    def read(self, values: dict[str, Any], beside: Path, is_shipped: bool) -> Problems:
        """Look up the models in one file's `values`, and put their full names there."""
        for key, place, container, index in _entries(values):
            given = container[index]
            if not isinstance(given, str) or given == "scenes":
                continue
            try:
                name = self._name(given, beside)
                saved = self.models / name / _DECIDED_FILE if self.models else None
                if saved and saved.is_file() and key in (by_key := read_json(saved, "manifest")):
                    self._decided[key, name] = by_key[key]
                elif key == CHECKPOINT:
                    name = name if name in self.folders else hub.pinned(name, self.models)
                    self._decided[key, name] = self._checkpoint_keys(name, place)
                elif key in _ENCODERS and (key, name) not in self._decided:
                    # A shipped study states its shapes, so that planning it needs no network.
                    stated = container if is_shipped and isinstance(container, dict) else None
                    self._decided[key, name] = self._encoder_keys(key, name, stated)
                elif key == "text.tokenizer" and not is_shipped:
                    self._look_for_mask_token(name)
                container[index] = name
            except InputError as error:
                yield place, str(error)

    def save(self, models: Path) -> None:
        """Write what each model decides, so that an archive is planned without the models."""
        for name in {name for _, name in self._decided}:
            by_key = {key: keys for (key, of), keys in self._decided.items() if of == name}
            write_json(models / name / _DECIDED_FILE, "manifest", by_key)

    def _name(self, given: str, beside: Path) -> str:
        """Name a folder by its content. A name that the cache has stays a Hugging Face name."""
        is_hub_name = bool(_HUB_NAME.fullmatch(given))
        if is_hub_name and self.models and (self.models / given).is_dir():
            return given
        path = Path(given.replace("\\", "/")).expanduser()
        folder = next((each for each in (beside / path, path) if given and each.is_dir()), None)
        if not (folder or is_hub_name):
            raise InputError(
                f"{given!r} is neither a folder nor a Hugging Face name. Check the path, or "
                "write the name as owner/model."
            )
        if not folder or (is_hub_name and not hub.holds_model(folder)):
            return given
        name = hub.name_of_folder(folder)
        self.folders[name] = str(folder.absolute())
        return name

    def _folder_with(self, name: str, file: str) -> Path:
        """Return a folder with this file of a model, which may take a download."""
        if name in self.folders:
            return hub.locate(self.folders[name], file).parent
        return hub.locate(name, file, self.models).parent

    def _look_for_mask_token(self, name: str) -> None:
        with suppress(InputError):  # Preparing the data says what is wrong with it.
            where = (self.folders[name], None) if name in self.folders else (name, self.models)
            if hub.load_tokenizer(*where).mask_id is None:
                self.without_mask.add(name)

    def _encoder_keys(self, key: str, name: str, stated: dict[str, Any] | None) -> dict[str, Any]:
        config = {}
        if stated is None:
            # Finished runs can be analysed without it. A run that needs it fails with the reason.
            with suppress(InputError):
                config = hub.read_config(self._folder_with(name, hub.CONFIG_FILE))
        shape = shape_of(config) | {k: v for k, v in (stated or {}).items() if k in SHAPE_KEYS}
        keys = {f"{key.rpartition('.')[0]}.{part}": value for part, value in shape.items()}
        patch = _ENCODERS[key]
        return keys | {patch: config["patch_size"]} if patch and "patch_size" in config else keys

    def _checkpoint_keys(self, name: str, place: Place) -> dict[str, Any]:
        config = hub.read_config(self._folder_with(name, hub.CONFIG_FILE))
        folder = self.folders.get(name)
        processor = hub.read_processor(folder) if folder else hub.read_processor(name, self.models)
        keys = checkpoint_keys(name, config, processor)
        classes = config.get("architectures") or ()
        scores_pairs = keys["family"] != "vilt" or "ViltForImageAndTextRetrieval" in classes
        if place[1] == "baselines" and not scores_pairs:
            raise InputError(
                "this ViLT has no head that scores a pair, so it cannot be scored as it is. Name "
                "one for retrieval, or train it with model.checkpoint."
            )
        for part, pattern in _PARTS.items() if name in self.folders else ():
            if not any(
                re.search(pattern, path.name) for path in Path(self.folders[name]).iterdir()
            ):
                fix = "Call `save_pretrained` on the model, and on its processor too"
                raise InputError(f"{self.folders[name]} has no {part}. {fix}.")
        return keys

    def _named(self, values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each key among the dotted `values` that names a model, with what that decides."""
        for (key, name), decided in self._decided.items():
            if values.get(key) == name and (key == CHECKPOINT or not values.get(CHECKPOINT)):
                yield key, decided

    def implied(self, change: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the changes that go before `change`, as the models that it names decide them."""
        named = self._named(dict(flattened(change)))
        return [nested(key, value) for _, keys in named for key, value in keys.items()]

    def problems(self, study: Study) -> Problems:
        """Yield each key that the study sets against the model that decides it."""
        values = dict(flattened(study.model_dump(mode="json")))
        for key, decided in self._named(values):
            for other, value in decided.items():
                if values.get(other, ...) != value:
                    message = f"{key} makes this {'null' if value is None else value}. Remove it."
                    yield tuple(other.split(".")), message
