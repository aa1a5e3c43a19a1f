"""The schema of a sweep file."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, InstanceOf, create_model, field_validator, model_validator

from unlearn_core.audits import AUDITS, ModelAudit, ShadowAudit
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.data.images.preprocessing import ImageSize, PreprocessingOverrides, parse_image_size
from unlearn_core.data.poisoning import PoisonOptions
from unlearn_core.data.sources.named import CIFAR_SUPER20, DatasetName
from unlearn_core.errors import build_unknown_name_error
from unlearn_core.models.heads import DEFAULT_RIDGE_STRENGTH, HeadName
from unlearn_core.options import Options
from unlearn_core.pipeline.verdict import DamageLimits
from unlearn_core.training.recipes import Recipe


def _is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.lower() == "none")


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


OrNone = BeforeValidator(lambda value: None if _is_none(value) else value)
ClassList = Annotated[list[str | int], Field(min_length=1), BeforeValidator(_to_list)]
NonEmptyString = Annotated[str, Field(min_length=1)]
DATA_SOURCES = ("name", "folder", "table", "webdataset", "features")


def _get_exclusive_key(options: Options, keys: tuple[str, ...]) -> str:
    present_keys = [key for key in keys if getattr(options, key) is not None]
    if len(present_keys) != 1:
        raise ValueError(
            f"give exactly one of {', '.join(keys)}"
            + (f", not {' and '.join(present_keys)}" if present_keys else "")
        )
    return present_keys[0]


class DataConfig(Options):
    PATHS: ClassVar[tuple[str, ...]] = ("folder", "table", "webdataset", "features", "labels", "exclude")

    name: DatasetName | None = None
    folder: NonEmptyString | None = None
    table: NonEmptyString | None = None
    """A CSV or Parquet file, or a folder of Parquet parts, with an image or its path in each row."""
    webdataset: NonEmptyString | None = None
    """A tar shard, or a folder of them."""
    features: NonEmptyString | None = None
    root: NonEmptyString = "~/.cache/unlearn-sweep"
    """Where a named data set is downloaded to."""
    labels: NonEmptyString | None = None
    """Kaggle's label file, for a flat validation folder."""
    columns: ColumnNames = ColumnNames()
    exclude: NonEmptyString | None = None
    """A list of samples or groups to exclude from every split."""
    skip_unreadable: bool = False
    """Whether to skip the images that cannot be read."""
    superclasses: dict[str, ClassList] | None = None
    validation: float = Field(0.1, gt=0, le=0.5)
    poison: PoisonOptions | None = None
    """Harmful rows to plant in the training data."""

    @field_validator("superclasses", mode="before")
    @classmethod
    def _resolve_superclass_map(cls, value: Any) -> Any:
        if isinstance(value, str) and value != "cifar-super20":
            raise build_unknown_name_error("map of super-classes", value, ["cifar-super20"])
        return CIFAR_SUPER20 if isinstance(value, str) else value

    @property
    def source(self) -> str:
        """The key that names the data."""
        return _get_exclusive_key(self, DATA_SOURCES)

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.source != "folder" and self.labels:
            raise ValueError("`labels` is for a folder of images, so leave it out")
        return self


class PostHocProjectionConfig(Options):
    post_hoc: float = Field(gt=0, le=1)


