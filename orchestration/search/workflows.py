"""Starts a workflow for every cell. Starting them again over a store is how a sweep resumes."""

import math
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from orchestration.config.schema import LimitsConfig
from orchestration.execution.scheduler import JobFailedError, Scheduler, Workflow, WorkflowStep
from orchestration.planning.cells import Cell
from orchestration.planning.plan import Plan
from orchestration.planning.search_spaces import count_max_trials, estimate_trial_job_count
from orchestration.search.cell_comparison import get_early_stop_reason, get_skip_reason
from orchestration.search.diagnosis import OriginalCheckResult, check_preprocessing, diagnose_originals
from orchestration.search.measurement import (
    list_shadow_jobs,
    measure_cell,
    measure_retrained,
    observe_controls,
    record_measurements,
    request_results,
)
from orchestration.search.screening import find_suspect_seeds
from orchestration.search.state import CellState, TableState
from orchestration.search.tuning import tune_and_measure
from orchestration.stages.jobs import Job
from orchestration.store.records import RecordResult, Store
from unlearn_core.options import describe_first_error

# Methods wait for the check of their original only if it is estimated to finish within this time.
_MAX_CHECK_WAIT_SECONDS = 3.0


@dataclass(frozen=True)
class SweepState:
    """The state of a running sweep. Its tables are updated as the scheduler's jobs finish."""

    plan: Plan
    scheduler: Scheduler
    tables: list[TableState]

    @property
    def cells(self) -> list[CellState]:
        return [state for table in self.tables for state in table.cells]

    @property
    def needs_new_plan(self) -> bool:
        return any(table.needs_new_plan for table in self.tables)


def replay_sweep(plan: Plan, store: Store) -> SweepState:
    """Advances each cell of `plan` with the results in `store`, and queues the missing jobs."""
    sweep = SweepState(
        plan, Scheduler(store, plan.upstream, plan.name), [TableState(table) for table in plan.tables]
    )
    for table in sweep.tables:
        _TableWorkflows(sweep, table).start()
    return sweep


