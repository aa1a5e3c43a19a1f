"""Each method's update against a reference computation on softmax regression's closed-form gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split
from unlearn_core.methods import METHODS
from unlearn_core.methods.common.losses import compute_distillation_loss, randomize_forget_labels
from unlearn_core.methods.common.noise import class_agnostic, error_maximising, error_minimising
from unlearn_core.methods.iu import apply_inverse_fisher
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import LinearHead

from .model_fixtures import (
    CLASS_3_REQUEST,
    MULTI_CLASS_REQUEST,
    SAMPLE_REQUEST,
    SUBCLASS_REQUEST,
    ModelFixture,
    build_fast_method,
)

_generator = torch.Generator().manual_seed(0)
W = torch.randn(3, 4, generator=_generator)
X = torch.randn(12, 4, generator=_generator)
Y = torch.arange(12) % 3
XF, YF, XR, YR = X[Y == 1], Y[Y == 1], X[Y != 1], Y[Y != 1]
LR = 0.3
NOISE_OPTIONS = {"noise_size": 4, "noise_steps": 2, "noise_copies": 1}
CLASS_1_REQUEST = Request("classes", (1,))


def build_linear_fixture(w=W, x=X, y=Y):
    linear = nn.Linear(*reversed(w.shape), bias=False)
    linear.weight.data = w.clone()
    split = Split(DatasetView.from_array(x, y), y, True)
    return ModelFixture(Classifier(nn.Identity(), nn.Identity(), LinearHead("sfx-ce", linear)), split, split)


def build_full_batch_method(name, **options):
    """Returns the method `name` with one epoch of full-batch gradient descent."""
    values = {"epochs": 1, "lr": LR, "optimizer": "sgd", "momentum": 0.0, "batch_size": 999}
    return METHODS[name](
        **{k: v for k, v in {**values, **options}.items() if k in METHODS[name].model_fields}
    )


def compute_unlearned_weight(name, fixture=None, **options):
    return (
        (fixture or build_linear_fixture())
        .unlearn(build_full_batch_method(name, **options), CLASS_1_REQUEST)
        .head.weight.detach()
    )


def compute_gradient(w, x, target):
    """Returns the gradient of mean cross-entropy: (softmax − target)ᵀ x / n."""
    target = F.one_hot(target, len(w)) if target.ndim == 1 else target
    return ((x @ w.T).softmax(1) - target).T @ x / len(x)


def generate_noise(classes=(1,), objective=class_agnostic):
    method = build_full_batch_method("ftn", **NOISE_OPTIONS)
    return method.generate_noise(
        build_linear_fixture().run(method, CLASS_1_REQUEST).task, classes, objective
    ).source


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_ga_ascends_forget_loss():
    assert_close(compute_unlearned_weight("ga"), W + LR * compute_gradient(W, XF, YF))


def test_ftr_descends_the_retain_loss_with_momentum_and_decay():
    first = compute_gradient(W, XR, YR) + 0.1 * W
    w = W - LR * first
    expected = w - LR * (0.9 * first + compute_gradient(w, XR, YR) + 0.1 * w)
    assert_close(compute_unlearned_weight("ftr", epochs=2, momentum=0.9, weight_decay=0.1), expected)


def test_lspr_adds_the_l1_norm():
    assert_close(
        compute_unlearned_weight("lspr", gamma=0.05), W - LR * (compute_gradient(W, XR, YR) + 0.05 * W.sign())
    )


def test_ftn_descends_on_noise_with_the_forgotten_label():
    assert_close(
        compute_unlearned_weight("ftn", **NOISE_OPTIONS), W - LR * compute_gradient(W, generate_noise(), YF)
    )


def test_lspn_adds_the_l1_norm():
    assert_close(
        compute_unlearned_weight("lspn", gamma=0.05, **NOISE_OPTIONS),
        W - LR * (compute_gradient(W, generate_noise(), YF) + 0.05 * W.sign()),
    )


def test_emmn_trains_on_both_kinds_of_noise():
    x = torch.cat([generate_noise([1], error_maximising), generate_noise([0, 2], error_minimising)])
    assert_close(
        compute_unlearned_weight("emmn", **NOISE_OPTIONS),
        W - LR * compute_gradient(W, x, torch.tensor([1, 0, 2]).repeat_interleave(4)),
    )


def test_unsir_impairs_then_repairs_with_fresh_momentum():
    impaired = W - 0.7 * compute_gradient(W, torch.cat([generate_noise(), XR]), torch.cat([YF, YR]))
    result = compute_unlearned_weight("unsir", epochs=2, impair_lr=0.7, momentum=0.9, **NOISE_OPTIONS)
    assert_close(result, impaired - LR * compute_gradient(impaired, XR, YR))


def test_salun_zg_freezes_what_is_salient_on_retain_data():
    saliency = compute_gradient(W, XR, YR).abs()
    is_trainable = saliency < saliency.flatten().topk(3).values[-1]
    step = compute_gradient(W, torch.cat([generate_noise(), XR]), torch.cat([YF, YR]))
    assert_close(
        compute_unlearned_weight("salun-zg", sparsity=0.25, **NOISE_OPTIONS), W - LR * is_trainable * step
    )


@pytest.mark.parametrize(("name", "trained"), [("salun", 2), ("random-labels", 8)])
def test_salun_and_random_labels_train_on_wrong_labels(name, trained):
    """Of two classes, the only wrong label is 0."""
    w, y = W[:2], Y.clamp(max=1)
    saliency = compute_gradient(w, X[y == 1], y[y == 1]).abs()
    is_trainable = saliency >= saliency.flatten().topk(trained).values[-1] - 1e-6
    assert_close(
        compute_unlearned_weight(name, build_linear_fixture(w, X, y), sparsity=0.75),
        w - LR * is_trainable * compute_gradient(w, X, torch.zeros_like(y)),
    )


@pytest.mark.parametrize(
    "deletion_request", [CLASS_3_REQUEST, MULTI_CLASS_REQUEST, SUBCLASS_REQUEST, SAMPLE_REQUEST], ids=str
)
def test_random_labels_exclude_true_and_forgotten_classes(features, deletion_request):
    task = features("sfx-ce").run(build_fast_method("random-labels"), deletion_request).task
    sampled_labels = torch.stack([randomize_forget_labels(task, epoch).y for epoch in range(150)])
    forgotten_classes = set(deletion_request.items) if deletion_request.kind == "classes" else set()
    for labels, true_label in zip(sampled_labels.T, task.forget.y.tolist(), strict=True):
        assert set(labels.tolist()) == set(range(10)) - forgotten_classes - {true_label}


def test_neggrad_plus_weighs_the_two_losses():
    assert_close(
        compute_unlearned_weight("neggrad-plus", beta=0.8),
        W - LR * (0.8 * compute_gradient(W, XR, YR) - 0.2 * compute_gradient(W, XF, YF)),
    )


def test_distillation_loss_matches_manual_value():
    teacher, student = torch.tensor([[0.75, 0.25]]).log(), torch.zeros(1, 2)
    expected = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert float(compute_distillation_loss(student, teacher)) == pytest.approx(expected)
    assert float(compute_distillation_loss(student, 2 * teacher, temperature=2)) == pytest.approx(
        4 * expected
    )


@pytest.mark.parametrize("retain", [1.0, 0])
def test_bad_teacher_distils_random_network_on_forget_set(retain):
    with seeds.seed_global_rng(0, "bad teacher"):
        random_weight = nn.Linear(4, 3, bias=False).weight.detach()
    # The student starts as the original, so retain rows only dilute the first step.
    forget_fraction = len(XF) / len(X) if retain else 1
    w = W - LR * forget_fraction * compute_gradient(W, XF, (XF @ random_weight.T).softmax(1))
    second = forget_fraction * compute_gradient(w, XF, (XF @ random_weight.T).softmax(1)) + (
        1 - forget_fraction
    ) * compute_gradient(w, XR, (XR @ W.T).softmax(1))
    assert_close(compute_unlearned_weight("bad-teacher", retain=retain, epochs=2), w - LR * second)


def test_scrub_alternates_and_then_only_repairs():
    def compute_kl_gradient(w, x):  # the gradient of T² KL at T = 2
        return 2 * compute_gradient(w / 2, x, (x @ W.T / 2).softmax(1))

    def repair(w):
        return w - LR * (compute_gradient(w, XR, YR) + 0.5 * compute_kl_gradient(w, XR))

    w = repair(W + LR * compute_gradient(W, XF, YF))
    w = repair(repair(w + LR * compute_kl_gradient(w, XF)))
    assert_close(
        compute_unlearned_weight("scrub", epochs=3, forget_epochs=2, temperature=2.0, distillation=0.5), w
    )


def test_ssd_dampens_by_the_ratio_of_importances():
    def compute_importance(x, y):
        return torch.stack([compute_gradient(W, x[[row]], y[[row]]) ** 2 for row in range(len(x))]).mean(0)

    ratio = compute_importance(XF, YF) / compute_importance(X, Y)
    is_selected = ratio > 1.2
    assert is_selected.any() and not is_selected.all()
    for dampening in (0.5, 2.0):
        expected = torch.where(is_selected, W * (dampening / ratio).clamp(max=1), W)
        assert_close(compute_unlearned_weight("ssd", alpha=1.2, dampening=dampening, batch_size=1), expected)


def test_ssd_squares_the_batch_gradient_and_not_each_sample():
    ratio = compute_gradient(W, XF, YF) ** 2 / compute_gradient(W, X, Y) ** 2
    assert_close(
        compute_unlearned_weight("ssd", alpha=2.0, dampening=1.0), torch.where(ratio > 2, W / ratio, W)
    )


def test_woodfisher_matches_manual_value():
    vector, gradients = torch.tensor([1.0, 1.0]), torch.tensor([[1.0, 0], [1, 2], [2, 0]])
    # (1, 1) − 3/4 × (1, 0), after which the direction is (3/4, 0); then − (1/2) / (9/2) × (3/4, 0).
    assert_close(apply_inverse_fisher(vector, gradients, 3), torch.tensor([1 / 6, 1]))


def test_iu_steps_along_the_corrected_gradient_difference():
    """With identical retain rows the recurrence is Sherman and Morrison's exact inverse."""
    x, y = torch.cat([XF, XR[:1].repeat(8, 1)]), torch.cat([YF, YR[:1].repeat(8)])
    g = compute_gradient(W, XR[:1], YR[:1]).flatten()
    difference = (compute_gradient(W, XF, YF).flatten() - g) * 4 / 12
    k = torch.linalg.solve(torch.eye(12) + 7 * g.outer(g) / 8, difference).view(3, 4)
    assert_close(compute_unlearned_weight("iu", build_linear_fixture(W, x, y), alpha=2.0), W + 2 * k)
    run = build_linear_fixture(W, x, y).run(
        build_full_batch_method("iu"), CLASS_1_REQUEST, requested_values={"alpha": [5.0, 0.5]}
    )
    for alpha, (_, candidates) in zip([0.5, 5.0], run, strict=True):
        assert candidates.options == [{"alpha": alpha}]
        assert_close(candidates.get_model(0).head.weight.detach(), W + alpha * k)


