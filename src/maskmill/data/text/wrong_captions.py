"""Rules that make a wrong caption from a right one, with no model and no tagger.

They read only the texts of one split, so every model gets the same wrong captions, whatever its
tokenizer or seed. Each keeps to word sequences that the split's own captions have, so that a wrong
caption reads about as well as a right one.
"""

import itertools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from maskmill.data.edits.synonyms import synonyms
from maskmill.masking.editing import FUNCTION_WORDS

_WORD = re.compile(r"(\w+(?:['-]\w+)*)")
_JOINERS = frozenset(("and", "or", "a", "an", "the"))
_GRAMMAR = (
    "is are was were be being been has have had do does it its he his him she her they their them "
    "this that these those there who which while as but not s some each other another"
)
# Changing one of these seldom changes what a caption says of its image.
_LEFT_ALONE = FUNCTION_WORDS | _JOINERS | frozenset(_GRAMMAR.split())
Change = dict[int, str]  # the new words, by their positions


def _stem(word: str) -> str:
    """Return enough of a word's start to match most of its other forms."""
    return word.removesuffix("s")[:4]


def _positions(words: list[str]) -> list[int]:
    return [n for n, word in enumerate(words) if word.isalpha() and word not in _LEFT_ALONE]


class WrongCaptions:
    """Makes wrong captions for the `texts` of a split. `images` identifies each one's image."""

    def __init__(self, texts: Sequence[str], images: Sequence[Hashable]) -> None:
        self._texts = texts
        self._images = images
        # An empty word stands before and after each caption.
        self._words = [["", *map(str.lower, _WORD.findall(text)), ""] for text in texts]
        self._neighbours = {pair for words in self._words for pair in itertools.pairwise(words)}
        self._between = defaultdict[tuple[str, str], Counter[str]](Counter)
        self._said_of = defaultdict[Hashable, set[str]](set)
        for words, image in zip(self._words, images, strict=True):
            for n in _positions(words):
                self._between[words[n - 1], words[n + 1]][words[n]] += 1
                self._said_of[image].add(words[n])

    def _replace(self, number: int, draws: random.Random) -> Change:
        """Replace a word with one that other captions have between the same two neighbours.

        No caption of this image may have that word, or a synonym of it.
        """
        words = self._words[number]
        said = self._said_of[self._images[number]]
        taken = {_stem(each) for word in said for each in (word, *synonyms().get(word, ()))}
        positions = _positions(words)
        for n in sorted(positions, key=lambda _: draws.random()):
            counts = self._between[words[n - 1], words[n + 1]]
            if others := sorted(word for word in counts if _stem(word) not in taken):
                return {n: draws.choices(others, [counts[word] for word in others])[0]}
        return {}

    def _swap(self, number: int, draws: random.Random) -> Change:
        """Swap two words, each of which other captions have beside its new neighbours."""
        words = self._words[number]

        def fits(word: str, n: int) -> bool:
            return {(words[n - 1], word), (word, words[n + 1])} <= self._neighbours

        changes = [
            {a: words[b], b: words[a]}
            for a, b in itertools.combinations(_positions(words), 2)
            if fits(words[a], b) and fits(words[b], a) and _stem(words[a]) != _stem(words[b])
            # "black and white" means the same as "white and black".
            if not _JOINERS.issuperset(words[a + 1 : b])
            if words[b] not in synonyms().get(words[a], ())
        ]
        return draws.choices(changes)[0] if changes else {}

    def make(self, rule: str, number: int) -> str | None:
        """Return the wrong caption that `rule` makes of a text, or None if it finds none."""
        text = self._texts[number]
        change = {"replace": self._replace, "swap": self._swap}[rule](number, random.Random(text))
        pieces = _WORD.split(text)  # Word n, counted from 1, is piece 2n - 1.
        for n, word in change.items():
            pieces[2 * n - 1] = word.capitalize() if pieces[2 * n - 1][0].isupper() else word
        return "".join(pieces) if change else None
