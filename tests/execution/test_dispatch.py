"""Which jobs run concurrently on a machine with a GPU. The dispatcher decides this without Tune."""

import time
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from typing import Annotated

import pytest
import torch

from orchestration.execution.ray import dispatch
from orchestration.execution.ray.dispatch import Dispatcher
from orchestration.execution.scheduler import JobFailedError, Scheduler
from orchestration.execution.worker import WorkerConfig, convert_error_to_result
from orchestration.planning.resources.machine import Machine, NodeGroup
from orchestration.stages.base import Stage
from orchestration.stages.jobs import Job, JobCost, JobResult, ResourceSlot
from orchestration.stages.keys import StoredName
from orchestration.store.records import Store

CPU_SLOT, SHARED_GPU_SLOT, WHOLE_GPU_SLOT = ResourceSlot(1, 0), ResourceSlot(1, 0.25), ResourceSlot(1, 1)
DONE_RESULT, OUT_OF_MEMORY_RESULT = (
    JobResult("done", {}, 10),
    convert_error_to_result(torch.OutOfMemoryError("CUDA out of memory")),
)


@dataclass(frozen=True)
class StubStage(Stage):
    kind, version = "trial", 1
    number: Annotated[int, StoredName("number")]
    upstream_keys: Annotated[list | tuple, StoredName("upstream_keys")] = ()

    def run(self, workspace):
        raise NotImplementedError


class FakeTuneCluster:
    """Asks a dispatcher for trials and stops those that it names, as Tune does."""

    def __init__(self, directory, slots, cpus, upstream_slots=(), is_private=False):
        upstream = [
            Job(StubStage(-1 - index), JobCost("data", slot, 10, ""))
            for index, slot in enumerate(upstream_slots)
        ]
        self.scheduler = Scheduler(Store(directory), {job.key: job for job in upstream})
        self.live, self.halted, self._ids = {}, [], count()
        for job_index, slot in enumerate(slots):
            stage = StubStage(job_index, [job.key for job in upstream])
            self.scheduler.add_workflow(
                self._run_workflow(Job(stage, JobCost("search", slot, 10, "one kind")))
            )
        machine = Machine((NodeGroup(cpus, 1),), "float32")
        self._dispatcher = Dispatcher(
            self.scheduler, WorkerConfig(""), machine, lambda *_: True, lambda: None, is_private
        )
        self._dispatcher._last_report_time = float("inf")  # it would ask Ray for the cluster's resources

    def _run_workflow(self, job):
        try:
            yield [job]
        except JobFailedError as error:
            self.halted.append(str(error))

    def start_ready_jobs(self):
        """Starts every job that fits, and returns the slots of the running jobs."""
        while batch := self._dispatcher.create_batch(trial := str(next(self._ids))):
            self.live[trial] = batch
            for stopped_trial in (
                self._dispatcher.select_trials_to_stop([trial]) + [trial] * batch.terminates_worker
            ):
                self._dispatcher.handle_trial_end(stopped_trial)
                del self.live[stopped_trial]
        assert sum(batch.slot.gpus for batch in self.live.values()) <= 1
        return [batch.slot for batch in self.live.values() if batch.stages]

    def finish_job(self, slot, outcome=DONE_RESULT):
        trial = next(trial for trial, batch in self.live.items() if batch.stages and batch.slot == slot)
        self._dispatcher.handle_trial_result(trial, [outcome])

    def finish_warm_ups(self):
        for trial, batch in self.live.items():
            if not batch.stages:
                self._dispatcher.handle_trial_result(trial, [])


@pytest.mark.parametrize(("is_private", "warm_count"), [(True, 4), (False, 0)])
def test_private_machine_starts_gpu_workers_early_and_keeps_idle_workers(
    tmp_path, monkeypatch, is_private, warm_count
):
    cluster = FakeTuneCluster(
        tmp_path, [SHARED_GPU_SLOT] * 6, cpus=8, upstream_slots=[CPU_SLOT] * 9, is_private=is_private
    )
    assert cluster.start_ready_jobs() == [CPU_SLOT] * (8 - warm_count)
    cluster.finish_warm_ups()
    while CPU_SLOT in cluster.start_ready_jobs():
        gpu_workers = [batch for batch in cluster.live.values() if batch.slot == SHARED_GPU_SLOT]
        assert len(gpu_workers) == warm_count, "jobs for CPUs must not end them"
        cluster.finish_job(CPU_SLOT)
    later = time.monotonic() + 60
    monkeypatch.setattr(dispatch, "time", SimpleNamespace(monotonic=lambda: later))
    assert cluster.start_ready_jobs() == [SHARED_GPU_SLOT] * 4
    assert len(cluster.live) == 4 + warm_count