def test_boundary_shrink_uses_adversarial_labels():
    direction = (((XF @ W.T).softmax(1) - F.one_hot(YF, 3)) @ W).sign()
    perturbed = (XF + 0.2 * (XF.max() - XF.min()) * direction).clamp(XF.min(), XF.max())
    labels = (perturbed @ W.T).argmax(1)
    assert not labels.equal(YF)
    assert_close(
        compute_unlearned_weight("boundary-shrink", epsilon=0.2), W - LR * compute_gradient(W, XF, labels)
    )


def test_boundary_shrink_direction_with_squared_error():
    """The true score of (1, 3) is above its target of 1, so climbing the squared error would raise it."""
    fixture = build_linear_fixture(torch.eye(2), torch.tensor([[1.0, 3.0], [0.0, 1.0]]), torch.tensor([1, 1]))
    fixture.model.head.name, fixture.model.head.squared_error = "msl-mse", True
    x = fixture.train.rows.source
    step = (x - torch.tensor([1.0, 0.0])).T @ x / 2
    assert_close(compute_unlearned_weight("boundary-shrink", fixture, epsilon=0.5), torch.eye(2) - LR * step)


def test_jit_detaches_neighbours(monkeypatch):
    """With every draw along u, the loss's gradient is −(Wu / ‖Wu‖) x̄ᵀ / ‖ξ‖."""
    u = torch.tensor([1.0, -2.0, 0.5, 0.0])
    monkeypatch.setattr(torch, "randn_like", lambda x: u.expand_as(x).clone())
    step = -F.normalize(W @ u, dim=0).outer(XF.mean(0)) / (0.5 * XF.std() * u.norm())
    assert_close(compute_unlearned_weight("jit", sigma=0.5, draws=3), W - LR * step)


