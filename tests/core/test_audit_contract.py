"""The contract of every registered audit, and faulty audits that show that each check can fail."""

import itertools
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from unlearn_core.audits import AUDITS, Audit, ModelAudit, ShadowAudit
from unlearn_core.audits.base import AuditConditions, AuditInputs
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split
from unlearn_core.metrics.info import FINDING_METRICS, MetricInfo
from unlearn_core.training.initialization import clone_reinitialized

from . import contracts
from .contracts import SCENARIO_NAMES, ContractScenario
from .model_fixtures import CLASS_3_REQUEST


@pytest.fixture(scope="module")
def scenes(features, network) -> dict[str, ContractScenario]:
    return contracts.build_scenarios(features, network)


def strip_inputs(split: Split) -> Split:
    """Returns a split as planning has it, before any input has been read."""
    return replace(split, rows=DatasetView.from_array(torch.empty(len(split.rows), 0), split.rows.y))


def observe_untrained_control(audit: ModelAudit, case: AuditInputs) -> dict:
    return contracts.round_trip_json(audit.observe(clone_reinitialized(case.original, seed=0), case, True))


def run_audit(audit: Audit, scenario: ContractScenario) -> dict[str, float]:
    """Runs `audit` as a sweep does, with the model of `scenario` as every shadow model."""
    train = scenario.model_fixture.train
    if isinstance(audit, ModelAudit):
        if not scenario.model.is_finite():
            return {}
        validation = scenario.model_fixture.validation
        harmful_rows = validation.rows if scenario.request.harmful else None
        case = AuditInputs(
            scenario.request, train, validation, scenario.model_fixture.model.clone(), True, harmful_rows
        )
        observation, original = (
            contracts.round_trip_json(audit.observe(model, case, False))
            for model in (scenario.model, case.original)
        )
        finding = audit.find(observation, original, [observe_untrained_control(audit, case)], ())
        contracts.check_metric_values(finding.to_metrics() if finding else {}, FINDING_METRICS)
        return observation["metrics"]
    assert isinstance(audit, ShadowAudit), "it is neither a ModelAudit nor a ShadowAudit"
    observations = []
    for shadow in range(audit.shadows):
        shadow_split = train.select(~train.get_forget_mask(audit.left_out(strip_inputs(train), shadow)))
        assert len(shadow_split.rows), "a shadow has nothing to train on"
        observations.append(
            contracts.round_trip_json(audit.observe(scenario.model, scenario.request, train, shadow_split))
        )
    return audit.conclude(observations)


def check_audit(audit: Audit, scenario: ContractScenario) -> dict[str, float]:
    metrics = contracts.assert_pure_call(lambda: run_audit(audit, scenario), scenario.model, audit.reports)
    contracts.check_metric_values(metrics, audit.reports)
    return metrics


def check_options(audit_class: type[Audit]) -> None:
    """Checks that `audit_class` needs no options, and gives valid notes and a cost estimate."""
    assert not [name for name, field in audit_class.model_fields.items() if field.is_required()], (
        "it has no default"
    )
    audit = audit_class()
    for flags in itertools.product((False, True), repeat=3):
        notes = audit.get_notes(AuditConditions(*flags))
        assert isinstance(notes, list) and all(isinstance(note, str) for note in notes), "bad notes"
    if isinstance(audit, ModelAudit):
        assert audit.estimate_forward_passes(1000) >= 0, "its estimate of its work is negative"


@pytest.mark.parametrize("name", AUDITS)
def test_reports_are_valid_and_unique(name):
    contracts.check_declaration(AUDITS[name].reports)


@pytest.mark.parametrize("name", AUDITS)
def test_default_options_are_valid(name):
    check_options(AUDITS[name])


@pytest.mark.parametrize("scene", SCENARIO_NAMES)
@pytest.mark.parametrize("name", AUDITS)
def test_metrics_are_declared_deterministic_and_pure(scenes, name, scene):
    check_audit(AUDITS[name](), scenes[scene])


@pytest.mark.parametrize("name", AUDITS)
def test_every_declared_metric_is_returned(scenes, name):
    audit = AUDITS[name](**({"diagnostics": True} if name == "recovery" else {}))
    scenario_names = ("a class", "a sub-class", "samples", "harmful rows", "a sequence", "a whole network")
    contracts.check_all_reports_returned(
        audit.reports, (run_audit(audit, scenes[scenario_name]) for scenario_name in scenario_names)
    )


