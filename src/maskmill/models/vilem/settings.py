"""ViLEM's settings, and the sections of a study that hold them. Defaults are the paper's."""

from dataclasses import dataclass
from typing import Literal

from maskmill.settings import DualTraining, count, number, opt_in, share


@dataclass(frozen=True)
class EncoderSettings:
    init: str | None = None
    width: int = count(768)
    layers: int = count(12)
    heads: int = count(12)
    mlp_ratio: int = count(4)


@dataclass(frozen=True)
class ImageEncoderSettings(EncoderSettings):
    size: int = count(256)
    patch: int = count(16)
    frozen: bool = False

    @property
    def grid(self) -> int:
        return self.size // self.patch


@dataclass(frozen=True)
class VilemSettings:
    image: ImageEncoderSettings = ImageEncoderSettings()
    text: EncoderSettings = EncoderSettings()
    fusion_layers: int | None = count(None)
    embedding: int = count(256)
    dropout: float = number(0.1, ge=0, lt=1)
    init_std: float = number(0.02, gt=0)
    temperature: float = number(0.07, ge=0.001, le=0.5)
    momentum: float = number(0.995, ge=0, lt=1)
    queue: int = count(65_536, least=0)
    distillation: float = share(0.4)
    fusion_blocks: Literal["last", "first"] = opt_in("last")  # of each text layer's share of them
    raw_states: bool = opt_in(False)  # The edited paths read them without a norm or a linear map.

    @property
    def depths(self) -> tuple[int, ...]:
        """For each of the first text layers, the image block (from 1) whose patches it reads."""
        layers = self.fusion_layers or max(1, self.text.layers // 2)
        if self.fusion_blocks == "first":
            return tuple(1 + n * self.image.layers // layers for n in range(layers))
        return tuple(-(-n * self.image.layers // layers) for n in range(1, layers + 1))


@dataclass(frozen=True)
class VilemPretrainSection(DualTraining):
    devices: int | None = count(None)
    micro_batch: int | None = count(None)


@dataclass(frozen=True)
class VilemTaskSection(VilemPretrainSection):
    batch_size: int = count(256)
    epochs: int | None = count(5)
    lr: float = number(1e-5, gt=0)
    image_lr_factor: float = number(1.0, gt=0)
    size: int | None = count(None)


@dataclass(frozen=True)
class VilemSection(VilemSettings):
    pretrain: VilemPretrainSection = VilemPretrainSection()
    more_data: tuple[str, ...] = ()
