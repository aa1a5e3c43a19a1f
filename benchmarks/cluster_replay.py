"""How busy `art-tuned` keeps 16, 64 and 256 workers, with the real plan, searches, scheduler and dispatcher.

Time is simulated. The driver is charged the CPU time that its own code really takes, Tune's measured cost for
each trial, and a latency for each round of requests to S3. Jobs take about their estimates.
"""

import heapq
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any
from unittest.mock import patch

from benchmarks.stand_ins import build_fake_result
from benchmarks.timing import BenchmarkContext, BenchmarkResults
from orchestration.commands.run.progress_estimate import ProgressEstimate
from orchestration.config.loader import load_sweep
from orchestration.execution.ray.executor import PRELOAD_MODULE
from orchestration.execution.ray.local import start_private_ray
from orchestration.execution.scheduler import Scheduler
from orchestration.execution.worker import WorkerConfig
from orchestration.planning.plan import Plan, build_plan
from orchestration.planning.resources.machine import Machine, NodeGroup
from orchestration.search.workflows import replay_sweep
from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.jobs import Job, JobCost, JobResult, ResourceSlot
from orchestration.stages.keys import StoredName
from orchestration.store.records import RecordResult, Store

# These costs of S3 and of a new worker are assumed.
_LATENCY_SECONDS, _REQUEST_CPU_SECONDS, _CONNECTION_COUNT = 0.03, 0.002, 16
_CPU_SECONDS_PER_LISTED_KEY = 0.0002
_WORKER_START_SECONDS, _PROGRESS_SAMPLE_INTERVAL = 6.0, 200
_SWEEP_PATH = Path(__file__).parents[1] / "sweeps/papers/art-tuned.yaml"


@dataclass(frozen=True)
class NoOpStage(Stage):
    kind, version = "nothing", 1
    number: Annotated[int, StoredName("number")]

    def run(self, workspace: object) -> StageOutput:
        return StageOutput({})


def measure_tune_trial_seconds(directory: Path, trial_count: int = 150) -> float:
    """Measures the CPU time that the whole driver takes for each trial of a real Tuner, once it is warm."""
    cpu_times, machine = [], Machine((NodeGroup(2, 0),), "float32")

    def generate_jobs() -> Any:
        for indices in (range(20), range(20, 20 + trial_count)):
            yield [
                Job(NoOpStage(index), JobCost("search", ResourceSlot(), 1e9, str(index))) for index in indices
            ]
            cpu_times.append(time.process_time())

    (store := Store(directory)).create()
    (scheduler := Scheduler(store, {})).add_workflow(generate_jobs())
    with start_private_ray(machine, PRELOAD_MODULE):
        from orchestration.execution.ray.dispatch import Dispatcher
        from orchestration.execution.ray.tuner import run_tuner

        run_tuner(Dispatcher(scheduler, WorkerConfig(store.location), machine, lambda *_: True, lambda: None))
    assert scheduler.computed.total() == 20 + trial_count, scheduler.failures
    return (cpu_times[1] - cpu_times[0]) / trial_count


