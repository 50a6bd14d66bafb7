"""Show what every strategy masks in one caption or photograph. No trained model is needed."""

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import cbook
from numpy.typing import NDArray
from PIL import Image, ImageOps

from maskmill.analysis.parameters.values import parse_choice, parse_names
from maskmill.core.errors import InputError
from maskmill.core.files import read_json
from maskmill.core.plugins import Plugin, find_plugin, read_plugin
from maskmill.core.settings import PmiSettings, TextSettings
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.images.decoding import Unreadable, decode
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Reading
from maskmill.data.text.pmi_files import read_table, token_groups
from maskmill.data.text.tags import load_tagger, token_classes
from maskmill.masking import STRATEGIES, Captions, Draws, select
from maskmill.masking.grouping import Grouper
from maskmill.masking.patches import IMAGE_STRATEGIES, select_patches
from maskmill.masking.plugin import PluginStrategy, as_strategy, bind, find_own_strategy
from maskmill.masking.pmi import build_table
from maskmill.masking.words import Words

_DRAWS = 500
_SIZE = 224  # of a photograph, in pixels
_PATCH = 16
_SELECTED_CSS = "background:#E69F00;color:#000;border-radius:3px;padding:1px 3px"


def _strategies_of_studies(results: Path) -> dict[str, PluginStrategy]:
    """Load the current code of the user's strategies, for all studies under `results`."""
    return {
        name: as_strategy(read_plugin(name, (path.parent / file).resolve()))
        for path in sorted(results.glob("*/.strategies.json"))
        for name, file in read_json(path, "manifest")["files"].items()
        if (path.parent / file).is_file()
    }


def _photograph(path: str | Path | None) -> NDArray[np.uint8]:
    """Return the central square of an image file, or of a photograph that matplotlib ships."""
    path = path or str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    try:
        image = decode(Path(path).expanduser().read_bytes())
    except (OSError, Unreadable) as error:
        raise InputError(f"{path}: not a readable image ({error}). Name a photograph.") from None
    return np.array(ImageOps.fit(image, (_SIZE, _SIZE)))


