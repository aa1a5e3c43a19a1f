"""Finds the run that matches the options of `unlearn export`, and rejects ambiguous options."""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from orchestration.commands.export.selection import SelectedRun, select_run, validate_original
from orchestration.commands.export.writer import export_run
from orchestration.report.metric_text import get_mean
from orchestration.results.reader import open_sweep, read_manifest, read_results
from orchestration.results.schema.manifest import Manifest
from orchestration.results.schema.results import SCORE_METRIC, ResultRow
from orchestration.results.table_id import TableId, get_step, group_by_table
from unlearn_core.deletion.checks import AcceptanceThresholds
from unlearn_core.errors import InputError, build_unknown_name_error
from unlearn_core.model_directory.directory import validate_output_directory
from unlearn_core.model_directory.receipt import Receipt

_MAX_LISTED_TABLES = 20


@dataclass(frozen=True)
class RunQuery:
    """The command-line options that select one run. Each omitted one must have an unambiguous default."""

    method: str | None = None
    budget: str | None = None
    model: str | None = None
    scenario: str | None = None
    axes: dict[str, str] = field(default_factory=dict)
    request: str | None = None
    seed: int | None = None


def export_matching_run(
    store: str,
    sweep_name: str,
    query: RunQuery,
    output_directory: Path,
    thresholds: AcceptanceThresholds | None = None,
    all_rows: bool = False,
) -> Receipt:
    """Exports the run that matches `query`, as `unlearn export` does.

    Args:
        store: The store's location.
        sweep_name: The sweep's name.
        query: Selects the run.
        output_directory: The model directory to write.
        thresholds: The maximum accuracy loss of an approximate method.
        all_rows: Also fits a ridge head to the rows that the sweep held out.
    """
    validate_output_directory(output_directory)
    sweep = open_sweep(store, sweep_name)
    selected_run = find_run(read_results(sweep)["rows"], read_manifest(sweep), query)
    return export_run(sweep, selected_run, output_directory, thresholds=thresholds, all_rows=all_rows)


def find_run(rows: list[ResultRow], manifest: Manifest, query: RunQuery) -> SelectedRun:
    """Returns the run that matches `query`. The default is the best row's, at the last step.

    Args:
        rows: All of the sweep's rows.
        manifest: The sweep's manifest.
        query: Describes the run.
    """
    table_rows = _select_table_rows(rows, query)
    if query.method != "original":  # a broken original is the root cause if no row is the best
        validate_original(table_rows)
    return select_run(_select_row(table_rows, query), table_rows, manifest, query.request, query.seed)


def _select_table_rows(rows: list[ResultRow], query: RunQuery) -> list[ResultRow]:
    """Returns the rows of one table at one step, which is the last unless `query` names another."""
    rows = _filter_rows(rows, "model", query.model, [row["model"] for row in rows])
    rows = _filter_rows(rows, "scenario", query.scenario, [row["scenario"] for row in rows])
    for key, requested_value in query.axes.items():
        axis_names = {name for row in rows for name in row["axes"]}
        if key not in axis_names:
            raise build_unknown_name_error("axis", key, sorted(axis_names))
        rows = [row for row in rows if key in row["axes"]]
        rows = _filter_rows(rows, f"value of {key}", requested_value, [row["axes"][key] for row in rows])
    tables = group_by_table(rows)
    if query.method == "original":
        tables = _keep_first_scenarios(tables)
    if len(tables) > 1:
        raise _build_ambiguity_error([table[0] for table in tables.values()])
    (table,) = tables.values()
    last_step = max(map(get_step, table))
    return [row for row in table if get_step(row) == last_step]


def _keep_first_scenarios(tables: dict[TableId, list[ResultRow]]) -> dict[TableId, list[ResultRow]]:
    """Drops the tables that differ only in their scenario from an earlier one, whose original they share."""
    first_tables: dict[TableId, list[ResultRow]] = {}
    for table_id, rows in tables.items():
        first_tables.setdefault(replace(table_id, scenario=""), rows)
    return first_tables


def _build_ambiguity_error(example_rows: list[ResultRow]) -> InputError:
    """Returns an error that lists the options which select each table. `example_rows` has one for each."""
    options = [_get_table_options(row) for row in example_rows]
    differing_flags = [
        flag for flag in options[0] if len({table_options.get(flag) for table_options in options}) > 1
    ]
    lines = [
        " ".join(flag + shlex.quote(table_options[flag]) for flag in differing_flags)
        for table_options in options
    ]
    if len(lines) > _MAX_LISTED_TABLES:
        lines[_MAX_LISTED_TABLES:] = [f"and {len(lines) - _MAX_LISTED_TABLES} more"]
    return InputError(
        "\n  ".join(["this sweep has several tables; choose one with", *lines]), code="ambiguous_table"
    )


def _get_table_options(row: ResultRow) -> dict[str, str]:
    axes = {
        f"--axis {key}=": _format_option_value(value) for key, value in row["axes"].items() if key != "step"
    }
    return {"--model ": row["model"], "--scenario ": row["scenario"], **axes}


def _select_row(rows: list[ResultRow], query: RunQuery) -> ResultRow:
    rows = _filter_rows(rows, "method", query.method, [row["method"] for row in rows])
    rows = _filter_rows(rows, "budget", query.budget, [row["budget"] for row in rows])
    if best_rows := [row for row in rows if row.get("best")]:
        return best_rows[0]
    if query.method:
        return max(rows, key=lambda row: (row["status"] == "ok", get_mean(row, SCORE_METRIC) or 0))
    methods = ", ".join(dict.fromkeys(row["method"] for row in rows))
    raise InputError(
        f"none of these rows is marked as the best; choose with --method from {methods}", code="no_best_row"
    )


def _filter_rows(
    rows: list[ResultRow], option_name: str, requested_value: str | None, values: Sequence[object]
) -> list[ResultRow]:
    """Returns the `rows` whose entry in `values` matches `requested_value`, or all if it is None."""
    matches = (
        rows if requested_value is None else list(compress(rows, _match_values(values, requested_value)))
    )
    if not matches:
        raise build_unknown_name_error(
            option_name,
            requested_value,
            (_format_option_value(value) for value in values if value is not None),
        )
    return matches


def _match_values(values: Sequence[object], text: str) -> list[bool]:
    """Returns a mask of the `values` formatted exactly as `text` (1 is not 1.0), or else equal to it."""
    exact_matches = [text == _format_option_value(value) for value in values]
    if any(exact_matches):
        return exact_matches
    with suppress(ValueError):
        return [json.loads(text) == value for value in values]
    return [text == str(value) for value in values]


def _format_option_value(value: object) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
