"""All CUDA calls that capture a training step. `steps.py` decides when to make them."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Protocol

import torch

# A graph's memory pool is as large as an eager step's activations, which stay cached beside it.
_REQUIRED_FREE_MEMORY_FACTOR = 1.5


class Graph(Protocol):
    def replay(self) -> None:
        """Runs the captured operators again on the same buffers, with no Python."""


class GraphBackend(Protocol):
    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Runs the block on the stream on which steps are warmed up, captured and replayed."""

    def warm_up(self, function: Callable[[], None]) -> bool:
        """Calls `function` eagerly, and returns whether it made the host wait for the device."""

    def capture(self, function: Callable[[], None]) -> Graph:
        """Calls `function` and records its operators without executing them. Raises if that is impossible."""


def create_backend(device: torch.device) -> GraphBackend | None:
    """Returns a backend for one training loop, or None if `device` has no graphs."""
    return CudaBackend(device) if device.type == "cuda" and torch.cuda.is_initialized() else None


@cache
def _get_stream(device: torch.device, thread_id: int, purpose: str) -> torch.cuda.Stream:
    """CUDA cannot capture the default stream. Each new stream costs a cuBLAS workspace, so it is reused."""
    return torch.cuda.Stream(device)


class CudaBackend:
    """Captures successive graphs into one memory pool.

    Each graph must be released before the next warm-up. In some releases of torch, destroying a graph frees
    the cuBLAS workspace of its stream, which a later graph on that stream would still use.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            if self._pool_owner is None:
                torch.cuda.empty_cache()  # the allocator keeps the pools of destroyed graphs until then
            caller_stream = torch.cuda.current_stream()
            stream = _get_stream(self._device, threading.get_ident(), "steps")
            stream.wait_stream(caller_stream)
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                caller_stream.wait_stream(stream)

    def warm_up(self, function: Callable[[], None]) -> bool:
        # A synchronisation would invalidate a capture, after which torch does not restore its allocator.
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        # Other warnings are dropped here. The capture runs the same code, and raises them again.
        return any("synchronizing CUDA operation" in str(warning.message) for warning in caught)

    def capture(self, function: Callable[[], None]) -> Graph:
        if self._pool_owner is None:
            _validate_free_memory()
            self._pool_owner = self._capture_placeholder()
        try:
            return _capture(function, self._pool_owner)
        except Exception:
            # An invalidated capture leaves the CUDA generator in capture mode until another one ends.
            self._capture_placeholder()
            raise

    def _capture_placeholder(self) -> torch.cuda.CUDAGraph:
        """Returns a graph of one operator, with a new pool, on a stream that runs no step."""
        stream = _get_stream(self._device, threading.get_ident(), "placeholders")
        # Beginning a capture writes the generator's offset on the device, which queued replays may read.
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(stream):
            graph = _capture(lambda: torch.zeros(1, device=self._device), None)
        stream.synchronize()
        return graph


def _capture(function: Callable[[], object], pool_owner: torch.cuda.CUDAGraph | None) -> torch.cuda.CUDAGraph:
    graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # a collection could destroy an older graph, which CUDA forbids during a capture
    try:
        graph.capture_begin(pool_owner.pool() if pool_owner else None, capture_error_mode="thread_local")
        try:
            function()
        except BaseException:
            with suppress(RuntimeError):  # the first error names the cause
                graph.capture_end()
            raise
        graph.capture_end()
    finally:
        if was_collecting:
            gc.enable()
    return graph


def _validate_free_memory() -> None:
    step_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < _REQUIRED_FREE_MEMORY_FACTOR * step_bytes:
        raise MemoryError(f"a step takes {step_bytes >> 20} MiB, and the GPU has {free_bytes >> 20} MiB free")
