"""The rows of `--data` that a request names: their content digests, and the duplicates found for them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.content import match_digests
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.partitioning import Partition, RowFilter, RowRole
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.previous_deletions import find_source_labels
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.errors import format_names
from unlearn_core.model_directory.content_ledger import ContentLedger

_MAX_NAMES = 100


@dataclass(frozen=True, eq=False)
class RequestedRows:
    """The named rows of the training part and of the test part of `--data`, in that order."""

    context: DeletionContext
    row_filter: RowFilter
    masks: list[np.ndarray]
    sample_tables: list[SampleTable]
    digests: list[np.ndarray]

    @classmethod
    def from_context(cls, context: DeletionContext) -> Self:
        """Finds and hashes the rows. The receipt of `context` must already name what the request removes."""
        source, metadata, names = (
            context.data,
            context.model_directory.metadata,
            context.data_names,
        )
        samples, removed = RequestSamples.from_train_part(source, metadata), context.receipt.removed
        if context.classes and samples.labels is None:  # Unlabelled data is all of the one class.
            row_filter = RowFilter(labels=np.unique(samples.sample_table.labels).tolist())
        else:
            has_ids = not removed.ids or samples.has_model_ids or not metadata.own_ids
            row_filter = RowFilter(
                removed if has_ids else DeletionList(groups=removed.groups),
                find_source_labels(source, metadata, context.classes),
            )
        masks = [
            is_listed | np.isin(listing.labels, list(row_filter.labels))
            for listing, is_listed in zip(names.listings, row_filter.select_listed(names), strict=True)
        ]
        listings = [listing.select(mask) for listing, mask in zip(names.listings, masks, strict=True)]
        digests = [context.row_cache.compute_digests(listing) for listing in listings]
        return cls(context, row_filter, masks, listings, digests)

    def record_deletion(self, has_all_rows: bool) -> ContentLedger:
        """Returns the input model's content ledger, with these rows as deleted.

        A name counts as recorded by content only if all its rows are known. Any other stays name-only.

        Args:
            has_all_rows: Whether the request has all the training data. If not, --data may hold only a
                sample of a class or a group.
        """
        context, receipt = self.context, self.context.receipt
        ledger = context.content_ledger.with_deletion(receipt.removed, np.concatenate(self.digests))
        present = context.data_names.select_names(self.masks)
        present |= {("class", name) for name in receipt.removed.classes}
        # The data may hold only a remainder of the rows of an entry that an earlier request removed.
        repeated = {(entry.kind, entry.name) for entry in receipt.ids if entry.status.startswith("already")}
        for kind in ("class", "id", "group"):
            names = receipt.removed.get_names(kind)
            is_complete = context.is_model_input(context.data) and (kind == "id" or has_all_rows)
            recorded = [
                name
                for name, row_count in zip(names, ledger.count_trained_rows(kind, names), strict=True)
                if row_count or (is_complete and (kind, name) in present and (kind, name) not in repeated)
            ]
            ledger = ledger.with_recorded_names(DeletionList.from_names(kind, recorded))
        return ledger

    def record_duplicates(
        self, ledger: ContentLedger, partition: Partition
    ) -> tuple[ContentLedger, DeletionList]:
        """Names the duplicates of `partition` in the receipt. Returns `ledger` with them, and their ids."""
        context, train = self.context, partition.train
        receipt = context.receipt
        for role, kind in ((RowRole.IDENTICAL, "identical copies"), (RowRole.NEAR, "near duplicates")):
            named = set(receipt.duplicates)
            if ids := [
                name for name in train.sample_table.ids[train.has_role(role)].tolist() if name not in named
            ]:
                receipt.duplicates += ids
                receipt.notes.append(
                    f"{len(ids):,} {kind} of deleted rows were removed with them: "
                    f"{format_names(ids, _MAX_NAMES)}."
                )
        # A row that is held out now was trained on if it has a training copy, or if the manifest has it.
        masks = [mask.copy() for mask in self.masks]
        for mask, digests in zip(masks, self.digests, strict=True):
            is_duplicated = match_digests(digests, partition.duplicated_digests)
            mask[mask.copy()] = is_duplicated | context.content_ledger.is_in_manifest(digests)
        receipt.replace_status("held_out", "removed", context.data_names.select_names(masks))
        duplicates = DeletionList(ids=[] if train.sample_table.ids_are_row_numbers else receipt.duplicates)
        ledger = ledger.with_deletion(duplicates, partition.deleted_digests)
        if context.is_model_input(context.data):
            ledger = ledger.with_recorded_names(duplicates)
        return ledger, duplicates
