"""What a study file may say. docs/studies.md describes every key."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from maskmill import limits
from maskmill.masking.plugin import PluginStrategy
from maskmill.masking.strategies import check_rate
from maskmill.models.families import DEFAULT_FAMILY, check_family_name
from maskmill.models.vilem.settings import VilemSection, VilemTaskSection
from maskmill.objectives.registry import check_objective_name
from maskmill.plugins import Plugin
from maskmill.settings import (
    ComputeRequest,
    DatasetSettings,
    FinetuneSettings,
    ImageSettings,
    ModelSettings,
    PmiSettings,
    PretrainSettings,
    TextSettings,
    TrainSettings,
    count,
    share,
)
from maskmill.study.arms import check_arm, split_arm
from maskmill.study.metrics import check_metric_name

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Rate = Annotated[float, Field(strict=True, allow_inf_nan=False), AfterValidator(check_rate)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
ObjectiveName = Annotated[str, AfterValidator(check_objective_name)]
Weight = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0)]
S = TypeVar("S")


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Strategy = Annotated[str, AfterValidator(check_arm)]
_ONE_OR_MORE = BeforeValidator(_listed)


class GridFilter(_Section):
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
    exclude: tuple[GridFilter, ...] = ()
    include: tuple[GridFilter, ...] = ()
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
    threads: int | None = count(None, most=256)  # of each job of a crawl
    max_rejected: float = share(limits.REJECTED_SHARE)
    max_unknown: float = share(limits.UNKNOWN_SHARE)


@dataclass(frozen=True)
class ModelSection(ModelSettings):
    options: dict[str, JsonValue] = field(default_factory=dict)  # of a user's family


@dataclass(frozen=True)
class PretrainSection(PretrainSettings):
    data: tuple[str, ...] = ()
    objectives: dict[ObjectiveName, Weight] = field(default_factory=dict)
    strategy_options: dict[str, JsonValue] = field(default_factory=dict)
    snapshots: tuple[Annotated[int, Field(strict=True, ge=1)], ...] = ()
    keep_out: tuple[str, ...] | None = None
    devices: int | None = count(None)
    micro_batch: int | None = count(None)


@dataclass(frozen=True)
class RerankSection:
    k: int = count(128)
    by: Literal["vilem", "vilem_baseline"] = "vilem_baseline"
    compare: bool = False


@dataclass(frozen=True)
class TaskSection(FinetuneSettings):
    data: str = ""
    zero_shot: bool = False
    finetune: bool = True
    scorer: Literal["auto", "joint", "dual"] = "auto"
    metrics: tuple[Annotated[str, AfterValidator(check_metric_name)], ...] = ()
    vilem: VilemTaskSection | None = None
    rerank: RerankSection | None = None
    devices: int | None = count(None)
    micro_batch: int | None = count(None)


@dataclass(frozen=True)
class ComputeSection(ComputeRequest):
    group_finetunes: bool = False
    group_pretraining: bool = False


class Side(_Section):
    """The runs on one side of a contrast. Each key takes one value or a list."""

    strategy: Annotated[tuple[str, ...] | None, _ONE_OR_MORE] = None
    rate: Annotated[tuple[Rate, ...] | None, _ONE_OR_MORE] = None
    family: Annotated[tuple[str, ...] | None, _ONE_OR_MORE] = None
    task: Annotated[tuple[str, ...] | None, _ONE_OR_MORE] = None


class Contrast(_Section):
    """a minus b."""

    a: Side
    b: Side
    task: Annotated[tuple[str, ...] | None, _ONE_OR_MORE] = None
    split: Annotated[tuple[str, ...] | None, _ONE_OR_MORE] = None
    metric: Annotated[tuple[str, ...] | None, _ONE_OR_MORE] = None


class Claim(Contrast):
    text: str = Field(min_length=1)
    expect: Literal["higher", "lower", "no_worse", "equivalent"] = "higher"
    margin: float | None = Field(default=None, strict=True, gt=0, lt=100)


class Analysis(_Section):
    focus: str = "uniform"
    low: Rate = 0.15
    high: Rate = 0.6
    margin: float = Field(default=0.5, strict=True, gt=0, lt=100)
    contrasts: dict[Name, Contrast | None] = Field(default_factory=dict)
    claims: dict[Name, Claim | None] = Field(default_factory=dict)
    exploratory: tuple[str, ...] = ()

    @property
    def parameters(self) -> dict[str, Any]:
        """What the notebooks are given."""
        return self.model_dump(include={"focus", "low", "high", "margin"})


class NotebookSection(_Section):
    path: str | None = None
    parameters: dict[str, JsonValue] = Field(default_factory=dict)


class Budget(_Section):
    gpu_hours: float | None = Field(default=None, strict=True, gt=0, allow_inf_nan=False)


class Study(_Section):
    version: Literal[1] = 1
    title: str = ""
    note: str = ""
    datasets: dict[Name, DatasetSection]
    text: TextSettings = TextSettings()
    images: ImageSettings = ImageSettings()
    family: Annotated[str, AfterValidator(check_family_name)] = DEFAULT_FAMILY
    model: ModelSection = ModelSection()
    vilem: VilemSection | None = None
    editor: str = "google-bert/bert-base-uncased"
    pmi: PmiSettings = PmiSettings()
    pretrain: PretrainSection = PretrainSection()
    tasks: dict[Name, TaskSection] = Field(min_length=1)
    variants: dict[Name, dict[str, JsonValue]] = Field(default_factory=dict)
    grid: Grid = Grid()
    record: str | None = None
    compute: ComputeSection = ComputeSection()
    budget: Budget = Budget()
    analysis: Analysis = Analysis()
    labels: dict[str, Annotated[str, Field(min_length=1)] | None] = Field(default_factory=dict)
    notebooks: dict[Name, NotebookSection | None] = Field(default_factory=dict)


class LoadedStudy(Study):
    """With what its names stand for. Its grid lists the arms of its sweep too."""

    varied: dict[str, Study] = Field(default_factory=dict)  # by variant
    own: dict[str, PluginStrategy] = Field(default_factory=dict)  # the user's strategies
    plugins: dict[str, Plugin] = Field(default_factory=dict)  # objectives, families and metrics
    folders: dict[str, str] = Field(default_factory=dict)  # of pretrained models, by their names

    def variant(self, name: str) -> Study:
        return self.varied[name] if name else self


def settings_of(section: object, kind: type[S]) -> S:
    """Return the part of a study's section that the layers below take."""
    values = {each.name: getattr(section, each.name) for each in fields(kind)}  # type: ignore[arg-type]
    if issubclass(kind, TrainSettings) and values["steps"] is not None:
        values["epochs"] = None
    return kind(**values)
