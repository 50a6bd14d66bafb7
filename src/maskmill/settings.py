"""Settings as frozen dataclasses. `maskmill.study` validates them; every layer reads them.

A field's metadata holds its bounds, which pydantic enforces. Defaults are the paper's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypeVar, cast, get_args, get_type_hints

T = TypeVar("T")

# Dense peak TFLOP/s from NVIDIA's data sheets: in the precision that training uses (bf16, or fp32
# where there is none), and in fp32, which scoring uses.
GPUS = {
    "a100": (312, 19.5),
    "h100": (989, 67),
    "h200": (989, 67),
    "l40s": (362, 91.6),
    "a40": (150, 37.4),
    "a6000": (155, 38.7),
    "rtx4090": (165, 82.6),
    "l4": (121, 30.3),
    "v100": (15.7, 15.7),
    "t4": (8.1, 8.1),
}


def count(default: int | None, least: int = 1, most: int | None = None) -> Any:
    """Declare an integer field from `least` to `most`, inclusive."""
    return field(default=default, metadata={"strict": True, "ge": least, "le": most})


def number(default: float, **bounds: float) -> Any:
    """Declare a finite float field. `bounds` are pydantic's: `ge`, `gt`, `le` and `lt`."""
    return field(default=default, metadata={"strict": True, "allow_inf_nan": False, **bounds})


def share(default: float) -> Any:
    """Declare a float field from 0 to 1."""
    return number(default, ge=0, le=1)


def opt_in(off: Any, **bounds: Any) -> Any:
    """Declare a field that is left out of recipes, and of their hashes, while it equals `off`.

    Declare every new field this way, with `off` as the behaviour before it existed: the names of
    existing runs then stay the same.
    """
    return field(default=off, metadata={"opt_in": True, **bounds})


def plain(value: Any) -> Any:
    """Convert settings to JSON values, leaving out the opt-in fields that are off."""
    if is_dataclass(value):
        content = {}
        for declared in fields(value):
            current = getattr(value, declared.name)
            is_off = declared.metadata.get("opt_in") and current == declared.default
            if not is_off:
                content[declared.name] = plain(current)
        return content
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


def from_plain(kind: type[T], values: Mapping[str, Any]) -> T:
    """Rebuild the dataclass `kind` from the `values` that `plain` gave.

    This needs no pydantic and checks nothing, so use it only on values that this package wrote.
    """
    hints = get_type_hints(kind)

    def read(hint: Any, value: Any) -> Any:
        nested = [each for each in (hint, *get_args(hint)) if is_dataclass(each)]
        if isinstance(value, dict) and nested:
            return from_plain(cast(type, nested[0]), value)
        return tuple(value) if isinstance(value, list) else value

    return kind(**{name: read(hints[name], value) for name, value in values.items()})


@dataclass(frozen=True)
class DatasetSettings:
    """Which data set to read, and how."""

    source: str = "captions"  # a published source, or a kind of own data
    revision: int = count(1)  # the user raises it when the source's files change
    sizes: dict[str, int] = field(default_factory=dict)  # images per split
    format: str | None = opt_in(None)  # this and the next three say how to read own data
    columns: dict[str, str] | None = opt_in(None)  # each role's column name
    encoding: str | None = opt_in(None)
    reader: str | None = opt_in(None)  # a user's function, as module:name
    leave_out: tuple[str, ...] = opt_in(())  # splits whose files are then not needed
    # Visual Genome only: keep this many regions, those that cover most of their image.
    largest_regions: int | None = opt_in(None, strict=True, ge=1)


@dataclass(frozen=True)
class TextSettings:
    """How texts are tokenized, and tagged with parts of speech."""

    tokenizer: str = "google-bert/bert-base-uncased"
    tagger: Literal["en_core_web_sm", "scenes"] = "en_core_web_sm"
    # With [CLS] and [SEP]. At most 128, because the store keeps word numbers in one byte.
    max_tokens: int = count(40, least=3, most=128)


@dataclass(frozen=True)
class BackboneSettings:
    """A frozen image network whose feature grid stands in for patches."""

    name: str
    size: int = count(224, least=32)  # the side of the network's input, in pixels
    grid: int = count(2)  # the side of the feature grid


@dataclass(frozen=True)
class ImageSettings:
    """How an image is resized and cut into patches, or turned into features."""

    size: int = count(384)  # the short side, in pixels
    patch: int = count(32)  # the side of a patch, in pixels
    backbone: BackboneSettings | None = opt_in(None)
    fast_resize: bool = opt_in(False)  # resize with torch instead of Pillow

    @property
    def grid(self) -> int:
        """The side of the square grid of learned position embeddings."""
        return self.backbone.grid if self.backbone else self.size // self.patch


@dataclass(frozen=True)
class ModelSettings:
    """The transformer's size, and where its first weights come from."""

    width: int = count(768)
    layers: int = count(12)
    heads: int = count(12)
    mlp_ratio: int = count(4)
    dropout: float = number(0.1, ge=0, lt=1)
    init_std: float = number(0.02, gt=0)  # the standard deviation of new weights
    init: str | None = opt_in(None)  # a pretrained ViT to start from
    text_init: str | None = opt_in(None)  # a BERT-like model to start from instead


