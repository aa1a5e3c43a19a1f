"""Reads a network's source code for the numbers that it spells out, and for any way to read a file."""

import ast
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

NETWORK_LIBRARIES = ("timm", "torchvision", "transformers")
_PACKAGES_WITHOUT_IMPLICIT_IO = {
    *NETWORK_LIBRARIES,
    *("torch", "numpy", "einops", "math", "itertools", "functools", "collections", "typing", "dataclasses"),
    *("copy", "enum", "abc", "warnings", "__future__"),
}
_IO_IDENTIFIER = re.compile(
    r"open|load|read|file|memmap|fromtxt|fromregex|datas|hub|^exec$|__import__", re.IGNORECASE
)
_LIBRARY_CONSTANT_MODULES = ("timm.data.constants", "transformers.utils.constants")
_IMAGENET_STATISTICS = {(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class SourceConstants:
    """What the source code of some modules, and of the user's modules that they import, shows."""

    literals: frozenset[tuple[float, ...]]
    """Each number, and each flattened list or tuple of numbers."""
    may_read_files: bool
    """False only if the code imports known packages alone, and names none of their I/O functions."""

    @classmethod
    def from_modules(cls, module_names: Iterable[str]) -> "SourceConstants":
        """Parses the imported modules `module_names`. One without source counts as reading files."""
        pending, visited = list(module_names), set[str]()
        user_packages = {name.partition(".")[0] for name in pending}
        literals, may_read_files = {(0.0,), (1.0,), *_IMAGENET_STATISTICS}, False
        while pending:
            name = pending.pop()
            package = name.partition(".")[0]
            if name in visited or package in _PACKAGES_WITHOUT_IMPLICIT_IO:
                continue
            visited.add(name)
            module = sys.modules.get(name)
            is_user_code = module and (package in user_packages or not _is_installed(module))
            if not (module and is_user_code and (tree := _parse_module(module))):
                may_read_files = True
                continue
            literals.update(_find_literals(tree))
            may_read_files |= any(map(_IO_IDENTIFIER.search, _find_identifiers(tree)))
            pending += _find_imports(tree, module)
        for name in sys.modules.keys() & _LIBRARY_CONSTANT_MODULES:
            literals.update(_find_literals(_parse_module(sys.modules[name]) or ast.parse("")))
        return cls(frozenset(literals), may_read_files)

    def has_literal(self, tensor: Tensor) -> bool:
        """Whether `tensor` repeats one literal number, or equals one literal sequence in order."""
        if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
            return False
        values = tensor.detach().flatten().cpu()
        if values[:16].eq(values[:1]).all() and values.eq(values[:1]).all():
            values = values[:1]
        candidates = [literal for literal in self.literals if len(literal) == len(values)]
        if not (candidates and len(values)):
            return not len(values)
        expected = torch.tensor(candidates, dtype=torch.float64, device="cpu")
        return bool(torch.isclose(values.double(), expected, rtol=1e-6, atol=0).all(1).any())


def _is_installed(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    if package in (*sys.stdlib_module_names, "unlearn_core", "orchestration"):
        return True
    return not {"site-packages", "dist-packages"}.isdisjoint(
        Path(getattr(module, "__file__", "") or "").parts
    )


def _parse_module(module: ModuleType) -> ast.Module | None:
    """Prefers the loader's source, which for a sweep's snapshot may differ from the file's."""
    with suppress(AttributeError, ImportError, OSError, SyntaxError, TypeError):
        return _parse_source(module.__spec__.loader.get_source(module.__name__))  # type: ignore[union-attr]
    with suppress(OSError, SyntaxError, TypeError):
        return _parse_source(inspect.getsource(module))
    return None


_parse_source = lru_cache(maxsize=256)(ast.parse)


def _find_literals(tree: ast.AST) -> Iterator[tuple[float, ...]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant | ast.UnaryOp | ast.List | ast.Tuple):
            with suppress(ValueError, TypeError):
                values = np.array(ast.literal_eval(node))
                if values.dtype.kind in "biuf":
                    yield tuple(values.astype(float).flatten().tolist())


def _find_identifiers(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                yield name


def _find_imports(tree: ast.AST, module: ModuleType) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
            yield base
            yield from sys.modules.keys() & {f"{base}.{alias.name}" for alias in node.names}
