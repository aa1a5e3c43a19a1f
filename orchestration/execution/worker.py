"""Runs stages in a worker, under either executor, and stores what they produce."""

import logging
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from orchestration.stages.base import Stage
from orchestration.stages.jobs import JobResult, ResourceSlot
from orchestration.stages.user_code import UserCode
from orchestration.stages.workspace import Workspace
from orchestration.store.backends.fence import FencedError
from orchestration.store.checkpoints import BlobCheckpointStore
from orchestration.store.records import DamagedRecordError, RecordResult, Store
from unlearn_core.errors import InputError
from unlearn_core.hardware import is_out_of_memory, select_device
from unlearn_core.training import distributed, steps
from unlearn_core.training.checkpointer import TrainingCheckpoint, TrainingCheckpointer
from unlearn_core.training.trainer import build_optimizer

_MAX_WARNINGS_PER_JOB = 10


def device_for(slot: ResourceSlot) -> torch.device:
    """Returns the GPU if `slot` has one and torch can use it, and the CPU otherwise."""
    return select_device() if slot.gpus else torch.device("cpu")


def initialize_torch(thread_count: int) -> None:
    """Configures torch in the calling thread for jobs that use `thread_count` CPUs."""
    torch.set_num_threads(thread_count)
    # A collapsing model fills with denormal numbers, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    # The first optimiser imports torch's compiler, for about a second. No request should be timed with that.
    build_optimizer("sgd", [torch.zeros(1, requires_grad=True)], lr=0).step()


class JobStoppedError(Exception):
    """The sweep is stopping, and this job has reached a checkpoint."""


def convert_error_to_result(error: BaseException) -> JobResult:
    """Returns the result of a job that raised `error`."""
    if isinstance(error, JobStoppedError):
        return JobResult("stopped")
    if isinstance(error, DamagedRecordError):
        return JobResult("damaged", reason=str(error))
    if isinstance(error, InputError | FencedError):  # either ends the run
        code = error.code if isinstance(error, InputError) else "store_fenced"
        return JobResult("bad input", reason=str(error), error_code=code)
    reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    traceback_text = "".join(traceback.format_exception(error))
    return JobResult("failed", reason=reason, traceback=traceback_text, out_of_memory=is_out_of_memory(error))


@dataclass(frozen=True)
class WorkerConfig:
    """The worker settings that are the same for all jobs of a run."""

    store: str
    stop_blob: str = ""
    """The blob whose existence tells resumable jobs to stop. They look for it after each epoch."""
    model_code: Sequence[UserCode] = ()
    generation: str | None = None
    """The store's erasure generation when the driver began. With None, each worker reads it."""


class Worker:
    """Computes stages on one device, and caches data and models in memory between them."""

    def __init__(self, config: WorkerConfig, device: torch.device) -> None:
        self._config, self._store = config, Store(config.store, generation=config.generation)
        self._workspace = Workspace(self._store, device)
        self._is_store_visible = False
        self._started_stage: Stage | None = None

    def try_compute(
        self, stage: Stage, resumable: bool = False, next_stage: Stage | None = None
    ) -> JobResult:
        """Computes `stage` as `compute` does, but reports errors and warnings in the result."""
        with _capture_warnings() as warning_messages:
            try:
                outcome = self.compute(stage, resumable, next_stage)
            except (Exception, SystemExit) as error:
                outcome = convert_error_to_result(error)
        if outcome.status != "done":
            torch.cuda.empty_cache()  # after running out of GPU memory, the next job starts clean
        return replace(outcome, warnings=tuple(warning_messages))

    def compute(self, stage: Stage, resumable: bool = False, next_stage: Stage | None = None) -> JobResult:
        """Computes and stores a stage's record, unless it is stored already.

        Under Ray Train every worker calls this, and only the first one writes.

        Args:
            stage: What to compute.
            resumable: Whether to save a checkpoint after each epoch, and to start from the latest one.
            next_stage: The stage that will probably follow, whose data is read meanwhile.
        """
        start_time = time.perf_counter()
        self._is_store_visible = self._is_store_visible or self._store.blobs.read("format.json") is not None
        if not self._is_store_visible:  # a node that joined after the checks
            raise InputError(
                f"a worker does not see the store at {self._store.location}; use a shared folder or s3://",
                code="store_not_shared",
            )
        result = distributed.broadcast_from_rank_zero(self._store.get(stage.key))
        also_stored = self._workspace.side_outputs = {}
        started_stage, self._started_stage = self._started_stage, None
        if result is None:
            with self._store.fence.guard_local_files():
                if started_stage and started_stage.key == stage.key:
                    stage = started_stage
                else:
                    stage = stage.start_reading(self._workspace)
                self._started_stage = next_stage and next_stage.start_reading(self._workspace)
                result = self._run_stage(stage, resumable)
        by_products: dict[str, RecordResult] = {
            key: also_stored[key] for key in stage.side_output_keys if key in also_stored
        }
        return JobResult("done", result, time.perf_counter() - start_time, side_outputs=by_products)

    def _run_stage(self, stage: Stage, resumable: bool) -> RecordResult | None:
        """Returns the stored result on the first worker, and None on the others."""
        checkpoints = BlobCheckpointStore(self._store, stage.key, stage.upstream)
        self._workspace.checkpointer = (
            self._create_checkpointer(checkpoints) if resumable else TrainingCheckpointer()
        )
        with ExitStack() as stack:
            for code in self._config.model_code:
                stack.enter_context(code.install_import_hook())
            product = stage.run(self._workspace)
        if distributed.get_rank() != 0:
            return None
        result = self._store.put(stage.key, stage.inputs, *product)
        if resumable:
            checkpoints.clear()
        return result

    def _create_checkpointer(self, checkpoints: BlobCheckpointStore) -> TrainingCheckpointer:
        is_rank_zero = distributed.get_rank() == 0

        def save_checkpoint(checkpoint: TrainingCheckpoint) -> None:
            if is_rank_zero:
                checkpoints.save(checkpoint)
            if distributed.broadcast_from_rank_zero(is_rank_zero and self._is_stop_requested()):
                raise JobStoppedError

        return TrainingCheckpointer(
            distributed.broadcast_from_rank_zero(checkpoints.load_latest() if is_rank_zero else None),
            save_checkpoint,
        )

    def _is_stop_requested(self) -> bool:
        return bool(self._config.stop_blob) and self._store.blobs.read(self._config.stop_blob) is not None


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Collects the warnings that would be shown, and those that the training loop logs.

    `catch_warnings` would show each again in every job.
    """
    messages: list[str] = []

    def collect_warning(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object
    ) -> None:
        if len(messages) < _MAX_WARNINGS_PER_JOB:
            messages.append(f"{filename}:{lineno}: {category.__name__}: {message}")

    def collect_record(record: logging.LogRecord) -> bool:
        collect_warning(record.getMessage(), UserWarning, record.pathname, record.lineno)
        return False

    previous_handler = warnings.showwarning
    warnings.showwarning = collect_warning  # type: ignore[assignment]
    steps.logger.addFilter(collect_record)
    try:
        yield messages
    finally:
        steps.logger.removeFilter(collect_record)
        warnings.showwarning = previous_handler
