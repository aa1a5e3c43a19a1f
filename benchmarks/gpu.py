"""Times the product on a GPU, and does nothing where there is none. Only the sweeps need Ray."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.art_table import measure_art_table
from benchmarks.cifar import CoreBenchmarkContext, build_classifier, load_cifar10
from benchmarks.gpu_sweep import measure_long_sweep, measure_quick_sweep
from benchmarks.peer import compare_epoch_with_peer
from benchmarks.requests import measure_pulse_request
from benchmarks.timing import BenchmarkResults, time_call
from benchmarks.training import compare_fresh_with_sgd, measure_step_rates
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.prefetch import PIN_MEMORY_VARIABLE
from unlearn_core.hardware import count_usable_gpus, select_device, select_precision


def measure_host_transfer(context: CoreBenchmarkContext) -> BenchmarkResults:
    """ResNet-18's pass over images of 224 pixels that are on the GPU, on the host, and pinned there."""
    rows, _ = load_cifar10(context, 1 if context.small else 800, 1)
    model, pixels = build_classifier("resnet18", size=224), rows.pixels.model_copy(update={"size": 224})
    images = torch.cat([pixels.resize_to_side(block, 224) for block in rows.source.split(500)])
    model.over(DatasetView.from_array(images, rows.y, pixels))  # a warm-up, which selects the kernels
    result = {"images": len(rows)}
    for name, source, pinned in (
        ("resident", images, "0"),
        ("host", images.cpu(), "0"),
        ("pinned", images.cpu(), "1"),
    ):
        with patch.dict(os.environ, {PIN_MEMORY_VARIABLE: pinned}):
            result[f"{name}_s"] = min(
                time_call(model.over, DatasetView.from_array(source, rows.y, pixels))[1] for _ in range(2)
            )
    yield result


DEFAULT_BENCHMARKS = {
    "sweep": measure_quick_sweep,
    "request": measure_pulse_request,
    "steps": measure_step_rates,
    "fresh-epoch": compare_fresh_with_sgd,
    "peer": compare_epoch_with_peer,
    "long-sweep": measure_long_sweep,
}
BENCHMARKS = {**DEFAULT_BENCHMARKS, "host": measure_host_transfer, "art-table": measure_art_table}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"Any of {', '.join(BENCHMARKS)}. By default, all but the last two."
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--cifar10", type=Path, help="CIFAR-10 as an image folder. Else it is downloaded.")
    data.add_argument("--noise", action="store_true", help="Random images, which give only the times.")
    parser.add_argument("--small", action="store_true", help="A few images, even on a CPU, to try the code.")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown_names.pop()!r}")
    if not (count_usable_gpus() or arguments.small):
        print(json.dumps({"skipped": "there is no GPU"}))
        return
    device_name = torch.cuda.get_device_name() if count_usable_gpus() else "CPU"
    print(
        json.dumps(
            {
                "device": device_name,
                "precision": select_precision(select_device()),
                "torch": torch.__version__,
            }
        )
    )
    (cache_directory := Path("build/bench").absolute()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
        cifar10_directory = arguments.cifar10 and arguments.cifar10.absolute()
        context = CoreBenchmarkContext(
            cifar10_directory,
            None,
            cache_directory,
            Path(temporary_directory),
            noise=arguments.noise,
            small=arguments.small,
        )
        for name in arguments.names or DEFAULT_BENCHMARKS:
            for result in BENCHMARKS[name](context):
                print(json.dumps({"benchmark": name, **result}), flush=True)


if __name__ == "__main__":
    main()
