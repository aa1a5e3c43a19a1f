"""No result depends on the size of the last batch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.core.model_fixtures import (
    CLASS_3_REQUEST,
    build_network_fixture,
    load_digit_tensors,
    measure_model_accuracy,
)
from unlearn_core.audits.attacks.relearning import RelearningAttacks
from unlearn_core.data.dataset_view import DatasetView, read_in_chunks, split_into_batches
from unlearn_core.methods import create_method
from unlearn_core.training import trainer
from unlearn_core.training.fast_recipe import FastRecipe, train_with_fast_recipe
from unlearn_core.training.recipes import Recipe, train_model


@pytest.fixture(scope="module")
def model_fixture():
    return build_network_fixture("sfx-ce", *load_digit_tensors())


@given(st.integers(1, 600), st.integers(1, 130))
def test_batches_partition_rows_with_min_half_size(row_count, batch_size):
    batches = split_into_batches(torch.arange(row_count), batch_size)
    sizes = [len(batch) for batch in batches]
    assert torch.cat(batches).tolist() == list(range(row_count))
    assert min(sizes) >= min(row_count, batch_size, max(2, batch_size // 2))
    assert max(sizes) <= max(batch_size, 3) and set(sizes[:-2]) <= {batch_size}


@pytest.mark.parametrize(
    ("row_count", "batch_size", "expected"),
    [
        (256, 128, [128, 128]),
        (258, 128, [128, 65, 65]),
        (192, 128, [128, 64]),
        (5, 2, [2, 3]),
        (4, 3, [2, 2]),
    ],
)
def test_batch_sizes(row_count, batch_size, expected):
    assert [len(batch) for batch in split_into_batches(torch.arange(row_count), batch_size)] == expected


@given(st.integers(0, 300), st.integers(1, 40), st.sampled_from([1, 4000, 100_000]))
def test_chunked_batches_equal_single_batches(row_count, batch_size, width):
    rows = DatasetView.from_array(torch.arange(row_count)[:, None].expand(-1, width), torch.arange(row_count))
    batches = split_into_batches(torch.arange(row_count).flip(0), batch_size)
    for chunked, single in zip(read_in_chunks(rows, batches), rows.iter_batches_at(batches), strict=True):
        assert all(map(torch.equal, chunked, single))


def measure_accuracy_drop(fixture, extra_row_count):
    """Returns the mean accuracy that some rows beyond five full batches cost a fine-tuning."""
    recipe, accuracies = Recipe(epochs=3, optimizer="sgd", lr=0.03, batch_size=64), []
    for row_count in (320, 320 + extra_row_count):
        models = [fixture.model.clone() for _ in range(4)]
        for seed, model in enumerate(models):
            train_model(model, fixture.train.rows.select(slice(row_count)), recipe, seed)
        accuracies.append(
            sum(measure_model_accuracy(model, fixture.validation.rows) for model in models) / len(models)
        )
    return accuracies[0] - accuracies[1]


def test_two_extra_rows_do_not_damage_the_model(model_fixture, monkeypatch):
    assert measure_accuracy_drop(model_fixture, 2) < 0.02
    monkeypatch.setattr(trainer, "split_into_batches", torch.split)
    assert measure_accuracy_drop(model_fixture, 2) > 0.04, "control: a last batch of two rows"


BATCHED_WORK = {
    "fraction of an epoch": lambda model_fixture: train_with_fast_recipe(
        model_fixture.model,
        model_fixture.train.rows,
        FastRecipe(epochs=1.001, lr=0.01, backbone_lr=0.01),
        seed=0,
    ),
    "batch-norm refresh": lambda model_fixture: (
        RelearningAttacks(
            model_fixture.model, CLASS_3_REQUEST, model_fixture.train, 130, 10
        ).recalibrated_model
    ),
    "ssd": lambda model_fixture: model_fixture.select_first(322).unlearn(create_method("ssd", {})),
}


@pytest.mark.parametrize("name", BATCHED_WORK)
def test_batch_statistics_use_at_least_16_rows(model_fixture, monkeypatch, name):
    model_fixture, sizes = (
        type(model_fixture)(model_fixture.model.clone(), model_fixture.train, model_fixture.validation),
        [],
    )
    model_fixture.model.backbone.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    monkeypatch.setattr("unlearn_core.models.inference.measure_row_bytes", lambda *_: 1)  # it runs two rows
    BATCHED_WORK[name](model_fixture)
    assert len(sizes) > 1 and min(sizes) >= 16
