"""Removes rows from a ridge head. The ledger selects them, so each is subtracted once and as fitted."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.partitioning import RowFilter, partition_dataset
from unlearn_core.deletion.checks import PredictionComparison
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.exact.feature_matching import restore_fitted_features
from unlearn_core.deletion.exact.ledger_matcher import LedgerMatcher
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.deletion.requested_rows import RequestedRows
from unlearn_core.errors import InputError
from unlearn_core.model_directory.content_ledger import ContentLedger
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import FEATURES_DIRECTORY, DuplicateRecord
from unlearn_core.model_directory.receipt import UNCERTIFIED_STATUSES, EntryStatus
from unlearn_core.model_directory.ridge_ledger import LedgerEntry, RidgeLedger
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import RidgeHead
from unlearn_core.pipeline.apply import apply_method
from unlearn_core.pipeline.guarantee import RowFacts, WeightFacts, decide_guarantee
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.training import ridge

EntryIndices = dict[int, int]
"""Maps the number of each ledger entry to remove to its row index in the request's data."""
EntryRows = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""Maps the number of each ledger entry to remove to its features and label."""


class ExactDeletion:
    """Applies one request to a ridge head."""

    def __init__(self, context: DeletionContext) -> None:
        assert context.model_directory.ledger
        self._context, self._receipt, self._metadata = (
            context,
            context.receipt,
            context.model_directory.metadata,
        )
        self._ledger, self._head_model = (
            context.model_directory.ledger,
            context.model_directory.model.without_backbone(),
        )
        assert isinstance(self._head_model.head, RidgeHead)
        self._fitted_row_count = int(self._head_model.head.counts.sum())
        self._samples = RequestSamples.from_whole_table(context.data, self._metadata)
        self.copies: list[DuplicateRecord] = []
        """The identical copies of its rows that this request leaves in the head."""
        self.duplicates = DeletionList()
        """The names of the duplicates that it removes."""

    def run(self) -> ModelDirectory | None:
        """Returns the new model, or None if the request has failed."""
        context, receipt = self._context, self._receipt
        if context.classes:
            rows, row_indices = self._find_class_rows()
        elif (listed_indices := self._find_listed_rows()) is None:
            return None
        else:
            rows, row_indices = self._rows, listed_indices
        self._validate_removed_count(len(row_indices))
        content_ledger, entry_rows = self._add_duplicates(rows, row_indices)
        self._restore_missing_rows(entry_rows, content_ledger)
        self._validate_removed_count(len(entry_rows))
        removed_rows, ledger = (
            _stack_rows(entry_rows.values()) if entry_rows else rows.select(slice(0)),
            self._ledger.mark_removed(entry_rows),
        )
        head_model = self._remove_rows(removed_rows, ledger)
        self._check_classes_are_empty(head_model)
        if len(removed_rows):
            predictions = PredictionComparison.from_models(removed_rows, self._head_model, head_model)
            receipt.measured.append(predictions.compute_accuracy("the rows that were taken out"))
        content_ledger = content_ledger.without_rows(entry_rows)
        receipt.manifest = content_ledger.summarize_manifest(context.content_ledger)
        self._record_guarantee(ledger, row_indices, content_ledger, entry_rows)
        result = context.model_directory.replace_model(
            head_model.with_backbone(context.model_directory.model.backbone), ledger
        )
        return replace(result, content_ledger=content_ledger)

    def _add_duplicates(
        self, rows: DatasetView, row_indices: EntryIndices
    ) -> tuple[ContentLedger, EntryRows]:
        """Returns the updated content ledger, and the rows at `row_indices` with their duplicates."""
        context, samples = self._context, self._samples
        requested_rows, names = RequestedRows.from_context(context), context.data_names
        if len(samples) > len(names.listings[0]):
            names = samples.row_names
        content_ledger = requested_rows.record_deletion(has_all_rows=False)
        forget_filter = requested_rows.row_filter
        if not context.classes:  # An extract may lack the names, so that only content identifies its rows.
            hashes = self._content_hashes
            named_hashes = {hashes[index] for index in np.flatnonzero(forget_filter.select_listed(names)[0])}
            unnamed = [index for index in row_indices.values() if hashes[index] not in named_hashes]
            forget_filter = replace(forget_filter, train_indices=unnamed)
        partition = partition_dataset(names, forget_filter, RowFilter(), context.row_cache)
        content_ledger, self.duplicates = requested_rows.record_duplicates(content_ledger, partition)
        entry_rows = _select_entry_rows(rows, row_indices)
        if partition.train.is_duplicate.any():
            duplicate_rows = self._to_fitted_rows(samples.select(partition.train.is_duplicate))
            entry_rows |= _select_entry_rows(
                duplicate_rows,
                _find_present_entries(self._ledger, self._ledger.hash_contents(duplicate_rows)),
            )
        if context.options.retain and context.retained_source is not context.data and not context.classes:
            # The manifest leads from these duplicates to their entries.
            partition = partition_dataset(
                context.retained_names,
                RowFilter(
                    DeletionList(
                        groups=self._receipt.removed.groups,
                        ids=self._receipt.removed.ids if self._metadata.own_ids else [],
                    )
                ),
                RowFilter(),
                context.row_cache,
                requested_rows.sample_tables,
            )
            content_ledger, self.duplicates = requested_rows.record_duplicates(content_ledger, partition)
        return content_ledger, entry_rows

    def _restore_missing_rows(self, entry_rows: EntryRows, content_ledger: ContentLedger) -> None:
        """Adds to `entry_rows` the stored features of each row to remove that --data lacks."""
        listed_numbers = {
            entry.number
            for outcome in self._receipt.ids
            for entry in self._ledger.select_present(self._ledger.find_by_name(outcome.kind, outcome.name))
        }
        entry_numbers = sorted(
            {*listed_numbers, *content_ledger.find_deleted_in_manifest()} - entry_rows.keys()
        )
        if not (entry_numbers and (stored_features := self._context.model_directory.kept)):
            return
        features = torch.from_numpy(stored_features.read_features(np.array(entry_numbers)))
        scores = self._head_model.over(
            DatasetView.from_array(features, torch.zeros(len(entry_numbers), dtype=torch.long))
        )
        # The ledger hashes features with their label, so labels are tried in order of falling score.
        pending = torch.arange(len(entry_numbers))
        for labels in scores.argsort(dim=1, descending=True).T:
            contents = self._ledger.hash_contents(DatasetView(features, pending, labels[pending]))
            for index, content in zip(pending.tolist(), contents, strict=True):
                if LedgerEntry(entry_numbers[index], content) in self._ledger.find_entries(content):
                    entry_rows[entry_numbers[index]] = features[index], labels[index]
            pending = pending[[entry_numbers[index] not in entry_rows for index in pending.tolist()]]
            if not len(pending):
                break
        if len(pending):
            raise InputError(
                f"{FEATURES_DIRECTORY}/ of the model folder is damaged: {len(pending):,} rows match no entry",
                code="damaged_model",
            )
        self._receipt.notes.append(
            f"{len(entry_numbers):,} rows that --data lacks were taken from {FEATURES_DIRECTORY}/."
        )

    @cached_property
    def _rows(self) -> DatasetView:
        return self._to_fitted_rows(self._samples)

    def _to_fitted_rows(self, samples: RequestSamples, labels: np.ndarray | None = None) -> DatasetView:
        model_directory = self._context.model_directory
        rows = model_directory.to_training_features(samples.to_dataset(labels))
        return (
            restore_fitted_features(rows, samples.sample_table, self._ledger, model_directory.kept)
            if model_directory.kept
            else rows
        )

    @cached_property
    def _content_hashes(self) -> list[int]:
        return self._ledger.hash_contents(self._rows)

    def _find_class_rows(self) -> tuple[DatasetView, EntryIndices]:
        samples, labels = self._context.select_forget_classes(self._samples)
        rows = self._to_fitted_rows(samples, labels)
        return rows, _find_present_entries(self._ledger, self._ledger.hash_contents(rows))

    def _find_listed_rows(self) -> EntryIndices | None:
        """Returns the rows that the lists name, or None if some entry is not in the ledger."""
        matcher = LedgerMatcher(self._ledger, self._metadata, self._samples, lambda: self._content_hashes)
        sample_lists = self._context.read_sample_lists(self._samples)
        outcomes = matcher.match_lists(sample_lists)
        if self._context.options.skip_unknown:
            matcher.validate_no_near_misses(outcomes)
        if not self._context.record_outcomes(outcomes, "the model's ledger", self._samples.row_names):
            return None
        index_by_content, row_indices = (
            {content: index for index, content in enumerate(self._content_hashes)},
            {},
        )
        for outcome in outcomes:
            entries = self._ledger.select_present(self._ledger.find_by_name(outcome.kind, outcome.name))
            missing_count = sum(entry.content not in index_by_content for entry in entries)
            if missing_count and not self._context.model_directory.kept:
                raise InputError(
                    f"{self._samples.name} lacks {missing_count} of the {len(entries)} rows that the model "
                    f"was trained on for {outcome.kind} {outcome.name!r}, or their features or labels differ "
                    "from those it was trained on. Removing other values would corrupt the model",
                    code="missing_rows",
                )
            row_indices.update(
                {
                    entry.number: index_by_content[entry.content]
                    for entry in entries
                    if entry.content in index_by_content
                }
            )
        return row_indices

    def _validate_removed_count(self, removed_count: int) -> None:
        options = self._context.options
        if not (options.ids or options.classes) and 2 * removed_count > self._fitted_row_count:
            raise InputError(
                f"with neither --ids nor --classes, every row of {self._samples.name} would go, which is "
                f"{removed_count:,} of the {self._fitted_row_count:,} that the model holds. Name what is to "
                "go with --ids",
                code="missing_request",
            )
        if removed_count == self._fitted_row_count:
            raise InputError(
                f"this would remove all {removed_count:,} rows that the model holds, and leave no model",
                code="empty_retain_set",
            )

    def _remove_rows(self, removed_rows: DatasetView, ledger: RidgeLedger) -> Classifier:
        """Returns the head without `removed_rows`: by subtraction, or by a refit if that loses precision."""
        head_model, classes = self._head_model.clone(), range(len(self._metadata.classes))
        try:
            if len(removed_rows):
                request = UnlearningRequest(
                    "samples", (), classes, {"forget": removed_rows}, removed_rows.input_shape
                )
                head_model = apply_method(self._context.method, self._head_model, request, seed=0).model
            self._receipt.notes.append(f"{len(removed_rows):,} rows were subtracted from the head.")
        except ridge.PrecisionLossError as error:
            has_labels = self._samples.labels is not None
            retained_indices = _find_present_entries(ledger, self._content_hashes) if has_labels else {}
            if len(retained_indices) < self._fitted_row_count - len(removed_rows):
                raise InputError(
                    f"{error}. Give all the training data as --data, to fit it afresh", code="precision_loss"
                ) from error
            ridge.fit_head(head_model, self._rows.select(_to_index_tensor(retained_indices.values())))
            self._receipt.notes.append(
                f"{len(removed_rows):,} rows went, and held values too large to subtract. The head was "
                f"fitted afresh to the {len(retained_indices):,} rows that stay."
            )
        return head_model

    def _check_classes_are_empty(self, head_model: Classifier) -> None:
        assert isinstance(head_model.head, RidgeHead)
        for label in self._context.classes:
            if remaining_count := int(head_model.head.counts[label]):
                self._receipt.problems.append(
                    f"The model was trained on {remaining_count:,} more rows of "
                    f"{self._metadata.classes[label]!r} than --data holds in the same form. An exact "
                    "deletion needs them all; `--method pulse` does not."
                )

    def _record_guarantee(
        self,
        ledger: RidgeLedger,
        row_indices: EntryIndices,
        content_ledger: ContentLedger,
        entry_rows: EntryRows,
    ) -> None:
        """Collects the duplicates that remain in the head, and records the result of `decide_guarantee`."""
        receipt = self._receipt
        duplicated_names = self._find_copies(ledger, row_indices)
        receipt.mark_partly_removed(duplicated_names)
        unchecked = [
            row for number, row in entry_rows.items() if not receipt.ids or number not in row_indices
        ]
        hidden_copies = (
            [] if content_ledger.manifest is not None else self._find_by_features(ledger, unchecked)
        )
        self.copies += [DuplicateRecord(entry=number) for number in hidden_copies]
        if any(outcome.status == "held_out" for outcome in receipt.ids):
            receipt.not_measured.append(
                "Copies of held-out rows whose features have since been computed again."
            )
        earlier_copies = [copy for deletion in self._metadata.deletions for copy in deletion.copies]
        remaining_copies = {
            copy.entry: copy
            for copy in (*earlier_copies, *self.copies)
            if copy.entry is not None and copy.entry not in ledger.removed
        }
        remaining_ids = dict.fromkeys(content_ledger.find_deleted_in_manifest()) | {
            entry: copy.id for entry, copy in remaining_copies.items()
        }
        row_facts = RowFacts(list(remaining_ids.values()), receipt.get_unmatched_names())
        weight_facts = WeightFacts("refit", "checkpoint" if self._metadata.may_have_seen_data else None)
        receipt.record_guarantee(
            decide_guarantee(row_facts, self._metadata.add_trusted_entries(weight_facts))
        )
        if remaining_copies:
            receipt.mark_partly_removed(self._find_unverifiable_names(remaining_copies, row_indices))
        if weight_facts.exposure or hidden_copies or remaining_ids.keys() - remaining_copies.keys():
            certified = [outcome for outcome in receipt.ids if outcome.status not in UNCERTIFIED_STATUSES]
            receipt.mark_partly_removed({(outcome.kind, outcome.name) for outcome in certified})
        receipt.record_duplicate_limits()

    def _find_by_features(
        self, ledger: RidgeLedger, rows: Collection[tuple[torch.Tensor, torch.Tensor]]
    ) -> list[int]:
        """Returns the entries that the head still holds, and that have the features of one of `rows`."""
        if not rows:
            return []
        matches = ledger.find_contents_by_features(_stack_rows(rows), len(self._metadata.classes))
        contents = [content for row_contents in matches for content in row_contents]
        return sorted(_find_present_entries(ledger, contents).keys() - {copy.entry for copy in self.copies})

    def _find_unverifiable_names(
        self, remaining_numbers: Collection[int], row_indices: EntryIndices
    ) -> set[tuple[str, str]]:
        """Returns the listed names without rows in the data whose deletion left `remaining_numbers`."""
        affected_names = {
            (kind, name)
            for deletion in self._metadata.deletions
            if any(copy.entry in remaining_numbers for copy in deletion.copies)
            for kind in ("id", "group")
            for name in deletion.deleted.get_names(kind)
        }
        outcomes = [
            outcome for outcome in self._receipt.ids if (outcome.kind, outcome.name) in affected_names
        ]
        return {name for name, rows in self._group_indices_by_name(outcomes, row_indices).items() if not rows}

    def _find_copies(self, ledger: RidgeLedger, row_indices: EntryIndices) -> set[tuple[str, str]]:
        """Sets `copies` to the identical rows still in the head, and returns the listed names with any."""
        if not self._receipt.ids:
            return set()
        rows_by_name = self._group_indices_by_name(self._receipt.ids, row_indices)
        listed_indices = sorted(set[int]().union(*rows_by_name.values()))
        rows = self._rows.select(_to_index_tensor(listed_indices))
        contents_by_index = dict(
            zip(
                listed_indices,
                ledger.find_contents_by_features(rows, len(self._metadata.classes)),
                strict=True,
            )
        )
        find_present = cache(lambda content: ledger.select_present(ledger.find_entries(content)))
        duplicated_names, duplicated_contents = set(), set[int]()
        for name, name_indices in rows_by_name.items():
            contents = {entry.content for entry in ledger.find_by_name(*name) if entry.number >= 0}
            contents.update(content for index in name_indices for content in contents_by_index[index])
            if remaining_contents := set(filter(find_present, contents)):
                duplicated_names.add(name)
                duplicated_contents |= remaining_contents
        duplicate_entries = sorted(
            entry for content in duplicated_contents for entry in find_present(content)
        )
        ids = self._find_entry_ids(ledger, duplicate_entries)
        self.copies = [
            DuplicateRecord(id=ids.get(entry.number), entry=entry.number) for entry in duplicate_entries
        ]
        return duplicated_names

    def _group_indices_by_name(
        self, outcomes: Sequence[EntryStatus], row_indices: EntryIndices
    ) -> dict[tuple[str, str], set[int]]:
        """Returns the row indices in the data of each name in `outcomes`, whether trained on or not."""
        listing, indices_by_name = self._samples.sample_table, dict[tuple[str, str], set[int]]()
        for outcome in outcomes:
            entry_numbers = [entry.number for entry in self._ledger.find_by_name(outcome.kind, outcome.name)]
            indices_by_name[outcome.kind, outcome.name] = {
                row_indices[number] for number in entry_numbers if number in row_indices
            }
        has_ledger_ids = not listing.ids_are_row_numbers or bool(self._metadata.row_numbers_of)
        for kind, column in (("id", listing.ids if has_ledger_ids else None), ("group", listing.groups)):
            for index, name in enumerate(() if column is None else column.tolist()):
                if (kind, name) in indices_by_name:
                    indices_by_name[kind, name].add(index)
        return indices_by_name

    def _find_entry_ids(self, ledger: RidgeLedger, entries: Collection[LedgerEntry]) -> dict[int, str]:
        """Returns the id of each entry that the data names. The ledger itself holds only hashes of ids."""
        if not entries:
            return {}
        has_same_content = np.isin(self._content_hashes, [entry.content for entry in entries])
        names = self._samples.sample_table.ids[has_same_content].tolist()
        return {entry.number: name for name in names for entry in ledger.find_by_name("id", name)}


def _to_index_tensor(indices: Collection[int]) -> torch.Tensor:
    return torch.tensor(list(indices), dtype=torch.long)


def _select_entry_rows(rows: DatasetView, row_indices: EntryIndices) -> EntryRows:
    batches = rows.select(_to_index_tensor(row_indices.values())).batches() if row_indices else ()
    return dict(
        zip(
            row_indices, (row for batch in batches for row in zip(batch.x, batch.y, strict=True)), strict=True
        )
    )


def _stack_rows(entry_rows: Collection[tuple[torch.Tensor, torch.Tensor]]) -> DatasetView:
    features, labels = zip(*entry_rows, strict=True)
    return DatasetView.from_array(torch.stack(features), torch.stack(labels))


def _find_present_entries(ledger: RidgeLedger, contents: Sequence[int]) -> EntryIndices:
    """Maps each entry that the head holds, and whose hash is in `contents`, to its index there."""
    index_by_content = {content: index for index, content in enumerate(contents)}
    return {
        entry.number: index
        for content, index in index_by_content.items()
        for entry in ledger.select_present(ledger.find_entries(content))
    }
