"""ViLEM's settings, and the sections of a study that hold them. Defaults are the paper's."""

from dataclasses import dataclass
from typing import Literal

from maskmill.settings import DualTraining, count, number, opt_in, share


@dataclass(frozen=True)
class EncoderSettings:
    """The shape of a transformer encoder."""

    init: str | None = None  # the pretrained model to start from; None starts from random weights
    width: int = count(768)
    layers: int = count(12)
    heads: int = count(12)
    mlp_ratio: int = count(4)


@dataclass(frozen=True)
class ImageEncoderSettings(EncoderSettings):
    """The shape of the ViT, and of its square input."""

    size: int = count(256)  # the image's side, in pixels
    patch: int = count(16)  # a patch's side, in pixels
    frozen: bool = False  # If true, it is not trained, and its outputs are computed once.

    @property
    def grid(self) -> int:
        """The number of patches along one side of the image."""
        return self.size // self.patch


@dataclass(frozen=True)
class VilemSettings:
    """The settings of the model and its losses."""

    image: ImageEncoderSettings = ImageEncoderSettings()
    text: EncoderSettings = EncoderSettings()
    # How many of the first text layers read the image. None means half of the text layers.
    fusion_layers: int | None = count(None)
    embedding: int = count(256)  # the size of the vectors that the contrastive loss compares
    dropout: float = number(0.1, ge=0, lt=1)  # The image encoder has none.
    init_std: float = number(0.02, gt=0)
    temperature: float = number(0.07, ge=0.001, le=0.5)  # the initial value; it is learned
    momentum: float = number(0.995, ge=0, lt=1)  # the decay of the momentum copy's moving average
    queue: int = count(65_536, least=0)  # how many earlier examples are kept as negatives
    distillation: float = share(0.4)  # the momentum copy's share of the contrastive targets
    # The image blocks are split into one group per fusion layer, which reads the last or the first
    # block of its group.
    fusion_blocks: Literal["last", "first"] = opt_in("last")
    # If true, the fusion layers get the image states without the final norm or a linear map.
    raw_states: bool = opt_in(False)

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
    micro_batch: int | None = count(None)


@dataclass(frozen=True)
class VilemTaskSection(VilemPretrainSection):
    """A task's `vilem` section, which says how ViLEM is finetuned on that task."""

    batch_size: int = count(256)
    epochs: int | None = count(5)
    lr: float = number(1e-5, gt=0)
    image_lr_factor: float = number(1.0, gt=0)
    size: int | None = count(None)  # the image's side, in pixels; None keeps the pretraining size


@dataclass(frozen=True)
class VilemSection(VilemSettings):
    """A study's `vilem` section."""

    pretrain: VilemPretrainSection = VilemPretrainSection()
    more_data: tuple[str, ...] = ()  # data sets that the `_more_data` arms add to pretrain.data
