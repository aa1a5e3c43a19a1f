"""Expected calibration error and balanced accuracy, from one model's predictions on labelled rows."""

import torch
from torch import Tensor

_BIN_COUNT = 15


def compute_calibration_error(confidences: Tensor, is_correct: Tensor) -> float:
    """Returns the expected calibration error over 15 bins of equal width, or NaN if there are no rows.

    Sampling noise alone gives a calibrated model an error of about `1 / sqrt(n)`, so compare models on the
    same rows.

    Args:
        confidences: [n] the probability of each row's predicted class: `scores.softmax(1).amax(1)`.
            A value that is not finite counts as 1.
        is_correct: [n] whether that class is the row's label.
    """
    confidences = confidences.cpu().double().nan_to_num(1.0, 1.0, 1.0)
    bin_indices = (confidences * _BIN_COUNT).long().clamp(max=_BIN_COUNT - 1)
    bin_gaps = torch.zeros(_BIN_COUNT, dtype=torch.float64)
    bin_gaps.index_add_(0, bin_indices, confidences - is_correct.cpu().double())
    return float(bin_gaps.abs().sum() / len(confidences))


def compute_class_recalls(predicted: Tensor, labels: Tensor) -> Tensor:
    """Returns the accuracy on each class that occurs in `labels` [n], in order of class index, on the CPU."""
    predicted, labels = predicted.cpu(), labels.cpu()
    row_counts = labels.bincount()
    return (labels.bincount((predicted == labels).double()) / row_counts)[row_counts > 0]


def compute_balanced_accuracy(predicted: Tensor, labels: Tensor) -> float:
    """Returns the mean of `compute_class_recalls`, or NaN if there are no rows."""
    return float(compute_class_recalls(predicted, labels).mean())
