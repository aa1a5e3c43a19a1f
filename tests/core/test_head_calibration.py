"""The balance between classes and the temperature with which `fresh` ends."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from unlearn_core import InputError, unlearn
from unlearn_core.data.splits import Request
from unlearn_core.methods import create_method
from unlearn_core.methods.common.head_calibration import BALANCE_CANDIDATES, fit_calibration
from unlearn_core.metrics.calibration import compute_calibration_error, compute_class_recalls
from unlearn_core.pipeline.apply import MethodRun
from unlearn_core.pipeline.request import UnlearningRequest

CLASS_SIZES = torch.tensor([1500, 300, 60, 100])
CENTRES = 2 * torch.eye(4)


def generate_rows(class_sizes, seed):
    labels = torch.arange(4).repeat_interleave(torch.as_tensor(class_sizes))
    return CENTRES[labels] + torch.randn(
        len(labels), 4, generator=torch.Generator().manual_seed(seed)
    ), labels


def build_network(bias=True):
    return nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 4, bias))


@torch.no_grad()
def build_bayes_classifier(balance, scale=1.0):
    model = build_network()
    model[0].load_state_dict({"weight": torch.eye(32, 4), "bias": torch.zeros(32)})
    model[1].load_state_dict(
        {"weight": scale * 2 * torch.eye(4, 32), "bias": scale * (1 - balance) * CLASS_SIZES.log()}
    )
    return model


def forget_last_class(original, validation_sizes=(1500, 300, 60, 40), epochs=1, **options):
    validation = validation_sizes and generate_rows(validation_sizes, 1)
    retain = generate_rows([*CLASS_SIZES[:3], 0], 0)
    return unlearn(
        original, "fresh", retain=retain, classes=[3], validation=validation, epochs=epochs, **options
    )


def measure_recalls(model):
    x, y = generate_rows([2000, 2000, 2000, 0], 2)
    return compute_class_recalls(model(x)[:, :3].argmax(1), y)


def is_bit_identical(first, second):
    return all(tensor.equal(second.state_dict()[name]) for name, tensor in first.state_dict().items())


@pytest.mark.parametrize("balance", [0.0, 1.0])
def test_fresh_follows_the_balance_of_the_original(balance):
    original = build_bayes_classifier(balance)
    expected = measure_recalls(original)
    assert (measure_recalls(forget_last_class(original, epochs=15)) - expected).abs().max() < 0.1
    assert (
        measure_recalls(forget_last_class(original, epochs=15, balance=1 - balance)) - expected
    ).abs().max() > 0.2


def test_original_only_selects_a_fixed_candidate():
    unrelated_original = build_network()
    candidates = [forget_last_class(unrelated_original, balance=balance) for balance in BALANCE_CANDIDATES]
    result = forget_last_class(build_bayes_classifier(0.55, scale=3.0))
    assert sum(is_bit_identical(result, candidate) for candidate in candidates) == 1


def test_validation_rows_of_the_forgotten_class_have_no_effect():
    original = build_bayes_classifier(1.0)
    x, y = generate_rows([600, 120, 12, 40], 1)
    retain = generate_rows([*CLASS_SIZES[:3], 0], 0)
    results = [
        unlearn(original, "fresh", retain=retain, classes=[3], validation=(x[mask], y[mask]))
        for mask in (y < 4, y < 3)
    ]
    assert is_bit_identical(*results)


@pytest.mark.parametrize("bias", [True, False])
def test_temperature_removes_the_underconfidence_of_label_smoothing(bias):
    x, y = generate_rows([6000, 1200, 240, 0], 2)
    errors = []
    for validation_sizes in ((3000, 600, 120, 0), None):
        model = forget_last_class(build_network(bias), validation_sizes, epochs=15, balance=0.0)
        confidences, predicted = model(x).detach().softmax(1).max(1)
        errors.append(compute_calibration_error(confidences, predicted == y))
    assert errors[0] < 0.02 and errors[0] < errors[1] / 1.5


def test_validation_of_another_shape_is_rejected():
    with pytest.raises(InputError) as error:
        unlearn(
            build_network(),
            "fresh",
            retain=generate_rows([5, 5, 5, 0], 0),
            classes=[3],
            validation=(torch.zeros(3, 7), torch.arange(3)),
        )
    assert error.value.code == "invalid_shape"


def test_only_retraining_methods_get_validation_rows_and_none_that_were_deleted(features):
    fixture = features("sfx-ce")
    request = UnlearningRequest.from_split(
        fixture.train, Request("subclasses", (6, 7)), [Request("subclasses", (0, 1))], fixture.validation
    )
    tasks = {
        name: MethodRun(create_method(name, {}), fixture.model, request, 0).task for name in ("fresh", "ftr")
    }
    assert tasks["fresh"].validation.y.unique().tolist() == [1, 2, 4, 5, 6, 7, 8, 9]
    assert tasks["ftr"].validation is None


@given(st.floats(0.3, 3.0))
def test_temperature_recovers_a_known_scale(temperature):
    x, y = generate_rows([1000] * 4, 0)
    calibration = fit_calibration(x @ CENTRES * temperature, y, torch.full((4,), 100), 0.0)
    assert calibration.scale * temperature == pytest.approx(1, abs=0.08)


def test_few_correct_rows_do_not_give_certainty():
    scores = 2 * torch.eye(4)
    calibration = fit_calibration(scores, torch.arange(4), torch.full((4,), 100), 0.0)
    assert (scores * calibration.scale).softmax(1).max() < 0.9
