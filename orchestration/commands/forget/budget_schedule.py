"""Expresses one request as a sweep, and selects the approximate methods that can pass for it."""

import math
from typing import Any, NamedTuple

import torch

from orchestration.config.schema import (
    DataConfig,
    ForgetConfig,
    JobResourcesConfig,
    ModelConfig,
    PreloadedForgetConfig,
    ResourcesConfig,
    SearchConfig,
    SweepConfig,
)
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.options import ForgetOptions
from unlearn_core.deletion.retained_data import RetainedData
from unlearn_core.pipeline.verdict import DamageLimits

# Each budget is four times the last, so the failed ones together cost a third of the one that passes.
_EPOCH_BUDGETS = (2, 8, 32)
_TRIAL_COUNT = 8


class MethodSelection(NamedTuple):
    """The cells of a sweep: each method, with its options, under each budget of epochs in turn."""

    methods: dict[str, dict[str, Any]]
    budgets: tuple[int, ...]


DROP_OUTPUT = MethodSelection({"drop-output": {}}, _EPOCH_BUDGETS[:1])


def select_named_method(options: ForgetOptions) -> MethodSelection:
    """Returns the method of --method, or `fresh` without that option."""
    epochs = options.method_options.get("epochs")
    return MethodSelection(
        {options.method or "fresh": options.method_options},
        (math.ceil(epochs),) if epochs else _EPOCH_BUDGETS,
    )


def select_fallback_methods(options: ForgetOptions) -> MethodSelection:
    """Returns the methods to try after `fresh` has failed. They give no guarantee."""
    if not options.harmful:
        return MethodSelection({"scramble": {"damage": "transpose"}}, _EPOCH_BUDGETS[1:2])
    epochs = {"min": 1, "max": _EPOCH_BUDGETS[0]}
    methods: dict[str, dict[str, Any]] = {
        "potion": {},
        "random-labels": {"lr": {"values": [0.003, 0.01, 0.03]}, "epochs": epochs},
        "delete": {"lr": {"values": [0.0003, 0.001, 0.002, 0.004, 0.008, 0.016]}, "epochs": epochs},
    }
    return MethodSelection(methods, _EPOCH_BUDGETS[:1])


def build_request_sweep(
    context: DeletionContext, data: RetainedData, cpu_count: int, selection: MethodSelection
) -> SweepConfig:
    """Returns the sweep of `selection` for the request in `context`, on `data` and `cpu_count` CPUs."""
    options, metadata = context.options, context.model_directory.metadata
    if context.classes:
        request = ForgetConfig(classes=[metadata.classes[label] for label in context.classes])
    else:
        request = PreloadedForgetConfig(
            samples="--ids",
            sample_list=SampleList("--ids", "id", dict.fromkeys(data.forget_ids, 0)),
            harmful=options.harmful,
            check=str(options.harm) if options.harm else None,
        )
    thresholds = context.checks.thresholds
    # Small operations are slower on several threads than on one.
    resources = JobResourcesConfig(cpus=min(cpu_count, torch.get_num_threads()) if metadata.pixels else 1)
    return SweepConfig(
        name="forget",
        data=DataConfig(
            features=data.source.name if data.source.width else None,
            folder=None if data.source.width else data.source.name,
            columns=ColumnNames(**{**metadata.columns, **options.columns}),
            validation=0.5,
        ),
        model=ModelConfig.model_validate(
            {
                "from": str(context.model_directory.source),  # a Python keyword
                "began_from": options.began_from,
                "trained_epochs": options.trained_epochs,
            }
        ),
        forget=[request],
        methods=selection.methods,
        seeds=[options.seed or 0],
        budgets={f"{epochs} epochs": epochs for epochs in selection.budgets},
        search=SearchConfig(objective="residual", trials=_TRIAL_COUNT),
        max_damage=DamageLimits(overall=thresholds.search_drop_limit, each_class=thresholds.class_drop_limit),
        stop_early=True,
        retrain=None,
        resources=ResourcesConfig(train=resources, trial=resources),
    )
