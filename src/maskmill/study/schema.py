"""What a study file may say. docs/study-keys.md is generated from the fields' docstrings."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from maskmill.core import limits
from maskmill.core.plugins import Plugin
from maskmill.core.settings import (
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
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import CHOOSING
from maskmill.masking.plugin import PluginStrategy
from maskmill.models.families import DEFAULT_FAMILY, check_family_name
from maskmill.models.vilem.settings import VilemSection, VilemTaskSection
from maskmill.objectives.registry import check_objective_name
from maskmill.study.analysis import Analysis, NotebookSection
from maskmill.study.arms import check_arm, split_arm
from maskmill.study.keys import ONE_OR_MORE, Name, Rate, Section
from maskmill.study.metrics import check_metric_name

Seed = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
ObjectiveName = Annotated[str, AfterValidator(check_objective_name)]
Weight = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0)]
Doubt = Literal[
    "unquoted_commas",
    "line_breaks",
    "new_split",
    "numeric_labels",
    "unspaced_text",
    "english_tags",
    "missing_files",
]
S = TypeVar("S")


Strategy = Annotated[str, AfterValidator(check_arm)]


class GridFilter(Section):
    """An entry of `grid.include` or `grid.exclude`: every combination of these values.

    Each key takes one value or a list. A key that is left out stands for all of the grid's.
    """

    strategy: Annotated[tuple[Strategy, ...] | None, ONE_OR_MORE] = None
    """One arm or a list. Null means all of the grid's."""
    rate: Annotated[tuple[Rate, ...] | None, ONE_OR_MORE] = None
    """One masking rate or a list. Null means all of the grid's."""
    pretrain_seed: Annotated[tuple[Seed, ...] | None, ONE_OR_MORE] = None
    """One pretraining seed or a list. Null means all of the grid's."""
    finetune_seed: Annotated[tuple[Seed, ...] | None, ONE_OR_MORE] = None
    """One finetuning seed or a list. Null means all of the grid's."""
    task: Annotated[tuple[str, ...] | None, ONE_OR_MORE] = None
    """One task or a list. Null means all of the study's."""


