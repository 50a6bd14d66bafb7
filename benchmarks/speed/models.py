"""The rows that run a model. Both sides start with their batch on the device."""

import math
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from maskmill.core.settings import (
    FinetuneSettings,
    ImageMasking,
    ImageSettings,
    ModelSettings,
    PretrainSettings,
    TextSettings,
)
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.data.stream import other_examples
from maskmill.models import onednn
from maskmill.models.api import Heads
from maskmill.models.packing import to_device
from maskmill.models.vilt.model import Vilt, ViltBlueprint
from maskmill.objectives.contrastive import Contrastive
from maskmill.scoring import half
from maskmill.scoring.joint import PairScorer
from maskmill.training import hardware
from maskmill.training.batches import Batches
from maskmill.training.flops import count_flops
from maskmill.training.learner import Learner
from maskmill.training.optimiser import make_optimiser

from ..batching import (
    pretraining_batches,
    pretraining_learner,
    ranking_batches,
    ranking_losses,
)
from . import peer
from .timing import Setup, Work, race, require_agreement

Row = dict[str, Any]
_TOLERANCE = 2e-3  # transformers has another LayerNorm epsilon


@dataclass(frozen=True)
class Size:
    model: ModelSettings
    images: ImageSettings


DEMO = Size(ModelSettings(48, 2, 3, 2, 0.0, 0.15), ImageSettings(32, 16))
# As in flickr8k-small, with patches as wide as its backbone's cells, but with ViT's blocks.
SMALL = Size(ModelSettings(128, 2, 2, 4, 0.0), ImageSettings(32, 16))
MOSTLY_IMAGE = Size(ModelSettings(192, 4, 3), ImageSettings(224, 16))
BASE = Size(ModelSettings(), ImageSettings())


def base(setup: Setup) -> Size:
    return DEMO if setup.small else BASE


def new_model(store: Store, size: Size, heads: Heads) -> Vilt:
    shape = store.tokenizer.size, 3 * size.images.patch**2
    return Vilt(ViltBlueprint(size.model, size.images, TextSettings(), *shape, heads)).initialise(0)


def _stepper(model: Any, loss: Callable[[], Any], setup: Setup) -> Work:
    """Forward, backward and a fused AdamW."""
    optimiser = make_optimiser(model.train(), PretrainSettings())
    if isinstance(model, Vilt) and setup.on_gpu:
        print("In use:", model.accelerate(True, True, "inductor"), file=sys.stderr)

    def step() -> None:
        optimiser.zero_grad()
        with setup.autocast():
            found = loss()
        found.backward()
        optimiser.step()

    return step


def _model_race(ours: Work, theirs: Work, setup: Setup, items: int, flops: float) -> Row:
    """Our `flops` are set against large products, timed turn by turn with both sides.

    The products go through the same library as our linear layers, which on some processors is twice
    as fast as `torch.mm`.
    """
    side, repeats = (8192, 20) if setup.on_gpu else (256, 1) if setup.small else (2048, 12)
    repeats = min(repeats, math.ceil(flops / (2 * side**3)))
    dtype = torch.bfloat16 if setup.on_gpu else torch.float32
    matrix = torch.randn(side, side, device=setup.device, dtype=dtype)
    each = 2 * side**3 * repeats

    def products() -> None:
        with onednn.linear_layers(setup.device, side):
            for _ in range(repeats):
                F.linear(matrix, matrix)

    row = race(ours, theirs, setup, items, (products, flops / each))
    share = row["ratio"] / row["ceiling"]
    return row | {"matmul_share": share, "matmul_flops": flops * row["ours"] / items / share}


def _training_flops(model: Vilt, loss: Work, setup: Setup) -> int:
    """Count a forward and a backward pass. Do it before the model gets its faster kernels."""
    with setup.autocast():
        flops = count_flops(lambda: loss().backward())
    model.zero_grad()
    return flops


