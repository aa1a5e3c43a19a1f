"""Ten times the trials, cells or samples, on synthetic features. Jobs are tiny, so overheads show in full."""

import numpy as np

from benchmarks.timing import BenchmarkContext, BenchmarkResults, TimedProcess, run_sweep_command
from tests.support.vectors import generate_six_clusters

_BASE = {"trials": 1, "cells": 1, "samples": 600}
_SIZES = {"trials": 170, "cells": 12, "samples": 120_000}


def _run_sweep(context: BenchmarkContext, trials: int, cells: int, samples: int) -> TimedProcess:
    name = f"t{trials}-c{cells}-s{samples}"
    arrays = generate_six_clusters(
        seed=0, width=64, spread=1, train_per_class=samples // 6, test_per_class=samples // 30
    )
    np.savez(file := context.scratch / f"{name}.npz", **arrays)
    sweep = {
        "name": name,
        "data": {"features": str(file)},
        "model": {"neck": 32, "train": {"epochs": 3}},
        "forget": [{"each_class": "all"}],
        "budgets": {"quick": 3},
        # Two options, and a range for each cell, or many trials would be the same and be computed once.
        "methods": {
            f"ga-{cell}": {"use": "ga", "momentum": {"min": cell / 1000, "max": 0.9}} for cell in range(cells)
        },
        "search": {"trials": trials, "requests": 6, "race": False},
        "retrain": False,
        "audits": [],
    }
    return run_sweep_command("run", sweep, context.scratch / name)


def measure_scaling(context: BenchmarkContext) -> BenchmarkResults:
    start_up_seconds = _run_sweep(context, **_BASE).seconds
    yield {"start_up_s": start_up_seconds}
    for dimension, size in _SIZES.items():
        small, large = (_run_sweep(context, **{**_BASE, dimension: size * factor}) for factor in (1, 10))
        yield {
            dimension: f"{size} to {10 * size}",
            "small_s": small.seconds,
            "large_s": large.seconds,
            "ratio": large.seconds / small.seconds,
            "ratio_without_start_up": (large.seconds - start_up_seconds) / (small.seconds - start_up_seconds),
            "jobs": large.json["work"]["computed"],
            "driver_gb": large.peak_bytes / 1e9,
        }