class ModelConfig(Options):
    folder: NonEmptyString | None = Field(None, alias="from")
    """A model folder, which is then the original."""
    backbone: Annotated[NonEmptyString | None, OrNone] = None
    weights: Annotated[NonEmptyString | None, OrNone] = None
    """`imagenet`, or a checkpoint's path."""
    public_weights: bool = False
    """States that the checkpoint was never trained on this data, so that retraining from it is exact."""
    key: NonEmptyString | None = None
    """Which set of weights to take, where the checkpoint has several that fit."""
    channels: Literal[1, 3] | None = None
    """Of the network's images. By default it is read from the checkpoint."""
    task: Literal["single-label", "multi-label"] | None = None
    """Whether a trained model picks one class, or has a sigmoid for each output."""
    classes: list[str | int] | NonEmptyString | None = None
    preprocess: PreprocessingOverrides | None = None
    frozen: bool = False
    image_size: Annotated[ImageSize | None, BeforeValidator(parse_image_size)] = None
    neck: Annotated[Annotated[int, Field(ge=1, le=65_536)] | None, OrNone] = None
    projection: PostHocProjectionConfig | Literal["joint"] | None = "joint"
    head: HeadName = "sfx-ce"
    log_score: bool = False
    ridge: float = Field(DEFAULT_RIDGE_STRENGTH, gt=0)
    """The strength of the `ridge` head's penalty."""
    train: Annotated[Recipe | None, OrNone] = Recipe()
    began_from: NonEmptyString | None = None
    """For your own trained network, the public weights that it was tuned from: `imagenet`, or a path."""
    trained_epochs: int | None = Field(None, ge=1)
    """For a model that arrives trained, the length of that training, against which costs are given."""

    @model_validator(mode="before")
    @classmethod
    def _validate_keys_with_from(cls, raw_config: Any) -> Any:
        if not (isinstance(raw_config, dict) and raw_config.get("from")):
            return raw_config
        allowed_keys = {"from", "frozen", "began_from", "trained_epochs"}
        for key in cls.model_fields:
            if (
                key in raw_config
                and key not in allowed_keys
                and not (key == "train" and _is_none(raw_config[key]))
            ):
                raise ValueError(f"a model folder describes itself, so leave out `{key}`")
        return {**raw_config, "train": None}

    @model_validator(mode="after")
    def _validate_training_history(self) -> Self:
        if self.train and (self.began_from or self.trained_epochs):
            raise ValueError("`began_from` and `trained_epochs` are for `from` or `train: none`")
        return self

    @property
    def may_have_seen_data(self) -> bool:
        """Whether the weights that training starts from may have been trained on the sweep's data."""
        return self.train is None or (self.weights not in (None, "imagenet") and not self.public_weights)

    @model_validator(mode="after")
    def _validate_public_weights(self) -> Self:
        has_weights = self.weights or (self.backbone or "").startswith("hf:")
        if self.public_weights and (self.train is None or not has_weights):
            raise ValueError("`public_weights` describes the `weights` from which a model is then trained")
        return self

    @field_validator("weights", "began_from")
    @classmethod
    def _normalize_imagenet_name(cls, value: str | None) -> str | None:
        return "imagenet" if value and value.lower() == "imagenet" else value

    @field_validator("projection", mode="before")
    @classmethod
    def _parse_projection(cls, value: Any) -> Any:
        """Selects the union member for `value` first, so that an error names only that member."""
        if isinstance(value, dict):
            return PostHocProjectionConfig.model_validate(value)
        if not _is_none(value) and value != "joint":
            raise build_unknown_name_error("projection", value, ["joint", "none", "{post_hoc: 0.05}"])
        return None if _is_none(value) else value


class RequestConfig(Options):
    """One request."""

    classes: ClassList | None = None
    subclasses: ClassList | None = None
    random: int | float | None = Field(None, gt=0)
    """A number of training rows, or as a float below 1, their fraction."""
    samples: NonEmptyString | None = None
    seed: int = 0
    """The seed with which `random` samples are drawn."""

    def _get_form_keys(self) -> tuple[str, ...]:
        return ("classes", "subclasses", "random", "samples")

    @property
    def form(self) -> str:
        return _get_exclusive_key(self, self._get_form_keys())

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        if isinstance(self.random, float) and self.random >= 1:
            raise ValueError(f"`random` is a whole number of rows or a fraction below 1, got {self.random}")
        if self.form != "random" and "seed" in self.model_fields_set:
            raise ValueError("`seed` here is for the draw of `random`; training seeds go in `seeds`")
        return self


def _expand_step_shorthand(value: Any) -> Any:
    return value if isinstance(value, dict) else {"classes": value}


class ForgetConfig(RequestConfig):
    name: NonEmptyString | None = None
    each_class: ClassList | None = None
    memorised: int | None = Field(None, ge=1)
    """The number of the original's most memorised training rows to forget."""
    poisoned: float | None = Field(None, gt=0, le=1)
    """The fraction of the rows that `data.poison` plants to forget, as harmful rows."""
    sequence: list[Annotated[RequestConfig, BeforeValidator(_expand_step_shorthand)]] | None = Field(
        None, min_length=1
    )
    harmful: bool = False
    """Whether the listed rows are poisoned or mislabelled, so that their effect must be removed."""
    check: NonEmptyString | None = None
    """Data that shows that effect, such as images with the trigger."""
    skip_unknown: bool = False
    """Whether entries that the data does not hold are only reported."""

    def _get_form_keys(self) -> tuple[str, ...]:
        return ("each_class", *super()._get_form_keys(), "memorised", "poisoned", "sequence")

    @model_validator(mode="after")
    def _validate_sample_list_options(self) -> Self:
        is_listed = all(step.samples for step in self.sequence or [self])
        if not is_listed and (self.skip_unknown or (self.harmful and not self.poisoned)):
            raise ValueError("`harmful` and `skip_unknown` are for lists of samples")
        if self.check and not (self.harmful and is_listed):
            raise ValueError("`check` shows the effect of listed rows, so it needs `harmful: true`")
        return self


