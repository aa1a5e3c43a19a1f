"""Checks a cluster from its workers' side, before any work is sent to it."""

import logging
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ray

from orchestration.execution.ray.remote import build_per_node_options
from orchestration.planning.resources.machine import Machine
from orchestration.stages.jobs import ResourceSlot
from orchestration.store.records import Store
from unlearn_core.errors import InputError
from unlearn_core.hardware import Precision, count_usable_gpus, select_device, select_precision

logger = logging.getLogger(__name__)

_NO_CUDA_WARNING = (
    "workers have GPUs that torch cannot use, so their CPUs will do the work. Check the driver."
)


class _ProbeResult(NamedTuple):
    problem: str | None
    precision: Precision
    has_cuda: bool


def _probe_worker(store_location: str, probe_blob: str, data_directories: Sequence[str]) -> _ProbeResult:
    """Checks, on a worker, that `probe_blob` is visible, the store is writable and the data exists."""
    problem = None
    try:
        store = Store(store_location)
        store.check()
        if store.blobs.read(probe_blob) is None:
            problem = f"does not see the store at {store_location}; use a shared folder or s3://"
        else:
            store.blobs.write(worker_blob := f"{probe_blob}-{uuid.uuid4().hex}", b"")
            store.blobs.delete(worker_blob)
    except (OSError, InputError) as error:
        problem = f"cannot write to the store: {error}"
    for directory in data_directories:
        if not Path(directory).exists():
            problem = problem or f"does not see the data at {directory}; use a shared folder or s3://"
    return _ProbeResult(problem, select_precision(select_device()), count_usable_gpus() > 0)


def run_preflight_checks(
    store: Store,
    machine: Machine,
    slot: ResourceSlot,
    data_directories: Sequence[str],
    timeout_seconds: float,
    on_wait: Callable[[str], bool],
) -> Machine | None:
    """Checks a worker of the size of `slot`, and every node that can run jobs.

    Returns `machine` with that worker's precision, and with whether its GPU is usable.

    Args:
        store: The store, which workers must be able to read and write.
        machine: The hardware that the cluster reports.
        slot: The size of the worker, which the autoscaler may have to start first.
        data_directories: The local data paths that workers must see.
        timeout_seconds: The maximum time to wait for the worker.
        on_wait: Called with a description of the worker. If it returns False, this returns None.
    """
    store.blobs.write(probe_blob := f"probes/{uuid.uuid4().hex}", b"")
    probe = ray.remote(_probe_worker)
    task_options = [{"num_cpus": slot.cpus, "num_gpus": slot.gpus}, *build_per_node_options()]
    probe_tasks = [
        probe.options(**options).remote(store.location, probe_blob, data_directories)
        for options in task_options
    ]
    worker_description, deadline = (
        f"a worker with {slot.cpus} CPUs and {slot.gpus:g} GPUs",
        time.monotonic() + timeout_seconds,
    )
    try:
        while len(ray.wait(probe_tasks, num_returns=len(probe_tasks), timeout=0.5)[0]) < len(probe_tasks):
            if time.monotonic() > deadline:
                raise InputError(
                    f"the cluster did not supply {worker_description} in time; "
                    "see `ray status`, and resources.wait_minutes",
                    code="cluster_timeout",
                )
            if not on_wait(worker_description):
                return None
        probe_results = ray.get(probe_tasks)
    except ray.exceptions.RayError as error:
        raise InputError(
            f"a worker cannot run unlearn-sweep: {str(error).strip().splitlines()[-1]}",
            code="unusable_worker",
        ) from error
    finally:
        # Cancelling a task that has just finished can abort the driver inside Ray.
        for unfinished_probe in ray.wait(probe_tasks, num_returns=len(probe_tasks), timeout=0)[1]:
            ray.cancel(unfinished_probe)
        store.blobs.delete(probe_blob)
    for probe_result in probe_results:
        if probe_result.problem:
            raise InputError(f"a worker {probe_result.problem}", code="worker_mismatch")
    slot_result = probe_results[0]
    gpus_work = slot_result.has_cuda or not slot.gpus
    if not gpus_work:
        print(f"Warning: {_NO_CUDA_WARNING}", file=sys.stderr)
        logger.warning("The %s", _NO_CUDA_WARNING)
    return replace(machine, precision=slot_result.precision, gpus_work=gpus_work)