class _Pretraining:
    """One batch, with the same masks and wrong images on both sides."""

    def __init__(self, store: Store, size: Size, examples: int, most: int, setup: Setup) -> None:
        settings = PretrainSettings(examples, max_patches=most, alignment_weight=0)
        self._most = most
        corpus = Corpus(store, ["train"], size.images)
        batches = pretraining_batches([corpus], "uniform", 0.15, settings)
        self._drawn = batches.draw(0)
        self._setup = setup
        self._inputs = partial(peer.inputs_of, store, size.images, device=setup.device)
        self.batch = to_device(batches.step(0, [slice(examples)])[0][0], setup.device)

    def ours(self, model: Vilt) -> Callable[[], Any]:
        learner = pretraining_learner(model, alignment_weight=0)
        return lambda: learner.losses(self.batch)["loss"]

    def peer(self, model: peer.Pretrainer) -> Callable[[], Any]:
        drawn = self._drawn
        masked = self._inputs(drawn.corrupted, drawn.images.tolist())
        labels = torch.from_numpy(np.where(drawn.selected, drawn.token_ids, -100))
        masked["labels"] = labels.to(self._setup.device)
        clean = self._inputs(
            drawn.token_ids, np.where(drawn.matches, drawn.images, drawn.other_images).tolist()
        )
        matches = torch.from_numpy(drawn.matches).long().to(self._setup.device)
        model.model.config.max_image_length = self._most
        return lambda: model(masked, clean, matches)


def pretrain(store: Store, size: Size, examples: int, setup: Setup) -> Row:
    ours = new_model(store, size, Heads(mlm=True, itm=True))
    theirs = peer.Pretrainer(ours).to(setup.device).eval()
    ours.to(setup.device).eval()
    whole = _Pretraining(store, size, 2, 1000, setup)  # No patch is left out at random.
    with torch.no_grad():
        gap = require_agreement("the loss", whole.ours(ours)(), whole.peer(theirs)(), _TOLERANCE)
    work = _Pretraining(store, size, examples, PretrainSettings.max_patches, setup)
    flops = _training_flops(ours, work.ours(ours), setup)
    steps = _stepper(ours, work.ours(ours), setup), _stepper(theirs, work.peer(theirs), setup)
    if size is DEMO:  # So small a step is mostly overhead, and a product would outlast it.
        row = race(*steps, setup, examples)
    else:
        row = _model_race(*steps, setup, examples, flops)
    return row | {"unit": "samples/s", "batch": examples, "difference": gap}


def image_masking(store: Store, examples: int, setup: Setup) -> Row:
    """A contrastive step that hides half of the patches, against our own with whole images."""
    size = base(setup) if setup.on_gpu or setup.small else MOSTLY_IMAGE
    corpus = Corpus(store, ["train"], size.images)

    def stepper(rate: float) -> Work:
        objectives: dict[str, nn.Module] = {"contrastive": Contrastive()}
        hiding = ImageMasking("random", rate) if rate else None
        batches = Batches([corpus], objectives, PretrainSettings(examples, image_masking=hiding), 0)
        batch = to_device(batches.step(0, [slice(examples)])[0][0], setup.device)
        model = new_model(store, size, Heads(embed=True))
        learner = Learner(model, objectives, {"contrastive": 1}).to(setup.device)
        return _stepper(model, lambda: learner.losses(batch)["loss"], setup)

    row = race(stepper(0.5), stepper(0), setup, examples)
    return row | {"unit": "samples/s", "batch": examples}


