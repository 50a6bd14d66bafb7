"""result.json: what a finished run recorded. It is written last, and never changes."""

import shlex
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from maskmill.files import read_json, write_json

RESULT_FILE = "result.json"
Json = dict[str, object]


class Score(TypedDict):
    """One metric on one split, in percent."""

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
    warnings: list[str] | None


class Inputs(TypedDict):
    data: dict[str, DataFacts]  # by store
    screen: NotRequired[dict[str, dict[str, Json]]]  # by screen, and then by store
    parent_sha256: NotRequired[str]  # of the pretraining run's final weights


class Tuning(TypedDict):
    accelerations: list[str]
    micro_batch: int | None


class Training(Tuning, total=False):
    steps: int
    examples: int
    seconds: float
    samples_per_second: float
    flop_utilisation: float
    data_wait_share: float
    realised_rate: float
    empty_share: float
    word_classes: dict[str, dict[str, int]]  # by class: "all" its tokens, and those "selected"
    edits: int
    synonyms: int


class ImageUse(TypedDict):
    """Accuracy on masked tokens, in percent."""

    masks: str
    split: str
    true_image: float
    other_image: float
    tokens: int


class HalfPrecision(TypedDict):
    """How a split's pairs were scored in fp16, and rechecked in fp32."""

    margin: float  # around a query's best right score, within which its other items were rechecked
    largest_error: float  # of any rechecked pair
    widenings: int  # of the margin, after a larger error turned up
    pairs: int
    rechecked_pairs: int
    overflowed_images: int  # all their pairs were rechecked
    exact_ranks: int  # Ranks beyond this one are approximate.


class CodeVersion(TypedDict):
    version: str
    commit: str | None  # None: it was not installed from a checkout
    dirty: bool | None  # the package had changes that were not committed
    digest: str  # of the code that prepares, trains and scores


class Provenance(TypedDict):
    code: NotRequired[CodeVersion]
    earlier_code: NotRequired[list[CodeVersion]]  # that earlier attempts at this run had
    finished: str
    machine: str
    packages: dict[str, str]
    compute: Json
    device: str
    visible_gpus: str | None
    device_seconds: float
    scoring_seconds: float


class RunResult(TypedDict, total=False):
    inputs: Inputs
    provenance: Provenance
    # Of a run that trained.
    training: Training
    weights_sha256: str
    edits: dict[str, Json]  # by cache of the editor's candidates
    # Of a pretraining run.
    snapshots: dict[str, str]  # by step: the checksum of those weights
    pmi: Json
    image_use: list[ImageUse]
    dual: bool  # its texts were only edited, as ViLEM's are
    imported: Json
    # Of a run that scored.
    scores: list[Score]
    scorer: str
    outcomes: list[str]  # the splits that have a file of them
    half_precision: dict[str, HalfPrecision]  # by split
    methods: list[Json]  # each way to retrieve, with its recalls and its time
    examples: Json  # for the figures


def read_result(folder: Path, name: str = RESULT_FILE) -> RunResult:
    fix = f"restore it, or run `maskmill redo {shlex.quote(str(folder))}` to make the run again"
    return cast(RunResult, read_json(folder / name, "result", fix))


def write_result(folder: Path, result: RunResult, name: str = RESULT_FILE) -> None:
    write_json(folder / name, "result", dict(result))
