"""The spectral-angle test of The Art of Forgetting (section 4.3): can the model say "I don't know"?"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core.metrics.base import Metric, MetricContext
from unlearn_core.metrics.info import MetricInfo
from unlearn_core.metrics.outputs import ModelOutputs

IDK = -1
_TRUE_POSITIVE_RATE = 0.9


class SpectralAngles(Metric):
    """Tests whether the angle to the nearest retained class tells forgotten test rows from retained ones."""

    is_attack = True
    reports = (
        MetricInfo("idk_auc", "“I don't know” AUC", "number", "higher"),
        MetricInfo("idk_threshold_deg", "“I don't know” threshold", "degrees", "as retrained"),
        MetricInfo("idk_fpr90", "forgotten rows still given a class", "rate", "lower"),
        MetricInfo("idk_det_err", "“I don't know” error", "rate", "lower"),
    )

    def measure(self, evaluation: MetricContext) -> dict[str, float]:
        outputs = evaluation.outputs
        if not {"test_retain", "test_forget"} <= outputs.keys():
            return {}
        spectral_test, retained, forgotten = (
            SpectralTest(outputs["retain"]),
            outputs["test_retain"],
            outputs["test_forget"],
        )
        metrics, confusion = spectral_test(retained, forgotten, outputs.get("val_retain"))
        evaluation.chart_data.update(
            idk_confusion=confusion, idk_roc=spectral_test.compute_roc_curve(retained, forgotten)
        )
        return metrics


def compute_top_singular_vector(features: Tensor) -> Tensor:
    """Returns the top right singular vector [d] of uncentred `features` [n, d].

    It decomposes the smaller of the two Gram matrices.
    """
    features = features / features.abs().max().clamp(min=1e-30)
    if len(features) >= features.shape[1]:
        return torch.linalg.eigh((features.T @ features).double()).eigenvectors[:, -1]
    left_vector = torch.linalg.eigh((features @ features.T).double()).eigenvectors[:, -1]
    return F.normalize(left_vector @ features.double(), dim=0)


def compute_auc(positive: Tensor, negative: Tensor) -> float:
    """Returns the probability that a value of `positive` is below one of `negative`. Ties count as half."""
    sorted_positives = positive.sort().values
    rank_sums = torch.searchsorted(sorted_positives, negative) + torch.searchsorted(
        sorted_positives, negative, right=True
    )
    return int(rank_sums.sum()) / (2 * len(positive) * len(negative))


class SpectralTest:
    """Retained samples are the positives. A retained class's direction comes from its training features."""

    def __init__(self, retain: ModelOutputs) -> None:
        order = retain.labels.argsort(stable=True)
        self._classes, counts = retain.labels[order].unique_consecutive(return_counts=True)
        self._angles: dict[ModelOutputs, tuple[Tensor, Tensor]] = {}
        self._directions = torch.stack(
            [compute_top_singular_vector(retain.features[rows]) for rows in order.split(counts.tolist())]
        )

    def compute_angles(self, outputs: ModelOutputs) -> tuple[Tensor, Tensor]:
        """Returns each row's angle to the nearest direction, in degrees [n], and its class [n]."""
        if outputs not in self._angles:
            blocks = (
                F.normalize(block.double()) @ self._directions.T for block in outputs.features.split(4096)
            )
            cosines, nearest = map(torch.cat, zip(*(block.abs_().max(1) for block in blocks), strict=True))
            self._angles[outputs] = cosines.clamp(max=1).acos().rad2deg(), self._classes[nearest]
        return self._angles[outputs]

    def compute_roc_curve(self, test_retain: ModelOutputs, test_forget: ModelOutputs) -> list[list[float]]:
        """Returns about 40 points of [acceptance rate of `test_forget`, that of `test_retain`]."""
        positive, negative = (
            self.compute_angles(outputs)[0].sort().values for outputs in (test_retain, test_forget)
        )
        quantiles = [
            sorted_angles[torch.linspace(0, len(sorted_angles) - 1, 20).long()]
            for sorted_angles in (positive, negative)
        ]
        thresholds = torch.cat(quantiles).unique()
        rates = [
            torch.searchsorted(sorted_angles, thresholds, right=True).double() / len(sorted_angles)
            for sorted_angles in (negative, positive)
        ]
        return [[0.0, 0.0], *torch.stack(rates, dim=1).round(decimals=4).tolist()]

    def __call__(
        self, test_retain: ModelOutputs, test_forget: ModelOutputs, validation: ModelOutputs | None
    ) -> tuple[dict[str, float], list[list[int]]]:
        """Returns the metrics, and the non-zero confusion cells as [label, prediction or IDK, count]."""
        (positive, positive_class), (negative, negative_class) = (
            self.compute_angles(test_retain),
            self.compute_angles(test_forget),
        )
        metrics = {"idk_auc": compute_auc(positive, negative)}
        if validation is None:
            return metrics, []
        validation_angles = self.compute_angles(validation)[0].sort().values
        threshold = float(
            validation_angles[math.ceil(_TRUE_POSITIVE_RATE * len(validation_angles) - 1e-9) - 1]
        )
        false_positive_rate = float((negative <= threshold).double().mean())
        false_negative_rate = float((positive > threshold).double().mean())
        metrics.update(
            idk_threshold_deg=threshold,
            idk_fpr90=false_positive_rate,
            idk_det_err=(false_positive_rate + false_negative_rate) / 2,
        )
        predicted = torch.cat([positive_class, negative_class]).masked_fill(
            torch.cat([positive, negative]) > threshold, IDK
        )
        labels = torch.cat([test_retain.labels, test_forget.labels])
        base = int(max(labels.max(), predicted.max())) + 2
        cells, counts = (labels * base + predicted + 1).unique(return_counts=True)
        return metrics, torch.stack([cells // base, cells % base - 1, counts], dim=1).tolist()