def finetune(store: Store, examples: int, setup: Setup) -> Row:
    size = base(setup)
    settings = FinetuneSettings(examples)
    corpus = Corpus(store, ["train"], size.images)
    ours = new_model(store, size, Heads(rank=True))
    theirs = peer.model_of(ours, "ViltForImageAndTextRetrieval").to(setup.device).eval()
    ours.to(setup.device).eval()

    def losses(settings: FinetuneSettings) -> tuple[Work, Work]:
        """Return our loss and the peer's."""
        batches = ranking_batches(corpus, settings)
        batch = to_device(batches.step(0, [slice(examples)])[0][0], setup.device)
        own, draws = batches.stream.step(0)
        wrong = other_examples(corpus.image_rows[:, 0], own, draws, settings.negatives)
        texts = corpus.texts(np.column_stack([own, wrong]).ravel())[0]
        images = corpus.image_rows[own, 0].repeat(1 + settings.negatives).tolist()
        inputs = peer.inputs_of(store, size.images, texts, images, setup.device)
        return (
            lambda: ranking_losses(ours, batch)["loss"],
            lambda: F.cross_entropy(
                theirs(**inputs).logits.view(examples, -1).float(),
                torch.zeros(examples, dtype=torch.long, device=setup.device),  # Its own is first.
            ),
        )

    with torch.no_grad():
        mine, other = losses(replace(settings, negatives=1))
        gap = require_agreement("the loss", mine(), other(), _TOLERANCE)
    mine, other = losses(settings)
    flops = _training_flops(ours, mine, setup)
    steps = _stepper(ours, mine, setup), _stepper(theirs, other, setup)
    row = _model_race(*steps, setup, examples, flops)
    return row | {"unit": "images/s", "batch": examples, "difference": gap}


def score(store: Store, size: Size, images: int, captions: int, batch: int, setup: Setup) -> Row:
    """In fp32 on a CPU and fp16 on a GPU, without our recheck. The peer takes the pairs image by
    image, so it pads no image."""
    corpus = Corpus(store, ["train"], size.images)
    ours = new_model(store, size, Heads(rank=True))
    theirs = peer.model_of(ours, "ViltForImageAndTextRetrieval").to(setup.device).eval()
    (ids, lengths) = corpus.texts(np.arange(captions))
    patches = corpus.images(np.arange(images))
    parts = [ids[start : start + batch] for start in range(0, captions, batch)]
    pairs = [
        peer.inputs_of(store, size.images, some, [n] * len(some), setup.device)
        for n in range(images)
        for some in parts
    ]
    found: dict[str, Any] = {}
    flops = count_flops(lambda: PairScorer(ours.to(setup.device), ids, lengths).scores(patches))
    fast = half.accelerated(ours, corpus, "inductor") if setup.on_gpu else ours

    def mine() -> None:
        found["ours"] = PairScorer(fast, ids, lengths, half=setup.on_gpu).scores(patches).ravel()

    @torch.inference_mode()
    def other() -> None:
        with torch.autocast(setup.device.type, torch.float16, setup.on_gpu):
            found["peer"] = torch.cat([theirs(**inputs).logits[:, 0] for inputs in pairs]).cpu()

    row = _model_race(mine, other, setup, images * captions, flops)
    gap = require_agreement(
        "a score", found["ours"], found["peer"], _TOLERANCE * (10 if setup.on_gpu else 1)
    )
    return row | {"unit": "pairs/s", "batch": batch, "difference": gap}


def _resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _peak(side: str, store: Store, examples: int, setup: Setup, threads: int) -> float:
    """In a process of its own: the bytes that the model, its optimiser and two steps add."""
    torch.set_num_threads(threads)
    hardware.tune_cpu()
    work = _Pretraining(store, base(setup), examples, PretrainSettings.max_patches, setup)
    peer.Pretrainer(new_model(store, DEMO, Heads(mlm=True, itm=True)))  # for its imports
    before = _resident_peak()
    model: Any = new_model(store, base(setup), Heads(mlm=True, itm=True))
    model = (model if side == "ours" else peer.Pretrainer(model)).to(setup.device)
    step = _stepper(model, getattr(work, side)(model), setup)
    step()
    step()
    return torch.cuda.max_memory_allocated() if setup.on_gpu else _resident_peak() - before


def memory(store: Store, examples: int, setup: Setup) -> Row:
    peaks = {}
    for side in ("ours", "peer"):
        # A spawned process would inherit this one's high-water mark.
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            peaks[side] = (
                pool.submit(_peak, side, store, examples, setup, torch.get_num_threads()).result()
                / 1e9
            )
    return peaks | {"ratio": peaks["peer"] / peaks["ours"], "unit": "GB", "batch": examples}
