"""The Art of Forgetting's ResNet-18 table for the softmax head, at its published settings.

To fit in minutes it has one class and one seed, and the two trainings take a tenth of the paper's epochs. The
time of the whole table is projected from these. `sweeps/papers/art-published.yaml` is the table itself.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml  # timm's dependency, where the sweeps' own reader would need more than the core

from benchmarks.cifar import CoreBenchmarkContext, build_classifier, load_cifar10
from benchmarks.timing import BenchmarkResults, time_call
from unlearn_core.data.splits import Request, Split
from unlearn_core.methods import create_method
from unlearn_core.pipeline.trial import TrialContext
from unlearn_core.training.recipes import Recipe, train_model

_SWEEP_PATH, _HEAD = Path(__file__).parents[1] / "sweeps/papers/art-published.yaml", "sfx-ce"
_REQUEST, _EPOCH_DIVISOR = Request("classes", (8,)), 10
_SMOKE_TEST_OPTIONS = {
    "epochs": 2,
    "impair_epochs": 1,
    "noise_size": 2,
    "noise_steps": 1,
    "noise_copies": 1,
    "fisher_samples": 2,
}


def _get_published_options(sweep: dict[str, Any], budget: str, method: str) -> Iterator[tuple[str, Any]]:
    yield from sweep["methods"][method].items()
    for rule in sweep["rules"]:
        heads = rule["when"].get("model.head", _HEAD)
        if rule["when"].get("budget", budget) == budget and _HEAD in (
            [heads] if isinstance(heads, str) else heads
        ):
            for path, value in rule["set"].items():
                if path.startswith(f"methods.{method}."):
                    yield path.rpartition(".")[2], _parse_number(value)


def _parse_number(value: Any) -> Any:
    """PyYAML reads 1e-5 as text."""
    return float(value) if isinstance(value, str) and value[0].isdigit() else value


def measure_art_table(context: CoreBenchmarkContext) -> BenchmarkResults:
    sweep = yaml.safe_load(_SWEEP_PATH.read_text())
    rows, test_rows = load_cifar10(context, *((3, 2) if context.small else ()))
    full_split, test = Split(rows, rows.y, True), Split(test_rows, test_rows.y, False)
    validation_mask = rows.index % 10 == 0
    training, validation = full_split.select(~validation_mask), full_split.select(validation_mask)
    original_options = {name: _parse_number(value) for name, value in sweep["model"]["train"].items()}
    runs_per_cell, models, projected_seconds = 10 * len(sweep["seeds"]), {}, 0.0
    for name, recipe, training_rows, model_count in (
        ("original", original_options, training.rows, len(sweep["seeds"])),
        (
            "retrained",
            {**original_options, **sweep["retrain"]["train"]},
            training.divide(_REQUEST).retain,
            10,
        ),
    ):
        epochs, models[name] = (
            1 if context.small else recipe["epochs"] // _EPOCH_DIVISOR,
            build_classifier("resnet18"),
        )
        short_recipe = Recipe(**{**recipe, "epochs": epochs, "schedule": "cosine"})
        _, seconds = time_call(train_model, models[name], training_rows, short_recipe, seed=0)
        projected_seconds += model_count * seconds * recipe["epochs"] / epochs
        yield {"trained": name, "epochs": epochs, "seconds": seconds}
    is_correct = models["original"].predict(validation.rows) == validation.rows.y
    case = TrialContext(models["original"], training, validation, is_correct, [_REQUEST], seed=0)

    def measure_model(name: str, model: Any) -> dict[str, Any]:
        measurement, seconds = time_call(case.measure_all_metrics, model, 0, test, attacks=False)
        accuracies = {
            metric_name: measurement["metrics"].get(metric_name)
            for metric_name in ("test_retain_acc", "test_forget_acc")
        }
        return {"method": name, **accuracies, "measuring_s": seconds}

    yield from (measure_model(name, model) for name, model in models.items())
    for budget in sweep["budgets"]:
        for name in sweep["methods"]:
            method = create_method(name, dict(_get_published_options(sweep, budget, name)))
            if context.small:
                method = method.model_copy(
                    update={k: v for k, v in _SMOKE_TEST_OPTIONS.items() if hasattr(method, k)}
                )
            (unlearned,), seconds = time_call(list, case.apply_steps(method))
            result = measure_model(name, unlearned.model)
            projected_seconds += runs_per_cell * (seconds + result["measuring_s"])
            yield {"budget": budget, **result, "seconds": seconds}
    yield {
        "runs_a_cell": runs_per_cell,
        "projected_hours_of_the_table_without_audits": projected_seconds / 3600,
    }