class _ClusterSimulator:
    """Simulates Tune, the workers and S3."""

    readers, writable = _CONNECTION_COUNT, True

    def __init__(self, plan: Plan, worker_count: int, trial_seconds: float) -> None:
        self._worker_count, self._trial_seconds, self.now, self.trial_count = (
            worker_count,
            trial_seconds,
            1.0,
            0,
        )
        self._machine = Machine((NodeGroup(1, 1, worker_count),), plan.machine.precision)
        self.blobs = self
        self._results: dict[str, RecordResult] = {}
        self._completion_queue: list[tuple[float, str, list[JobResult]]] = []
        self._job_count_changes: list[tuple[float, int, int]] = []
        """The time of each change in the counts of runnable and of running jobs, with the two deltas."""
        self._ticks, self._progress_seconds = count(), 0.0
        enqueue = Scheduler._enqueue_job

        def record_enqueue(scheduler: Scheduler, entry: Any) -> None:
            self._job_count_changes.append((self.now, 1, 0))
            enqueue(scheduler, entry)

        self.record_enqueue = record_enqueue
        self._plan = replace(plan, machine=self._machine)

    def get_many(self, keys: Sequence[str]) -> dict[str, RecordResult]:
        self.now += _LATENCY_SECONDS * math.ceil(len(keys) / _CONNECTION_COUNT) + _REQUEST_CPU_SECONDS * len(
            keys
        )
        return {key: self._results[key] for key in keys if key in self._results}

    def list_write_times(self, folder: str) -> list[tuple[str, float]]:
        names = [name for key in self._results if (name := f"records/{key}.json").startswith(f"{folder}/")]
        self.now += _LATENCY_SECONDS * (1 + len(names) // 1000) + _CPU_SECONDS_PER_LISTED_KEY * len(names)
        return [(name, 0.0) for name in names]

    def read(self, name: str) -> None:
        raise NotImplementedError("no run has left a blob")

    def write(self, name: str, content: bytes) -> None:
        self.now += _LATENCY_SECONDS + _REQUEST_CPU_SECONDS

    def _call_and_advance_clock(self, function: Callable[..., Any], *arguments: Any) -> Any:
        start_time = time.thread_time()
        result = function(*arguments)
        self.now += time.thread_time() - start_time
        return result

    def _simulate_progress_update(self, *_: object) -> bool:
        """Measures the progress display's cost periodically, and adds it to the clock at every tick."""
        if next(self._ticks) % _PROGRESS_SAMPLE_INTERVAL == 0:
            start_time = time.thread_time()
            ProgressEstimate.from_sweep(self.sweep)
            self._progress_seconds = time.thread_time() - start_time
        else:
            self.now += self._progress_seconds
        return True

    def _start_trial(self, trial: str, jobs: list[Job], is_warm: bool) -> None:
        self.now += self._trial_seconds
        self.trial_count += 1
        event_time, outcomes = self.now + (0 if is_warm else _WORKER_START_SECONDS), []
        for job in jobs:
            seconds = job.cost.seconds * random.Random(job.key).lognormvariate(0, 0.25)
            event_time += _LATENCY_SECONDS  # the worker reads the record first, and writes it afterwards
            self._job_count_changes += [(event_time, 0, 1), (event_time + seconds, -1, -1)]
            event_time += seconds + _LATENCY_SECONDS
            by_products = {key: {"steps": [{}]} for key in job.stage.side_output_keys}
            outcomes.append(
                JobResult("done", build_fake_result(job.stage), seconds, side_outputs=by_products)
            )
        heapq.heappush(self._completion_queue, (event_time, trial, outcomes))

    def run(self) -> None:
        from orchestration.execution.ray import dispatch

        resources = {"CPU": self._worker_count, "GPU": self._worker_count}
        with (
            patch.object(Scheduler, "_enqueue_job", self.record_enqueue),
            patch.object(dispatch, "time", SimpleNamespace(monotonic=lambda: self.now)),
            patch.object(dispatch.ray, "cluster_resources", lambda: resources),
        ):
            self.sweep = self._call_and_advance_clock(replay_sweep, self._plan, self)
            self._run_tune_loop(
                dispatch.Dispatcher(
                    self.sweep.scheduler,
                    WorkerConfig(""),
                    self._machine,
                    self._simulate_progress_update,
                    print,
                )
            )
        assert all(state.status == "ok" for state in self.sweep.cells)

    def _run_tune_loop(self, dispatcher: Any) -> None:
        """Each iteration requests trials, stops some, and reports one completion, as Tune's loop does."""
        ids = map(str, count())
        while not dispatcher.is_finished:
            pending = {}
            while batch := self._call_and_advance_clock(dispatcher.create_batch, trial := next(ids)):
                pending[trial] = batch
            stopped = self._call_and_advance_clock(dispatcher.select_trials_to_stop, list(pending))
            for trial in stopped:
                dispatcher.handle_trial_end(trial)
            for position, (trial, batch) in enumerate(pending.items(), 1):
                if batch.terminates_worker:
                    self.now += self._trial_seconds
                    dispatcher.handle_trial_end(trial)
                else:
                    self._start_trial(
                        trial, dispatcher._leases[trial].jobs, bool(stopped) and position == len(pending)
                    )
            if dispatcher.error:
                raise dispatcher.error
            if self._completion_queue and (not pending or self._completion_queue[0][0] <= self.now):
                end_time, trial, outcomes = heapq.heappop(self._completion_queue)
                self.now = max(self.now, end_time)
                for job, outcome in zip(dispatcher._leases[trial].jobs, outcomes, strict=True):
                    self._results.update({**outcome.side_outputs, job.key: outcome.result})
                self._call_and_advance_clock(dispatcher.handle_trial_result, trial, outcomes)

    def _generate_intervals(self) -> Iterator[tuple[float, int, int]]:
        previous_time, runnable_count, running_count = 0.0, 0, 0
        for event_time, runnable_delta, running_delta in sorted(self._job_count_changes):
            yield event_time - previous_time, runnable_count, running_count
            previous_time, runnable_count, running_count = (
                event_time,
                runnable_count + runnable_delta,
                running_count + running_delta,
            )

    def compute_statistics(self) -> dict[str, float]:
        """There is enough work while the number of runnable jobs is at least the number of workers."""
        intervals = list(self._generate_intervals())
        saturated_intervals = [
            (seconds, running_count)
            for seconds, runnable_count, running_count in intervals
            if runnable_count >= self._worker_count
        ]
        saturated_seconds = sum(seconds for seconds, _ in saturated_intervals)
        return {
            "jobs": self.sweep.scheduler.computed.total(),
            "trials": self.trial_count,
            "hours": self.now / 3600,
            "share_with_enough_work": saturated_seconds / self.now,
            "busy_with_enough_work": sum(map(math.prod, saturated_intervals))
            / saturated_seconds
            / self._worker_count,
            "busy_overall": sum(seconds * running_count for seconds, _, running_count in intervals)
            / self.now
            / self._worker_count,
        }


def plan_art_tuned(context: BenchmarkContext) -> Plan:
    """Plans the sweep for workers that each hold a whole GPU."""
    overrides = [f"data={{folder: '{context.cifar10}'}}"] if context.cifar10 else []
    return build_plan(
        load_sweep(_SWEEP_PATH, overrides),
        Store(context.scratch / "plan"),
        Machine((NodeGroup(1, 1),), "bfloat16"),
    )


def measure_worker_utilization(context: BenchmarkContext) -> BenchmarkResults:
    trial_seconds = measure_tune_trial_seconds(context.scratch / "tune")
    yield {"tune_cpu_s_a_trial": trial_seconds}
    plan = plan_art_tuned(context)
    # The last is a control, which must fail: a driver that takes 80 ms a trial cannot saturate the workers.
    for worker_count, seconds in (
        (16, trial_seconds),
        (64, trial_seconds),
        (256, trial_seconds),
        (256, 0.08),
    ):
        (simulation := _ClusterSimulator(plan, worker_count, seconds)).run()
        yield {"workers": worker_count, "trial_s": seconds, **simulation.compute_statistics()}
