"""Selects a device and a precision for the host, and times work on that device."""

import os
import time
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from unlearn_core.torch_private import cpu_has_bfloat16

Precision = Literal["float32", "bfloat16"]


def count_usable_cpus() -> int:
    """Counts the CPUs that this process may run on, within its container's quota."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpu_count = min(cpu_count, max(1, quota // period))
    return cpu_count


@cache
def count_usable_gpus() -> int:
    """Returns the GPU count, or 0 with a warning that names the cause if torch cannot compute on them.

    torch counts a GPU whose driver is too old, and reports one as available for which it has no kernels.
    """
    if not (count := torch.cuda.device_count()):
        return 0
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"torch cannot use this machine's GPU, so the CPUs do the work: {cause}", stacklevel=1)
        return 0
    return count


def select_device() -> torch.device:
    """Returns the GPU if there is one that torch can use, and else the CPU."""
    return torch.device("cuda" if count_usable_gpus() else "cpu")


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Returns whether `device` has native bfloat16. Emulation is several times slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def select_precision(device: torch.device) -> Precision:
    """Returns bfloat16 if `device` supports it natively, and otherwise float32."""
    return "bfloat16" if has_bfloat16(device) else "float32"


def count_free_gpu_bytes(device: torch.device) -> int:
    """Returns the memory that this process can still allocate on `device`, including torch's cache."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` reports a GPU allocation failure, in torch or in a library below it."""
    markers = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, RuntimeError) and (
        isinstance(error, torch.OutOfMemoryError) or any(marker in str(error) for marker in markers)
    )


def get_synchronized_time() -> float:
    """Waits for queued CUDA work, and returns `time.perf_counter()` in seconds."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
