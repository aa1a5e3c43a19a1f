"""Applies the core's control plan to a table, with the table's time estimates."""

from typing import NamedTuple

from orchestration.planning.cells import MAX_ATTACKED_REQUESTS, TablePlan
from orchestration.planning.search_spaces import count_max_trials
from orchestration.planning.table_costs import TableCostEstimator
from unlearn_core.audits import controls
from unlearn_core.audits.recovery import Recovery
from unlearn_core.training.fast_recipe import FastRecipe

# `auto` skips large controls only if they take this multiple of the time of the table's other work.
_MAX_TIME_RATIO = 3
_SKIP_MESSAGES = {
    "disabled": "audits.recovery.controls is `never`",
    "too_large": "they would dwarf the rest of the sweep; set audits.recovery.controls to `always`",
}


class TableControls(NamedTuple):
    """The control models of each attacked request and step. All cells and seeds share them."""

    recipes: list[FastRecipe]
    requests: int
    """The number of requests that get controls, counting each step of a sequence."""
    seconds: float
    """The estimated training time of all controls, even if they are skipped."""
    skip_reason: str | None = None


def plan_table_controls(table: TablePlan, costs: TableCostEstimator) -> TableControls:
    models = table.models
    audit = models.sweep.audits.on_models.get("recovery")
    if not isinstance(audit, Recovery):
        return TableControls([], 0, 0.0)
    request_count = min(MAX_ATTACKED_REQUESTS, len(table.scenario.requests)) * table.scenario.step_count

    def estimate_seconds(recipes: list[FastRecipe]) -> float:
        return request_count * sum(models.estimate_control_cost(recipe).seconds for recipe in recipes)

    def is_affordable(recipes: list[FastRecipe]) -> bool:
        return estimate_seconds(recipes) <= _MAX_TIME_RATIO * _estimate_non_control_seconds(table, costs)

    recipes, _, skip_reason = controls.plan_controls(
        models.control_initialization,
        audit.control_share * models.retraining_epochs,
        request_count * len(models.dataset.splits[0].rows),
        retrained_count=len(table.retrain_seeds) if models.is_retraining_clean else 0,
        mode=audit.controls,
        is_required=bool(table.retrain_seeds or table.tunes_for_removal),
        is_affordable=is_affordable,
    )
    if skip_reason:
        return TableControls([], request_count, estimate_seconds(recipes), _SKIP_MESSAGES[skip_reason])
    return TableControls(recipes, request_count, estimate_seconds(recipes))


def _estimate_non_control_seconds(table: TablePlan, costs: TableCostEstimator) -> float:
    seconds = table.models.estimate_original_seconds()
    seconds += len(table.runs) * costs.estimate_baseline(table.models.architecture).seconds
    for cell in table.cells:
        if cell.space:
            max_trials = count_max_trials(cell.space.sampled, table.search) if table.search else 0
            seconds += max_trials * len(table.select_tuning_runs()) * costs.estimate_trial(cell).seconds
            seconds += sum(costs.estimate_final_run(cell, run).seconds for run in table.runs)
    return seconds
