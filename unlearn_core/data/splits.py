"""Training, validation and test splits: their selection, and their division into forget and retain."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView, rank_in_class


def select_holdout(
    labels: np.ndarray, fraction: float, groups: np.ndarray | None = None, purpose: str = "validation"
) -> np.ndarray:
    """Returns a mask [n] of the rows to hold out, which leaves every class some rows.

    Args:
        labels: [n] each row's class. Without `groups`, the holdout is stratified by class.
        fraction: The fraction of the rows to hold out.
        groups: [n] each row's group. A group is held out entirely or not at all.
        purpose: The seed label, so that the validation and test splits are independent.
    """
    if groups is not None:
        return _select_holdout_groups(labels, fraction, groups, purpose)
    counts = np.bincount(labels)
    quota = np.minimum(np.maximum(np.round(counts * fraction), 1), counts - 1)
    return rank_in_class(torch.from_numpy(labels), seeds.generator(purpose)).numpy() < quota[labels]


def select_validation_from_test(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Returns a mask [n] of the test rows that serve as validation data for an imported model.

    Args:
        labels: [n] each row's class. The rows are spread over the classes, even if each has only one.
        fraction: The fraction of the rows to hold out.
    """
    ranks = rank_in_class(torch.from_numpy(labels), seeds.generator("validation")).numpy()
    order = np.lexsort((ranks, labels))  # by class, and at random within one
    # Three rows are the fewest that leave some outside a forgotten class.
    count = max(round(fraction * len(labels)), min(3, len(labels) // 2))
    mask = np.zeros(len(labels), bool)
    mask[order[np.linspace(0, len(labels), count, endpoint=False).astype(int)]] = True
    return mask


def _select_holdout_groups(
    labels: np.ndarray, fraction: float, groups: np.ndarray, purpose: str
) -> np.ndarray:
    """Selects `groups` in hash order, so that adding or removing one moves few others."""
    rows_by_group: dict[str, list[int]] = {}
    for row, group in enumerate(groups.tolist()):
        rows_by_group.setdefault(group, []).append(row)
    remaining_counts, mask, holdout_count = np.bincount(labels), np.zeros(len(labels), bool), 0
    for group in sorted(
        rows_by_group, key=lambda name: hashlib.sha256(f"{purpose}:{name}".encode()).digest()
    ):
        if holdout_count >= fraction * len(labels):
            break
        classes, counts = np.unique(labels[rows_by_group[group]], return_counts=True)
        if (counts < remaining_counts[classes]).all():
            remaining_counts[classes] -= counts
            mask[rows_by_group[group]] = True
            holdout_count += len(rows_by_group[group])
    return mask


RequestKind = Literal["classes", "subclasses", "samples"]
"""What a request to forget names."""


@dataclass(frozen=True)
class Request:
    """What to forget: class numbers, sub-class numbers, or rows of the training split."""

    kind: RequestKind
    items: tuple[int, ...]
    harmful: bool = False
    """Whether these samples are poisoned or mislabelled, so that their effect must be removed."""
    duplicates: tuple[int, ...] = ()
    """Other rows of the training split that duplicate forgotten ones. They are in neither set."""
    test_rows: tuple[int, ...] = ()
    """The test rows that are listed or duplicate forgotten ones, if validation draws on the test part."""

    @classmethod
    def union(cls, requests: Sequence["Request"]) -> "Request":
        """Returns one request for all that several requests of one kind name."""
        items = sorted({item for request in requests for item in request.items})
        duplicates = sorted({row for request in requests for row in request.duplicates})
        test_rows = sorted({row for request in requests for row in request.test_rows})
        return cls(requests[0].kind, tuple(items), requests[0].harmful, tuple(duplicates), tuple(test_rows))


@dataclass(frozen=True)
class Split:
    """The training, validation or test rows of a data set."""

    rows: DatasetView
    subclass: Tensor
    """[n] each row's sub-class, or its class if the data has no sub-classes."""
    is_training_split: bool
    """Whether the `items` of a request for samples are indices into these rows."""

    def select(self, mask: Tensor) -> "Split":
        """Returns the rows that `mask` [n] selects."""
        return Split(self.rows.select(mask), self.subclass[mask], self.is_training_split)

    def get_forget_mask(self, request: Request) -> Tensor:
        """Returns a mask [n] of the rows that `request` names."""
        items = torch.tensor(request.items, dtype=torch.long, device=self.rows.device)
        if request.kind == "samples":
            return torch.isin(self.rows.index, items) & self.is_training_split
        return torch.isin(self.rows.y if request.kind == "classes" else self.subclass, items)

    def get_removal_mask(self, request: Request) -> Tensor:
        """Returns a mask [n] of the rows that a request names, and of their duplicates."""
        covered = self.get_forget_mask(request)
        if rows := request.duplicates if self.is_training_split else request.test_rows:
            return covered | torch.isin(self.rows.index, torch.tensor(rows, device=self.rows.device))
        return covered

    def divide(self, request: Request) -> "ForgetRetainSplit":
        """Returns the rows that a request names, and those that stay."""
        return ForgetRetainSplit(
            self.rows.select(self.get_forget_mask(request)), self.rows.select(~self.get_removal_mask(request))
        )


@dataclass(frozen=True)
class ForgetRetainSplit:
    """The rows of a split, divided into those that a request names and those that are retained."""

    forget: DatasetView
    retain: DatasetView


def get_sibling_mask(retain: DatasetView, forget: DatasetView) -> Tensor:
    """Returns a mask [n] of the rows of `retain` whose class occurs in `forget`."""
    return torch.isin(retain.y, forget.y.unique())
