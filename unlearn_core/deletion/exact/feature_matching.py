"""Matches recomputed features, whose rounding differs, to the rows that a ridge head was fitted to."""

import numpy as np
import torch

from unlearn_core.data.catalog import SampleTable, hash_rows
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.model_directory.ridge_ledger import RidgeLedger
from unlearn_core.model_directory.stored_features import StoredFeatures

_MAX_RELATIVE_DISTANCE = 0.1
"""The distance to the stored features, relative to their norm. bfloat16 rounding causes a few percent."""
_BATCH_SIZE = 8192


def restore_fitted_features(
    rows: DatasetView, listing: SampleTable, ledger: RidgeLedger, stored_features: StoredFeatures
) -> DatasetView:
    """Returns `rows`, with features that approximate a fitted row's replaced by the fitted ones.

    A row is replaced only by the entry that has its id, or by the nearest one of its group. The ledger's hash
    must then confirm the stored features together with the row's label.

    Args:
        rows: The features and labels of a request's data.
        listing: Their ids and groups.
        ledger: The head's ledger.
        stored_features: The features of its entries.
    """
    unmatched_indices = np.flatnonzero(~ledger.has_keys(ledger.hash_contents(rows)))
    row_indices, entry_numbers = _find_candidate_entries(listing.select(unmatched_indices), ledger)
    if not len(row_indices):
        return rows
    x = torch.cat([batch.x for batch in rows.batches()])
    row_indices, distances = unmatched_indices[row_indices], []
    for offset in range(0, len(row_indices), _BATCH_SIZE):
        fitted = torch.from_numpy(stored_features.read_features(entry_numbers[offset : offset + _BATCH_SIZE]))
        distances.append(
            (x[row_indices[offset : offset + _BATCH_SIZE]] - fitted).norm(dim=1) / fitted.norm(dim=1)
        )
    distance = torch.cat(distances).numpy()

    near = np.flatnonzero(distance <= _MAX_RELATIVE_DISTANCE)
    near = near[np.lexsort((distance[near], row_indices[near]))]
    nearest = near[np.unique(row_indices[near], return_index=True)[1]]
    if len(nearest):
        matched_indices = torch.from_numpy(row_indices[nearest])
        fitted = torch.from_numpy(stored_features.read_features(entry_numbers[nearest]))
        is_confirmed = torch.from_numpy(
            ledger.has_keys(ledger.hash_contents(DatasetView.from_array(fitted, rows.y[matched_indices])))
        )
        # A held-out copy of a fitted row has no entry, and must stay identical to it.
        fitted_by_digest = dict(
            zip(hash_rows(x[matched_indices[is_confirmed]].numpy()), fitted[is_confirmed], strict=True)
        )
        for index, digest in zip(
            unmatched_indices.tolist(), hash_rows(x[unmatched_indices].numpy()), strict=True
        ):
            if digest in fitted_by_digest:
                x[index] = fitted_by_digest[digest]
        x[matched_indices[is_confirmed]] = fitted[is_confirmed]
    return DatasetView.from_array(x, rows.y)


def _find_candidate_entries(listing: SampleTable, ledger: RidgeLedger) -> tuple[np.ndarray, np.ndarray]:
    """Returns row indices of `listing`, and the number of a candidate entry of `ledger` for each."""
    pairs = []
    groups = [None] * len(listing) if listing.groups is None else listing.groups.tolist()
    for index, (name, group) in enumerate(zip(listing.ids.tolist(), groups, strict=True)):
        entries = ledger.find_by_name("id", name)
        if group is not None and (not entries or listing.ids_are_row_numbers):
            entries += ledger.find_by_name("group", group)
        pairs += [(index, entry.number) for entry in ledger.select_present(entries)]
    row_indices, entry_numbers = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return row_indices, entry_numbers
