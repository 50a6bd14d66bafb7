"""Preparing one data set: images checked, text tokenized and tagged."""

from pathlib import Path

from maskmill.data.hub import load_tokenizer
from maskmill.data.sources.base import Reading
from maskmill.data.store_writer import write_store
from maskmill.data.tags import load_tagger
from maskmill.errors import InputError
from maskmill.files import lease
from maskmill.study.places import Places
from maskmill.study.preflight import file_sizes, missing_files, unofficial_files
from maskmill.study.recipes import StoreRecipe, read_spec


def build_store(folder: Path, places: Places) -> None:
    recipe = read_spec(folder, StoreRecipe)
    if missing := missing_files(recipe, places, downloadable=False):
        raise InputError(missing)
    tagger = load_tagger(recipe.text.tagger) if recipe.tagged else None
    tokenizer = load_tokenizer(recipe.text.tokenizer, places.models)
    reading = Reading(places.source_files(recipe), recipe.dataset.sizes)
    origin = {
        "files": file_sizes(recipe, places),
        "unofficial_files": [path.name for path in unofficial_files(recipe, places)],
    }
    with lease(folder):
        facts = write_store(
            folder, recipe.source, reading, tokenizer, tagger, recipe.text.max_tokens, origin
        )
    print(f"{recipe.label}: {facts['images']} images; texts by split: {facts['texts']}")
    for reason, count in facts["skipped"].items():
        print(f"Left out: {count} {reason}")
