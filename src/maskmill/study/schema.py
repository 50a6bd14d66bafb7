"""What a study file may say. docs/studies.md describes every key."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from maskmill.masking.own import OwnStrategy
from maskmill.masking.strategies import check_rate
from maskmill.settings import (
    ComputeWishes,
    DatasetSettings,
    FinetuneSettings,
    ImageSettings,
    ModelSettings,
    PmiSettings,
    PretrainSettings,
    TextSettings,
    TrainSettings,
    VilemSettings,
    VilemTraining,
    count,
    number,
    share,
)
from maskmill.study.arms import check_arm, split_arm

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Rate = Annotated[float, Field(strict=True, allow_inf_nan=False), AfterValidator(check_rate)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**31)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Strategy = Annotated[str, AfterValidator(check_arm)]
_ONE_OR_MORE = BeforeValidator(_listed)


class Cells(_Section):
    """Every combination of these. Each key takes one value or a list."""

    strategy: Annotated[tuple[Strategy, ...] | None, _ONE_OR_MORE] = None
    rate: Annotated[tuple[Rate, ...] | None, _ONE_OR_MORE] = None
    pretrain_seed: Annotated[tuple[Seed, ...] | None, _ONE_OR_MORE] = None
    finetune_seed: Annotated[tuple[Seed, ...] | None, _ONE_OR_MORE] = None
    task: Annotated[tuple[str, ...] | None, _ONE_OR_MORE] = None


class Grid(_Section):
    strategies: tuple[Strategy, ...] = ("uniform",)
    rates: tuple[Rate, ...] = Field(default=(0.15, 0.6), min_length=1)
    pretrain_seeds: tuple[Seed, ...] = Field(default=(0,), min_length=1)
    finetune_seeds: tuple[Seed, ...] = Field(default=(0,), min_length=1)
    shuffled_control: bool = False
    imported: tuple[Name, ...] = ()
    exclude: tuple[Cells, ...] = ()
    include: tuple[Cells, ...] = ()
    sweep: dict[str, Annotated[tuple[JsonValue, ...], Field(min_length=1)]] = Field(
        default_factory=dict
    )

    @property
    def names(self) -> list[str]:
        """Every strategy as it is listed."""
        included = (name for cells in self.include for name in cells.strategy or ())
        return list(dict.fromkeys([*self.strategies, *included]))

    @property
    def arms(self) -> list[str]:
        """The same without their variants."""
        return list(dict.fromkeys(split_arm(name)[0] for name in self.names))


@dataclass(frozen=True)
class DatasetSection(DatasetSettings):
    path: str | None = None
    images: str | None = None
    jobs: int | None = count(None, most=1000)
    min_coverage: float = share(0.0)


@dataclass(frozen=True)
class PretrainSection(PretrainSettings):
    data: tuple[str, ...] = ()
    keep_out: tuple[str, ...] | None = None
    devices: int | None = count(None)
    micro_batch: int | None = count(None)


@dataclass(frozen=True)
class VilemPretrainSection(VilemTraining):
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


@dataclass(frozen=True)
class RerankSection:
    k: int = count(128)
    by: Literal["vilem", "vilem_baseline"] = "vilem_baseline"
    compare: bool = False


@dataclass(frozen=True)
class TaskSection(FinetuneSettings):
    data: str = ""
    zero_shot: bool = False
    vilem: VilemTaskSection | None = None
    rerank: RerankSection | None = None
    devices: int | None = count(None)
    micro_batch: int | None = count(None)


@dataclass(frozen=True)
class ComputeSection(ComputeWishes):
    group_finetunes: bool = False
    group_pretraining: bool = False


class Analysis(_Section):
    focus: str = "uniform"
    low: Rate = 0.15
    high: Rate = 0.6
    margin: float = Field(default=0.5, strict=True, gt=0, lt=100)


class NotebookSection(_Section):
    path: str | None = None
    parameters: dict[str, JsonValue] = Field(default_factory=dict)


class Study(_Section):
    version: Literal[1] = 1
    title: str = ""
    note: str = ""
    datasets: dict[Name, DatasetSection]
    text: TextSettings = TextSettings()
    images: ImageSettings = ImageSettings()
    model: ModelSettings = ModelSettings()
    vilem: VilemSection | None = None
    editor: str = "google-bert/bert-base-uncased"
    pmi: PmiSettings = PmiSettings()
    pretrain: PretrainSection = PretrainSection()
    tasks: dict[Name, TaskSection] = Field(min_length=1)
    variants: dict[Name, dict[str, JsonValue]] = Field(default_factory=dict)
    grid: Grid = Grid()
    record: str | None = None
    compute: ComputeSection = ComputeSection()
    analysis: Analysis = Analysis()
    notebooks: dict[Name, NotebookSection | None] = Field(default_factory=dict)


class LoadedStudy(Study):
    """With what its names stand for. Its grid lists the arms of its sweep too."""

    varied: dict[str, Study] = Field(default_factory=dict)  # by variant
    own: dict[str, OwnStrategy] = Field(default_factory=dict)

    def variant(self, name: str) -> Study:
        return self.varied[name] if name else self


def settings_of(section: Any, kind: type) -> Any:
    """The part of a study's section that the layers below take."""
    settings = kind(**{field.name: getattr(section, field.name) for field in fields(kind)})
    if isinstance(settings, TrainSettings) and settings.steps is not None:
        return replace(settings, epochs=None)
    return settings
