"""The arguments, options and output that several commands share."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from orchestration.report.terminal.console import EscapingConsole
from unlearn_core.errors import InputError

if TYPE_CHECKING:
    from unlearn_core.training.user_function import TrainingFunction


class ExecutorName(StrEnum):
    auto = "auto"
    ray = "ray"
    in_process = "in-process"


SweepArgument = Annotated[Path, typer.Argument(help="The sweep file.", show_default=False)]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to it, such as search.trials=5.")
]
StoreOption = Annotated[str, typer.Option(help="The folder or s3:// location that holds all results.")]
TrackingOption = Annotated[
    str | None, typer.Option(help="MLflow's URI. By default MLFLOW_TRACKING_URI, else SQLite in the store.")
]
SweepNameArgument = Annotated[str, typer.Argument(help="The sweep's name.", show_default=False)]
AddressOption = Annotated[str | None, typer.Option(help="A Ray cluster to join, as HOST:6379 or auto.")]
ExecutorOption = Annotated[
    ExecutorName,
    typer.Option(
        help="What computes the jobs: Ray, this process, or (auto) Ray if the work repays its start."
    ),
]
VerboseOption = Annotated[bool, typer.Option("--verbose", help="Show the run's log on standard error.")]
TrainingFunctionOption = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="Your own training: function(model, dataset, seed)."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def print_result(document: Any, as_json: bool, render: Callable[[Console], None]) -> None:
    """Prints `document` as JSON if `as_json` is set, and otherwise calls `render` with a console."""
    if as_json:
        print(json.dumps(document, allow_nan=False))
    else:
        render(EscapingConsole(highlight=False, width=None if sys.stdout.isatty() else 200))


def parse_key_values(flag: str, entries: list[str] | None) -> dict[str, str]:
    """Parses the `KEY=VALUE` `entries` of `flag`. Raises `InputError` if a key has two values."""
    pairs: dict[str, str] = {}
    for entry in entries or ():
        key, separator, value = entry.partition("=")
        if not separator:
            raise InputError(f"{flag} takes KEY=VALUE, not {entry!r}", code="malformed_option")
        if pairs.setdefault(key, value) != value:
            raise InputError(
                f"{flag} gives {key} twice, as {pairs[key]!r} and as {value!r}", code="repeated_option"
            )
    return pairs


def get_single_path(flag: str, paths: list[Path]) -> Path:
    """Returns the one path in `paths`. A repeated `flag` raises, so that no value is silently ignored."""
    if len(set(paths)) > 1:
        raise InputError(
            f"{flag} is given {len(paths)} times, and takes one file or folder", code="repeated_option"
        )
    return paths[0]


def load_training_function(reference: str | None) -> "AbstractContextManager[TrainingFunction | None]":
    """Yields the function of --train from the working directory, or None if `reference` is None."""
    if reference is None:
        return nullcontext()
    from orchestration.stages.training_function import TrainingFunctionCode

    return TrainingFunctionCode.capture(reference, Path.cwd()).load_function()


@contextmanager
def load_network_code(network: str | None) -> Iterator[None]:
    """Makes the module of `network` importable from the working directory, and sends stdout to stderr."""
    from orchestration.stages.user_code import UserCode, enable_user_imports
    from unlearn_core.models.sources import get_user_module

    module_name = get_user_module(network) if network else None
    user_code = UserCode.capture(module_name, Path.cwd()) if module_name is not None else None
    with redirect_stdout(sys.stderr), enable_user_imports(user_code):
        yield
