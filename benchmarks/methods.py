"""Every method through `unlearn_core.unlearn`, at its fewest epochs, on two sizes of data."""

import torch

from benchmarks.cifar import build_classifier, load_cifar10
from benchmarks.timing import BenchmarkContext, BenchmarkResults, time_call
from unlearn_core import evaluate, unlearn
from unlearn_core.methods import METHODS, UsesRetain
from unlearn_core.methods.common.noise import UsesNoise
from unlearn_core.training.recipes import Recipe, train_model


def measure_methods(context: BenchmarkContext) -> BenchmarkResults:
    """`passes` is the time on the larger set, in training passes over all of it."""
    model, (rows, test) = build_classifier("small-cnn"), load_cifar10(context, 500, 100)
    train_model(model, rows, Recipe(epochs=1, batch_size=128), seed=0)
    _, pass_seconds = time_call(train_model, model, rows, Recipe(epochs=1, batch_size=128), seed=0)
    x, y, _ = rows.get_batch(torch.arange(len(rows), device=rows.device))
    datasets = {
        f"{len(y) // step}_images_s": {
            "forget": (x[y == 3][::step], y[y == 3][::step]),
            "retain": (x[y != 3][::step], y[y != 3][::step]),
        }
        for step in (10, 1)
    }
    for name, method_class in METHODS.items():
        if method_class.only_head:
            continue
        options = {"epochs": method_class().get_min_epochs()} if "epochs" in method_class.model_fields else {}
        options.update({"retain": 1.0} if issubclass(method_class, UsesRetain) else {})
        options.update({"noise_steps": 2} if issubclass(method_class, UsesNoise) else {})
        seconds = {
            size: time_call(unlearn, model, name, **data, options=options)[1]
            for size, data in datasets.items()
        }
        yield {"method": name, **seconds, "passes": list(seconds.values())[-1] / pass_seconds}
    test_data = test.get_batch(torch.arange(len(test), device=test.device))[:2]
    evaluate(model, **next(iter(datasets.values())), test=test_data)  # a warm-up, for its imports
    yield {
        "function": "evaluate",
        **{size: time_call(evaluate, model, **data, test=test_data)[1] for size, data in datasets.items()},
    }
