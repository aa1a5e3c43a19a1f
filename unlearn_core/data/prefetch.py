"""Copies batches from host memory to a GPU, and gathers the next batch while the current one runs."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

PIN_MEMORY_VARIABLE = "UNLEARN_PIN_MEMORY"
"""Set to 1, batches pass through pinned memory, so that the host never waits for a copy."""
_PREFETCH_BATCH_COUNT = 2


def prefetch_batches(
    gather: Callable[[Tensor], Tensor], indices: Iterable[Tensor], device: torch.device
) -> Iterator[Tensor]:
    """Yields each batch's inputs on `device`.

    Args:
        gather: Reads the rows at an index. It runs in another thread, so it must draw no random numbers.
        indices: The rows of each batch, on the CPU.
        device: The destination device.
    """
    use_pinned_memory = device.type == "cuda" and os.environ.get(PIN_MEMORY_VARIABLE) == "1"

    def read_batch(index: Tensor) -> Tensor:
        if not use_pinned_memory:
            return gather(index)
        with torch.cuda.device(device):  # or a new thread would open the first GPU
            return gather(index).pin_memory()

    futures: deque[Future[Tensor]] = deque()
    with ThreadPoolExecutor(1, "read ahead") as executor:
        for index in indices:
            futures.append(executor.submit(read_batch, index))
            if len(futures) > _PREFETCH_BATCH_COUNT:
                yield futures.popleft().result().to(device, non_blocking=use_pinned_memory)
        while futures:
            yield futures.popleft().result().to(device, non_blocking=use_pinned_memory)
