"""Explains which metric decided a row's verdict, and why the row was or was not recommended.

This restates `pipeline/verdict.py` and `results/ranking.py` from the rows, and decides nothing.
"""

from collections.abc import Sequence
from statistics import fmean

from orchestration.report.metric_text import RESIDUAL_METRIC, get_mean
from orchestration.results.schema.results import SCORE_METRIC, ResultRow
from orchestration.results.table_id import get_step
from orchestration.results.verdict_order import get_verdict_severity, get_worst_step_row
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS

_DECIDING_METRICS = {
    "no recovery found": RESIDUAL_METRIC,
    "inconclusive": RESIDUAL_METRIC,
    "recoverable": RESIDUAL_METRIC,
    "partly forgot": "forget_acc",
    "did not forget": "forget_acc",
    "damages other classes": "val_retain_acc",
    "collapsed": "val_retain_acc",
}
_BASELINE_DESCRIPTIONS = {
    "original": "The model before forgetting",
    "retrain": "Trained again in full, to compare with",
}


def get_deciding_metric(row: ResultRow, is_harmful: bool) -> str | None:
    """Returns the metric that decided the verdict of `row`, or None for `exact` and `not audited`."""
    name = _DECIDING_METRICS.get(row.get("verdict") or "")
    if is_harmful and name == "forget_acc" and row.get("attacks"):  # such rows are judged by attacks alone
        return RESIDUAL_METRIC
    return name


def explain_rank(row: ResultRow, rows: Sequence[ResultRow]) -> str:
    """Explains the rank of `row` among `rows`, which are all the rows of every step of its table."""
    if not row["budget"]:
        return _BASELINE_DESCRIPTIONS.get(row["method"], "")
    cell_rows = [
        other_row
        for other_row in rows
        if (other_row["method"], other_row["budget"]) == (row["method"], row["budget"])
    ]
    best_rows = [other_row for other_row in rows if other_row["best"]]
    if not row["verdict"]:
        return ""
    if rows_without_verdict := [other_row for other_row in cell_rows if not other_row["verdict"]]:
        return f"Step {get_step(rows_without_verdict[0])} has no verdict"
    worst_row = get_worst_step_row(cell_rows)
    is_passing = worst_row["verdict"] in PASSING_VERDICTS
    if row["best"]:
        return (
            "Recommended: the cheapest of the most accurate that pass"
            if is_passing
            else "Nearest, but no pass"
        )
    if not is_passing and row["verdict"] in PASSING_VERDICTS:
        return f"Does not pass step {get_step(worst_row)}"
    if is_passing:
        return (
            _explain_passing_rank(cell_rows, best_rows)
            if row["rank"]
            else "A control, which is never recommended"
        )
    if row["rank"] and get_verdict_severity(worst_row) == get_verdict_severity(get_worst_step_row(best_rows)):
        scores = (
            100 * _compute_mean_over_steps(step_rows, SCORE_METRIC) for step_rows in (cell_rows, best_rows)
        )
        return "Does not pass, and its score is no higher ({:.1f} against {:.1f})".format(*scores)
    return "Does not pass"


def _explain_passing_rank(cell_rows: Sequence[ResultRow], best_rows: Sequence[ResultRow]) -> str:
    extra_cost = round(_compute_mean_over_steps(cell_rows, "cost"), 3) - round(
        _compute_mean_over_steps(best_rows, "cost"), 3
    )
    if any("cost" not in row["metrics"] for row in (*cell_rows, *best_rows)):
        return "Passes too"
    if extra_cost < 0:
        return "Passes for less, but is less accurate"
    if extra_cost == 0:
        has_guarantee_gap = get_verdict_severity(get_worst_step_row(cell_rows)) > get_verdict_severity(
            get_worst_step_row(best_rows)
        )
        return "Passes at the same cost, " + (
            "with no guarantee" if has_guarantee_gap else "no more accurately"
        )
    if _compute_mean_over_steps(cell_rows, "val_retain_acc") > _compute_mean_over_steps(
        best_rows, "val_retain_acc"
    ):
        return "Passes, but costs more, and its lead in accuracy may be luck"
    return "Passes, but costs more"


def _compute_mean_over_steps(step_rows: Sequence[ResultRow], metric: str) -> float:
    return fmean(get_mean(row, metric) or 0 for row in step_rows)
