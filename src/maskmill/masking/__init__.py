"""Which tokens to hide, and what to put in their place. NumPy only."""

from maskmill.masking.captions import WORD_CLASSES, Captions
from maskmill.masking.corruption import corrupt
from maskmill.masking.draws import Draws
from maskmill.masking.strategies import STRATEGIES, select

__all__ = ["STRATEGIES", "WORD_CLASSES", "Captions", "Draws", "corrupt", "select"]
