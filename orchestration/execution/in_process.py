"""The executor that computes one job at a time in the calling process, without Ray."""

import ctypes
import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from orchestration.config.loader import SweepSource
from orchestration.config.variants import expand_variants
from orchestration.execution.executor import (
    PROGRESS_INTERVAL_SECONDS,
    Executor,
    ProgressCallback,
    StartupTask,
    interrupt_on_sigterm,
)
from orchestration.execution.scheduler import Scheduler
from orchestration.execution.worker import Worker, WorkerConfig, device_for, initialize_torch
from orchestration.planning.resources.machine import Machine
from orchestration.stages.jobs import Job, JobResult


class InProcessExecutor(Executor):
    """An executor with no start-up time, which suits single requests and small sweeps."""

    def connect(self, source: SweepSource) -> AbstractContextManager[Machine]:
        for variant in expand_variants(source):
            for name, job_resources in variant.sweep.resources:
                if (getattr(job_resources, "workers", None) or 1) > 1:
                    raise variant.root.create_error(
                        ["resources", name, "workers"],
                        "the in-process executor has only one worker; leave this out, or use the executor "
                        "ray",
                        code="single_worker",
                    )
        return nullcontext(Machine.detect_local())

    def execute(
        self,
        scheduler: Scheduler,
        worker_config: WorkerConfig,
        machine: Machine,
        on_progress: ProgressCallback,
        during_startup: StartupTask | None = None,
    ) -> None:
        run_jobs_in_process(scheduler, worker_config, on_progress)


def run_jobs_in_process(
    scheduler: Scheduler,
    worker_config: WorkerConfig,
    on_progress: ProgressCallback,
    accepts: Callable[[Job], bool] = lambda job: True,
) -> None:
    """Runs jobs until `scheduler` is finished, `on_progress` returns False, or `accepts` rejects one."""
    should_continue, next_report_time = (
        on_progress(0, None, True),
        time.monotonic() + PROGRESS_INTERVAL_SECONDS,
    )
    with interrupt_on_sigterm(), _JobThread(worker_config) as thread:
        while should_continue and not scheduler.finished:
            next_job = scheduler.peek_job()
            assert next_job, "workflows are waiting, and no job is ready"
            if not accepts(next_job):
                return
            (job,), outcome = scheduler.take_jobs(max_seconds=0), None
            following_jobs = (
                head for head in scheduler.peek_job_per_slot() if head.cost.slot == job.cost.slot
            )
            thread.submit_job(job, next(following_jobs, None))
            start_time = time.monotonic()
            while outcome is None:
                outcome = thread.wait_for_result(timeout=max(0, next_report_time - time.monotonic()))
                if time.monotonic() >= next_report_time:
                    should_continue = (
                        on_progress(float(job.cost.slot.gpus > 0), None, True) and should_continue
                    )
                    next_report_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
            scheduler.finish_job(job, outcome)
            if (
                time.monotonic() - start_time > PROGRESS_INTERVAL_SECONDS
            ):  # its real time may change what is accepted next
                should_continue = on_progress(0, None, True) and should_continue


class _JobThread:
    """Runs jobs in a dedicated thread, which leaves the calling thread free to report progress.

    The denormal flag, autocast and `no_grad` are thread-local, and torch's pool threads inherit the flag.
    So the caller's settings cannot change a result, and the worker's settings end with the run.
    """

    def __init__(self, worker_config: WorkerConfig) -> None:
        self._worker_config = worker_config
        self._jobs: queue.SimpleQueue[tuple[Job, Job | None] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[JobResult | BaseException] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_jobs, name="jobs", daemon=True)
        self._caller_thread_count = torch.get_num_threads()
        self._is_busy = False

    def __enter__(self) -> "_JobThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._is_busy:
                self._interrupt()
            self._jobs.put(None)
            self._thread.join()
        finally:
            torch.set_num_threads(self._caller_thread_count)

    def submit_job(self, job: Job, next_job: Job | None) -> None:
        self._is_busy = True
        self._jobs.put((job, next_job))

    def wait_for_result(self, timeout: float) -> JobResult | None:
        """Returns the current job's result, or None if it is still running after `timeout` seconds."""
        try:
            outcome = self._outcomes.get(timeout=timeout)
        except queue.Empty:
            return None
        self._is_busy = False
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _interrupt(self) -> None:
        """Raises `KeyboardInterrupt` in the job, since Python delivers signals only to the main thread."""
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(KeyboardInterrupt))

    def _process_jobs(self) -> None:
        workers: dict[torch.device, Worker] = {}
        thread_count = None
        try:
            while jobs := self._jobs.get():
                job, next_job = jobs
                slot = job.cost.slot
                next_stage = next_job.stage if next_job else None
                if (
                    slot.cpus != thread_count
                ):  # sums are rounded as on Ray only with the same number of threads
                    initialize_torch(thread_count := slot.cpus)
                if (device := device_for(slot)) not in workers:
                    workers[device] = Worker(self._worker_config, device)
                self._outcomes.put(
                    workers[device].try_compute(job.stage, slot.workers is not None, next_stage)
                )
        except BaseException as error:
            self._outcomes.put(error)
