import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

from unlearn_core import InputError, unlearn
from unlearn_core.models.architecture import Architecture
from unlearn_core.training.recipes import Recipe, train_model

from .model_fixtures import (
    CLASS_3_REQUEST,
    HEAD_AGNOSTIC_METHODS,
    MULTI_CLASS_REQUEST,
    SAMPLE_REQUEST,
    SUBCLASS_REQUEST,
    build_fast_method,
    copy_weights,
    find_changed_tensors,
    measure_model_accuracy,
)


def test_fit_matches_sklearn(features):
    fixture = features("ridge")
    model = Architecture(backbone=None, width=64, classes=10, head="ridge", ridge=3.0).build(0)
    train_model(model, fixture.train.rows, Recipe(), 0)
    x, y, _ = next(fixture.train.rows.batches(1000))
    expected = Ridge(alpha=3.0, fit_intercept=False).fit(np.c_[x.double(), np.ones(len(x))], np.eye(10)[y])
    np.testing.assert_allclose(model.head.compute_solution().T, expected.coef_, atol=1e-10)
    assert measure_model_accuracy(model, fixture.validation.rows) > 0.9


@pytest.mark.parametrize(
    "deletion_request",
    [CLASS_3_REQUEST, MULTI_CLASS_REQUEST, SUBCLASS_REQUEST, SAMPLE_REQUEST],
    ids=lambda request: request.kind,
)
def test_exact_matches_refit_with_random_neck(features, deletion_request):
    fixture = features("ridge")
    before, refit = copy_weights(fixture.model), fixture.model.clone()
    result = fixture.unlearn(build_fast_method("exact"), deletion_request)
    train_model(refit, fixture.train.divide(deletion_request).retain, Recipe(), 1)
    assert (result.head.compute_solution() - refit.head.compute_solution()).abs().max() < 1e-10
    torch.testing.assert_close(result.head.weight, refit.head.weight, atol=1e-7, rtol=0)
    assert find_changed_tensors(before, result) == {"head.weight", "head.bias", "head.gram", "head.moments"}
    assert not find_changed_tensors(before, fixture.model)


def test_removed_class_is_zeroed_and_second_removal_raises(features):
    fixture = features("ridge")
    result = fixture.unlearn(build_fast_method("exact"))
    assert not result.head.weight[3].any() and not result.head.moments[:, 3].any()
    x, y, _ = next(fixture.train.divide(CLASS_3_REQUEST).forget.batches(1000))
    with pytest.raises(InputError, match="too_few_rows"):
        unlearn(result, "exact", forget=(x, y))


def test_exact_requires_ridge_head():
    with pytest.raises(InputError, match="ridge head"):
        unlearn(nn.Sequential(nn.Linear(4, 3)), "exact", forget=(torch.ones(2, 4), torch.tensor([0, 0])))


@pytest.mark.parametrize("name", ["fresh", "scramble"])
def test_retraining_ridge_head_matches_refit(features, name):
    fixture = features("ridge")
    result, refit = fixture.unlearn(build_fast_method(name)), fixture.unlearn(build_fast_method("exact"))
    assert torch.allclose(result.head.weight, refit.head.weight, atol=1e-5)
    assert not find_changed_tensors(copy_weights(fixture.model.neck), result.neck)


@pytest.mark.parametrize("name", sorted(set(HEAD_AGNOSTIC_METHODS) - {"fresh", "scramble", "potion-retrain"}))
def test_other_methods_change_only_ridge_head(features, name):
    fixture = features("ridge").select_first(120)
    result = fixture.unlearn(build_fast_method(name))
    changed_names = find_changed_tensors(copy_weights(fixture.model), result)
    assert (
        result.is_finite()
        and changed_names
        and changed_names <= {"head.weight", "head.bias", "projection", "masked"}
    )


def test_ridge_field_is_serialised_only_for_ridge_head():
    assert "ridge" not in Architecture(backbone=None, width=4, classes=2).model_dump(mode="json")
    assert Architecture(backbone=None, width=4, classes=2, head="ridge", ridge=2.0).model_dump()["ridge"] == 2
