"""Data-parallel training. Outside `enable_data_parallel()` a process is the only worker.

A process group alone does not enable it. The group may belong to a program that calls this library, whose
other processes hold other data or are not making the call at all.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as dist
from torch import Tensor

_is_data_parallel: ContextVar[bool] = ContextVar("is_data_parallel", default=False)


@contextmanager
def enable_data_parallel() -> Iterator[None]:
    """Distributes training over the default process group, whose ranks must all run the same code."""
    token = _is_data_parallel.set(True)
    try:
        yield
    finally:
        _is_data_parallel.reset(token)


def get_process_group_size() -> int:
    """Returns the size of the default process group, whoever created it, or 1 if there is none."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_world_size() -> int:
    """Returns the number of data-parallel workers."""
    return get_process_group_size() if _is_data_parallel.get() else 1


def get_rank() -> int:
    """Returns this worker's zero-based rank."""
    return dist.get_rank() if get_world_size() > 1 else 0


def shard_batch(indices: Tensor) -> tuple[Tensor, float]:
    """Returns this rank's shard of `indices`, and the loss weight that preserves the batch's gradient.

    Args:
        indices: The rows of the whole batch, which are the same on every rank.
    """
    world_size = get_world_size()
    if world_size == 1 or len(indices) < 2 * world_size:  # batch norm needs two samples
        return indices, 1.0
    local_indices = indices.tensor_split(world_size)[get_rank()]
    return local_indices, len(local_indices) * world_size / len(indices)


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrites `tensors` in place with those of rank 0."""
    if get_world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def all_reduce_sum(value: int) -> int:
    """Returns the sum of `value` over all ranks."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return sum(values)


def broadcast_from_rank_zero[T](value: T) -> T:
    """Returns rank 0's `value` on every rank."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, src=0)
    return objects[0]
