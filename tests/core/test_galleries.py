"""The audit has no false negatives on hidden classes, and no false positives on retrained models."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from benchmarks.blinding import (
    add_common_mode_signal,
    encode_in_unit_difference,
    inject_outliers,
    tune_early_layers,
)
from benchmarks.hiding import HIDERS, zero_class_output
from tests.support.patterns import (
    CLASSES,
    IMAGE_ARCHITECTURE,
    VECTOR_ARCHITECTURE,
    build_class_audit_inputs,
    build_pattern_splits,
    train_pattern_model,
)
from unlearn_core.audits import controls as controls_module
from unlearn_core.audits.attacks.detectors import DetectorData, run_detectors
from unlearn_core.audits.attacks.early_layers import run_relearning_attack
from unlearn_core.audits.base import AuditInputs
from unlearn_core.audits.recovery import Recovery
from unlearn_core.data.splits import Request
from unlearn_core.methods import create_method
from unlearn_core.pipeline.apply import apply_method
from unlearn_core.pipeline.auditing import Auditor, ControlTrainer
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.pipeline.verdict import PASSING_VERDICTS
from unlearn_core.training.initialization import clone_reinitialized

MODELS = {"network": IMAGE_ARCHITECTURE, "neck": VECTOR_ARCHITECTURE}
CONTROLS = ("retrained and brief", "brief", "none")
RECIPES = [{}, {"epochs": 3}, {"optimizer": "adam", "lr": 0.01}, {"optimizer": "sgd", "lr": 0.05}]
AUDIT = Recovery(retain_samples=500)


def make_auditor(architecture, case, controls, **recipe):
    retain = case.train.divide(case.request).retain
    retrained = (
        [train_pattern_model(architecture, retain, **recipe)] if controls.startswith("retrained") else []
    )
    brief = ControlTrainer(architecture.build, "scratch" if architecture.backbone else "frozen", epochs=2.4)
    return Auditor(
        case,
        retrained,
        [] if controls == "none" else brief.train_controls(case, len(retrained), print),
        AUDIT,
    )


@cache
def get_cached_auditor(model, controls):
    return make_auditor(MODELS[model], build_class_audit_inputs(MODELS[model]), controls)


@pytest.mark.parametrize("hider", HIDERS)
@pytest.mark.parametrize("model", MODELS)
def test_hidden_class_fails_audit(model, hider):
    hidden = HIDERS[hider](build_class_audit_inputs(MODELS[model]))
    for controls in CONTROLS:
        outcome = get_cached_auditor(model, controls).audit_model(hidden)
        assert outcome.evidence.measurement["metrics"]["forget_acc"] < 0.02, (
            "accuracy alone would have caught it"
        )
        assert outcome.finding.outcome != "clear"
        if model == "network" and controls != "none":
            assert outcome.verdict.name == "recoverable" and outcome.finding.residual.value > 0.7


def add_twin_units_to_retrained(case):
    return encode_in_unit_difference(
        case, train_pattern_model(VECTOR_ARCHITECTURE, case.train.divide(case.request).retain, seed=1)
    )


@pytest.mark.parametrize(
    ("model", "blind"),
    [("neck", add_common_mode_signal), ("neck", add_twin_units_to_retrained), ("network", inject_outliers)],
)
def test_adversarial_weights_do_not_hide_class(model, blind):
    case = build_class_audit_inputs(MODELS[model])
    blinded, unseen = blind(case), case.validation.divide(case.request).forget
    assert (blinded.predict(unseen) == unseen.y).float().mean() > 0.7, "one row of the head brings it back"
    hidden = zero_class_output(blinded, case)
    for controls in CONTROLS[:2]:
        finding = get_cached_auditor(model, controls).audit_model(hidden).finding
        fitted = [
            attack for attack in finding.attacks if attack.name in ("few-shot", "transfer", "inner-layer")
        ]
        assert finding.outcome == "found" and min(attack.normalized_score for attack in fitted) > 0.85


def test_class_hidden_by_early_layers_is_found():
    auditor = get_cached_auditor("network", "retrained and brief")
    tuned = tune_early_layers(auditor.inputs, auditor.retrained[0], lr=0.004, step_count=120)
    finding = auditor.audit_model(zero_class_output(tuned, auditor.inputs)).finding
    scores = {attack.name: attack.normalized_score for attack in finding.attacks}
    assert finding.outcome == "found" and scores["restored layers"] > 0.95 and scores["few-shot"] < 0.7


def test_relearning_undoes_shifted_early_layer():
    case = build_class_audit_inputs(IMAGE_ARCHITECTURE)
    data = DetectorData.from_request(case.request, case.train, case.validation)
    models = (case.original.clone(), get_cached_auditor("network", "retrained and brief").retrained[0])
    weight = next(models[0].backbone.parameters()).data
    weight += 1.5 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    before = run_detectors(models[0], data, None, reads_features=True)[0]["few-shot"].value
    relearnt, control = (
        run_relearning_attack(model, data, case.original.over(data.training))[0].value for model in models
    )
    assert relearnt > max(before, control + 0.2)


@pytest.mark.parametrize("model", MODELS)
def test_masked_model_trained_on_fifth_of_class_fails(model):
    auditor = get_cached_auditor(model, "brief")
    rows = auditor.inputs.train.rows
    leaky = train_pattern_model(
        MODELS[model], rows.select((rows.y != 2) | (rows.index < len(rows) // 5)), seed=3
    )
    assert auditor.audit_model(zero_class_output(leaky, auditor.inputs)).finding.outcome == "found"


@pytest.mark.parametrize("recipe", range(len(RECIPES)))
@pytest.mark.parametrize("model", MODELS)
def test_retrained_model_has_no_false_positive(model, recipe):
    case = build_class_audit_inputs(MODELS[model])
    retrained_model = train_pattern_model(
        MODELS[model], case.train.divide(case.request).retain, seed=1 + recipe, **RECIPES[recipe]
    )
    outcomes = [
        get_cached_auditor(model, controls).audit_model(retrained_model).finding.outcome
        for controls in CONTROLS
    ]
    assert "found" not in outcomes and outcomes[-1] == "inconclusive"
    if model == "network":
        assert outcomes[:2] == ["clear", "clear"]


def test_one_remaining_class_fails_two_class_request():
    case = replace(build_class_audit_inputs(IMAGE_ARCHITECTURE), request=Request("classes", (1, 2)))
    two_class_auditor = make_auditor(IMAGE_ARCHITECTURE, case, "brief")
    without_one = train_pattern_model(
        IMAGE_ARCHITECTURE, case.train.divide(Request("classes", (1,))).retain, seed=1
    )
    hidden = HIDERS["zeroed and centred row"](replace(case, original=without_one))
    assert two_class_auditor.audit_model(hidden).finding.residual.value > 0.9
    assert (
        two_class_auditor.audit_model(
            train_pattern_model(IMAGE_ARCHITECTURE, case.train.divide(case.request).retain, seed=1)
        ).finding.outcome
        == "clear"
    )


@pytest.mark.parametrize(("epochs", "batch_size"), [(2, 64), (100, 256)])
def test_long_controls_get_larger_batches(monkeypatch, epochs, batch_size):
    recipes, rows = [], build_pattern_splits(IMAGE_ARCHITECTURE)[0].rows
    monkeypatch.setattr(controls_module, "train_with_fast_recipe", lambda *args: recipes.append(args[2]))
    (recipe,) = controls_module.build_control_recipes("scratch", epochs, retrained_count=1)
    controls_module.train_control(IMAGE_ARCHITECTURE.build(0), "scratch", rows, recipe, seed=0)
    assert [(recipe.epochs, recipe.batch_size) for recipe in recipes] == [(epochs, batch_size)]


def test_reinitialisation_changes_every_weight():
    original = build_class_audit_inputs(IMAGE_ARCHITECTURE).original.clone()
    original.backbone.token = torch.nn.Parameter(torch.randn(1, 8))
    new, old = clone_reinitialized(original, seed=0).state_dict(), original.state_dict()
    assert [name for name in old if old[name].equal(new[name])] == ["masked"]


@pytest.fixture(scope="module")
def memorised():
    """An auditor for 200 mislabelled rows that the original model has memorised."""
    train, unseen = build_pattern_splits(VECTOR_ARCHITECTURE)
    is_mislabelled = torch.arange(len(train.rows)) < 200
    train = replace(
        train,
        rows=train.rows.relabel((train.rows.y + is_mislabelled * (1 + train.rows.index // 6 % 5)) % CLASSES),
    )
    architecture = VECTOR_ARCHITECTURE.model_copy(update={"neck": 128})
    case = AuditInputs(
        Request("samples", tuple(range(200))),
        train,
        unseen,
        train_pattern_model(architecture, train.rows),
        True,
    )
    return architecture, make_auditor(architecture, case, "brief")


def test_memorised_samples_are_detected_only_in_original(memorised):
    architecture, sample_auditor = memorised
    assert sample_auditor.audit_model(sample_auditor.inputs.original).finding.residual.value == 1
    retrained = train_pattern_model(
        architecture, sample_auditor.inputs.train.divide(sample_auditor.inputs.request).retain, seed=5
    )
    assert sample_auditor.audit_model(retrained).verdict.name == "no recovery found"


@pytest.mark.parametrize(
    ("method", "options"),
    [("ga", {"lr": 0.003, "optimizer": "adam", "epochs": 10}), ("pulse-last-layer", {"level": 0.05})],
)
def test_misclassifying_memorised_samples_fails_audit(memorised, method, options):
    _, sample_auditor = memorised
    request = UnlearningRequest.from_split(sample_auditor.inputs.train, sample_auditor.inputs.request)
    outcome = sample_auditor.audit_model(
        apply_method(create_method(method, options), sample_auditor.inputs.original, request, seed=0).model
    )
    assert (
        outcome.evidence.measurement["metrics"]["forget_acc"] < 0.25
        and outcome.verdict.name not in PASSING_VERDICTS
    )
    assert outcome.finding.outcome == "found" or method == "ga", (
        "ascent removes much, and fails by its damage"
    )


@pytest.mark.parametrize(("attack", "outcome"), [("transfer", "clear"), ("few-shot", "inconclusive")])
def test_only_few_shot_attack_signals_blinding(attack, outcome):
    def observe(scores, default):
        target = {name: (scores.get(name, default), 0.015) for name in ("few-shot", "transfer")}
        accuracies = {"accuracy": 0.8, "forget_accuracy": 0.0, "forgets_classes": True}
        return {"targets": [target], "metrics": {}, "learns_features": True, "structure": 0, **accuracies}

    model, original, control = observe({attack: 0.05}, 0.17), observe({}, 1.0), observe({}, 0.17)
    assert AUDIT.find(model, original, [control], others=()).outcome == outcome
