"""Explains the verdicts, columns, methods and budgets that one page shows."""

from collections.abc import Sequence

from orchestration.report.metric_text import RESIDUAL_METRIC, select_main_columns
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.schema.manifest import Manifest
from orchestration.results.schema.results import SCORE_METRIC, ResultRow
from unlearn_core.metrics.info import MAX_RESIDUAL, MetricInfo
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS, VERDICT_DESCRIPTIONS

_DIRECTION_LABELS = {
    "higher": ("↑ better", "Higher is better."),
    "lower": ("↓ better", "Lower is better."),
    "as retrained": ("≈ retrain", "The aim is the figure of a model that never saw the data."),
}
_BASELINE_DESCRIPTIONS = {
    "original": "The model before forgetting. It shows what an attack finds when all is still there.",
    "retrain": "The original's training, repeated without the data. It is what a method should match.",
}
_RESIDUAL_NOTE = (
    f"Attacks may leave at most {MAX_RESIDUAL:g}. “No power” means that no attack can tell the original "
    "from a model that never saw the data, and “no control” that there is no such model."
)


def format_column_hint(metric: MetricInfo) -> str:
    """Returns the unit and the better direction of `metric`, shown under its column heading."""
    return f"{'%, ' if metric.unit == 'rate' else ''}{_DIRECTION_LABELS[metric.better][0]}"


def describe_column(metric: MetricInfo) -> str:
    """Returns the meaning of `metric` and its better direction."""
    sentences = [metric.meaning, _DIRECTION_LABELS[metric.better][1]]
    return " ".join([*sentences, _RESIDUAL_NOTE] if metric.name == RESIDUAL_METRIC else sentences).strip()


def build_glossary(
    rows: Sequence[ResultRow], manifest: Manifest, descriptions: MetricDescriptions
) -> dict[str, dict[str, str]]:
    """Returns the meaning of each term on the page of `rows`, grouped by heading."""
    columns = [*select_main_columns(rows, descriptions), descriptions.get_info(SCORE_METRIC)]
    summaries = {**manifest.get("methods", {}), **_BASELINE_DESCRIPTIONS}
    return {
        "Verdicts, from the best": {
            name: f"{'Passes. ' if name in PASSING_VERDICTS else ''}{meaning}"
            for name, meaning in VERDICT_DESCRIPTIONS.items()
        },
        "Columns": {metric.label: describe_column(metric) for metric in columns},
        "Methods": {row["method"]: summaries[row["method"]] for row in rows if summaries.get(row["method"])},
        "Budgets": _describe_budgets(manifest),
    }


def _describe_budgets(manifest: Manifest) -> dict[str, str]:
    epochs_by_budget: dict[str, set[int]] = {}
    for variant in manifest["resolved"]:
        for name, max_epochs in variant["budgets"].items():
            epochs_by_budget.setdefault(name, set()).add(max_epochs)
    return {
        name: (
            "The most epochs (passes over its data) for a method: "
            f"{' or '.join(map(str, sorted(epoch_limits)))}."
        )
        for name, epoch_limits in epochs_by_budget.items()
    }
