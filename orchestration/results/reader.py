"""Reads a sweep back from the store. This imports neither torch nor Ray."""

from typing import Any, cast

from orchestration import JSON_SCHEMA_VERSION
from orchestration.results.formatting import format_export_command
from orchestration.results.migrations import migrate_results
from orchestration.results.schema.details import SweepDetails, TableDetails
from orchestration.results.schema.manifest import Manifest
from orchestration.results.schema.results import SweepResults
from orchestration.results.table_id import TableId
from orchestration.store import heartbeats
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory, list_sweep_names
from unlearn_core.errors import InputError, build_unknown_name_error
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS


def open_sweep(store_location: str, name: str) -> SweepDirectory:
    """Returns the directory of the sweep `name`. Raises `InputError` if it was never started."""
    store = _open_store(store_location)
    sweep_directory = SweepDirectory(store, name)
    if sweep_directory.read("name.json") is not None:
        return sweep_directory
    if names := list_sweep_names(store):
        raise build_unknown_name_error("sweep", name, names)
    raise InputError(f"there is no sweep in the store at {store.location}", code="missing_sweep")


def read_status(store_location: str, name: str | None) -> dict[str, Any]:
    """Returns the JSON of `unlearn status` for the sweep `name`, or for every sweep if it is None."""
    if name is not None:
        return {
            "schema": JSON_SCHEMA_VERSION,
            "sweep": name,
            **heartbeats.get_status(open_sweep(store_location, name)),
        }
    store = _open_store(store_location)
    sweeps = [
        {"sweep": sweep_name, **heartbeats.get_status(SweepDirectory(store, sweep_name))}
        for sweep_name in list_sweep_names(store)
    ]
    return {"schema": JSON_SCHEMA_VERSION, "sweeps": sweeps}


def read_results(sweep_directory: SweepDirectory) -> SweepResults:
    """Returns the latest results in `sweep_directory`, updated to the store's current location."""
    results = cast(SweepResults, _read_required_file(sweep_directory, "results.json"))
    results["report"] = sweep_directory.get_location("report.html")
    migrate_results(results, lambda: read_manifest(sweep_directory))
    for recommendation in results["recommendations"]:
        recommendation["passes"] = recommendation.get("verdict") in PASSING_VERDICTS
        if recommendation["method"]:
            recommendation["export"] = format_export_command(
                recommendation, sweep_directory.name, sweep_directory.store.location
            )
    return results


def read_details(sweep_directory: SweepDirectory) -> dict[TableId, TableDetails]:
    """Returns the details of each table in `sweep_directory`, by `TableId`."""
    details = cast(SweepDetails, _read_required_file(sweep_directory, "details.json"))
    return {TableId.from_keys(table): table for table in details["tables"]}


def read_manifest(sweep_directory: SweepDirectory) -> Manifest:
    """Returns the manifest of the latest run in `sweep_directory`."""
    return cast(Manifest, _read_required_file(sweep_directory, "manifest.json"))


def _open_store(location: str) -> Store:
    store = Store(location, writable=False)
    store.check()
    return store


def _read_required_file(sweep_directory: SweepDirectory, file_name: str) -> dict[str, Any]:
    content = sweep_directory.read(file_name)
    if content is None:
        raise OSError("this sweep has no results yet")
    return content
