"""What the charts share: Plotly's building blocks, and one table's rows and colours."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestration.report.answer import format_forget_set
from orchestration.report.html.umap_layout import Points
from orchestration.report.row_text import format_label
from orchestration.results.schema.details import CellDetails, TableDetails
from orchestration.results.schema.results import CellKeys, Recommendation, ResultRow
from orchestration.results.table_id import get_cell_details, get_step

Trace = dict[str, Any]
"""A trace, or a part of a layout, in Plotly's own JSON."""
# Okabe and Ito's colours, then Tol's: both suit colour-blind readers. Tol's two darkest are lightened
# for dark mode.
COLORS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#b5487a",
    "#999933",
    "#7f6fd8",
    "#44aa99",
)
GRAY = "#8a8a8a"
_MAX_LABEL_LENGTH = 22
_BASELINE_MARKERS = {
    "original": {"symbol": "square-open", "size": 18},
    "retrain": {"symbol": "star-open", "size": 20},
}


@dataclass(frozen=True)
class Chart:
    """One Plotly figure, with its title and caption."""

    title: str
    caption: str
    data: list[Trace]
    layout: Trace


@dataclass(frozen=True)
class MissingChart:
    """A chart that cannot be drawn, with a sentence that says why."""

    title: str
    reason: str


class ScatterPoint(NamedTuple):
    """A row's coordinates in a scatter plot."""

    row: ResultRow
    x: float
    y: float
    low: float | None = None
    high: float | None = None
    """The ends of its vertical error bar."""


def shorten_labels(names: Sequence[str]) -> list[str]:
    """Returns `names` escaped and truncated to `_MAX_LABEL_LENGTH`, with suffixes to keep them unique."""
    labels: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        if len(name) > _MAX_LABEL_LENGTH:
            name = f"{name[: _MAX_LABEL_LENGTH - 10]}…{name[-9:]}"
        while escape_label(name) in labels:
            name += f" #{number}"
        labels[escape_label(name)] = None
    return list(labels)


def escape_label(name: object) -> str:
    """Escapes `name` for use as a label, in which Plotly interprets a subset of HTML."""
    return html.escape(str(name), quote=False)


def build_layout(
    x_title: str, y_title: str, xaxis: Trace | None = None, yaxis: Trace | None = None, **extra_keys: Any
) -> Trace:
    """Returns a Plotly layout. `xaxis`, `yaxis` and `extra_keys` are merged into it."""
    return {
        "xaxis": {"title": {"text": x_title}, **(xaxis or {})},
        "yaxis": {"title": {"text": y_title}, **(yaxis or {})},
        **extra_keys,
    }


def to_percentages(values: Sequence[float | None]) -> list[float | None]:
    """Returns the rates in `values` as rounded percentages, preserving None."""
    return [None if value is None else round(100 * value, 2) for value in values]


def build_heatmap(
    z: Sequence[Sequence[float | None]],
    x: Sequence[str],
    y: Sequence[str],
    scale: int = 100,
    **extra_keys: Any,
) -> tuple[list[Trace], Trace]:
    """Returns the traces and the layout of a heat map.

    Args:
        z: The values, with a list for each row.
        x: The column names.
        y: The row names.
        scale: The factor applied to the values. By default rates become percentages.
        extra_keys: Any other keys of the trace.
    """
    values = [
        [None if value is None else round(scale * value, 2) for value in row_values] for row_values in z
    ]
    trace = {
        "type": "heatmap",
        "z": values,
        "x": shorten_labels(x),
        "y": shorten_labels(y),
        "hoverongaps": False,
    }
    if any(len(name) > _MAX_LABEL_LENGTH for name in (*x, *y)):
        hover_labels = [[escape_label(f"{row_name}, {column_name}") for column_name in x] for row_name in y]
        trace |= {"text": hover_labels, "hoverinfo": "text+z"}
    style = {"colorscale": [[0, "#f1f6fb"], [1, "#0072b2"]], "texttemplate": "%{z:.0f}", "xgap": 1, "ygap": 1}
    category_axis = {"type": "category", "showgrid": False}
    return [trace | style | extra_keys], build_layout(
        "", "", category_axis, {**category_axis, "autorange": "reversed"}
    )


