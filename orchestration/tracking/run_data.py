"""The parameters, metrics and tables of a row's run. This imports no MLflow."""

import re
from dataclasses import dataclass
from typing import Any, Self

from orchestration.results.formatting import format_option_value
from orchestration.tracking.entries import FinishedRow, MetricCurve

CURVE_PREFIX = "by_"
_MAX_NAME_LENGTH, _MAX_PARAM_LENGTH = 250, 6000


@dataclass(frozen=True)
class MlflowRunData:
    """The data that a run logs for its row. MLflow can add parameters and metrics, but not change them."""

    params: dict[str, str]
    results: dict[str, float]
    points: list[tuple[str, int, float]]
    """The name, step and value of each point of a curve."""
    tables: dict[str, list[dict[str, Any]]]
    """The rows of each table, by the name of its file."""
    seconds: float
    """The mean time that making one of the row's models took."""

    @classmethod
    def from_row(cls, finished_row: FinishedRow) -> Self:
        """Returns the data to log for `finished_row`."""
        results = _build_metrics(finished_row)
        tables = {
            f"{CURVE_PREFIX}{curve.name}.json": _build_curve_rows(curve) for curve in finished_row.curves
        }
        if finished_row.trials:
            tables["trials.json"] = [
                {name: value for name, value in trial.items() if name != "values"} | trial["values"]
                for trial in finished_row.trials
            ]
        points = [point for curve in finished_row.curves for point in _build_curve_points(curve)]
        seconds = results.get("request_s", results.get("train_s", 0.0))
        return cls(_build_params(finished_row), results, points, tables, seconds)

    def is_consistent_with(self, params: dict[str, str], metrics: dict[str, float]) -> bool:
        """Returns whether a run's `params` and final `metrics` are a subset of this data."""
        results = {name: value for name, value in metrics.items() if not name.startswith(CURVE_PREFIX)}
        return params.items() <= self.params.items() and results.items() <= self.results.items()


def _build_params(finished_row: FinishedRow) -> dict[str, str]:
    row = finished_row.row
    # These are tags too, but only a parameter can be a chart's axis.
    cell = {"method": row["method"], "budget": row["budget"] or "none", "scenario": row["scenario"]}
    options = {**cell, **finished_row.settings, **row["axes"], **row["params"]}
    return {
        re.sub(r"[^\w .:-]", "_", name)[:_MAX_NAME_LENGTH]: format_option_value(value)[:_MAX_PARAM_LENGTH]
        for name, value in options.items()
    }


def _build_metrics(finished_row: FinishedRow) -> dict[str, float]:
    row = finished_row.row
    values = {"runs": row["runs"], "collapsed_runs": row.get("collapsed_runs"), "score": row["score"]}
    for name, summary in row["metrics"].items():
        values.update({name: summary["mean"], f"std/{name}": summary["std"]})
    return {name: float(value) for name, value in values.items() if value is not None}


def _build_curve_points(curve: MetricCurve) -> list[tuple[str, int, float]]:
    """Returns a curve up to the chosen step, because MLflow shows a metric's last point as its result."""
    return [
        (f"{CURVE_PREFIX}{curve.name}/{name}", step, float(value))
        for step, metrics in sorted(curve.points.items())
        for name, value in sorted(metrics.items())
        if step <= curve.chosen
    ]


def _build_curve_rows(curve: MetricCurve) -> list[dict[str, Any]]:
    return [
        {"step": step, "chosen": step == curve.chosen, **metrics}
        for step, metrics in sorted(curve.points.items())
    ]
