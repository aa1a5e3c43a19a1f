"""The batched Muon, against timm's and torch's optimisers."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.optim import Muon as TimmMuon

from unlearn_core.training.optimizers import Muon, orthogonalize

MATRIX_SHAPES = [(8, 4, 3, 3), (8, 4, 3, 3), (16, 8, 1, 1), (24, 6), (6, 24), (8, 4, 5)]


def train_on_random_gradients(weights, optimizer):
    """Returns each weight's change after three steps."""
    generator, initial = torch.Generator().manual_seed(1), copy.deepcopy(weights)
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape, generator=generator))
        optimizer.step()
    return [weight - start for weight, start in zip(weights, initial, strict=True)]


def create_weights(shapes, memory_format=torch.contiguous_format):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=generator) for shape in shapes]
    return [weight.to(memory_format=memory_format) if weight.ndim == 4 else weight for weight in weights]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("lr", [0.02, torch.tensor(0.02)])
def test_matrix_updates_match_timm(memory_format, lr):
    weights, reference = create_weights(MATRIX_SHAPES, memory_format), create_weights(MATRIX_SHAPES)
    optimizer = Muon([{"params": weights, "weight_decay": 0.1, "lr": lr}], 0.02, 0.8, 3, torch.float32)
    expected = train_on_random_gradients(
        reference, TimmMuon(reference, 0.02, 0.1, 0.8, nesterov=True, ns_steps=3)
    )
    for change, expected_change in zip(train_on_random_gradients(weights, optimizer), expected, strict=True):
        assert change.dist(expected_change) < 0.08 * expected_change.norm()  # timm computes in bfloat16


@pytest.mark.parametrize(("shape", "use_adam"), [((8,), False), ((8, 1, 3, 3), False), ((8, 8), True)])
def test_other_updates_match_adamw(shape, use_adam):
    weights, reference = create_weights([shape]), create_weights([shape])
    optimizer = Muon([{"params": weights, "use_adam": use_adam}], 0.02, 0.8, 3, torch.float32)
    adamw = torch.optim.AdamW(reference, 0.02, (0.8, 0.95), 1e-7, weight_decay=0)
    torch.testing.assert_close(
        train_on_random_gradients(weights, optimizer), train_on_random_gradients(reference, adamw)
    )


@given(st.integers(4, 12), st.integers(30, 60), st.booleans(), st.floats(1e-3, 1e3))
def test_singular_values_approach_one_at_any_scale(short_side, long_side, is_tall, scale):
    matrices = scale * torch.randn(2, short_side, long_side, generator=torch.Generator().manual_seed(0))
    singular_values = torch.linalg.svdvals(orthogonalize(matrices.mT if is_tall else matrices, 5))
    assert singular_values.min() > 0.9 and singular_values.max() < 1.1


def test_zero_gradient_gives_zero_update():
    assert not orthogonalize(torch.zeros(1, 4, 8), 3).any()
