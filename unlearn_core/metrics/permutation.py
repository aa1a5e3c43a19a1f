"""Detects class names that are in a different order from a model's outputs, and finds the right order."""

from dataclasses import dataclass

import numpy as np

from unlearn_core.metrics.confusion import SparseConfusionMatrix

# A class keeps its output unless another output raises its accuracy by this much.
_MIN_REASSIGNMENT_GAIN = 0.25
_MIN_AGREEING_ROW_COUNT = 6


@dataclass(frozen=True)
class ClassPermutation:
    moves: dict[int, int]
    """For each misplaced class, the output that the model gives it."""
    accuracy_before: float
    accuracy_after: float

    def compute_class_order(self, output_count: int) -> list[int]:
        """Returns the class of each output. Classes that the data lacks fill the unassigned outputs."""
        class_by_output = {output: label for label, output in self.moves.items()}
        unassigned_classes = sorted(class_by_output.keys() - self.moves.keys())
        unassigned_outputs = sorted(self.moves.keys() - class_by_output.keys())
        class_by_output.update(zip(unassigned_outputs, unassigned_classes, strict=True))
        return [class_by_output.get(output, output) for output in range(output_count)]


def find_permutation(confusion: SparseConfusionMatrix, output_count: int) -> ClassPermutation | None:
    """Returns a permutation of two or more classes that clearly fits `confusion` better, or None."""
    labels = np.unique(confusion.label)
    counts = np.zeros((len(labels), output_count + 1))  # the last column counts the prediction -1
    np.add.at(counts, (np.searchsorted(labels, confusion.label), confusion.answer), confusion.rows)
    assigned_outputs = _assign_outputs(counts, labels, np.arange(output_count))
    # A few classes that are confused with classes outside the data are more likely difficult than permuted.
    if np.mean(assigned_outputs != labels) <= 0.5:
        assigned_outputs = _assign_outputs(counts, labels, labels)
    class_indices, is_moved = np.arange(len(labels)), assigned_outputs != labels
    correct_before, correct_after, row_counts = (
        counts[class_indices, labels],
        counts[class_indices, assigned_outputs],
        counts.sum(1),
    )
    # Any class has one row that agrees with the output chosen for it, so that row is no evidence.
    agreeing_count, evidence_count = (correct_after[is_moved] - 1).sum(), (row_counts[is_moved] - 1).sum()
    if is_moved.sum() < 2 or agreeing_count < max(_MIN_AGREEING_ROW_COUNT, evidence_count / 2):
        return None
    if (correct_after / row_counts)[is_moved].sum() < 3 * (correct_before / row_counts)[is_moved].sum():
        return None
    moves = dict(zip(labels[is_moved].tolist(), assigned_outputs[is_moved].tolist(), strict=True))
    return ClassPermutation(
        moves, correct_before.sum() / row_counts.sum(), correct_after.sum() / row_counts.sum()
    )


def _assign_outputs(counts: np.ndarray, labels: np.ndarray, candidate_outputs: np.ndarray) -> np.ndarray:
    """Assigns each of `labels` a distinct one of `candidate_outputs`, maximising the mean accuracy."""
    from scipy.optimize import linear_sum_assignment

    fractions = counts / counts.sum(1, keepdims=True)
    fractions[np.arange(len(labels)), labels] += _MIN_REASSIGNMENT_GAIN
    _, columns = linear_sum_assignment(fractions[:, candidate_outputs], maximize=True)
    return candidate_outputs[columns]
