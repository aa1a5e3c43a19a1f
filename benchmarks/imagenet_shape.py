"""A PULSE sweep over 20 classes at ImageNet-1k's shape, from an S3 store. The features are synthetic.

    python -m benchmarks.imagenet_shape --width 512 --folder SCRATCH

It starts a local S3 server, and needs about five times the features' size on disk: 7 GB at 512 wide.
"""

import argparse
import json
import os
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from tests.support import servers
from tests.support.processes import filter_running, start_unlearn_process, write_sweep_file

ROW_COUNTS, CLASS_COUNT = {"train": 1_281_167, "test": 50_000}, 1000


def write_features(path: Path, width: int) -> None:
    """Noise around a centre for each class, in random order, written a block at a time."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(CLASS_COUNT, width, generator=generator) * 4 / width**0.5
    with zipfile.ZipFile(path, "w") as archive:
        for split, row_count in ROW_COUNTS.items():
            labels = torch.randperm(row_count, generator=generator) % CLASS_COUNT
            with archive.open(f"{split}_y.npy", "w") as file:
                np.save(file, labels.numpy())
            with archive.open(f"{split}_x.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "<f2", "fortran_order": False, "shape": (row_count, width)}
                )
                for block in labels.split(16_384):
                    file.write(
                        (centres[block] + torch.randn(len(block), width, generator=generator))
                        .half()
                        .numpy()
                        .data
                    )


def read_private_bytes(process: psutil.Process) -> int:
    """Anonymous memory. Mapped shards are left out: they are page cache, shared and reclaimable."""
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith("RssAnon")).split()[1])
    return 0


def count_shards_read(file: Path, store_uri: str) -> dict[str, int]:
    """Counts the shards that one class's PULSE request reads, on a node with an empty cache."""
    from orchestration.config.loader import load_sweep
    from orchestration.planning.plan import build_plan
    from orchestration.planning.resources.machine import Machine
    from orchestration.stages.workspace import Workspace
    from orchestration.store.records import Store
    from unlearn_core.methods import METHODS
    from unlearn_core.pipeline.apply import MethodRun
    from unlearn_core.pipeline.request import UnlearningRequest

    os.environ["UNLEARN_CACHE_DIR"] += "-empty"
    store, fetched = Store(store_uri), set()
    (table,) = build_plan(load_sweep(file), store, Machine.detect_local()).tables
    model_ref, _ = table.models.plan_original(0, top_only=True)
    fetch = store.blobs.fetch
    store.blobs.fetch = lambda name, refresh=False: fetched.add(name) or fetch(name, refresh)
    workspace = Workspace(store, torch.device("cpu"))
    request = UnlearningRequest.from_split(
        workspace.get_splits(model_ref.data)[0], table.scenario.requests[1][0]
    )
    MethodRun(
        METHODS["pulse"](), workspace.get_model(model_ref.architecture, model_ref.weights), request, seed=0
    ).run_to_completion()
    return {
        "read": sum("/pack/" in name for name in fetched),
        "of": len(store.require(model_ref.data.train)["shards"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--folder", type=Path, required=True, help="An empty scratch folder.")
    arguments = parser.parse_args()
    (directory := arguments.folder.absolute()).mkdir(parents=True, exist_ok=True)
    write_features(directory / "synthetic.npz", arguments.width)
    sweep = {
        "name": "synthetic-imagenet-shape",
        "data": {"features": "synthetic.npz", "validation": 0.005},
        "model": {
            "projection": "none",
            "train": {"epochs": 1, "batch_size": 1024, "lr": 3e-3, "schedule": "cosine"},
        },
        "forget": [{"each_class": list(range(0, CLASS_COUNT, CLASS_COUNT // 20))}],
        "retrain": False,
        "audits": [],
        "budgets": {"quick": 3},
        "methods": ["pulse"],
        "search": {"trials": 8, "requests": 1},
    }
    file, store = write_sweep_file(directory / "sweep.yaml", sweep), "s3://benchmark/store"
    os.environ.update(
        AWS_ACCESS_KEY_ID="benchmark", AWS_SECRET_ACCESS_KEY="benchmark", AWS_DEFAULT_REGION="us-east-1"
    )
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", UNLEARN_CACHE_DIR=str(directory / "cache"))
    with servers.run_s3_server(directory) as server:
        from orchestration.store.backends import s3

        os.environ["AWS_ENDPOINT_URL"] = server.url
        s3.get_client().create_bucket(Bucket="benchmark")
        peaks, start_time = {"driver": 0, "worker": 0}, time.monotonic()
        with start_unlearn_process(directory, "run", file, "--store", store, "--json") as run:
            while run.process.poll() is None:
                run.scan_process_tree()
                for process in filter_running(run.family):
                    role = "driver" if process is run.process else "worker"
                    peaks[role] = max(peaks[role], read_private_bytes(process))
                time.sleep(0.2)
            if run.process.returncode:
                sys.exit(run.stderr)
        seconds, rows = time.monotonic() - start_time, json.loads(run.stdout)["rows"]
        names = ("test_retain_acc", "test_forget_acc", "request_s")
        result = {
            "width": arguments.width,
            "seconds": round(seconds),
            "peak_private_gb": {role: round(peak / 1e9, 2) for role, peak in peaks.items()},
            "shards_for_one_class": count_shards_read(file, store),
            **{
                row["method"]: {
                    name: round(row["metrics"][name]["mean"], 4) for name in names if name in row["metrics"]
                }
                for row in rows
            },
        }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
