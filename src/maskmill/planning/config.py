"""Snakemake's config: where and on what a study runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskmill.data.fetch.locations import check_mirrors
from maskmill.errors import InputError, suggest
from maskmill.planning.paths import Paths
from maskmill.study.loading import load_site
from maskmill.study.site import Site

_CONFIG_KEYS = ("study", "data", "results", "cache", "mirrors", "img2dataset", "site", "slurm")

_USUAL_SITE = "slurm/site.yaml"


@dataclass(frozen=True)
class WorkflowConfig:
    paths: Paths
    site: Site = field(default_factory=Site)
    site_file: str = "the site file"
    mirrors: Any = None
    on_slurm: bool = False


def read_config(config: Mapping[str, Any]) -> WorkflowConfig:
    for key, value in config.items():
        if key not in _CONFIG_KEYS:
            raise InputError(f"--config {key}: unknown key. {suggest(key, _CONFIG_KEYS)}")
        if key != "mirrors" and re.search("[{}]", str(value)):
            raise InputError(f"--config {key}: Snakemake cannot use a path with braces in it.")
    site_file = Path(str(config.get("site") or _USUAL_SITE)).expanduser()
    usual = site_file == Path(_USUAL_SITE)
    site = (
        load_site(site_file) if config.get("site") and (site_file.exists() or not usual) else Site()
    )
    given = {key: config.get(key) or getattr(site, key) for key in ("data", "results", "cache")}
    paths = Paths.of(**{key: str(folder) for key, folder in given.items() if folder})
    mirrors = check_mirrors(site.mirrors) | check_mirrors(config.get("mirrors"))
    return WorkflowConfig(paths, site, str(site_file), mirrors, bool(config.get("slurm")))
