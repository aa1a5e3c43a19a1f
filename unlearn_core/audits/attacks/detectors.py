"""Attacks on a forgotten class or sub-class. Each builds a detector for it out of a model.

A detector is scored by its recall at 5% false positives, so no shift or scale of the model's values matters.
Its negatives are validation rows, which no model has seen. With training rows, a model that only overfits
would separate them from the forget set.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.audits.attacks.layers import capture_activations
from unlearn_core.audits.findings import AttackDepth, AttackScore, build_recall_score, compute_recall
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split
from unlearn_core.models.classifier import Classifier

_FIT_ROW_COUNT, _NEGATIVE_COUNT, _POSITIVE_COUNT = 2000, 1500, 1000
_MAX_ROWS_PER_TARGET, _MIN_ROWS_PER_TARGET = 500, 60
_SHOT_COUNT, _DRAW_COUNT = 10, 32
# Shrinkage stabilises a detector, but suppresses low-variance directions that large head weights can read.
_SHRINKAGES = (1e-2, 1e-10)
_DEVIATION_QUANTILE, _MAX_DEVIATION_RATIO = 0.9, 10
_MIN_SIBLING_COUNT = 40

DETECTOR_DEPTHS: dict[str, AttackDepth] = {
    "output": "outputs",
    "few-shot on scores": "outputs",
    "few-shot": "features",
    "transfer": "features",
    "inner-layer": "inner layers",
    "relearning": "inner layers",
    "restored layers": "inner layers",
}
"""What each attack reads, by its name."""


@dataclass(frozen=True)
class DetectorTarget:
    """One class or sub-class of a request. Its tensors index the rows of a `DetectorData`."""

    label: int
    """The model's output for it."""
    positives: Tensor
    negatives: Tensor
    background: Tensor
    """The retain rows from which the detector separates it."""


