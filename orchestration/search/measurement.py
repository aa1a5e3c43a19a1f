"""The steps of a workflow that measure and audit a cell's models."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, cast

from orchestration.execution.scheduler import WorkflowStep
from orchestration.planning.cells import CellRun
from orchestration.planning.table_jobs import RunJobs
from orchestration.search.state import AuditObservations, CellState, TableState
from orchestration.stages.jobs import Job
from orchestration.stages.references import MethodSetting
from orchestration.store.records import RecordResult
from unlearn_core.metrics.base import Measurement


class AuditedMeasurement(NamedTuple):
    """One model's measurement and audit observations."""

    measurement: Measurement
    observations: AuditObservations


RunMeasurements = dict[CellRun, list[AuditedMeasurement]]


class _ShadowAuditJobs(NamedTuple):
    """The jobs of one shadow audit on one request."""

    audit_name: str
    request: int
    jobs: list[Job]


def request_results(jobs: Sequence[Job]) -> WorkflowStep[dict[str, RecordResult]]:
    """Yields `jobs` to the scheduler, and returns their results by key."""
    results = yield list(jobs)
    return {job.key: result for job, result in zip(jobs, results, strict=True)}


def list_shadow_jobs(state: CellState, setting: MethodSetting | None) -> list[Job]:
    return [job for attack in _plan_shadow_audits(state, setting) for job in attack.jobs]


def measure_cell(
    state: CellState,
    jobs: Mapping[CellRun, RunJobs],
    setting: MethodSetting | None,
    fetched_results: Mapping[str, RecordResult],
) -> WorkflowStep[None]:
    """Measures and audits a cell's runs, and records the metrics in `state`.

    Args:
        state: The cell.
        jobs: The jobs of each of its runs.
        setting: The method setting to apply to its shadow models, or None for the original.
        fetched_results: The results that are already fetched, by key.
    """
    attacks, run_jobs = _plan_shadow_audits(state, setting), [jobs[run] for run in state.runs]
    results = yield from _fetch_results(
        run_jobs, [job for attack in attacks for job in attack.jobs], fetched_results
    )
    for attack in attacks:
        audit = state.table.plan.models.sweep.audits.on_shadows[attack.audit_name]
        shadow_metrics = audit.conclude([results[job.key] for job in attack.jobs])
        state.shadow_metrics.setdefault(attack.request, {}).update(shadow_metrics)
    if views_job := run_jobs[0].views:
        state.views = results[views_job.key]["steps"][-1]
    record_measurements(state, {run: _merge_audit_results(jobs[run], results) for run in state.runs})


def measure_retrained(table: TableState, runs: Sequence[CellRun]) -> WorkflowStep[RunMeasurements]:
    """Measures and audits the retrained models of `runs`: one model for each step of a sequence."""
    steps = range(table.plan.scenario.step_count)
    jobs = {run: [table.jobs.build_retrained_jobs(run, step) for step in steps] for run in runs}
    results = yield from _fetch_results(
        [step_jobs for run_jobs in jobs.values() for step_jobs in run_jobs], [], {}
    )
    return {
        run: [_merge_audit_results(step_jobs, results)[0] for step_jobs in run_jobs]
        for run, run_jobs in jobs.items()
    }


def observe_controls(table: TableState, concurrent_jobs: Sequence[Job]) -> WorkflowStep[None]:
    """Trains and attacks the negative controls of each attacked request, along with `concurrent_jobs`."""
    scenario, table.has_requested_controls = table.plan.scenario, True
    jobs = {
        (run, step): table.jobs.build_control_audit_jobs(run, step)
        for run in table.plan.runs
        if run.request not in table.excluded_requests
        for step in range(scenario.step_count)
    }
    control_jobs = [
        job for controls in jobs.values() for audit_jobs in controls for job in audit_jobs.values()
    ]
    results = yield from request_results([*control_jobs, *concurrent_jobs])
    table.controls = {
        run_step: [_get_observations(audit_jobs, results, 0) for audit_jobs in controls]
        for run_step, controls in jobs.items()
    }


def record_measurements(state: CellState, measured: RunMeasurements) -> None:
    """Stores `measured` in `state` and marks it finished, computing its score if no search has."""
    state.measurements = {run: [step.measurement for step in steps] for run, steps in measured.items()}
    state.observations = {run: [step.observations for step in steps] for run, steps in measured.items()}
    state.status = "ok"
    search = state.table.plan.search
    # Under oracle tuning a score is on another scale, which does not apply to the baselines.
    if state.score is None and not (search and search.objective == "retrain_gap"):
        tuning_measurements = [state.measurements[run] for run in state.table.tuning_runs if run in measured]
        state.score = fmean(step["metrics"]["val_score"] for steps in tuning_measurements for step in steps)


def _fetch_results(
    runs: Sequence[RunJobs], other_jobs: Sequence[Job], fetched_results: Mapping[str, RecordResult]
) -> WorkflowStep[dict[str, RecordResult]]:
    """Requests the measurements of `runs` first, since computing one also stores its companions' results."""
    results = dict(fetched_results)
    primary_jobs = [*(run.measurement for run in runs), *other_jobs]
    results.update(
        (yield from request_results([job for job in primary_jobs if job.key not in fetched_results]))
    )
    results.update((yield from request_results([job for run in runs for job in run.companions])))
    return results


def _merge_audit_results(jobs: RunJobs, results: Mapping[str, RecordResult]) -> list[AuditedMeasurement]:
    audited_measurements = []
    for step, stored_step in enumerate(results[jobs.measurement.key]["steps"]):
        observations = _get_observations(jobs.audits, results, step)
        measurement = cast(Measurement, dict(stored_step))
        metrics = dict(stored_step["metrics"])
        for observation in observations.values():
            metrics.update(observation["metrics"])
        measurement["metrics"] = dict(sorted(metrics.items()))
        audited_measurements.append(AuditedMeasurement(measurement, observations))
    return audited_measurements


def _get_observations(
    audit_jobs: Mapping[str, Job], results: Mapping[str, RecordResult], step: int
) -> AuditObservations:
    """Returns the observation of each of `audit_jobs` at `step`. A diverged model has none."""
    return {
        name: observation
        for name, job in audit_jobs.items()
        if (observation := results[job.key]["steps"][step])
    }


def _plan_shadow_audits(state: CellState, setting: MethodSetting | None) -> list[_ShadowAuditJobs]:
    table = state.table
    requests = [
        request
        for request in range(len(table.plan.scenario.requests))
        if request not in table.excluded_requests
    ]
    return [
        _ShadowAuditJobs(name, request, table.jobs.build_shadow_jobs(state.cell, name, request, setting))
        for name, audit in table.plan.models.sweep.audits.on_shadows.items()
        for request in requests[: audit.requests]
    ]
