"""Scenarios and checks that the contract tests of metrics and audits share."""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch

from unlearn_core.audits import AUDITS
from unlearn_core.data.splits import Request, Split
from unlearn_core.metrics.info import Direction, MetricInfo, Unit
from unlearn_core.metrics.registry import METRICS
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.evaluation import describe_metrics

from .model_fixtures import (
    CLASS_3_REQUEST,
    HEADS,
    MULTI_CLASS_REQUEST,
    SAMPLE_REQUEST,
    SUBCLASS_REQUEST,
    ModelFixture,
    build_fast_method,
    copy_weights,
    find_changed_tensors,
)

UNIT_BOUNDS = {
    "rate": (-1, 1),  # a difference of two rates is shown as one
    "seconds": (0, math.inf),
    "count": (0, math.inf),
    "degrees": (0, 180),
    "number": (-math.inf, math.inf),
}


@dataclass(frozen=True)
class ContractScenario:
    """A model under test, its original model and data, and the requests applied to it."""

    model_fixture: ModelFixture
    model: Classifier
    steps: Sequence[Request]

    @property
    def request(self) -> Request:
        return Request.union(self.steps)


def _fill_parameters(model: Classifier, value: float) -> Classifier:
    model = model.clone()
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def _exclude_request(split: Split, request: Request) -> Split:
    return split.select(~split.get_forget_mask(request))


def _build_unchanged_scenario(fixture: ModelFixture, *steps: Request) -> ContractScenario:
    return ContractScenario(fixture, fixture.model.clone(), steps)


def build_scenarios(
    features: Callable[[str], ModelFixture], network: Callable[[str], ModelFixture]
) -> dict[str, ContractScenario]:
    """Returns a scenario for each name in `SCENARIO_NAMES`, built from `features` and `network`."""
    fixture = features("sfx-ce").select_first(200)
    never_validated = replace(fixture, validation=_exclude_request(fixture.validation, CLASS_3_REQUEST))
    return {
        "a class": _build_unchanged_scenario(fixture, CLASS_3_REQUEST),
        "several classes": _build_unchanged_scenario(fixture, MULTI_CLASS_REQUEST),
        "a sub-class": _build_unchanged_scenario(fixture, SUBCLASS_REQUEST),
        "samples": _build_unchanged_scenario(fixture, SAMPLE_REQUEST),
        "harmful rows": _build_unchanged_scenario(fixture, replace(SAMPLE_REQUEST, harmful=True)),
        "one sample": _build_unchanged_scenario(fixture, Request("samples", (5,))),
        "a sequence": _build_unchanged_scenario(fixture, MULTI_CLASS_REQUEST, CLASS_3_REQUEST),
        "no held-out rows of the class": _build_unchanged_scenario(never_validated, CLASS_3_REQUEST),
        "a masked class": ContractScenario(
            fixture, fixture.unlearn(build_fast_method("mask-logits")), [CLASS_3_REQUEST]
        ),
        "a collapsed model": ContractScenario(fixture, _fill_parameters(fixture.model, 0), [CLASS_3_REQUEST]),
        "overflowing outputs": ContractScenario(
            fixture, _fill_parameters(fixture.model, 1e30), [CLASS_3_REQUEST]
        ),
        "diverged weights": ContractScenario(
            fixture, _fill_parameters(fixture.model, math.nan), [CLASS_3_REQUEST]
        ),
        "a whole network": _build_unchanged_scenario(network("sfx-ce").select_first(60), CLASS_3_REQUEST),
        **{
            head: _build_unchanged_scenario(features(head).select_first(200), CLASS_3_REQUEST)
            for head in OTHER_HEADS
        },
    }


OTHER_HEADS = [*(head for head in HEADS if head != "sfx-ce"), "ridge"]
SCENARIO_NAMES = [
    "a class",
    "several classes",
    "a sub-class",
    "samples",
    "harmful rows",
    "one sample",
    "a sequence",
    "no held-out rows of the class",
    "a masked class",
    "a collapsed model",
    "overflowing outputs",
    "diverged weights",
    "a whole network",
    *OTHER_HEADS,
]


def check_declaration(reports: Sequence[MetricInfo]) -> None:
    """Checks the `reports` of a registered metric or audit."""
    name_counts = Counter(
        info.name for component in (*METRICS.values(), *AUDITS.values()) for info in component.reports
    )
    assert reports, "it describes no number"
    for info in reports:
        assert re.fullmatch(r"[a-z][a-z0-9_]*", info.name), f"{info.name!r} cannot be a key in MLflow and CSV"
        assert info.label.strip(), f"{info.name} has no label"
        assert info.unit in get_args(Unit), f"{info.name} has an unknown unit"
        assert info.better in get_args(Direction), f"{info.name} has an unknown direction"
        assert info.name.endswith("_s") == (info.unit == "seconds"), "only names of seconds end in _s"
        assert name_counts[info.name] == 1 and describe_metrics()[info.name] == info, (
            f"{info.name} is described twice"
        )


def check_metric_values(metrics: Mapping[str, float], reports: Sequence[MetricInfo]) -> None:
    units = {info.name: info.unit for info in reports}
    for name, value in metrics.items():
        assert name in units, f"{name} is not described in `reports`"
        assert isinstance(value, int | float), f"{name} is not a plain number"
        assert math.isfinite(value), f"{name} is not finite"
        low, high = UNIT_BOUNDS[units[name]]
        is_whole_if_counted = units[name] != "count" or value == int(value)
        assert low <= value <= high and is_whole_if_counted, f"{name} = {value} does not fit its unit"


def check_all_reports_returned(reports: Sequence[MetricInfo], results: Iterable[Mapping[str, float]]) -> None:
    missing_names = {info.name for info in reports}.difference(*results)
    assert not missing_names, f"{sorted(missing_names)} is described, and never returned"


def round_trip_json(value):
    """Returns `value` after the JSON round trip that a record applies."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise AssertionError(f"a record cannot hold it: {error}") from error


def _get_random_state():
    _, key, position, *_ = np.random.get_state()
    return torch.get_rng_state().tolist(), key.tolist(), position, random.getstate()


def _clone_without_nan(model: Classifier) -> Classifier:
    """Returns a copy in which NaN equals NaN."""
    model = model.clone()
    for tensor in model.state_dict().values():
        tensor.nan_to_num_(12345)
    return model


def assert_pure_call(call: Callable[[], dict], model: Classifier, reports: Sequence[MetricInfo]) -> dict:
    """Runs `call` under two global seeds, asserts equal results and no side effect, and returns one."""
    timing_names = {info.name for info in reports if info.unit == "seconds"}
    before, trainable_count, results = (
        copy_weights(_clone_without_nan(model)),
        len(model.get_trainable_parameters()),
        [],
    )
    for seed in (1, 2):
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        state = _get_random_state()
        results.append(call())
        same_state = _get_random_state() == state
        assert same_state, "it changed the global random state; use unlearn_core.seeds"
        assert not find_changed_tensors(before, _clone_without_nan(model)), (
            "it changed the model; work on model.clone()"
        )
        assert len(model.get_trainable_parameters()) == trainable_count, (
            "it changed the model; work on model.clone()"
        )
    first, second = (
        {name: repr(result[name]) for name in result.keys() - timing_names} for result in results
    )
    assert first == second, "it does not repeat"
    return results[0]
