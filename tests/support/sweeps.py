"""Runs a sweep's real plan, scheduler and in-process executor, with no Ray and no MLflow."""

from contextlib import suppress
from dataclasses import dataclass, field

from orchestration.config.loader import load_sweep
from orchestration.execution.in_process import InProcessExecutor
from orchestration.execution.worker import WorkerConfig
from orchestration.planning.plan import build_plan
from orchestration.planning.resources.machine import Machine, NodeGroup
from orchestration.results.ranking import RankedTable
from orchestration.search.workflows import SweepState, replay_sweep
from orchestration.store.records import Store


@dataclass
class SweepResult:
    sweep: SweepState
    computed: list = field(default_factory=list)

    @property
    def plan(self):
        return self.sweep.plan

    @property
    def scheduler(self):
        return self.sweep.scheduler

    @property
    def rows(self):
        return [row for table in self.sweep.tables for row in RankedTable(table).rows]

    def row(self, method, **filters):
        return find_row(self.rows, method=method, **filters)

    def cell(self, method, budget="quick"):
        (state,) = [
            cell_state
            for cell_state in self.sweep.cells
            if (cell_state.cell.method, cell_state.cell.budget) == (method, budget)
        ]
        return state

    def count(self, kind):
        return sum(job.stage.kind == kind for job in self.computed)


def build_sweep_plan(sweep, store, *overrides):
    return build_plan(load_sweep(sweep, overrides), Store(store), Machine((NodeGroup(2, 0),), "float32"))


class _JobLimitReachedError(Exception):
    pass


class _SchedulerProxy:
    """Wraps the scheduler to record jobs, reorder them, or stop after `stop_after` jobs."""

    def __init__(self, result, stop_after, workers):
        self._result, self._stop_after, self._workers = result, stop_after, workers
        self._pending_jobs = []

    @property
    def finished(self):
        return self._result.scheduler.finished and not self._pending_jobs

    def peek_job(self):
        if not self._pending_jobs:
            self._pending_jobs = [
                job for _ in range(self._workers) for job in self._result.scheduler.take_jobs(self._workers)
            ]
        return self._pending_jobs[-1]

    def peek_job_per_slot(self):
        return self._pending_jobs[-1:]

    def take_jobs(self, max_seconds):
        return [self._pending_jobs.pop()]

    def finish_job(self, job, outcome):
        if outcome.status == "done":
            self._result.computed.append(job)
        self._result.scheduler.finish_job(job, outcome)
        if len(self._result.computed) == self._stop_after:
            raise _JobLimitReachedError


def run_sweep_in_process(sweep, store, *overrides, stop_after=None, workers=1):
    """With several `workers`, that many batches are taken at once and finish in reverse order."""
    plan = build_sweep_plan(sweep, store, *overrides)
    Store(store).create()
    result = SweepResult(replay_sweep(plan, Store(store)))
    plan.dataset_resolver.save_caches()
    setup = WorkerConfig(str(store), model_code=plan.model_code)
    with suppress(_JobLimitReachedError):
        InProcessExecutor().execute(
            _SchedulerProxy(result, stop_after, workers), setup, plan.machine, lambda *_: True
        )
    return result


def get_job_method(job):
    """Returns the name of the method that `job`, a trial or a final run, uses."""
    return getattr(job.stage, "source", job.stage).setting.code.use


def find_row(rows, **filters):
    (row,) = [
        row for row in rows if all({**row, **row["axes"]}[key] == value for key, value in filters.items())
    ]
    return row


def get_metric_mean(row, metric):
    return row["metrics"][metric]["mean"]


def strip_timings(rows):
    return [
        {**row, "metrics": {k: v for k, v in row["metrics"].items() if not k.endswith("_s")}} for row in rows
    ]
