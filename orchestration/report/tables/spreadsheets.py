"""Results as CSV files, in which a user's text never becomes a formula."""

import csv
import io
from collections.abc import Mapping, Sequence

from orchestration.report.metric_text import list_metric_names
from orchestration.results.formatting import format_option_value
from orchestration.results.schema.details import TableDetails
from orchestration.results.schema.results import ResultRow
from orchestration.results.table_id import TableId, get_cell_details, get_step
from unlearn_core.errors import escape_control_characters

_CsvRecord = dict[str, object]
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_rows_csv(rows: Sequence[ResultRow], metrics: Sequence[str]) -> str:
    """Returns CSV with a record for each of `rows`: each metric's mean, standard deviation and interval.

    If `metrics` is empty, all metrics are written.
    """
    names, records = metrics or list_metric_names(rows), []
    for row in rows:
        record = get_key_columns(row)
        record.update(status=row["status"], verdict=row["verdict"], best=row["best"])
        record.update(runs=row["runs"], score=row["score"])
        for name in names:
            record.update(_get_metric_columns(row, name))
        record.update({f"param.{name}": value for name, value in row["params"].items()})
        records.append(record)
    return format_csv(records)


def format_runs_csv(
    rows: Sequence[ResultRow], metrics: Sequence[str], details: Mapping[TableId, TableDetails]
) -> str:
    """Returns CSV with a record for each request and seed of each of `rows`, read from `details`.

    If `metrics` is empty, all metrics are written.
    """
    records = []
    for row in rows:
        for run in get_cell_details(details[TableId.from_keys(row)], row)["runs"]:
            if run["step"] == get_step(row):
                metric_values = {name: run["metrics"].get(name) for name in metrics or sorted(run["metrics"])}
                records.append(
                    {**get_key_columns(row), "request": run["request"], "seed": run["seed"], **metric_values}
                )
    return format_csv(records)


def get_key_columns(row: ResultRow) -> _CsvRecord:
    """Returns the columns that identify `row`."""
    return {
        "model": row["model"],
        **row["axes"],
        "scenario": row["scenario"],
        "method": row["method"],
        "budget": row["budget"],
    }


def _get_metric_columns(row: ResultRow, name: str) -> _CsvRecord:
    columns = (name, f"{name}_std", f"{name}_low", f"{name}_high")
    summary = row["metrics"].get(name)
    if summary is None:
        return dict.fromkeys(columns)
    low, high = summary["ci95"] or (None, None)
    return dict(zip(columns, (summary["mean"], summary["std"], low, high), strict=True))


def _escape_cell(value: object) -> object:
    """Escapes control characters, and quotes text that a spreadsheet would run as a formula."""
    if isinstance(value, int | float | None):
        return value
    text = format_option_value(value)
    quote = "'" if text.lstrip().startswith(_FORMULA_PREFIXES) else ""
    return quote + escape_control_characters(text)


def format_csv(records: Sequence[_CsvRecord]) -> str:
    """Returns `records` as CSV, with a column for each key that any of them has."""
    columns = list(dict.fromkeys(name for record in records for name in record))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_escape_cell, columns))
    writer.writerows([_escape_cell(record.get(name)) for name in columns] for record in records)
    return buffer.getvalue()
