"""Decides which job runs next, and sends results to the workflows that requested them.

A workflow is a generator that yields a list of jobs and is sent their results. Stored results are sent at
once, so starting a workflow advances it as far as the store allows. A dry run stops there. In a real run an
executor calls `take_jobs` and `finish_job` until the scheduler is `finished`.

A job that is requested and not stored is *open*, and is in one of three states:

    waiting   Some of its upstream records are `missing`, and those are open jobs too.
    ready     It is in the queue of its slot, behind the jobs of earlier workflows.
    running   `take_jobs` has returned it.

`finish_job` then handles one of these outcomes:

    done      The job closes. Whatever waited only for it becomes ready, or is sent its results.
    stopped   It is ready again.
    lost      It is ready again, to run alone. The fourth loss is a failure.
    GPU OOM   It ran out of memory on a shared GPU. It is ready again, and its timing group gets whole GPUs.
    damaged   It waits again, for the damaged upstream record to be recomputed.
    failed    It closes, and so does each job that waits for it. Their workflows get `JobFailedError`.

A workflow is *blocked* until its predecessor has ended, then *waiting* for the results that it is
`missing`, and finally *ended*, by returning or by `cancel_workflow`. A job that only ended workflows
requested is dropped when it reaches the front of the queue.
"""

import heapq
import logging
import math
import time
from collections import Counter
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

from orchestration.stages.jobs import Job, JobCost, JobResult, ResourceSlot
from orchestration.store.records import RecordResult, Store
from orchestration.store.result_cache import ResultCache
from orchestration.store.sweeps import SweepDirectory
from unlearn_core.errors import InputError

logger = logging.getLogger(__name__)

type WorkflowStep[T] = Generator[list[Job], list[RecordResult], T]
"""Yields the jobs that it needs next, receives their results or a `JobFailedError`, and returns a `T`."""
type Workflow = WorkflowStep[None]

_MAX_ATTEMPTS = 4
BATCH_SECONDS = 2.0
_MAX_DATA_JOBS_PER_BATCH = 12  # each may carry megabytes


class JobFailedError(Exception):
    """A job that a workflow needs has failed."""


@dataclass(eq=False)
class _WorkflowState:
    workflow: Workflow
    priority: int
    requested_jobs: list[Job] = field(default_factory=list)
    results: dict[str, RecordResult] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    live: bool = True
    followers: list["_WorkflowState"] = field(default_factory=list)
    """The workflows that begin when this one ends."""


@dataclass(eq=False)
class _OpenJob:
    """A job that is requested and not yet stored."""

    job: Job
    priority: int
    missing: set[str] = field(default_factory=set)
    waiters: list["_OpenJob | _WorkflowState"] = field(default_factory=list)
    failure_counts: Counter[str] = field(default_factory=Counter)
    """How often it was lost with its worker, and how often each upstream record was damaged."""
    running: bool = False
    started_at: float = 0.0
    batch_seconds: float = 0.0
    """The estimated time of the batch in which it is running."""

    @property
    def live(self) -> bool:
        return any(waiter.live for waiter in self.waiters)


