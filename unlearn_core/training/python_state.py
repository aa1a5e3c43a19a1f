"""Finds the Python code that a training step runs, and the Python state that this code can reach.

A replayed step runs no Python, so it is correct only if the step changes none of that state.
"""

import gc
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView

_TRUSTED_PACKAGES = {
    *("unlearn_core", "torch", "torchvision", "timm", "transformers", "pydantic"),
    "namedtuple_Batch",  # the namespace of `Batch`'s generated constructor
    *sys.stdlib_module_names - {"random"},
}
_MAX_ARRAY_VALUES = 100_000
_SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, partial, CellType, MethodType, BuiltinFunctionType)
_OPAQUE_STATE = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
"""Objects that change as they are used, with no attribute that shows it."""


@dataclass
class PythonStateSnapshot:
    """The state that a step can reach, at one moment."""

    values: list[object] = field(default_factory=list)
    """Each scalar, and the type or id of every other object, in the order of the traversal."""
    tensors: list[Tensor] = field(default_factory=list)
    opaque_types: list[type] = field(default_factory=list)
    """The types of the reachable iterators and random generators."""


class CodeTracer:
    """Collects the Python functions that run in this thread inside `trace` blocks."""

    def __init__(self) -> None:
        self._globals_by_code: dict[CodeType, dict[str, Any]] = {}

    @contextmanager
    def trace(self) -> Iterator[None]:
        def record_call(frame: FrameType, event: str, _: object) -> None:
            if event == "call":
                self._globals_by_code[frame.f_code] = frame.f_globals

        previous_profiler = sys.getprofile()
        sys.setprofile(record_call)
        try:
            yield
        finally:
            sys.setprofile(previous_profiler)

    @property
    def user_code(self) -> dict[CodeType, dict[str, Any]]:
        """The traced functions that belong to no trusted package, each with its global namespace."""
        return {
            code: namespace
            for code, namespace in self._globals_by_code.items()
            if str(namespace.get("__name__")).partition(".")[0] not in _TRUSTED_PACKAGES
        }

    def take_snapshot(self, roots: Iterable[object], device: torch.device) -> PythonStateSnapshot:
        """Traverses `roots` and the globals of the user code, through the attributes that traced code names.

        Args:
            roots: The objects that the step is given.
            device: The graph's device. A tensor elsewhere is read by value, since a replay cannot update it.
        """
        attribute_names = _collect_names(self._globals_by_code)
        user_names, pending = _collect_names(self.user_code), list(roots)
        for code, namespace in self.user_code.items():
            pending += [namespace.get(name, sys.modules.get(name)) for name in code.co_names]
        snapshot = PythonStateSnapshot()
        visited: dict[int, object] = {}  # the references keep ids from being reused
        while pending:
            value = pending.pop()
            if isinstance(value, _SCALARS):
                snapshot.values.append(value)
            elif id(value) not in visited:
                visited[id(value)] = value
                snapshot.values.append(type(value))
                if isinstance(value, Tensor):
                    snapshot.tensors.append(value.detach())  # it keeps the address from being reused
                    address = value.data_ptr() if value.layout == torch.strided else None
                    snapshot.values += [id(value), address, value.requires_grad]
                    pending.append(value.grad if value.is_leaf else None)
                    if value.device != device and value.numel() == 1:
                        snapshot.values.append(value.item())
                elif isinstance(value, np.ndarray | bytearray):
                    snapshot.values.append(np.asarray(value).flat[:_MAX_ARRAY_VALUES].tobytes())
                elif isinstance(value, _OPAQUE_STATE):
                    snapshot.opaque_types.append(type(value))
                elif not isinstance(value, DatasetView):  # it is immutable, and may hold gigabytes
                    is_namespace = isinstance(value, ModuleType | type)
                    pending += _list_children(value, user_names if is_namespace else attribute_names)
        return snapshot


def _collect_names(codes: Iterable[CodeType]) -> set[str]:
    """Returns the attribute and global names in `codes`, with the strings that `getattr` may be given."""
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}


def _list_children(value: Any, names: set[str]) -> list[object]:
    """Returns the objects that `value` holds. Of its attributes, only those in `names` are included."""
    children: list[object] = gc.get_referents(value) if isinstance(value, _CONTAINERS) else []
    if isinstance(value, FunctionType):
        children += [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, type):
        namespaces = [vars(base) for base in value.__mro__]
    else:
        state: Any = object.__getstate__(value)  # None, its __dict__, or a pair of that and its slots
        namespaces = list(filter(None, state if isinstance(state, tuple) else [state]))
        children.append(type(value))
    return children + [item for namespace in namespaces for name, item in namespace.items() if name in names]
