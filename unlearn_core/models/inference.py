"""Runs batches in chunks whose activations fit the device's memory.

This is for evaluation mode, where no row affects another, so chunking changes only the rounding.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unlearn_core import pass_counter
from unlearn_core.data.dataset_view import Batch
from unlearn_core.hardware import count_free_gpu_bytes, is_out_of_memory

# On a GPU a chunk may take this much, so its size depends on other processes only when memory is scarce.
_MAX_GPU_CHUNK_BYTES = 2**31
_FREE_GPU_MEMORY_FRACTION, _HOST_MEMORY_FRACTION = 1 / 2, 1 / 3


class _MemoryTracker(TorchFunctionMode):
    """Tracks the memory of the tensors that are allocated while it is active, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.current_bytes = self.peak_bytes = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        input_storages = set(_iter_storages([*args, *(kwargs or {}).values()]))
        for storage in set(_iter_storages([result])) - input_storages:
            self.current_bytes += storage.nbytes()
            weakref.finalize(storage, self._release_bytes, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.current_bytes)
        return result

    def _release_bytes(self, byte_count: int) -> None:
        self.current_bytes -= byte_count


def _iter_storages(values: Iterable[object]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _iter_storages(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            yield value.untyped_storage()


def measure_row_bytes(network: Callable[[Tensor], Tensor], example: Tensor, gradients: bool) -> int:
    """Measures the most memory that one row's activations hold during a pass.

    Args:
        network: Runs a batch, in evaluation mode.
        example: A few inputs.
        gradients: Whether the pass keeps what its backward pass needs.
    """
    with (
        pass_counter.count_forward_passes(pass_counter.ForwardPassCounter()),
        torch.set_grad_enabled(gradients),
        _MemoryTracker() as tracker,
    ):
        network(example)
    return max(1, tracker.peak_bytes // len(example))


def get_max_chunk_bytes(device: torch.device) -> int:
    """Returns the memory that one chunk's activations may take on `device`."""
    if device.type == "cpu":
        import psutil

        # The whole memory, and not what is free, so that a result on a CPU never depends on other processes.
        return int(_HOST_MEMORY_FRACTION * psutil.virtual_memory().total)
    if device.type != "cuda":
        return _MAX_GPU_CHUNK_BYTES
    return min(_MAX_GPU_CHUNK_BYTES, int(_FREE_GPU_MEMORY_FRACTION * count_free_gpu_bytes(device)))


def compute_chunk_rows(row_bytes: int, device: torch.device) -> int:
    """Returns how many rows of `row_bytes` fit: a power of two, so that it is stable as memory varies."""
    return 1 << max(0, (get_max_chunk_bytes(device) // row_bytes).bit_length() - 1)


def map_chunks[T](
    batches: Iterable[Batch], compute: Callable[[Batch], T], get_max_rows: Callable[[Tensor], int | None]
) -> Iterator[T]:
    """Yields a result for each chunk of each batch. A chunk that runs out of memory is halved.

    Args:
        batches: The rows.
        compute: Processes one chunk. It must have no side effects, since it may fail partway.
        get_max_rows: Takes the first inputs, and returns the chunk size, or None to try whole batches.
    """
    chunk_rows = None
    for batch_index, batch in enumerate(batches):
        if batch_index == 0:
            chunk_rows = get_max_rows(batch.x)
        start, row_count = 0, len(batch.y)
        while start < row_count:
            end = min(row_count, start + (chunk_rows or row_count))
            chunk = batch if end - start == row_count else Batch(*(part[start:end] for part in batch))
            try:
                with pass_counter.count_forward_passes(
                    pass_counter.ForwardPassCounter()
                ) as counter:  # a failed attempt is no part of a method's cost
                    result = compute(chunk)
            except RuntimeError as error:
                if end - start == 1 or not is_out_of_memory(error):
                    raise
                chunk_rows = (end - start) // 2
                continue
            pass_counter.add_forward_passes(counter.rows)
            start = end
            yield result
