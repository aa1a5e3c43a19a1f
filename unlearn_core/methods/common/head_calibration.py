"""Sets a softmax head's balance between classes and its temperature, on retained validation rows.

Each is chosen from a fixed grid, as a search chooses an option. The original's predictions only select one of
`BALANCE_CANDIDATES`, so none of its values can reach the result.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.models.classifier import MASKED_SCORE, Classifier
from unlearn_core.models.heads import LinearHead

BALANCE_CANDIDATES = tuple(step / 8 for step in range(13))
"""Multiples of each class's log frequency that are subtracted from its score (logit adjustment).

They go beyond 1, since a short training predicts rare classes less often than their frequency warrants.
"""
_TEMPERATURES = tuple(2 ** (step / 16) for step in range(-40, 33))
_SHORTFALL_WEIGHT = 2
"""The weight of a class that is predicted less often than by the original. At 1, rare classes fell short."""
_MIN_IMBALANCE_RATIO = 1.5
"""If the largest class has fewer than this many times the rows of the smallest, `balance` stays 0."""


class HeadCalibration(NamedTuple):
    """The calibrated scores are `scores * scale + offsets`."""

    scale: float
    offsets: Tensor
    balance: float


def can_calibrate(model: Classifier) -> bool:
    """Whether the scores of `model` are trainable logits of a softmax."""
    return model.head.name.startswith("sfx") and model.head.weight.requires_grad


def is_imbalanced(labels: Tensor) -> bool:
    """Whether the classes of `labels` [n] differ enough in size for the original to select a balance."""
    class_sizes = labels.unique(return_counts=True)[1]
    return bool(class_sizes.max() >= _MIN_IMBALANCE_RATIO * class_sizes.min())


def describe_balance_choice(options: Mapping[str, object], labels: Tensor | None) -> list[str]:
    """Returns a receipt's caveat if the original can have chosen the balance of a method with `options`.

    `labels` are those of the retained training rows, or None if they are not at hand.
    """
    if options.get("balance") != "auto" or (labels is not None and not is_imbalanced(labels)):
        return []
    return [
        "Where the classes differ in size, the input model's predictions chose one of "
        f"{len(BALANCE_CANDIDATES)} fixed balances between them. The option balance=0 rules that out."
    ]


def calibrate_head(
    model: Classifier,
    train_labels: Tensor,
    validation: DatasetView | None,
    balance: float | Classifier,
) -> None:
    """Folds a temperature and a logit adjustment into the head of `model`, which must pass `can_calibrate`.

    Args:
        model: It is changed in place. A head with no trainable bias gets only the temperature.
        train_labels: [n] the labels that it was trained on.
        validation: Rows that it was not trained on. Without them, only a numeric `balance` is applied.
        balance: From 0, which keeps the classes' frequencies as the prior, to 1, which makes it uniform.
            Or the original, whose predictions on `validation` then select one of `BALANCE_CANDIDATES`.
    """
    assert isinstance(model.head, LinearHead)
    class_sizes = train_labels.cpu().bincount(minlength=model.classes)
    has_bias = model.head.bias is not None and model.head.bias.requires_grad
    scores, labels = torch.zeros(0, model.classes), torch.zeros(0, dtype=torch.long)
    if validation is not None:
        validation = validation.select(class_sizes.to(validation.device)[validation.y] > 0)
    if validation:
        scores, labels = model.over(validation).cpu(), validation.y.cpu()
    if not isinstance(balance, Classifier):
        calibration = fit_calibration(scores, labels, class_sizes, balance if has_bias else 0.0)
    elif validation and has_bias and is_imbalanced(train_labels):
        original_scores = balance.over(validation).cpu().masked_fill(class_sizes == 0, -torch.inf)
        calibration = select_calibration(scores, labels, class_sizes, original_scores.argmax(1))
    else:
        calibration = fit_calibration(scores, labels, class_sizes, 0.0)
    model.head.weight.detach().mul_(calibration.scale)
    if has_bias:
        model.head.bias.detach().mul_(calibration.scale).add_(calibration.offsets.to(model.masked.device))


def fit_calibration(scores: Tensor, labels: Tensor, class_sizes: Tensor, balance: float) -> HeadCalibration:
    """Returns the calibration with the given `balance` that fits `scores` [n, C] to `labels` [n]."""
    is_present = class_sizes > 0
    log_sizes = class_sizes.clamp(min=1).log()
    offsets = balance * (log_sizes[is_present].mean() - log_sizes) * is_present
    scores = scores.masked_fill(~is_present, MASKED_SCORE)
    # The adjustment is in units of calibrated logits, and it then changes how confident the model should be.
    first_scale = 1 / _fit_temperature(scores, labels)
    second_scale = 1 / _fit_temperature(scores * first_scale + offsets, labels) if balance else 1.0
    return HeadCalibration(first_scale * second_scale, offsets * second_scale, balance)


def select_calibration(
    scores: Tensor, labels: Tensor, class_sizes: Tensor, original_predictions: Tensor
) -> HeadCalibration:
    """Returns the candidate that predicts each class about as often as `original_predictions` [n] do.

    False positives count too, so a rare class needs few validation rows of its own.
    """

    def compute_hellinger_distance(calibration: HeadCalibration) -> float:
        calibrated = (scores * calibration.scale + calibration.offsets).masked_fill(
            class_sizes == 0, -torch.inf
        )
        counts, original_counts = (
            predictions.bincount(minlength=len(class_sizes))
            for predictions in (calibrated.argmax(1), original_predictions)
        )
        shortfalls = original_counts.sqrt() - counts.sqrt()
        return float(torch.where(shortfalls > 0, _SHORTFALL_WEIGHT * shortfalls, shortfalls).norm())

    candidates = (fit_calibration(scores, labels, class_sizes, balance) for balance in BALANCE_CANDIDATES)
    return min(candidates, key=compute_hellinger_distance)


def _fit_temperature(scores: Tensor, labels: Tensor) -> float:
    """Returns the temperature with the lowest log loss, or 1 if there are no rows or `scores` diverged."""
    if not (len(labels) and scores.isfinite().all()):
        return 1.0
    # One imaginary error, spread over the rows, keeps the optimum finite if all are correct (Platt, 1999).
    runners_up = scores.scatter(1, labels[:, None], -torch.inf).argmax(1)
    target_scores = torch.lerp(
        scores.gather(1, labels[:, None]), scores.gather(1, runners_up[:, None]), 1 / (len(labels) + 2)
    )

    def compute_log_loss(temperature: float) -> float:
        return float(((scores / temperature).logsumexp(1, keepdim=True) - target_scores / temperature).mean())

    return min(_TEMPERATURES, key=compute_log_loss)
