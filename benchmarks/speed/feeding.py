"""The rows that make batches, on one core, and the real loop with its loader."""

import itertools
import math
import os
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from maskmill.core.settings import ComputeSettings, ImageSettings, PretrainSettings
from maskmill.data.images.augment import DRAWS_PER_IMAGE
from maskmill.data.images.decoding import decode
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.masking import STRATEGIES, WORD_CLASSES, Captions, Draws, corrupt, select
from maskmill.models.api import Heads
from maskmill.training.job import Job
from maskmill.training.loop import train

from ..batching import pretraining_batches, pretraining_learner
from . import models, peer
from .timing import Setup, race, require_agreement

H100_SAMPLES_PER_SECOND = 1300  # the aim, not a measurement


def masking(store: Store, setup: Setup) -> dict[str, Any]:
    """Both sides start from tokenized captions. Classes and groups are made up."""
    rows = store.rows(["train"])[:256]
    pieces = store.tokenizer
    tokenizer = peer.tokenizer_of(store)
    texts = store.values("text", rows)
    marks = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    # Its collator cannot pad offsets, so its captions are padded beforehand, outside the clock.
    encoded = tokenizer(texts, padding=True, truncation=True, max_length=40, **marks)
    examples = [{key: values[n] for key, values in encoded.items()} for n in range(len(rows))]
    ids, words = (
        m[rows][:, : len(examples[0]["input_ids"])] for m in (store.token_ids, store.word_ids)
    )
    captions = Captions(words, np.where(words >= 0, ids % len(WORD_CLASSES), -1), words // 2)

    def ours(strategy: str, rate: float) -> Any:
        selected = select(captions, strategy, rate, draws := Draws.keyed(0, 0, rows))
        corrupt(ids, selected, draws, pieces.mask_id or 0, pieces.ordinary_ids)
        return selected

    found = []
    brief = replace(setup, seconds=setup.seconds / 20)
    for strategy, rate in itertools.product(STRATEGIES, (0.15, 0.6)):
        shares = {"mask_replace_prob": 1.0, "random_replace_prob": 0.0, "mlm_probability": rate}
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, whole_word_mask=True, **shares
        )
        counts = ours("whole_word", rate).sum(), (collator(examples)["labels"] >= 0).sum()
        mine, theirs = (count / (words >= 0).sum() for count in counts)
        require_agreement("the rate", mine, theirs, 0.1)
        row = race(partial(ours, strategy, rate), partial(collator, examples), brief, len(rows))
        found.append(row | {"slowest": f"{strategy} at {rate}"})
    return min(found, key=lambda row: row["ratio"]) | {"unit": "captions/s", "batch": len(rows)}


def loader(store: Store, neighbours: bool, fast_resize: bool, setup: Setup) -> dict[str, Any]:
    """The peer is not even asked to mask. As in ViLT's code, each sample has a wrong image."""
    settings = ImageSettings(fast_resize=fast_resize)
    size = 8 if setup.small else 64
    corpus = Corpus(store, ["train"], settings)
    training = PretrainSettings(size, neighbour_negatives=neighbours)
    batches = pretraining_batches([corpus], "uniform", 0.15, training)
    images = peer.image_processor(settings)
    processor = transformers.ViltProcessor(images, peer.tokenizer_of(store))
    steps = itertools.count()

    def theirs() -> None:
        own = batches.stream.step(next(steps))[0]
        true, wrong = (
            [decode(store.image(n)) for n in numbers.tolist()]
            for numbers in (own, (own + 1) % len(corpus))
        )
        processor(true, corpus.values("text", own), padding=True, return_tensors="pt")
        images(wrong, return_tensors="pt")

    pixels = images(decode(store.image(0)), return_tensors="pt").pixel_values[0]
    patches = pixels.unfold(1, 32, 32).unfold(2, 32, 32).permute(1, 2, 0, 3, 4).flatten(2)
    gap = require_agreement("a pixel", corpus.images(np.array([0]))[0] / 127.5 - 1, patches, 1e-5)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader's worker
    drawn = batches.draw(0)
    needed = np.union1d(drawn.images, drawn.other_images[~drawn.matches]).tolist()

    def pillow() -> None:
        for number in needed:
            decode(store.image(number)).resize(pixels.shape[:0:-1], Image.Resampling.BICUBIC)

    floor = None if fast_resize else (pillow, 1.0)
    row = race(lambda: batches.step(next(steps), [slice(size)]), theirs, setup, size, floor)
    torch.set_num_threads(threads)
    cores = math.ceil(H100_SAMPLES_PER_SECOND / row["ours"])
    return row | {
        "unit": "samples/s/core",
        "batch": size,
        "difference": gap,
        "cores_per_h100": cores,
    }


def image_times(store: Store, setup: Setup) -> dict[str, float]:
    """What `maskmill plan` prices loading by: the median of five turns over the store's images."""
    numbers = np.arange(min(store.image_count, 16 if setup.small else 140))
    draws = np.random.default_rng(0).random((len(numbers), DRAWS_PER_IMAGE))
    draws[:, 0] = draws[::-1, 2] = (numbers + 0.5) / len(numbers)  # each operation equally often
    threads = torch.get_num_threads()
    seconds = defaultdict[str, list[float]](list)
    torch.set_num_threads(1)
    for _ in range(5):
        for name, fast, augment in (
            ("pillow", False, None),
            ("fast", True, None),
            ("fast_augmented", True, draws),
        ):
            corpus = Corpus(store, ["train"], ImageSettings(fast_resize=fast))
            started = perf_counter()
            for n in numbers.tolist():
                corpus.images(numbers[[n]], None if augment is None else augment[[n]])
            seconds[name].append((perf_counter() - started) / len(numbers))
    torch.set_num_threads(threads)
    return {name: round(1000 * float(np.median(each)), 2) for name, each in seconds.items()}


def whole_loop(store: Store, setup: Setup) -> dict[str, Any]:
    """The trainer itself, with all three losses, its loader and its own choice of micro-batch."""
    size = models.base(setup)
    examples = 256 if setup.on_gpu else 8
    steps = 60 if setup.on_gpu else 6
    settings = PretrainSettings(examples, steps)
    stamps = list[float]()
    batches = pretraining_batches(
        [Corpus(store, ["train"], replace(size.images, fast_resize=True))],
        "uniform",
        0.15,
        settings,
    )
    compute = ComputeSettings(accelerator="cpu")
    if setup.on_gpu:
        compute = ComputeSettings(workers=max(1, len(os.sched_getaffinity(0)) - 1), compile="on")
    learner = pretraining_learner(models.new_model(store, size, Heads(mlm=True, itm=True)))
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), Path(folder), learner, batches, settings, compute)
        job = replace(job, report=lambda *_: stamps.append(perf_counter()))
        _, how = train(job)
    speed = examples * (steps // 2 - 1) / (stamps[-1] - stamps[steps // 2])
    return {**how, "samples_per_second": speed, "workers": compute.workers}