class Playground:
    """Masks a caption with each built-in strategy, and with the user's own.

    The user's own are `strategies`, each written as `module:function`, and those of the studies in
    `results`. `notes` says where the tokenizer, the tags and the PMI table come from.

    It also hides patches of the file `image`, with the built-in and the user's `image_strategies`.
    """

    def __init__(
        self,
        pmi_path: str | Path | None = None,
        strategies: str | Sequence[str] | None = (),
        results: str | Path | None = None,
        image: str | Path | None = None,
        image_strategies: str | Sequence[str] | None = (),
    ) -> None:
        self._photograph = _photograph(image)
        self._image_strategies: list[str | Plugin] = [*IMAGE_STRATEGIES]
        for name in parse_names(image_strategies):
            if ":" in name:
                self._image_strategies.append(find_plugin(name, [Path(), Path("..")]))
            else:
                parse_choice(name, [*IMAGE_STRATEGIES, "module:function"], "image_strategies")
        own = _strategies_of_studies(Path(results).expanduser()) if results else {}
        for name in parse_names(strategies):
            if ":" in name:
                own[name] = find_own_strategy(name, [Path(), Path("..")])
            else:  # A shipped strategy is shown anyway, so its name is only checked.
                parse_choice(name, [*STRATEGIES, "module:function"], "strategies")
        try:
            self._tagger = load_tagger(TextSettings.tagger)
            self._tokenizer = load_tokenizer(TextSettings.tokenizer)
            self.notes = [
                f"Tokens are {TextSettings.tokenizer}'s, and tags {TextSettings.tagger}'s."
            ]
        except InputError as error:
            self._tagger = load_tagger("scenes")
            self._tokenizer = load_tokenizer("scenes")
            self.notes = [
                f"Only the words of the generated scenes are known here, because: {error}"
            ]
        bound = {name: bind(strategy, {"step": 0, "steps": 1}) for name, strategy in own.items()}
        self._own = {name: strategy for name, strategy in bound.items() if strategy}
        if left_out := [name for name in bound if name not in self._own]:
            self.notes.append(
                f"Not shown, as they need more than a caption: {', '.join(left_out)}."
            )
        if pmi_path:
            self._table = read_table(Path(pmi_path).expanduser())
            self.notes.append(f"The PMI table is {pmi_path}.")
            return
        scenes = SOURCES["scenes"].read(Reading({}, {"train": 500, "dev": 0, "test": 0}))
        words = Words.of(self._tokenizer.words(example.text) for example in scenes)
        self._table = build_table(words, PmiSettings(keep_fraction=0.25))
        self.notes.append(
            "The PMI table is of generated scenes, so it knows little beyond `navy blue`. For your "
            "own, run `maskmill pmi CAPTIONS.txt --out pmi.arrow` and set pmi_path."
        )

    def masks(
        self, caption: str, rate: float, matched: bool = False, seed: int = 0
    ) -> dict[str, tuple[list[tuple[str, bool]], float]]:
        """Return, by strategy, one draw as (token, is selected) pairs, and the mean rate."""
        encoded = self._tokenizer.encode([caption], TextSettings.max_tokens)
        words = Words.of([self._tokenizer.words(caption)])
        is_word = encoded.word_ids[0] >= 0  # False at [CLS], [SEP] and padding
        groups = token_groups(
            Grouper(self._table, words.vocabulary), words.stream, encoded.word_ids
        )
        classes = token_classes([caption], encoded.offsets, self._tagger)
        spelled = self._tokenizer.spelling[encoded.token_ids]
        # The batch repeats the caption, so that each row is another draw.
        fields: tuple[Any, ...] = (encoded.word_ids, classes, groups, spelled, encoded.token_ids)
        captions = Captions(*(np.repeat(matrix, _DRAWS, axis=0) for matrix in fields))
        tokens = self._tokenizer.pieces(encoded.token_ids[0, is_word])
        masks = {}
        for name in (*STRATEGIES, *self._own):
            draws = Draws.keyed(seed, 0, np.arange(_DRAWS))
            strategy = self._own.get(name, name)
            selected = select(captions, strategy, rate, draws, matched)[:, is_word]
            shown = list(zip(tokens, selected[0].tolist(), strict=True))
            masks[name] = shown, float(selected.sum() / max(1, selected.size))
        return masks

    def html(self, caption: str, rate: float, matched: bool = False, seed: int = 0) -> str:
        """Return the result of `masks` as an HTML table."""
        rows = ["<tr><th>strategy</th><th>one draw</th><th>realised rate</th></tr>"]
        for name, (tokens, realised) in self.masks(caption, rate, matched, seed).items():
            spans = []
            for token, is_selected in tokens:
                css = _SELECTED_CSS if is_selected else ""
                spans.append(f'<span style="{css}">{html.escape(token)}</span>')
            text = " ".join(spans)
            rows.append(
                f"<tr><td>{html.escape(name)}</td><td>{text}</td><td>{realised:.0%}</td></tr>"
            )
        style = "<style>.masks :is(td, th) {text-align: left !important; padding: 2px 10px}</style>"
        limit = TextSettings.max_tokens
        if self._tokenizer.encode([caption], limit + 1).lengths[0] > limit:
            rows.insert(
                0, f"<caption>The caption is cut to {limit} tokens, as in training.</caption>"
            )
        return f'{style}<table class="masks">{"".join(rows)}</table>'

    def image_html(self, rate: float, seed: int = 0) -> str:
        """Return HTML that shows the photograph under each image strategy, grey where hidden."""
        figures = []
        for strategy in self._image_strategies:
            draws = Draws.keyed(seed, 0, [0])
            (hidden,) = select_patches([self._photograph], strategy, rate, draws, _PATCH)
            pixels = self._photograph.copy()
            pixels[hidden.repeat(_PATCH, axis=0).repeat(_PATCH, axis=1)] = 128
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "PNG")
            content = base64.b64encode(file.getvalue()).decode()
            label = html.escape(f"{strategy}: {hidden.mean():.0%} hidden")
            figures.append(
                '<figure style="display:inline-block;margin:4px">'
                f'<img src="data:image/png;base64,{content}" alt="{label}">'
                f"<figcaption>{label}</figcaption></figure>"
            )
        return "".join(figures)
