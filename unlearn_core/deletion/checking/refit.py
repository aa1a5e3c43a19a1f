"""Proves that a ridge head excludes some rows, by refitting it without them."""

import numpy as np
import torch
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import RidgeHead
from unlearn_core.training import ridge

_WEIGHT_TOLERANCE, _SUM_TOLERANCE = 2e-6, 1e-7
"""The rounding error allowed in a weight or a sum, relative to the refit's largest."""


def select_fitted_rows(model_directory: ModelDirectory, rows: DatasetView) -> DatasetView:
    """Returns those of `rows` that are in the ledger of `model_directory`, once for each entry."""
    ledger = model_directory.ledger
    assert ledger
    index_by_content = {content: index for index, content in enumerate(ledger.hash_contents(rows))}
    indices = [
        index
        for content, index in index_by_content.items()
        for _ in ledger.select_present(ledger.find_entries(content))
    ]
    return rows.select(torch.tensor(indices, dtype=torch.long))


def find_refit_mismatch(
    model_directory: ModelDirectory, rows: DatasetView, excluded: np.ndarray
) -> str | None:
    """Returns how a ridge head differs from a refit without the `excluded` rows, or None if it does not.

    The ledger only selects the rows of the refit, so a false one cannot make the weights agree.

    Args:
        model_directory: The model, which has a ledger.
        rows: The features of all training rows, with the model's class indices, or -1 where it has none.
        excluded: [n] marks the rows to forget, and their identical copies.
    """
    head_model, is_excluded = model_directory.model.without_backbone(), torch.from_numpy(excluded)
    assert isinstance(head_model.head, RidgeHead)
    forget, retain = (rows.select(mask & (rows.y >= 0)) for mask in (is_excluded, ~is_excluded))
    if len(forget) and (remaining_count := len(select_fitted_rows(model_directory, forget))):
        return f"its ledger still holds {remaining_count:,} of the rows to forget, or copies of them"
    retain = select_fitted_rows(model_directory, retain) if len(retain) else retain
    if not len(retain) or len(retain) != int(head_model.head.counts.sum()):
        return (
            f"it holds {int(head_model.head.counts.sum()):,} rows, and the data has {len(retain):,} from its "
            "ledger"
        )
    refit = head_model.clone()
    ridge.fit_head(refit, retain)
    assert isinstance(refit.head, RidgeHead)
    relative_error = _compute_relative_error(_flatten_head_weights(head_model), _flatten_head_weights(refit))
    if head_model.projection is not None or not relative_error <= _WEIGHT_TOLERANCE:
        return "its weights are not those of a refit without these rows"
    if not all(
        _compute_relative_error(total, refit.head.sums[name]) <= _SUM_TOLERANCE
        for name, total in head_model.head.sums.items()
    ):
        return "the sums that it stores are not those of a refit without these rows"
    if len(forget):  # one row among millions moves the weights by less than the tolerance
        ridge.fit_head(
            refit,
            DatasetView(
                rows.source, torch.cat([retain.index, forget.index]), torch.cat([retain.y, forget.y])
            ),
        )
        if (
            _compute_relative_error(_flatten_head_weights(head_model), _flatten_head_weights(refit))
            < relative_error
        ):
            return "its weights are closer to a fit with these rows than to one without"
    return None


def _flatten_head_weights(model: Classifier) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.head.parameters()])


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().max() / expected.abs().max())
