"""A simulated GPU that computes on the CPU and enforces CUDA's device placement rules.

Each storage that is "on the GPU" carries a tag, which results inherit. `FakeTensorMode` is unsuitable, since
it holds no values and fails at the first backward pass. Like any mode, this one applies only to its thread.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unlearn_core import hardware

_CPU = torch.device("cpu")
# These take tensors of two devices. Of indexing, CUDA allows only a GPU tensor with indices on the CPU.
_CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "view_as",
    "expand_as",
    "_parse_to",
}
_INDEXING_FUNCTIONS = {"__getitem__", "__setitem__", "index_put_"}


class DevicePlacementError(AssertionError):
    """An operation that a real GPU rejects. Not a RuntimeError, which the product might catch."""


def _iter_tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_tensors(item)


class SimulatedGpu(TorchFunctionMode):
    def __init__(self, device_type):
        super().__init__()
        self.device = torch.device(device_type, 0)
        self.calls = 0
        """How many calls have computed on it."""
        self.free_bytes = 2**34

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._get_attribute(function, *args)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move_tensor(name, args, kwargs)
        operands = list(_iter_tensors([args, list(kwargs.values())]))
        is_on_device = any(map(self._is_on_device, operands))
        if is_on_device:
            self.calls += 1
            self._check_placement(name, args, operands)
        if name == "copy_" or name in _INDEXING_FUNCTIONS:
            is_on_device = self._is_on_device(args[0])
        if kwargs.get("device") is not None and name != "_parse_to":
            is_on_device = torch.device(kwargs["device"]).type == self.device.type
            kwargs["device"] = _CPU if is_on_device else kwargs["device"]
            if name == "as_tensor" and operands and self._is_on_device(args[0]) != is_on_device:
                args = (args[0].clone(), *args[1:])
        self._raise_if(
            is_on_device and kwargs.get("generator") is not None, "a CPU's generator cannot draw there"
        )
        result = function(*args, **kwargs)
        if is_on_device:
            input_storages = {tensor.untyped_storage() for tensor in operands}
            self._tag_storages(
                tensor for tensor in _iter_tensors(result) if tensor.untyped_storage() not in input_storages
            )
        return result

    def _get_attribute(self, getter, tensor):
        name, is_on_device = getattr(getter.__self__, "__name__", ""), self._is_on_device(tensor)
        if is_on_device and name in ("device", "is_cpu", "is_cuda"):
            return {"device": self.device, "is_cpu": False, "is_cuda": self.device.type == "cuda"}[name]
        value = getter(tensor)
        if is_on_device:  # such as `grad`, which autograd creates outside any mode
            self._tag_storages(_iter_tensors(value))
        return value

    def _move_tensor(self, name, args, kwargs):
        tensor, *rest = args
        is_on_device = self._is_on_device(tensor)
        is_target_device = {"cpu": False, "cuda": True}.get(name, is_on_device)
        if "device" in kwargs:
            rest.insert(0, kwargs.pop("device"))
        if rest and isinstance(rest[0], Tensor):
            is_target_device, rest[0] = self._is_on_device(rest[0]), rest[0].dtype
        elif rest and not isinstance(rest[0], torch.dtype):
            device = rest.pop(0)
            is_target_device = (
                is_on_device if device is None else torch.device(device).type == self.device.type
            )
        result = tensor.to(_CPU, *rest, **kwargs)
        if is_target_device != is_on_device and result is tensor:
            result = tensor.clone()
        if is_target_device:
            self._tag_storages([result])
        return result

    def _check_placement(self, name, args, operands):
        self._raise_if(name in ("numpy", "__array__"), "NumPy cannot read a tensor there")
        if name in _INDEXING_FUNCTIONS:
            has_device_indices = not self._is_on_device(args[0]) and any(
                map(self._is_on_device, _iter_tensors(args[1]))
            )
            self._raise_if(has_device_indices, "its indices cannot select from a tensor on the CPU")
            # A plain slice is assigned by a copy, which may cross devices.
            operands = [args[0], *args[2:]] if list(_iter_tensors(args[1])) else []
        host_tensors = [
            tensor for tensor in _iter_tensors(operands) if tensor.ndim and not self._is_on_device(tensor)
        ]
        is_mixed = host_tensors and any(map(self._is_on_device, _iter_tensors(operands)))
        self._raise_if(is_mixed and name not in _CROSS_DEVICE_FUNCTIONS, f"{name} got tensors of two devices")

    def _is_on_device(self, tensor):
        return hasattr(tensor.untyped_storage(), "is_on_gpu")

    def _tag_storages(self, tensors):
        for tensor in tensors:
            self._raise_if(self.device.type == "mps" and tensor.dtype == torch.float64, "it has no float64")
            tensor.untyped_storage().is_on_gpu = True

    def _raise_if(self, is_violated, rule):
        if is_violated:
            raise DevicePlacementError(f"{self.device}: {rule}")


@contextmanager
def simulate_gpu(device_type="cuda"):
    """Yields a simulated GPU of `device_type` (`cuda` or `mps`), without bfloat16 support."""
    gpu = SimulatedGpu(device_type)
    cuda_stubs = {
        "device": lambda device: nullcontext(),
        "device_count": lambda: int(device_type == "cuda"),
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=0),  # timm's optimisers ask
        "is_bf16_supported": lambda including_emulation: False,
        "mem_get_info": lambda device: (gpu.free_bytes, 2**34),
        "memory_allocated": lambda device: 0,
        "memory_reserved": lambda device: 0,
    }
    with ExitStack() as stack:
        for cached in (hardware.count_usable_gpus, hardware.has_bfloat16):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        stack.enter_context(patch.multiple(torch.cuda, **cuda_stubs))
        stack.enter_context(patch.object(Tensor, "pin_memory", Tensor.clone))  # it runs in another thread
        yield stack.enter_context(gpu)