class Scheduler:
    """Holds the workflows of one run, and the jobs that they are waiting for.

    Args:
        store: The store in which results are looked up before a job is queued.
        upstream: The job for each key that any stage can name among its inputs.
        sweep_name: On a remote store, this sweep's directory caches the results, for a fast resume.
    """

    def __init__(self, store: Store, upstream: Mapping[str, Job], sweep_name: str | None = None) -> None:
        self.result_cache = (
            ResultCache(SweepDirectory(store, sweep_name)) if sweep_name and store.blobs.readers > 1 else None
        )
        self._results, self._upstream = self.result_cache or store, upstream
        self._open_jobs: dict[str, _OpenJob] = {}
        self._ready_queues: dict[ResourceSlot, list[tuple[int, int, _OpenJob]]] = {}
        self._whole_gpu_groups: set[str] = set()
        """The timing groups of the jobs that have run out of memory on a shared GPU."""
        self._stored_keys: set[str] = set()
        self._sequence_numbers = count()
        self._workflows: dict[Workflow, _WorkflowState] = {}
        self._timings: dict[str, tuple[float, float]] = {}
        self.computed: Counter[str] = Counter()
        self.reused: Counter[str] = Counter()
        """The numbers of jobs, by phase."""
        self.failures: dict[str, JobResult] = {}
        self.busy_seconds = {"cpu_s": 0.0, "gpu_s": 0.0}
        """The seconds that finished jobs took, times the CPUs or GPUs that each held."""

    @property
    def finished(self) -> bool:
        """Whether every workflow has ended."""
        return not self._workflows

    def get_job_counts(self) -> dict[str, int]:
        """Returns the numbers of jobs that were computed, found in the store, and failed."""
        return {
            "computed": self.computed.total(),
            "reused": self.reused.total(),
            "failed": len(self.failures),
        }

    def get_pending_jobs(self) -> list[Job]:
        """Returns the open jobs that a live workflow still needs."""
        return [entry.job for entry in list(self._open_jobs.values()) if entry.live]

    def estimate_running_jobs(self) -> list[tuple[Job, float]]:
        """Returns each running job that is still required, with its remaining seconds.

        A batch that has exceeded its estimate is expected to take as long again as it has so far.
        """
        now, estimates = time.monotonic(), []
        for entry in list(self._open_jobs.values()):
            if entry.running and entry.live:
                progress = (now - entry.started_at) / max(entry.batch_seconds, 1e-3)
                factor = 1 - progress if progress < 1 else progress
                estimates.append((entry.job, factor * self.estimate_seconds(entry.job.cost)))
        return estimates

    def estimate_seconds(self, cost: JobCost) -> float:
        """Returns `cost.seconds`, scaled by the actual-to-estimated time ratio of its timing group."""
        actual_seconds, estimated_seconds = self._timings.get(cost.timing_group, (1.0, 1.0))
        return cost.seconds * actual_seconds / estimated_seconds

    def add_workflow(self, workflow: Workflow, after: Workflow | None = None) -> None:
        """Starts `workflow`. Earlier workflows have priority, so that cells finish before others begin.

        With `after`, it keeps its priority, but requests no job until that workflow has ended.
        """
        state = self._workflows[workflow] = _WorkflowState(workflow, next(self._sequence_numbers))
        if after and after in self._workflows:
            self._workflows[after].followers.append(state)
        else:
            self._advance_workflow(state, None)

    def cancel_workflow(self, workflow: Workflow) -> None:
        """Ends `workflow`. Jobs that only it requested are dropped, unless they are running."""
        if state := self._workflows.get(workflow):
            self._end_workflow(state)

    def _end_workflow(self, state: _WorkflowState) -> None:
        del self._workflows[state.workflow]
        state.live, state.results = False, {}
        state.missing.clear()
        for follower in state.followers:
            if follower.live:
                self._advance_workflow(follower, None)

    def peek_job(self) -> Job | None:
        """Returns the job that `take_jobs` would return first."""
        return next(iter(self.peek_job_per_slot()), None)

    def peek_job_per_slot(self) -> list[Job]:
        """Returns the job at the front of each slot's queue, with the most urgent first."""
        queue_heads = [queue[0] for slot, queue in self._ready_queues.items() if self._peek_queue(slot)]
        return [entry.job for _, _, entry in sorted(queue_heads)]

    def _peek_queue(self, slot: ResourceSlot) -> Job | None:
        queue = self._ready_queues[slot]
        while queue and not (entry := queue[0][2]).live:
            heapq.heappop(queue)
            if self._open_jobs.get(entry.job.key) is entry:
                del self._open_jobs[entry.job.key]
        return queue[0][2].job if queue else None

    def take_jobs(
        self, worker_count: int = 1, slot: ResourceSlot | None = None, max_seconds: float = BATCH_SECONDS
    ) -> list[Job]:
        """Dequeues the next job, with as many more as fill a batch while leaving jobs for other workers.

        Args:
            worker_count: The number of workers that share the queue.
            slot: The queue to take from. By default it is that of the highest-priority job.
            max_seconds: The estimated duration of a full batch.
        """
        if (first_job := self.peek_job()) is None:
            return []
        if self.result_cache:
            self.result_cache.discard_loaded_results()
        slot, batch = slot or first_job.cost.slot, list[Job]()
        max_job_count, seconds = math.ceil(len(self._ready_queues[slot]) / worker_count), 0.0
        while (job := self._peek_queue(slot)) and len(batch) < max_job_count:
            seconds += self.estimate_seconds(job.cost)
            # A Ray Train job has workers of its own, and a retried job must not make others fail with it.
            must_run_alone = slot.workers or self._open_jobs[job.key].failure_counts
            if batch and (must_run_alone or seconds > max_seconds):
                break
            heapq.heappop(self._ready_queues[slot])[2].running = True
            logger.debug("%s started, for %s.", job.key, job.cost.phase)
            batch.append(job)
            if must_run_alone or (job.cost.phase == "data" and len(batch) >= _MAX_DATA_JOBS_PER_BATCH):
                break
        now, seconds = time.monotonic(), sum(self.estimate_seconds(job.cost) for job in batch)
        for job in batch:
            self._open_jobs[job.key].started_at, self._open_jobs[job.key].batch_seconds = now, seconds
        return batch

    def finish_job(self, job: Job, outcome: JobResult) -> None:
        """Records the `outcome` of a running `job`. Bad input raises `InputError`, ending the sweep."""
        entry = self._open_jobs[job.key]
        entry.running = False
        retry_key = outcome.reason if outcome.status == "damaged" else outcome.status
        entry.failure_counts[retry_key] += 1
        can_retry = entry.failure_counts[retry_key] < _MAX_ATTEMPTS
        details = f"\n{outcome.traceback.rstrip()}" if outcome.traceback else ""
        for warning in outcome.warnings:
            logger.warning("%s gave a warning: %s", job.key, warning)
        if outcome.status == "bad input":
            logger.error("%s found bad input.", job.key)
            raise InputError(outcome.reason, code=outcome.error_code)
        if outcome.status == "done":
            assert outcome.result is not None
            logger.debug("%s is done, in %.2f s.", job.key, outcome.seconds)
            if self.result_cache:
                self.result_cache.add_computed(
                    {**outcome.side_outputs, job.key: outcome.result}, self._upstream
                )
                self.result_cache.mark_stored(job.stage.side_output_keys)
            self._complete_job(entry, outcome.result, outcome.seconds)
        elif outcome.status == "damaged" and outcome.reason in self._upstream and can_retry:
            logger.warning(
                "%s waits for %s, which is damaged, to be computed again.", job.key, outcome.reason
            )
            self._stored_keys.discard(outcome.reason)
            self._wait_for_jobs(entry, [self._upstream[outcome.reason]])
        elif outcome.status == "stopped":
            logger.debug("%s stopped before its end.", job.key)
            self._enqueue_job(entry)
        elif outcome.status == "lost" and can_retry:
            attempt = f"attempt {entry.failure_counts[retry_key]} of {_MAX_ATTEMPTS}"
            logger.warning("%s lost its worker in %s, and will be retried.%s", job.key, attempt, details)
            self._enqueue_job(entry)
        elif outcome.out_of_memory and _is_shared_gpu_slot(job.cost.slot):
            logger.warning("%s ran out of memory on a shared GPU, and will get a whole one.", job.key)
            self._whole_gpu_groups.add(job.cost.timing_group)
            self._enqueue_job(entry)
        else:
            logger.error("%s failed: %s%s", job.key, outcome.reason, details)
            self.failures[job.key] = outcome
            self._propagate_failure(entry, outcome.reason)

    def _complete_job(self, entry: _OpenJob, result: RecordResult, seconds: float) -> None:
        job = entry.job
        del self._open_jobs[job.key]
        self._stored_keys.update([job.key, *job.stage.side_output_keys])
        self.computed[job.cost.phase] += 1
        slot = job.cost.slot
        self.busy_seconds["cpu_s"] += seconds * slot.cpus * (slot.workers or 1)
        self.busy_seconds["gpu_s"] += seconds * slot.gpus * (slot.workers or 1)
        actual_seconds, estimated_seconds = self._timings.get(job.cost.timing_group, (0.0, 0.0))
        self._timings[job.cost.timing_group] = (
            actual_seconds + seconds,
            estimated_seconds + job.cost.seconds,
        )
        for waiter in entry.waiters:
            if job.key not in waiter.missing:
                continue
            waiter.missing.remove(job.key)
            if isinstance(waiter, _WorkflowState):
                waiter.results[job.key] = result
                if not waiter.missing:
                    self._advance_workflow(
                        waiter, [waiter.results[requested_job.key] for requested_job in waiter.requested_jobs]
                    )
            elif not waiter.missing:
                self._enqueue_job(waiter)

    def _propagate_failure(self, waiter: _OpenJob | _WorkflowState, reason: str) -> None:
        waiter.missing.clear()
        if isinstance(waiter, _OpenJob):
            if self._open_jobs.get(waiter.job.key) is waiter:
                del self._open_jobs[waiter.job.key]
            dependents, waiter.waiters = waiter.waiters, []
            for dependent in dependents:
                self._propagate_failure(dependent, reason)
        elif waiter.live:
            self._advance_workflow(waiter, JobFailedError(reason))

    def _advance_workflow(
        self, state: _WorkflowState, reply: list[RecordResult] | JobFailedError | None
    ) -> None:
        """Sends `reply` to the workflow of `state`, and runs it until a result is not in the store."""
        while True:
            try:
                if isinstance(reply, JobFailedError):
                    state.requested_jobs = state.workflow.throw(reply)
                else:
                    state.requested_jobs = (
                        next(state.workflow) if reply is None else state.workflow.send(reply)
                    )
            except StopIteration:
                self._end_workflow(state)
                return
            state.results = self._fetch_stored_results(state.requested_jobs)
            missing_jobs = [job for job in state.requested_jobs if job.key not in state.results]
            if missing_jobs:
                self._wait_for_jobs(state, missing_jobs, looked_up=True)
                return
            reply = [state.results[job.key] for job in state.requested_jobs]

    def _fetch_stored_results(self, jobs: list[Job]) -> dict[str, RecordResult]:
        jobs_by_key: dict[str, Job] = {
            job.key: job for job in jobs if job.key not in self._open_jobs and job.key not in self.failures
        }
        stored_results = self._results.get_many(list(jobs_by_key))
        stored_results.update(
            self._fetch_legacy_results([job for key, job in jobs_by_key.items() if key not in stored_results])
        )
        for key in stored_results.keys() - self._stored_keys:
            self._stored_keys.add(key)
            self.reused[jobs_by_key[key].cost.phase] += 1
        self._stored_keys -= jobs_by_key.keys() - stored_results.keys()
        return stored_results

    def _fetch_legacy_results(self, jobs: list[Job]) -> dict[str, RecordResult]:
        legacy_records = [(job, legacy_record) for job in jobs for legacy_record in job.older_records()]
        stored_results = (
            self._results.get_many([legacy_record.key for _, legacy_record in legacy_records])
            if legacy_records
            else {}
        )
        return {
            job.key: legacy_record.extract(stored_results[legacy_record.key])
            for job, legacy_record in legacy_records
            if legacy_record.key in stored_results
        }

    def _wait_for_jobs(
        self, waiter: _OpenJob | _WorkflowState, jobs: list[Job], looked_up: bool = False
    ) -> None:
        """Makes `waiter` wait for those `jobs` that are not stored, and opens them if necessary."""
        if not looked_up:
            self._fetch_stored_results([job for job in jobs if job.key not in self._stored_keys])
        jobs = [job for job in jobs if job.key not in self._stored_keys]
        waiter.missing.update(job.key for job in jobs)
        if not jobs and isinstance(waiter, _OpenJob):
            self._enqueue_job(waiter)
        for job in jobs:
            if not waiter.missing:  # an earlier one has failed it
                return
            if job.key in self.failures:
                self._propagate_failure(waiter, self.failures[job.key].reason)
            elif (open_job := self._open_jobs.get(job.key)) and (open_job.live or open_job.running):
                open_job.waiters.append(waiter)
            else:
                entry = self._open_jobs[job.key] = _OpenJob(job, waiter.priority, waiters=[waiter])
                self._wait_for_jobs(entry, [self._upstream[key] for key in job.stage.upstream])

    def _enqueue_job(self, entry: _OpenJob) -> None:
        cost = entry.job.cost
        if cost.timing_group in self._whole_gpu_groups and _is_shared_gpu_slot(cost.slot):
            entry.job = replace(entry.job, cost=replace(cost, slot=replace(cost.slot, gpus=1.0)))
        queue = self._ready_queues.setdefault(entry.job.cost.slot, [])
        heapq.heappush(queue, (entry.priority, next(self._sequence_numbers), entry))


def _is_shared_gpu_slot(slot: ResourceSlot) -> bool:
    """Ray Train's workers are left as they are, since there may not be a whole GPU for each."""
    return 0 < slot.gpus < 1 and not slot.workers
