"""Builds a cell's result rows, one for each step: metric summaries, relative cost and verdict."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, Literal

from orchestration.planning.cells import CellRun
from orchestration.planning.resources.costs import count_head_flops
from orchestration.planning.search_spaces import SearchSpace
from orchestration.results.schema.results import IdkConfusion, MetricSummary, ResultRow
from orchestration.search.state import CellState
from orchestration.search.verdicts import (
    compute_verdict,
    get_audit_finding,
    get_baseline_measurements,
    get_weight_facts,
)
from unlearn_core.metrics.base import Measurement
from unlearn_core.metrics.spectral import IDK
from unlearn_core.pass_counter import FORWARD_PASSES_PER_TRAINING_ROW
from unlearn_core.pipeline.evaluation import compare_measurements, describe_metrics


def compute_relative_cost(state: CellState, measurement: Measurement) -> float | None:
    """Returns the cost of one step relative to retraining, or None if `measurement` has no row count."""
    models, metrics, space = state.table.plan.models, measurement["metrics"], state.cell.space
    if space is None:
        return float(state.cell.method == "retrain")
    if "network_rows" not in metrics:
        return None
    architecture, pass_count = models.architecture, metrics["network_rows"]
    if architecture.backbone and not (models.on_features or space.kind.changes_backbone):
        # The method received cached features, which a real request would have to compute.
        top_flops_fraction = count_head_flops(architecture) / (
            count_head_flops(architecture) + architecture.backbone.shape.flops
        )
        pass_count = metrics["rows_read"] + pass_count * top_flops_fraction
    retain_count = len(models.dataset.splits[0].rows) - measurement["forget_rows"]
    passes_per_row = (
        1 if architecture.head == "ridge" else FORWARD_PASSES_PER_TRAINING_ROW * models.retraining_epochs
    )
    return pass_count / (retain_count * passes_per_row)


def compute_interval_half_width(values: Sequence[float]) -> float:
    """Returns the half-width of Student's 95% interval for the mean of two or more `values`."""
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))


def compute_seed_means(values: Mapping[CellRun, float]) -> list[float]:
    """Returns the mean of the per-run `values` over the requests of each seed."""
    by_seed: dict[int, list[float]] = {}
    for (_, seed), value in values.items():
        by_seed.setdefault(seed, []).append(value)
    return [fmean(seed_values) for seed_values in by_seed.values()]


def summarize_metric(values: Mapping[CellRun, float]) -> MetricSummary:
    """Returns the mean, standard deviation and 95% interval of a metric's per-run `values`.

    The interval is over seeds, because requests that share an original are not independent.
    """
    mean, per_seed_means = fmean(values.values()), compute_seed_means(values)
    half_width = compute_interval_half_width(per_seed_means) if len(per_seed_means) > 1 else None
    return {
        "mean": mean,
        "std": stdev(values.values()) if len(values) > 1 else None,
        "ci95": None if half_width is None else [mean - half_width, mean + half_width],
        "n": len(values),
    }


_BOUND_FRACTION = 0.05
"""A selected value within this fraction of either end of its range is reported in `at_edge`."""


def build_rows(state: CellState) -> list[ResultRow]:
    """Returns the row of each step of `state`, without ranks, which depend on the other cells."""
    return [_build_row(state, step) for step in range(state.table.plan.scenario.step_count)]


def compute_run_metrics(state: CellState, step: int) -> dict[CellRun, dict[str, float]]:
    """Returns the metrics of each run of `state` at the 0-based `step`.

    They include the metrics that are relative to the original or to a retrained model.
    """
    metrics = {}
    for run, steps in state.measurements.items():
        metrics[run] = {
            **steps[step]["metrics"],
            **compare_measurements(steps[step], *get_baseline_measurements(state, run, step)),
        }
        if (cost := compute_relative_cost(state, steps[step])) is not None:
            metrics[run]["cost"] = cost
        if finding := get_audit_finding(state, run, step):
            metrics[run].update(finding.to_metrics())
    return metrics


