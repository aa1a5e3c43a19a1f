"""The reference by which a stage or a command identifies the user's training function."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from orchestration.stages.keys import StoredName, exclude_from_key
from orchestration.stages.user_code import UserCode
from unlearn_core.errors import InputError, build_unknown_name_error
from unlearn_core.training.user_function import TrainingFunction


@dataclass(frozen=True)
class TrainingFunctionCode:
    """Identifies a training function, so that a change to its source changes the keys of its models."""

    use: Annotated[str, StoredName("use")]
    """`MODULE:FUNCTION`."""
    source_digest: Annotated[str, StoredName("source_digest")]
    user_code: UserCode = exclude_from_key()

    @classmethod
    def capture(cls, reference: str, directory: Path) -> Self:
        """Captures the source of `reference`, whose module is searched for first in `directory`."""
        module_name, _, function_name = reference.partition(":")
        if not (module_name and function_name):
            raise InputError(
                f"name the training function as MODULE:FUNCTION, not {reference!r}", code="invalid_function"
            )
        user_code = UserCode.capture(module_name, directory)
        return cls(reference, user_code.digest, user_code)

    @contextmanager
    def load_function(self) -> Iterator[TrainingFunction]:
        """Yields the function, and keeps its modules importable inside the block."""
        module_name, _, function_name = self.use.partition(":")
        module = self.user_code.modules[module_name]
        depth = module_name.count(".") + (module.package_folders is not None)
        # A DataLoader's spawned workers lack the import hook, and find the user's classes by this path.
        sys.path.append(import_root := str(Path(module.file).absolute().parents[depth]))
        try:
            with self.user_code.install_import_hook():
                yield TrainingFunction(
                    self.use, self.source_digest, self._resolve(module_name, function_name)
                )
        finally:
            sys.path.remove(import_root)

    def _resolve(self, module_name: str, function_name: str) -> Callable[..., object]:
        try:
            members = self.user_code.resolve_reference(f"{module_name}:__dict__")
        except (Exception, SystemExit) as error:
            raise InputError(
                f"importing {module_name} raised {type(error).__name__}: {error}", code="user_code_failed"
            ) from error
        if function_name not in members:
            function_names = [name for name, value in members.items() if inspect.isfunction(value)]
            raise build_unknown_name_error("function", function_name, function_names)
        try:
            inspect.signature(members[function_name]).bind("model", "dataset", "seed")
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self.use} must be callable as function(model, dataset, seed): {error}",
                code="invalid_function",
            ) from error
        return members[function_name]
