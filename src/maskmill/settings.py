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
    return field(default=default, metadata={"strict": True, "ge": least, "le": most})


def number(default: float, **bounds: float) -> Any:
    return field(default=default, metadata={"strict": True, "allow_inf_nan": False, **bounds})


def share(default: float) -> Any:
    return number(default, ge=0, le=1)


def opt_in(off: Any, **bounds: Any) -> Any:
    """A field that recipes leave out while it is `off`.

    Declare every new field this way, with `off` as the behaviour before it existed: the names
    of existing runs then stay the same.
    """
    return field(default=off, metadata={"opt_in": True, **bounds})


def plain(value: Any) -> Any:
    """Settings as JSON values, without the opt-in fields that are off."""
    if is_dataclass(value):
        return {
            f.name: plain(getattr(value, f.name))
            for f in fields(value)
            if not (f.metadata.get("opt_in") and getattr(value, f.name) == f.default)
        }
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


def from_plain(kind: type[T], values: Mapping[str, Any]) -> T:
    """Undo `plain` for a dataclass that this package wrote. It needs no pydantic, and checks
    nothing."""
    hints = get_type_hints(kind)

    def read(hint: Any, value: Any) -> Any:
        nested = [each for each in (hint, *get_args(hint)) if is_dataclass(each)]
        if isinstance(value, dict) and nested:
            return from_plain(cast(type, nested[0]), value)
        return tuple(value) if isinstance(value, list) else value

    return kind(**{name: read(hints[name], value) for name, value in values.items()})


@dataclass(frozen=True)
class DatasetSettings:
    source: str = "captions"
    revision: int = count(1)
    sizes: dict[str, int] = field(default_factory=dict)
    format: str | None = opt_in(None)
    columns: dict[str, str] | None = opt_in(None)
    encoding: str | None = opt_in(None)
    reader: str | None = opt_in(None)
    leave_out: tuple[str, ...] = opt_in(())  # splits whose files are then not needed
    largest_regions: int | None = opt_in(None, strict=True, ge=1)  # of Visual Genome's


@dataclass(frozen=True)
class TextSettings:
    tokenizer: str = "google-bert/bert-base-uncased"
    tagger: Literal["en_core_web_sm", "scenes"] = "en_core_web_sm"
    # The store keeps word numbers in one byte.
    max_tokens: int = count(40, least=3, most=128)


@dataclass(frozen=True)
class BackboneSettings:
    """A frozen image network whose feature grid stands in for patches."""

    name: str
    size: int = count(224, least=32)
    grid: int = count(2)


@dataclass(frozen=True)
class ImageSettings:
    size: int = count(384)
    patch: int = count(32)
    backbone: BackboneSettings | None = opt_in(None)
    fast_resize: bool = opt_in(False)

    @property
    def grid(self) -> int:
        """The side of the grid of learned positions."""
        return self.backbone.grid if self.backbone else self.size // self.patch


@dataclass(frozen=True)
class ModelSettings:
    width: int = count(768)
    layers: int = count(12)
    heads: int = count(12)
    mlp_ratio: int = count(4)
    dropout: float = number(0.1, ge=0, lt=1)
    init_std: float = number(0.02, gt=0)
    init: str | None = opt_in(None)
    text_init: str | None = opt_in(None)


@dataclass(frozen=True)
class PmiSettings:
    score: Literal["paper", "levine"] = "paper"
    min_count: int = count(11, least=0)
    keep_fraction: float = number(1.0, gt=0, le=1)
    max_per_length: int = count(800_000)


@dataclass(frozen=True)
class CorruptionSettings:
    """The shares of selected tokens that become [MASK] or a random token, stay, or are edited."""

    mask: float = share(0.8)
    random: float = share(0.1)
    keep: float = share(0.1)
    edit: float = opt_in(0.0, strict=True, ge=0, le=1)  # one of a frozen BERT's candidates


@dataclass(frozen=True)
class TrainSettings:
    batch_size: int = count(4096)
    steps: int | None = count(None)
    epochs: int | None = count(10)
    lr: float = number(1e-4, gt=0)
    warmup: float = share(0.1)
    weight_decay: float = number(0.01, ge=0)
    beta1: float = number(0.9, ge=0, lt=1)
    beta2: float = number(0.98, ge=0, lt=1)

    def total_steps(self, examples: int) -> int:
        if self.steps is not None:
            return self.steps
        assert self.epochs is not None
        return -(-self.epochs * examples // self.batch_size)


@dataclass(frozen=True)
class PretrainSettings(TrainSettings):
    max_patches: int = count(200)
    alignment_weight: float = number(0.1, ge=0)
    mlm_vocabulary: Literal["full", "corpus"] = "full"
    corruption: CorruptionSettings = CorruptionSettings()
    neighbour_negatives: bool = opt_in(False)
    mlm_image: bool = opt_in(True)
    final_rate: float | None = opt_in(None, strict=True, ge=0, le=1)


@dataclass(frozen=True)
class FinetuneSettings(TrainSettings):
    batch_size: int = count(256)
    train_splits: tuple[str, ...] = ()
    splits: tuple[str, ...] = ("test",)
    head_lr_factor: float = number(1.0, gt=0)
    augment: bool = False
    negatives: int = count(15)
    min_answer_count: int = count(9)
    captions_per_image: int | None = opt_in(None, strict=True, ge=1)
    text_only: bool = opt_in(False)


@dataclass(frozen=True)
class DualTraining(TrainSettings):
    """How a dual encoder with a learning rate of its own for images is trained."""

    batch_size: int = count(2048)
    epochs: int | None = count(20)
    lr: float = number(2e-4, gt=0)
    warmup: float = share(0.025)
    weight_decay: float = number(0.02, ge=0)
    beta2: float = number(0.999, ge=0, lt=1)
    image_lr_factor: float = number(0.5, gt=0)
    augment: bool = False


@dataclass(frozen=True)
class LoggerSettings:
    """A Lightning logger: its class's dotted path, and its arguments."""

    path: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ComputeRequest:
    """The hardware that a study asks for. None of it is part of a run's name."""

    devices: int = count(1)
    threads: int = count(1)
    workers: int = count(0, least=0)
    micro_batch: int | None = count(None)
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    checkpoint_minutes: float = number(10.0, ge=0)
    loggers: tuple[LoggerSettings, ...] = ()
    compile: Literal["auto", "on", "off"] = "auto"
    half_scoring: Literal["auto", "on", "off"] = field(
        default="auto", kw_only=True, metadata={"opt_in": True}
    )


@dataclass(frozen=True)
class ComputeSettings(ComputeRequest):
    """What one job was given."""

    nodes: int = 1
    keep_finetuned_weights: bool = True
    hang_minutes: float | None = opt_in(None)
    memory_gb: int | None = opt_in(None)  # for each rank; None is its share of the machine's
