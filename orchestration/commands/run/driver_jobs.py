"""Runs jobs in the driver while Ray would save less than its startup time, and during its startup."""

import math
import time
from collections.abc import Callable

import torch

from orchestration.commands.run.progress_estimate import ProgressEstimate
from orchestration.commands.run.supervisor import RunSupervisor
from orchestration.execution.in_process import run_jobs_in_process
from orchestration.execution.worker import WorkerConfig
from orchestration.search.workflows import SweepState
from orchestration.stages.jobs import Job

RAY_START_SECONDS = 12
"""The time to start Ray and Tune, and for their workers to import torch."""
_RAY_OVERHEAD_SECONDS_PER_JOB = 0.01
"""Tune's overhead for each job of a search, whose rounds are too small to fill a batch."""
_SHORT_JOB_SECONDS = 1
"""A job of at most this duration is accepted even after Ray's expected ready time."""


def estimate_ray_savings(estimate: ProgressEstimate) -> float:
    """Returns the seconds that a running Ray would save for `estimate`. It is negative for tiny jobs."""
    if estimate.uses_ray_train:
        return math.inf
    return (
        estimate.serial_seconds
        - estimate.seconds
        - _RAY_OVERHEAD_SECONDS_PER_JOB * estimate.remaining.total()
    )


def needs_ray(estimate: ProgressEstimate) -> bool:
    """Whether Ray would save more than its startup time on the remaining jobs of `estimate`."""
    return estimate_ray_savings(estimate) > RAY_START_SECONDS


class DriverJobRunner:
    """Runs short jobs in the driver process, until a private Ray instance takes over.

    It never runs user code, whose duration is unknown and whose crash must not end the run.
    """

    def __init__(self, sweep: SweepState, worker_config: WorkerConfig, supervisor: RunSupervisor) -> None:
        self._scheduler, self._worker_config, self._supervisor = sweep.scheduler, worker_config, supervisor
        has_user_method = any(cell.space and cell.space.code.user_code for cell in sweep.plan.cells)
        self._runs_user_code = bool(sweep.plan.model_code or sweep.plan.training_code) or has_user_method

    def run_until_ray_is_needed(self) -> None:
        """Returns when the sweep ends or must stop, or measured job times show that it needs Ray."""
        self._run_jobs(lambda job: not needs_ray(self._supervisor.progress.estimate))

    def run_during_ray_startup(self, is_ready: Callable[[], bool]) -> None:
        """Runs the jobs that should end before Ray is ready, so that its workers need not wait.

        It continues if measured job times show that Ray would save nothing. GPU jobs are skipped, since the
        driver would hold GPU memory for the rest of a long sweep.
        """
        ready_at = time.monotonic() + RAY_START_SECONDS / 2  # the other half is the workers' own start

        def should_run(job: Job) -> bool:
            remaining_seconds = max(ready_at - time.monotonic(), _SHORT_JOB_SECONDS)
            ends_in_time = not is_ready() and self._scheduler.estimate_seconds(job.cost) <= remaining_seconds
            is_no_slower = estimate_ray_savings(self._supervisor.progress.estimate) <= 0
            return not job.cost.slot.gpus and (ends_in_time or is_no_slower)

        self._run_jobs(should_run)

    def _run_jobs(self, should_run: Callable[[Job], bool]) -> None:
        if not self._runs_user_code:
            on_progress = self._supervisor.report_progress
            run_jobs_in_process(
                self._scheduler,
                self._worker_config,
                on_progress,
                lambda job: not job.cost.slot.workers and should_run(job),
            )
            torch.cuda.empty_cache()
