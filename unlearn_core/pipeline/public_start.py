"""Measures whether starting weights that the user calls public have been trained on the user's data."""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.comparison import get_backbone_weights
from unlearn_core.models.lineage import are_related

_MAX_ROW_COUNT, _MIN_ROW_COUNT = 1000, 20
_MAX_Z_SCORE = 4.0
_MAX_ACCURACY_GAIN, _MAX_MARGIN_RATIO = 0.25, 0.75
_RELATIVE_RIDGE_PENALTY = 0.1


def measure_last_layer(start: Classifier, train: DatasetView) -> dict[str, float]:
    """Returns `start_accuracy_gain`: the accuracy of `start`'s own last layer, from 0 at chance to 1.

    It is 0 unless significant. A label beyond that layer's outputs is left out.
    """
    rows = _sample_rows(train.select(train.y < start.classes))
    if len(rows) < _MIN_ROW_COUNT or len(rows.y.unique()) < 2:
        return {}
    predicted = start.over(rows)[:, : int(rows.y.max()) + 1].argmax(1)
    accuracy, chance = float((predicted == rows.y).float().mean()), int(rows.y.bincount().max()) / len(rows)
    is_significant = accuracy - chance > _MAX_Z_SCORE * math.sqrt(chance * (1 - chance) / len(rows))
    return {"start_accuracy_gain": (accuracy - chance) / (1 - chance) if is_significant else 0.0}


def measure_features(
    start: Classifier, train: DatasetView, unseen: DatasetView, original: Classifier | None
) -> dict[str, float]:
    """Scores training rows with a linear probe on `start`'s features, which half of `unseen` fits.

    Args:
        start: Has the stated public weights.
        train: Rows that the original was trained on.
        unseen: Rows that it was not trained on.
        original: The model that is said to have begun from `start`, if that is to be checked too.

    Returns:
        `start_membership_z`, by which training rows fit better than the other half of `unseen`. If the
        weights of `original` are unrelated, also `start_margin_ratio`, the ratio of the two mean margins.
    """
    unseen = _sample_rows(unseen)
    is_fitted = torch.randperm(len(unseen), generator=seeds.generator("public probe")) % 2 == 0
    fitted, held_out = (unseen.select(mask.to(unseen.device)) for mask in (is_fitted, ~is_fitted))
    labels = fitted.y.unique()
    train, held_out = (_sample_rows(rows.select(torch.isin(rows.y, labels))) for rows in (train, held_out))
    if min(len(train), len(held_out)) < _MIN_ROW_COUNT or len(labels) < 2:
        return {}
    margins = _compute_margins(start, fitted, [train, held_out])
    metrics = {"start_membership_z": _compute_membership_z(margins, train.y.cpu(), held_out.y.cpu())}
    if original and not are_related(get_backbone_weights(start), get_backbone_weights(original)):
        (original_margins,) = _compute_margins(original, fitted, [train])
        metrics["start_margin_ratio"] = float(margins[0].mean() / original_margins.mean().clamp(min=1e-6))
    return metrics


def find_contradictions(metrics: Mapping[str, float]) -> Iterator[str]:
    """Yields a reason for each of `metrics` that shows training on the data."""
    subject = "the starting weights that are said to be public"
    if (gain := metrics.get("start_accuracy_gain", 0)) > _MAX_ACCURACY_GAIN:
        yield f"{subject} already classify the training data, {gain:.0%} of the way from chance to perfect"
    if (z_score := metrics.get("start_membership_z", 0)) > _MAX_Z_SCORE:
        yield f"{subject} fit the training rows better than unseen rows (z = {z_score:.1f})"
    if (ratio := metrics.get("start_margin_ratio", 0)) > _MAX_MARGIN_RATIO:
        yield (
            f"{subject} are unrelated to the model's, yet separate its training rows {ratio:.0%} as well, "
            "so they may be another training on the same data"
        )


def _sample_rows(rows: DatasetView) -> DatasetView:
    return rows.sample(_MAX_ROW_COUNT, seeds.generator("public start"))


def _compute_margins(model: Classifier, fitted: DatasetView, scored: list[DatasetView]) -> list[Tensor]:
    """Fits a ridge probe to `fitted`, and returns each scored row's true score less its best other."""
    features, *scored_features = (model.over(rows, model.embed).cpu().double() for rows in (fitted, *scored))
    mean = features.mean(0)
    features = features - mean
    class_count = int(fitted.y.max()) + 1
    kernel = features @ features.T
    kernel.diagonal().add_(_RELATIVE_RIDGE_PENALTY * kernel.trace() / min(features.shape) + 1e-12)
    weight = features.T @ torch.linalg.solve(kernel, F.one_hot(fitted.y.cpu(), class_count).double())
    margins = []
    for values, rows in zip(scored_features, scored, strict=True):
        scores, is_true = (values - mean) @ weight, F.one_hot(rows.y.cpu(), class_count).bool()
        margins.append(scores[is_true] - scores.masked_fill(is_true, -math.inf).amax(1))
    return margins


def _compute_membership_z(margins: list[Tensor], train_labels: Tensor, unseen_labels: Tensor) -> float:
    """Returns the z-score by which unseen rows have more hinge loss than training rows of their class.

    The hinge is at each class's lower quartile of margins, since training acts on the hard rows.
    """
    excess, variance = 0.0, 0.0
    for label in unseen_labels.unique():
        train, unseen = margins[0][train_labels == label], margins[1][unseen_labels == label]
        pooled = torch.cat([train, unseen])
        losses = (pooled.quantile(0.25) - pooled).relu()
        if len(train):
            excess += float((losses[len(train) :] - losses.mean()).sum())
            variance += float(losses.var()) * len(train) * len(unseen) / len(pooled)
    return excess / math.sqrt(variance) if variance else 0.0
