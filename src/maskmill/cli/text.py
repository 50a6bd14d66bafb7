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
from maskmill.core.errors import InputError, warn
from maskmill.core.settings import PmiSettings, TextSettings

app = typer.Typer()
Captions = Annotated[Path, Argument(help="A text file with one caption per line, or - for stdin.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The seed of the random choices.")]
_STYLES = {"masked": "bold white on red", "replaced": "black on yellow", "kept": "black on green"}


def _coloured(caption: dict[str, Any]) -> Text:
    """Return a caption's tokens, with the selected ones in colour.

    They are in brackets too, for pipes and for terminals without colour.
    """
    words = []
    for token, selected, corrupted in zip(
        caption["tokens"], caption["selected"], caption["corrupted"], strict=True
    ):
        if not selected:
            words.append(Text(token))
        elif corrupted == "[MASK]":
            words.append(Text(f"[{token}]", _STYLES["masked"]))
        elif corrupted == token:
            words.append(Text(f"[={token}]", _STYLES["kept"]))
        else:
            words.append(Text(f"[{token}>{corrupted}]", _STYLES["replaced"]))
    return Text(" ").join(words)


@app.command()
def mask(
    captions: Captions,
    strategy: Annotated[
        str,
        Option(
            help="The masking strategy: uniform, whole_word, noun_verb, span, pmi, or your own as "
            "module:function."
        ),
    ] = "uniform",
    rate: Annotated[float, Option(help="The masking rate, from 0 to 1.")] = 0.15,
    matched: Annotated[
        bool,
        Option(
            "--matched", help="Use the form of the strategy whose realised rate matches --rate."
        ),
    ] = False,
    seed: Seed = 0,
    pmi: Annotated[
        Path | None, Option(help="For the pmi strategy, a table that `maskmill pmi` wrote.")
    ] = None,
    tokenizer: Annotated[
        str, Option(help="The name of a Hugging Face tokenizer, or scenes for the built-in one.")
    ] = TextSettings.tokenizer,
    tagger: Annotated[
        str, Option(help="The spaCy model that gives the word classes.")
    ] = TextSettings.tagger,
    as_json: Json = False,
) -> None:
    """Show which tokens of each caption a strategy selects, and what the model sees there."""
    from maskmill.data.text.preview import mask_file
    from maskmill.masking.strategies import STRATEGIES

    result = mask_file(captions, strategy, rate, matched, seed, pmi, tokenizer, tagger)
    if strategy in STRATEGIES and STRATEGIES[strategy].overshoots and not matched:
        warn(
            f"this form of {strategy} overshoots the rate. A study trains the --matched form, "
            "unless it sets pretrain.literal_rates."
        )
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
    rate: Annotated[
        float, Option(help="The probability that a word is edited, from 0 to 1.")
    ] = 0.15,
    function_words: Annotated[bool, Option(help="Edit articles and prepositions too.")] = True,
    synonyms: Annotated[bool, Option(help="Allow a word to be replaced by a synonym.")] = True,
    seed: Seed = 0,
    editor: Annotated[
        str, Option(help="The Hugging Face name of the BERT that proposes the replacements.")
    ] = TextSettings.tokenizer,
    as_json: Json = False,
) -> None:
    """Show the wrong words that ViLEM would be given, and how many are synonyms."""
    from maskmill.data.text.preview import edit_file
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
    score: Annotated[
        Literal["paper", "levine"],
        Option(
            help="How an n-gram is scored. paper divides its probability by that of its least "
            "probable segmentation, and levine by that of its most probable."
        ),
    ] = "paper",
    min_count: Annotated[
        int, Option(min=0, help="Keep n-grams seen at least this often.")
    ] = PmiSettings.min_count,
    keep_fraction: Annotated[
        float, Option(help="Keep this share of the n-grams of each length, highest scores first.")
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
