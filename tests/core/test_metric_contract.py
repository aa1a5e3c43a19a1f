"""The contract of every registered metric, and faulty metrics that show that each check can fail."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from unlearn_core.data.splits import Split
from unlearn_core.metrics.base import Measurement, Metric, MetricContext
from unlearn_core.metrics.info import MetricInfo
from unlearn_core.metrics.registry import METRICS
from unlearn_core.pipeline.evaluation import evaluate_model

from . import contracts
from .contracts import SCENARIO_NAMES, ContractScenario
from .model_fixtures import CLASS_3_REQUEST

MISSING_PARTS = ["no test rows", "no retained test rows", "no validation rows", "no attacks"]


@dataclass(frozen=True)
class MetricInputs:
    """All that the pipeline passes to a metric in one scenario."""

    evaluation: MetricContext
    with_attacks: bool
    measurement: Measurement
    original: Measurement


class EvaluationRecorder(Metric):
    needs_finite_outputs = False

    def measure(self, evaluation):
        self.evaluation = evaluation
        return {}


def build_metric_inputs(scenario: ContractScenario, missing: str = "") -> MetricInputs:
    """Returns the inputs for `scenario` without the part `missing`. Validation rows serve as test rows."""
    fixture, request, attacks = scenario.model_fixture, scenario.request, missing != "no attacks"
    test: Split = fixture.validation
    if missing == "no test rows":
        test = test.select(torch.zeros(len(test.rows), dtype=torch.bool))
    elif missing == "no retained test rows":
        test = test.select(test.get_forget_mask(request))

    def measure_model(model):
        if missing == "no validation rows":
            return evaluate_model(model, request.kind, fixture.train.divide(request), test.divide(request))
        return fixture.build_trial_context(*scenario.steps).measure_all_metrics(
            model, len(scenario.steps) - 1, test, attacks
        )

    with patch.dict(METRICS, spy=(spy := EvaluationRecorder())):
        original, measurement = measure_model(fixture.model), measure_model(scenario.model)
    return MetricInputs(
        spy.evaluation, attacks, contracts.round_trip_json(measurement), contracts.round_trip_json(original)
    )


@pytest.fixture(scope="module")
def situations(features, network) -> dict[str, MetricInputs]:
    scenes = contracts.build_scenarios(features, network)
    return {
        **{name: build_metric_inputs(scenario) for name, scenario in scenes.items()},
        **{missing: build_metric_inputs(scenes["a class"], missing) for missing in MISSING_PARTS},
    }


def list_metric_calls(metric: Metric, inputs: MetricInputs) -> list[Callable[[], dict[str, float]]]:
    """Returns each call that the pipeline could make of `metric` with `inputs`."""
    calls = []
    is_finite = all(part.is_finite() for part in inputs.evaluation.outputs.values())
    if (is_finite or not metric.needs_finite_outputs) and (inputs.with_attacks or not metric.is_attack):
        calls.append(partial(metric.measure, inputs.evaluation))
    if type(metric).compare is not Metric.compare:
        for original in (None, inputs.original):
            for retrained in ([], [inputs.original, inputs.measurement]):
                calls.append(partial(metric.compare, inputs.measurement, original, retrained))
    return calls


def check_calls(metric: Metric, inputs: MetricInputs) -> None:
    initial_snapshot = take_snapshot(inputs)
    for call in list_metric_calls(metric, inputs):
        metrics = contracts.assert_pure_call(call, inputs.evaluation.model, metric.reports)
        contracts.check_metric_values(metrics, metric.reports)
    is_unchanged = take_snapshot(inputs) == initial_snapshot
    assert is_unchanged, "it changed what the other metrics are given"


def take_snapshot(inputs: MetricInputs) -> list:
    tensors = (tensor for part in inputs.evaluation.outputs.values() for tensor in vars(part).values())
    return [
        repr(inputs.measurement),
        repr(inputs.original),
        *(tensor.numpy().tobytes() for tensor in tensors),
    ]


@pytest.mark.parametrize("name", METRICS)
def test_reports_are_valid_and_unique(name):
    contracts.check_declaration(METRICS[name].reports)


@pytest.mark.parametrize("situation", [*SCENARIO_NAMES, *MISSING_PARTS])
@pytest.mark.parametrize("name", METRICS)
def test_metrics_are_declared_deterministic_and_pure(situations, name, situation):
    check_calls(METRICS[name], situations[situation])


@pytest.mark.parametrize("name", METRICS)
def test_every_declared_metric_is_returned(situations, name):
    metric = METRICS[name]
    results = (call() for inputs in situations.values() for call in list_metric_calls(metric, inputs))
    contracts.check_all_reports_returned(metric.reports, results)


def test_scenarios_include_non_finite_outputs(situations):
    for name in ("overflowing outputs", "diverged weights"):
        assert not situations[name].evaluation.outputs["forget"].is_finite()


STUB_INFO = MetricInfo("toy", "toy", "rate", "lower")


def build_stub_metric(value=lambda evaluation: 0.5, name="toy", info=STUB_INFO, **attributes) -> Metric:
    """Returns a metric that reports `value(evaluation)` as `name`."""
    members = {
        "reports": (info,),
        "measure": lambda self, evaluation: {name: value(evaluation)},
        **attributes,
    }
    return type("Toy", (Metric,), members)()


def mutate_model(evaluation):
    evaluation.model.head.weight.data.add_(1)
    return 0.5


def mutate_outputs(evaluation):
    evaluation.outputs["forget"].entropy.add_(1)
    return 0.5


def compute_mean_confidence(evaluation):
    return float(evaluation.outputs["forget"].confidence.mean())


_call_counter = itertools.count(1)
FAULTY_METRICS = {
    "an undescribed name": (build_stub_metric(name="other"), "not described"),
    "a tensor": (build_stub_metric(lambda _: torch.tensor(0.5)), "not a plain number"),
    "infinity": (build_stub_metric(lambda _: math.inf), "not finite"),
    "a percentage": (build_stub_metric(lambda _: 50.0), "does not fit its unit"),
    "half a count": (build_stub_metric(info=replace(STUB_INFO, unit="count")), "does not fit its unit"),
    "its own state": (build_stub_metric(lambda _: 1 / next(_call_counter)), "does not repeat"),
    "torch's generator": (build_stub_metric(lambda _: float(torch.rand(()))), "global random state"),
    "NumPy's generator": (build_stub_metric(lambda _: np.random.rand()), "global random state"),
    "Python's generator": (build_stub_metric(lambda _: random.random()), "global random state"),
    "a changed model": (build_stub_metric(mutate_model), "changed the model"),
    "changed outputs": (build_stub_metric(mutate_outputs), "what the other metrics are given"),
    "a broken comparison": (build_stub_metric(compare=lambda *_: {"toy": 2.0}), "does not fit its unit"),
}


@pytest.fixture
def own_inputs(features) -> MetricInputs:
    """Unshared inputs that a faulty metric may mutate."""
    fixture = features("sfx-ce").select_first(100)
    return build_metric_inputs(
        ContractScenario(fixture, fixture.model.clone(), [CLASS_3_REQUEST]), "no attacks"
    )


@pytest.mark.parametrize("fault", FAULTY_METRICS)
def test_faulty_metric_fails_contract(own_inputs, fault):
    metric, message = FAULTY_METRICS[fault]
    with pytest.raises(AssertionError, match=message):
        check_calls(metric, own_inputs)


def test_non_finite_support_is_checked(situations):
    check_calls(build_stub_metric(compute_mean_confidence), situations["diverged weights"])
    with pytest.raises(AssertionError, match="not finite"):
        check_calls(
            build_stub_metric(compute_mean_confidence, needs_finite_outputs=False),
            situations["diverged weights"],
        )


@pytest.mark.parametrize(
    ("part", "situation"),
    [
        ("test_forget", "no test rows"),
        ("test_retain", "no retained test rows"),
        ("val_retain", "no validation rows"),
    ],
)
def test_missing_split_dependency_fails_contract(situations, part, situation):
    metric = build_stub_metric(lambda evaluation: evaluation.outputs[part].compute_accuracy())
    check_calls(metric, situations["a class"])
    with pytest.raises(KeyError, match=part):
        check_calls(metric, situations[situation])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "Toy %"}, "cannot be a key"),
        ({"label": ""}, "no label"),
        ({"unit": "percent"}, "unknown unit"),
        ({"better": "less"}, "unknown direction"),
        ({"unit": "seconds"}, "end in _s"),
        ({"name": "forget_acc"}, "described twice"),
        ({"name": "ulira_auc"}, "described twice"),
        ({"name": "val_score"}, "described twice"),
    ],
)
def test_invalid_metric_info_fails_contract(monkeypatch, change, message):
    monkeypatch.setitem(METRICS, "toy", build_stub_metric(info=replace(STUB_INFO, **change)))
    with pytest.raises(AssertionError, match=message):
        contracts.check_declaration(METRICS["toy"].reports)


def test_unreturned_metric_fails_contract():
    with pytest.raises(AssertionError, match="never returned"):
        contracts.check_all_reports_returned([STUB_INFO], [{}, {"other": 0.5}])
