"""Builds the content of `details.json`: per-run metrics and the data of the report's charts."""

from statistics import fmean
from typing import cast

import numpy as np

from orchestration.results.ranking import RankedTable
from orchestration.results.rows import compute_run_metrics
from orchestration.results.schema.details import CellDetails, ModelViews, RunDetails, TableDetails
from orchestration.results.table_summary import get_table_keys
from orchestration.search.state import CellState

_ROC_POINT_COUNT = 51


def build_table_details(ranked_table: RankedTable) -> TableDetails:
    """Returns the details of every cell of `ranked_table`."""
    table = ranked_table.table
    return {
        **get_table_keys(table),
        "steps": table.plan.scenario.step_count,
        "requests": table.plan.scenario.request_names,
        "classes": list(table.plan.models.dataset.catalog.classes),
        "over_all_runs": True,
        "cells": [_build_cell_details(state, is_best=state is ranked_table.best) for state in table.cells],
    }


def _build_cell_details(state: CellState, is_best: bool) -> CellDetails:
    views = cast(ModelViews, dict(state.views))
    if state.cell.space and not is_best:
        views["features"] = None  # they are large, and no other method's are drawn
    trials = [trial for trial in state.trials if trial.budget == state.cell.budget]
    return {
        "method": state.cell.method,
        "budget": state.cell.budget,
        "runs": _build_run_details(state),
        "scores": [trial.best.score if trial.best else None for trial in trials],
        "class_acc": _compute_class_accuracy(state),
        "idk_roc": _compute_mean_roc(state),
        "views": views,
    }


def _build_run_details(state: CellState) -> list[RunDetails]:
    scenario = state.table.plan.scenario
    return [
        {"request": scenario.request_names[request], "seed": seed, "step": step + 1, "metrics": metrics}
        for step in range(scenario.step_count)
        for (request, seed), metrics in compute_run_metrics(state, step).items()
    ]


def _compute_class_accuracy(state: CellState) -> dict[str, float]:
    """Returns each class's test accuracy after the last step, averaged over the runs that retain it."""
    by_class: dict[str, list[float]] = {}
    for steps in state.measurements.values():
        for label, accuracy in steps[-1]["class_acc"].items():
            by_class.setdefault(label, []).append(accuracy)
    return {label: fmean(accuracies) for label, accuracies in by_class.items()}


def _compute_mean_roc(state: CellState) -> list[list[float]]:
    """Returns the mean true-positive rate at each false-positive rate. Its area is the runs' mean AUC."""
    curves = [curve for steps in state.measurements.values() if (curve := steps[-1]["idk_roc"])]
    if not curves:
        return []
    false_positive_rates = np.linspace(0, 1, _ROC_POINT_COUNT)
    true_positive_rates = [
        np.interp(false_positive_rates, *np.array([[0, 0], *curve, [1, 1]]).T) for curve in curves
    ]
    return np.column_stack([false_positive_rates, np.mean(true_positive_rates, axis=0)]).round(4).tolist()
