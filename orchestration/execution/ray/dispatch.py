"""Decides which of the scheduler's jobs become Tune trials, and when.

Tune ends a worker whose trial finishes while no other trial is pending, and its successor then spends
seconds importing torch and loading data. That would happen at every round of a study. So a finished trial
is parked, and is stopped only when the next trial is ready to take over its worker.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ray

from orchestration.execution.executor import PROGRESS_INTERVAL_SECONDS, ProgressCallback
from orchestration.execution.ray.trainable import JobBatch
from orchestration.execution.scheduler import BATCH_SECONDS, Scheduler
from orchestration.execution.worker import WorkerConfig
from orchestration.planning.resources.machine import Machine
from orchestration.stages.jobs import Job, JobResult, ResourceSlot

_IDLE_TIMEOUT_SECONDS = 20
_BATCH_SECONDS_PER_WORKER, _SMALL_CLUSTER_WORKER_COUNT = 0.04, 32


class _ResourceTotals(NamedTuple):
    cpus: float
    gpus: float


def _get_actor_slot(slot: ResourceSlot) -> ResourceSlot:
    """Returns the resources of the trial's own actor for `slot`. A Ray Train driver holds none."""
    return ResourceSlot(0, 0, 1) if slot.workers else slot


def _sum_resources(slots: list[ResourceSlot]) -> _ResourceTotals:
    cpus = sum(slot.cpus * (slot.workers or 1) for slot in slots)
    gpus = sum(slot.gpus * (slot.workers or 1) for slot in slots)
    return _ResourceTotals(cpus, round(gpus, 6))


def _can_fit(slots: list[ResourceSlot], cpus: float, gpus: float) -> bool:
    required = _sum_resources(slots)
    return required.cpus <= cpus and required.gpus <= gpus


def _choose_slots_to_warm(pending: list[Job], machine: Machine) -> list[ResourceSlot]:
    """Returns a slot for each worker that the longest pending GPU job's kind can use, in half of the CPUs."""
    costs = [job.cost for job in pending if job.cost.slot.gpus]
    if not costs or (slot := max(costs, key=lambda cost: cost.seconds).slot).workers:
        return []
    job_count = sum(cost.slot == slot for cost in costs)
    return [slot] * min(job_count, machine.count_worker_slots(2 * slot.cpus, slot.gpus))


@dataclass
class _Lease:
    """A live trial. It has no jobs once it is parked, or if it only warms up or terminates a worker."""

    batch: JobBatch
    jobs: list[Job]
    parked_at: float | None = None

    @property
    def held_slot(self) -> ResourceSlot:
        return self.batch.slot if self.jobs else _get_actor_slot(self.batch.slot)

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.parked_at is None else time.monotonic() - self.parked_at