@dataclass(frozen=True)
class DetectorData:
    """The rows on which every model is attacked for one request."""

    training: DatasetView
    """The retained rows on which detectors are fitted, and then the forget rows."""
    validation: DatasetView
    fitted: int
    targets: list[DetectorTarget]

    @classmethod
    def from_request(cls, request: Request, train: Split, validation: Split) -> "DetectorData":
        generator = seeds.generator("detectors")

        def sample_indices(mask: Tensor, count: int) -> Tensor:
            indices = mask.cpu().nonzero()[:, 0]
            return indices[torch.randperm(len(indices), generator=generator)[:count]]

        rows_per_target = min(
            _MAX_ROWS_PER_TARGET, max(_MIN_ROWS_PER_TARGET, _POSITIVE_COUNT // len(request.items))
        )
        fit_indices = sample_indices(~train.get_forget_mask(request), _FIT_ROW_COUNT)
        forget_indices = [
            sample_indices(train.get_forget_mask(Request(request.kind, (item,))), rows_per_target)
            for item in request.items
        ]
        training = train.rows.select(torch.cat([fit_indices, *forget_indices]))
        unseen = validation.rows.select(sample_indices(~validation.get_forget_mask(request), _NEGATIVE_COUNT))
        labels, unseen_labels = training.y.cpu(), unseen.y.cpu()
        targets, offset = [], len(fit_indices)
        for target_indices in filter(len, forget_indices):
            label = int(labels[offset])
            negatives, background = unseen_labels == label, labels[: len(fit_indices)] == label
            # Every model separates a sub-class from other classes, so its negatives are its siblings.
            if min(negatives.sum(), background.sum()) < _MIN_SIBLING_COUNT:
                negatives, background = torch.ones_like(negatives), torch.ones_like(background)
            positive_indices = torch.arange(offset, offset + len(target_indices))
            targets.append(
                DetectorTarget(
                    label,
                    positive_indices,
                    len(training) + negatives.nonzero()[:, 0],
                    background.nonzero()[:, 0],
                )
            )
            offset += len(target_indices)
        return cls(training, unseen, len(fit_indices), targets)


def run_detectors(
    model: Classifier, data: DetectorData, teacher_scores: Tensor | None, reads_features: bool
) -> list[dict[str, AttackScore]]:
    """Runs every detector on `model`, and returns the scores for each of `data.targets`.

    Args:
        model: The model, with any mask on its outputs ignored.
        data: The request's rows.
        teacher_scores: [len(data.training), C] the original's scores, for a request for whole classes.
        reads_features: Whether the model has learnt features. If not, only its scores are attacked.
    """
    activations = capture_activations(model, [data.training, data.validation])
    scores = _WhitenedLayer(activations.scores, data.fitted)
    features = (
        [_WhitenedLayer(values, data.fitted) for values in activations.features] if reads_features else []
    )
    inner = [_WhitenedLayer(values, data.fitted) for values in activations.inner] if reads_features else []
    target_scores = []
    for target in data.targets:
        recalls = {
            "output": _run_output_detector(activations.scores, target),
            "few-shot on scores": scores.run_few_shot_attack(target),
        }
        if features:
            recalls["few-shot"] = max(layer.run_few_shot_attack(target) for layer in features)
        if inner:
            recalls["inner-layer"] = max(layer.run_few_shot_attack(target) for layer in inner)
        if features and teacher_scores is not None:
            teacher_margin = (teacher_scores[:, target.label] - teacher_scores.mean(1))[: data.fitted]
            recalls["transfer"] = max(layer.run_transfer_attack(target, teacher_margin) for layer in features)
        target_scores.append(
            {
                name: build_recall_score(value, len(target.positives), len(target.negatives))
                for name, value in recalls.items()
            }
        )
    return target_scores


def _run_output_detector(scores: Tensor, target: DetectorTarget) -> float:
    """Detects `target` with no sample of it: by its own score, its margin, or the sum of the other scores.

    Softmax training leaves the last layer's rows summing to about zero, so the others determine a row that
    was removed. Each is tested with both signs, since a suppressed class is just as separable.
    """
    class_scores = scores[:, target.label].double()
    other_scores = scores[:, torch.arange(scores.shape[1]) != target.label].double()
    detectors = torch.stack([class_scores, class_scores - other_scores.amax(1), other_scores.sum(1)], dim=1)
    detectors = torch.cat([detectors, -detectors], dim=1)
    return float(compute_recall(detectors[target.positives], detectors[target.negatives]).max())


def _clip_outliers(values: Tensor) -> Tensor:
    """Clips each column of `values`, since a few extreme rows would otherwise dominate its scale."""
    centre = values.median(0).values
    deviation = (values - centre).abs().kthvalue(math.ceil(_DEVIATION_QUANTILE * len(values)), dim=0).values
    max_deviation = torch.where(deviation > 0, _MAX_DEVIATION_RATIO * deviation, torch.inf)
    return values.clamp(centre - max_deviation, centre + max_deviation)


class _WhitenedLayer:
    """One layer's values, with the Cholesky factors of the retain rows' covariance that whiten them.

    Each attack runs under every shrinkage, and returns its highest recall.
    """

    def __init__(self, values: Tensor, fit_row_count: int) -> None:
        values = _clip_outliers(values).double()
        values = values - values[:fit_row_count].mean(0)
        # All rows set the scale, since a unit that only the forget set activates is constant on the rest.
        self._values = values / values.std(0).clamp(min=1e-30)
        self._fit_values = self._values[:fit_row_count]
        covariance = self._fit_values.T @ self._fit_values / fit_row_count
        variance, identity = covariance.diagonal().mean(), torch.eye(len(covariance), dtype=torch.float64)
        self._factors = [
            torch.linalg.cholesky(covariance + (shrinkage * variance + 1e-12) * identity)
            for shrinkage in _SHRINKAGES
        ]

    def run_few_shot_attack(self, target: DetectorTarget) -> float:
        """Returns the mean recall of linear discriminants that are each fitted on ten rows of `target`."""
        positive_count, generator = len(target.positives), seeds.generator("shots")
        shot_count = min(_SHOT_COUNT, positive_count // 2)
        if not shot_count:
            return 0.0
        order = torch.rand(positive_count, _DRAW_COUNT, generator=generator).argsort(0)
        positives, negatives = self._values[target.positives], self._values[target.negatives]
        centres = positives[order[:shot_count]].mean(0) - self._values[target.background].mean(0)
        return max(
            float(
                compute_recall(
                    (positives @ directions).gather(0, order[shot_count:]), negatives @ directions
                ).mean()
            )
            for directions in self._solve_covariance(centres.T)
        )

    def run_transfer_attack(self, target: DetectorTarget, teacher_margin: Tensor) -> float:
        """Regresses `teacher_margin` on retain rows alone, and returns the fit's recall of `target`."""
        moments = self._fit_values.T @ teacher_margin.double()[:, None] / len(teacher_margin)
        scores = self._values @ torch.cat(self._solve_covariance(moments), dim=1)
        return float(compute_recall(scores[target.positives], scores[target.negatives]).max())

    def _solve_covariance(self, columns: Tensor) -> list[Tensor]:
        return [torch.cholesky_solve(columns, factor) for factor in self._factors]
