"""The executor that runs jobs as Tune trials and Ray Train jobs. Ray is imported only when it is needed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from orchestration.config.loader import SweepSource
from orchestration.execution.executor import Executor, ProgressCallback, StartupTask, interrupt_on_sigterm
from orchestration.execution.ray.local import copy_log_tails, start_private_ray
from orchestration.execution.ray.remote import connect_to_cluster, resolve_cluster_address
from orchestration.execution.scheduler import Scheduler
from orchestration.execution.worker import WorkerConfig
from orchestration.planning.plan import Plan
from orchestration.planning.resources.machine import Machine
from orchestration.store.records import Store

logger = logging.getLogger(__name__)
PRELOAD_MODULE = "orchestration.execution.ray.preload"
_MAX_THREADED_CALLS = 8
"""More calls than this justify Ray's start-up time, since parsing a shard holds the GIL."""


class RayExecutor(Executor):
    """Uses every CPU and GPU of this machine or of a cluster, and survives a worker's death.

    Args:
        address: A running cluster to join. If None, a private Ray is started when there are jobs to run.
        only_for_long_work: Whether a private Ray is started only for work that justifies its start-up time.
    """

    def __init__(self, address: str | None = None, only_for_long_work: bool = False) -> None:
        self._address = resolve_cluster_address(address)
        self.on_cluster = self._address is not None
        self.leaves_short_work = only_for_long_work and not self.on_cluster

    def connect(self, source: SweepSource) -> AbstractContextManager[Machine]:
        return connect_to_cluster(self._address) if self._address else nullcontext(Machine.detect_local())

    def parallel_map(self, calls: Sequence[Callable[[], Any]], /) -> Iterator[Any]:
        if self.leaves_short_work and len(calls) <= _MAX_THREADED_CALLS:
            yield from super().parallel_map(calls)
            return
        with (
            nullcontext() if self.on_cluster else start_private_ray(Machine.detect_local()),
            interrupt_on_sigterm(),
        ):
            from orchestration.execution.ray.tasks import run_as_tasks

            yield from run_as_tasks(calls)

    def check_workers(self, plan: Plan, store: Store, on_wait: Callable[[str], bool]) -> Machine | None:
        if not self.on_cluster:
            return super().check_workers(plan, store, on_wait)
        from orchestration.execution.ray.preflight import run_preflight_checks

        slot = max((job.cost.slot for job in plan.upstream.values()), key=lambda slot: (slot.gpus, slot.cpus))
        timeout_seconds = 60 * plan.sweep.resources.wait_minutes
        return run_preflight_checks(
            store, plan.machine, slot, plan.dataset_resolver.local_directories, timeout_seconds, on_wait
        )

    def execute(
        self,
        scheduler: Scheduler,
        worker_config: WorkerConfig,
        machine: Machine,
        on_progress: ProgressCallback,
        during_startup: StartupTask | None = None,
    ) -> None:
        with ExitStack() as stack:
            if self.on_cluster:
                on_death = partial(logger.warning, "A worker died. Ray's logs are on the cluster's nodes.")
            else:
                stack.enter_context(interrupt_on_sigterm())
                ray_directory = stack.enter_context(
                    start_private_ray(machine, PRELOAD_MODULE, during_startup)
                )
                on_death = partial(copy_log_tails, ray_directory, "A worker died.")
            # Ray's start may have installed a handler that aborts with a stack dump.
            stack.enter_context(interrupt_on_sigterm())
            from orchestration.execution.ray.dispatch import Dispatcher
            from orchestration.execution.ray.tuner import run_tuner

            if not scheduler.finished:
                run_tuner(
                    Dispatcher(
                        scheduler,
                        worker_config,
                        machine,
                        on_progress,
                        on_death,
                        is_private=not self.on_cluster,
                    )
                )
