"""Every strategy on one typed caption. It needs no trained model."""

import html
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maskmill.data.hub import load_tokenizer
from maskmill.data.pmi_files import read_table, token_groups
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Reading
from maskmill.data.tags import load_tagger, token_classes
from maskmill.errors import InputError
from maskmill.files import read_json
from maskmill.masking import STRATEGIES, Captions, Draws, select
from maskmill.masking.grouping import Grouper
from maskmill.masking.own import OwnStrategy, bare_code, find_own
from maskmill.masking.pmi import build_table
from maskmill.masking.words import Words
from maskmill.settings import PmiSettings, TextSettings

_DRAWS = 500
_HIDDEN = "background:#222;color:#fff;border-radius:3px;padding:1px 3px"


def _of_studies(results: Path) -> dict[str, OwnStrategy]:
    """The user's own strategies in the studies that have been started there, as they are now."""
    return {
        name: OwnStrategy(name, bare_code(Path(file)), file)
        for path in sorted(results.glob("*/.strategies.json"))
        for name, file in read_json(path, "manifest")["files"].items()
        if Path(file).is_file()
    }


class Playground:
    """`notes` says where its tokenizer, tags and PMI table come from.

    It also shows `strategies`, each `module:function`, and those of the studies in `results`.
    """

    def __init__(
        self,
        pmi_path: str | Path | None = None,
        strategies: Sequence[str] = (),
        results: str | Path | None = None,
    ) -> None:
        self._own = _of_studies(Path(results)) if results else {}
        self._own |= {name: find_own(name, [Path(), Path("..")]) for name in strategies}
        try:
            self._tagger = load_tagger(TextSettings.tagger)
            self._pieces = load_tokenizer(TextSettings.tokenizer)
            self.notes = [
                f"Tokens are {TextSettings.tokenizer}'s, and tags {TextSettings.tagger}'s."
            ]
        except InputError as error:
            self._tagger, self._pieces = load_tagger("scenes"), load_tokenizer("scenes")
            self.notes = [
                f"Only the words of the generated scenes are known here, because: {error}"
            ]
        if pmi_path:
            self._table = read_table(Path(pmi_path))
            self.notes.append(f"The PMI table is {pmi_path}.")
            return
        scenes = SOURCES["scenes"].read(Reading({}, {"train": 500, "dev": 0, "test": 0}))
        words = Words.of(self._pieces.words(example.text) for example in scenes)
        self._table = build_table(words, PmiSettings(keep_fraction=0.25))
        self.notes.append(
            "The PMI table is of generated scenes, so it knows little beyond `navy blue`. For your "
            "own, run `maskmill pmi CAPTIONS.txt --out pmi.arrow` and set pmi_path."
        )

    def masks(
        self, caption: str, rate: float, matched: bool = False, seed: int = 0
    ) -> dict[str, tuple[list[tuple[str, bool]], float]]:
        """By strategy: each token with whether it is selected, and the mean realised rate."""
        encoded = self._pieces.encode([caption], TextSettings.max_tokens)
        words, real = Words.of([self._pieces.words(caption)]), encoded.word_ids[0] >= 0
        groups = token_groups(
            Grouper(self._table, words.vocabulary), words.stream, encoded.word_ids
        )
        known = (encoded.word_ids, token_classes([caption], encoded.offsets, self._tagger), groups)
        spelled = self._pieces.spelling[encoded.token_ids]
        numbers, classes, groups = (np.repeat(matrix, _DRAWS, axis=0) for matrix in known)
        captions = Captions(numbers, classes, groups, np.repeat(spelled, _DRAWS, axis=0))
        tokens, found = self._pieces.pieces(encoded.token_ids[0, real]), {}
        for name in (*STRATEGIES, *self._own):
            draws = Draws.keyed(seed, 0, np.arange(_DRAWS))
            selected = select(captions, self._own.get(name, name), rate, draws, matched)[:, real]
            shown = list(zip(tokens, selected[0].tolist(), strict=True))
            found[name] = shown, float(selected.sum() / max(1, selected.size))
        return found

    def html(self, caption: str, rate: float, matched: bool = False, seed: int = 0) -> str:
        rows = ["<tr><th>strategy</th><th>one draw</th><th>realised rate</th></tr>"]
        for name, (tokens, realised) in self.masks(caption, rate, matched, seed).items():
            text = " ".join(
                f'<span style="{_HIDDEN * hidden}">{html.escape(token)}</span>'
                for token, hidden in tokens
            )
            rows.append(
                f"<tr><td>{html.escape(name)}</td><td>{text}</td><td>{realised:.0%}</td></tr>"
            )
        style = "<style>.masks :is(td, th) {text-align: left !important; padding: 2px 10px}</style>"
        return f'{style}<table class="masks">{"".join(rows)}</table>'
