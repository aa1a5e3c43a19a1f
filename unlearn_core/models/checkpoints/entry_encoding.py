"""Converts a checkpoint's non-weight entries to JSON values and back."""

import argparse
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unlearn_core.errors import InputError
from unlearn_core.models.checkpoints.safe_reader import is_stub

NAMESPACES: dict[str, Any] = {"Namespace": argparse.Namespace, "SimpleNamespace": SimpleNamespace}
_MAX_DEPTH, _MAX_VALUE_COUNT = 32, 1_000_000
_CLASS_LAYOUTS: dict[str, Callable[[Sequence[str]], Any]] = {
    "list": list,
    "tuple": tuple,
    "array": lambda names: np.array(names, object),
    "name_to_index": lambda names: {name: index for index, name in enumerate(names)},
    "index_to_name": lambda names: dict(enumerate(names)),
    "string_index_to_name": lambda names: {str(index): name for index, name in enumerate(names)},
}


@dataclass(frozen=True)
class ClassNamesEntry:
    """A list or mapping of names, stored as a digest so that it is written back only from the model's own."""

    layout: str
    sha256: str

    @classmethod
    def from_value(cls, value: Any) -> "ClassNamesEntry | None":
        """Returns the entry for a `value` that has one of the layouts of class names, else None."""
        parsed = parse_class_names(value)
        return cls(parsed[0], _hash_names(parsed[1])) if parsed else None

    def to_value(self, class_names: Sequence[str]) -> Any:
        """Returns the original value if it listed exactly `class_names`, else None."""
        return _CLASS_LAYOUTS[self.layout](class_names) if _hash_names(class_names) == self.sha256 else None


def parse_class_names(value: Any) -> tuple[str, list[str]] | None:
    """Returns the layout of `value` and its names in output order, or None unless it lists names."""
    if isinstance(value, np.ndarray) and value.ndim == 1:
        layout, names = "array", value.tolist()
    elif isinstance(value, list | tuple):
        layout, names = "list" if isinstance(value, list) else "tuple", list(value)
    elif not isinstance(value, Mapping):
        return None
    elif all(type(index) is int for index in value.values()):
        layout, names = "name_to_index", sorted(value, key=value.__getitem__)
        if sorted(value.values()) != list(range(len(value))):
            return None
    elif 0 in value:
        layout, names = "index_to_name", [value.get(index) for index in range(len(value))]
    else:
        layout, names = "string_index_to_name", [value.get(str(index)) for index in range(len(value))]
    is_valid = len(names) > 1 and all(isinstance(name, str) for name in names)
    return (layout, names) if is_valid else None


def _hash_names(names: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(list(names)).encode()).hexdigest()


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode_entries(entries: Any) -> Any:
    """Returns `entries` as JSON values. Raises `InputError` for an unsupported type or an excessive size."""
    value_count = 0

    def encode_value(value: Any, depth: int) -> Any:
        nonlocal value_count
        value_count += math.prod(value.shape) if isinstance(value, Tensor | np.ndarray) else 1
        if depth > _MAX_DEPTH or value_count > _MAX_VALUE_COUNT:
            raise InputError(
                f"it exceeds {_MAX_VALUE_COUNT:,} values or {_MAX_DEPTH} levels", code="size_limit"
            )
        if is_stub(value):
            raise InputError("it holds an object whose class is never imported", code="unsupported_entry")
        if isinstance(value, np.generic):
            return {"scalar": [value.dtype.str, encode_value(value.item(), depth + 1)]}
        if isinstance(value, np.ndarray):
            return {"array": [value.dtype.str, encode_value(value.tolist(), depth + 1)]}
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return {"tensor": [get_dtype_name(value.dtype), encode_value(value.tolist(), depth + 1)]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, PurePath | torch.device):
            return {"path" if isinstance(value, PurePath) else "device": str(value)}
        if isinstance(value, ClassNamesEntry):
            return {"class_names": [value.layout, value.sha256]}
        if isinstance(value, list | tuple):
            items = [encode_value(item, depth + 1) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping):
            return {
                "dict": [[encode_value(key, depth + 1), encode_value(value[key], depth + 1)] for key in value]
            }
        if type(value) in NAMESPACES.values():
            return {type(value).__name__: encode_value(vars(value), depth)["dict"]}
        raise InputError(
            f"it holds a value of the unsupported type {type(value).__name__}", code="unsupported_entry"
        )

    return encode_value(entries, 0)


def decode_entries(value: Any) -> Any:
    """Inverts `encode_entries`."""
    if isinstance(value, list):
        return [decode_entries(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = decode_entries(content)
    if kind in NAMESPACES:
        return NAMESPACES[kind](**dict(content))
    if kind == "tensor":
        return torch.tensor(content[1], dtype=getattr(torch, content[0]))
    if kind in ("array", "scalar"):
        array = np.array(content[1], content[0])
        return array if kind == "array" else array[()]
    if kind == "class_names":
        return ClassNamesEntry(*content)
    constructors: dict[str, Any] = {
        "dict": dict,
        "tuple": tuple,
        "float": float,
        "path": Path,
        "device": torch.device,
    }
    return constructors[kind](content)
