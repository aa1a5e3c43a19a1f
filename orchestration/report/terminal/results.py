"""Prints a sweep's results: its tables, the locations of its reports, and each table's answer."""

import shlex
import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestration.report.answer import TableAnswer, build_answer, format_forget_set
from orchestration.report.metric_text import RESIDUAL_METRIC, format_mean, format_range, select_main_columns
from orchestration.report.row_text import format_brief_setting, format_label, get_tone, list_warnings
from orchestration.report.terminal.console import create_table, escape_strings, format_job_counts, print_line
from orchestration.results.formatting import format_table_title
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.schema.results import ResultRow, SweepResults, TrackingState
from orchestration.results.table_id import TableId, group_by_table, group_by_table_and_step
from unlearn_core.metrics.info import MAX_RESIDUAL, MetricInfo

_TONE_COLORS = {"good": "green", "fair": "yellow", "bad": "red"}
_MAX_WIDTH, _HEADING_WIDTH = 100, 14
_NAME_WIDTH, _VERDICT_WIDTH = 24, 17
_DROPPABLE_COLUMNS = ("setup_s", "retrain_gap", "test_forget_acc", "request_s", "test_retain_acc")
"""The columns that a narrow window drops, in order. No verdict is read from them."""
_MAX_FULL_ANSWERS = 2
"""With more tables than this, each answer leaves out the parts below."""
_BRIEF_OMITTED_SECTIONS = ("Cost", "Others")


def show_results(
    console: Console,
    results: SweepResults,
    store: str | None,
    descriptions: MetricDescriptions | None = None,
    rows: Sequence[ResultRow] | None = None,
) -> None:
    """Prints `results` to `console`.

    Args:
        console: The output console.
        results: The sweep's results.
        store: The store to name in the command that opens MLflow. If None, the tracking URI is named.
        descriptions: The sweep's metric descriptions. By default they are the registered ones.
        rows: The rows to show, by default all. A table's answer is always based on all of its rows.
    """
    descriptions = descriptions or MetricDescriptions.from_registry()
    results = escape_strings(results)
    rows = results["rows"] if rows is None else escape_strings(rows)
    recommendations = {
        TableId.from_keys(recommendation): recommendation for recommendation in results["recommendations"]
    }
    for step_rows in group_by_table_and_step(rows):
        scenario, step = (
            recommendations[TableId.from_keys(step_rows[0])]["subject"],
            step_rows[0]["axes"].get("step"),
        )
        title = format_table_title(step_rows[0]) + (f": {format_forget_set(scenario, step)}" if step else "")
        console.print(Text(title, "bold"), soft_wrap=True)
        _show_table(console, step_rows, descriptions)
    legend = "Each mean is above the range of its runs. Accuracy and cost are in percent. * is the best row."
    if any(RESIDUAL_METRIC in row["metrics"] for row in rows):
        legend += f" A residual of 1 is all still there, and up to {MAX_RESIDUAL:g} passes the attacks."
    _print_wrapped(console, "Key:", legend)
    for warning in results.get("warnings", ()):
        _print_wrapped(console, "Note:", warning)
    _print_wrapped(console, "Work:", format_job_counts(results["work"]))
    if not results["complete"]:
        _print_wrapped(console, "Not complete:", f"{_get_incomplete_reason(results)}.")
    _print_unwrapped(console, "Report:", results["report"])
    _print_unwrapped(console, "MLflow:", _format_mlflow_hint(results["tracking"], store))
    rows_by_table, all_rows = group_by_table(rows), group_by_table(results["rows"])
    previous_answer = None
    for table_id in rows_by_table:
        recommendation = recommendations[table_id]
        answer = build_answer(recommendation, all_rows[table_id])
        console.print()
        if len(recommendations) > 1:
            console.print(Text(format_table_title(recommendation), "bold"), soft_wrap=True)
        _show_answer(console, answer, previous_answer, is_brief=len(rows_by_table) > _MAX_FULL_ANSWERS)
        previous_answer = answer


def _print_wrapped(console: Console, heading: str, text: str, style: str = "") -> None:
    """Prints `text` wrapped beside `heading`. A long word, such as a path, is never broken."""
    width = max(min(console.width, _MAX_WIDTH) - _HEADING_WIDTH, 20)
    for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False):
        console.print(Text.assemble(heading.ljust(_HEADING_WIDTH), (line, style)), soft_wrap=True)
        heading = ""


