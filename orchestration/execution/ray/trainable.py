"""A Tune trial runs a batch of jobs in a warm worker, or drives one Ray Train job."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from ray import tune

from orchestration.execution.ray.local import restore_home
from orchestration.execution.ray.ray_private import HEAD_NODE_RESOURCE
from orchestration.execution.worker import Worker, WorkerConfig, device_for, initialize_torch
from orchestration.stages.base import Stage
from orchestration.stages.jobs import JobResult, ResourceSlot


@dataclass(repr=False)
class JobBatch:
    """The jobs of one trial. It is opaque to Tune, which would copy, flatten and print its content."""

    worker_config: WorkerConfig
    slot: ResourceSlot
    stages: list[Stage]
    terminates_worker: bool
    """Whether the trial's only purpose is to terminate an idle worker."""

    def __deepcopy__(self, memo: object) -> "JobBatch":
        return self


@dataclass(repr=False)
class BatchReport:
    """The job results of a batch, which are opaque to Tune too."""

    outcomes: list[JobResult] = field(default_factory=list)


class WorkerRetiredError(Exception):
    """A trial raises this to end its worker.

    Tune would keep one idle worker, with its resources, for ever.
    """


class BatchRunner(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        slot: ResourceSlot = config["batch"].slot if config else ResourceSlot()
        if slot.workers:
            # A driver that held CPUs could starve its own job, and one on a spot machine could vanish.
            return tune.PlacementGroupFactory([{HEAD_NODE_RESOURCE: 0.001}])
        return tune.PlacementGroupFactory([{"CPU": slot.cpus, "GPU": slot.gpus}])

    def setup(self, config: dict[str, Any]) -> None:
        restore_home()
        self._worker: Worker | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        batch: JobBatch = self.config["batch"]
        # Tune sends the configuration back with the result, keeps it, and writes it to disk at the end.
        stages, batch.stages = batch.stages, []
        if batch.terminates_worker:
            raise WorkerRetiredError
        if batch.slot.workers:
            # This is imported here to spare a warm worker the time.
            from orchestration.execution.ray.train import run_with_ray_train

            outcomes = [run_with_ray_train(stage, batch.slot, batch.worker_config) for stage in stages]
            return {"report": BatchReport(outcomes)}
        if self._worker is None:
            initialize_torch(batch.slot.cpus)
            self._worker = Worker(batch.worker_config, device_for(batch.slot))
        pairs = zip_longest(stages, stages[1:])
        return {
            "report": BatchReport(
                [self._worker.try_compute(stage, False, next_stage) for stage, next_stage in pairs]
            )
        }
