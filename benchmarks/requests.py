"""One model's metrics, and one PULSE request. A network's time does not depend on its being trained."""

from importlib import import_module
from statistics import median

import torch

from benchmarks.cifar import build_classifier, is_small, load_cifar10, to_plain_module
from benchmarks.timing import BenchmarkContext, BenchmarkResults, time_call
from unlearn_core import unlearn
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.splits import Request, Split
from unlearn_core.hardware import select_device
from unlearn_core.models.classifier import predict_classes
from unlearn_core.pipeline.trial import TrialContext


def measure_metrics(context: BenchmarkContext) -> BenchmarkResults:
    """Times the metrics as a final run computes them, relative to one inference pass over the same rows."""
    import_module("sklearn.svm")  # a worker does so only once
    for name, sizes in (("small-cnn", (5000, 1000)), ("resnet18", (100, 20))):
        (rows, test), model = load_cifar10(context, *sizes), build_classifier(name)
        full_split, validation_mask = (
            Split(rows, rows.y, True),
            torch.arange(len(rows), device=rows.device) % 10 == 0,
        )
        train, validation = full_split.select(~validation_mask), full_split.select(validation_mask)
        is_correct = predict_classes(model.over(validation.rows)) == validation.rows.y
        case = TrialContext(model, train, validation, is_correct, [Request("classes", (3,))], seed=0)
        pass_seconds = sum(time_call(model.over, subset)[1] for subset in (rows, test))
        result = {"model": name, "images": len(rows) + len(test), "pass_s": pass_seconds}
        for label, attacks in (("ratio", False), ("ratio_with_attacks_and_spectral_test", True)):
            result[label] = (
                time_call(case.measure_all_metrics, model, 0, Split(test, test.y, False), attacks)[1]
                / pass_seconds
            )
        yield result


def measure_pulse_request(context: BenchmarkContext) -> BenchmarkResults:
    """1,300 CIFAR-10 images, at 224 pixels in the host's memory, on a plain ResNet-18 with 1,000 outputs."""
    rows, _ = load_cifar10(context, 10 if is_small(context) else 1300, 1)
    rows = rows.select(rows.y == 0)
    forget = (
        ImagePreprocessing(size=224).to_inputs(rows.source.index_select(0, rows.index)).cpu(),
        rows.y.cpu(),
    )
    model = to_plain_module(build_classifier("resnet18", size=224, classes=1000))
    unlearn(model, "pulse", forget=(forget[0][:8], forget[1][:8]))
    repeats = 5 if select_device().type == "cuda" else 1
    seconds = median(time_call(unlearn, model, "pulse", forget=forget)[1] for _ in range(repeats))
    yield {"device": select_device().type, "seconds": seconds}
