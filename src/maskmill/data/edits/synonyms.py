"""WordNet 3.0's synonyms among the whole words of bert-base-uncased. See WORDNET-LICENSE.

`tools/make_synonyms.py` writes the table again.
"""

import gzip
from functools import cache
from pathlib import Path

TABLE = Path(__file__).with_name("synonyms.txt.gz")


@cache
def synonyms() -> dict[str, frozenset[str]]:
    """Return each word's synonyms, from the table that ships with the package.

    They are the other lemmas of any synset of the word or of its base form, so "dogs" has "dog".
    """
    rows = map(str.split, gzip.decompress(TABLE.read_bytes()).decode().splitlines())
    return {word: frozenset(others) for word, *others in rows}
