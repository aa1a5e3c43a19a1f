"""The report's charts, as Plotly figures. The browser draws each when it comes into view."""

from orchestration.report.html.charts.audits import plot_attacks, plot_recovery_accuracy, plot_residuals
from orchestration.report.html.charts.base import Chart, MissingChart, TableChartData
from orchestration.report.html.charts.comparisons import (
    plot_budgets,
    plot_search_history,
    plot_steps,
    plot_trade_off,
)
from orchestration.report.html.charts.models import (
    plot_alpha_curve,
    plot_class_damage,
    plot_embeddings,
    plot_idk_confusion,
    plot_idk_roc,
    plot_spectrum,
)


def build_main_charts(table: TableChartData) -> list[Chart | MissingChart]:
    """Returns the charts that follow a table, which show whether each row removed the data."""
    return list(plot_residuals(table))


def build_additional_charts(table: TableChartData) -> list[Chart | MissingChart]:
    """Returns a table's other charts, in the order of the page."""
    charts = [
        chart
        for plot in (plot_attacks, plot_recovery_accuracy, plot_trade_off, plot_steps, plot_budgets)
        for chart in plot(table)
    ]
    if not table.is_last_step:
        return [*charts, MissingChart("The charts of single models", "They are of a sequence's last step.")]
    model_plots = (
        plot_class_damage,
        plot_alpha_curve,
        plot_idk_roc,
        plot_idk_confusion,
        plot_embeddings,
        plot_spectrum,
        plot_search_history,
    )
    return charts + [chart for plot in model_plots for chart in plot(table)]
