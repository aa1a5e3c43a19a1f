"""The workflow of a method's cell: search for a setting, and then measure it on every run."""

from statistics import fmean
from typing import Any

from orchestration.config.schema import SearchConfig
from orchestration.execution.scheduler import WorkflowStep
from orchestration.planning.cells import Cell
from orchestration.planning.search_spaces import SearchSpace, estimate_trial_job_count
from orchestration.search.measurement import measure_cell, measure_retrained
from orchestration.search.pruner import TrialPruner
from orchestration.search.rounds import run_study
from orchestration.search.selection import Objective, get_point_score
from orchestration.search.state import CellState, TableState, TrialCandidate
from orchestration.search.study import OptionValues
from orchestration.stages.jobs import Job
from unlearn_core import seeds
from unlearn_core.pipeline.trial import TrialPoint


def tune_and_measure(state: CellState) -> WorkflowStep[None]:
    table, cell = state.table, state.cell
    assert cell.space
    space, values = cell.space, dict[str, Any]()
    if (search := table.plan.search) and cell.is_searched:
        candidates = yield from _collect_candidates(state, search)
        state.trials = [candidate.trial for candidate in candidates]
        eligible = [
            candidate
            for candidate in candidates
            if candidate.trial.best and _is_compatible(candidate, cell.space)
        ]
        if not eligible:
            state.status = "collapsed"
            state.reason = "every setting lost over half of the original's retain accuracy"
            return
        state.selection = max(eligible, key=lambda candidate: candidate.trial.get_objective_value())
        space, best_trial = state.selection.space, state.selection.trial
        state.score, values = best_trial.get_objective_value(), best_trial.values
    state.setting = setting = space.build_setting(values)
    state.params = {name: value for name, value in setting.options.items() if value is not None}
    state.unrequested_final_count = 0
    jobs = {run: table.jobs.build_final_jobs(cell, run, setting) for run in state.runs}
    yield from measure_cell(state, jobs, setting, fetched_results={})


def _collect_candidates(state: CellState, search: SearchConfig) -> WorkflowStep[list[TrialCandidate]]:
    """Returns the trials of the method's smaller budgets, followed by those of the budget of `state`.

    The smaller budgets' cells request the same jobs, so their searches are computed only once.
    """
    table, cell = state.table, state.cell
    objective = (
        (yield from _build_retrain_gap_objective(table))
        if search.objective == "retrain_gap"
        else get_point_score
    )
    method_cells = [
        other_cell for other_cell in table.plan.cells if other_cell.method == cell.method and other_cell.space
    ]
    candidates_by_cell: dict[Cell, list[TrialCandidate]] = {}
    for budget_cell in sorted(
        (other_cell for other_cell in method_cells if other_cell.epochs < cell.epochs or other_cell is cell),
        key=_get_epochs,
    ):
        smaller_budget_candidates = [
            candidate
            for other in candidates_by_cell
            if other.epochs < budget_cell.epochs
            for candidate in candidates_by_cell[other]
        ]
        candidates_by_cell[budget_cell] = yield from _search_cell(
            state, budget_cell, search, objective, smaller_budget_candidates
        )
    return [candidate for cell_candidates in candidates_by_cell.values() for candidate in cell_candidates]


def _get_epochs(cell: Cell) -> int:
    return cell.epochs


def _is_compatible(candidate: TrialCandidate, space: SearchSpace) -> bool:
    """Returns whether `candidate` agrees with every option value that `space` fixes."""
    values = {**candidate.space.fixed, **candidate.trial.values}
    return all(values.get(name) == value for name, value in space.fixed.items())


def _search_cell(
    requester: CellState,
    cell: Cell,
    search: SearchConfig,
    objective: Objective,
    smaller_budget_candidates: list[TrialCandidate],
) -> WorkflowStep[list[TrialCandidate]]:
    """Runs the search of `cell` for `requester`, which is that cell's state or a larger budget's."""
    space, table, runs = cell.space, requester.table, requester.table.tuning_runs
    assert space

    def build_job(
        values: OptionValues, run_index: int, pruning_threshold: float | None, last_epoch: int | None
    ) -> Job:
        return table.jobs.build_trial_job(
            cell, runs[run_index], space.build_setting(values, for_trial=True), pruning_threshold, last_epoch
        )

    def update_unrequested_trials(remaining_trials: int) -> None:
        if cell is requester.cell:
            requester.unrequested_trial_count = estimate_trial_job_count(
                remaining_trials, len(runs), space.sampled, search
            )

    pruner = TrialPruner(cell.budget, len(runs), objective, build_job)
    for candidate in smaller_budget_candidates:
        if search.race and _is_compatible(candidate, space):
            pruner.record_trial(candidate.trial)
    # Each budget samples its own settings: the larger one sees the smaller one's results anyway.
    seed = seeds.derive_seed(search.seed, "study", cell.epochs)
    study_result = yield from run_study(space, search, pruner, seed, update_unrequested_trials)
    return [TrialCandidate(study_result.space, trial) for trial in study_result.trials]


def _build_retrain_gap_objective(table: TableState) -> WorkflowStep[Objective]:
    """Returns an objective that is minus the mean accuracy gap to the retrained model, on no test data."""
    peer_runs = [table.plan.get_retrained_runs(run) for run in table.tuning_runs]
    retrained = yield from measure_retrained(table, [peer for run_peers in peer_runs for peer in run_peers])

    def compute_targets(metric_name: str) -> list[float]:
        return [
            fmean(retrained[peer][-1].measurement["metrics"][metric_name] for peer in run_peers)
            for run_peers in peer_runs
        ]

    forget_targets, retain_targets = compute_targets("forget_acc"), compute_targets("val_retain_acc")

    def compute_objective(run_index: int, point: TrialPoint) -> float:
        return -fmean(
            [
                abs(point["forget_acc"] - forget_targets[run_index]),
                abs(point["val_retain_acc"] - retain_targets[run_index]),
            ]
        )

    return compute_objective