def _print_unwrapped(console: Console, heading: str, text: str) -> None:
    """Prints `text` on one line beside `heading`, so that it can be copied."""
    print_line(console, heading.ljust(_HEADING_WIDTH) + text)


def _show_table(console: Console, rows: list[ResultRow], descriptions: MetricDescriptions) -> None:
    columns = select_main_columns(rows, descriptions)
    width = console.width if console.is_terminal else min(console.width, _MAX_WIDTH)
    unlimited_width_options = console.options.update_width(10 * _MAX_WIDTH)
    table = _build_results_table(rows, columns)
    for name in _DROPPABLE_COLUMNS:
        if console.measure(table, options=unlimited_width_options).maximum > width:
            columns = [metric for metric in columns if metric.name != name]
            table = _build_results_table(rows, columns)
    console.print(table)
    footnotes = []
    for row in rows:
        row_notes = [format_brief_setting(row), *list_warnings(row)] if row["best"] else list_warnings(row)
        if any(row_notes):
            footnotes.append(f"{format_label(row)}: {'; '.join(filter(None, row_notes))}")
    for footnote in footnotes:
        for line in textwrap.wrap(
            footnote,
            min(width, _MAX_WIDTH),
            initial_indent="  ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        ):
            print_line(console, line)
    if footnotes:
        console.print()


def _build_results_table(rows: list[ResultRow], columns: list[MetricInfo]) -> Table:
    table = create_table("")
    table.add_column("method (budget)", overflow="fold", max_width=_NAME_WIDTH)
    table.add_column("verdict", overflow="fold", max_width=_VERDICT_WIDTH)
    for metric in columns:
        heading = "\n".join(textwrap.wrap(metric.label, 10, break_long_words=False))
        table.add_column(Text(heading), justify="right", no_wrap=True)
    for row in rows:
        verdict = row["verdict"] or ("" if row["status"] == "ok" else row["status"].replace("_", " "))
        table.add_row(
            Text(f"{format_label(row)} *" if row["best"] else format_label(row)),
            Text(verdict, _TONE_COLORS[get_tone(row["verdict"])] if row["budget"] and row["verdict"] else ""),
            *(_format_metric_cell(row, metric) for metric in columns),
            style="bold" if row["best"] else None,
        )
    return table


def _format_metric_cell(row: ResultRow, metric: MetricInfo) -> Text:
    range_label = format_range(row, metric)
    return Text.assemble(format_mean(row, metric), (f"\n{range_label}" if range_label else "", "dim"))


def _show_answer(
    console: Console, answer: TableAnswer, previous_answer: TableAnswer | None, is_brief: bool
) -> None:
    """Prints `answer`. If `is_brief`, it omits limits and a next step that repeat `previous_answer`."""
    _print_wrapped(console, "Is it gone?", answer.headline, f"bold {_TONE_COLORS[answer.tone]}")
    for heading, text in answer.get_sections():
        is_repeated = (
            heading in ("Limits", "Next")
            and previous_answer
            and (heading, text) in previous_answer.get_sections()
        )
        if not (is_brief and heading in _BRIEF_OMITTED_SECTIONS):
            _print_wrapped(console, f"{heading}:", "As above." if is_brief and is_repeated else text)
    if answer.export:
        _print_unwrapped(console, "Export:", answer.export)
        _print_wrapped(console, "", answer.export_note)


def _get_incomplete_reason(results: SweepResults) -> str:
    """Returns why `results` is incomplete, with each diagnosis truncated to its first sentence."""
    reason = results.get("stopped", "it was still running when this was saved")
    for recommendation in results["recommendations"]:
        if diagnosis := recommendation.get("diagnosis"):
            reason = reason.replace(diagnosis, diagnosis.partition(". Likely causes")[0])
    return reason


def _format_mlflow_hint(tracking: TrackingState, store: str | None) -> str:
    if not tracking["synced"]:
        reason = tracking.get("reason", "unfinished")
        return f"not up to date ({reason}). Running the sweep again fills it in."
    if "url" in tracking:
        return tracking["url"]
    return shlex.join(["unlearn", "ui", *(("--store", store) if store else ("--tracking", tracking["uri"]))])
