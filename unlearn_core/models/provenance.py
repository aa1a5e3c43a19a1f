"""Traces which tensors are computed from source code and random draws alone.

Such a tensor is *data-free*. Any other came from a file, or existed before the trace, and may hold data.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unlearn_core.models.source_constants import NETWORK_LIBRARIES, SourceConstants
from unlearn_core.torch_private import TorchDispatchMode, disable_dispatch_modes, tree_leaves

_OVERWRITING_OPERATORS = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_FILLING_OPERATORS = {"fill_", "full", "full_like", "new_full", "scalar_tensor"}
_BROADCASTING_OPERATORS = {"add", "add_", "mul", "mul_"}
_SHAPE_READING_PREFIXES = (
    "new_",
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_",
)
_LAYER_METHODS = ("__init__", "reset_parameters", "_init_weights", "init_weights", "forward")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MIN_FLOAT_LIST_LENGTH = 5


class _NumpyViewObserver(TorchFunctionMode):
    """Calls `callback` with each tensor of which a NumPy view is taken."""

    def __init__(self, callback: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__):
            self._callback(args[0])
        return func(*args, **(kwargs or {}))


class ProvenanceTrace(TorchDispatchMode):
    """A context manager that records, for each storage, whether its values are data-free.

    Args:
        source: Describes the user's code that runs inside the block.
    """

    def __init__(self, source: SourceConstants) -> None:
        super().__init__()
        self._source, self._numpy_views = source, _NumpyViewObserver(self._check_numpy_view)
        # Holding each storage keeps its address from being reused.
        self._data_free_storages: dict[int, torch.UntypedStorage] = {}

    def __enter__(self) -> Self:
        self._numpy_views.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._numpy_views.__exit__(*exception)

    def _check_numpy_view(self, tensor: Tensor) -> None:
        """Writes through a NumPy view reach no operator, so they could bring in a file's values."""
        if self._source.may_read_files and not _is_called_by_library_layer():
            self._mark(tensor, is_data_free=False)

    def is_data_free(self, value: object) -> bool:
        """Whether `value`, as `find_tensors` yields it, was traced as data-free or is a literal."""
        with disable_dispatch_modes():
            if isinstance(value, Tensor):
                is_traced = value.is_meta or _get_address(value) in self._data_free_storages
                return is_traced or self._source.has_literal(value)
            array = np.asarray(value)
            is_literal = array.dtype.kind in "biuf" and self._source.has_literal(torch.tensor(array))
            return is_literal or not self._source.may_read_files

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if name == "set_":  # it changes which storage a tensor has, and no storage's values
            return func(*args, **kwargs)
        is_data_free = self._has_data_free_result(name, args, kwargs)
        result = func(*args, **kwargs)
        is_in_place = name.endswith("_") or name == "lift_fresh"
        input_addresses = set(map(_get_address, _list_tensors((args, kwargs))))
        new = [tensor for tensor in _list_tensors(result) if _get_address(tensor) not in input_addresses]
        for tensor in new:
            self._mark(tensor, is_data_free)
        for tensor in _list_tensors(args[0] if is_in_place else kwargs.get("out")):
            if not is_data_free or _covers_storage(tensor):
                self._mark(tensor, is_data_free)
        return result

    def _has_data_free_result(self, name: str, args: Any, kwargs: Any) -> bool:
        if name == "lift_fresh":  # `torch.tensor` or `torch.from_numpy`
            return self._accepts_python_values(args[0])
        if name in _FILLING_OPERATORS or (name in _BROADCASTING_OPERATORS and _is_uniform(args[0])):
            scalars = [torch.tensor(value) for value in args if isinstance(value, float)]
            if not all(map(self._accepts_python_values, scalars)):
                return False
        if name == "copy_" and self.is_data_free(args[0]) and _are_equal(args[0], args[1]):
            return True  # a checkpoint repeats the constant that the constructor has computed
        ignores_first = name in _OVERWRITING_OPERATORS or name.startswith(_SHAPE_READING_PREFIXES)
        others = [
            tensor
            for tensor in _list_tensors((args[ignores_first:], kwargs))
            if not self.is_data_free(tensor)
        ]
        # A library's layer may index with positions that it has cached in an earlier call.
        is_indexing = name == "index" and not any(tensor.is_floating_point() for tensor in others)
        return not others or (is_indexing and _is_called_by_library_layer())

    def _accepts_python_values(self, tensor: Tensor) -> bool:
        source = self._source
        return not source.may_read_files or source.has_literal(tensor) or _is_called_by_library_layer()

    def _mark(self, tensor: Tensor, is_data_free: bool) -> None:
        if (address := _get_address(tensor)) and is_data_free:
            self._data_free_storages[address] = tensor.untyped_storage()
        else:
            self._data_free_storages.pop(address, None)


def find_tensors(network: nn.Module) -> Iterator[tuple[str, nn.Module, object]]:
    """Yields the name, owning layer and value of each tensor, array or list of floats in `network`.

    These are parameters, buffers, extra state, and plain attributes at any depth.
    """
    visited = {id(layer): layer for layer in network.modules()}
    for prefix, layer in network.named_modules():
        members: dict[str, object] = {
            **dict(layer.named_parameters(recurse=False)),
            **dict(layer.named_buffers(recurse=False)),
            **{name: value for name, value in vars(layer).items() if name not in _MODULE_INTERNALS},
        }
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            members["_extra_state"] = layer.get_extra_state()
        for name, member in members.items():
            for value in _find_arrays(member, visited):
                yield f"{prefix}.{name}".removeprefix("."), layer, value


def _find_arrays(value: Any, visited: dict[int, Any]) -> Iterator[object]:
    if isinstance(value, Tensor | np.ndarray):
        yield value
        return
    if id(value) in visited or isinstance(value, str | type) or inspect.ismodule(value):
        return
    visited[id(value)] = value
    if isinstance(value, dict):
        children = list(value.values())
    elif isinstance(value, Iterable) and hasattr(value, "__len__") and not isinstance(value, nn.Module):
        children = list(value) if isinstance(value, list | tuple | set) or hasattr(value, "append") else []
    else:
        children = list(getattr(value, "__dict__", {}).values())
    if len(children) >= _MIN_FLOAT_LIST_LENGTH and all(isinstance(child, float) for child in children):
        yield children
    for child in children:
        yield from _find_arrays(child, visited)


def _is_called_by_library_layer() -> bool:
    """Whether a library's layer, with no user code in between, called the current operator."""
    frame = inspect.currentframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in (*NETWORK_LIBRARIES, "torch", "unlearn_core"):
            return False
        if frame.f_code.co_name in _LAYER_METHODS and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False


def _list_tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _get_address(tensor: Tensor) -> int:
    """Returns the address of the tensor's storage, or 0 if it has none."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _is_uniform(tensor: Tensor) -> bool:
    """Whether `tensor` has one value throughout, so that adding or multiplying a scalar fills it."""
    return bool(_get_address(tensor)) and bool(tensor.eq(tensor.flatten()[:1]).all())


def _covers_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes >= tensor.untyped_storage().nbytes()


def _are_equal(destination: Tensor, source: object) -> bool:
    """Whether `source` is `destination`, exactly or rounded to half precision."""
    if not isinstance(source, Tensor) or destination.is_meta or source.is_meta:
        return False
    return destination.shape == source.shape and destination.to(source).equal(source)
