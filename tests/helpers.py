"""Small stores, models and command lines for the tests."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from maskmill.cli import main
from maskmill.core.files import write_json
from maskmill.core.settings import ImageSettings, ModelSettings, TextSettings
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.fetch.locations import locate
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Reading
from maskmill.data.store.accounts import Tolerance
from maskmill.data.store.finishing import finish
from maskmill.data.store.index import Index, write_index
from maskmill.data.store.parts import PartWriter, PrepareJob
from maskmill.data.store.reading import Store
from maskmill.data.text.tags import load_tagger
from maskmill.study.notebooks import SHIPPED

ROOT = Path(__file__).resolve().parent.parent
STUDIES = ROOT / "config/studies"
SHARED = Path(os.environ.get("MASKMILL_TEST_DATA", ROOT.parent / "shared/data"))
SCENE_IMAGES = ImageSettings(32, 16)
TINY = ModelSettings(width=16, layers=2, heads=2, mlp_ratio=2, dropout=0.0, init_std=0.2)

# A study of seconds.
TINY_STUDY = """\
extends: demo
title: "A <b>tiny</b> study & 100% $x$"
datasets:
  scenes: {sizes: {train: 40, dev: 10, test: 12}}
  questions: {sizes: {train: 40, dev: 10, test: 12}}
  pairs: {sizes: {train: 40, dev: 10, test: 12}}
model: {width: 16, heads: 2}
vilem:
  image: {width: 16, heads: 2}
  text: {width: 16, heads: 2}
  queue: 12
  pretrain: {steps: 4, batch_size: 8}
pmi: {min_count: 3}
pretrain: {steps: 4, batch_size: 8}
tasks:
  retrieval: {steps: 3, batch_size: 4, vilem: {steps: 3, batch_size: 4}}
  questions: {steps: 3, batch_size: 4, min_answer_count: 1}
  pairs: {steps: 3, batch_size: 4}
grid: {strategies: [pmi], rates: [0.15], finetune_seeds: [0, 1], shuffled_control: false}
"""
RETRIEVAL_ONLY = "tasks: {pairs: null, questions: null}\n"
# Each notebook takes seconds, so most tests keep two.
FEW_NOTEBOOKS = f"notebooks: {json.dumps(dict.fromkeys(SHIPPED.keys() - {'rates', 'cost'}))}\n"


def write_study(folder, extra="", name="study"):
    """The tiny study, with `extra` laid over it."""
    (folder / "tiny.yaml").write_text(TINY_STUDY + FEW_NOTEBOOKS)
    parent = "" if extra.startswith("extends:") else "extends: tiny\n"
    (folder / f"{name}.yaml").write_text(f"{parent}{extra}\n")
    return folder / f"{name}.yaml"


def inherited(folder, text):
    """Return a study's text that inherits `text`, whose keys then need not have an effect."""
    return f"extends: {write_study(folder, text, 'inherited').stem}"


def build_store(folder, name, data=None, sizes=None, paths=None, **options):
    """A store of a published source in `data`, or of a user's `paths`."""
    source = SOURCES[name]
    paths = paths or {role: locate(data, name, f, {}).path for role, f in source.files.items()}
    reading = Reading(paths, source.sizes | (sizes or {}), **options)
    job = PrepareJob(
        folder, source, reading, load_tokenizer("scenes"), lambda: load_tagger("scenes"), 32
    )
    write_index(folder / "index.sqlite", source, reading)
    writer = PartWriter(job, index := Index(folder / "index.sqlite"))
    for part in writer.parts:
        writer.write(*part)
    write_json(
        folder / "store.json", "store", finish(job, index, Tolerance(1, 1)) | {"coverage": None}
    )
    return Store(folder)


def column(store, name, *splits):
    return store.values(name, store.rows(splits))


def tiny_model(heads, settings=TINY, images=SCENE_IMAGES, seed=0):
    from maskmill.models.vilt.model import Vilt, ViltBlueprint

    text = TextSettings("scenes", "scenes", 32)
    size = load_tokenizer("scenes").size
    return Vilt(ViltBlueprint(settings, images, text, size, 3 * images.patch**2, heads)).initialise(
        seed
    )


def noise_image(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def maskmill(*arguments):
    """The command, run in this process."""
    out = io.StringIO()
    err = io.StringIO()
    with (
        patch("sys.argv", ["maskmill", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code or 0, out.getvalue(), err.getvalue())


class Workspace:
    """A workspace as `maskmill init` makes it, in which Snakemake runs as a user would run it."""

    def __init__(self, folder, made=False):
        self.folder = folder
        for name in () if made else ("profiles", "config", "notebooks", "envs", "slurm"):
            shutil.copytree(ROOT / name, folder / name)
        if not made:
            shutil.copy(ROOT / "Snakefile", folder)

    def snakemake(self, *arguments, check=True, env=None, cores=2, **config):
        typed = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in config.items()}
        settings = ["--config", *(f"{key}={value}" for key, value in typed.items())]
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "snakemake",
                *map(str, arguments),
                f"--cores={cores}",
                *settings,
            ],
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert not check or done.returncode == 0, done.stdout
        return done

    def jobs(self, *arguments, **config):
        """The rules that run, sorted, once per job."""
        printed = self.snakemake(*arguments, "--printshellcmds", **config).stdout
        return sorted(re.findall(r"^(?:local)?rule (?!all:)(\w+):$", printed, re.MULTILINE))
