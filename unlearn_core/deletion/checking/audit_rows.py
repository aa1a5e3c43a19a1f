"""Divides a data set into the rows that an audit forgets, retains and treats as unseen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unlearn_core.data.class_names import find_class_indices
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.content import ContentComparer
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.data.partitioning import RowFilter, RowRole, partition_dataset
from unlearn_core.data.sources import DataLocation, DataSource, named, open_source
from unlearn_core.deletion.previous_deletions import (
    build_deletion_filter,
    find_source_labels,
    validate_id_space,
)
from unlearn_core.deletion.request_data import RequestSamples, build_name_index, open_source_for_model
from unlearn_core.errors import InputError, format_names
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata


def open_train_and_test(
    path: Path,
    metadata: ModelMetadata,
    columns: ColumnNames,
    skip_unreadable: bool = False,
    tags: Sequence[int] = (),
) -> DataSource:
    """Opens the file, directory or named data set `path`, which must have a training and a test part."""
    if not path.exists() and metadata.pixels and named.recognises(DataLocation(str(path))):
        return open_source(DataLocation(str(path)))
    source = open_source_for_model(path, metadata, columns, skip_unreadable, tags)
    if not (source.marks_parts and source.train and source.test):
        raise InputError(
            f"an audit needs the training data and unseen data, and {source.name} has no "
            f"{'test' if source.train else 'training'} part. Give the folders train/ and test/, the arrays "
            "train_x and test_x with their labels, a split column, or shards named train-... and test-...",
            code="missing_split",
        )
    return source


@dataclass(frozen=True)
class AuditRows:
    """The rows of one audit. Each mask has an entry for each row of `train`."""

    train: RequestSamples
    unseen: RequestSamples
    forget: np.ndarray
    retain: np.ndarray
    copies: np.ndarray
    """Marks the other rows that duplicate one that is to be forgotten."""
    retained_duplicate_ids: list[str]
    """The ids of the identical ones among them that neither model has deleted."""
    deleted_classes: list[int]
    """The classes that this request or either model's metadata deletes."""
    notes: list[str]


def select_audit_rows(
    source: DataSource,
    metadata: ModelMetadata,
    model_directories: Mapping[str, ModelDirectory],
    classes: Sequence[int],
    sample_lists: Sequence[SampleList],
) -> AuditRows:
    """Finds the rows of a request, and leaves out all else that either model has deleted.

    Args:
        source: What `open_train_and_test` returned.
        metadata: That of `BEFORE`, with the preprocessing for this data.
        model_directories: `BEFORE` and `AFTER`, under those names.
        classes: The classes to forget, as `BEFORE` numbers them.
        sample_lists: The samples or groups to forget.
    """
    assert source.train and source.test
    train = RequestSamples(source, source.train, metadata)
    test = RequestSamples(source, source.test, metadata)
    names = build_name_index(source)
    request_filter = RowFilter(
        _match_lists(train, names, sample_lists), find_source_labels(source, metadata, classes)
    )
    deleted_classes = {
        role: list(find_class_indices(model_directory.metadata.deleted.classes, metadata.classes).values())
        for role, model_directory in model_directories.items()
    }
    filters = {
        role: replace(
            build_deletion_filter(role, model_directory, source, ()),
            labels=find_source_labels(source, metadata, deleted_classes[role]),
        )
        for role, model_directory in model_directories.items()
    }
    comparer = ContentComparer(None if source.width else metadata.pixels)
    # Only a ridge head can be proved exact, and its proof must cover near duplicates.
    has_ledger = model_directories["AFTER"].ledger is not None
    partition = partition_dataset(
        names, request_filter, RowFilter(), comparer, search_near="train" if has_ledger else "none"
    )
    forget, is_duplicate = partition.train.has_role(RowRole.FORGET), partition.train.is_duplicate
    notes, removed_classes = list(source.warnings), set(classes)
    deleted_train, deleted_test = np.zeros(len(train), bool), partition.test.is_listed
    for role, row_filter in filters.items():
        in_train, in_test = row_filter.select(names, partition)
        if (
            role == "BEFORE"
            and (already_deleted := in_train & forget).any()
            and _is_fully_certified(metadata)
        ):
            raise InputError(
                f"BEFORE's card says that it has already deleted {int(already_deleted.sum()):,} of the rows "
                "to forget. Check the order of the two models, and give as BEFORE one that still held them",
                code="already_deleted",
            )
        if other_count := int((in_train & ~forget & ~deleted_train).sum()):
            other_classes = [
                metadata.classes[label] for label in deleted_classes[role] if label not in removed_classes
            ]
            notes.append(
                f"{other_count:,} other training rows that {role}'s card lists as deleted were left out, and "
                "not "
                "audited." + (f" They include all of {format_names(other_classes)}." if other_classes else "")
            )
        deleted_train, deleted_test = deleted_train | in_train, deleted_test | in_test
        removed_classes.update(deleted_classes[role])
    unseen = test.select(partition.is_unseen & ~deleted_test)
    if not len(unseen):
        raise InputError(
            f"every test row of {source.name} is deleted, or is a copy of a training row", code="no_test_rows"
        )
    if seen_count := int((~deleted_test).sum()) - len(unseen):
        notes.append(f"{seen_count:,} test rows are copies of training rows, and were left out.")
    if is_duplicate.any():
        notes.append(
            f"{int(is_duplicate.sum()):,} other training rows are copies of rows to forget, and were left "
            "out."
        )
    remaining_ids = train.sample_table.ids[
        partition.train.has_role(RowRole.IDENTICAL) & ~deleted_train
    ].tolist()
    retain = ~(forget | deleted_train | is_duplicate)
    return AuditRows(
        train, unseen, forget, retain, is_duplicate, remaining_ids, sorted(removed_classes), notes
    )


def _match_lists(
    train: RequestSamples, names: SampleNameIndex, sample_lists: Sequence[SampleList]
) -> DeletionList:
    """Returns the entries of `sample_lists` as the data spells them. Each list must name a training row."""
    matched = []
    for sample_list in sample_lists:
        if sample_list.kind == "id":
            message_prefix = f"{sample_list.source} lists"
            validate_id_space(
                train.source,
                train.sample_table,
                train.metadata,
                train.metadata.row_numbers_of,
                message_prefix,
            )
        names.validate_all_matched(match := names.match_list(sample_list))
        if not names.get_masks(sample_list.kind, match.matched)[0].any():
            raise InputError(
                f"{sample_list.source} names only test rows of {train.name}, which no model trained on",
                code="empty_forget_set",
            )
        matched.append(DeletionList.from_names(sample_list.kind, match.matched))
    return DeletionList.union(matched)


def _is_fully_certified(metadata: ModelMetadata) -> bool:
    """Whether all deletions are certified. If not, the model may have been trained on some listed rows."""
    return all(deletion.is_certified for deletion in metadata.deletions)
