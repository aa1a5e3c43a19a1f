"""Calibration error and balanced accuracy."""

import math

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

from unlearn_core.metrics.calibration import compute_balanced_accuracy, compute_calibration_error


def test_calibration_error_does_not_cancel_across_bins():
    confidences = torch.tensor([0.5, 0.5, 1.0, 1.0])
    assert compute_calibration_error(confidences, torch.tensor([True, True, True, False])) == 0.5
    assert compute_calibration_error(confidences, torch.tensor([True, False, True, True])) == 0


@pytest.mark.parametrize("overconfidence", [0.0, 0.1])
def test_calibration_error_recovers_a_known_gap(overconfidence):
    generator = torch.Generator().manual_seed(0)
    confidences = 0.2 + 0.8 * torch.rand(100_000, generator=generator)
    is_correct = torch.rand(100_000, generator=generator) < confidences - overconfidence
    assert compute_calibration_error(confidences, is_correct) == pytest.approx(overconfidence, abs=0.01)


def test_diverged_model_has_the_maximum_calibration_error():
    assert compute_calibration_error(torch.full((3,), math.nan), torch.zeros(3, dtype=torch.bool)) == 1


def test_balanced_accuracy_matches_scikit_learn_with_absent_classes():
    labels, predicted = torch.tensor([0, 0, 0, 0, 3, 3, 5]), torch.tensor([0, 0, 0, 3, 3, 0, 0])
    assert compute_balanced_accuracy(predicted, labels) == pytest.approx(
        balanced_accuracy_score(labels, predicted)
    )


def test_no_rows_give_nan():
    empty = torch.zeros(0, dtype=torch.long)
    assert math.isnan(compute_calibration_error(empty.float(), empty.bool()))
    assert math.isnan(compute_balanced_accuracy(empty, empty))
