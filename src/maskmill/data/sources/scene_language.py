"""The words of the generated scenes, with their pieces and part-of-speech tags."""

# Each colour's RGB value. Some names have two words and some split into several pieces, so that
# the masking strategies give different masks.
COLOURS = {
    "red": (225, 35, 35),
    "forest green": (20, 135, 45),
    "navy blue": (45, 65, 225),
    "lemon yellow": (245, 230, 40),
    "turquoise": (45, 220, 215),
    "magenta": (225, 55, 215),
    "tangerine": (250, 140, 25),
    "white": (245, 245, 245),
}
SHAPES = ("square", "triangle", "ring", "plus sign")
SIZES = ("small", "large")
CORNERS = ("upper left", "upper right", "lower left", "lower right")

# The words, by part of speech. A hyphen marks where the tokenizer splits a word.
_WORDS = {
    "NOUN": "square tri-angle ring plus sign corner picture-s picture colour object shape "
    "forest navy lemon",
    "VERB": "sit-s float-s show-s show contain-s",
    "ADJ": "red green blue yellow tur-quo-ise mag-enta tan-ger-ine white small large upper lower "
    "left right",
    "ADV": "direct-ly diagonal-ly where",
    "OTHER": "a the and in of is there above below beside what both one . ? ,",
}
TAGS = {word.replace("-", ""): tag for tag, words in _WORDS.items() for word in words.split()}
# The tokenizer's vocabulary, in which "tri-angle" gives "tri" and "##angle".
PIECES = tuple(
    dict.fromkeys(
        piece
        for words in _WORDS.values()
        for word in words.split()
        for piece in word.replace("-", " ##").split()
    )
)
