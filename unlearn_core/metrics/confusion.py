"""Sparse confusion matrices of a model's predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from unlearn_core.data.splits import Split
from unlearn_core.models.classifier import Classifier, predict_classes


@torch.no_grad()
def count_predictions(model: Classifier, split: Split) -> list[list[int]]:
    """Returns `[sub-class, class, prediction, row count]` for each combination that occurs in `split`."""
    predicted = model.over(split.rows, lambda x: predict_classes(model(x)))
    triples = torch.stack([split.subclass, split.rows.y, predicted], dim=1).cpu().numpy()
    combinations, row_counts = np.unique(triples, axis=0, return_counts=True)
    return np.column_stack([combinations, row_counts]).tolist()


@dataclass(frozen=True, eq=False)
class SparseConfusionMatrix:
    """A sparse confusion matrix. Each array has an entry for each combination that occurs."""

    subclass: np.ndarray
    label: np.ndarray
    answer: np.ndarray
    """It is -1 where the model's scores are not finite."""
    rows: np.ndarray

    @classmethod
    def from_counts(cls, counts: Sequence[Sequence[int]]) -> "SparseConfusionMatrix":
        """Builds the matrix from `counts`, as `count_predictions` returns them."""
        return cls(*np.array(counts).T)

    @property
    def correct(self) -> np.ndarray:
        return self.answer == self.label

    def compute_fraction(self, selected: np.ndarray, among: np.ndarray) -> float:
        """Returns the fraction of the rows in `among` that are `selected`. Both are masks of entries."""
        return float(self.rows[selected & among].sum() / self.rows[among].sum())

    def get_constant_prediction(self) -> int | None:
        """Returns the prediction if it is the same for every row, and otherwise None."""
        predicted_classes = np.unique(self.answer)
        return int(predicted_classes[0]) if len(predicted_classes) == 1 else None
