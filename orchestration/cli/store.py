"""The `unlearn store` commands, which list, check and remove what a store holds."""

from pathlib import Path
from typing import Annotated

import typer

from orchestration import DEFAULT_STORE, JSON_SCHEMA_VERSION
from orchestration.cli.common import JsonOption, StoreOption, parse_key_values, print_result
from orchestration.report.terminal.store import show_erasure, show_removal, show_store, show_verification
from unlearn_core.errors import InputError

app = typer.Typer(help="Upkeep of the store.", no_args_is_help=True)

DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")]
ExtraTrackingOption = Annotated[
    str | None,
    typer.Option(
        help="An MLflow server or database to clear, besides those that the store remembers. "
        "By default MLFLOW_TRACKING_URI."
    ),
]


@app.command()
def ls(store: StoreOption = DEFAULT_STORE, as_json: JsonOption = False) -> None:
    """List its data sets and sweeps, with sizes."""
    from orchestration.store.inventory import StoreInventory

    listing = StoreInventory(store).build_listing()
    print_result(
        {"schema": JSON_SCHEMA_VERSION, **listing}, as_json, lambda console: show_store(console, listing)
    )


@app.command()
def verify(
    store: StoreOption = DEFAULT_STORE,
    repair: Annotated[
        bool, typer.Option("--repair", help="Set damaged records aside, to be computed again.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check every record and file against its checksum."""
    from orchestration.store import verification

    verification_result = verification.verify_store(store, repair)
    print_result(
        {"schema": JSON_SCHEMA_VERSION, **verification_result},
        as_json,
        lambda console: show_verification(console, verification_result),
    )
    raise typer.Exit(1 if verification_result["damaged"] else 0)


@app.command()
def rm(
    target: Annotated[str, typer.Argument(help="A data set's id, name, path or URI; or a sweep's name.")],
    store: StoreOption = DEFAULT_STORE,
    tracking: ExtraTrackingOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Remove a data set with everything derived from it, or a sweep's own results and report."""
    from orchestration.commands.erase.targets import remove_target

    removal = remove_target(store, target, dry_run, tracking)
    print_result(
        {"schema": JSON_SCHEMA_VERSION, **removal}, as_json, lambda console: show_removal(console, removal)
    )
    raise typer.Exit(0 if removal["complete"] else 1)


@app.command()
def erase(
    data: Annotated[str, typer.Argument(help="A data set's name, path or URI, or a version's id.")],
    ids: Annotated[list[Path], typer.Option(help="A CSV file of ids or groups. Repeat it for more.")],
    column: Annotated[
        list[str] | None, typer.Option(metavar="ROLE=NAME", help="Names the lists' id or group column.")
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    tracking: ExtraTrackingOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Remove every stored copy of some samples or groups and every model trained on them, with a receipt."""
    from orchestration.commands.erase import rows

    columns = parse_key_values("--column", column)
    if "" in columns.values():
        raise InputError(
            f"--column takes ROLE=NAME with a non-empty NAME, got {column}", code="malformed_option"
        )
    receipt = rows.erase_rows(store, data, ids, columns, dry_run, tracking)
    print_result(
        {"schema": JSON_SCHEMA_VERSION, **receipt}, as_json, lambda console: show_erasure(console, receipt)
    )
    raise typer.Exit(0 if receipt["complete"] else 1)
