"""Acceptance checks for a request. Each adds its measurements, and any problem, to the receipt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.errors import InputError
from unlearn_core.metrics.calibration import compute_calibration_error, compute_class_recalls
from unlearn_core.model_directory.quality import QualityRecord, VersionQuality
from unlearn_core.model_directory.receipt import AccuracyRecord, Receipt
from unlearn_core.models.classifier import Classifier, predict_classes
from unlearn_core.options import Options
from unlearn_core.pipeline.verdict import DamageLimits

_Fraction = Annotated[float, Field(ge=0, le=1)]
_MIN_ROWS_FOR_ONE_OUTLIER = 50
_DAMAGE_ERROR_RATE = 0.05
"""The family-wise false-positive rate of the per-class test against `class_drop_limit`."""
_GAIN_ERROR_RATE = 1e-3
_MAX_NAMED_LOSSES = 5
_MAX_OVERCONFIDENCE = 0.07
"""How far a model's mean confidence on its own training rows may exceed its accuracy on them."""


class AcceptanceThresholds(Options):
    """The limits that a request must meet for its model to be written."""

    target: _Fraction = 0.005
    """The highest accuracy at which a class counts as forgotten."""
    max_drop: _Fraction = 0.1
    """The maximum drop in overall accuracy on the retained classes."""
    max_class_drop: _Fraction | None = None
    """The maximum drop in the accuracy of any one of them. By default it is `max_drop`."""
    min_recognised: Annotated[float, Field(gt=0, le=1)] = 0.33
    """The minimum accuracy of the input model on the request's data."""
    max_gain: _Fraction = 0.1
    """The maximum unexplained accuracy gain on the retained classes."""

    @property
    def class_drop_limit(self) -> float:
        return self.max_drop if self.max_class_drop is None else self.max_class_drop

    @property
    def search_drop_limit(self) -> float:
        """The overall limit on validation data, whose default is stricter since a search can try again."""
        return self.max_drop if "max_drop" in self.model_fields_set else DamageLimits().overall


def _compute_beta_quantile(a: int, b: int, probability: float) -> float:
    from scipy.special import betaincinv  # slow to import, and every sweep imports this module

    return float(betaincinv(a, b, probability))


def _compute_accuracy(is_correct: Tensor) -> float:
    return int(is_correct.sum()) / len(is_correct)


@dataclass(frozen=True)
class PredictionComparison:
    """Some rows' labels, with a model's predictions before and after a request. Each is [n]."""

    labels: Tensor
    before: Tensor
    after: Tensor
    confidences: Tensor | None = None
    """[n, 2] the probability of each prediction before and after, if the scores are a softmax's logits."""

    @classmethod
    def from_models(cls, rows: DatasetView, before: Classifier, after: Classifier) -> "PredictionComparison":
        predictions, confidences = [], []
        for model in (before, after):
            predictions.append(predict_classes(scores := model.over(rows)))
            confidences += [scores.softmax(1).amax(1)] if model.head.name == "sfx-ce" else []
        return cls(
            rows.y,
            predictions[0],
            predictions[1],
            torch.stack(confidences, 1) if len(confidences) == 2 else None,
        )

    def to_cpu(self) -> "PredictionComparison":
        return self._map_tensors(Tensor.cpu)

    def select(self, selection: Tensor) -> "PredictionComparison":
        return self._map_tensors(lambda values: values[selection])

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "PredictionComparison":
        confidences = None if self.confidences is None else function(self.confidences)
        return PredictionComparison(
            function(self.labels), function(self.before), function(self.after), confidences
        )

    def compute_qualities(self, class_names: Sequence[str]) -> list[VersionQuality]:
        """Returns the quality before and after. `class_names` has a name for each of the model's outputs."""
        names, qualities = [class_names[label] for label in self.labels.unique().tolist()], []
        for index, predicted in enumerate((self.before, self.after)):
            is_correct, recalls = predicted == self.labels, compute_class_recalls(predicted, self.labels)
            calibration_error = None
            if self.confidences is not None:
                calibration_error = compute_calibration_error(self.confidences[:, index], is_correct)
            classes = dict(zip(names, recalls.tolist(), strict=True))
            qualities.append(
                VersionQuality(
                    _compute_accuracy(is_correct), float(recalls.mean()), calibration_error, classes
                )
            )
        return qualities

    def compute_accuracy(self, data_name: str, with_upper_bound: bool = False) -> AccuracyRecord:
        """Returns the accuracy before and after, under the receipt's label `data_name`.

        `with_upper_bound` adds a 95% upper confidence bound on the accuracy afterwards.
        """
        correct_count, row_count = int((self.after == self.labels).sum()), len(self.labels)
        upper_bound = (
            _compute_beta_quantile(correct_count + 1, row_count - correct_count, 0.95)
            if correct_count < row_count
            else 1.0
        )  # Clopper-Pearson
        return AccuracyRecord(
            data_name,
            row_count,
            _compute_accuracy(self.before == self.labels),
            correct_count / row_count,
            upper_bound if with_upper_bound else None,
        )

    def has_significant_gain(self, min_gain: float) -> bool:
        """Whether the accuracy rose by over `min_gain`, and a paired sign test shows that it rose."""
        from scipy.special import bdtrc  # slow to import

        correct_before, correct_after = self.before == self.labels, self.after == self.labels
        gained_count, lost_count = (
            int((correct_after & ~correct_before).sum()),
            int((correct_before & ~correct_after).sum()),
        )
        is_large = gained_count - lost_count > min_gain * len(self.labels)
        return is_large and bool(bdtrc(gained_count - 1, gained_count + lost_count, 0.5) < _GAIN_ERROR_RATE)

    def compute_drop_lower_bound(self, error_rate: float) -> float:
        """Returns a Clopper-Pearson lower bound at `error_rate` on the accuracy drop, from the net loss."""
        net_loss = int((self.before == self.labels).sum()) - int((self.after == self.labels).sum())
        return (
            _compute_beta_quantile(net_loss, len(self.labels) - net_loss + 1, error_rate)
            if net_loss > 0
            else 0.0
        )


