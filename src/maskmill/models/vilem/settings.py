"""ViLEM's settings, and the sections of a study that hold them. Defaults are the paper's."""

from dataclasses import dataclass, fields
from typing import Literal

from maskmill.core.settings import DualTraining, ImageSettings, count, number, opt_in, share


@dataclass(frozen=True)
class EncoderSettings:
    """The shape of a transformer encoder."""

    init: str | None = None
    """The pretrained model to start from: a ViT or DINOv2 for images, and a BERT for text. Null
    starts from random weights. See docs/checkpoints.md#starting-from-pretrained-parts."""
    width: int = count(768)
    """The encoder's hidden size."""
    layers: int = count(12)
    """The number of transformer blocks."""
    heads: int = count(12)
    """The number of attention heads."""
    mlp_ratio: int = count(4)
    """The hidden size of a block's MLP, as a multiple of `width`."""


@dataclass(frozen=True)
class ImageEncoderSettings(EncoderSettings):
    """The shape of the ViT, and of its square input."""

    size: int = count(256)
    """The side of the square input image, in pixels."""
    patch: int = count(16)
    """The side of a patch, in pixels."""
    frozen: bool = False
    """If true, the image encoder is not trained, and its outputs are computed once."""

    @property
    def grid(self) -> int:
        """The number of patches along one side of the image."""
        return self.size // self.patch


@dataclass(frozen=True)
class VilemSettings:
    """The settings of the model and its losses."""

    image: ImageEncoderSettings = ImageEncoderSettings()
    """The image encoder."""
    text: EncoderSettings = EncoderSettings()
    """The text encoder."""
    fusion_layers: int | None = count(None)
    """How many of the first text layers read the image. Null means half of the text layers."""
    embedding: int = count(256)
    """The size of the vectors that the contrastive loss compares."""
    dropout: float = number(0.1, ge=0, lt=1)
    """The text encoder's dropout probability. The image encoder has no dropout."""
    init_std: float = number(0.02, gt=0)
    """The standard deviation of newly initialised weights."""
    temperature: float = number(0.07, ge=0.001, le=0.5)
    """The initial temperature of the contrastive loss. It is then learned."""
    momentum: float = number(0.995, ge=0, lt=1)
    """The decay of the momentum model's moving average."""
    queue: int = count(65_536, least=0)
    """How many earlier examples are kept as negatives. The queue is cut to the training set's size
    minus one batch."""
    distillation: float = share(0.4)
    """The momentum model's share of the contrastive targets, which is reached after one epoch."""
    # `VilemSection` describes these two. A stored recipe that lacks them means these values.
    fusion_blocks: Literal["last", "first"] = opt_in("last")
    raw_states: bool = opt_in(False)

    @property
    def images(self) -> ImageSettings:
        """The size of the input, in the form that a study's `images` has."""
        return ImageSettings(self.image.size, self.image.patch)

    @property
    def pretrained(self) -> tuple[str | None, ...]:
        """The names of the networks that the model starts from."""
        return self.image.init, self.text.init

    @property
    def depths(self) -> tuple[int, ...]:
        """For each fusion layer, the image block whose patches it reads, counted from 1."""
        layers = self.fusion_layers or max(1, self.text.layers // 2)
        if self.fusion_blocks == "first":
            return tuple(1 + n * self.image.layers // layers for n in range(layers))
        # -(-a // b) is a / b, rounded up.
        return tuple(-(-n * self.image.layers // layers) for n in range(1, layers + 1))


@dataclass(frozen=True)
class VilemPretrainSection(DualTraining):
    """A study's `vilem.pretrain`: the training settings, and the hardware to train on."""

    devices: int | None = count(None)
    """Overrides `compute.devices` for these runs."""
    micro_batch: int | None = count(None)
    """Overrides `compute.micro_batch` for these runs."""


@dataclass(frozen=True)
class VilemTaskSection(VilemPretrainSection):
    """A task's `vilem` section, which says how ViLEM is finetuned on that task."""

    batch_size: int = count(256)
    epochs: int | None = count(5)
    lr: float = number(1e-5, gt=0)
    image_lr_factor: float = number(1.0, gt=0)
    size: int | None = count(None)
    """The side of the input image, in pixels. Null keeps the pretraining size."""


@dataclass(frozen=True)
class VilemSection(VilemSettings):
    """A study's `vilem` section."""

    fusion_blocks: Literal["last", "first"] = "first"
    """The image blocks are split into one group per fusion layer, and each layer reads the first or
    the last block of its group. With 12 blocks and 6 layers, those are blocks 1, 3, ... 11 or 2,
    4, ... 12."""
    raw_states: bool | None = None  # type: ignore[assignment]
    """If true, the fusion layers read the image blocks' outputs without the final norm, and add
    [CLS] without a linear map. Both encoders must then have the same width. Null means true if
    they have."""
    pretrain: VilemPretrainSection = VilemPretrainSection()
    """How ViLEM is pretrained."""
    more_data: tuple[str, ...] = ()
    """The data sets that the `_more_data` arms add to `pretrain.data`."""

    @property
    def model(self) -> VilemSettings:
        """The model's settings, as a recipe holds them."""
        values = {each.name: getattr(self, each.name) for each in fields(VilemSettings)}
        if self.raw_states is None:
            values["raw_states"] = self.image.width == self.text.width
        return VilemSettings(**values)
