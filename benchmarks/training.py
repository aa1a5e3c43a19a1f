"""The speed of the training loop: replayed against eager steps, and the fast recipe against SGD."""

import os
from unittest.mock import patch

from benchmarks.cifar import build_classifier, is_small, load_cifar10
from benchmarks.timing import BenchmarkContext, BenchmarkResults, time_call
from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.hardware import select_device
from unlearn_core.training.recipes import Recipe, train_model
from unlearn_core.training.steps import GRAPHS_VARIABLE

_CPU_ROW_COUNTS = {"small-cnn": 20_000, "resnet18": 1024}


def _time_training(name: str, rows: DatasetView, recipe: Recipe) -> float:
    """Returns the seconds of the faster of two trainings, since the first also loads and chooses kernels."""
    return min(time_call(train_model, build_classifier(name), rows, recipe, seed=0)[1] for _ in range(2))


def measure_step_rates(context: BenchmarkContext) -> BenchmarkResults:
    """Images a second in one epoch of SGD with flips and crops, with and without CUDA graphs."""
    rows, _ = load_cifar10(context, 3 if is_small(context) else 2560, 1)
    for name in _CPU_ROW_COUNTS:
        for batch_size in (64, 256):
            recipe = Recipe(
                epochs=1, optimizer="sgd", schedule="cosine", batch_size=batch_size, augment="flip-crop"
            )
            result = {"network": name, "batch_size": batch_size}
            for mode, value in (("eager", "0"), ("replayed", "1")):
                with patch.dict(os.environ, {GRAPHS_VARIABLE: value}):
                    result[f"{mode}_images_per_s"] = len(rows) / _time_training(name, rows, recipe)
            yield result


def compare_fresh_with_sgd(context: BenchmarkContext) -> BenchmarkResults:
    """Two epochs of the fast recipe against two of the default SGD recipe. A CPU takes fewer rows."""
    all_rows, _ = load_cifar10(context, 3 if is_small(context) else 5000, 1)
    for name, cpu_row_count in _CPU_ROW_COUNTS.items():
        rows = all_rows.sample(
            cpu_row_count if select_device().type == "cpu" else len(all_rows), seeds.generator("benchmark")
        )
        sgd_seconds, fresh_seconds = (
            _time_training(name, rows, recipe.fill_defaults("sfx-ce", 128, "scratch", len(rows)))
            for recipe in (Recipe(epochs=2), Recipe(epochs=2, optimizer="muon"))
        )
        yield {
            "network": name,
            "images": len(rows),
            "sgd_s": sgd_seconds,
            "fresh_s": fresh_seconds,
            "ratio": fresh_seconds / sgd_seconds,
        }
