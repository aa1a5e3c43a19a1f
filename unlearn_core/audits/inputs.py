"""Builds the inputs of an audit, and separates its rows from those that tuning may attack.

A setting that is tuned against an attack on some rows may overfit to that attack and those rows. So tuning
gets a third of the forget set and the attacks that need no training. The audit gets the other rows, and
all attacks.
"""

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split
from unlearn_core.models.classifier import Classifier

_TUNING_FRACTION, _MIN_ROW_COUNT = 1 / 3, 30


def build_audit_inputs(
    request: Request,
    train: Split | DatasetView,
    validation: Split | DatasetView,
    original: Classifier,
    learns_features: bool,
    harm: DatasetView | None = None,
    *,
    exclude_tuning_rows: bool = False,
) -> AuditInputs:
    """Returns the `AuditInputs` with these fields. A `DatasetView` is a split without sub-classes.

    With `exclude_tuning_rows`, `train` and `harm` lose the rows that a search may have attacked.
    """
    if isinstance(train, DatasetView):
        train = Split(train, train.y, True)
    if isinstance(validation, DatasetView):
        validation = Split(validation, validation.y, False)
    tuning_rows = None
    if exclude_tuning_rows:
        tuning_rows = train.rows.select(compute_tuning_mask(train, request))
        train, harm = select_audit_split(train, request), split_harm_rows(harm)[1] if harm else None
    return AuditInputs(request, train, validation, original, learns_features, harm, tuning_rows)


def compute_tuning_mask(train: Split, request: Request) -> Tensor:
    """Returns a mask [n] of the forget rows that tuning may attack. A class with few rows gives none."""
    rows, is_covered = train.rows, train.get_forget_mask(request)
    random_values = torch.rand(rows.source.shape[0], generator=seeds.generator("tuning rows")).to(rows.device)
    group_index = {"classes": rows.y, "subclasses": train.subclass, "samples": is_covered.long()}[
        request.kind
    ]
    has_enough = group_index.bincount()[group_index] >= _MIN_ROW_COUNT
    return is_covered & has_enough & (random_values[rows.index] < _TUNING_FRACTION)


def select_audit_split(train: Split, request: Request) -> Split:
    """Returns `train` without the forget rows of `request` that tuning may attack."""
    return train.select(~compute_tuning_mask(train, request))


def select_tuning_split(train: Split, request: Request) -> Split:
    """Returns `train` without the audit's part of the forget set of `request`, if that can be divided."""
    tuning_mask = compute_tuning_mask(train, request)
    return train.select(tuning_mask | ~train.get_forget_mask(request)) if tuning_mask.any() else train


def split_harm_rows(rows: DatasetView) -> tuple[DatasetView, DatasetView]:
    """Splits `rows`, which show a harm, into the part for tuning, which may be empty, and the audit's."""
    is_tuning = (rows.index % 3 == 0) & (len(rows) >= _MIN_ROW_COUNT)
    return rows.select(is_tuning), rows.select(~is_tuning)
