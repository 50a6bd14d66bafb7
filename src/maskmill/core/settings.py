"""Settings as frozen dataclasses. `maskmill.study` validates them; every layer reads them.

A field's metadata holds its bounds, which pydantic enforces. Defaults are the paper's.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, is_dataclass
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
    """Convert settings to JSON values, leaving out the opt-in fields that are off.

    A dataclass that is stored under other names than its fields have defines `as_stored`.
    """
    if is_dataclass(value):
        content = {}
        for declared in fields(value):
            current = getattr(value, declared.name)
            is_off = declared.metadata.get("opt_in") and current == declared.default
            if declared.metadata.get("hashed", True) and not is_off:
                content[declared.name] = plain(current)
        return value.as_stored(content) if hasattr(value, "as_stored") else content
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

    source: str = "captions"
    """The name of a published data set, or the kind of your own data: `captions`, `questions`,
    `statements`, `statement_pairs`, `choices` or `classes`. See docs/data.md#sources and
    docs/own-data.md#columns."""
    revision: int = count(1)
    """Raise this number when the source's files change, so that new runs are made."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The number of images in each split, for the sources that let you choose it."""
    format: str | None = opt_in(None)
    """Your own data: the file format. Null detects it. See docs/own-data.md#formats."""
    columns: dict[str, str] | None = opt_in(None)
    """Your own data: the name of the column for each role, such as `{text: prompt}`."""
    encoding: str | None = opt_in(None)
    """Your own data: the text encoding, if it is not UTF-8, UTF-16 or Windows-1252."""
    reader: str | None = opt_in(None)
    """Your own data: a function that yields the records, as `module:name`. See
    docs/own-data.md#reading-any-other-layout."""
    leave_out: tuple[str, ...] = opt_in(())
    """VQA2: splits to do without, whose files are then not needed. See docs/data.md#vqa2."""
    largest_regions: int | None = opt_in(None, strict=True, ge=1)
    """Visual Genome: keep this many phrases, those whose regions cover most of their image. See
    docs/data.md#visual-genome."""


@dataclass(frozen=True)
class TextSettings:
    """How texts are tokenized, and tagged with parts of speech."""

    tokenizer: str = "google-bert/bert-base-uncased"
    """A fast tokenizer that has a mask token, as a Hugging Face name or a folder. `scenes` is the
    built-in tokenizer for generated scenes."""
    tagger: str = "en_core_web_sm"
    """The part-of-speech tagger: an installed spaCy model for the captions' language, such as
    de_core_news_sm. `scenes` works only on generated scenes."""
    max_tokens: int = count(40, least=3, most=128)
    """The length to which a text is cut, counting [CLS] and [SEP]. It can be at most 128, because
    the store keeps word numbers in one byte."""


@dataclass(frozen=True)
class BackboneSettings:
    """A frozen image network whose feature grid stands in for patches."""

    name: str
    """An image model of timm or transformers. See
    docs/checkpoints.md#starting-from-pretrained-parts."""
    size: int = count(224, least=32)
    """The side of the backbone's input, in pixels."""
    grid: int = count(2)
    """The backbone's feature map is averaged down to this many cells a side."""
    crops: bool = opt_in(False)
    """Encode each cell from its own crop of the image, as image masking needs. An image then takes
    `grid` x `grid` passes."""