class Grid(Section):
    strategies: tuple[Strategy, ...] = ("uniform",)
    """The arms to train. The built-in strategies are `uniform`, `whole_word`, `noun_verb`, `span`
    and `pmi`, and the suffix `_matched` holds every caption to the rate. See
    docs/studies.md#variants-and-ablations, docs/extending.md#your-own-strategy and
    docs/vilem.md#arms."""
    rates: tuple[Rate, ...] = Field(default=(0.15, 0.6), min_length=1)
    """The masking rates, each from 0 to 1."""
    pretrain_seeds: tuple[Seed, ...] = Field(default=(0,), min_length=1)
    """Each config is pretrained once with each of these seeds."""
    finetune_seeds: tuple[Seed, ...] = Field(default=(0,), min_length=1)
    """Each pretrained model is finetuned on each task once with each of these seeds."""
    shuffled_control: bool = False
    """Also pretrain `uniform` at 0.15 with seed 0 on captions paired with wrong images, and score
    its retrieval, as a control."""
    imported: tuple[Name, ...] = ()
    """Imported models to finetune beside the grid. See
    docs/models.md#importing-a-vilt-checkpoint."""
    baselines: dict[Name, str] = Field(default_factory=dict)
    """Public checkpoints to score as they are, each a Hugging Face name or a folder, under a name
    of your choice. See docs/checkpoints.md#scoring-a-baseline."""
    exclude: tuple[GridFilter, ...] = ()
    """A list of combinations to take out of the grid. See
    docs/studies.md#running-part-of-a-grid."""
    include: tuple[GridFilter, ...] = ()
    """A list of combinations to add, after `exclude` has been applied."""
    sweep: dict[str, Annotated[tuple[JsonValue, ...], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    """Maps dotted keys to lists of values. Every combination becomes a variant. See
    docs/studies.md#sweeping-a-setting."""

    @property
    def names(self) -> list[str]:
        """Every arm that `strategies` or `include` lists, with its variant."""
        included = (name for cells in self.include for name in cells.strategy or ())
        return list(dict.fromkeys([*self.strategies, *included]))

    @property
    def arms(self) -> list[str]:
        """The distinct arms of `names`, without their variants."""
        return list(dict.fromkeys(split_arm(name)[0] for name in self.names))


class Winner(Section):
    """The settings that an earlier search chose for one arm at one rate."""

    strategy: str
    """The arm, as the scores name it."""
    rate: Rate | None = None
    """The masking rate. Null means all of the arm's."""
    settings: dict[str, JsonValue] = Field(min_length=1)
    """Maps dotted keys to their values."""


class Tune(Section):
    over: dict[str, Annotated[tuple[JsonValue, ...], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    """Maps dotted keys to lists of values. Every arm and rate tries each combination on dev, and
    keeps its best. See docs/rounds.md#tuning-every-arm."""
    task: str | None = None
    """The task whose dev score decides. Null means the study's only task."""
    seeds: tuple[Seed, ...] = Field(default=(1000,), min_length=1)
    """Each combination is trained once with each of these seeds. The winners get other seeds."""
    winners: tuple[Winner, ...] = ()
    """Arms and rates that are not searched, with their settings, as an earlier search printed
    them. See docs/rounds.md#using-the-winners-in-another-study."""


@dataclass(frozen=True)
class DatasetSection(DatasetSettings):
    path: str | None = None
    """Your own data: the table, folder or shards. The path starts beside the study file, or else in
    the data folder."""
    images: str | None = None
    """Your own data: a folder, zip or tar of images. Null means the table's folder."""
    jobs: int | None = count(None, most=1000)
    """How many jobs share the crawling and preparing. Null chooses by the data set's size."""
    min_coverage: float = share(0.5)
    """For a list of URLs: the study stops if less than this share of the links work."""
    threads: int | None = count(None, most=256)
    """For a list of URLs: how many links each job has open at once. Null chooses by the source. See
    docs/fetching.md#crawling-a-list-of-urls."""
    max_rejected: float = share(limits.REJECTED_SHARE)
    """The study stops if more than this share of the records are faulty. See
    docs/data.md#rejected-records."""
    max_unknown: float = share(limits.UNKNOWN_SHARE)
    """The study stops if more than this share of the tokens are [UNK]."""
    max_cut: float | None = field(default=None, metadata={"strict": True, "ge": 0, "le": 1})
    """The study stops if more than this share of the texts are longer than `text.max_tokens`. Null
    means 0.1 for your own data, and no limit for a published data set."""
    accept: tuple[Doubt, ...] = ()
    """Your own data: doubts that would stop the study, and that you have looked into. See
    docs/own-data.md#when-maskmill-stops-to-ask."""


@dataclass(frozen=True)
class ModelSection(ModelSettings):
    options: dict[str, JsonValue] = field(default_factory=dict)
    """Further settings for a family of your own. See docs/extending.md#your-own-model."""


@dataclass(frozen=True)
class PretrainSection(PretrainSettings):
    data: tuple[str, ...] = ()
    """The names of the data sets to pretrain on."""
    objectives: dict[ObjectiveName, Weight] = field(default_factory=dict)
    """The weight of each loss, by its name. These override the family's defaults. See
    docs/losses.md#choosing-the-losses."""
    alignment_weight: Weight | None = None  # type: ignore[assignment]
    """The weight of word-patch alignment, in those families that have this loss by default. Null
    keeps the family's weight. `objectives.alignment` overrides it."""
    literal_rates: bool = False
    """Let `span` and `noun_verb` mask more than the rate, as the masking paper's wording makes
    them. By default they keep to it. See docs/masking.md#how-each-strategy-selects-tokens."""
    strategy_options: dict[str, JsonValue] = field(default_factory=dict)
    """Keyword arguments for your own strategies. See
    docs/extending.md#what-else-a-strategy-can-ask-for."""
    snapshots: tuple[Annotated[int, Field(strict=True, ge=1)], ...] = ()
    """Steps after which the weights are also kept and scored. See
    docs/studies.md#scoring-snapshots-during-pretraining."""
    keep_out: tuple[str, ...] | None = None
    """The data sets whose evaluation images are removed from the pretraining data. Null means those
    of all the tasks. See docs/data.md#keeping-evaluation-images-out-of-pretraining."""
    devices: int | None = count(None)
    """Overrides `compute.devices` for these runs."""
    micro_batch: int | None = count(None)
    """Overrides `compute.micro_batch` for these runs."""


@dataclass(frozen=True)
class RerankSection:
    k: int = count(128)
    """How many of the dual encoder's best items are reranked for each query."""
    by: Literal["vilem", "vilem_baseline"] = "vilem_baseline"
    """The arm of the dual encoder that makes the shortlist."""
    compare: bool = False
    """Also score all pairs, and time the three methods: all pairs, reranking, and the dual encoder
    alone."""


@dataclass(frozen=True)
class TaskSection(FinetuneSettings):
    data: str = ""
    """The name of the task's data set. Its source decides the kind of task."""
    zero_shot: bool = False
    """Retrieval: also score the pretrained model, as the task `NAME_zero_shot`."""
    finetune: bool | None = None
    """If false, score only the pretrained model, as the task `NAME`. The report then says so. Null
    means false for choices and classes, and otherwise true."""
    prompts: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """Classes: one text or a list, each with `{}` in place of a class's name. If empty,
    `a photo of a {}.` is used. See docs/zero-shot.md#classes."""
    wrong_captions: Annotated[tuple[Literal["replace", "swap"], ...], ONE_OR_MORE] = ()
    """Captions: one rule or a list. Each makes a wrong caption from a right one, and so this
    becomes a task of choices. See docs/zero-shot.md#making-wrong-captions."""
    scorer: Literal["auto", "joint", "dual"] = "auto"
    """Retrieval, choices, classes and contrast sets: `joint` runs the model on every image-text
    pair. `dual` compares embeddings, and finetunes them. `auto` is `dual` for a model that only
    embeds, and for one that has trained embeddings and is not finetuned. Otherwise it is
    `joint`."""
    metrics: tuple[Annotated[str, AfterValidator(check_metric_name)], ...] = ()
    """Your own metrics, each as `module:name`. See docs/outcomes.md#your-own-metric."""
    vilem: VilemTaskSection | None = None
    """Retrieval: how ViLEM is finetuned on this task. If null, the pretrained ViLEM is scored, as
    the task `NAME_zero_shot`."""
    rerank: RerankSection | None = None
    """Retrieval: rerank a dual encoder's best items, and score no other pairs. See
    docs/vilem.md#reranking."""
    devices: int | None = count(None)
    """Overrides `compute.devices` for these runs."""
    micro_batch: int | None = count(None)
    """Overrides `compute.micro_batch` for these runs."""


def _auto_or_count(value: object) -> object:
    if value != "auto" and (type(value) is not int or value < 1):
        raise ValueError(f"{value!r} is not a number of runs. Give auto, or 1 or more.")
    return value


@dataclass(frozen=True)
class ComputeSection(ComputeRequest):
    runs_per_gpu: Annotated[Literal["auto"] | int, BeforeValidator(_auto_or_count)] = "auto"
    """How many runs share a GPU, of those that take only one. `auto` follows their measured memory
    and the CPUs. See docs/cluster.md#sharing-a-gpu."""
    group_finetunes: bool = False
    """Run all the finetunes of a pretrained model in one job, which saves start-up time."""
    group_pretraining: bool = False
    """Let the job of `group_finetunes` do the pretraining too, and several seeds of a config if
    there are more runs than cores. This applies only without Slurm, and on one device."""


class Budget(Section):
    gpu_hours: float | None = Field(default=None, strict=True, gt=0, allow_inf_nan=False)
    """The device-hours that the study may spend. Null means no limit. See
    docs/cluster.md#setting-a-budget."""


class Study(Section):
    version: Literal[1] = 1
    """The version of the study file's format."""
    title: str = ""
    """The report's title."""
    note: str = ""
    """A caveat that is printed on the report and on every figure."""
    datasets: dict[Name, DatasetSection]
    """The data sets, each under a name of your choice."""
    text: TextSettings = TextSettings()
    """How texts are tokenized and tagged."""
    images: ImageSettings = ImageSettings()
    """How images are resized and cut into patches."""
    family: Annotated[str, AfterValidator(check_family_name)] = DEFAULT_FAMILY
    """The model that the grid's strategies train: `vilt`, `vilem`, or your own as `module:name`.
    `model.checkpoint` brings its own. See docs/extending.md#your-own-model."""
    model: ModelSection = ModelSection()
    """The size and initial weights of ViLT, or of your own model."""
    vilem: VilemSection | None = None
    """The dual encoder, for ViLEM's arms and for reranking. See docs/vilem.md."""
    editor: str = "google-bert/bert-base-uncased"
    """The frozen BERT that proposes wrong words. See docs/vilem.md#how-words-are-edited."""
    pmi: PmiSettings = PmiSettings()
    """How the `pmi` strategy builds its table of n-grams."""
    pretrain: PretrainSection = PretrainSection()
    """How models are pretrained. ViLEM takes its training settings from `vilem.pretrain`."""
    tasks: dict[Name, TaskSection] = Field(min_length=1)
    """The tasks on which each pretrained model is finetuned and scored. Each has a name of your
    choice, which appears in `scores.csv`."""
    variants: dict[Name, dict[str, JsonValue]] = Field(default_factory=dict)
    """Named sets of changed settings, which an arm uses as `STRATEGY+NAME`. See
    docs/studies.md#variants-and-ablations."""
    grid: Grid = Grid()
    """Which combinations of arm, rate and seed are run."""
    tune: Tune | None = None
    """A search for each arm's best settings, which comes before the grid is run."""
    record: str | None = None
    """A folder of finished runs without their weights, which are used instead of training. See
    docs/sharing.md#committing-results-without-the-weights."""
    compute: ComputeSection = ComputeSection()
    """The hardware that the study asks for. None of these keys is part of a run's name."""
    budget: Budget = Budget()
    """A limit on the study's device time."""
    analysis: Analysis = Analysis()
    """The questions that the report answers."""
    labels: dict[str, Annotated[str, Field(min_length=1)] | None] = Field(default_factory=dict)
    """The names that figures and tables show for strategies, variants, tasks and your own
    metrics."""
    notebooks: dict[Name, NotebookSection | None] = Field(default_factory=dict)
    """Notebooks to add to the report or to configure, by name. Null leaves a notebook out. See
    docs/analysis.md#choosing-the-notebooks-of-a-report."""

    def kind_of(self, task: str) -> str:
        """Return the kind of a task, such as "captions" or "questions"."""
        section = self.tasks[task]
        source = SOURCES[self.datasets[section.data].source]
        return "choices" if section.wrong_captions else source.kind

    @model_validator(mode="after")
    def _settle_finetuning(self) -> Self:
        for name, task in self.tasks.items():
            if task.finetune is None:
                with suppress(KeyError):  # The checks name an unknown data set or source.
                    self.tasks[name] = replace(task, finetune=self.kind_of(name) not in CHOOSING)
        return self


class Candidate(Section):
    """Values that `tune` may give an arm, and what they make of the study."""

    settings: dict[str, JsonValue]  # by dotted key
    studies: dict[str, Study]  # by variant, and the study itself under ""


class LoadedStudy(Study):
    """A checked study, with its variants applied and its plug-ins loaded.

    Its grid lists the arms of its sweep too, and the pretraining seeds of its last look.
    """

    varied: dict[str, Study] = Field(default_factory=dict)  # by variant
    own: dict[str, PluginStrategy] = Field(default_factory=dict)  # the user's strategies
    plugins: dict[str, Plugin] = Field(default_factory=dict)  # objectives, families and metrics
    folders: dict[str, str] = Field(default_factory=dict)  # of pretrained models, by their names
    without_mask: set[str] = Field(default_factory=set)  # the tokenizers with no mask token
    candidates: list[Candidate] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)  # on keys that were read in an unexpected way

    def tuned(self, settings: dict[str, JsonValue]) -> "LoadedStudy":
        """Return this study with the values of the first candidate that has these settings."""
        if not settings:
            return self
        fitting = [each for each in self.candidates if each.settings | settings == each.settings]
        varied = dict(min(fitting, key=lambda each: len(each.settings)).studies)
        sections = dict(varied.pop(""))
        varied = self.varied | varied  # A baseline stays as it is.
        return self.model_copy(update=sections | {"grid": self.grid, "varied": varied})

    def variant(self, name: str) -> Study:
        """Return the study with the variant `name` applied, or as it is for ""."""
        return self.varied[name] if name else self


def settings_of(section: object, kind: type[S]) -> S:
    """Return the fields of a study's section that the settings dataclass `kind` has.

    If `steps` is set, `epochs` is cleared, so that it renames no run.
    """
    values = {each.name: getattr(section, each.name) for each in fields(kind)}  # type: ignore[arg-type]
    if issubclass(kind, TrainSettings) and values["steps"] is not None:
        values["epochs"] = None
    return kind(**values)