class _TableWorkflows:
    """The workflows of one table's cells. The original's workflow can cancel or restart the others.

    No training starts until the preprocessing check has passed. The original is checked next, and during a
    long check the other cells use the idle workers. They get no verdict until it finishes, so rows never
    depend on that timing.
    """

    def __init__(self, sweep: SweepState, table: TableState) -> None:
        self._upstream, self._scheduler, self._table = sweep.plan.upstream, sweep.scheduler, table
        self._original, *self._other_cells = (state for state in table.cells if state.status == "pending")
        if (
            sweep.plan.sweep.limits == LimitsConfig()
        ):  # the longest first, or a sweep would end with one worker busy
            self._other_cells.sort(key=lambda state: -self._estimate_trial_seconds(state.cell))
        self._original_jobs = {run: table.jobs.build_original_jobs(run) for run in table.plan.runs}
        self._workflows: dict[Cell, Workflow] = {}
        self._fetched_results: dict[str, RecordResult] = {}
        self._shadow_workflow = self._prefetch_shadows()

    def start(self) -> None:
        if row_selection_job := self._table.plan.scenario.pending_job:
            for state in self._other_cells:
                self._estimate_unrequested_jobs(state)
            self._scheduler.add_workflow(
                _run_recording_failure(self._original, self._select_forget_rows(row_selection_job))
            )
            return
        preprocessing_workflow = self._await_preprocessing_check()
        self._scheduler.add_workflow(preprocessing_workflow)
        check_workflow = _run_recording_failure(self._original, self._check_original())
        self._scheduler.add_workflow(check_workflow)
        original_workflow = _run_recording_failure(self._original, self._finish_original())
        self._scheduler.add_workflow(original_workflow, after=check_workflow)
        if self._table.diagnosis:
            return
        self._scheduler.add_workflow(self._shadow_workflow, after=preprocessing_workflow)
        if self._table.plan.models.sweep.stop_early:
            for state in self._other_cells:
                self._estimate_unrequested_jobs(state)
            self._scheduler.add_workflow(self._run_cheapest_first(), after=original_workflow)
            return
        should_wait = self._estimate_check_seconds() <= _MAX_CHECK_WAIT_SECONDS
        for state in self._other_cells:
            # Retraining needs no original, so it would lose the whole of the original's training by waiting.
            self._schedule_cell(
                state, after=check_workflow if should_wait and state.cell.space else preprocessing_workflow
            )

    def _estimate_trial_seconds(self, cell: Cell) -> float:
        return self._table.jobs.costs.estimate_trial(cell).seconds if cell.space else math.inf

    def _estimate_unrequested_jobs(self, state: CellState) -> None:
        if space := state.cell.space:
            state.unrequested_final_count = len(state.runs)
            if (search := self._table.plan.search) and state.cell.is_searched:
                max_trials, run_count = count_max_trials(space.sampled, search), len(self._table.tuning_runs)
                state.unrequested_trial_count = estimate_trial_job_count(
                    max_trials, run_count, space.sampled, search
                )

    def _schedule_cell(self, state: CellState, after: Workflow | None = None) -> None:
        self._estimate_unrequested_jobs(state)
        self._workflows[state.cell] = _create_cell_workflow(state)
        self._scheduler.add_workflow(self._workflows[state.cell], after)

    def _run_cheapest_first(self) -> Workflow:
        """Runs the cells sequentially, by budget and then in file order, until `stop_early` applies."""
        for state in sorted(self._table.cells[1:], key=lambda state: state.cell.epochs):
            if state.status != "pending":
                continue
            if reason := get_early_stop_reason(self._table) or get_skip_reason(state):
                state.status, state.reason = "not_applicable", reason
            else:
                yield from _create_cell_workflow(state)

    def _estimate_check_seconds(self) -> float:
        """Estimates the check's remaining duration once the first seed's original is trained."""
        models = self._table.plan.models
        first_weights, *other_weights = (
            models.plan_original(seed, top_only=False)[0].weights for seed in models.sweep.seeds
        )
        training_jobs = [self._upstream[weights] for weights in set(other_weights) - {first_weights}]
        measurement_jobs = [jobs.measurement for jobs in self._original_jobs.values()]
        return sum(job.cost.seconds for job in (*training_jobs, *measurement_jobs))

    def _await_preprocessing_check(self) -> Workflow:
        with suppress(JobFailedError):  # `_check_original` reports the failure
            yield from check_preprocessing(self._table.plan.models)

    def _check_original(self) -> WorkflowStep[None]:
        table = self._table
        measurement_jobs = {run: jobs.measurement for run, jobs in self._original_jobs.items()}
        results = yield from request_results(list(measurement_jobs.values()))
        yield from check_preprocessing(table.plan.models)  # its error explains any diagnosis below
        if flagged_seeds := find_suspect_seeds(
            table.plan, {run: results[job.key]["steps"] for run, job in measurement_jobs.items()}
        ):
            confusion_results = yield [table.jobs.build_confusion_matrix_job(seed) for seed in flagged_seeds]
            self._apply_diagnosis(
                diagnose_originals(table.plan, dict(zip(flagged_seeds, confusion_results, strict=True)))
            )
        self._fetched_results = results

    def _prefetch_shadows(self) -> Workflow:
        """Requests the shadow models immediately, so that they train concurrently with the original."""
        with suppress(JobFailedError):  # the cells that need them report the failure
            yield list_shadow_jobs(self._original, None)

    def _finish_original(self) -> WorkflowStep[None]:
        """Trains the controls and then records the original, since no row has a verdict before that."""
        if self._original.status != "pending":
            return
        if not self._table.diagnosis:
            # The original's own audits are requested now so that they run concurrently with the controls.
            audit_jobs = [job for run in self._original.runs for job in self._original_jobs[run].companions]
            yield from observe_controls(self._table, audit_jobs)
        yield from measure_cell(
            self._original, self._original_jobs, None, fetched_results=self._fetched_results
        )

    def _select_forget_rows(self, job: Job) -> WorkflowStep[None]:
        yield from check_preprocessing(self._table.plan.models)
        yield [job]
        self._table.needs_new_plan = True

    def _apply_diagnosis(self, check_result: OriginalCheckResult) -> None:
        if not (check_result.problem or check_result.left_out):
            return
        self._table.original_check = check_result
        if check_result.problem:
            self._scheduler.cancel_workflow(self._shadow_workflow)
        self._table.exclude_requests(check_result.left_out)
        self._other_cells = [self._table.reset_cell(state) for state in self._other_cells]
        for state in self._other_cells:
            if workflow := self._workflows.get(state.cell):
                self._scheduler.cancel_workflow(workflow)
            if check_result.problem:
                state.status, state.reason = "not_applicable", "the original failed its check"
            elif workflow:
                self._schedule_cell(state)


def _create_cell_workflow(state: CellState) -> Workflow:
    return _run_recording_failure(
        state, tune_and_measure(state) if state.cell.space else _run_retrain_cell(state)
    )


def _run_recording_failure(state: CellState, step: WorkflowStep[None]) -> Workflow:
    """Runs `step`, and records a failure as the status and reason of `state`."""
    try:
        yield from step
    except JobFailedError as job_error:
        state.status, state.reason = "failed", str(job_error)
    except ValidationError as error:
        state.status = "failed"
        state.reason = f"the method refuses a setting that was drawn for it: {describe_first_error(error)[1]}"
    state.unrequested_trial_count = state.unrequested_final_count = 0


def _run_retrain_cell(state: CellState) -> WorkflowStep[None]:
    record_measurements(state, (yield from measure_retrained(state.table, state.runs)))
