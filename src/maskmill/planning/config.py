"""Reading Snakemake's config, which says where a study's files go and where it runs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, suggest, warn
from maskmill.data.fetch.locations import check_mirrors
from maskmill.study.loading import load_site
from maskmill.study.recipes.paths import Paths
from maskmill.study.site import Site

_PATH_KEYS = ("study", "data", "results", "cache", "img2dataset", "site")
_CONFIG_KEYS = (*_PATH_KEYS, "mirrors", "slurm")
_DEFAULT_SITE_FILE = "slurm/site.yaml"


@dataclass(frozen=True)
class WorkflowConfig:
    """Snakemake's config and the site file, merged and checked."""

    paths: Paths
    site: Site = field(default_factory=Site)
    site_file: str = "the site file"
    mirrors: Any = None
    on_slurm: bool = False
    study_file: Path = Path()
    shipped_dir: Path = Path()  # the folder in which `extends` finds a study by its name


def as_typed(config: Mapping[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
    """Return `config` with its paths exactly as the command line's `arguments` spell them.

    Snakemake parses each --config value, and so would take the folder 007 for the number 7.
    """
    pairs = (word.removeprefix("--config=").partition("=") for word in arguments)
    typed = {key: value for key, _, value in pairs if key in _PATH_KEYS and key in config}
    unquoted = {key: value for key, value in typed.items() if value[:1] not in ("", "'", '"')}
    return {**config, **unquoted}


def check_path(path: object, where: str) -> None:
    """Refuse a path in which Snakemake would see a wildcard or a path variable."""
    if found := re.search(r"[{}]|<[a-z][a-z0-9_]*>", str(path)):
        raise InputError(f"{where}: Snakemake cannot use a path with {found[0]} in it. Rename it.")


def read_config(config: Mapping[str, Any]) -> WorkflowConfig:
    """Check Snakemake's config, and fill in what it leaves out from the site file."""
    for key, value in config.items():
        if key not in _CONFIG_KEYS:
            raise InputError(f"--config {key}: unknown key. {suggest(key, _CONFIG_KEYS)}")
        if key in _PATH_KEYS:
            check_path(value, f"--config {key}")
            if isinstance(value, int | float):
                warn(f"the config's {key} is read as the number {value}. Put it in quotes.")
    site_file = Path(str(config.get("site") or _DEFAULT_SITE_FILE)).expanduser()
    # The default site file may be absent. Any other file that the user names must exist.
    is_default = site_file == Path(_DEFAULT_SITE_FILE)
    if config.get("site") and (site_file.exists() or not is_default):
        site = load_site(site_file)
    else:
        site = Site()
    given = {key: config.get(key) or getattr(site, key) for key in ("data", "results", "cache")}
    for key, folder in given.items():
        check_path(folder, f"{site_file}: {key}")
    paths = Paths.of(**{key: str(folder) for key, folder in given.items() if folder})
    mirrors = check_mirrors(site.mirrors) | check_mirrors(config.get("mirrors"))
    return WorkflowConfig(paths, site, str(site_file), mirrors, bool(config.get("slurm")))