@dataclass(frozen=True)
class PmiSettings:
    """How n-grams are scored by pointwise mutual information, and how many are kept."""

    score: Literal["paper", "levine"] = "paper"  # see `masking.pmi.score_ngrams`
    min_count: int = count(11, least=0)  # rarer n-grams are not scored
    keep_fraction: float = number(1.0, gt=0, le=1)  # of the scored n-grams of each length
    max_per_length: int = count(800_000)  # the most n-grams kept of each length


@dataclass(frozen=True)
class CorruptionSettings:
    """The shares of selected tokens that become [MASK] or a random token, stay, or are edited."""

    mask: float = share(0.8)
    random: float = share(0.1)
    keep: float = share(0.1)
    edit: float = opt_in(0.0, strict=True, ge=0, le=1)  # a wrong word from a frozen BERT


@dataclass(frozen=True)
class TrainSettings:
    """The length of training and AdamW's settings, shared by pretraining and finetuning."""

    batch_size: int = count(4096)  # examples per optimiser step, over all devices
    steps: int | None = count(None)  # if set, `epochs` is ignored
    epochs: int | None = count(10)
    lr: float = number(1e-4, gt=0)  # the peak learning rate
    warmup: float = share(0.1)  # the share of the steps in which the learning rate rises
    weight_decay: float = number(0.01, ge=0)
    beta1: float = number(0.9, ge=0, lt=1)
    beta2: float = number(0.98, ge=0, lt=1)

    def total_steps(self, examples: int) -> int:
        """Return the optimiser steps of a run over this many examples, rounded up."""
        if self.steps is not None:
            return self.steps
        assert self.epochs is not None
        return -(-self.epochs * examples // self.batch_size)


@dataclass(frozen=True)
class PretrainSettings(TrainSettings):
    """The settings of a pretraining run, besides its model, strategy and rate."""

    max_patches: int = count(200)  # the most patches kept per image and pass
    alignment_weight: float = number(0.1, ge=0)  # the weight of the word-patch alignment loss
    # "corpus" predicts only the tokens that the captions use.
    mlm_vocabulary: Literal["full", "corpus"] = "full"
    corruption: CorruptionSettings = CorruptionSettings()
    # Take an example's wrong image from its neighbour in the batch.
    neighbour_negatives: bool = opt_in(False)
    mlm_image: bool = opt_in(True)  # False gives the MLM pass no patches
    # If set, the masking rate moves linearly from the grid's rate to this one.
    final_rate: float | None = opt_in(None, strict=True, ge=0, le=1)


@dataclass(frozen=True)
class FinetuneSettings(TrainSettings):
    """How a pretrained model is finetuned on one task, and what it is scored on."""

    batch_size: int = count(256)
    train_splits: tuple[str, ...] = ()
    splits: tuple[str, ...] = ("test",)  # the splits that are scored
    head_lr_factor: float = number(1.0, gt=0)  # multiplies the new head's learning rate
    augment: bool = False  # apply RandAugment to training images
    negatives: int = count(15)  # retrieval: wrong captions per image
    min_answer_count: int = count(9)  # questions: how often an answer must occur to be a class
    # For retrieval, score only this many of each image's captions.
    captions_per_image: int | None = opt_in(None, strict=True, ge=1)
    text_only: bool = opt_in(False)  # finetune and score without any patch, as a baseline


@dataclass(frozen=True)
class DualTraining(TrainSettings):
    """Training settings for a dual encoder, whose image encoder has its own learning rate."""

    batch_size: int = count(2048)
    epochs: int | None = count(20)
    lr: float = number(2e-4, gt=0)
    warmup: float = share(0.025)
    weight_decay: float = number(0.02, ge=0)
    beta2: float = number(0.999, ge=0, lt=1)
    image_lr_factor: float = number(0.5, gt=0)  # multiplies `lr` for the image encoder
    augment: bool = False


@dataclass(frozen=True)
class LoggerSettings:
    """A Lightning logger: its class's dotted path, and its arguments."""

    path: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ComputeRequest:
    """The hardware that a study asks for. None of it is part of a run's name."""

    devices: int = count(1)  # processes per run, one per GPU
    threads: int = count(1)  # CPU cores per job
    workers: int = count(0, least=0)  # loader processes per device
    micro_batch: int | None = count(None)  # the most examples per device at a time
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    checkpoint_minutes: float = number(10.0, ge=0)  # between resume checkpoints
    loggers: tuple[LoggerSettings, ...] = ()
    compile: Literal["auto", "on", "off"] = "auto"
    # Whether pairs are scored in fp16, with a recheck in fp32.
    half_scoring: Literal["auto", "on", "off"] = field(
        default="auto", kw_only=True, metadata={"opt_in": True}
    )


@dataclass(frozen=True)
class ComputeSettings(ComputeRequest):
    """The hardware and limits that one job was actually given."""

    nodes: int = 1
    keep_finetuned_weights: bool = True
    hang_minutes: float | None = opt_in(None)  # a step that takes longer ends the job
    # For each rank. None means the rank's share of the machine's memory.
    memory_gb: int | None = opt_in(None)