class TableChartData:
    """The rows, colours and labels from which one table's charts are drawn.

    Args:
        rows: The table's rows that are shown, of all steps.
        details: The table's details.
        recommendation: The table's recommendation.
        umap_layouts: The layouts of the features before and after the recommended method, or None.
    """

    def __init__(
        self,
        rows: Sequence[ResultRow],
        details: TableDetails,
        recommendation: Recommendation,
        umap_layouts: Sequence[Points] | None,
    ) -> None:
        self.details, self.scenario, self.umap_layouts = details, recommendation["subject"], umap_layouts
        self.all_step_rows = [row for row in rows if row["runs"]]
        self.rows = [row for row in self.all_step_rows if get_step(row) == get_step(rows[-1])]
        """The measured rows of the last step that is shown."""
        methods = dict.fromkeys(row["method"] for row in rows if row["budget"])
        self._colors = {method: COLORS[index % len(COLORS)] for index, method in enumerate(methods)}
        budgets = list(dict.fromkeys(row["budget"] for row in rows if row["budget"]))
        self._largest_budget = budgets[-1] if budgets else None
        self.best_row = next((row for row in self.rows if row["best"]), None)
        self.best_passes = recommendation["passes"]
        labels = list(dict.fromkeys(name for row in rows for name in (row["method"], format_label(row))))
        self._legend_names = dict(zip(labels, shorten_labels(labels), strict=True))
        step = get_step(rows[-1])
        self.is_last_step = step == details["steps"]
        self.step_suffix = f", after step {step}" if details["steps"] > 1 else ""
        self.all_runs_caption = f"Means over all runs{self.step_suffix}, like the table's figures."
        """The caption sentence for a chart that shows the same means as the table."""
        has_test_rows = any("test_forget_acc" in row["metrics"] for row in rows)
        self.forget_metric = "test_forget_acc" if has_test_rows else "forget_acc"
        self.forget_label = "test forget" if has_test_rows else "forget set"

    def format_request(self, name: str) -> str:
        """Describes the forget set of the request `name`."""
        return format_forget_set({**self.scenario, "requests": [name]})

    def format_first_run_caption(self, row: ResultRow) -> str:
        """Returns the caption sentence for a chart that shows only the first run of `row`."""
        run = self.get_details(row)["runs"][0]
        return f"One run only: {self.format_request(run['request'])}, seed {run['seed']}."

    def get_legend_name(self, label: str) -> str:
        """Returns the legend text for `label`, a method name or a row label."""
        return self._legend_names[label]

    @property
    def original(self) -> CellDetails:
        """The details of the original."""
        return self.get_details({"method": "original", "budget": None})

    def get_details(self, row: CellKeys) -> CellDetails:
        """Returns the details of a row's cell."""
        return get_cell_details(self.details, row)

    def get_color(self, method: str) -> str:
        """Returns a method's colour. The baselines are grey."""
        return self._colors.get(method, GRAY)

    def get_marker_symbol(self, row: ResultRow) -> str:
        """Returns the marker of a method's row, which is hollow unless it has the largest budget."""
        return "circle" if row["budget"] == self._largest_budget else "circle-open"

    def build_line_trace(
        self, row: ResultRow, x: Sequence[Any], y: Sequence[Any], **extra_keys: Any
    ) -> Trace:
        """Returns a line trace in the colour of `row`, dotted for the original and for smaller budgets.

        `extra_keys` are added to the trace, and those under `line` to its line style.
        """
        is_solid = row["budget"] == self._largest_budget or row["method"] == "retrain"
        style = {"color": self.get_color(row["method"]), "dash": "solid" if is_solid else "dot"}
        style.update(extra_keys.pop("line", {}))
        name = self.get_legend_name(format_label(row))
        return {"name": name, "x": list(x), "y": list(y), "mode": "lines", "line": style, **extra_keys}


def build_scatter(table: TableChartData, points: Sequence[ScatterPoint]) -> tuple[list[Trace], list[Trace]]:
    """Returns the traces and the annotations of a scatter plot of rows.

    The baselines and a ring around the best row are large, hollow and drawn last, so nothing hides them.
    """
    methods = dict.fromkeys(point.row["method"] for point in points)
    traces = [
        _build_marker_trace(table, [point for point in points if point.row["method"] == method])
        for method in sorted(methods, key=lambda method: method in _BASELINE_MARKERS)
    ]
    labelled_points = [(point, "retrained") for point in points if point.row["method"] == "retrain"]
    for point in points:
        if point.row["best"]:
            ring = {"symbol": "circle-open", "size": 24, "color": table.get_color(point.row["method"])}
            style = {"mode": "markers", "marker": ring, "showlegend": False, "hoverinfo": "skip"}
            traces += [
                _build_marker_trace(table, [point]) | {"showlegend": False},
                {"x": [point.x], "y": [point.y], **style},
            ]
            labelled_points.append((point, "recommended" if table.best_passes else "nearest"))
    labelled_points.sort(key=lambda item: -item[0].y)
    annotations = [
        {"x": point.x, "y": point.y, "text": text, "showarrow": False, "yshift": shift}
        for (point, text), shift in zip(labelled_points, (22, -22), strict=False)
    ]
    return traces, annotations


def _build_marker_trace(table: TableChartData, points: Sequence[ScatterPoint]) -> Trace:
    method = points[0].row["method"]
    marker = {
        "color": table.get_color(method),
        "line": {"width": 2, "color": table.get_color(method)},
        "size": 10,
    }
    marker |= _BASELINE_MARKERS.get(method) or {
        "symbol": [table.get_marker_symbol(point.row) for point in points]
    }
    trace = {
        "name": table.get_legend_name(method),
        "x": [round(point.x, 3) for point in points],
        "y": [round(point.y, 3) for point in points],
        "text": [escape_label(f"{format_label(point.row)}: {point.row['verdict']}") for point in points],
        "hoverinfo": "text+x+y",
        "mode": "markers",
        "marker": marker,
    }
    if points[0].low is not None:
        above = [(point.high or 0) - point.y for point in points]
        below = [point.y - (point.low or 0) for point in points]
        style = {"color": table.get_color(method), "thickness": 1, "width": 0}
        trace["error_y"] = {"array": above, "arrayminus": below, **style}
    return trace
