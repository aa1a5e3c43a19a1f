"""The rules of `fresh`, `scramble`, `drop-output` and `delete`, and of the fast recipe."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from unlearn_core import InputError, unlearn
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.methods import METHODS
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.fast_recipe import build_fast_recipe, train_with_fast_recipe

from .model_fixtures import (
    CLASS_3_REQUEST,
    HEADS,
    MULTI_CLASS_REQUEST,
    build_fast_method,
    copy_weights,
    find_changed_tensors,
    measure_model_accuracy,
)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", ["fresh", "scramble"])
def test_every_head_relearns_retained_classes(features, name, head):
    fixture = features(head)
    result, unseen = fixture.unlearn(METHODS[name](epochs=8)), fixture.validation.divide(CLASS_3_REQUEST)
    assert (
        measure_model_accuracy(result, unseen.retain) > 0.8
        and measure_model_accuracy(result, unseen.forget) == 0
    )


def test_fresh_model_scores_sum_to_zero(features):
    fixture = features("sfx-ce")
    result = fixture.unlearn(build_fast_method("fresh"))
    assert result.over(fixture.validation.rows)[:, ~result.masked].sum(1).abs().max() < 1e-4


def test_fresh_is_independent_of_original_weights(network):
    fixture, method = network("sfx-ce").select_first(100), build_fast_method("fresh")
    other = copy.deepcopy(fixture)
    for values in other.model.state_dict().values():
        values.copy_(values.flip(0) if values.ndim else values + 1)
    assert not find_changed_tensors(copy_weights(fixture.unlearn(method)), other.unlearn(method))
    assert find_changed_tensors(
        copy_weights(fixture.unlearn(build_fast_method("scramble"))),
        other.unlearn(build_fast_method("scramble")),
    )


def apply_damage(fixture, **options):
    """Returns a network's kernels, before and after the damage, each of unit length."""
    method = build_fast_method("scramble", **options)
    task = fixture.run(method).task
    method.damage_weights(task)
    kernels = [
        [layer.weight.detach() for layer in model.modules() if isinstance(layer, nn.Conv2d)]
        for model in (fixture.model, task.model)
    ]
    return [[kernel / kernel.norm() for kernel in model_kernels] for model_kernels in kernels]


def find_rescaled_weights(before, after):
    """Marks the weights that have only been rescaled."""
    ratio = after / before
    return torch.isclose(ratio, ratio.median(), rtol=1e-4)


def test_damage_modes_match_definitions(network):
    fixture = network("sfx-ce").select_first(100)
    before, after = apply_damage(fixture, damage="transpose")
    assert all(
        torch.allclose(old.transpose(2, 3), new, atol=1e-6) for old, new in zip(before, after, strict=True)
    )

    before, after = apply_damage(fixture, damage="last", share=0.5)
    assert [torch.allclose(*pair, atol=1e-6) for pair in zip(before, after, strict=True)] == 2 * [
        True
    ] + 2 * [False]

    before, after = (kernels[2] for kernels in apply_damage(fixture, damage="noise", share=0.75))
    assert float((before * after).sum()) == pytest.approx(0.5, abs=0.03)

    before, after = (kernels[2] for kernels in apply_damage(fixture, damage="smallest", share=0.3))
    assert find_rescaled_weights(before, after)[before.abs() > before.abs().quantile(0.301)].all()
    assert float(find_rescaled_weights(before, after).double().mean()) == pytest.approx(0.7, abs=0.01)


def test_gradient_damage_reinitialises_smallest_gradients(network):
    fixture = network("sfx-ce").select_first(200)
    parts = fixture.train.divide(CLASS_3_REQUEST)
    is_retain_subset = (~fixture.train.get_forget_mask(CLASS_3_REQUEST)).cumsum(0) <= len(parts.forget)
    fixture = replace(
        fixture, train=fixture.train.select(is_retain_subset | fixture.train.get_forget_mask(CLASS_3_REQUEST))
    )
    parts, model = fixture.train.divide(CLASS_3_REQUEST), fixture.model.clone().eval()
    retain, forget = (next(rows.batches(500)) for rows in (parts.retain, parts.forget))
    (model.loss(retain.x, retain.y) - model.loss(forget.x, forget.y)).backward()
    magnitude = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)][1].weight.grad.abs()

    is_rescaled = find_rescaled_weights(
        *(kernels[1] for kernels in apply_damage(fixture, damage="gradient", share=0.3))
    )
    assert (
        is_rescaled[magnitude > magnitude.quantile(0.31)].all()
        and is_rescaled[magnitude < magnitude.quantile(0.29)].double().mean() < 0.01
    )


@pytest.mark.parametrize("head", HEADS)
def test_drop_output_matches_masked_original(features, head):
    fixture = features(head)
    expected = fixture.model.over(fixture.validation.rows).index_fill(
        1, torch.tensor(MULTI_CLASS_REQUEST.items), -torch.inf
    )
    actual = fixture.unlearn(build_fast_method("drop-output"), MULTI_CLASS_REQUEST).over(
        fixture.validation.rows
    )
    assert torch.allclose(actual.softmax(1), expected.softmax(1), atol=1e-5)


def test_delete_predicts_original_second_class(features):
    fixture = features("sfx-ce")
    rows = fixture.train.divide(CLASS_3_REQUEST).forget
    second_class = fixture.model.over(rows).index_fill(1, torch.tensor([3]), -torch.inf).argmax(1)
    result = fixture.unlearn(build_fast_method("delete", epochs=40, lr=3e-3, optimizer="adam"))
    assert (result.predict(rows) == second_class).double().mean() > 0.85


def test_class_missing_from_retain_is_rejected():
    x, y = torch.randn(30, 4), torch.arange(30) % 3
    with pytest.raises(InputError, match="no rows of 3"):
        unlearn(nn.Sequential(nn.Linear(4, 5)), "fresh", retain=(x, y), classes=[4])


@pytest.mark.parametrize("label_is_a_side", [False, True])
def test_mirroring_requires_flip_invariant_labels(network, label_is_a_side):
    generator, y = torch.Generator().manual_seed(0), torch.arange(2000) % 2
    images = torch.randint(100, (2000, 8, 8, 3), generator=generator, dtype=torch.uint8)
    for label, half in enumerate((slice(4), slice(4, 8))):
        bright = (slice(None), half) if label_is_a_side else (half, slice(None))
        images[(y == label, *bright)] += 100
    rows, model, checkpointer = (
        DatasetView.from_array(images, y, ImagePreprocessing(size=8)),
        network("sfx-ce").model.clone(),
        TrainingCheckpointer(),
    )
    train_with_fast_recipe(
        model, rows, build_fast_recipe(model, "scratch", rows, epochs=1.3), 0, checkpointer
    )
    assert checkpointer.notes["mirror"] is not label_is_a_side and measure_model_accuracy(model, rows) > 0.98