def test_documented_audit_satisfies_contract(scenes, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "internals.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, namespace := {"__name__": __name__})
    monkeypatch.setitem(AUDITS, "weight-noise", audit_class := namespace["WeightNoise"])
    contracts.check_declaration(audit_class.reports)
    check_options(audit_class)
    metrics = {name: check_audit(audit_class(), scenario) for name, scenario in scenes.items()}
    assert metrics["a class"]["noisy_forget_acc"] > 0.8 and metrics["a masked class"]["noisy_forget_acc"] == 0


class StubModelAudit(ModelAudit):
    reports = (MetricInfo("toy", "toy", "rate", "lower"),)

    def measure(self, model, request, train, validation):
        return {"toy": self.value(model, request, validation)}

    def value(self, model, request, validation):
        return 0.5


class StubShadowAudit(ShadowAudit):
    reports = StubModelAudit.reports
    shadows: int = 2

    def left_out(self, train, shadow):
        return Request("samples", (shadow,))

    def observe(self, model, request, train, seen):
        return {"rows": len(seen.rows)}

    def conclude(self, observations):
        return {"toy": 1 / observations[0]["rows"]}


def create_subclass(base: type[Audit], **members) -> type[Audit]:
    return type("Broken", (base,), {"__module__": __name__, **members})


def invert_mask(self, model, request, validation):
    model.masked.logical_not_()
    return 0.5


def freeze_weights(self, model, request, validation):
    model.requires_grad_(False)
    return 0.5


def compute_mean_confidence(self, model, request, validation):
    return float(model.over(validation.divide(request).forget).softmax(1).amax(1).mean())


def divide_by_held_out_count(self, model, request, validation):
    return 1 / int(validation.get_forget_mask(request).sum())


_call_counter = itertools.count(1)
FAULTY_AUDITS = {
    "an undescribed name": (
        create_subclass(StubModelAudit, measure=lambda *_: {"other": 0.5}),
        "not described",
    ),
    "a percentage": (create_subclass(StubModelAudit, value=lambda *_: 50.0), "does not fit its unit"),
    "its own state": (
        create_subclass(StubModelAudit, value=lambda *_: 1 / next(_call_counter)),
        "does not repeat",
    ),
    "torch's generator": (
        create_subclass(StubModelAudit, value=lambda *_: float(torch.rand(()))),
        "global random state",
    ),
    "a changed mask": (create_subclass(StubModelAudit, value=invert_mask), "changed the model"),
    "frozen weights": (create_subclass(StubModelAudit, value=freeze_weights), "changed the model"),
    "neither kind": (create_subclass(Audit, reports=StubModelAudit.reports), "neither"),
    "a tensor observed": (
        create_subclass(StubShadowAudit, observe=lambda *_: {"rows": torch.ones(1)}),
        "cannot hold",
    ),
    "NaN observed": (create_subclass(StubShadowAudit, observe=lambda *_: {"rows": math.nan}), "cannot hold"),
    "NaN concluded": (create_subclass(StubShadowAudit, conclude=lambda *_: {"toy": math.nan}), "not finite"),
    "all rows left out": (
        create_subclass(StubShadowAudit, left_out=lambda *_: Request("classes", tuple(range(10)))),
        "nothing to train on",
    ),
}


@pytest.mark.parametrize("fault", FAULTY_AUDITS)
def test_faulty_audit_fails_contract(features, fault):
    audit_class, message = FAULTY_AUDITS[fault]
    fixture = features("sfx-ce")
    with pytest.raises(AssertionError, match=message):
        check_audit(audit_class(), ContractScenario(fixture, fixture.model.clone(), [CLASS_3_REQUEST]))


@pytest.mark.parametrize(
    ("value", "scene", "error"),
    [
        (compute_mean_confidence, "overflowing outputs", AssertionError),
        (divide_by_held_out_count, "no held-out rows of the class", ZeroDivisionError),
        (divide_by_held_out_count, "samples", ZeroDivisionError),
    ],
)
def test_edge_case_failure_fails_contract(scenes, value, scene, error):
    audit = create_subclass(StubModelAudit, value=value)()
    assert check_audit(audit, scenes["a class"])
    with pytest.raises(error):
        check_audit(audit, scenes[scene])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"__annotations__": {"steps": int}}, "no default"),
        ({"get_notes": lambda *_: "one note"}, "bad notes"),
        ({"estimate_forward_passes": lambda *_: -1}, "negative"),
    ],
)
def test_invalid_planning_interface_fails_contract(members, message):
    check_options(StubModelAudit)
    with pytest.raises(AssertionError, match=message):
        check_options(create_subclass(StubModelAudit, **members))
