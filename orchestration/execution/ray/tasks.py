"""Runs calls as Ray tasks, for a planner that must read the data before it can create jobs."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from unlearn_core.errors import InputError

_MAX_TASKS_IN_FLIGHT = 128
"""Enough for the autoscaler to see demand, and few enough that a killed run loses little."""
_WORKER_TIMEOUT_SECONDS = 30 * 60


def _call_returning_error(call: Callable[[], Any]) -> tuple[Any, InputError | OSError | None]:
    """Returns the result of `call` and any input error, whose message Ray would wrap in a traceback."""
    try:
        return call(), None
    except (InputError, OSError) as error:
        return None, error


def run_as_tasks(calls: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """Yields the results of `calls` in order. Ray must be running."""
    remote_function, pending_tasks = ray.remote(num_cpus=1)(_call_returning_error), deque[Any]()
    for call in calls:
        pending_tasks.append(remote_function.remote(call))
        if len(pending_tasks) >= _MAX_TASKS_IN_FLIGHT:
            yield _get_task_result(pending_tasks.popleft())
    while pending_tasks:
        yield _get_task_result(pending_tasks.popleft())


def _get_task_result(task: Any) -> Any:
    deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
    while not ray.wait([task], timeout=1)[0]:
        if time.monotonic() > deadline and not ray.cluster_resources().get("CPU"):
            raise InputError(
                "the cluster did not supply a worker to read the data in time; see `ray status`",
                code="cluster_timeout",
            )
    try:
        value, error = ray.get(task)
    except ray.exceptions.RayError as failure:
        raise InputError(
            f"a worker cannot read the data: {str(failure).strip().splitlines()[-1]}", code="unreadable_data"
        ) from failure
    if error:
        raise error
    return value
