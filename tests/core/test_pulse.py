"""PULSE's gradient, blend and choice of α."""

import pytest
import torch

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.methods.common.alpha_curve import AlphaCurve
from unlearn_core.methods.pulse import Pulse

from .model_fixtures import (
    CLASS_3_REQUEST,
    HEADS,
    MULTI_CLASS_REQUEST,
    copy_weights,
    find_changed_tensors,
    measure_model_accuracy,
)


def test_gradient_matches_closed_form(features):
    """∇_P H = Wᵀ g(p) hᵀ with g_j = −p_j (log p_j + H), and P becomes αP − (1 − α)P_forget."""
    fixture = features("sfx-ce")
    model, forget = fixture.model, fixture.train.divide(CLASS_3_REQUEST).forget
    h, start, w = model.over(forget, model.neck), model.projection.detach(), model.head.weight.detach()
    p = (h @ start.T @ w.T + model.head.bias.detach()).softmax(1)
    g = -p * (p.log() - (p * p.log()).sum(1, keepdim=True))
    forget_projection = start - 0.5 * w.T @ g.T @ h / len(h)
    result = fixture.unlearn(Pulse(optimizer="sgd", momentum=0.0, lr=0.5, alpha=0.7))
    assert (forget_projection - start).abs().max() > 1e-2
    torch.testing.assert_close(
        result.projection.detach(), 0.7 * start - 0.3 * forget_projection, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("head", HEADS)
def test_only_the_projection_changes(features, head):
    fixture = features(head)
    assert find_changed_tensors(
        copy_weights(fixture.model), fixture.unlearn(Pulse(weight_decay=0.1, alpha=0.8))
    ) == {"projection"}


def test_missing_projection_starts_from_identity(network):
    fixture = network("orc-mse").on_features()
    torch.testing.assert_close(
        fixture.unlearn(Pulse(lr=0.0, alpha=0.8)).projection.detach(), 0.6 * torch.eye(128)
    )
    assert fixture.model.projection is None


@pytest.mark.parametrize("masked", [[], [3, 5]])
@pytest.mark.parametrize("head", HEADS)
def test_the_alpha_curve_equals_brute_force(features, head, masked):
    fixture = features(head)
    model, rows = fixture.model.clone(), fixture.validation.rows
    model.masked[masked] = True
    start = model.projection.detach().clone()
    other = start + 0.2 * torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    alphas = torch.linspace(0, 1, 101, dtype=torch.float64)
    counts = (
        AlphaCurve(model, other, DatasetView.from_array(model.over(rows, model.neck), rows.y))
        .count_correct(alphas)
        .tolist()
    )
    expected = []
    for alpha in alphas.tolist():
        model.projection.data = alpha * start - (1 - alpha) * other
        expected.append(round(measure_model_accuracy(model, rows) * len(rows)))
    assert counts == expected and len(set(counts)) > 20


@pytest.mark.parametrize("head", HEADS)
def test_trial_points_match_final_runs(features, head):
    fixture = features(head)
    requested_values = {"epochs": [1, 3], "alpha": [0.6, 0.9, "auto"], "level": [0.0, 0.3]}
    points = fixture.build_trial_context(MULTI_CLASS_REQUEST).run_trial(Pulse(lr=0.01), requested_values)[
        "points"
    ]
    assert len(points) == 8
    for point in points:
        model = fixture.unlearn(Pulse(lr=0.01, **point["options"]), MULTI_CLASS_REQUEST)
        assert point["forget_acc"] == measure_model_accuracy(
            model, fixture.train.divide(MULTI_CLASS_REQUEST).forget
        )
        assert point["val_retain_acc"] == measure_model_accuracy(
            model, fixture.validation.divide(MULTI_CLASS_REQUEST).retain
        )


@pytest.mark.parametrize(
    ("head", "level"),
    [("sfx-ce", 0.0), ("sfx-ce", 0.25), ("msl-mse", 0.0), ("orc-ce", 0.05), ("orc-ce", 0.25)],
)
def test_auto_selects_largest_alpha_at_level(features, head, level):
    fixture = features(head)
    forget = fixture.train.divide(CLASS_3_REQUEST).forget
    result = fixture.run(Pulse(lr=0.02, epochs=5, level=level)).run_to_completion()
    model, notes = result.model, result.notes
    assert 0.5 < notes["alpha"] < 1 and measure_model_accuracy(model, forget) <= level
    larger = torch.linspace(notes["alpha"] + 0.0025, 1, 40).tolist()
    [(_, candidates)] = fixture.run(Pulse(lr=0.02, epochs=5), requested_values={"alpha": larger})
    assert min(candidates.compute_accuracies(forget)) > level


def test_auto_selects_alpha_1_if_none_reaches_level(features):
    """An untrained P_forget only scales P, which a cosine ignores."""
    assert features("cos-ce").run(Pulse(lr=0.0)).run_to_completion().notes["alpha"] == 1


@pytest.mark.parametrize("head", ["sfx-ce", "cos-mse"])
def test_rescaling_changes_no_prediction(features, head):
    fixture = features(head)
    plain, rescaled = (
        fixture.unlearn(Pulse(lr=0.01, alpha=0.7, rescale=rescale)) for rescale in (False, True)
    )
    torch.testing.assert_close(rescaled.projection * 0.4, plain.projection)
    assert (
        rescaled.over(fixture.validation.rows).argmax(1).equal(plain.over(fixture.validation.rows).argmax(1))
    )
