"""The command that audits one model directory against another."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from orchestration import JSON_SCHEMA_VERSION
from orchestration.cli.common import (
    JsonOption,
    TrainingFunctionOption,
    get_single_path,
    load_network_code,
    load_training_function,
    parse_key_values,
    print_result,
)
from orchestration.cli.models import SkipUnreadableOption

app = typer.Typer()


class ControlsMode(StrEnum):
    auto = "auto"
    always = "always"
    never = "never"


@app.command()
def audit(
    before: Annotated[Path, typer.Argument(help="The model folder that was trained on the data.")],
    after: Annotated[Path, typer.Argument(help="The model folder that is said to have forgotten.")],
    data: Annotated[
        list[Path], typer.Option(help="The training data, with a test part that neither model has seen.")
    ],
    classes: Annotated[
        list[str] | None, typer.Option(help="The classes that were to go, such as cat,dog.")
    ] = None,
    ids: Annotated[
        list[Path] | None,
        typer.Option(help="A CSV file with a column named id or group. Repeat it for more."),
    ] = None,
    retrained: Annotated[
        list[Path] | None,
        typer.Option(help="A model folder that was trained without them. Repeat it for more."),
    ] = None,
    more_retrained: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="FOLDER")] = None,
    train: TrainingFunctionOption = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=NAME", help="Names a vector, image, label, id, group or split column."),
    ] = None,
    controls: Annotated[
        ControlsMode,
        typer.Option(help="Whether to train models that never see them. auto does, unless the data is huge."),
    ] = ControlsMode.auto,
    control_epochs: Annotated[
        float | None,
        typer.Option(help="The controls' passes over the data, together. By default, as needed."),
    ] = None,
    trained_epochs: Annotated[
        int | None,
        typer.Option(
            min=1, help="How long BEFORE was trained, which sizes the controls. import can store it."
        ),
    ] = None,
    skip_unreadable: SkipUnreadableOption = False,
    as_json: JsonOption = False,
) -> None:
    """Check whether a model has forgotten some data, or only hides it."""
    from orchestration.report.terminal.audit import show_audit
    from unlearn_core.deletion.checking.directory_audit import AuditOptions, audit_model_directories
    from unlearn_core.errors import InputError, escape_message
    from unlearn_core.model_directory.metadata import read_metadata
    from unlearn_core.pipeline.verdict import PASSING_VERDICTS

    if more_retrained and not retrained:
        raise InputError(
            f"unexpected argument {str(more_retrained[0])!r}; put commas between classes",
            code="unexpected_argument",
        )
    options = AuditOptions(
        data=get_single_path("--data", data),
        classes=classes or (),
        ids=ids or (),
        retrained=[*(retrained or ()), *(more_retrained or ())],
        columns=parse_key_values("--column", column),
        controls=controls.value,
        control_epochs=control_epochs,
        skip_unreadable=skip_unreadable,
        trained_epochs=trained_epochs,
    )
    networks = [
        read_metadata(model_directory).network for model_directory in (before, after, *options.retrained)
    ]
    with ExitStack() as stack:
        for name in dict.fromkeys(network.name if network else None for network in networks):
            stack.enter_context(load_network_code(name))
        options = replace(options, train=stack.enter_context(load_training_function(train)))
        audit_result = audit_model_directories(
            before, after, options, lambda message: print(escape_message(message), file=sys.stderr)
        )
    print_result(
        {"schema": JSON_SCHEMA_VERSION, **audit_result},
        as_json,
        lambda console: show_audit(console, audit_result),
    )
    raise typer.Exit(0 if audit_result["verdict"] in PASSING_VERDICTS else 1)
