"""Each metric against a manually computed value or another library."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC
from torch import nn

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import ForgetRetainSplit
from unlearn_core.methods.context import SingleCandidate
from unlearn_core.metrics.membership import compute_entropy_member_rate, compute_svc_nonmember_rate
from unlearn_core.metrics.outputs import ModelOutputs
from unlearn_core.metrics.spectral import IDK, SpectralTest, compute_auc, compute_top_singular_vector
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import LinearHead
from unlearn_core.pipeline.evaluation import compare_measurements, evaluate_model

from .model_fixtures import (
    CLASS_3_REQUEST,
    MULTI_CLASS_REQUEST,
    SAMPLE_REQUEST,
    SUBCLASS_REQUEST,
    build_fast_method,
    measure_model_accuracy,
)


def build_identity_model(classes=3):
    """Returns a model whose features and scores equal its inputs."""
    linear = nn.Linear(classes, classes, bias=False)
    linear.weight.data = torch.eye(classes)
    return Classifier(nn.Identity(), nn.Identity(), LinearHead("sfx-ce", linear))


def build_predicted_rows(labels, predicted):
    """Returns rows that the identity model classifies as `predicted`, with probability 1/2."""
    return DatasetView.from_array(
        torch.eye(3)[torch.tensor(predicted, dtype=torch.long)] * math.log(2),
        torch.tensor(labels, dtype=torch.long),
    )


TRAIN = ForgetRetainSplit(
    build_predicted_rows([2, 2, 2, 2], [2, 0, 0, 1]), build_predicted_rows([0, 0, 0, 1, 1], [0, 0, 0, 1, 2])
)
TEST = ForgetRetainSplit(
    build_predicted_rows([2, 2], [2, 1]), build_predicted_rows([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0])
)


def test_accuracies_and_entropies_match_manual_values():
    train = replace(TRAIN, forget=DatasetView.from_array(TRAIN.forget.source * 2, TRAIN.forget.y))
    result = evaluate_model(build_identity_model(), "classes", train, TEST, attacks=False)
    assert result["metrics"] == pytest.approx(
        {
            "forget_acc": 1 / 4,
            "retain_acc": 4 / 5,
            "test_forget_acc": 1 / 2,
            "test_retain_acc": 4 / 6,
            "test_acc": 5 / 8,
            "forget_entropy": stats.entropy([4, 1, 1]),
            "retain_entropy": 1.5 * math.log(2),
        }
    )
    assert result["class_acc"] == {"0": 3 / 4, "1": 1 / 2}


def test_sample_request_has_no_test_forget_metrics():
    metrics = evaluate_model(
        build_identity_model(), "samples", TRAIN, replace(TEST, forget=build_predicted_rows([], []))
    )["metrics"]
    assert metrics["test_acc"] == metrics["test_retain_acc"]
    assert not [name for name in metrics if name.startswith(("idk", "test_forget", "similar"))]


def test_confused_class_is_retained_and_from_validation():
    assert evaluate_model(build_identity_model(), "classes", TRAIN, TEST)["confused_class"] == 0
    validation = ForgetRetainSplit(build_predicted_rows([2, 2, 2], [2, 2, 1]), TEST.retain)
    test = replace(TEST, forget=build_predicted_rows([2], [0]))
    assert evaluate_model(build_identity_model(), "classes", TRAIN, test, validation)["confused_class"] == 1


def test_confused_class_falls_back_to_likeliest_retained():
    outputs = ModelOutputs.from_model(
        build_identity_model(), DatasetView.from_array(torch.tensor([[0.0, 1, 5]]), torch.tensor([2]))
    )
    assert outputs.find_most_predicted_class(torch.tensor([0, 1])) == 1


def test_subclass_siblings_are_retained_rows_of_same_class():
    train = replace(TRAIN, forget=build_predicted_rows([0], [0]))
    assert (
        evaluate_model(build_identity_model(), "subclasses", train, TEST)["metrics"]["similar_class_acc"]
        == 3 / 4
    )


def build_measurement(forget, retain, test, class_acc=None, confused=None):
    metrics = {"forget_acc": forget, "retain_acc": retain, "test_acc": test}
    return {"metrics": metrics, "class_acc": class_acc or {}, "confused_class": confused}


def test_average_gap_includes_membership_score():
    model, retrained = build_measurement(0.3, 0.9, 0.7), build_measurement(0.1, 1.0, 0.5)
    model["metrics"].update(test_retain_acc=0.8, mia_svc_nonmember_rate=0.5)
    retrained["metrics"].update(test_retain_acc=0.9, mia_svc_nonmember_rate=0.9)
    assert compare_measurements(model, None, [retrained])["average_gap"] == pytest.approx(0.2)


def test_comparisons_match_manual_values():
    model = build_measurement(0.3, 0.9, 0.7, {"0": 0.5, "1": 0.9, "4": 0.7}, confused=0)
    original = build_measurement(1, 1, 0.9, {"0": 0.8, "1": 0.5, "4": 0.8}, confused=4)
    retrained = [build_measurement(0.0, 1.0, 0.6), build_measurement(0.2, 1.0, 0.8)]
    assert compare_measurements(model, original, retrained) == pytest.approx(
        {"worst_class_drop": 0.3, "similar_class_acc": 0.7, "retrain_gap": 0.1, "tow": 0.8 * 0.9}
    )
    assert compare_measurements(model, build_measurement(1, 1, 1, {"0": 0.1, "1": 0.1}), []) == {
        "worst_class_drop": 0
    }
    assert compare_measurements(model, None, []) == {}


def test_entropy_attack_is_class_balanced():
    """Members outnumber the others fifty to one, and the boundary still lies half way."""
    retain, test = torch.full((500,), 0.2), torch.full((10,), 0.8)
    assert compute_entropy_member_rate(retain, test, torch.tensor([0.1, 0.4, 0.45, 0.6])) == 3 / 4


def test_svc_attack_uses_equal_sample_counts():
    retain, test = torch.full((500,), 0.6), torch.full((20,), 0.4)
    assert compute_svc_nonmember_rate(retain, test, torch.tensor([0.35, 0.55, 0.6, 0.7])) == 1 / 4


def test_membership_attacks_match_sklearn():
    generator = torch.Generator().manual_seed(0)

    def sample_rows(labels, margin):
        y = torch.tensor(labels).repeat(60 // len(labels))
        return DatasetView.from_array(torch.randn(60, 3, generator=generator) + margin * torch.eye(3)[y], y)

    train, test = (
        ForgetRetainSplit(sample_rows([2], 2), sample_rows([0, 1], 4)),
        ForgetRetainSplit(sample_rows([2], 0), sample_rows([0, 1], 1.5)),
    )
    metrics = evaluate_model(build_identity_model(), "classes", train, test)["metrics"]

    def compute_entropies(*parts):
        return np.concatenate([stats.entropy(part.source.softmax(1), axis=1) for part in parts])[:, None]

    def compute_confidences(*parts):
        return np.concatenate([part.source.softmax(1)[range(60), part.y] for part in parts])[:, None]

    logistic = LogisticRegression(class_weight="balanced")
    logistic.fit(compute_entropies(train.retain, test.retain, test.forget), [1] * 60 + [0] * 120)
    svc = SVC(C=3, gamma="auto").fit(compute_confidences(train.retain, test.retain), [0] * 60 + [1] * 60)
    expected = [
        logistic.predict(compute_entropies(train.forget)).mean(),
        svc.predict(compute_confidences(train.forget)).mean(),
    ]
    assert [metrics["mia_entropy_member_rate"], metrics["mia_svc_nonmember_rate"]] == pytest.approx(expected)
    assert all(0.1 < value < 0.9 for value in expected)


@pytest.mark.parametrize("count", [3, 40])
def test_class_direction_is_uncentred_top_singular_vector(count):
    features = torch.randn(count, 8, generator=torch.Generator().manual_seed(0)) + 1
    expected = np.linalg.svd(features.double().numpy())[2][0]
    assert abs(compute_top_singular_vector(features).numpy() @ expected) == pytest.approx(1)


def test_auc_matches_sklearn_with_ties():
    values = torch.randint(6, (50,), generator=torch.Generator().manual_seed(0)).double()
    positive, negative = values[:30], values[30:] + 1
    expected = roc_auc_score([1] * 30 + [0] * 20, -torch.cat([positive, negative]))
    assert compute_auc(positive, negative) == pytest.approx(expected)


def build_angled_rows(label, axis, degrees):
    """Returns features at `degrees` from `axis`, towards the third axis."""
    angles = torch.tensor(degrees).double().deg2rad()[:, None]
    x = angles.cos() * torch.eye(3)[axis] + angles.sin() * torch.eye(3)[2]
    return DatasetView.from_array(3 * x.float(), torch.full((len(degrees),), label))


def test_spectral_metrics_match_manual_values():
    train = ForgetRetainSplit(build_angled_rows(2, 0, [90]), build_predicted_rows([0, 1], [0, 1]))
    validation = ForgetRetainSplit(
        build_angled_rows(2, 0, [1]), build_angled_rows(0, 0, [2, 4, 6, 8, 10, 12, 14, 16, 18, 40])
    )
    # The sign of a feature does not matter: 175 degrees is 5.
    test = ForgetRetainSplit(
        build_angled_rows(2, 0, [10, 50, 60, 70, 80]), build_angled_rows(1, 1, [175, 3, 17, 30])
    )
    result = evaluate_model(build_identity_model(), "classes", train, test, validation)
    assert {name: value for name, value in result["metrics"].items() if "idk" in name} == pytest.approx(
        {"idk_auc": 18 / 20, "idk_threshold_deg": 18, "idk_fpr90": 1 / 5, "idk_det_err": (1 / 5 + 1 / 4) / 2}
    )
    assert result["idk_confusion"] == [[1, IDK, 1], [1, 1, 3], [2, IDK, 4], [2, 0, 1]]
    assert [
        name
        for name in evaluate_model(build_identity_model(), "classes", train, test)["metrics"]
        if "idk" in name
    ] == ["idk_auc"]


def test_spectral_predictions_are_class_indices_after_deletion():
    test = SpectralTest(ModelOutputs.from_model(build_identity_model(), build_predicted_rows([2, 1], [2, 1])))
    assert test.compute_angles(
        ModelOutputs.from_model(build_identity_model(), build_predicted_rows([0, 0], [2, 1]))
    )[1].tolist() == [2, 1]


def test_diverged_model_has_only_zero_accuracies():
    model = build_identity_model()
    model.head.weight.data.fill_(torch.nan)
    metrics = evaluate_model(model, "classes", TRAIN, TEST, TEST)["metrics"]
    assert set(metrics.values()) == {0.0} and all(name.endswith("_acc") for name in metrics)
    assert SingleCandidate(model).compute_accuracies(TRAIN.retain) == [0.0]


@pytest.mark.parametrize(
    "deletion_request", [CLASS_3_REQUEST, SUBCLASS_REQUEST, SAMPLE_REQUEST], ids=lambda request: request.kind
)
def test_final_score_equals_search_score_for_any_test_data(features, deletion_request):
    fixture, method = features("sfx-ce"), build_fast_method("random-labels", lr=0.05)
    [point] = fixture.build_trial_context(deletion_request).run_trial(method, {})["points"]
    [model] = (
        step_result.model for step_result in fixture.build_trial_context(deletion_request).apply_steps(method)
    )
    test = replace(
        fixture.validation, rows=fixture.validation.rows.relabel(fixture.validation.rows.y.flip(0))
    )
    assert fixture.build_trial_context(deletion_request).measure_all_metrics(model, 0, test, False)[
        "metrics"
    ]["val_score"] == pytest.approx(point["score"])


def test_sequence_reports_latest_and_cumulative_metrics(features):
    fixture = features("sfx-ce")
    case = fixture.build_trial_context(MULTI_CLASS_REQUEST, CLASS_3_REQUEST)
    first, second = (step_result.model for step_result in case.apply_steps(build_fast_method("mask-logits")))
    assert second.masked.nonzero().flatten().tolist() == [2, 3, 7, 9]
    metrics = case.measure_all_metrics(first, 1, fixture.validation, False)["metrics"]
    for name, split in (("forget", fixture.train), ("test_forget", fixture.validation)):
        latest, earlier = (split.divide(request).forget for request in (CLASS_3_REQUEST, MULTI_CLASS_REQUEST))
        assert metrics[f"latest_{name}_acc"] == measure_model_accuracy(first, latest) > 0.8
        latest_fraction = len(latest) / (len(latest) + len(earlier))
        assert metrics[f"{name}_acc"] == pytest.approx(
            measure_model_accuracy(first, latest) * latest_fraction
        )
