"""The time of `unlearn audit` on a hidden class and on a retrained model, as a share of one retraining.

python -m benchmarks.audit_cost CIFAR10_FOLDER --backbone resnet18 --epochs 60
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.cifar import build_classifier, load_cifar10
from benchmarks.hiding import zero_class_output
from benchmarks.timing import BenchmarkContext
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request
from unlearn_core.hardware import get_synchronized_time, select_device
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.auditing import ControlTrainer
from unlearn_core.pipeline.pair_audit import PairAudit
from unlearn_core.training.recipes import Recipe, train_model


def measure_seconds[T](function: Callable[[], T]) -> tuple[T, float]:
    """Returns the result of `function` with its process time on a CPU, or its wall time on a GPU."""
    clock = time.process_time if select_device().type == "cpu" else get_synchronized_time
    start_time = clock()
    return function(), clock() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="CIFAR-10 as an image folder.")
    parser.add_argument("--backbone", default="small-cnn")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--rows", type=int, default=50_000)
    arguments = parser.parse_args()
    context = BenchmarkContext(arguments.images, None, Path(), Path())
    train, unseen = load_cifar10(context, arguments.rows // 10, test_per_class=200)

    def build_model(seed: int) -> Classifier:
        return build_classifier(arguments.backbone, seed=seed)

    def train_new_model(rows: DatasetView, seed: int) -> Classifier:
        model, recipe = build_model(seed), Recipe(epochs=arguments.epochs, augment="flip-crop")
        train_model(model, rows, recipe.fill_defaults("sfx-ce", 128, "scratch", len(rows)), seed)
        return model

    inputs = build_audit_inputs(Request("classes", (2,)), train, unseen, train_new_model(train, 0), True)
    retain = inputs.train.divide(inputs.request).retain
    retrained, retraining_seconds = measure_seconds(partial(train_new_model, retain, 1))
    models = {"hidden": zero_class_output(inputs.original.clone(), inputs), "retrained": retrained}
    for name, model in models.items():
        audit = PairAudit(inputs, ControlTrainer(build_model, trained_epochs=arguments.epochs), {}, print)
        outcome, seconds = measure_seconds(partial(audit.audit_model, model))
        times = {
            "audit_s": seconds,
            "retraining_s": retraining_seconds,
            "share": seconds / retraining_seconds,
        }
        print(json.dumps({"model": name, **times, **outcome.to_dict()}), flush=True)


if __name__ == "__main__":
    main()
