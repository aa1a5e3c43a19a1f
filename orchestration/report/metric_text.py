"""Formats a row's metrics according to their `MetricInfo`, for the terminal and every report."""

from collections.abc import Sequence

from orchestration.report.quantities import format_duration
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.schema.results import ResultRow
from unlearn_core.metrics.info import MetricInfo

RESIDUAL_METRIC = "residual"


def format_number(metric: MetricInfo, value: float) -> str:
    """Formats `value` in the unit of `metric`. A rate becomes a percentage, without the sign."""
    if metric.name == RESIDUAL_METRIC:  # its standard error is rarely below 0.03
        return f"{value:.2f}"
    match metric.unit:
        case "seconds":
            return format_duration(value)
        case "rate":  # a small rate must not read as none at all
            return "<0.1" if 0 < value < 0.0005 else f"{100 * value:.1f}"
        case "count":
            return f"{value:,.0f}"
        case "degrees":
            return f"{value:.1f}"
        case _:
            return f"{value:.3f}"


def format_mean(row: ResultRow, metric: MetricInfo) -> str:
    """Formats the mean of `metric` in `row`. If it is missing, returns "" or why there is no residual."""
    if summary := row["metrics"].get(metric.name):
        return format_number(metric, summary["mean"])
    if metric.name == RESIDUAL_METRIC and (attacks := row.get("attacks")):
        return "no control" if all(scores["control"] is None for scores in attacks.values()) else "no power"
    return ""


def format_range(row: ResultRow, metric: MetricInfo) -> str:
    """Formats the minimum and maximum of `metric` in `row`. Returns "" for times and for equal texts.

    A range, unlike an interval from a few seeds, stays within the metric's bounds and shows the worst run.
    """
    summary = row["metrics"].get(metric.name)
    if summary is None or "min" not in summary or metric.unit == "seconds":
        return ""
    low, high = format_number(metric, summary["min"]), format_number(metric, summary["max"])
    return "" if low == high else f"{low}{' to ' if low.startswith('-') else '–'}{high}"


def format_mean_and_range(row: ResultRow, metric: MetricInfo) -> str:
    """Formats the mean of `metric` in `row`, followed by any range in parentheses."""
    range_label = format_range(row, metric)
    return f"{format_mean(row, metric)} ({range_label})" if range_label else format_mean(row, metric)


def format_mean_and_deviation(row: ResultRow, metric: MetricInfo) -> str:
    """Formats the mean of `metric` in `row`, followed by any standard deviation."""
    summary = row["metrics"].get(metric.name)
    if summary is None or metric.unit == "seconds" or (deviation := summary["std"] or 0) < 1e-12:
        return format_mean(row, metric)
    return f"{format_mean(row, metric)} ±{format_number(metric, deviation).lstrip('<')}"


def format_residual(row: ResultRow) -> str:
    """Formats the mean residual of `row`, with that of its worst run if that is higher."""
    summary = row["metrics"]["residual"]
    mean, worst = (f"{value:.2f}" for value in (summary["mean"], summary.get("max", summary["mean"])))
    return mean if mean == worst else f"{mean} ({worst} in its worst run)"


def get_mean(row: ResultRow, name: str) -> float | None:
    """Returns the mean of the metric `name` in `row`, or None if it is missing."""
    summary = row["metrics"].get(name)
    return summary["mean"] if summary else None


def list_metric_names(rows: Sequence[ResultRow]) -> list[str]:
    """Returns the sorted names of the metrics that any of `rows` has."""
    return sorted({name for row in rows for name in row["metrics"]})


def select_main_columns(rows: Sequence[ResultRow], descriptions: MetricDescriptions) -> list[MetricInfo]:
    """Returns the main metrics that `rows` have, except any time that is zero in all of them."""
    columns = []
    for metric in descriptions.get_main_columns():
        if metric.unit == "seconds":
            is_shown = any(get_mean(row, metric.name) for row in rows)
        else:
            is_shown = any(format_mean(row, metric) for row in rows)
        if is_shown:
            columns.append(metric)
    return columns
