"""Charts that compare the accuracies, times and searches of a table's rows."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from orchestration.report.html.charts.base import (
    GRAY,
    Chart,
    MissingChart,
    ScatterPoint,
    TableChartData,
    build_layout,
    build_scatter,
    to_percentages,
)
from orchestration.report.metric_text import RESIDUAL_METRIC, get_mean
from orchestration.results.schema.results import SCORE_METRIC, ResultRow


def compute_pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns the non-dominated (forget gap, retain accuracy) pairs among `points`."""
    front: list[tuple[float, float]] = []
    for forget_gap, retain_accuracy in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or retain_accuracy > front[-1][1]:
            front.append((forget_gap, retain_accuracy))
    return front


def plot_trade_off(table: TableChartData) -> Iterator[Chart]:
    """Plots each row's retain accuracy against the distance of its forget accuracy from the target."""
    target_accuracy, axis_title = 0.0, f"{table.forget_label} accuracy (%)"
    caption, has_front = "Best is at the top left.", True
    if table.scenario["kind"] != "classes" and not table.scenario["harmful"]:
        # A model that never saw such data still gets much of it right, so lower is not better.
        retrained_row = next((row for row in table.rows if row["method"] == "retrain"), None)
        if retrained_row:
            target_accuracy = get_mean(retrained_row, table.forget_metric) or 0
            axis_title = f"{table.forget_label} accuracy: points from retrained"
            caption += f" The retrained model has {target_accuracy:.1%}, and a miss on either side counts."
        else:
            caption, has_front = "Lower is not better here, and no retrained model shows the aim.", False

    def build_point(row: ResultRow) -> ScatterPoint:
        forget_accuracy, retain_accuracy = (
            get_mean(row, name) or 0 for name in (table.forget_metric, "test_retain_acc")
        )
        return ScatterPoint(row, 100 * abs(forget_accuracy - target_accuracy), 100 * retain_accuracy)

    points = list(map(build_point, table.rows))
    traces, annotations = build_scatter(table, points)
    if has_front and (
        front := compute_pareto_front([(point.x, point.y) for point in points if point.row["budget"]])
    ):
        x, y = zip(*front, strict=True)
        line = {"color": GRAY, "dash": "dot", "shape": "hv", "width": 1}
        traces.insert(0, {"name": "Pareto front", "x": x, "y": y, "mode": "lines", "line": line})
    caption += f" Accuracy alone cannot tell hiding from removing. {table.all_runs_caption}"
    axes = build_layout(axis_title, "test retain accuracy (%)", annotations=annotations)
    yield Chart("Forget against retain", caption, traces, axes)


def plot_budgets(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws each method's score against the time of a request, from budget to budget."""
    title, rows = "What a larger budget buys", [row for row in table.rows if "request_s" in row["metrics"]]
    if len({row["budget"] for row in rows if row["budget"]}) < 2:
        yield MissingChart(title, "It needs rows of two budgets.")
        return
    traces = []
    for method in dict.fromkeys(row["method"] for row in rows):
        method_rows = [row for row in rows if row["method"] == method]
        x = [get_mean(row, "request_s") for row in method_rows]
        y = to_percentages([get_mean(row, SCORE_METRIC) for row in method_rows])
        marker = {
            "size": 11,
            "symbol": [table.get_marker_symbol(row) if row["budget"] else "star" for row in method_rows],
        }
        traces.append(
            table.build_line_trace(
                method_rows[-1], x, y, name=table.get_legend_name(method), mode="lines+markers", marker=marker
            )
        )
    seconds = [row["metrics"]["request_s"]["mean"] for row in rows]
    ticks = {"dtick": 1} if max(seconds) > 20 * min(seconds) else {"nticks": 4}
    axes = build_layout("seconds a request", "score", {"type": "log", "tickformat": "~g", **ticks})
    caption = (
        "A line runs from a method's smallest budget (hollow) to its largest. The score rewards hiding as "
        f"much as removing. {table.all_runs_caption}"
    )
    yield Chart(title, caption, traces, axes)


def plot_steps(table: TableChartData) -> Iterator[Chart]:
    """Draws how the residual and the accuracies change along a sequence."""
    if len(table.all_step_rows) == len(table.rows):
        return
    for metric, title, axis_title, scale in (
        (RESIDUAL_METRIC, "the residual", "residual", 1),
        (table.forget_metric, "all forgotten so far", f"{table.forget_label} accuracy (%)", 100),
        ("test_retain_acc", "the retained data", "test retain accuracy (%)", 100),
    ):
        traces = []
        for last_row in table.rows:
            cell_key = last_row["method"], last_row["budget"]
            step_rows = [row for row in table.all_step_rows if (row["method"], row["budget"]) == cell_key]
            if step_rows := [row for row in step_rows if metric in row["metrics"]]:
                x = [row["axes"]["step"] for row in step_rows]
                y = [round(scale * row["metrics"][metric]["mean"], 3) for row in step_rows]
                traces.append(table.build_line_trace(last_row, x, y, mode="lines+markers"))
        if traces:
            axes = build_layout("step", axis_title, {"dtick": 1 + table.details["steps"] // 12})
            yield Chart(
                f"Step by step: {title}", "Means over all runs, like the tables' figures.", traces, axes
            )


def _get_max_score(old: float | None, new: float | None) -> float | None:
    return max((score for score in (old, new) if score is not None), default=None)


def plot_search_history(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws each search's best score so far against its number of trials."""
    title, traces = "Search history", []
    for row in table.rows:
        scores = table.get_details(row)["scores"]
        if len(scores) > 1:
            best_so_far = to_percentages(list(accumulate(scores, _get_max_score)))
            traces.append(
                table.build_line_trace(row, range(1, len(scores) + 1), best_so_far, line={"shape": "hv"})
            )
    if not traces:
        yield MissingChart(title, "No search had more than one trial.")
        return
    caption = "Scores on the tuning runs only. A line that still climbs at its end may gain from more trials."
    yield Chart(title, caption, traces, build_layout("trial", "best score so far"))
