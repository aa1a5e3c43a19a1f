"""Filters rows and metrics by the options of `unlearn report`."""

from collections.abc import Sequence

from orchestration.report.metric_text import list_metric_names
from orchestration.report.row_text import get_head_name
from orchestration.results.formatting import format_option_value
from orchestration.results.schema.results import ResultRow
from orchestration.results.table_id import TableId, get_step
from unlearn_core.errors import InputError, build_unknown_name_error

_KEYS_IGNORED_FOR_BASELINES = ("method", "budget", "status", "verdict")


def select_rows(rows: Sequence[ResultRow], where: Sequence[str], best: bool) -> list[ResultRow]:
    """Returns the rows that meet the conditions, with the baselines of their tables.

    Args:
        rows: All of a sweep's rows.
        where: Conditions as `KEY=VALUE`. Several values of one key are alternatives.
        best: Whether to keep only the best method of each table and budget.
    """
    allowed_values = _parse_conditions(rows, where)
    matching_rows = [row for row in rows if _matches_conditions(row, allowed_values)]
    return _select_best_per_budget(matching_rows) if best else matching_rows


def validate_metric_names(rows: Sequence[ResultRow], names: Sequence[str]) -> list[str]:
    """Returns `names` as a list. Raises `InputError` for a metric that none of `rows` has."""
    available_names = list_metric_names(rows)
    for name in names:
        if name not in available_names:
            raise build_unknown_name_error("metric", name, available_names)
    return list(names)


def _get_filter_values(row: ResultRow) -> dict[str, str]:
    """Returns the value in `row` of each key that a `--where` condition may name."""
    values = {
        "model": row["model"],
        "head": get_head_name(row),
        "scenario": row["scenario"],
        "method": row["method"],
        "budget": row["budget"],
        "status": row["status"],
        "verdict": row["verdict"],
        **row["axes"],
    }
    return {key: format_option_value(value) for key, value in values.items()}


def _parse_conditions(rows: Sequence[ResultRow], where: Sequence[str]) -> dict[str, set[str]]:
    available_values: dict[str, list[str]] = {}
    for row in rows:
        for key, value in _get_filter_values(row).items():
            available_values.setdefault(key, []).append(value)
    allowed_values: dict[str, set[str]] = {}
    for condition in where:
        key, separator, value = condition.partition("=")
        if not separator:
            raise InputError(f"--where takes KEY=VALUE, not {condition!r}", code="malformed_option")
        if key not in available_values:
            raise build_unknown_name_error("key", key, available_values)
        if value not in available_values[key]:
            raise build_unknown_name_error(key, value, available_values[key])
        allowed_values.setdefault(key, set()).add(value)
    return allowed_values


def _matches_conditions(row: ResultRow, allowed_values: dict[str, set[str]]) -> bool:
    values, ignored_keys = _get_filter_values(row), () if row["budget"] else _KEYS_IGNORED_FOR_BASELINES
    return all(
        values.get(key) in allowed for key, allowed in allowed_values.items() if key not in ignored_keys
    )


def _select_best_per_budget(rows: Sequence[ResultRow]) -> list[ResultRow]:
    def get_group_key(row: ResultRow) -> tuple[TableId, int, str | None]:
        return TableId.from_keys(row), get_step(row), row["budget"]

    best_rows: dict[tuple[TableId, int, str | None], ResultRow] = {}
    for row in sorted((row for row in rows if row["rank"]), key=lambda row: row["rank"] or 0):
        best_rows.setdefault(get_group_key(row), row)
    return [row for row in rows if not row["budget"] or best_rows.get(get_group_key(row)) is row]
