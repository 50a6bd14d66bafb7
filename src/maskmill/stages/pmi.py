"""Building a PMI table: for a study from its stores, or from any text file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.data.pmi_files import TABLE_FILE, store_words, survey, write_groups, write_table
from maskmill.data.store import Store
from maskmill.data.text import WordPieces
from maskmill.errors import InputError
from maskmill.files import lease, read_captions, warn
from maskmill.masking.grouping import Grouper
from maskmill.masking.pmi import LENGTHS, build_table
from maskmill.settings import PmiSettings, plain
from maskmill.study.places import Places
from maskmill.study.recipes import PmiRecipe, read_spec

_TOP = 20


def build_study_table(folder: Path, places: Places) -> None:
    recipe = read_spec(folder, PmiRecipe)
    stores = [Store(places.folder(store)) for store in recipe.stores]

    def training_captions() -> Iterator[list[str]]:
        for store, declared in zip(stores, recipe.stores, strict=True):
            yield from store_words(store, declared.source.train_splits)

    with lease(folder):
        table = build_table(training_captions(), recipe.settings)
        grouper = Grouper(table)
        for store in stores:
            write_groups(folder, store, grouper)
        facts = survey(grouper, training_captions()) | {
            "settings": plain(recipe.settings),
            "tokenizer": recipe.stores[0].text.tokenizer,
            "caveat": table.caveat(),
        }
        write_table(folder / TABLE_FILE, table, **facts)
    print(f"The table's n-grams cover {facts['coverage']:.1%} of the words.")
    if facts["caveat"]:
        warn(facts["caveat"])


def build_file_table(path: Path, out: Path, settings: PmiSettings) -> dict[str, Any]:
    if out.is_dir() or (out.exists() and path.exists() and out.samefile(path)):
        raise InputError(f"--out {out}: this is a folder, or the captions. Name a new file.")
    # Cutting text into words needs no vocabulary, so nothing is downloaded.
    captions = list(map(WordPieces.from_pieces(()).words, read_captions(path)))
    table = build_table(captions, settings)
    facts = survey(Grouper(table), captions) | {
        "settings": plain(settings),
        "tokenizer": "BERT's uncased word splitter",
        "caveat": table.caveat(),
    }
    write_table(out, table, **facts)
    if facts["caveat"]:
        warn(facts["caveat"])
    top = [
        {"ngram": ngram, "length": length, "count": int(count), "score": float(score)}
        for length, kept in table.ngrams.items()
        for ngram, count, score in zip(
            table.spell(length, _TOP), kept.counts, kept.scores, strict=False
        )
    ]
    sizes = {str(length): len(table.ngrams[length].counts) for length in LENGTHS}
    return {"coverage": facts["coverage"], "captions": len(captions), "ngrams": sizes, "top": top}