@dataclass(frozen=True)
class ImageSettings:
    """How an image is resized and cut into patches, or turned into features."""

    size: int = count(384)
    """The length to which an image's short side is resized, in pixels."""
    patch: int = count(32)
    """The side of a patch, in pixels."""
    backbone: BackboneSettings | None = opt_in(None)
    """A frozen image model, whose grid of features takes the place of the patches."""
    fast_resize: bool = opt_in(False)
    """Resize with torch, which is faster than Pillow, which ViLT used. A few pixels then differ by
    1 or 2 in 255. See docs/performance.md."""
    divisor: int | None = opt_in(None, strict=True, ge=1)
    """Each side is rounded down to a multiple of this many pixels. Null means `patch`."""
    crop: bool = opt_in(False)
    """For a family that takes squares: resize the short side and cut out the middle, as CLIP does.
    If false, the whole image is stretched to a square."""
    resample: Literal["bicubic", "bilinear"] = opt_in("bicubic")
    """For a family that takes squares: how an image is resized."""

    @property
    def grid(self) -> int:
        """The side of the square grid of learned position embeddings."""
        return self.backbone.grid if self.backbone else self.size // self.patch

    @property
    def most_patches(self) -> int:
        """The most patches that an image can have. Its long side is at most 1333/800 of `size`."""
        return self.grid * (self.grid if self.backbone else self.size * 1333 // 800 // self.patch)


@dataclass(frozen=True)
class ModelSettings:
    """The transformer's size, and where its first weights come from."""

    width: int = count(768)
    """The transformer's hidden size."""
    layers: int = count(12)
    """The number of transformer blocks."""
    heads: int = count(12)
    """The number of attention heads."""
    mlp_ratio: int = count(4)
    """The hidden size of a block's MLP, as a multiple of `width`."""
    dropout: float = number(0.1, ge=0, lt=1)
    """The dropout probability."""
    init_std: float = number(0.02, gt=0)
    """The standard deviation of newly initialised weights."""
    init: str | None = opt_in(None)
    """A pretrained ViT to start from, in timm's or transformers' layout. See
    docs/checkpoints.md#starting-from-pretrained-parts."""
    text_init: str | None = opt_in(None)
    """A pretrained BERT, RoBERTa or DistilBERT to start from, instead of a ViT."""
    checkpoint: str | None = opt_in(None)
    """A ViLT, CLIP or SigLIP whose pretraining is continued, as a Hugging Face name or a folder.
    Its family, shape, tokenizer and preprocessing come with it. See docs/checkpoints.md."""

    @property
    def pretrained(self) -> tuple[str | None, ...]:
        """The names of the networks that the model starts from."""
        return self.init, self.text_init, self.checkpoint


@dataclass(frozen=True)
class PmiSettings:
    """How n-grams are scored by pointwise mutual information, and how many are kept."""

    score: Literal["paper", "levine"] = "paper"
    """How an n-gram is scored: by the masking paper's formula, or by that of Levine et al. See
    docs/masking.md#the-pmi-table."""
    min_count: int = count(11, least=0)
    """An n-gram must occur this many times to be scored."""
    keep_fraction: float = number(1.0, gt=0, le=1)
    """The share of the scored n-grams of each length that is kept, best first."""
    max_per_length: int = count(800_000)
    """The largest number of n-grams kept of each length."""


@dataclass(frozen=True)
class CorruptionSettings:
    """The shares of selected tokens that become [MASK] or a random token, stay, or are edited."""

    mask: float = share(0.8)
    """The share of the selected tokens that become [MASK]."""
    random: float = share(0.1)
    """The share that become a random token."""
    keep: float = share(0.1)
    """The share that stay unchanged."""
    edit: float = opt_in(0.0, strict=True, ge=0, le=1)
    """The share that become a wrong word from the study's `editor`."""


@dataclass(frozen=True)
class ImageMasking:
    """Which patches are left out of the model's input in pretraining."""

    strategy: str = "random"
    """`random`, `block`, or your own as `module:name`. See docs/image-masking.md."""
    rate: float = number(0.5, ge=0, lt=1)
    """The share of an image's patches to leave out. With 0, images stay whole."""


@dataclass(frozen=True)
class OptimizerSettings:
    """An optimiser: its class's dotted path, and its arguments."""

    path: str
    """The dotted path of an installed optimiser's class, such as `torch.optim.SGD`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The class's arguments, other than `lr` and `weight_decay`, which have their own keys."""


@dataclass(frozen=True)
class TrainSettings:
    """The length of training and the optimiser's settings, for pretraining and finetuning."""

    batch_size: int = count(4096)
    """The number of examples in one optimiser step, over all devices."""
    steps: int | None = count(None)
    """The length of training in optimiser steps. If it is set, `epochs` is ignored."""
    epochs: int | None = count(10)
    """The length of training in passes over the data."""
    lr: float = number(1e-4, gt=0)
    """The peak learning rate."""
    warmup: float = share(0.1)
    """The share of the steps in which the learning rate rises to its peak."""
    weight_decay: float = number(0.01, ge=0)
    """The optimiser's weight decay. Biases and the gains of norms have none."""
    beta1: float = number(0.9, ge=0, lt=1)
    """The optimiser's first beta."""
    beta2: float = number(0.98, ge=0, lt=1)
    """The optimiser's second beta."""
    _: KW_ONLY
    schedule: Literal["linear", "cosine", "constant"] | None = opt_in(None)
    """The learning rate after the warm-up. It falls to 0 along a line or a cosine, or it stays
    constant. Null means the family's own: `linear` for ViLT, and `cosine` for ViLEM."""
    clip_norm: float | None = opt_in(None, strict=True, allow_inf_nan=False, gt=0)
    """If set, a step's gradient is scaled down so that its norm is at most this."""
    optimizer: OptimizerSettings | None = opt_in(None)
    """The optimiser. Null means AdamW. See docs/training.md#another-optimiser."""
    freeze: tuple[str, ...] = opt_in(())
    """Patterns for the names of parameters that are not trained, such as `transformer.blocks.0` or
    `*.bias`. See docs/training.md#freezing-parameters."""

    def total_steps(self, examples: int) -> int:
        """Return the optimiser steps of a run over this many examples, rounded up.

        A budget of FLOPs gives 0, since its steps are known only once they have been counted.
        """
        if self.steps is not None:
            return self.steps
        return -(-(self.epochs or 0) * examples // self.batch_size)


@dataclass(frozen=True)
class PretrainSettings(TrainSettings):
    """The settings of a pretraining run, besides its model, strategy and rate."""

    flops: float | None = field(
        default=None,
        kw_only=True,
        metadata={"opt_in": True, "strict": True, "allow_inf_nan": False, "gt": 0},
    )
    """The length of pretraining as a budget of FLOPs, such as 1e15, in place of `steps` or
    `epochs`. Every arm, ViLEM's too, takes as many steps as fit in it. See docs/compute.md."""
    max_patches: int = count(200)
    """The largest number of patches that pretraining keeps of an image, drawn at random."""
    alignment_weight: float = number(0.1, ge=0)
    """The weight of the word-patch alignment loss."""
    mlm_vocabulary: Literal["full", "corpus"] = "full"
    """With `corpus`, MLM predicts only the tokens that the captions use, which makes a small model
    much faster."""
    corruption: CorruptionSettings = CorruptionSettings()
    """What happens to the tokens that the strategy selects."""
    neighbour_negatives: bool = opt_in(False)
    """Take an example's wrong image from its neighbour in the batch, which is faster to load. That
    image may come from another data set. See docs/performance.md."""
    mlm_image: bool = opt_in(True)
    """If false, the MLM pass gets no image patches."""
    final_rate: float | None = opt_in(None, strict=True, ge=0, le=1)
    """If set, the masking rate moves linearly from the grid's rate to this one during training. The
    run's curves show the realised rate."""
    image_masking: ImageMasking | None = opt_in(None)
    """Which patches are left out of the input of every objective. Null leaves images whole."""
    masked_inputs: tuple[str, ...] = opt_in(())
    """The objectives that get the corrupted caption in place of the clean one, such as
    `[contrastive]`. See docs/masking.md#masked-captions-in-other-losses."""
    augment: bool = opt_in(False)
    """Apply ViLT's RandAugment to the training images."""
    image_lr_factor: float = opt_in(1.0, strict=True, gt=0, allow_inf_nan=False)
    """Multiplies the learning rate of the image encoder, in a CLIP or a SigLIP."""


@dataclass(frozen=True)
class FinetuneSettings(TrainSettings):
    """How a pretrained model is finetuned on one task, and what it is scored on."""

    batch_size: int = count(256)
    train_splits: tuple[str, ...] = ()
    """The splits to train on. If empty, the source's own training splits are used."""
    splits: tuple[str, ...] = ("test",)
    """The splits to score. Use `[dev]` while you tune settings. A training split is refused."""
    head_lr_factor: float = number(1.0, gt=0)
    """Multiplies the learning rate of the task's new head."""
    augment: bool = False
    """Apply ViLT's RandAugment to the training images."""
    negatives: int = count(15)
    """Retrieval, choices and classes: the number of wrong texts for each training image."""
    min_answer_count: int = count(9)
    """Questions: how often an answer must occur in training to become a class."""
    captions_per_image: int | None = opt_in(None, strict=True, ge=1)
    """Retrieval: score only this many captions of each image, the first ones. The report then says
    so. Null scores all of them."""
    text_only: bool = opt_in(False)
    """Finetune and score without any image patches, as a baseline."""
    prompts: tuple[str, ...] = opt_in(())
    """Classes: the texts that stand for a class, each with `{}` in place of its name. If empty,
    `a photo of a {}.` is used."""
    wrong_captions: tuple[Literal["replace", "swap"], ...] = opt_in(())
    """Captions: make this a `choices` task, whose wrong captions these rules make."""


@dataclass(frozen=True)
class DualTraining(TrainSettings):
    """Training settings for a dual encoder, whose image encoder has its own learning rate."""

    batch_size: int = count(2048)
    epochs: int | None = count(20)
    lr: float = number(2e-4, gt=0)
    warmup: float = share(0.025)
    weight_decay: float = number(0.02, ge=0)
    beta2: float = number(0.999, ge=0, lt=1)
    image_lr_factor: float = number(0.5, gt=0)
    """Multiplies the learning rate of the image encoder."""
    augment: bool = False
    """Apply ViLT's RandAugment to the training images."""


@dataclass(frozen=True)
class LoggerSettings:
    """A Lightning logger: its class's dotted path, and its arguments."""

    path: str
    """The dotted path of the logger's class, such as `pytorch_lightning.loggers.CSVLogger`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The class's arguments. In them, `{run}` stands for the run's name, `{name}` for that name
    with its variant in place of the hash, and `{folder}` for its folder."""


@dataclass(frozen=True)
class ComputeRequest:
    """The hardware that a study asks for. None of it is part of a run's name."""

    devices: int = count(1)
    """The number of processes in a run, one per GPU. The site file can change it, and a machine
    with fewer GPUs lowers it."""
    threads: int = count(1)
    """The CPU cores for each job. Snakemake runs as many jobs at once as `--cores` allows."""
    workers: int | None = count(None, least=0)
    """The data loader's worker processes for each device. Null gives a GPU all but one of its share
    of the CPUs, and gives a run on a CPU none."""
    micro_batch: int | None = count(None)
    """The largest number of examples on a device at a time. Gradient accumulation makes up the
    batch, and a value that does not divide the batch is refused. Null means the whole batch on a
    CPU, and as many as fit on a GPU."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device to train on."""
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    """The precision of training. `auto` is `bf16-mixed` on a GPU that supports it, and otherwise
    `32-true`."""
    checkpoint_minutes: float = number(10.0, ge=0)
    """The time between the checkpoints that a stopped run resumes from."""
    loggers: tuple[LoggerSettings, ...] = ()
    """A list of Lightning loggers to use besides CSV and TensorBoard. See
    docs/studies.md#adding-a-logger."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Whether ViLT uses torch.compile. See docs/performance.md."""
    half_scoring: Literal["auto", "on", "off"] = field(
        default="auto", kw_only=True, metadata={"opt_in": True}
    )
    """Whether retrieval scores all pairs in fp16, and then rechecks in fp32 the scores that could
    change a recall. `auto` does so on a GPU, unless `precision` is `32-true`. See
    docs/outcomes.md#scoring-in-half-precision."""


@dataclass(frozen=True)
class ComputeSettings(ComputeRequest):
    """The hardware and limits that one job was actually given."""

    workers: int = 0
    nodes: int = 1
    keep_finetuned_weights: bool = True
    hang_minutes: float | None = opt_in(None)  # a step that takes longer ends the job
    # For each rank. None means the rank's share of the machine's memory.
    memory_gb: int | None = opt_in(None)
    runs_per_gpu: int | None = opt_in(None)  # None follows the measured memory and the CPUs.
