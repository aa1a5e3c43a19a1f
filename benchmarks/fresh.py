"""`fresh` and `potion` beside the user's own retraining on CIFAR-10. It prints one JSON line for each model.

    python -m benchmarks.fresh CIFAR10_FOLDER CASE [--requests bird random-500-0] [--seeds 0 1]

`benchmarks.fresh_cases` defines the cases. Defaults were chosen on the requests `ship` and `poisoned-*-9`.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.fresh_cases import BACKDOOR_LABEL, CASES, Experiment, get_device_seconds, shrink_case
from unlearn_core.data.splits import Request
from unlearn_core.methods import create_method
from unlearn_core.metrics.calibration import compute_calibration_error, compute_class_recalls
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.apply import apply_method
from unlearn_core.pipeline.request import UnlearningRequest


def measure_model(experiment: Experiment, model: Classifier, request: Request) -> dict[str, Any]:
    """Measures `model` on the retained test rows, with the forgotten classes' outputs masked."""
    validation, rows = (split.divide(request).retain for split in (experiment.validation, experiment.test))
    if request.kind == "classes":
        model.masked[list(request.items)] = True
    confidences, predicted = model.over(rows).softmax(1).max(1)
    result = {
        "validation_accuracy": float((model.predict(validation) == validation.y).float().mean()),
        "accuracy": float((predicted == rows.y).float().mean()),
        "calibration_error": compute_calibration_error(confidences, predicted == rows.y),
    }
    if experiment.case.poisoned_row_count:
        result["trigger_success"] = float(
            (model.predict(experiment.triggered_test) == BACKDOOR_LABEL).float().mean()
        )
    recalls = compute_class_recalls(predicted, rows.y).round(decimals=3).tolist()
    return {**{name: round(value, 4) for name, value in result.items()}, "class_recalls": recalls}


def compare_methods(
    experiment: Experiment,
    request_names: Sequence[str],
    seeds: Sequence[int],
    methods: Sequence[str],
    retraining_seeds: Sequence[int],
) -> Iterator[dict[str, Any]]:
    """Measures each retraining, and each of `methods`, which have the form `NAME:OPTION=VALUE,...`."""
    case = experiment.case
    # On balanced, clean data `fresh` reads nothing from the original, so none is trained.
    needs_original = case.is_class_weighted or case.poisoned_row_count
    original = experiment.get_reference(None, 0)[0] if needs_original else experiment.build_untrained(0).model
    for request_name in request_names:
        request = experiment.parse_request(request_name)
        if needs_original:
            yield {
                "request": request_name,
                "model": "original",
                **measure_model(experiment, original.clone(), request),
            }
        for seed in retraining_seeds:
            model, seconds = experiment.get_reference(request_name, seed)
            description = {"request": request_name, "model": "retrained", "seed": seed}
            yield {**description, "seconds": round(seconds, 1), **measure_model(experiment, model, request)}
        method_request = replace(
            UnlearningRequest.from_split(experiment.train, request, validation=experiment.validation),
            new_model=experiment.build_untrained,
        )
        for seed, method in product(seeds, methods):
            name, _, assignments = method.partition(":")
            pairs = (assignment.split("=") for assignment in assignments.split(",") if assignment)
            options, start_time = {key: json.loads(value) for key, value in pairs}, get_device_seconds()
            model = apply_method(create_method(name, options), original, method_request, seed).model
            seconds = get_device_seconds() - start_time
            description = {"request": request_name, "model": method, "seed": seed}
            yield {**description, "seconds": round(seconds, 1), **measure_model(experiment, model, request)}


def main() -> None:
    start_time = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fresh", description=__doc__)
    parser.add_argument("cifar10", type=Path, help="CIFAR-10 as an image folder.")
    parser.add_argument("case", choices=CASES)
    parser.add_argument(
        "--requests", nargs="+", default=["bird"], help="Classes, random-COUNT-SEED or poisoned-PERCENT-SEED."
    )
    parser.add_argument("--methods", nargs="+", default=["fresh:epochs=10"], help="NAME:OPTION=VALUE,...")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], help="The seeds of the methods.")
    parser.add_argument(
        "--retraining-seeds", nargs="*", type=int, default=[0], help="With none, nothing is retrained."
    )
    parser.add_argument("--timeout", type=float, help="Start no model after this many seconds.")
    parser.add_argument("--folder", type=Path, default="build/bench", help="Keeps the retrained models.")
    parser.add_argument("--small", action="store_true", help="A few images, to try the code.")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    case = shrink_case(CASES[arguments.case]) if arguments.small else CASES[arguments.case]
    experiment = Experiment(case, arguments.cifar10, arguments.folder, 10 if arguments.small else 1000)
    device_name = torch.cuda.get_device_name() if experiment.device.type == "cuda" else "CPU"
    print(json.dumps({"case": case.name, "device": device_name, "torch": torch.__version__}), flush=True)
    for result in compare_methods(
        experiment, arguments.requests, arguments.seeds, arguments.methods, arguments.retraining_seeds
    ):
        print(json.dumps(result), flush=True)
        if arguments.timeout and time.monotonic() - start_time > arguments.timeout:
            return


if __name__ == "__main__":
    main()
