"""Reads the whole content of a checkpoint file, and runs no pickled code.

It uses torch's weights-only unpickler with a few more safe types. The class of any other object is replaced
by a stub, so nothing that the file names is ever imported or called.
"""

import argparse
import pickle
import sys
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from unlearn_core.errors import InputError, format_names

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".safetensors")
_SAFE_MODULES = {"collections", "datetime", "decimal", "enum", "fractions", "pathlib", "typing", "uuid"}
_SAFE_BUILTINS = {"bool", "bytes", "dict", "float", "frozenset", "int", "list", "range", "str", "tuple"}
"""What training scripts save from the standard library. Any other name in it suggests a malicious file."""
_READ_ERRORS = (OSError, RuntimeError, EOFError, ValueError, LookupError, TypeError, AttributeError)


class ObjectStub:
    """Replaces an object whose class is not loaded, and discards its state."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _MappingStub:
    """Constructs a dictionary, since torch's unpickler sets items in no other type."""

    def __new__(cls, *_: Any) -> Any:
        mapping: Any = OrderedDict()
        mapping.stands_in = True
        return mapping


def is_stub(value: Any) -> bool:
    """Whether `value` is an empty stub for an object. A subclass of `dict` keeps its items."""
    return isinstance(value, ObjectStub) or (hasattr(value, "stands_in") and not value)


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # the length of its header, and then JSON


def read_checkpoint_file(path: Path) -> Any:
    """Returns the content of the safetensors or `torch.save` file `path`, or raises `InputError`."""
    try:
        return load_file(path) if is_safetensors(path) else _unpickle_safely(path)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise _build_unsafe_error(
            path, "is not a plain state dict in torch.save's default protocol"
        ) from error
    except (*_READ_ERRORS, SafetensorError) as error:
        reason = str(error).partition(". ")[0] or "it is cut short"
        raise InputError(
            f"cannot read {path} as a checkpoint: {reason}", code="unreadable_checkpoint"
        ) from error


def _unpickle_safely(path: Path) -> Any:
    def load_with_stub(names: list[str], stub_class: type) -> Any:
        with torch.serialization.safe_globals([(stub_class, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)

    with torch.serialization.safe_globals(_list_safe_globals()):
        if zipfile.is_zipfile(path):
            _reject_torchscript(path)
        # The names in a file from before torch 1.6 cannot be listed.
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        if unsafe_names := sorted(filter(_is_unsafe_global, names)):
            raise _build_unsafe_error(path, f"names {format_names(unsafe_names)}")
        if names:
            with suppress(pickle.UnpicklingError):  # some object has items
                return load_with_stub(names, ObjectStub)
        return load_with_stub(names, _MappingStub)


def _reject_torchscript(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise InputError(
                f"{path} is a TorchScript program, which cannot be trained anew. If you trust it, run "
                "torch.save(torch.jit.load(FILE).state_dict(), 'weights.pt') where it is served, and import "
                "that with the network that it was made from as the backbone",
                code="torchscript_file",
            )


def _list_safe_globals() -> list[Any]:
    constructors = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
    path_classes = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}
    return [
        argparse.Namespace,
        SimpleNamespace,
        np.ndarray,
        np.dtype,
        (ObjectStub, "functools.partial"),
        (ObjectStub, "builtins.slice"),
        (lambda *_: [], "collections.deque"),  # torch's reader appends to nothing but a list
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdSUO"},
        *(
            (constructor, f"numpy.{package}.multiarray.{name}")
            for name, constructor in constructors.items()
            for package in ("core", "_core")
        ),
        *(
            (path_class, f"{module}.{name}")
            for name, path_class in path_classes.items()
            for module in ("pathlib", "pathlib._local")
        ),
    ]


def _is_unsafe_global(name: str) -> bool:
    package, _, rest = name.partition(".")
    if package == "builtins":
        return rest not in _SAFE_BUILTINS
    is_standard = package in sys.stdlib_module_names or package == "commands"  # as pickle calls subprocess
    return is_standard and package not in _SAFE_MODULES


def _build_unsafe_error(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} {reason}, and loading it could run code. "
        "If you trust it, load it yourself and save model.state_dict()",
        code="unsafe_checkpoint",
    )
