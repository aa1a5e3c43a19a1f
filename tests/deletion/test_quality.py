"""The receipt's comparison with earlier versions, and the limits on a loss of accuracy."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from unlearn_core.deletion.checks import AcceptanceThresholds, PredictionComparison, RequestChecks
from unlearn_core.model_directory.quality import VersionQuality
from unlearn_core.model_directory.receipt import Receipt

from .folders import compute_scores

CLASS_NAMES = ["common", "rare", "other"]
CLASS_SIZES = torch.tensor([2000, 200, 1000])


def check_accuracies(before, after, earlier_qualities=(), **thresholds):
    """Returns the receipt for predictions with these accuracies on each class."""
    labels, predictions = torch.arange(3).repeat_interleave(CLASS_SIZES), []
    ranks = torch.cat([torch.arange(size) / size for size in CLASS_SIZES]) + 1e-4
    for accuracies in (before, after):
        predictions.append(torch.where(ranks < torch.tensor(accuracies)[labels], labels, (labels + 1) % 3))
    receipt = Receipt("forget")
    checks = RequestChecks(CLASS_NAMES, AcceptanceThresholds(**thresholds), receipt, earlier_qualities)
    checks.check_accuracy_drop(PredictionComparison(labels, *predictions), "--check")
    return receipt


def test_overall_and_class_limits_are_separate():
    rare_loss, overall_loss = ([0.9, 0.55, 0.9], [0.9, 0.15, 0.9]), ([0.9] * 3, [0.84] * 3)
    (problem,) = check_accuracies(*rare_loss).problems
    assert all(text in problem for text in ("rare", "55.00% before, 15.00% now", "--max-class-drop 0.41"))
    assert not check_accuracies(*rare_loss, max_class_drop=0.41).problems
    assert check_accuracies(*rare_loss, max_class_drop=0.41, max_drop=0.02).problems
    assert check_accuracies(*rare_loss, max_class_drop=0.2, max_drop=0.5).problems
    assert not check_accuracies(*rare_loss, max_drop=0.5).problems, "it is the default of both"
    assert not check_accuracies(*overall_loss).problems
    assert "--max-drop 0.05" in check_accuracies(*overall_loss, max_drop=0.05, max_class_drop=0.5).problems[0]


@pytest.mark.parametrize(("first_accuracy", "should_warn"), [(0.6, True), (0.27, False)])
def test_losses_that_add_up_are_reported(first_accuracy, should_warn):
    first = VersionQuality(0, 0, 0.02, {"common": 0.9, "rare": first_accuracy, "other": 0.9, "deleted": 0.1})
    receipt = check_accuracies([0.9, 0.28, 0.9], [0.9, 0.2, 0.9], [first])
    assert not receipt.problems and bool(receipt.notes) == should_warn
    assert not should_warn or "rare from 60.0% to 20.0%" in receipt.notes[0]
    assert receipt.quality.first.accuracy == pytest.approx((2700 + 200 * first_accuracy) / 3200)
    assert receipt.quality.now.balanced_accuracy == pytest.approx(2 / 3)
    assert receipt.quality.format_table()[4].split()[0] == "rare", "the largest loss is first"


def test_receipt_compares_with_previous_and_first_version(command, imported, clusters):
    for source, name, out in (("model", "ant", "v1"), ("v1", "bee", "v2"), ("v2", "cat", "v3")):
        command(
            "forget", source, f"--data={name}.npz", f"--classes={name}", "--check=all.npz", f"--out={out}"
        )
    assert json.loads(Path("v1/receipt.json").read_text())["quality"]["first"] is None
    quality, is_retained = json.loads(Path("v3/receipt.json").read_text())["quality"], clusters["test_y"] > 2
    labels = clusters["test_y"][is_retained]
    for version, directory in (("first", "model"), ("previous", "v2"), ("now", "v3")):
        confidences, predicted = compute_scores(directory, clusters["test_x"][is_retained]).softmax(1).max(1)
        is_correct, bins = predicted.numpy() == labels, np.minimum(15 * confidences.numpy() // 1, 14)
        expected = {
            name: is_correct[labels == label].mean() for label, name in enumerate(("dog", "eel", "fox"), 3)
        }
        assert quality[version]["classes"] == pytest.approx(expected)
        assert quality[version]["accuracy"] == pytest.approx(is_correct.mean())
        gaps = np.bincount(bins.astype(int), confidences.numpy() - is_correct)
        if version != "first":  # whose figure is on the rows of its own receipt
            assert quality[version]["calibration_error"] == pytest.approx(
                abs(gaps).sum() / len(labels), abs=1e-4
            )
    assert "balanced accuracy" in Path("v3/receipt.txt").read_text()
