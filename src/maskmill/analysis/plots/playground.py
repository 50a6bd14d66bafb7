"""Every strategy on one typed caption. It needs no trained model."""

import html
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maskmill.analysis.parameters.values import parse_choice, parse_names
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Reading
from maskmill.data.text.pmi_files import read_table, token_groups
from maskmill.data.text.tags import load_tagger, token_classes
from maskmill.errors import InputError
from maskmill.files import read_json
from maskmill.masking import STRATEGIES, Captions, Draws, select
from maskmill.masking.grouping import Grouper
from maskmill.masking.plugin import PluginStrategy, as_strategy, bind, find_own_strategy
from maskmill.masking.pmi import build_table
from maskmill.masking.words import Words
from maskmill.plugins import read_plugin
from maskmill.settings import PmiSettings, TextSettings

_DRAWS = 500
_HIDDEN = "background:#222;color:#fff;border-radius:3px;padding:1px 3px"


def _of_studies(results: Path) -> dict[str, PluginStrategy]:
    """The user's own strategies in the studies that have been started there, as they are now."""
    return {
        name: as_strategy(read_plugin(name, Path(file)))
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
        strategies: str | Sequence[str] | None = (),
        results: str | Path | None = None,
    ) -> None:
        own = _of_studies(Path(results)) if results else {}
        for name in parse_names(strategies):
            if ":" in name:
                own[name] = find_own_strategy(name, [Path(), Path("..")])
            else:  # A shipped strategy is shown anyway, so its name is only checked.
                parse_choice(name, [*STRATEGIES, "module:function"], "strategies")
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
        bound = {name: bind(each, {"step": 0, "steps": 1}) for name, each in own.items()}
        self._own = {name: each for name, each in bound.items() if each}
        if left_out := [name for name in bound if name not in self._own]:
            self.notes.append(
                f"Not shown, as they need more than a caption: {', '.join(left_out)}."
            )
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
        texts = np.repeat(spelled, _DRAWS, axis=0)
        ids = np.repeat(encoded.token_ids, _DRAWS, axis=0)
        captions = Captions(numbers, classes, groups, texts, ids)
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
