"""Tests whether a model's accuracy is above chance, allowing for small samples."""

from dataclasses import dataclass

import numpy as np

from unlearn_core.metrics.confusion import SparseConfusionMatrix

_ABOVE_CHANCE_P_VALUE, _BELOW_REFERENCE_P_VALUE = 0.01, 0.025
_MIN_CLASS_ACCURACY = 0.1


def compute_near_chance_limit(chance: float) -> float:
    """Returns the highest accuracy that is still near `chance`: 15% for ten classes and 55% for two."""
    return chance + min(chance / 2, (1 - chance) / 10)


def compute_unknown_class_limit(chance: float) -> float:
    """Returns the highest accuracy at which a class counts as never learned, given the `chance` level."""
    return max(_MIN_CLASS_ACCURACY, compute_near_chance_limit(chance))


def _compute_binomial_tail(success_count: float, trial_count: float, probability: float) -> float:
    """Returns P(X ≥ `success_count`) for X ~ Binomial(`trial_count`, `probability`). Counts may be real."""
    from scipy.special import betainc

    if success_count <= 0:
        return 1.0
    return float(betainc(success_count, trial_count - success_count + 1, min(max(probability, 0.0), 1.0)))


@dataclass(frozen=True)
class AccuracyEstimate:
    """An accuracy, with its chance level and its effective row count."""

    value: float
    chance: float
    rows: float

    @classmethod
    def from_confusion(cls, confusion: SparseConfusionMatrix, balanced: bool = False) -> "AccuracyEstimate":
        """Computes the accuracy of `confusion`. Chance is the accuracy of its predictions, shuffled.

        So a model with a constant prediction is exactly at chance, however common that class is, and outputs
        that the data has no class for need no special case. `balanced` weights all classes equally.
        """
        class_row_counts = np.bincount(confusion.label, confusion.rows)
        row_weight = 1 / class_row_counts[confusion.label] if balanced else np.ones(len(confusion.rows))
        row_weight /= row_weight @ confusion.rows
        weight = row_weight * confusion.rows
        class_fractions = np.bincount(confusion.label, weight)
        is_valid_prediction = (confusion.answer >= 0) & (confusion.answer < len(class_fractions))
        return cls(
            value=float(weight[confusion.correct].sum()),
            chance=float(
                weight[is_valid_prediction] @ class_fractions[confusion.answer[is_valid_prediction]]
            ),
            rows=float(1 / (row_weight @ weight)),
        )

    @property
    def reference_accuracy(self) -> float:
        """The accuracy assumed of a trained model: the midpoint of `chance` and 1."""
        return (1 + self.chance) / 2

    def is_near_chance(self) -> bool:
        return self.value <= compute_near_chance_limit(self.chance) + 1e-9

    def is_above_chance(self) -> bool:
        """Returns whether `value` is neither near `chance` nor within its sampling error."""
        if self.is_near_chance():
            return False
        return _compute_binomial_tail(self.value * self.rows, self.rows, self.chance) < _ABOVE_CHANCE_P_VALUE

    def is_below_reference(self) -> bool:
        """Returns whether `value` is significantly below `reference_accuracy`."""
        return (
            _compute_binomial_tail((1 - self.value) * self.rows, self.rows, 1 - self.reference_accuracy)
            < _BELOW_REFERENCE_P_VALUE
        )


def is_at_chance_level(validation: SparseConfusionMatrix, train: SparseConfusionMatrix) -> bool:
    """Returns whether a model is near chance on `validation`, or on `train` if that is inconclusive."""
    validation_estimates, train_estimates = (
        [
            AccuracyEstimate.from_confusion(confusion),
            AccuracyEstimate.from_confusion(confusion, balanced=True),
        ]
        for confusion in (validation, train)
    )
    if any(estimate.is_above_chance() for estimate in validation_estimates):
        return False
    if any(estimate.is_below_reference() for estimate in validation_estimates):
        return True
    if any(estimate.is_above_chance() for estimate in train_estimates):
        return False
    return any(estimate.is_below_reference() for estimate in train_estimates) or all(
        estimate.is_near_chance() for estimate in train_estimates
    )


def get_accuracy_if_unknown(
    train: SparseConfusionMatrix, class_index: int, is_subclass: bool, output_count: int
) -> float | None:
    """Returns the accuracy on the class or sub-class `class_index` if it was never learned, or None.

    Its rows in `train` are the whole forget set and not a sample of it, so there is no sampling error.
    """
    is_member = (train.subclass if is_subclass else train.label) == class_index
    accuracy, chance = train.compute_fraction(train.correct, among=is_member), 1 / output_count
    if not is_subclass:  # a rare class can be learned at a low accuracy, if it has few false positives
        chance = min(chance, train.compute_fraction(train.answer == class_index, among=~is_member))
    return accuracy if accuracy <= compute_unknown_class_limit(chance) else None
