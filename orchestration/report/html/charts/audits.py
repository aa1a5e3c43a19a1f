"""Charts of the audit results of each row's models."""

from collections.abc import Iterator

from orchestration.report.html.charts.base import (
    Chart,
    MissingChart,
    ScatterPoint,
    TableChartData,
    build_heatmap,
    build_layout,
    build_scatter,
)
from orchestration.report.metric_text import RESIDUAL_METRIC, get_mean
from orchestration.report.row_text import format_label
from unlearn_core.metrics.info import MAX_RESIDUAL

_RED_COLOR_SCALE = [[0, "#fbf5f1"], [1, "#d55e00"]]
_RECOVERY_METRIC_LABELS = {
    "forget_acc": "as it is",
    "recovered_bn_acc": "BN refresh",
    "recovered_finetune_acc": "fine-tune",
    "relearn_acc": "relearn",
    "probe_acc": "probe",
}


def _explain_missing_residual(table: TableChartData) -> str:
    attack_scores = [scores for row in table.rows for scores in row.get("attacks", {}).values()]
    if not attack_scores:
        return "No attack with controls was run on these models."
    if all(scores["control"] is None for scores in attack_scores):
        return "There is no model that never saw the data to compare the attacks with."
    return "No attack can tell the original from a model that never saw the data, so none has power."


def plot_residuals(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws each row's residual against its validation accuracy, and against its cost."""
    rows = [row for row in table.rows if RESIDUAL_METRIC in row["metrics"]]
    if not rows:
        yield MissingChart("Residual against accuracy and cost", _explain_missing_residual(table))
        return
    band = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": 0, "y1": MAX_RESIDUAL, "layer": "below"}
    band |= {"fillcolor": "rgba(0,158,115,0.15)", "line": {"width": 0}}
    y_axis = {"range": [-0.22, 1.2], "tickvals": [0, MAX_RESIDUAL, 0.5, 0.75, 1]}
    for metric, name, axis_title, best_corner in (
        ("val_retain_acc", "accuracy", "validation retain accuracy (%)", "right"),
        ("cost", "cost", "cost (% of retraining)", "left"),
    ):
        points = []
        for row in rows:
            if (x := get_mean(row, metric)) is not None:
                residual = row["metrics"][RESIDUAL_METRIC]
                mean = residual["mean"]
                points.append(
                    ScatterPoint(row, 100 * x, mean, residual.get("min", mean), residual.get("max", mean))
                )
        caption = (
            f"Best is at the bottom {best_corner}. A row that is not exact needs all its runs in the green "
            f"band, and must keep its accuracy too. {table.all_runs_caption} A bar spans a row's runs."
        )
        if len({row["budget"] for row in rows if row["budget"]}) > 1:
            caption += " A hollow dot is a smaller budget."
        if omitted_count := len(table.rows) - len(points):
            caption += f" Rows that lack these figures are left out: {omitted_count}."
        traces, annotations = build_scatter(table, points)
        axes = build_layout(
            axis_title, "residual (1 = all still there)", yaxis=y_axis, shapes=[band], annotations=annotations
        )
        yield Chart(f"Residual against {name}", caption, traces, axes)


def plot_attacks(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws the residual of each attack with power, in the run that decided each row's verdict."""
    title, rows = "What each attack finds", [row for row in table.rows if row.get("attacks")]
    names = list(
        dict.fromkeys(
            name for row in rows for name, scores in row["attacks"].items() if scores["residual"] is not None
        )
    )
    if not names:
        yield MissingChart(title, _explain_missing_residual(table))
        return
    z = [[row["attacks"].get(name, {}).get("residual") for name in names] for row in rows]
    caption = (
        f"Each attack's residual in one run only{table.step_suffix}: the one that decided the row's verdict. "
        "A gap is an attack without power there."
    )
    style = {"zmin": 0, "zmax": 1, "colorscale": _RED_COLOR_SCALE, "texttemplate": "%{z:.2f}"}
    yield Chart(title, caption, *build_heatmap(z, names, list(map(format_label, rows)), scale=1, **style))


def plot_recovery_accuracy(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Plots each row's forget accuracy after each recovery attack."""
    title = "Accuracy after attempts to bring it back"
    names = [name for name in _RECOVERY_METRIC_LABELS if any(name in row["metrics"] for row in table.rows)]
    if len(names) < 2:
        yield MissingChart(title, "The recovery audit was not run on these models.")
        return
    z = [[get_mean(row, name) for name in names] for row in table.rows]
    caption = (
        "Accuracy on the forgotten data (%). Honest models differ under these attempts, and a low figure "
        f"does not clear a model. {table.all_runs_caption}"
    )
    columns, labels = [_RECOVERY_METRIC_LABELS[name] for name in names], list(map(format_label, table.rows))
    yield Chart(
        title, caption, *build_heatmap(z, columns, labels, zmin=0, zmax=100, colorscale=_RED_COLOR_SCALE)
    )
