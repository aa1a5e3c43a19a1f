"""Selects the run to export, and validates that it has a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestration.commands.export.index import INDEX_FORMAT_VERSION
from orchestration.results.schema.manifest import IndexedTable, Manifest
from orchestration.results.schema.results import ResultRow
from orchestration.results.table_id import TableId, get_step
from unlearn_core.data.class_names import build_class_index
from unlearn_core.errors import InputError, build_unknown_name_error

STALE_STORE_MESSAGE = "the store does not hold what this result needs; run the sweep again"


@dataclass(frozen=True)
class SelectedRun:
    """One request and seed of one row."""

    row: ResultRow
    table: IndexedTable
    """The manifest's entry for the row's table."""
    request: int
    """The request's index in its scenario."""
    seed: int

    @property
    def step(self) -> int:
        """The row's step, from 0."""
        return get_step(self.row) - 1


def select_run(
    row: ResultRow,
    rows: Sequence[ResultRow],
    manifest: Manifest,
    request: str | None = None,
    seed: int | None = None,
) -> SelectedRun:
    """Returns one of a row's runs, and rejects a row that has no model to export.

    Args:
        row: The row.
        rows: The sweep's rows, which must include the original of the row's table.
        manifest: The sweep's manifest.
        request: The request's name. By default it is the first that the table does not exclude.
        seed: The seed. By default it is the first.
    """
    if manifest.get("export", {}).get("format") != INDEX_FORMAT_VERSION:
        raise OSError(STALE_STORE_MESSAGE)
    table_id, is_original = TableId.from_keys(row), row["method"] == "original"
    if not is_original:
        validate_original([other_row for other_row in rows if TableId.from_keys(other_row) == table_id])
    if row["status"] != "ok":
        message = f"{row['method']} has no model to export: it is {row['status']} ({row.get('reason')})"
        raise (
            InputError(message, code="missing_run") if row["status"] == "not_applicable" else OSError(message)
        )
    table = next(
        (
            indexed_table
            for indexed_table in manifest["export"]["tables"]
            if TableId.from_keys(indexed_table) == table_id
        ),
        None,
    )
    if table is None:
        raise OSError(STALE_STORE_MESSAGE)
    if seed is None:
        seed = table["seeds"][0]
    if seed not in table["seeds"]:
        raise build_unknown_name_error("seed", seed, map(str, table["seeds"]))
    excluded_requests = [] if is_original else row.get("left_out", [])
    request_index = _resolve_request_index(table["request_names"], request, excluded_requests)
    if is_original and request is not None:
        raise InputError(
            "--request is not for the original, which has been through no request", code="inapplicable_option"
        )
    return SelectedRun(row, table, request_index, seed)


def validate_original(rows: Sequence[ResultRow]) -> None:
    """Raises `OSError` if the original in `rows` has failed its check, or has not been checked."""
    original = next(row for row in rows if row["method"] == "original")
    if "diagnosis" in original:
        raise OSError(f"this table has nothing to export, because {original['diagnosis']}")
    if original["status"] != "ok":
        raise OSError(
            "this table has no model to export until its original has been checked, "
            f"and that is {original['status']} ({original.get('reason')})"
        )


def _resolve_request_index(
    names: list[str], requested_name: str | None, excluded_requests: Sequence[str]
) -> int:
    if requested_name is None:
        return next(index for index, name in enumerate(names) if name not in excluded_requests)
    try:
        index = build_class_index(names).find_index(requested_name, by_position=False)
    except InputError as error:
        raise build_unknown_name_error("request", requested_name, names) from error
    if names[index] in excluded_requests:
        raise OSError(f"there is nothing to export for {names[index]!r}: the original never knew it")
    return index
