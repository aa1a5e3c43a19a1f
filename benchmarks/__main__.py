"""Times the product beside the stock recipe and a peer. docs/performance.md describes each benchmark.

Run it on an idle machine. All of them take about four hours on two cores.
"""

import argparse
import json
import os
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.timing import BenchmarkContext

# Each module is imported lazily, since some need only `unlearn_core`.
BENCHMARKS = {
    "peer": "peer:compare_epoch_with_peer",
    "fresh-epoch": "training:compare_fresh_with_sgd",
    "metrics": "requests:measure_metrics",
    "request": "requests:measure_pulse_request",
    "pulse-grid": "tuning:compare_pulse_grid",
    "network-grid": "tuning:compare_network_grid",
    "small-network-grid": "tuning:compare_small_network_grid",
    "search": "tuning:compare_search",
    "default-search": "first_release:compare_default_search",
    "few-trials": "first_release:compare_small_sweep",
    "extraction": "extraction:compare_feature_extraction",
    "scaling": "scaling:measure_scaling",
    "workers": "cluster_replay:measure_worker_utilization",
    "resume": "large_store:measure_resume",
    "peak": "peak:measure_flops_utilization",
    "commands": "commands:measure_commands",
    "removal-commands": "commands:measure_removal_commands",
    "readers": "readers:measure_readers",
    "methods": "methods:measure_methods",
    "near-duplicates": "near_duplicates:measure_near_duplicates",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Any of {', '.join(BENCHMARKS)}. By default, all.")
    parse_path = lambda text: Path(text).absolute()  # noqa: E731
    parser.add_argument(
        "--cifar10", type=parse_path, help="CIFAR-10 as an image folder. Else it is downloaded."
    )
    parser.add_argument("--imagenet", type=parse_path, help="Some ImageNet JPEGs, as WNID/*.JPEG.")
    parser.add_argument(
        "--folder", type=parse_path, default="build/bench", help="Keeps the trained originals."
    )
    parser.add_argument("--seeds", type=int, default=5, help="How often a search is repeated.")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown_names.pop()!r}")
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or BENCHMARKS:
        module, function = BENCHMARKS[name].split(":")
        temporary_directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=arguments.folder))
        context = BenchmarkContext(
            arguments.cifar10, arguments.imagenet, arguments.folder, temporary_directory, arguments.seeds
        )
        for result in getattr(import_module(f"benchmarks.{module}"), function)(context):
            rounded = {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in result.items()}
            print(json.dumps({"benchmark": name, **rounded}), flush=True)
        shutil.rmtree(temporary_directory)


if __name__ == "__main__":
    main()
