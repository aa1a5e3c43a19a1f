"""Computes PULSE's accuracy under αP − (1 − α)P_forget at every α, from one pass over the rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.models.classifier import MASKED_SCORE, Classifier, predict_classes
from unlearn_core.models.heads import LinearHead

# The distance of α below the value at which a prediction changes, so that float32 rounding cannot undo it.
_ALPHA_MARGIN = 1e-4
_GRID_POINTS = 200


class AlphaCurve:
    """The accuracy on `rows` as a function of α.

    Before any absolute value, the scores are `intercept + α × slope`. So under a linear head each row is
    correct on one interval of α, and counting needs only the bounds. A cosine head is scored at each α.

    Args:
        model: Holds the head and the projection P.
        forget_projection: [d, d] P_forget.
        rows: The projection's inputs, with their labels.
    """

    def __init__(self, model: Classifier, forget_projection: Tensor, rows: DatasetView) -> None:
        head, self._model, self._rows = model.head, model, rows
        self._is_linear = isinstance(head, LinearHead)
        # A feature's own norm is common to all its cosines, so it cannot change the prediction.
        weight = (head.weight if self._is_linear else F.normalize(head.weight)).detach()
        self._intercept = -(weight @ forget_projection)
        self._slope = weight @ model.attach_projection().detach() - self._intercept
        if self._is_linear:
            intervals = [self._compute_intervals(batch.x, batch.y) for batch in rows.batches()]
            low, high = (torch.cat(bounds) for bounds in zip(*intervals, strict=True))
            is_nonempty = low < high
            self._low = low[is_nonempty].sort().values.cpu().double()
            self._high = high[is_nonempty].sort().values.cpu().double()

    @torch.no_grad()
    def _compute_intervals(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the bounds of the open interval of α on which each row's label has the highest score."""
        intercept = self._model.mask_scores(F.linear(hidden, self._intercept, self._model.head.bias))  # type: ignore[arg-type]
        slope = F.linear(hidden, self._slope).masked_fill_(self._model.masked, 0)
        label_column = labels[:, None]
        intercept_margin, slope_margin = (
            intercept.gather(1, label_column) - intercept,
            slope.gather(1, label_column) - slope,
        )  # [B, C]
        crossing = -intercept_margin / slope_margin
        low = crossing.masked_fill(slope_margin <= 0, -torch.inf).amax(1)
        high = crossing.masked_fill(slope_margin >= 0, torch.inf).amin(1)
        # A class with the same slope is higher at every α or at none. Ties go to the lower index.
        class_indices = torch.arange(intercept.shape[1], device=labels.device)
        is_never_correct = (
            (slope_margin == 0)
            & ((intercept_margin < 0) | ((intercept_margin == 0) & (class_indices < label_column)))
        ).any(1)
        return low.masked_fill(is_never_correct, torch.inf), high

    @torch.no_grad()
    def count_correct(self, alphas: Tensor) -> Tensor:
        """Returns the number of correctly classified rows at each of `alphas`."""
        if self._is_linear:
            return torch.searchsorted(self._low, alphas) - torch.searchsorted(self._high, alphas, right=True)
        counts = torch.zeros(len(alphas), dtype=torch.long, device=self._rows.device)
        for batch in self._rows.batches(8192):
            intercept, slope = F.linear(batch.x, self._intercept), F.linear(batch.x, self._slope)
            for index, alpha in enumerate(alphas.tolist()):
                scores = torch.add(intercept, slope, alpha=alpha).abs_()
                scores.masked_fill_(self._model.masked, MASKED_SCORE)
                counts[index] += (predict_classes(scores) == batch.y).sum()
        return counts.cpu()

    def find_max_alphas(self, levels: list[float]) -> list[float]:
        """Returns, for each of `levels`, the largest α above 0.5 whose accuracy does not exceed it.

        Args:
            levels: Accuracies from 0 to 1. An unreachable level is raised to the lowest reachable accuracy.
        """
        if self._is_linear:
            candidates = self._low[(self._low > 0.5 + _ALPHA_MARGIN) & (self._low <= 1)] - _ALPHA_MARGIN
            alphas = torch.cat([candidates, torch.ones(1, dtype=torch.float64)]).flip(0)
        else:
            alphas = 1 - torch.arange(_GRID_POINTS, dtype=torch.float64) / (2 * _GRID_POINTS)
        correct_counts = self.count_correct(alphas)
        max_counts = torch.tensor(levels, dtype=torch.float64) * len(self._rows) + 1e-9
        is_within_level = (
            correct_counts <= max_counts.clamp(min=correct_counts.min())[:, None]
        )  # [levels, alphas]
        return alphas[is_within_level.int().argmax(1)].tolist()  # the first, since the alphas descend
