"""The HTML report, which is one file that needs no network and is built from the store alone."""

import json
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestration.report import attack_text, metric_text, row_text
from orchestration.report.answer import TableAnswer, build_answer, format_forget_set
from orchestration.report.html import glossary, reasons, rerun
from orchestration.report.html.charts import build_additional_charts, build_main_charts
from orchestration.report.html.charts.base import Chart, MissingChart, TableChartData
from orchestration.report.html.head_grids import build_head_grids
from orchestration.report.html.umap_layout import Points, compute_umap_layouts
from orchestration.results import formatting, verdict_order
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.reader import read_details, read_manifest, read_results
from orchestration.results.schema.details import TableDetails
from orchestration.results.schema.results import Recommendation, ResultRow
from orchestration.results.table_id import TableId, group_by_table, group_by_table_and_step
from orchestration.store.records import hash_json
from orchestration.store.sweeps import SweepDirectory
from unlearn_core.errors import escape_control_characters

# An uncached UMAP layout takes about three seconds per table.
_MAX_UMAP_TABLES = 2
_MIN_UMAP_POINTS = 20


@dataclass(frozen=True)
class _ChartGallery:
    """A group of charts, with placeholders for those that could not be drawn."""

    charts: list[tuple[int, Chart]]
    """Each chart with its index among the page's figures."""
    missing: list[MissingChart]


@dataclass(frozen=True)
class _TableSection:
    """One table's part of the page."""

    title: str
    best: Recommendation
    answer: TableAnswer
    all_rows: list[ResultRow]
    steps: list[list[ResultRow]]
    """The rows that are shown, for each step."""
    deciding_row: ResultRow | None
    """The worst step of the best cell."""
    main_charts: _ChartGallery
    further_charts: _ChartGallery


def write_report(sweep_directory: SweepDirectory) -> str:
    """Writes the report of all rows to `sweep_directory`, and returns its HTML."""
    page = render_report(sweep_directory)
    sweep_directory.write("report.html", page)
    return page


def render_report(sweep_directory: SweepDirectory, rows: Sequence[ResultRow] | None = None) -> str:
    """Returns the HTML report of the sweep in `sweep_directory`, showing `rows` or by default all rows."""
    from plotly.offline import get_plotlyjs

    results, manifest, details = (
        read_results(sweep_directory),
        read_manifest(sweep_directory),
        read_details(sweep_directory),
    )
    rows = results["rows"] if rows is None else rows
    recommendations = {
        TableId.from_keys(recommendation): recommendation for recommendation in results["recommendations"]
    }
    figures: list[Chart] = []

    def build_gallery(charts: Sequence[Chart | MissingChart]) -> _ChartGallery:
        first_index = len(figures)
        figures.extend(chart for chart in charts if isinstance(chart, Chart))
        missing = [chart for chart in charts if isinstance(chart, MissingChart)]
        return _ChartGallery(list(enumerate(figures[first_index:], first_index)), missing)

    sections: list[_TableSection] = []
    all_rows = group_by_table(results["rows"])
    for table_id, shown_rows in group_by_table(rows).items():
        table_details, recommendation = details[table_id], recommendations[table_id]
        umap_layouts = (
            _get_umap_layouts(sweep_directory, table_details, recommendation)
            if len(sections) < _MAX_UMAP_TABLES
            else None
        )
        view, best_rows = (
            TableChartData(shown_rows, table_details, recommendation, umap_layouts),
            [row for row in all_rows[table_id] if row["best"]],
        )
        placeholders = [MissingChart("The charts", "No row has finished.")]
        section = _TableSection(
            title=formatting.format_table_title(table_details),
            best=recommendation,
            answer=build_answer(recommendation, all_rows[table_id]),
            all_rows=all_rows[table_id],
            steps=group_by_table_and_step(shown_rows),
            deciding_row=verdict_order.get_worst_step_row(best_rows) if best_rows else None,
            main_charts=build_gallery(build_main_charts(view) if view.rows else placeholders),
            further_charts=build_gallery(build_additional_charts(view) if view.rows else []),
        )
        sections.append(section)
    descriptions = MetricDescriptions.from_directory(sweep_directory)
    environment = Environment(
        loader=PackageLoader("orchestration", "report/html"),
        autoescape=True,
        finalize=_escape_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        attack_text=attack_text,
        descriptions=descriptions,
        format_forget_set=format_forget_set,
        glossary=glossary,
        metric_text=metric_text,
        reasons=reasons,
        row_text=row_text,
        get_verdict_severity=verdict_order.get_verdict_severity,
        formatting=formatting,
    )
    return environment.get_template("report.html.jinja").render(
        results=results,
        missing=[row for row in results["rows"] if row["status"] in ("pending", "failed")],
        sections=sections,
        grids=build_head_grids(rows),
        figures=[{"data": chart.data, "layout": chart.layout} for chart in figures],
        manifest=manifest,
        terms=glossary.build_glossary(rows, manifest, descriptions),
        repeat_commands=rerun.format_rerun_commands(manifest, sweep_directory.store.location),
        sweep_file=rerun.format_sweep_file(manifest),
        resolved_sweep=json.dumps(manifest["resolved"], indent=2, ensure_ascii=False),
        saved_at={
            "store": shlex.quote(sweep_directory.store.location),
            "file": sweep_directory.get_blob_name("report.html"),
        },
        plotly=get_plotlyjs(),
    )


def _escape_text(value: object) -> object:
    """Escapes the control characters of a template's plain strings. Markup is left as it is."""
    return escape_control_characters(value, keep="\n") if type(value) is str else value


def _get_umap_layouts(
    sweep_directory: SweepDirectory, table: TableDetails, recommendation: Recommendation
) -> list[Points] | None:
    """Returns the UMAP layouts before and after the recommended method, cached in `sweep_directory`."""
    cell_keys = (("original", None), (recommendation["method"], recommendation.get("budget")))
    cells = [cell for cell in table["cells"] if (cell["method"], cell["budget"]) in cell_keys]
    point_sets = [sample["points"] for cell in cells if (sample := cell["views"].get("features"))]
    if len(point_sets) < 2 or len(point_sets[0]) < _MIN_UMAP_POINTS:
        return None
    cache_file = f"umap/{hash_json(point_sets)[:32]}.json"
    if cached := sweep_directory.read(cache_file):
        return cached["layouts"]
    try:
        umap_layouts = compute_umap_layouts(point_sets)
    except subprocess.CalledProcessError:  # UMAP fails if all points coincide; omit the chart
        return None
    with suppress(OSError):  # the store may be read-only
        sweep_directory.write(cache_file, {"layouts": umap_layouts})
    return umap_layouts
