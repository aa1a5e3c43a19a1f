"""A sweep with Ray Tune, Optuna and MLflow: one trial for each setting, epochs and α included.

It reads `study.json`, `weights.safetensors` and `data.safetensors` from a directory, and prints its trials.
"""

import json
import os
import sys
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file

from benchmarks.stock import loops
from orchestration.execution.ray.local import start_private_ray  # the same Ray as the product's, on loopback
from orchestration.planning.resources.machine import Machine


def run_trial(config: dict, weights: dict, arrays: dict, requests: list[int]) -> None:
    from ray import tune

    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or a collapsed model would slow this side many times over
    forget_accuracies, retain_accuracies = [], []
    for label in requests:
        forget, retain, validation = (
            tuple(torch.from_numpy(arrays[f"{label}/{subset}/{axis}"]) for axis in "xy")
            for subset in ("forget", "retain", "validation")
        )
        model = loops.build_model(weights)
        loops.METHODS[config["method"]](model, forget, retain, config)
        forget_accuracies.append(loops.compute_accuracy(model, forget))
        retain_accuracies.append(loops.compute_accuracy(model, validation))
    forget_acc, retain_acc = fmean(forget_accuracies), fmean(retain_accuracies)
    tune.report(
        {
            "score": retain_acc - 2 * forget_acc,
            "forget_acc": forget_acc,
            "val_retain_acc": retain_acc,
            "worker": os.getpid(),
        }
    )


def main(directory: Path) -> None:
    study = json.loads((directory / "study.json").read_text())
    tensors, weights = load_file(directory / "data.safetensors"), load_file(directory / "weights.safetensors")
    if recipe := study.get("train"):
        # The trials then use the product's weights, so that the two implementations' results can be compared.
        loops.train_head_layers(weights, (tensors.pop("train/x").float(), tensors.pop("train/y")), recipe)
    if "neck.0.weight" in weights:
        tensors.update({name: loops.apply_neck(weights, x) for name, x in tensors.items() if name[-1] == "x"})
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    machine = Machine.detect_local()
    # Tune ends a worker for which no trial is waiting, and by default it lets only one trial wait.
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(2 * int(machine.cpus))
    with start_private_ray(machine):
        from ray import tune
        from ray.air.integrations.mlflow import MLflowLoggerCallback
        from ray.tune.search.optuna import OptunaSearch

        space = {name: getattr(tune, kind)(*values) for name, (kind, *values) in study["space"].items()}
        function = tune.with_parameters(run_trial, weights=weights, arrays=arrays, requests=study["requests"])
        tracking = MLflowLoggerCallback(f"sqlite:///{directory}/mlflow.db", experiment_name="stock")
        results = tune.Tuner(
            tune.with_resources(function, {"cpu": 1, "gpu": int(torch.cuda.is_available())}),
            param_space=space,
            tune_config=tune.TuneConfig(
                search_alg=OptunaSearch(points_to_evaluate=study.get("points"), seed=study.get("seed", 0)),
                metric="score",
                mode="max",
                num_samples=study["trials"],
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=str(directory), callbacks=[tracking], verbose=0),
        ).fit()
    assert not results.errors, results.errors[0]
    names = ("score", "forget_acc", "val_retain_acc", "worker")
    print(
        json.dumps(
            [{**result.config, **{name: result.metrics[name] for name in names}} for result in results]
        )
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
