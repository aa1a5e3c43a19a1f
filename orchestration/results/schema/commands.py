"""The types of the JSON that `plan`, `features` and `methods` print."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

from orchestration.results.schema.results import CellKeys, JobCounts, TableKeys


class FeatureCache(TypedDict):
    """The features of one split under one backbone. Its size is known once it is ready."""

    backbone: str | None
    data: str
    split: str
    uri: str
    """The location of the record that lists its shards."""
    digest: str
    rows: NotRequired[int]
    width: NotRequired[int]
    shards: NotRequired[int]
    ready: bool


class FeatureCacheList(TypedDict):
    """All of a sweep's feature caches."""

    schema: int
    sweep: str
    complete: bool
    work: JobCounts
    caches: list[FeatureCache]


class OptionDescription(TypedDict):
    """One option of a method."""

    default: object
    searched: str | None
    """Its default range in words, if it is searched."""
    meaning: str | None


class MethodDescription(TypedDict):
    """One method, as its class describes it."""

    name: str
    summary: str
    details: str
    reads: Sequence[str]
    """The data partitions that it reads."""
    serves: Sequence[str]
    """The kinds of request that it supports."""
    options: dict[str, OptionDescription]


class PlannedCell(TableKeys, CellKeys):
    """The planned trials and runs of one cell."""

    status: Literal["pending", "not_applicable", "stored"]
    reason: NotRequired[str | None]
    """Why it is not applicable."""
    trials: int
    runs: int
    fixed: dict[str, Any]
    """The options that are not searched, with their values."""
    space: dict[str, str]
    """The options that are searched, with their ranges in words."""


class PlannedJobCounts(TypedDict):
    """The numbers of jobs that are in the store, and that are still to do."""

    stored: int
    pending: int


class PlannedMachine(TypedDict):
    """The hardware that an estimate is for."""

    cpus: float
    gpus: float
    precision: str


class PlannedSweep(TypedDict):
    """The result of `plan`: the cells, jobs and estimated cost of a sweep."""

    schema: int
    sweep: str
    cells: list[PlannedCell]
    work: PlannedJobCounts
    estimate_s: float
    controls_s: float
    """The estimated work of training the negative controls, whether or not they are stored."""
    gpu_hours: float
    cost: float | None
    """It is None unless a price was given."""
    disk_bytes: int
    """The decoded images and features, for which each node needs disk space."""
    machine: PlannedMachine
    notes: list[str]