class PreloadedForgetConfig(ForgetConfig):
    """A request for samples whose list is already in memory, so that `samples` is only its display name."""

    sample_list: InstanceOf[SampleList]


class SearchConfig(Options):
    trials: int = Field(30, ge=1)
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    seed: int = 0
    requests: int | None = Field(None, ge=1)
    race: bool = True
    """Whether to prune trials that cannot exceed the best, and stop a search that no longer improves."""
    objective: Literal["score", "residual", "retrain_gap"] = "score"


class RetrainConfig(Options):
    seeds: int | None = Field(None, ge=1)
    """How many of the sweep's seeds get a retrained model."""
    train: Recipe | None = None
    """Options that differ from the original's recipe."""


class _AuditsConfigBase(Options):
    """The enabled audits, written as a list of names or as a map from names to options."""

    @property
    def on_models(self) -> dict[str, ModelAudit]:
        return {name: audit for name, audit in self if isinstance(audit, ModelAudit)}

    @property
    def on_shadows(self) -> dict[str, ShadowAudit]:
        return {name: audit for name, audit in self if isinstance(audit, ShadowAudit)}

    @model_validator(mode="before")
    @classmethod
    def _normalize_audits(cls, raw_config: Any) -> Any:
        if _is_none(raw_config) or isinstance(raw_config, list | str):
            raw_config = {str(name): {} for name in ([] if _is_none(raw_config) else _to_list(raw_config))}
        if isinstance(raw_config, dict):
            return {name: {} if options is None else options for name, options in raw_config.items()}
        return raw_config


if TYPE_CHECKING:
    Audits = _AuditsConfigBase
else:  # it has a key for each registered audit
    Audits = create_model(
        "Audits", __base__=_AuditsConfigBase, **{name: (audit | None, None) for name, audit in AUDITS.items()}
    )


class JobResourcesConfig(Options):
    """The resources of one job. `cpus` and `gpus` are per worker."""

    workers: int | None = Field(None, ge=1)
    cpus: int = Field(1, ge=1)
    gpus: float | None = Field(None, ge=0, le=1)


class ResourcesConfig(Options):
    train: JobResourcesConfig = JobResourcesConfig()
    trial: JobResourcesConfig = JobResourcesConfig()
    features: JobResourcesConfig | None = None
    wait_minutes: float = Field(30, gt=0)
    """The timeout for a cluster to supply a node on which the pending jobs can run."""


class LimitsConfig(Options):
    """Counted over all runs of the sweep."""

    hours: float | None = Field(None, gt=0)
    gpu_hours: float | None = Field(None, gt=0)


class RuleConfig(Options):
    when: dict[str, Any]
    set: dict[str, Any] = Field(min_length=1)


class SweepConfig(Options):
    name: str = Field(min_length=1, max_length=200)
    data: DataConfig
    model: ModelConfig
    forget: Annotated[list[ForgetConfig], Field(min_length=1)]
    methods: dict[str, dict[str, Any]] = Field(min_length=1)
    seeds: Annotated[list[int], Field(min_length=1), BeforeValidator(_to_list)] = Field([0])
    budgets: dict[str, Annotated[int, Field(ge=1, le=10_000)]] = Field(
        {"quick": 3, "optimum": 20}, min_length=1
    )
    search: Annotated[SearchConfig | None, OrNone] = SearchConfig()
    max_damage: DamageLimits = DamageLimits()
    stop_early: bool = False
    """Whether a table's cells run in turn, from the smallest budget, until one is good enough."""
    retrain: RetrainConfig | None = RetrainConfig()
    audits: Audits = Audits.model_validate(["recovery"])
    keep_mb: float = Field(500, ge=0)
    """How much of each cell's unlearned weights is stored, so that later audits need not make them again."""
    compare: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field({})
    rules: list[RuleConfig] = Field([])
    resources: ResourcesConfig = ResourcesConfig()
    limits: LimitsConfig = LimitsConfig()
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    @field_validator("retrain", mode="before")
    @classmethod
    def _parse_retrain(cls, value: Any) -> Any:
        return {} if value is True else None if value is False or _is_none(value) else value

    @field_validator("seeds")
    @classmethod
    def _validate_unique_seeds(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is repeated, so its runs would count twice")
        return seeds
