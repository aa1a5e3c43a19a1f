"""Fits a `ridge` head in closed form, and adds or removes rows incrementally."""

import copy

import torch

from unlearn_core import pass_counter
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.errors import InputError
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import RidgeHead

VERSION = 1
"""The version of a fit in a store's keys. It is independent of the training loop's."""
_MAX_RELATIVE_ERROR = 1e-6
"""The maximum rounding error of a weight against a refit, as a fraction of the largest weight."""
_MAX_SAFE_CANCELLATION_RATIO = 1e2
"""Sums whose peak is at most this multiple of their value are precise enough."""
_MIN_FATAL_CANCELLATION_RATIO = 1e13
"""Sums whose peak is at least this multiple of their value are dominated by rounding error."""


class PrecisionLossError(InputError):
    """Subtracting very large rows caused catastrophic cancellation in the head's sums."""

    def __init__(self) -> None:
        super().__init__(
            "a removed row holds values so much larger than the others that rounding has spoilt the head's "
            "sums, so subtracting it would not give the refit",
            code="precision_loss",
        )


def fit_head(model: Classifier, rows: DatasetView) -> None:
    """Resets the ridge head of `model`, and fits it to `rows`."""
    head = _get_ridge_head(model)
    for accumulator in (head.gram, head.moments, head.peak):
        accumulator.zero_()
    try:
        _update_head(model, rows, sign=1)
    except torch.linalg.LinAlgError as error:
        max_magnitude = max(float(batch.x.abs().max()) for batch in rows.batches())
        raise InputError(
            f"the ridge head cannot be fitted to features as large as {max_magnitude:.3g}; leave out rows "
            "that hold a fill value, scale the features down, or raise model.ridge",
            code="precision_loss",
        ) from error


def add_rows(model: Classifier, rows: DatasetView) -> None:
    """Adds `rows` to the sums of the ridge head of `model`, and solves for its weights."""
    _update_head(model, rows, sign=1)


def remove_rows(model: Classifier, rows: DatasetView) -> None:
    """Subtracts `rows` from the ridge head, or raises `PrecisionLossError` and leaves `model` unusable.

    Args:
        model: It is changed in place.
        rows: A subset of the rows that it was fitted to. Only their count per class can be checked here.
    """
    head = _get_ridge_head(model)
    counts = rows.y.bincount(minlength=model.classes)
    if (is_excess := counts > head.counts).any():
        label = int(is_excess.nonzero()[0])
        raise InputError(
            f"cannot remove more rows of a class than were fitted: {int(counts[label])} rows of class "
            f"{label} requested, {float(head.counts[label]):.0f} fitted",
            code="too_few_rows",
        )
    try:
        _update_head(model, rows, sign=-1)
    except torch.linalg.LinAlgError as error:
        raise PrecisionLossError from error
    validate_precision(model)


def validate_precision(model: Classifier) -> None:
    """Raises `PrecisionLossError` if removals have left too much rounding error in the head of `model`."""
    try:
        is_precise = _is_within_tolerance(_get_ridge_head(model))
    except torch.linalg.LinAlgError as error:
        raise PrecisionLossError from error
    if not is_precise:
        raise PrecisionLossError


def _is_within_tolerance(head: RidgeHead) -> bool:
    """Returns whether the weights of `head` match a refit's, despite rounding at the sums' peak."""
    cancellation_ratio = float((head.peak / (head.gram.diagonal().clamp(min=0) + head.strength)).max())
    if not _MAX_SAFE_CANCELLATION_RATIO < cancellation_ratio < _MIN_FATAL_CANCELLATION_RATIO:
        return cancellation_ratio <= _MAX_SAFE_CANCELLATION_RATIO
    # With s = √peak, rounding has moved ZᵀZ by about ε s sᵀ and ZᵀT by about ε s √n. This is the first-order
    # effect of that on the solution, with the errors taken as independent.
    factor, scale = head.compute_cholesky_factor(), head.peak.sqrt()
    weights = torch.cholesky_solve(head.moments, factor)
    residuals = (scale[:, None] * weights).norm(dim=0).max() + scale[-1]
    gain = (torch.cholesky_inverse(factor) * scale).norm(dim=1).max()
    return bool(
        torch.finfo(torch.float64).eps * gain * residuals <= _MAX_RELATIVE_ERROR * weights.abs().max()
    )


def _get_ridge_head(model: Classifier) -> RidgeHead:
    assert isinstance(model.head, RidgeHead)
    return model.head


@torch.no_grad()
def _update_head(model: Classifier, rows: DatasetView, sign: int) -> None:
    # In float32 a row's activations depend on its batch, so a subtraction would not cancel the addition.
    head, neck = _get_ridge_head(model), copy.deepcopy(model.neck).double()
    for batch in model.extract_features(rows).batches(2048):
        pass_counter.add_forward_passes(len(batch.y))
        head.update_sums(neck(batch.x.double()), batch.y, sign)
    head.solve()
    model.projection = None
    model.eval()