class Dispatcher:
    """Decides which Tune trials to start and stop, from the scheduler's queue.

    Args:
        scheduler: Supplies the jobs, and receives their results.
        worker_config: The settings of each worker.
        machine: The maximum resources that trials may hold at once.
        on_progress: Receives the run's progress, and returns whether to continue.
        on_death: Called when a worker has died during a job.
        is_private: Whether this run has exclusive use of the machine. An idle worker then costs nothing, so
            GPU workers start ahead of their jobs, and there is no idle timeout.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        worker_config: WorkerConfig,
        machine: Machine,
        on_progress: ProgressCallback,
        on_death: Callable[[], None],
        is_private: bool = False,
    ) -> None:
        self._on_death = on_death
        self._idle_timeout = math.inf if is_private else _IDLE_TIMEOUT_SECONDS
        self._slots_to_warm = (
            _choose_slots_to_warm(scheduler.get_pending_jobs(), machine) if is_private else []
        )
        self._scheduler, self._worker_config, self._machine, self._on_progress = (
            scheduler,
            worker_config,
            machine,
            on_progress,
        )
        self._leases: dict[str, _Lease] = {}
        self._is_reusing_actor = self._is_stopping = self._is_aborted = False
        self._last_report_time = 0.0
        self.error: BaseException | None = None
        """Tune would swallow an error in a searcher or scheduler, so it is stored here."""

    @property
    def is_finished(self) -> bool:
        """Whether Tune should end."""
        idle = not any(lease.jobs for lease in self._leases.values())
        return (
            self._is_aborted
            or self._scheduler.finished
            or self.error is not None
            or (self._is_stopping and idle)
        )

    def create_batch(self, trial_id: str) -> JobBatch | None:
        """Returns the batch for the new trial `trial_id`, or None if no trial should start now."""
        if self._is_reusing_actor or self._is_stopping:  # Tune holds only one spare worker at a time
            return None
        job, parked_leases = self._select_next_job(), list(self._get_parked_leases().values())
        parked_slots = {lease.held_slot for lease in parked_leases}
        is_retiring = False
        if self._slots_to_warm:
            jobs, slot, parked_slots = list[Job](), self._slots_to_warm.pop(), set()
        elif job and not self._last_report_time:
            # Tune saves its first trials' configurations, as hexadecimal, and jobs can carry a user's data.
            # So the first trial only warms a worker.
            jobs, slot, parked_slots = [], job.cost.slot, {_get_actor_slot(job.cost.slot)}
        elif job and self._can_start(slot := job.cost.slot, reusing=_get_actor_slot(slot) in parked_slots):
            jobs = self._take_jobs(slot)
        else:
            blocking_leases = self._find_blocking_leases(job.cost.slot, parked_leases) if job else []
            expired_leases = [lease for lease in parked_leases if lease.idle_seconds > self._idle_timeout]
            if not blocking_leases + expired_leases:
                return None
            jobs, slot, is_retiring = [], (blocking_leases + expired_leases)[0].batch.slot, True
        batch = JobBatch(self._worker_config, slot, [batch_job.stage for batch_job in jobs], is_retiring)
        self._leases[trial_id] = _Lease(batch, jobs)
        self._is_reusing_actor = _get_actor_slot(slot) in parked_slots
        return batch

    def _select_next_job(self) -> Job | None:
        """Returns the job to start next, or None if the running jobs leave too few resources for it.

        GPUs are scarcer, so GPU jobs go first. While all GPUs are busy, the CPUs run the other jobs.
        No job is overtaken by one that takes the resources it waits for, so none starves.
        """
        jobs = self._scheduler.peek_job_per_slot()
        running_slots = [lease.held_slot for lease in self._leases.values() if lease.parked_at is None]
        gpu_job = next((job for job in jobs if job.cost.slot.gpus), None)
        cpu_job = next((job for job in jobs if not job.cost.slot.gpus), None)
        has_free_gpu = (
            gpu_job and _sum_resources([gpu_job.cost.slot, *running_slots]).gpus <= self._machine.gpus
        )
        job = gpu_job if has_free_gpu else cpu_job
        return (
            job
            if job and _can_fit([job.cost.slot, *running_slots], self._machine.cpus, self._machine.gpus)
            else None
        )

    def _find_blocking_leases(self, slot: ResourceSlot, parked_leases: list[_Lease]) -> list[_Lease]:
        """Returns the `parked_leases` that hold resources which `slot` needs, with those on a GPU last.

        A GPU worker is slow to start, so until its idle timeout a job waits for a CPU worker instead.
        """
        if not slot.gpus and any(lease.held_slot == slot for lease in self._leases.values() if lease.jobs):
            parked_leases = [
                lease
                for lease in parked_leases
                if not lease.held_slot.gpus or lease.idle_seconds > _IDLE_TIMEOUT_SECONDS
            ]
        required = _sum_resources([slot, *(lease.held_slot for lease in self._leases.values())])
        lacks_gpus = required.gpus > self._machine.gpus
        blocking_leases = [
            lease for lease in parked_leases if (lease.held_slot.gpus if lacks_gpus else lease.held_slot.cpus)
        ]
        return sorted(blocking_leases, key=lambda lease: lease.held_slot.gpus)

    def _take_jobs(self, slot: ResourceSlot) -> list[Job]:
        """Dequeues a batch for `slot`. Each trial costs driver time, so a large cluster needs longer batches.

        On a large cluster the queue is divided among the free workers only.
        """
        capacity = self._machine.count_worker_slots(slot.cpus, slot.gpus)
        free_worker_count = capacity - sum(
            lease.held_slot == slot for lease in self._leases.values() if lease.jobs
        )
        batch_seconds = max(BATCH_SECONDS, _BATCH_SECONDS_PER_WORKER * len(self._leases))
        return self._scheduler.take_jobs(
            max(free_worker_count, min(capacity, _SMALL_CLUSTER_WORKER_COUNT)), slot, batch_seconds
        )

    def select_trials_to_stop(self, pending_trial_ids: list[str]) -> list[str]:
        """Returns the ids of the trials to stop now, given the `pending_trial_ids` that need a worker."""
        self._is_reusing_actor = False
        if time.monotonic() - self._last_report_time > PROGRESS_INTERVAL_SECONDS:
            self._call_capturing_error(self._report_progress)
            self._last_report_time = time.monotonic()
        if self.is_finished:
            return list(self._leases)
        if self._is_stopping:
            return [*pending_trial_ids, *self._get_parked_leases()]
        required_slots = {
            _get_actor_slot(self._leases[trial_id].batch.slot)
            for trial_id in pending_trial_ids
            if trial_id in self._leases
        }
        return [
            trial_id
            for trial_id, lease in self._get_parked_leases().items()
            if lease.held_slot in required_slots
        ][:1]

    def handle_trial_result(self, trial_id: str, outcomes: list[JobResult]) -> None:
        """Passes `outcomes` to the scheduler, and parks the trial `trial_id`."""
        lease = self._leases[trial_id]
        jobs = lease.jobs
        lease.jobs, lease.batch.stages = [], []
        lease.parked_at = time.monotonic()
        self._finish_jobs(jobs, outcomes)

    def handle_trial_end(self, trial_id: str) -> None:
        """Removes the lease of `trial_id`. If it still had jobs and was not stopped, its worker has died."""
        was_stopped = self.is_finished or self._is_stopping
        if (lease := self._leases.pop(trial_id, None)) is None:
            return
        lease.batch.stages = []
        if not was_stopped:
            lost_result = JobResult(
                "lost", reason="its worker died again and again, perhaps for lack of memory"
            )
            self._finish_jobs(lease.jobs, [lost_result] * len(lease.jobs))

    def _finish_jobs(self, jobs: list[Job], outcomes: list[JobResult]) -> None:
        if any(outcome.status == "lost" for outcome in outcomes):
            self._call_capturing_error(self._on_death)
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._call_capturing_error(self._scheduler.finish_job, job, outcome)

    def _report_progress(self) -> None:
        """Compares the trials' needs with the cluster's resources, and calls the progress callback."""
        cluster_resources = ray.cluster_resources()
        cpus, gpus = cluster_resources.get("CPU", 0), cluster_resources.get("GPU", 0)
        busy_slots = [lease.held_slot for lease in self._leases.values() if lease.jobs]
        required = _sum_resources(busy_slots)
        shortfall = {"CPUs": required.cpus - cpus, "GPUs": required.gpus - gpus}
        shortfall_text = " and ".join(
            f"{count:g} more {resource_name}" for resource_name, count in shortfall.items() if count > 0
        )
        can_run = not busy_slots or any(_can_fit([slot], cpus, gpus) for slot in busy_slots)
        gpus_held = self._machine.count_billed_gpus(
            *_sum_resources([lease.held_slot for lease in self._leases.values()])
        )
        if not self._on_progress(
            min(gpus_held, gpus), f"nodes with {shortfall_text}" if shortfall_text else None, can_run
        ):
            self._is_stopping = True
            self._is_aborted = not can_run  # jobs that cannot run will never reach a checkpoint

    def _call_capturing_error(self, function: Callable[..., None], *arguments: object) -> None:
        try:
            if self.error is None:
                function(*arguments)
        except Exception as error:
            self.error = error

    def _get_parked_leases(self) -> dict[str, _Lease]:
        return {trial_id: lease for trial_id, lease in self._leases.items() if lease.parked_at is not None}

    def _can_start(self, slot: ResourceSlot, reusing: bool) -> bool:
        held_slots = [slot, *(lease.held_slot for lease in self._leases.values())]
        return (reusing and not slot.workers) or _can_fit(held_slots, self._machine.cpus, self._machine.gpus)
