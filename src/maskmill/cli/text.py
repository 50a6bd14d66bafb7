"""Commands that work on a file of captions."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from maskmill.cli.options import Json
from maskmill.errors import InputError
from maskmill.settings import PmiSettings, TextSettings

app = typer.Typer()
Captions = Annotated[Path, Argument(help="A text file with one caption per line, or - for stdin.")]
_STYLES = {"masked": "bold white on red", "replaced": "black on yellow", "kept": "black on green"}


def _coloured(caption: dict[str, Any]) -> Text:
    """Brackets mark the selection as well, for terminals without colour and for pipes."""
    words = []
    for token, selected, seen in zip(
        *(caption[k] for k in ("tokens", "selected", "corrupted")), strict=True
    ):
        if not selected:
            words.append(Text(token))
        elif seen == "[MASK]":
            words.append(Text(f"[{token}]", _STYLES["masked"]))
        elif seen == token:
            words.append(Text(f"[={token}]", _STYLES["kept"]))
        else:
            words.append(Text(f"[{token}>{seen}]", _STYLES["replaced"]))
    return Text(" ").join(words)


@app.command()
def mask(
    captions: Captions,
    strategy: Annotated[
        str, Option(help="uniform, whole_word, noun_verb, span, pmi or module:function.")
    ] = "uniform",
    rate: Annotated[float, Option(help="From 0 to 1.")] = 0.15,
    matched: Annotated[bool, Option("--matched", help="Use the rate-matched form.")] = False,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = 0,
    pmi: Annotated[Path | None, Option(help="A table from `maskmill pmi`.")] = None,
    tokenizer: Annotated[
        str, Option(help="A Hugging Face name, or scenes.")
    ] = TextSettings.tokenizer,
    as_json: Json = False,
) -> None:
    """Show which tokens of each caption a strategy selects, and what the model sees there."""
    from maskmill.data.text.preview import mask_file

    result = mask_file(captions, strategy, rate, matched, seed, pmi, tokenizer)
    if as_json:
        print(json.dumps(result))
        return
    console = Console(soft_wrap=True, highlight=False)
    for caption in result["captions"]:
        console.print(_coloured(caption))
    legend = zip(("[masked]", "[replaced>by]", "[=kept]"), _STYLES.values(), strict=True)
    console.print("\n", Text(" ").join(Text(*entry) for entry in legend), sep="")
    console.print(
        f"Nominal rate {rate:.1%}, realised {result['realised_rate']:.1%}. "
        f"Nothing is selected in {result['empty_share']:.1%} of the captions."
    )


@app.command()
def edit(
    captions: Captions,
    rate: Annotated[float, Option(help="Each word's chance, from 0 to 1.")] = 0.15,
    function_words: Annotated[bool, Option(help="Edit articles and prepositions too.")] = True,
    synonyms: Annotated[bool, Option(help="Let a word become its synonym.")] = True,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = 0,
    editor: Annotated[str, Option(help="A BERT on Hugging Face.")] = TextSettings.tokenizer,
    as_json: Json = False,
) -> None:
    """Show the wrong words that ViLEM would be given, and how many are synonyms."""
    from maskmill.data.edits.build import edit_file
    from maskmill.masking.editing import Editing

    result = edit_file(captions, Editing(rate, function_words, synonyms), seed, editor)
    if as_json:
        print(json.dumps(result))
        return
    console = Console(soft_wrap=True, highlight=False)
    for caption in result["captions"]:
        console.print(_coloured(caption))
    console.print(
        f"\n{result['edits']} edits, in {result['realised_rate']:.1%} of the tokens. "
        f"{result['synonym_rate']:.1%} of them are synonyms by WordNet."
    )


@app.command()
def pmi(
    captions: Captions,
    out: Annotated[Path, Option(help="Where to write the table (an Arrow file).")],
    score: Annotated[Literal["paper", "levine"], Option()] = "paper",
    min_count: Annotated[
        int, Option(min=0, help="Keep n-grams seen at least this often.")
    ] = PmiSettings.min_count,
    keep_fraction: Annotated[
        float, Option(help="Keep this share of each length, best first.")
    ] = PmiSettings.keep_fraction,
    as_json: Json = False,
) -> None:
    """Build a table of the collocations in a text file, for the pmi strategy."""
    from maskmill.data.text.build_pmi import build_file_table

    if not 0 < keep_fraction <= 1:
        raise InputError(
            f"--keep-fraction {keep_fraction:g}: give a share above 0 and up to 1, as 0.5."
        )
    result = build_file_table(captions, out, PmiSettings(score, min_count, keep_fraction))
    if as_json:
        print(json.dumps(result))
        return
    table = Table("n-gram", "count", "score", box=None)
    for row in result["top"]:
        table.add_row(Text(row["ngram"]), str(row["count"]), f"{row['score']:.3f}")
    Console().print(table)
    print(
        f"Wrote {sum(result['ngrams'].values())} n-grams to {out}. They cover "
        f"{result['coverage']:.1%} of the words in {result['captions']} captions."
    )
