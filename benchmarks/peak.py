"""ResNet-18's inference and training as a fraction of one core's peak FLOP/s, with a profile by operator.

It counts CPU seconds on one thread, so other load on the host matters little.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.cifar import build_classifier
from benchmarks.timing import BenchmarkContext, BenchmarkResults
from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.hardware import has_bfloat16
from unlearn_core.models.backbones import measure_backbone
from unlearn_core.pass_counter import FORWARD_PASSES_PER_TRAINING_ROW
from unlearn_core.training.recipes import Recipe, train_model

_MATRIX_SIZE = 2048
_OPERATOR_GROUPS = {
    "convolutions": ("convolution", "conv2d"),
    "batch norm": ("batch_norm",),
    "pooling": ("pool", "mean"),
    "activations and sums": ("clamp", "relu", "threshold", "add"),
    "casts and copies": ("copy", "index_select"),
    "optimiser": ("sgd",),
}


def _measure_cpu_seconds(function: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start_time = time.process_time()
        function()
        times.append(time.process_time() - start_time)
    return min(times)


def _profile_operator_groups(function: Callable[[], object]) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function()
    time_by_group = Counter[str]()
    for event in profiler.key_averages():
        groups = (
            group
            for group, patterns in _OPERATOR_GROUPS.items()
            if any(pattern in event.key.lower() for pattern in patterns)
        )
        time_by_group[next(groups, "other")] += event.self_cpu_time_total
    return {
        group: round(cpu_time / time_by_group.total(), 2) for group, cpu_time in time_by_group.most_common()
    }


def measure_flops_utilization(context: BenchmarkContext) -> BenchmarkResults:
    if torch.cuda.is_available():
        yield {"skipped": "it is for a CPU; hide the GPUs with CUDA_VISIBLE_DEVICES="}
        return
    thread_count, dtype = (
        torch.get_num_threads(),
        torch.bfloat16 if has_bfloat16(torch.device("cpu")) else torch.float32,
    )
    torch.set_num_threads(1)
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, generator=seeds.generator("peak")).to(dtype)
    peak_flops = 2 * _MATRIX_SIZE**3 / _measure_cpu_seconds(lambda: matrix @ matrix, repeats=10)
    yield {"dtype": str(dtype), "peak_gflops": peak_flops / 1e9}
    for name, size, image_count in (("features", 224, 64), ("epoch", 32, 256)):
        images = torch.randint(
            256, (image_count, size, size, 3), generator=seeds.generator("peak"), dtype=torch.uint8
        )
        rows, model = (
            DatasetView.from_array(images, torch.arange(image_count) % 10, ImagePreprocessing(size=size)),
            build_classifier("resnet18", size),
        )
        function, flops = (
            partial(model.over, rows, model.embed),
            image_count * measure_backbone("resnet18", size, False).flops,
        )
        if name == "epoch":
            recipe = Recipe(epochs=1, optimizer="sgd", batch_size=128, augment="flip-crop")
            function, flops = (
                partial(train_model, model, rows, recipe, seed=0),
                FORWARD_PASSES_PER_TRAINING_ROW * flops,
            )
        seconds = _measure_cpu_seconds(function, repeats=3)
        yield {
            "work": name,
            "images_a_cpu_s": image_count / seconds,
            "of_peak": flops / seconds / peak_flops,
            **_profile_operator_groups(function),
        }
    torch.set_num_threads(thread_count)
