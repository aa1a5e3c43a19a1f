"""Selects the most memorised training samples."""

from collections.abc import Sequence

import torch

from unlearn_core import seeds
from unlearn_core.audits.attacks.membership import compute_log_odds
from unlearn_core.data.splits import Request, Split
from unlearn_core.models.classifier import Classifier


def split_folds(train: Split) -> list[Request]:
    """Returns a request for each of two random halves of `train`."""
    order = torch.randperm(len(train.rows), generator=seeds.generator("memorisation"))
    rows = train.rows.index.cpu()[order]
    return [Request("samples", tuple(rows[fold_index::2].sort().values.tolist())) for fold_index in range(2)]


def select_most_memorised(
    original: Classifier, fold_models: Sequence[Classifier], train: Split, count: int
) -> list[int]:
    """Returns the `count` rows whose true class gains most probability from training on them.

    This is the memorisation score of Feldman and Zhang (2020).

    Args:
        original: The model that was trained on all rows.
        fold_models: For each fold of `split_folds`, a model that was trained on the other one.
        train: The training rows.
        count: The number of row indices to return.
    """
    row_indices, gains = [], []
    for fold, model in zip(split_folds(train), fold_models, strict=True):
        fold_rows = train.divide(fold).forget
        seen, unseen = (
            compute_log_odds(classifier.over(fold_rows), fold_rows.y).sigmoid()
            for classifier in (original, model)
        )
        row_indices.append(fold_rows.index.cpu())
        gains.append(seen - unseen)
    order = torch.cat(gains).argsort(descending=True, stable=True)
    return sorted(torch.cat(row_indices)[order[:count]].tolist())