@dataclass(frozen=True)
class RequestChecks:
    """The acceptance checks on one request, for a model whose class names are `names`."""

    names: Sequence[str]
    thresholds: AcceptanceThresholds
    receipt: Receipt
    earlier_qualities: Sequence[VersionQuality] = ()
    """Of the versions before the input model that a receipt has measured, oldest first."""

    def validate_initial_accuracy(
        self, data_name: str, labels: Tensor, predicted: Tensor, is_single_class: bool
    ) -> None:
        """Raises `InputError` for data that the input model misclassifies, which would seem forgotten.

        Args:
            data_name: The data's name in messages.
            labels: [n] its classes.
            predicted: [n] the model's predictions before the request.
            is_single_class: Whether the data is of one class, which must then be the modal prediction.
        """
        accuracy, modal_prediction = _compute_accuracy(predicted == labels), int(predicted.mode().values)
        if modal_prediction < 0:
            raise InputError(f"the model gives no finite scores for {data_name}", code="not_finite")
        if accuracy < self.thresholds.min_recognised or (
            is_single_class and modal_prediction != int(labels[0])
        ):
            detail = (
                f", and most often says {self.names[modal_prediction]!r}"
                if modal_prediction not in labels
                else ""
            )
            raise InputError(
                f"the model does not recognise {data_name} to begin with: it gets {accuracy:.1%} "
                f"right{detail}. Check the class names, their order, the preprocessing and the --task of "
                f"import (--min-recognised is {self.thresholds.min_recognised:g})",
                code="unrecognised_data",
            )

    def check_class_forgotten(
        self, label: int, predictions: PredictionComparison, is_held_out: Tensor
    ) -> None:
        """Fails a request that leaves the class `label` above the target accuracy.

        Args:
            label: The class index.
            predictions: The predictions on the request's data.
            is_held_out: [n] marks the rows that were held out from the method.
        """
        name, in_class = self.names[label], predictions.labels == label
        for subset_name, mask in (
            ("held out from the method", is_held_out),
            ("given to the method", ~is_held_out),
        ):
            accuracy = predictions.select(in_class & mask).compute_accuracy(
                f"{name}, {subset_name}", with_upper_bound=mask is is_held_out
            )
            self.receipt.measured.append(accuracy)
            if accuracy.after > self.thresholds.target:
                self._report_missed_target("The target was missed", accuracy)

    def check_samples_forgotten(self, predictions: PredictionComparison, expected: float) -> None:
        """Fails a request for samples unless the accuracy of `predictions` has fallen to `expected`.

        `expected` is the input model's accuracy on unseen samples of the same classes.
        """
        accuracy = predictions.compute_accuracy("the listed samples")
        self.receipt.measured.append(accuracy)
        self.receipt.notes.append(
            f"The target is {expected:.2%}, the model's accuracy on such samples in --check."
        )
        if accuracy.after > expected:
            self.receipt.problems.append(f"The target of {expected:.2%} was missed: {accuracy}.")
        elif accuracy.before is not None and accuracy.after >= accuracy.before:
            self.receipt.problems.append(f"There is no sign that the method removed anything: {accuracy}.")

    def check_unseen_data(
        self,
        predictions: PredictionComparison | None,
        requested_classes: Sequence[int],
        earlier_classes: Sequence[int],
        data_name: str = "--check",
    ) -> None:
        """Fails a request if a deleted class is still recognised, or the retained ones are damaged.

        Args:
            predictions: The predictions on --check, or None if it was not given.
            requested_classes: The classes that this request deletes.
            earlier_classes: The classes that earlier requests deleted.
            data_name: The data's name in the receipt.
        """
        self._check_deleted_classes(predictions, requested_classes, earlier_classes, data_name)
        self._check_retained_classes(predictions, {*requested_classes, *earlier_classes}, data_name)

    def _check_deleted_classes(
        self,
        predictions: PredictionComparison | None,
        requested_classes: Sequence[int],
        earlier_classes: Sequence[int],
        data_name: str,
    ) -> None:
        unchecked, target = [], self.thresholds.target
        for label in dict.fromkeys((*requested_classes, *earlier_classes)):
            name, is_new = self.names[label], label in requested_classes
            if predictions is None or label not in predictions.labels:
                if not is_new:
                    unchecked.append(name)
                continue
            title = f"{name}, in {data_name}" if is_new else f"{name}, deleted earlier, in {data_name}"
            accuracy = predictions.select(predictions.labels == label).compute_accuracy(
                title, with_upper_bound=True
            )
            self.receipt.measured.append(accuracy)
            # One sample in a hundred is 1%, which would fail a target of 0.5% by chance alone.
            allowed_outliers = 1 if accuracy.rows >= _MIN_ROWS_FOR_ONE_OUTLIER and target > 0 else 0
            max_correct_count = max(math.floor(target * accuracy.rows), allowed_outliers)
            if round(accuracy.after * accuracy.rows) > max_correct_count:
                self._report_missed_target(
                    "The target was missed" if is_new else "A class has returned", accuracy
                )
        if unchecked:
            self.receipt.not_measured.append(
                f"Whether earlier deletions still hold: {', '.join(unchecked)}. "
                "Give samples of them in --check."
            )

    def _check_retained_classes(
        self, predictions: PredictionComparison | None, deleted_classes: set[int], data_name: str
    ) -> None:
        deleted_labels = torch.tensor(sorted(deleted_classes), dtype=torch.long)
        retained = (
            predictions.select(~torch.isin(predictions.labels, deleted_labels)) if predictions else None
        )
        if retained is None or not len(retained.labels):
            self.receipt.not_measured.append(
                "Accuracy on the classes that stay, which may have fallen. Give samples of them in --check."
            )
            return
        self.validate_initial_accuracy(
            "the data in --check", retained.labels, retained.before, is_single_class=False
        )
        self.check_accuracy_drop(retained, data_name)
        if missing_count := len(self.names) - len(deleted_classes) - len(retained.labels.unique()):
            self.receipt.not_measured.append(
                f"{missing_count} of the classes that stay, which {data_name} lacks."
            )

    def check_accuracy_drop(self, retained: PredictionComparison, data_name: str) -> None:
        """Records the model's quality, and fails it if its accuracy drop exceeds a limit.

        `retained` has the predictions on unseen rows of the classes that stay, which the receipt calls
        `data_name`.
        """
        overall, (worst, _) = _compute_overall_accuracy(retained, data_name), self._find_worst_class(retained)
        self.receipt.measured += [overall, worst] if _compute_drop(worst) > 0 else [overall]
        self._record_quality(retained)
        if damage := self.describe_damage(retained, data_name):
            self.receipt.problems.append(f"{damage[0].upper()}{damage[1:]}.")

    def describe_damage(
        self, retained: PredictionComparison, data_name: str, is_search: bool = False
    ) -> str | None:
        """Returns the limit that `retained` exceeds, with the figures and the option that accepts them.

        The arguments are those of `check_accuracy_drop`. `is_search` selects `search_drop_limit`.
        """
        overall, thresholds = _compute_overall_accuracy(retained, data_name), self.thresholds
        if _compute_drop(overall) > overall.after:  # it lost over half
            return f"the model collapsed: {overall}"
        limit = thresholds.search_drop_limit if is_search else thresholds.max_drop
        worst, damaged_count = self._find_worst_class(retained)
        descriptions = []
        if _compute_drop(overall) > limit:
            descriptions.append(_describe_drop("", "--max-drop", limit, overall))
        if damaged_count:
            scope = " to one class" if damaged_count == 1 else f" to {damaged_count} classes"
            descriptions.append(_describe_drop(scope, "--max-class-drop", thresholds.class_drop_limit, worst))
        return "; and ".join(descriptions) or None

    def _find_worst_class(self, retained: PredictionComparison) -> tuple[AccuracyRecord, int]:
        """Returns the class that fell most, and how many exceed the limit. Such a class goes first."""
        by_class = {
            label: retained.select(retained.labels == label) for label in retained.labels.unique().tolist()
        }
        error_rate, limit = _DAMAGE_ERROR_RATE / len(by_class), self.thresholds.class_drop_limit
        damaged = [
            label for label, rows in by_class.items() if rows.compute_drop_lower_bound(error_rate) > limit
        ]
        accuracies = (
            by_class[label].compute_accuracy(f"{self.names[label]}, the class that fell most")
            for label in damaged or by_class
        )
        return max(accuracies, key=_compute_drop), len(damaged)

    def _record_quality(self, retained: PredictionComparison) -> None:
        """Records the table of classes, and warns of losses that have added up over several requests."""
        previous, now = retained.compute_qualities(self.names)
        rows = dict(zip(now.classes, retained.labels.unique(return_counts=True)[1].tolist(), strict=True))
        first = next(filter(None, (quality.restrict_to(rows) for quality in self.earlier_qualities)), None)
        self.receipt.quality = QualityRecord(rows, now, previous, first)
        if first is None:
            return
        limits = self.thresholds.class_drop_limit, self.thresholds.search_drop_limit
        figures = [("all classes", first.accuracy, now.accuracy, len(retained.labels), limits[1])]
        figures += [(name, first.classes[name], now.classes[name], rows[name], limits[0]) for name in rows]
        losses = [
            f"{name} from {before:.1%} to {after:.1%}"
            for name, before, after, row_count, limit in sorted(figures, key=lambda item: item[2] - item[1])
            if before - after > max(limit, 1.5 / math.sqrt(row_count))  # beyond sampling noise
        ]
        if losses:
            self.receipt.notes.insert(
                0,
                f"LOSSES HAVE ADDED UP since the first version: {'; '.join(losses[:_MAX_NAMED_LOSSES])}. "
                "Retraining with --retain and --train may restore them.",
            )

    def check_accuracy_gain(
        self,
        unseen: PredictionComparison,
        deleted_classes: Sequence[int],
        original: Classifier,
        retained: DatasetView,
    ) -> None:
        """Fails a request whose gain in accuracy suggests that `original` is served with other inputs.

        A deleted class that took other classes' predictions explains a gain. So does an original that is
        underfitted or overfitted: neither is overconfident on its training rows, as a model is on inputs
        that are preprocessed otherwise than in its training. Harmful rows do too: skip the check for them.

        Args:
            unseen: The predictions on unseen rows.
            deleted_classes: The classes that this request and earlier ones delete.
            original: The model before the request.
            retained: A sample of the retained training rows. They are only read after a large gain.
        """
        deleted = torch.tensor(deleted_classes, dtype=torch.long)
        comparable = unseen.select(~torch.isin(unseen.labels, deleted) & ~torch.isin(unseen.before, deleted))
        if retained.pixels is None or not comparable.has_significant_gain(self.thresholds.max_gain):
            return
        scores = original.over(retained).cpu().index_fill(1, deleted, -torch.inf)
        probabilities, predicted = scores.softmax(1).max(1)
        confidence, accuracy = float(probabilities.mean()), _compute_accuracy(predicted == retained.y.cpu())
        details = (
            f"{comparable.compute_accuracy('the classes that stay')}. On retained training rows the input "
            f"model has an accuracy of {accuracy:.1%} at a mean confidence of {confidence:.1%}"
        )
        if confidence - accuracy > _MAX_OVERCONFIDENCE:
            self.receipt.problems.append(
                f"An unexplained gain is above --max-gain {self.thresholds.max_gain:g}: {details}, so it was "
                f"probably not trained on these images with {retained.pixels.describe()}. The new model "
                "would then be less accurate in service. Import it with the preprocessing that it is served "
                "with. If that is the one above, a higher --max-gain accepts the result."
            )
        else:
            self.receipt.notes.append(
                f"The accuracy rose: {details}, as a model has that was underfitted or overfitted. The gain "
                "holds in service only with the stated preprocessing."
            )

    def _report_missed_target(self, summary: str, accuracy: AccuracyRecord) -> None:
        self.receipt.problems.append(f"{summary} (--target is {self.thresholds.target:.2%}): {accuracy}.")


def _compute_overall_accuracy(retained: PredictionComparison, data_name: str) -> AccuracyRecord:
    return retained.compute_accuracy(f"the classes that stay, in {data_name}")


def _describe_drop(scope: str, flag: str, limit: float, accuracy: AccuracyRecord) -> str:
    sufficient_limit = min(1, math.floor(100 * _compute_drop(accuracy) + 1) / 100)
    return (
        f"the damage{scope} is above {flag} {limit:g}: {accuracy} ({flag} {sufficient_limit:g} accepts that)"
    )


def _compute_drop(accuracy: AccuracyRecord) -> float:
    return (accuracy.before or 0) - accuracy.after
