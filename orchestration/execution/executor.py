"""The interface through which a driver executes a scheduler's jobs."""

import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from orchestration.config.loader import SweepSource
from orchestration.execution.scheduler import Scheduler
from orchestration.execution.worker import WorkerConfig
from orchestration.planning.data.parallel import map_in_threads
from orchestration.planning.plan import Plan
from orchestration.planning.resources.machine import Machine
from orchestration.store.records import Store

PROGRESS_INTERVAL_SECONDS = 1
StartupTask = Callable[[Callable[[], bool]], None]
"""Runs while the workers start. Its argument returns whether they are ready."""


class ProgressCallback(Protocol):
    def __call__(self, gpus_in_use: float, waiting: str | None, working: bool, /) -> bool:
        """Receives the run's progress, and returns whether to continue.

        Args:
            gpus_in_use: The number of GPUs that the run holds.
            waiting: A description of the resources that jobs are waiting for.
            working: False while no job can run for lack of those resources.
        """


class Executor(ABC):
    """Supplies workers. A driver calls its methods in the order of their definition."""

    on_cluster = False
    """Whether the workers may be on other machines."""
    leaves_short_work = False
    """Whether the driver should run jobs in-process while they take less than this executor's start-up."""

    @abstractmethod
    def connect(self, source: SweepSource) -> AbstractContextManager[Machine]:
        """Provides the hardware to plan for. Raises `InputError` if this executor cannot run `source`."""

    def parallel_map(self, calls: Sequence[Callable[[], Any]], /) -> Iterator[Any]:
        """Runs the planner's `calls`, such as shard scans, on workers, and yields their results in order."""
        return map_in_threads(calls)

    def check_workers(self, plan: Plan, store: Store, on_wait: Callable[[str], bool]) -> Machine | None:
        """Checks that workers can access the store and the data, and returns the hardware that they detect.

        Workers on the driver's machine need no check.

        Args:
            plan: The sweep's plan.
            store: The store, which must already exist.
            on_wait: Called with the awaited resource as text. If it returns False, this returns None.
        """
        return plan.machine

    @abstractmethod
    def execute(
        self,
        scheduler: Scheduler,
        worker_config: WorkerConfig,
        machine: Machine,
        on_progress: ProgressCallback,
        during_startup: StartupTask | None = None,
    ) -> None:
        """Runs jobs until `scheduler` is finished, or `on_progress` returns False and running jobs end.

        Args:
            scheduler: Supplies the jobs, and receives their results.
            worker_config: The settings of each worker.
            machine: The hardware that `connect` provided.
            on_progress: Called every `PROGRESS_INTERVAL_SECONDS`, in the calling thread.
            during_startup: Called first, if workers have to be started on this machine.
        """


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM, which `ray job stop` and batch systems send, raise `KeyboardInterrupt`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
