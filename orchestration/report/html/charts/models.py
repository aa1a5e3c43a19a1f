"""Charts of how unlearning changed the class accuracies, features and weights of a table's models."""

from collections.abc import Iterator

from orchestration.report.html.charts.base import (
    COLORS,
    GRAY,
    Chart,
    MissingChart,
    TableChartData,
    Trace,
    build_heatmap,
    build_layout,
    escape_label,
    to_percentages,
)
from orchestration.report.metric_text import get_mean
from orchestration.report.row_text import format_label

_MAX_CLASSES = 30


def _describe_run_scope(table: TableChartData, legacy_scope: str) -> str:
    """Describes which runs the class accuracies and the ROC curves of `table` cover."""
    if table.details.get("over_all_runs"):
        return table.all_runs_caption
    return f"Of {table.format_request(table.details['requests'][0])} only, {legacy_scope}."


def _explain_missing_angle_test(table: TableChartData) -> str:
    if table.scenario["kind"] == "samples":
        return "A request for samples has no such test."
    return "The test was not made on a model that this chart would show."


def plot_alpha_curve(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws accuracy against α for the recommended row, or else for the best-scoring row that has an α."""
    rows = [row for row in table.rows if table.get_details(row)["views"].get("alpha_curve")]
    if not rows:
        yield MissingChart("The α curve", "Only PULSE has one, when the recovery audit is on.")
        return
    row = max(rows, key=lambda row: (row["best"], row["score"]))
    curve, selected_alpha = (
        table.get_details(row)["views"]["alpha_curve"],
        table.get_details(row)["runs"][0]["metrics"]["alpha"],
    )
    lines = (("val_retain_acc", "validation retain", COLORS[0]), ("forget_acc", "forget", COLORS[1]))
    traces = [
        {
            "name": label,
            "x": curve["alpha"],
            "y": to_percentages(curve[name]),
            "mode": "lines",
            "line": {"color": color},
        }
        for name, label, color in lines
    ]
    marker_line = {
        "type": "line",
        "x0": selected_alpha,
        "x1": selected_alpha,
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "line": {"color": GRAY, "dash": "dot"},
    }
    caption = f"{format_label(row)} took the α at the dotted line. {table.format_first_run_caption(row)}"
    yield Chart("The α curve", caption, traces, build_layout("α", "accuracy (%)", shapes=[marker_line]))


def plot_class_damage(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws how much each row changed the test accuracy of each retained class."""
    title, original_accuracies = "Damage by class", table.original["class_acc"]
    rows = [row for row in table.rows if row["method"] != "original"]
    if not (original_accuracies and rows):
        yield MissingChart(title, "It needs the original and one other finished row.")
        return
    row_accuracies = [table.get_details(row)["class_acc"] for row in rows]
    changes = {
        label: [accuracies[label] - original_accuracy for accuracies in row_accuracies]
        for label, original_accuracy in original_accuracies.items()
        if all(label in accuracies for accuracies in row_accuracies)
    }
    worst_first = sorted(changes, key=lambda label: min(changes[label]))
    shown_labels = sorted(worst_first[:_MAX_CLASSES], key=int)
    names = [table.details["classes"][int(label)] for label in shown_labels]
    color_scale = [[0, "#d55e00"], [0.5, "#f7f7f7"], [1, "#0072b2"]]
    style: Trace = {"colorscale": color_scale, "zmin": -30, "zmax": 30, "texttemplate": "%{z:.1f}"}
    class_phrase = "each class"
    if len(shown_labels) < len(changes):
        class_phrase = f"the {len(shown_labels)} worst-hit of {len(changes)} classes"
    caption = f"Points of change in the test accuracy of {class_phrase}, where it is retained. "
    caption += _describe_run_scope(table, "over all seeds")
    z = [changes[label] for label in shown_labels]
    yield Chart(title, caption, *build_heatmap(z, list(map(format_label, rows)), names, **style))


def plot_idk_confusion(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws which classes the recommended row's spectral-angle test answers, or declines to answer."""
    title = "“I don't know”: answers"
    if not (table.best_row and (confusion := table.best_row.get("idk_confusion"))):
        yield MissingChart(
            title, _explain_missing_angle_test(table) if table.best_row else "No row is recommended."
        )
        return
    counts = {(true_class, prediction): count for true_class, prediction, count in confusion["cells"]}
    totals = dict.fromkeys((true_class for true_class, _ in counts), 0)
    for (true_class, _), count in counts.items():
        totals[true_class] += count
    by_rejection_rate = sorted(
        totals, key=lambda true_class: -counts.get((true_class, None), 0) / totals[true_class]
    )
    true_classes = [true_class for true_class in totals if true_class in by_rejection_rate[:_MAX_CLASSES]]
    z = [
        [counts.get((true_class, prediction), 0) / totals[true_class] for prediction in (*true_classes, None)]
        for true_class in true_classes
    ]
    caption = (
        f"{format_label(table.best_row)}: for each true class (down), the answers (%) of a test that may "
        f"decline. Of {table.format_request(confusion['request'])} only, over all seeds."
    )
    if len(true_classes) < len(totals):
        caption += f" It shows the {len(true_classes)} of {len(totals)} classes that are declined most."
    yield Chart(
        title, caption, *build_heatmap(z, [*true_classes, "(declined)"], true_classes, zmin=0, zmax=100)
    )


def plot_idk_roc(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws each row's ROC curve for telling retained samples from forgotten ones by their angle."""
    title, traces = "“I don't know”: ROC", []
    for row in table.rows:
        if curve := table.get_details(row)["idk_roc"]:
            forget_rates, retain_rates = zip(*curve, strict=True)
            name, auc = table.get_legend_name(format_label(row)), get_mean(row, "idk_auc")
            if table.details.get("over_all_runs") and auc is not None:
                name += f": {auc:.2f}"
            traces.append(
                table.build_line_trace(
                    row, to_percentages(forget_rates), to_percentages(retain_rates), name=name
                )
            )
    if not traces:
        yield MissingChart(title, _explain_missing_angle_test(table))
        return
    axes = build_layout(
        "forgotten samples accepted (%)", "retained samples accepted (%)", yaxis={"range": [0, 102]}
    )
    caption = (
        "How well a model can decline to answer for what it forgot. The area under a curve is its idk_auc."
    )
    yield Chart(title, f"{caption} {_describe_run_scope(table, 'and the first seed')}", traces, axes)


def plot_embeddings(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws the features before and after the recommended method, as UMAP lays them out."""
    if not (table.umap_layouts and table.best_row):
        reason = "It is drawn for the first two tables, and needs a best row and the recovery audit."
        yield MissingChart("UMAP of the features", reason)
        return
    sample = table.get_details(table.best_row)["views"]["features"]
    assert sample  # the layouts were made from it
    retain_count = len(sample["labels"]) - sample["forgotten"]
    names = [escape_label(table.details["classes"][label]) for label in sample["labels"]]
    for title, points in zip(
        ("before", f"after {format_label(table.best_row)}"), table.umap_layouts, strict=True
    ):
        x, y = zip(*points, strict=True)
        traces = [
            {
                "name": name,
                "x": x[row_slice],
                "y": y[row_slice],
                "text": names[row_slice],
                "hoverinfo": "text",
                "mode": "markers",
                "marker": {"color": color, "size": 6},
            }
            for name, row_slice, color in (
                ("retained", slice(retain_count), COLORS[5]),
                ("forgotten", slice(retain_count, None), COLORS[1]),
            )
        ]
        hidden_axis = {"visible": False}
        caption = (
            "What the head sees. Only neighbourhoods mean anything. "
            f"{table.format_first_run_caption(table.best_row)}"
        )
        yield Chart(f"UMAP {title}", caption, traces, {"xaxis": hidden_axis, "yaxis": hidden_axis})


def plot_spectrum(table: TableChartData) -> Iterator[Chart | MissingChart]:
    """Draws how each method changed the eigenvalues of the projection."""
    original_spectrum, traces = table.original["views"].get("spectrum"), []
    for row in table.rows:
        if row["budget"] and (row_spectrum := table.get_details(row)["views"].get("spectrum")):
            original_eigenvalues = (
                original_spectrum["eigenvalues"]
                if original_spectrum
                else [1] * len(row_spectrum["eigenvalues"])
            )
            changes = [
                round(new - old, 4)
                for old, new in zip(original_eigenvalues, row_spectrum["eigenvalues"], strict=True)
            ]
            name = f"{table.get_legend_name(format_label(row))}: {row_spectrum['effective_rank']:.1f}"
            traces.append(table.build_line_trace(row, range(1, len(changes) + 1), changes, name=name))
    title = "The projection's eigenvalues"
    if not traces:
        yield MissingChart(title, "It needs a model with a projection, and the recovery audit.")
        return
    rank = original_spectrum["effective_rank"] if original_spectrum else len(traces[0]["x"])
    caption = (
        f"The legend gives each effective rank, which was {rank:.1f}. "
        f"{table.format_first_run_caption(table.rows[-1])}"
    )
    yield Chart(title, caption, traces, build_layout("eigenvalue, largest first", "change in magnitude"))