def test_long_cpu_jobs_reclaim_idle_gpu_workers(tmp_path, monkeypatch):
    cluster = FakeTuneCluster(
        tmp_path, [SHARED_GPU_SLOT] * 6, cpus=8, upstream_slots=[CPU_SLOT] * 9, is_private=True
    )
    cluster.start_ready_jobs()
    cluster.finish_warm_ups()
    later = time.monotonic() + 60
    monkeypatch.setattr(dispatch, "time", SimpleNamespace(monotonic=lambda: later))
    assert cluster.start_ready_jobs() == [CPU_SLOT] * 8


def test_cpu_jobs_run_while_gpu_jobs_wait(tmp_path):
    assert (
        FakeTuneCluster(tmp_path, [SHARED_GPU_SLOT] * 9 + [CPU_SLOT] * 9, cpus=8).start_ready_jobs()
        == [SHARED_GPU_SLOT] * 4 + [CPU_SLOT] * 4
    )


def test_gpu_job_is_not_blocked_by_cpu_jobs(tmp_path):
    assert FakeTuneCluster(tmp_path, [CPU_SLOT] * 9 + [WHOLE_GPU_SLOT], cpus=3).start_ready_jobs() == [
        WHOLE_GPU_SLOT,
        CPU_SLOT,
        CPU_SLOT,
    ]


def test_whole_gpu_job_is_not_starved_and_idle_cpu_workers_persist(tmp_path):
    cluster = FakeTuneCluster(
        tmp_path, [SHARED_GPU_SLOT, SHARED_GPU_SLOT, WHOLE_GPU_SLOT, SHARED_GPU_SLOT, CPU_SLOT], cpus=8
    )
    assert cluster.start_ready_jobs() == [SHARED_GPU_SLOT, SHARED_GPU_SLOT, CPU_SLOT]
    cluster.finish_job(CPU_SLOT)
    cluster.finish_job(SHARED_GPU_SLOT)
    assert cluster.start_ready_jobs() == [SHARED_GPU_SLOT]
    cluster.finish_job(SHARED_GPU_SLOT)
    assert cluster.start_ready_jobs() == [WHOLE_GPU_SLOT]
    assert [batch.slot for batch in cluster.live.values()] == [CPU_SLOT, WHOLE_GPU_SLOT]


def test_out_of_memory_job_is_retried_once_on_whole_gpu(tmp_path):
    cluster = FakeTuneCluster(tmp_path, [SHARED_GPU_SLOT], cpus=8)
    assert cluster.start_ready_jobs() == [SHARED_GPU_SLOT]
    cluster.finish_job(SHARED_GPU_SLOT, OUT_OF_MEMORY_RESULT)
    assert cluster.start_ready_jobs() == [WHOLE_GPU_SLOT] and not cluster.halted
    cluster.finish_job(WHOLE_GPU_SLOT, OUT_OF_MEMORY_RESULT)
    assert cluster.halted == ["OutOfMemoryError: CUDA out of memory"]


@pytest.mark.parametrize(
    ("nodes", "usage", "expected"),
    [
        ([NodeGroup(8, 1, 4)], (1, 0.25), 1),
        ([NodeGroup(0, 0), NodeGroup(8, 1, 4)], (17, 0), 3),
        ([NodeGroup(8, 0), NodeGroup(8, 1, 4)], (8, 0), 0),
        ([NodeGroup(8, 0)], (8, 0), 0),
    ],
)
def test_gpu_hours_count_allocated_gpus(nodes, usage, expected):
    assert Machine(tuple(nodes), "float32").count_billed_gpus(*usage) == expected
