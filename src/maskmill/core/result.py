"""result.json: what a finished run recorded. It is written last, and never changes."""

import shlex
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from maskmill.core.files import read_json, write_json

RESULT_FILE = "result.json"
Json = dict[str, object]


class Score(TypedDict):
    """One metric on one split. It is in percent, except for a median retrieval rank."""

    metric: str
    value: float
    baseline: NotRequired[float]  # what chance, or the commonest answer, gets
    queries: NotRequired[int]
    split: NotRequired[str]


class DataFacts(TypedDict):
    """What is recorded of a store, so that it can be described without the cache."""

    fingerprint: str
    files: dict[str, list[str | int]] | None
    texts: dict[str, int]
    images: int
    skipped: dict[str, int]
    unofficial_files: list[str] | None
    coverage: dict[str, int] | None
    training_images: int
    training_texts: int
    unknown_share: float | None
    split_by_hash: bool | None
    merged_copies: int | None
    cut: dict[str, float] | None
    value_range: list[float] | None  # the values of black and white in images of over 8 bits
    warnings: list[str] | None


class RunInputs(TypedDict):
    """What a run read, so that a later change to its data or its parent can be noticed."""

    data: dict[str, DataFacts]  # by store
    screen: NotRequired[dict[str, dict[str, Json]]]  # by screen, and then by store
    models: NotRequired[dict[str, str]]  # the SHA-256 of each pretrained model's weights
    parent_sha256: NotRequired[str]  # of the pretraining run's final weights


class Tuning(TypedDict):
    """What the trial passes before training chose."""

    accelerations: list[str]  # the names of the faster kernels in use
    micro_batch: int | None  # None: each rank takes its share of a step in one pass


class Training(Tuning, total=False):
    """The facts of a finished training. Shares run from 0 to 1."""

    steps: int
    examples: int
    seconds: float
    flops: float  # of all forward and backward passes
    samples_per_second: float
    flop_utilisation: float  # share of the device's peak FLOP/s
    data_wait_share: float  # share of the time that was spent waiting for data
    realised_rate: float  # share of the maskable tokens that were selected
    realised_image_rate: float  # with image masking: share of the patches that were hidden
    empty_share: float  # share of the captions with no selected token
    word_classes: dict[str, dict[str, int]]  # by class: "all" its tokens, and those "selected"
    # Only in a run that edits and does not mask.
    edits: int  # changed tokens
    synonyms: int  # tokens that were replaced by a synonym


class ImageUse(TypedDict):
    """Accuracy on masked tokens, in percent, with a caption's true image and with another."""

    masks: str  # "own" for the run's strategy and rate, or "common" for the same in all runs
    split: str
    true_image: float
    other_image: float
    tokens: int  # how many were masked


class HalfPrecision(TypedDict):
    """How a split's pairs were scored in fp16, and rechecked in fp32."""

    margin: float  # around a query's best right score, within which its other items were rechecked
    largest_error: float  # of any rechecked pair
    widenings: int  # of the margin, after a larger error turned up
    pairs: int
    rechecked_pairs: int
    overflowed_images: int  # images with a score that was not finite; all their pairs are rechecked
    exact_ranks: int  # Retrieval ranks beyond this one are approximate.


class CodeVersion(TypedDict):
    """The version of maskmill that an attempt ran."""

    version: str
    commit: str | None  # None: it was not installed from a checkout
    dirty: bool | None  # the package had changes that were not committed
    digest: str  # of the code that prepares, trains and scores
    packages: NotRequired[dict[str, str]]  # the libraries of an earlier attempt


class Provenance(TypedDict):
    """The code, libraries and hardware that made a run, and the time that it took."""

    code: NotRequired[CodeVersion]
    earlier_code: NotRequired[list[CodeVersion]]  # other versions that earlier attempts ran
    finished: str
    machine: str
    packages: dict[str, str]
    compute: Json
    device: str
    visible_gpus: str | None
    device_seconds: float  # summed over devices and attempts
    scoring_seconds: float  # of the last attempt


class RunResult(TypedDict, total=False):
    """The content of result.json. Which keys it has depends on the kind of run."""

    inputs: RunInputs
    provenance: Provenance
    # A run that trained has these.
    training: Training
    weights_sha256: str
    edits: dict[str, Json]  # by cache of the editor's candidates
    # A pretraining run has these.
    snapshots: dict[str, str]  # by step: the checksum of those weights
    pmi: Json
    image_use: list[ImageUse]
    dual: bool  # its texts were only edited, as ViLEM's are
    imported: Json
    # A run that was scored has these.
    scores: list[Score]
    scorer: str
    outcomes: list[str]  # the splits that have a file of outcomes
    half_precision: dict[str, HalfPrecision]  # by split
    methods: list[Json]  # each way to retrieve, with its recalls and its time
    examples: Json  # for the figures


def read_result(folder: Path, name: str = RESULT_FILE) -> RunResult:
    fix = f"restore it, or run `maskmill redo {shlex.quote(str(folder))}` to make the run again"
    return cast(RunResult, read_json(folder / name, "result", fix))


def write_result(folder: Path, result: RunResult, name: str = RESULT_FILE) -> None:
    write_json(folder / name, "result", dict(result))
