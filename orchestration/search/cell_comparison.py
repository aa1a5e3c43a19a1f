"""Compares finished cells by verdict and validation accuracy, for ranking and for `stop_early`."""

import math
from statistics import fmean

from orchestration.search.state import CellState, TableState
from orchestration.search.verdicts import compute_verdict
from unlearn_core.pipeline.construction import starts_clean
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS

_MIN_ACCURACY_IMPROVEMENT = 0.005


def compute_validation_accuracy(state: CellState) -> float:
    """Returns the validation retain accuracy of `state`, averaged over its runs and steps."""
    return fmean(step["metrics"]["val_retain_acc"] for steps in state.measurements.values() for step in steps)


def is_as_accurate(state: CellState, best: CellState) -> bool:
    """Returns whether the accuracy of `state` is within two standard errors of that of `best`.

    Requests share their validation rows and their original, so only more seeds reduce the error.
    """
    measurement = next(iter(best.measurements.values()))[-1]
    row_count = sum(count for _, count in measurement["val_classes"].values())
    best_accuracy, seed_count = (
        compute_validation_accuracy(best),
        len({run.seed for run in best.measurements}),
    )
    return best_accuracy - compute_validation_accuracy(state) <= 2 * math.sqrt(
        best_accuracy * (1 - best_accuracy) / (row_count * seed_count)
    )


def is_passing(state: CellState) -> bool:
    """Returns whether `state` is a finished method's cell with a passing verdict at every step."""
    if state.status != "ok" or state.cell.space is None or state.cell.space.kind.control:
        return False
    verdicts = (
        compute_verdict(state, step, False)[0] for step in range(state.table.plan.scenario.step_count)
    )
    return all(verdict and verdict.name in PASSING_VERDICTS for verdict in verdicts)


def get_early_stop_reason(table: TableState) -> str | None:
    """Returns why `table`, under `stop_early`, can skip its remaining cells, or None."""
    finished = [state for state in table.cells if state.measurements]
    passing = [state for state in finished if is_passing(state)]
    for state in passing:
        if is_as_accurate(state, max(finished, key=compute_validation_accuracy)):
            return "a cheaper row has passed, with as good an accuracy as any"
        smaller_budget_accuracies = [
            compute_validation_accuracy(other)
            for other in passing
            if other.cell.method == state.cell.method
            and other.cell.epochs < state.cell.epochs
            and other.params != state.params
        ]
        if (
            smaller_budget_accuracies
            and compute_validation_accuracy(state)
            < max(smaller_budget_accuracies) + _MIN_ACCURACY_IMPROVEMENT
        ):
            return "a cheaper row has passed, and more epochs have stopped raising its accuracy"
    return None


def get_skip_reason(state: CellState) -> str | None:
    """Returns why to skip a `starts_clean` method that failed with a smaller budget, or None."""
    if not (state.cell.space and starts_clean(state.cell.space.kind)):
        return None
    for smaller_budget_cell in (
        other for other in state.table.cells if other.measurements and other.cell.method == state.cell.method
    ):
        verdict, _ = compute_verdict(smaller_budget_cell, 0, False)
        if verdict and verdict.name in ("did not forget", "inconclusive", "not audited"):
            return f"a shorter training got `{verdict.name}`, which more epochs cannot mend"
    return None
