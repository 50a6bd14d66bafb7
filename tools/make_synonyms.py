"""Write the table of synonyms again: `python tools/make_synonyms.py WORDNET_DICT_FOLDER`."""

import gzip
import sys
from collections.abc import Iterator
from pathlib import Path

from maskmill.core.settings import TextSettings
from maskmill.data.edits.synonyms import TABLE
from maskmill.data.fetch.hub import load_tokenizer

# WordNet's own rules for finding a base form (morphy): an ending, and what takes its place.
_ENDINGS = {
    "noun": "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y",
    "verb": "s: ies:y es:e es: ed:e ed: ing:e ing:",
    "adj": "er: est: er:e est:e",
    "adv": "",
}


def _synsets(path: Path) -> Iterator[set[str]]:
    """Yield the lower-cased lemmas of each synset in one of WordNet's data files."""
    for line in path.read_text().splitlines():
        if not line.startswith(" "):
            fields = line.split()
            lemmas = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
            yield {lemma.lower().partition("(")[0] for lemma in lemmas}


def from_wordnet(folder: Path, words: set[str]) -> dict[str, set[str]]:
    """Compute the synonyms among `words` from WordNet's dict `folder`.

    Words without a synonym are left out.
    """
    synonyms_of: dict[str, set[str]] = {word: set() for word in words}
    for part_of_speech, rules in _ENDINGS.items():
        lemmas: dict[str, set[str]] = {}
        for synset in _synsets(folder / f"data.{part_of_speech}"):
            for lemma in synset:
                lemmas.setdefault(lemma, set()).update(synset & words)
        exceptions = map(str.split, (folder / f"{part_of_speech}.exc").read_text().splitlines())
        irregular = {word: bases for word, *bases in exceptions}
        endings = [rule.split(":") for rule in rules.split()]
        for word in words:
            regular = [word.removesuffix(old) + new for old, new in endings if word.endswith(old)]
            for base in (word, *irregular.get(word, regular)):
                synonyms_of[word] |= lemmas.get(base, set()) - {word}
    return {word: others for word, others in synonyms_of.items() if others}


if __name__ == "__main__":
    tokenizer = load_tokenizer(TextSettings.tokenizer)
    whole = {p for p in tokenizer.pieces(tokenizer.ordinary_ids) if p.isalnum() and p.isascii()}
    table = sorted(from_wordnet(Path(sys.argv[1]), whole).items())
    text = "".join(f"{word} {' '.join(sorted(others))}\n" for word, others in table)
    TABLE.write_bytes(gzip.compress(text.encode(), mtime=0))
