"""Captures a user's own modules as text.

Workers run this snapshot and not the files. So a result is always keyed by the code that produced it, even
if a file is edited during the sweep, and other machines need no copy of the files.
"""

import ast
import importlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestration.store.records import hash_json
from unlearn_core.errors import InputError

_PROJECT_PACKAGES = ("unlearn_core", "orchestration")
# The product imports these itself, so a snapshot of a source checkout would be a second copy in the process.
_LIBRARY_PACKAGES = {"numpy", "timm", "torch", "torchvision", "transformers"}
_imported_modules_by_digest: dict[str, dict[str, ModuleType]] = {}


@dataclass(frozen=True)
class _ModuleSnapshot:
    source: str
    file: str
    package_folders: list[str] | None
    """Its submodule search path, or None if it is not a package."""


def _find_module_spec(name: str, directories: Sequence[str]) -> ModuleSpec | None:
    """Finds the module `name` without importing it or its parents, searching `directories` first."""
    parent = name.rpartition(".")[0]
    if not parent:
        # The meta path finders locate editable installs, which are not on `sys.path`.
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        return PathFinder.find_spec(name, [*directories, *sys.path]) or next(filter(None, specs), None)
    spec = _find_module_spec(parent, directories)
    search_locations = spec and spec.submodule_search_locations
    return PathFinder.find_spec(name.rpartition(".")[2], list(search_locations)) if search_locations else None


def _get_import_root(name: str, spec: ModuleSpec) -> Path:
    """Returns the directory that holds the top-level package of the module `name`."""
    path = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")).absolute()
    if path.name == "__init__.py":
        path = path.parent
    for _ in name.split("."):
        path = path.parent
    return path.resolve()


class _LibraryDetector:
    """Distinguishes installed libraries from user code, by the directory that each is imported from.

    Args:
        user_directories: Count as user code even if a `.pth` file names them, as after an editable install.
    """

    def __init__(self, user_directories: Sequence[str | Path]) -> None:
        python_path_entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        self._user_directories = {
            Path(directory).resolve() for directory in (*user_directories, *python_path_entries)
        }
        self._sys_path_directories = {Path(directory).resolve() for directory in sys.path}
        site_directories = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
        self._site_directories = {Path(directory).resolve() for directory in site_directories}
        self._site_directories |= {
            directory
            for directory in self._sys_path_directories
            if directory.name in ("site-packages", "dist-packages")
        }
        self._list_installed_packages = cache(_list_installed_packages)
        self._pth_directories = {
            directory
            for site_directory in self._site_directories
            for directory in _iter_pth_directories(site_directory)
        }

    def is_library(self, package: str, root: Path) -> bool:
        """Returns whether the top-level `package`, which is imported from `root`, is a library."""
        if any((root / package).resolve().is_relative_to(directory) for directory in self._site_directories):
            return True
        if package in _LIBRARY_PACKAGES or package in self._list_installed_packages(root):
            return True
        if root in self._user_directories:
            return False
        # A `.pth` file names a directory, or runs code that adds an import hook or another environment.
        return (
            root in self._pth_directories
            or root not in self._sys_path_directories
            or any(root.glob("*.dist-info"))
        )


def _list_installed_packages(directory: Path) -> set[str]:
    """Returns the top-level modules that an installer such as `pip install --target` put there."""
    distributions = map(Distribution.at, directory.glob("*.dist-info"))
    return {file.parts[0].partition(".")[0] for dist in distributions for file in dist.files or ()}


def _iter_pth_directories(site_directory: Path) -> Iterator[Path]:
    for file in site_directory.glob("*.pth"):
        with suppress(OSError, ValueError):
            for line in file.read_text(encoding="utf-8-sig").splitlines():
                if line.strip() and not line.startswith(("#", "import ", "import\t")):
                    yield (site_directory / line.rstrip()).resolve()


