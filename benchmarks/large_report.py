"""Times `unlearn report` on a sweep of 200 cells, over small synthetic features.

python -m benchmarks.large_report --folder SCRATCH
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import orchestration
from tests.support.vectors import generate_six_clusters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="A scratch folder.")
    (directory := parser.parse_args().folder.absolute()).mkdir(parents=True, exist_ok=True)
    np.savez(
        directory / "f.npz",
        **generate_six_clusters(seed=0, width=16, spread=1, train_per_class=100, test_per_class=40),
    )
    sweep = {
        "name": "large",
        "data": {"features": str(directory / "f.npz")},
        "model": {"neck": 24, "train": {"epochs": 8, "lr": 1e-2, "batch_size": 64}},
        "compare": {"model.head": ["sfx-ce", "cos-ce", "cos-mse", "orc-mse", "msl-mse"]},
        "forget": [{"classes": ["cat"], "name": "cat"}, {"classes": ["dog"], "name": "dog"}],
        "budgets": {"quick": 1, "optimum": 3},
        "methods": ["pulse", "ga", "ftr", "lspr", "iu", "salun", "bad-teacher", "ssd", "scrub", "jit"],
        "search": "none",
    }
    rows = orchestration.run(sweep, store=directory / "store")["rows"]
    report_command = [
        sys.executable,
        "-m",
        "orchestration",
        "report",
        "large",
        "--store",
        str(directory / "store"),
    ]
    start_time = time.monotonic()
    subprocess.run([*report_command, "--out", str(report_path := directory / "report.html")], check=True)
    result = {
        "cells": sum(bool(row["budget"]) for row in rows),
        "seconds": round(time.monotonic() - start_time, 1),
        "megabytes": round(report_path.stat().st_size / 1e6, 1),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
