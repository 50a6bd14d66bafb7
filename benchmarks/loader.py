"""Build the batches that one of 32 ranks loads in the paper's pretraining, so it can be timed.

python -m benchmarks.loader STORE SCREEN PMI STEPS
"""

import sys
from pathlib import Path

from benchmarks.batching import pretraining_batches
from maskmill.core.settings import ImageSettings, PretrainSettings
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.data.stream import BatchSplit

if __name__ == "__main__":
    store, screen, groups = map(Path, sys.argv[1:4])
    corpus = Corpus(Store(store), ["train"], ImageSettings(), groups=groups, screen=screen)
    batches = pretraining_batches([corpus], "pmi", 0.6, PretrainSettings())
    for step in range(int(sys.argv[4])):
        batches.step(step, BatchSplit(4096, ranks=32, micro_batch=64).micro_batches(rank=0))