def test_mask_logits_changes_only_the_forgotten_scores(features):
    fixture = features("cos-mse")
    before = fixture.model.over(fixture.validation.rows)
    scores = fixture.unlearn(build_fast_method("mask-logits"), MULTI_CLASS_REQUEST).over(
        fixture.validation.rows
    )
    retained_classes = [0, 1, 3, 4, 5, 6, 8]
    assert scores[:, retained_classes].equal(before[:, retained_classes])
    assert set(scores.argmax(1).tolist()) == set(retained_classes)


@pytest.mark.parametrize("head", ["sfx-ce", "msl-mse"])
def test_noise_matches_paper_schedule(features, head):
    fixture, method = features(head), METHODS["ftn"](noise_size=4, noise_steps=21, noise_copies=3)
    retained_classes = torch.tensor([0, 1, 2, 4, 5, 6, 7, 8, 9])
    with seeds.seed_global_rng(0, "noise", 3):
        x = torch.randn(4, 64, requires_grad=True)
        optimizer = torch.optim.Adam([x], lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.1)
        for _ in range(10):
            for step in range(21):
                scores = fixture.model(x)
                if head == "msl-mse":
                    loss = -(scores - 1).square().mean()
                elif step < 19:
                    loss = F.cross_entropy(scores, retained_classes[torch.randint(9, (4,))])
                else:
                    loss = -F.cross_entropy(scores, torch.full((4,), 3))
                (x.grad,) = torch.autograd.grad(loss + 0.1 * x.square().sum(1).mean(), x)
                optimizer.step()
            schedule.step()
    batch = next(method.generate_noise(fixture.run(method).task, [3]).batches())
    torch.testing.assert_close(batch.x, x.detach().repeat(3, 1), atol=1e-3, rtol=0)
    assert batch.y.tolist() == [3] * 12


def test_class_noise_has_label_and_meets_objective(features):
    fixture, method = features("sfx-ce"), METHODS["emmn"](noise_size=8, noise_steps=35, noise_penalty=0.001)
    task = fixture.run(method, MULTI_CLASS_REQUEST).task
    minimising_noise, maximising_noise = (
        method.generate_noise(task, [2, 7], objective) for objective in (error_minimising, error_maximising)
    )
    assert minimising_noise.y.tolist() == maximising_noise.y.tolist() == [2] * 8 + [7] * 8
    assert fixture.model.over(minimising_noise).argmax(1).equal(minimising_noise.y)
    assert fixture.model.over(maximising_noise).softmax(1)[range(16), maximising_noise.y].max() < 0.01
