"""`potion` and `potion-retrain`, on a backdoor of which only some rows are listed."""

from dataclasses import replace

import pytest
import torch

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split
from unlearn_core.methods import METHODS, create_method
from unlearn_core.models.architecture import Architecture
from unlearn_core.pipeline.construction import get_construction
from unlearn_core.training.recipes import Recipe, train_model

from .model_fixtures import ModelFixture, load_digit_tensors, measure_model_accuracy

TRAIN_ROW_COUNT, POISONED_ROW_COUNT = 1400, 60


def add_trigger(x):
    """Sets three pixels that are blank in every digit."""
    return x.index_fill(1, torch.tensor([0, 32, 39]), 2.0)


@pytest.fixture(scope="module")
def backdoor():
    """A backdoored model, and the indices of its poisoned rows."""
    x, y = load_digit_tensors()
    x, poisoned = x.flatten(1), y.nonzero()[:POISONED_ROW_COUNT, 0]
    x[poisoned], y[poisoned] = add_trigger(x[poisoned]), 0
    train, validation = (
        Split(DatasetView.from_array(x[part], y[part]), y[part], part.start == 0)
        for part in (slice(0, TRAIN_ROW_COUNT), slice(TRAIN_ROW_COUNT, None))
    )
    model = Architecture(backbone=None, width=64, classes=10, neck=64).build(0)
    train_model(model, train.rows, Recipe(epochs=20, lr=5e-3, batch_size=64), 0)
    return ModelFixture(model, train, validation), poisoned


def build_request(rows):
    return Request("samples", tuple(rows.tolist()), harmful=True)


def measure_trigger_success(model, fixture):
    rows = fixture.validation.rows
    triggered = replace(rows, source=add_trigger(rows.source)).select(rows.y != 0)
    return float((model.predict(triggered) == 0).double().mean())


@pytest.mark.parametrize("listed_count", [30, 6])
def test_backdoor_that_fresh_relearns_is_removed(backdoor, listed_count):
    fixture, poisoned = backdoor
    fresh, dampened, retrained = (
        fixture.unlearn(create_method(name, options), build_request(poisoned[:listed_count]))
        for name, options in (("fresh", {"epochs": 15}), ("potion", {}), ("potion-retrain", {"epochs": 15}))
    )
    assert measure_trigger_success(fresh, fixture) > 0.7
    assert measure_trigger_success(dampened, fixture) < 0.45
    assert measure_trigger_success(retrained, fixture) < 0.05
    accuracy = measure_model_accuracy(fixture.model, fixture.validation.rows)
    assert measure_model_accuracy(retrained, fixture.validation.rows) > accuracy - 0.03


def test_lower_rho_dampens_more_weights_and_enlarges_none(backdoor):
    fixture, poisoned = backdoor
    request, changed_counts = build_request(poisoned[:30]), []
    before = torch.nn.utils.parameters_to_vector(fixture.model.parameters())
    for rho in (0.8, 0.1):
        model = fixture.unlearn(create_method("potion", {"rho": rho}), request)
        assert measure_model_accuracy(model, fixture.train.divide(request).forget) <= rho
        after = torch.nn.utils.parameters_to_vector(model.parameters())
        assert (after.abs() <= before.abs()).all()
        changed_counts.append(int((after != before).sum()))
    assert 0 < changed_counts[0] < changed_counts[1] < len(before) / 20


def test_suspects_are_the_unlisted_poisoned_rows(backdoor):
    fixture, poisoned = backdoor
    method = create_method("potion-retrain", {})
    task = fixture.run(method, build_request(poisoned[:6])).task
    suspects = set(task.retain.index[method.find_suspects(task)].tolist())
    assert set(poisoned[6:].tolist()) <= suspects and len(suspects) < POISONED_ROW_COUNT + 10


def test_listing_clean_rows_leaves_their_class_some_rows(backdoor):
    fixture, _ = backdoor
    method = create_method("potion-retrain", {})
    task = fixture.run(method, build_request((fixture.train.rows.y == 5).nonzero()[:10, 0])).task
    is_suspect, is_in_class = method.find_suspects(task), task.retain.y == 5
    assert not is_suspect[~is_in_class].any() and is_suspect.sum() <= 0.76 * is_in_class.sum()


def test_rows_chosen_by_the_original_give_no_guarantee():
    assert get_construction(METHODS["potion-retrain"]) is None
