"""Interprets a last layer's outputs: as one softmax, one logit for two classes, or independent sigmoids."""

from collections.abc import Collection
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core.models.classifier import Classifier

TaskType = Literal["single-label", "multi-label"]
_MIN_SOFTMAX_COSINE, _OPPOSITE_COSINE, _MAX_SOFTMAX_BIAS = 0.7, -0.9, 0.1
_MAX_COMPARED_ROWS = 1000
_MIN_LOGIT_MARGIN, _MIN_OUTSCORED_POSITIVE_RATE = 1.5, 0.85
_MULTI_LABEL_THRESHOLDS = ((1.4, 0.15, 5), (3.0, 0.45, 20))
"""Each is the maximum mean of positives per row, and the minimum fraction and count of outscored labels."""


def to_two_classes(layer: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts a `layer` with one logit to one with two scores, whose softmax is that logit's sigmoid."""
    return {name: torch.cat([-values / 2, values / 2]) for name, values in layer.items()}


def to_one_logit(layer: dict[str, Tensor]) -> dict[str, Tensor]:
    """Inverts `to_two_classes`, for any `layer` with two scores."""
    return {name: values[1:] - values[:1] for name, values in layer.items()}


@torch.no_grad()
def is_softmax_trained(model: Classifier) -> bool:
    """Whether a head's rows and biases each sum to about zero, as they do after softmax training with SGD.

    On digits, a row's cosine to minus the sum of the others was 0.86 or more after that, and at most 0.5
    after training with sigmoids. Sigmoids can also give such a sum. But then either the labels exclude each
    other, which makes the biases negative, or they come in pairs, whose rows are opposite.
    """
    is_active = ~model.get_dropped_outputs()
    rows, bias = model.head.weight[is_active], getattr(model.head, "bias", None)
    if len(rows) < 2 or torch.cosine_similarity(rows, rows - rows.sum(0)).median() <= _MIN_SOFTMAX_COSINE:
        return False
    if bias is not None and bias[is_active].mean().abs() > max(_MAX_SOFTMAX_BIAS, rows.shape[1] ** -0.5):
        return False  # the mean of the initial biases cannot be this large
    directions = F.normalize(rows[:_MAX_COMPARED_ROWS])
    return len(rows) == 2 or bool((directions @ directions.T).min() > _OPPOSITE_COSINE)


def find_most_changed_output(
    before: Tensor, after: Tensor, removed_outputs: Collection[int]
) -> tuple[int, float]:
    """Returns the retained output whose binary prediction changed most often, and its change rate.

    Args:
        before: [n, C] one model's scores, each to be read through a sigmoid.
        after: [n, C] another's.
        removed_outputs: The outputs that were meant to change.
    """
    change_rates = ((before > 0) != (after > 0)).double().mean(0)
    change_rates[list(removed_outputs)] = 0
    return int(change_rates.argmax()), float(change_rates.max())


def find_multi_label_evidence(scores: Tensor, labels: Tensor) -> str | None:
    """Returns a description of the evidence that `scores` are independent sigmoid logits, or None.

    A softmax also gives several positive scores, but a clearly lower one is seldom the label. So the evidence
    is few positive outputs per row, and a positive score for a row's label even where another is clearly
    higher. The thresholds were set on small networks that Adam trained with each loss.

    Args:
        scores: [n, C] the model's scores.
        labels: [n] one class that each row is known to have.
    """
    scores = scores.cpu()
    label_scores, (top_scores, second_scores) = (
        scores.gather(1, labels.cpu()[:, None])[:, 0],
        scores.topk(2).values.T,
    )
    if (label_scores[label_scores < top_scores] > 0).double().mean() < _MIN_OUTSCORED_POSITIVE_RATE:
        return None
    outscored_count = int(((label_scores > 0) & (top_scores - label_scores > _MIN_LOGIT_MARGIN)).sum())
    two_positive_count = int(((second_scores > 0) & (top_scores - second_scores > _MIN_LOGIT_MARGIN)).sum())
    mean_positive_count = float((scores > 0).sum() / len(scores))
    if not any(
        mean_positive_count <= max_positives
        and outscored_count >= max(min_fraction * two_positive_count, min_count)
        for max_positives, min_fraction, min_count in _MULTI_LABEL_THRESHOLDS
    ):
        return None
    return (
        f"on {outscored_count:,} of {len(label_scores):,} rows it says yes to their label, and far more "
        "strongly to another"
    )