def _build_row(state: CellState, step: int) -> ResultRow:
    table, runs = state.table.plan, compute_run_metrics(state, step)
    row: ResultRow = {
        "model": table.models.label,
        "axes": {**table.axes, "step": step + 1} if table.scenario.is_sequence else dict(table.axes),
        "scenario": table.scenario.name,
        "method": state.cell.method,
        "budget": state.cell.budget,
        "status": state.status,
        "params": state.params,
        "runs": len(runs),
        "score": state.score,
        "metrics": {**_summarize_metrics(runs), **_summarize_metrics(_get_shadow_metrics(state, step))},
    }
    if state.cell.space:
        row["fixed"] = sorted(state.cell.space.fixed)
    if state.selection:
        space = state.selection.space
        row["searched"] = [*space.sampled, *space.read_off]
        row["at_edge"] = _find_options_at_bounds(space, state.params)
    if state.status != "ok":
        row["reason"] = state.reason or "it has not been run yet"
    if state.cell.space and runs:
        collapsed_count = sum(steps[step]["collapsed"] for steps in state.measurements.values())
        row["collapsed_runs"] = collapsed_count
        if collapsed_count * 2 > len(runs):
            row["status"] = "collapsed"
            row["reason"] = (
                f"{collapsed_count} of {len(runs)} runs lost over half of the original's retain accuracy"
            )
    verdict, finding = compute_verdict(state, step, row["status"] == "collapsed")
    row["verdict"], row["verdict_reason"], row["verdict_code"] = verdict or (None, None, None)
    if contradictions := get_weight_facts(state, step).contradictions:
        row["contradictions"] = list(contradictions)
    if finding and finding.attacks:
        row["attacks"] = finding.to_attack_scores()
    if confusion := _build_idk_confusion(state, step):
        row["idk_confusion"] = confusion
    return row


def _get_shadow_metrics(state: CellState, step: int) -> dict[CellRun, dict[str, float]]:
    """Returns the shadow-model metrics, which apply to all seeds and exist only for the last `step`."""
    if step < state.table.plan.scenario.step_count - 1:
        return {}
    return {CellRun(request, 0): metrics for request, metrics in state.shadow_metrics.items()}


def _summarize_metrics(runs: Mapping[CellRun, Mapping[str, float]]) -> dict[str, MetricSummary]:
    """Summarises each metric over those `runs` that have it."""
    names = sorted({name for metrics in runs.values() for name in metrics})
    summaries, metric_infos = {}, describe_metrics()
    for name in names:
        values = {run: metrics[name] for run, metrics in runs.items() if name in metrics}
        summaries[name] = metric_summary = summarize_metric(values)
        metric_summary["min"], metric_summary["max"] = min(values.values()), max(values.values())
        if (
            metric_summary["ci95"] and name in metric_infos
        ):  # with few seeds, Student's interval runs far past the bounds
            metric_summary["ci95"] = [
                metric_infos[name].clamp_value(bound) for bound in metric_summary["ci95"]
            ]
    return summaries


def _find_options_at_bounds(space: SearchSpace, params: dict[str, Any]) -> dict[str, Literal["min", "max"]]:
    """Returns the `params` at a bound of their range in `space`, except epochs and zero lower bounds."""
    bounds: dict[str, Literal["min", "max"]] = {}
    for name, domain in space.ranges.items():
        value = params.get(name)
        if not isinstance(value, int | float) or domain.min >= domain.max or name.endswith("epochs"):
            continue
        if value <= domain.interpolate_value(_BOUND_FRACTION) and domain.min != 0:
            bounds[name] = "min"
        elif value >= domain.interpolate_value(1 - _BOUND_FRACTION):
            bounds[name] = "max"
    return bounds


def _build_idk_confusion(state: CellState, step: int) -> IdkConfusion | None:
    counts: Counter[tuple[int, int]] = Counter()
    for (request, _), steps in state.measurements.items():
        if request == 0:
            for true_label, prediction, count in steps[step]["idk_confusion"]:
                counts[true_label, prediction] += count
    if not counts:
        return None
    classes = state.table.plan.models.dataset.catalog.classes
    cells = [
        [classes[true_label], None if prediction == IDK else classes[prediction], count]
        for (true_label, prediction), count in sorted(counts.items())
    ]
    return {"request": state.table.plan.scenario.request_names[0], "cells": cells}
