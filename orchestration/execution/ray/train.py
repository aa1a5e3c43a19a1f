"""Runs one stage as a Ray Train job of data-parallel workers."""

import os
import tempfile
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from orchestration.execution.ray import ray_private
from orchestration.execution.ray.local import is_private, restore_home
from orchestration.execution.worker import Worker, WorkerConfig, convert_error_to_result, initialize_torch
from orchestration.stages.base import Stage
from orchestration.stages.jobs import JobResult, ResourceSlot
from orchestration.store.records import Store
from unlearn_core.hardware import count_usable_gpus, get_synchronized_time
from unlearn_core.training.distributed import enable_data_parallel


class StageFailedError(Exception):
    """Carries a job's result, since a user-defined exception type may not reach the driver."""


class _TorchBackend(Backend):
    """Equivalent to Ray's torch backend, with two differences.

    The workers choose between NCCL and Gloo, since a driver on a CPU head cannot know their hardware.
    On one machine they use a file rendezvous, since torch's TCP rendezvous listens on every address.
    """

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        start_on_worker = partial(ray_private.start_on_train_worker, worker_group)
        world_size = len(worker_group)
        address = backend_config.init_method or ray.get(start_on_worker(0, _find_free_address))
        ray.get(
            [
                start_on_worker(rank, _init_process_group, backend_config.backend, address, rank, world_size)
                for rank in range(world_size)
            ]
        )


def _find_free_address() -> str:
    host, port = ray_private.get_address_and_free_port()
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _init_process_group(backend: str, address: str, rank: int, world_size: int) -> None:
    if world_size > 1:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        dist.init_process_group(
            backend if torch.cuda.is_available() else "gloo", address, rank=rank, world_size=world_size
        )


@dataclass
class _TorchBackendConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _TorchBackend


def _run_worker_loop(config: dict[str, Any]) -> None:
    restore_home()
    slot: ResourceSlot = config["slot"]
    initialize_torch(slot.cpus)
    device = get_device() if slot.gpus and count_usable_gpus() else torch.device("cpu")
    try:
        with enable_data_parallel():
            Worker(config["setup"], device).compute(config["stage"], resumable=True)
    except Exception as error:
        # A broken collective means that another worker died or failed, and that is the cause to report.
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            raise
        raise StageFailedError(convert_error_to_result(error)) from None


def run_with_ray_train(stage: Stage, slot: ResourceSlot, worker_config: WorkerConfig) -> JobResult:
    """Computes `stage` on the workers of `slot`, and waits for its result.

    Checkpoints go to the store, and the scheduler retries lost jobs, so Train needs no shared storage.
    """
    start_time = get_synchronized_time()
    # NCCL refuses two workers on one GPU.
    backend = "nccl" if slot.gpus == 1 else "gloo"
    with tempfile.TemporaryDirectory(prefix="unlearn-train-") as storage_directory:
        rendezvous = Path(storage_directory, "rendezvous").as_uri()
        trainer = TorchTrainer(
            _run_worker_loop,
            train_loop_config={"stage": stage, "slot": slot, "setup": worker_config},
            torch_config=_TorchBackendConfig(backend, rendezvous if is_private() else ""),
            scaling_config=ScalingConfig(
                num_workers=slot.workers or 1,
                use_gpu=slot.gpus > 0,
                resources_per_worker={"CPU": slot.cpus, **({"GPU": slot.gpus} if slot.gpus else {})},
            ),
            run_config=RunConfig(
                name=f"{stage.kind}-{uuid.uuid4().hex[:8]}",
                storage_path=storage_directory,
                failure_config=FailureConfig(max_failures=0),
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            for failure in ray_private.get_worker_failures(error):
                if isinstance(failure, StageFailedError):
                    return failure.args[0]
            return JobResult("lost", reason="a Ray Train worker died", traceback=str(error))
    if result := Store(worker_config.store).get(stage.key):
        return JobResult("done", result, get_synchronized_time() - start_time)
    return JobResult("lost", reason="its record was not stored")
