"""Whole sweeps on one GPU: their wall time, `plan`'s estimate of it, and how busy the GPU is."""

import subprocess
from statistics import fmean
from typing import Any

from benchmarks.cifar import CoreBenchmarkContext
from benchmarks.timing import BenchmarkResults, run_sweep_command

_SWEEP = {
    "model": {"backbone": "resnet18", "train": {"epochs": 12}},
    "forget": [{"classes": ["bird"]}],
    "budgets": {"quick": 3},
    "methods": ["fresh", "pulse", "ga", "ftr", "salun", "scrub", "delete"],
    "search": {"trials": 8},
}
_GPU_SAMPLER_COMMAND = [
    "nvidia-smi",
    "--id=0",
    "--query-gpu=utilization.gpu",
    "--format=csv,noheader,nounits",
    "-lms",
    "200",
]


def _measure_sweep(context: CoreBenchmarkContext, name: str, **overrides: Any) -> BenchmarkResults:
    if context.noise or context.small:
        yield {"skipped": "a sweep needs all of CIFAR-10"}
        return
    data = {"folder": str(context.cifar10)} if context.cifar10 else {"name": "cifar10"}
    sweep, store = {"name": name, "data": data, **_SWEEP, **overrides}, context.scratch / name
    estimate_seconds = run_sweep_command("plan", sweep, store).json["estimate_s"]
    with subprocess.Popen(_GPU_SAMPLER_COMMAND, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            run = run_sweep_command("run", sweep, store)
        finally:
            sampler.terminate()
        percentages = [int(line) for line in sampler.communicate()[0].split()]
    busy_indices = [index for index, percentage in enumerate(percentages) if percentage]
    yield {
        "seconds": run.seconds,
        "estimate_s": estimate_seconds,
        "gpu_busy": fmean(percentages) / 100,
        "gpu_busy_from_first_to_last_kernel": fmean(percentages[busy_indices[0] : busy_indices[-1] + 1])
        / 100,
        "verdicts": {row["method"]: row["verdict"] for row in run.json["rows"]},
    }


def measure_quick_sweep(context: CoreBenchmarkContext) -> BenchmarkResults:
    return _measure_sweep(context, "quick")


def measure_long_sweep(context: CoreBenchmarkContext) -> BenchmarkResults:
    """The same with a well trained original, and so a retraining and controls five times as long."""
    model = {"backbone": "resnet18", "train": {"epochs": 60, "augment": "flip-crop"}}
    return _measure_sweep(context, "long", model=model)
