"""A job, which is a stage with its scheduling data, and the result of one attempt at it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from orchestration.stages.base import Stage
from orchestration.store.records import RecordKey, RecordResult

Phase = Literal["data", "features", "models", "search", "final runs", "audits"]
PHASES: tuple[Phase, ...] = get_args(Phase)


@dataclass(frozen=True)
class ResourceSlot:
    """The resources that a job holds while it runs."""

    cpus: int = 1
    gpus: float = 0.0
    workers: int | None = None
    """The number of workers of a Ray Train job, each with these CPUs and GPUs. None: a pooled worker."""


@dataclass(frozen=True)
class JobCost:
    phase: Phase
    slot: ResourceSlot
    seconds: float
    """The estimated duration, used for batch sizes and the remaining time."""
    timing_group: str
    """Jobs of one group have similar estimation errors, so finished ones calibrate the others."""
    gpu_busy_fraction: float = 0.0
    """The fraction of `seconds` in which kernels run. Jobs that share a GPU cannot overlap that."""


class LegacyRecord(NamedTuple):
    """The `key` of an earlier release's record, and the function that extracts a job's result from it."""

    key: RecordKey
    extract: Callable[[RecordResult], RecordResult]


@dataclass(frozen=True)
class Job:
    stage: Stage
    cost: JobCost
    older_records: Callable[[], Sequence[LegacyRecord]] = tuple
    """Lists the fallback records to read when the job's own record is missing."""

    @property
    def key(self) -> RecordKey:
        return self.stage.key


@dataclass(frozen=True)
class JobResult:
    """The result of one attempt at a job."""

    status: Literal["done", "failed", "bad input", "damaged", "lost", "stopped"]
    """`damaged` means that an upstream record must be computed again, and `lost` that the worker died."""
    result: RecordResult | None = None
    seconds: float = 0.0
    reason: str = ""
    """The error message. For `damaged` it is the upstream record's key."""
    error_code: str = ""
    """For `bad input`, the `code` of the `InputError`."""
    traceback: str = ""
    warnings: tuple[str, ...] = ()
    """The Python warnings that the job emitted, for the run's log."""
    side_outputs: Mapping[str, RecordResult] = field(default_factory=dict)
    """The results of the side outputs that it stored, so that the driver need not read them."""
    out_of_memory: bool = False
    """Whether it failed for lack of GPU memory."""
