"""The heads' losses against manual values, and the bounds in appendix A of The Art of Forgetting."""

import math

import pytest
import torch

from unlearn_core.models.heads import build_head

CLASS_COUNT = 5


def sample_scores_and_losses(name):
    """Returns scores [n, CLASS_COUNT] over a wide range of scales, and each loss for label 0."""
    torch.manual_seed(0)
    head = build_head(name, 8, CLASS_COUNT).double()
    features = torch.randn(300, 8).double() * torch.logspace(-2, 2, 300)[:, None]
    scores = head(torch.cat([features, head.weight])).detach()
    return scores, torch.stack([head.loss(row[None], torch.tensor([0])) for row in scores])


def is_between(low, values, high):
    return bool(((low - 1e-9 <= values) & (values <= high + 1e-9)).all())


def test_sfx_mse_is_within_bounds():
    scores, losses = sample_scores_and_losses("sfx-mse")
    squared_error = (1 - scores.softmax(1)[:, 0]) ** 2
    assert is_between(squared_error / (CLASS_COUNT - 1), losses, 2 * squared_error / CLASS_COUNT)
    assert losses.max() == pytest.approx(2 / CLASS_COUNT)


def test_sfx_ce_is_unbounded_negative_log_probability():
    scores, losses = sample_scores_and_losses("sfx-ce")
    torch.testing.assert_close(losses, -scores.softmax(1)[:, 0].log())
    assert losses.min() >= 0 and losses.max() > 20


@pytest.mark.parametrize("name", ["cos-mse", "orc-mse"])
def test_cosine_mse_lies_between_zero_and_one(name):
    scores, losses = sample_scores_and_losses(name)
    assert is_between(0, scores, 1) and is_between(0, losses, 1)
    assert losses.min() == pytest.approx(0, abs=1e-9)  # the true class's own prototype


@pytest.mark.parametrize("name", ["cos-ce", "orc-ce"])
def test_cosine_ce_respects_the_margin_bounds(name):
    scores, losses = sample_scores_and_losses(name)
    margin = scores[:, 0] - scores[:, 1:].amax(1)
    assert is_between((-margin).exp().log1p(), losses, ((CLASS_COUNT - 1) * (-margin).exp()).log1p())
    assert is_between(math.log(1 + 1 / math.e), losses, math.log(1 + (CLASS_COUNT - 1) * math.e))


def test_msl_mse_respects_the_box_bounds():
    scores, losses = sample_scores_and_losses("msl-mse")
    box = scores.abs().amax(1)
    assert is_between(
        (1 - box).clamp(min=0) ** 2 / CLASS_COUNT, losses, (1 + 2 * box + CLASS_COUNT * box**2) / CLASS_COUNT
    )


@pytest.mark.parametrize(
    ("name", "log_score", "expected"),
    [
        ("cos-mse", False, (0.4**2 + 0.8**2) / 2),
        ("orc-ce", False, math.log(1 + math.exp(0.2))),
        ("orc-ce", True, -math.log(0.6)),
    ],
)
def test_cosine_heads_match_manual_values(name, log_score, expected):
    head = build_head(name, 2, 2, log_score)
    head.weight.data = torch.tensor([[2.0, 0], [0, 5]])
    scores = head(torch.tensor([[-3.0, 4]])).detach()
    assert scores[0].tolist() == pytest.approx([0.6, 0.8])
    assert float(head.loss(scores, torch.tensor([0]))) == pytest.approx(expected)


def test_orc_prototypes_are_orthonormal_and_not_trainable():
    head = build_head("orc-mse", 8, CLASS_COUNT)
    torch.testing.assert_close(head.weight @ head.weight.T, torch.eye(CLASS_COUNT))
    assert not list(head.parameters())
