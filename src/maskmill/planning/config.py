"""Snakemake's config: where and on what a study runs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskmill.data.fetch.locations import check_mirrors
from maskmill.errors import InputError, suggest, warn
from maskmill.planning.paths import Paths
from maskmill.study.loading import load_site
from maskmill.study.site import Site

_PATH_KEYS = ("study", "data", "results", "cache", "img2dataset", "site")
_CONFIG_KEYS = (*_PATH_KEYS, "mirrors", "slurm", "retrain")
_USUAL_SITE = "slurm/site.yaml"


@dataclass(frozen=True)
class WorkflowConfig:
    paths: Paths
    site: Site = field(default_factory=Site)
    site_file: str = "the site file"
    mirrors: Any = None
    on_slurm: bool = False
    may_retrain: bool = False


def as_typed(config: Mapping[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
    """Snakemake parses each --config value, and so would take the folder 007 for the number 7."""
    pairs = (word.removeprefix("--config=").partition("=") for word in arguments)
    typed = {key: value for key, _, value in pairs if key in _PATH_KEYS and key in config}
    return {**config, **{k: v for k, v in typed.items() if v[:1] not in ("", "'", '"')}}


def check_path(path: object, where: str) -> None:
    if found := re.search(r"[{}]|<[a-z][a-z0-9_]*>", str(path)):
        raise InputError(f"{where}: Snakemake cannot use a path with {found[0]} in it. Rename it.")


def read_config(config: Mapping[str, Any]) -> WorkflowConfig:
    for key, value in config.items():
        if key not in _CONFIG_KEYS:
            raise InputError(f"--config {key}: unknown key. {suggest(key, _CONFIG_KEYS)}")
        if key in _PATH_KEYS:
            check_path(value, f"--config {key}")
            if isinstance(value, int | float):
                warn(f"the config's {key} is read as the number {value}. Put it in quotes.")
    site_file = Path(str(config.get("site") or _USUAL_SITE)).expanduser()
    usual = site_file == Path(_USUAL_SITE)
    site = (
        load_site(site_file) if config.get("site") and (site_file.exists() or not usual) else Site()
    )
    given = {key: config.get(key) or getattr(site, key) for key in ("data", "results", "cache")}
    for key, folder in given.items():
        check_path(folder, f"{site_file}: {key}")
    paths = Paths.of(**{key: str(folder) for key, folder in given.items() if folder})
    mirrors = check_mirrors(site.mirrors) | check_mirrors(config.get("mirrors"))
    if (retrain := str(config.get("retrain", False)).lower()) not in ("true", "false"):
        raise InputError(f"--config retrain={config['retrain']}: write true or false.")
    on_slurm = bool(config.get("slurm"))
    return WorkflowConfig(paths, site, str(site_file), mirrors, on_slurm, retrain == "true")
