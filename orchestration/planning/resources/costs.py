"""Selects each job's resources, and estimates its duration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestration.config.schema import JobResourcesConfig, SweepConfig
from orchestration.planning.resources.machine import Machine
from orchestration.stages.jobs import JobCost, Phase, ResourceSlot
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.pass_counter import FORWARD_PASSES_PER_TRAINING_ROW

# A job that passes nothing through a backbone stays on a CPU if it is this short there, or if a GPU would
# speed it up by less than this. There are many more cores than GPUs.
_MAX_CPU_JOB_SECONDS, _MIN_GPU_SPEEDUP = 2.0, 4.0
# Jobs share a GPU if their network is about as small as ResNet-18 at 32 pixels, so that one job's work on the
# host overlaps another's kernels. Long ones never do: there are few of them, and Ray would fill one GPU
# before it used the next.
_MAX_SHARED_GPU_FLOPS, _MAX_SHARED_GPU_SECONDS = 2e9, 120.0
_JOBS_PER_GPU_OPTIONS = (4, 2)


def choose_gpu_fraction(
    backbone: Backbone | None,
    cpu_seconds: float,
    gpu_seconds: float,
    resources: JobResourcesConfig,
    machine: Machine,
) -> float:
    """Returns the GPUs of a job for which the sweep file sets none: 0, a fraction, or 1.

    Args:
        backbone: The backbone that the job runs, if any.
        cpu_seconds: The job's estimated duration on its CPUs.
        gpu_seconds: Its estimated duration on a GPU.
        resources: The resources that the sweep file requests.
        machine: The hardware that the plan is for.
    """
    if not (machine.gpus and machine.gpus_work):
        return 0.0
    if resources.workers:
        return 1.0
    if backbone is None and cpu_seconds <= max(_MAX_CPU_JOB_SECONDS, _MIN_GPU_SPEEDUP * gpu_seconds):
        return 0.0
    if gpu_seconds > _MAX_SHARED_GPU_SECONDS or (backbone and backbone.shape.flops > _MAX_SHARED_GPU_FLOPS):
        return 1.0
    # Half of a node's CPUs are left for the jobs that hold no GPU.
    max_jobs_per_gpu = (
        min(group.cpus / group.gpus for group in machine.nodes if group.gpus) / 2 / resources.cpus
    )
    return next((1 / job_count for job_count in _JOBS_PER_GPU_OPTIONS if job_count <= max_jobs_per_gpu), 1.0)


# Sustained FLOPs per second, by (is on a GPU, precision). The CPU's are for one core, measured with
# small-cnn. The GPU's are an H100's: measured with ResNet-18 in bfloat16, and assumed in float32.
_FLOPS_PER_SECOND = {
    (False, "float32"): 7e10,
    (False, "bfloat16"): 2.2e11,
    (True, "float32"): 1e14,
    (True, "bfloat16"): 2e14,
}
_JOB_OVERHEAD_SECONDS, _ROW_OVERHEAD_SECONDS = 0.02, 3e-7
# Fixed overhead of a training step, by (is on a GPU, has a backbone). On a GPU it is a CUDA graph replay.
_STEP_SECONDS = {(False, True): 2e-3, (False, False): 4e-4, (True, True): 1.2e-3, (True, False): 1e-4}
# Launching Ray Train takes about 12 s. A job this long amortizes that, and benefits from checkpoints.
_MIN_RAY_TRAIN_SECONDS, _RAY_TRAIN_LAUNCH_SECONDS = 900, 12


@dataclass(frozen=True)
class WorkSize:
    """The size of a job, from which its time is estimated."""

    trained_rows: float = 0
    inferred_rows: float = 0
    seconds: float = 0
    """The time spent outside forward and backward passes."""
    batch_size: int = 128
    """The number of `trained_rows` in each step."""


type Workload = tuple[Architecture, WorkSize]
"""A `WorkSize` with the architecture that processes its rows."""


def resolve_resource_slot(resources: JobResourcesConfig, machine: Machine) -> ResourceSlot:
    """Returns the maximum resources that one job holds.

    Args:
        resources: The sweep file's request. If `gpus` is unset, the job may use one where there are any.
        machine: The hardware that the plan is for.
    """
    gpus = float(machine.gpus > 0) if resources.gpus is None else resources.gpus
    return ResourceSlot(resources.cpus, gpus, resources.workers)


def select_extraction_resources(sweep: SweepConfig, machine: Machine) -> JobResourcesConfig:
    """Returns the resources for extracting features.

    Decoding is the bottleneck, so by default each GPU gets a proportional number of its node's CPUs.
    """
    resources = (sweep.resources.features or sweep.resources.trial).model_copy(update={"workers": None})
    if sweep.resources.features:
        return resources
    gpus = resolve_resource_slot(resources, machine).gpus
    cpu_counts = [int(group.cpus / group.gpus * gpus) for group in machine.nodes if group.gpus]
    return resources.model_copy(update={"cpus": max(resources.cpus, min(cpu_counts, default=0))})


def estimate_job_cost(
    phase: Phase,
    timing_group: str,
    workloads: Sequence[Workload],
    resources: JobResourcesConfig,
    machine: Machine,
) -> JobCost:
    """Estimates a job's duration, and assigns it to Ray Train if it requests workers or trains for long.

    Args:
        phase: The phase under which progress counts the job.
        timing_group: Identifies the jobs whose measured durations correct this estimate.
        workloads: All that the job runs. Its resources must suit each of them.
        resources: The resources that the sweep file requests.
        machine: The hardware that the plan is for.
    """
    host_seconds = _JOB_OVERHEAD_SECONDS + sum(work.seconds for _, work in workloads)
    cpu_seconds, gpu_seconds = (
        host_seconds + sum(_estimate_model_seconds(*workload, resources, on_gpu) for workload in workloads)
        for on_gpu in (False, True)
    )
    gpus = resources.gpus
    if gpus is None:
        backbones = [
            architecture.backbone
            for architecture, work in workloads
            if architecture.backbone and work.trained_rows + work.inferred_rows
        ]
        gpus = choose_gpu_fraction(next(iter(backbones), None), cpu_seconds, gpu_seconds, resources, machine)
    seconds = gpu_seconds if gpus else cpu_seconds
    workers = resources.workers
    if not workers and any(work.trained_rows for _, work in workloads) and seconds > _MIN_RAY_TRAIN_SECONDS:
        workers = 1
    if workers:
        seconds += _RAY_TRAIN_LAUNCH_SECONDS
    gpu_busy_fraction = (gpu_seconds - host_seconds) / seconds if gpus else 0.0
    return JobCost(
        phase, ResourceSlot(resources.cpus, gpus, workers), seconds, timing_group, gpu_busy_fraction
    )


def _estimate_model_seconds(
    architecture: Architecture, work: WorkSize, resources: JobResourcesConfig, on_gpu: bool
) -> float:
    """Estimates the time of the passes through the model, on a GPU or on the job's CPUs."""
    row_seconds = _estimate_forward_seconds(architecture, on_gpu) / (1 if on_gpu else resources.cpus)
    step_seconds = _STEP_SECONDS[on_gpu, architecture.backbone is not None]
    inference_seconds = row_seconds * work.inferred_rows
    training_seconds = (
        FORWARD_PASSES_PER_TRAINING_ROW * row_seconds * work.trained_rows / (resources.workers or 1)
    )
    return (
        inference_seconds + training_seconds + step_seconds * math.ceil(work.trained_rows / work.batch_size)
    )


def count_head_flops(architecture: Architecture) -> int:
    """Counts the FLOPs of one row's forward pass through the neck and the head of `architecture`."""
    head_width = architecture.neck or architecture.width
    return 2 * (architecture.width * (architecture.neck or 0) + head_width * architecture.classes)


def _estimate_forward_seconds(architecture: Architecture, on_gpu: bool) -> float:
    """Estimates one row's forward pass, on one GPU or one CPU core."""
    seconds = count_head_flops(architecture) / _FLOPS_PER_SECOND[on_gpu, "float32"] + _ROW_OVERHEAD_SECONDS
    if backbone := architecture.backbone:
        seconds += backbone.shape.flops / _FLOPS_PER_SECOND[on_gpu, backbone.precision]
    return seconds