def _iter_imported_names(name: str, module: _ModuleSnapshot) -> Iterator[str]:
    """Yields every name that may be a module imported by `module`, even inside a function."""
    package = name if module.package_folders is not None else name.rpartition(".")[0]
    yield name.rpartition(".")[0]
    for node in ast.walk(ast.parse(module.source, module.file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


@dataclass(frozen=True)
class UserCode:
    """A snapshot of a user's modules, which can be sent to workers and imported there."""

    modules: dict[str, _ModuleSnapshot]

    @classmethod
    def from_stored(cls, modules: Mapping[str, Mapping[str, Any]]) -> "UserCode":
        """Rebuilds a snapshot from its `modules` as JSON, which is how a sweep's manifest keeps them."""
        return cls({name: _ModuleSnapshot(**fields) for name, fields in modules.items()})

    @classmethod
    def capture(cls, entry_module: str, directory: Path) -> "UserCode":
        """Captures a module, with all that it imports from its own package or from the user's other code.

        Args:
            entry_module: The module's name.
            directory: Searched first, before the working directory and `sys.path`.
        """
        importlib.invalidate_caches()
        directories = [str(directory), str(Path.cwd())]
        entry_spec = _find_module_spec(entry_module, directories)
        libraries = _LibraryDetector(
            [*directories, _get_import_root(entry_module, entry_spec)] if entry_spec else directories
        )
        modules: dict[str, _ModuleSnapshot] = {}
        pending = [entry_module]
        while pending:
            name = pending.pop()
            top_level_name = name.partition(".")[0]
            if (
                not name
                or name in modules
                or top_level_name in (*_PROJECT_PACKAGES, *sys.stdlib_module_names)
            ):
                continue
            spec = _find_module_spec(name, directories)
            if spec is None or (spec.origin and not spec.origin.endswith(".py")):
                continue
            if top_level_name != entry_module.partition(".")[0] and libraries.is_library(
                top_level_name, _get_import_root(name, spec)
            ):
                continue
            search_locations = spec.submodule_search_locations
            try:
                source = importlib.util.decode_source(Path(spec.origin).read_bytes()) if spec.origin else ""
                modules[name] = _ModuleSnapshot(
                    source, spec.origin or "", None if search_locations is None else list(search_locations)
                )
                pending += _iter_imported_names(name, modules[name])
            except (OSError, SyntaxError, ValueError, ImportError) as error:
                raise InputError(f"cannot read {spec.origin}: {error}", code="unreadable_file") from error
        if entry_module not in modules:
            raise InputError(
                f"there is no module {entry_module!r} of your own in {directory} or on Python's path",
                code="missing_module",
            )
        return cls(modules)

    @cached_property
    def digest(self) -> str:
        return hash_json({name: module.source for name, module in self.modules.items()})

    def get_source_files(self) -> dict[str, str]:
        """Returns the sources, by the paths at which an import would find them."""
        files = {}
        for name, module in self.modules.items():
            suffix = ".py" if module.package_folders is None else "/__init__.py"
            files[name.replace(".", "/") + suffix] = module.source
        return files

    @contextmanager
    def install_import_hook(self) -> Iterator[None]:
        """Makes the modules import from the snapshot inside the `with` block, and then restores them."""
        previous_modules = {name: sys.modules.pop(name) for name in self.modules if name in sys.modules}
        sys.modules.update(_imported_modules_by_digest.get(self.digest, {}))
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            _imported_modules_by_digest[self.digest] = {
                name: sys.modules.pop(name) for name in self.modules if name in sys.modules
            }
            sys.modules.update(previous_modules)

    def resolve_reference(self, reference: str) -> Any:
        """Returns the object at `reference`, which is `module:name`. Call it inside `install_import_hook`."""
        module, _, name = reference.partition(":")
        return getattr(importlib.import_module(module), name)

    # The import system's finder and loader.

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        spec = ModuleSpec(name, self, origin=self.modules[name].file)  # type: ignore[arg-type]
        spec.has_location = bool(spec.origin)
        spec.submodule_search_locations = self.modules[name].package_folders
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        snapshot = self.modules[module.__name__]
        exec(compile(snapshot.source, snapshot.file, "exec"), module.__dict__)

    def get_source(self, name: str) -> str:
        return self.modules[name].source


def enable_user_imports(code: UserCode | None) -> AbstractContextManager[None]:
    """Makes the modules of `code` importable inside the `with` block, unless it is None."""
    return code.install_import_hook() if code else nullcontext()
