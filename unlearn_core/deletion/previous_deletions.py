"""Selects the rows of a data source that a model's previous deletions name."""

from collections.abc import Collection

import numpy as np

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.class_names import find_class_indices
from unlearn_core.data.partitioning import RowFilter
from unlearn_core.data.sources import DataSource
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.errors import InputError
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata


def build_deletion_filter(
    role: str, model_directory: ModelDirectory, source: DataSource, classes: Collection[int]
) -> RowFilter:
    """Returns the filter for all that a model has deleted, by name and by content. The data may lack some.

    Args:
        role: The model's name in messages.
        model_directory: The model.
        source: The data, which has a training part.
        classes: The model's deleted classes.
    """
    metadata, ledger = model_directory.metadata, model_directory.content_ledger
    if metadata.deleted.subclasses:
        raise InputError(
            f"{role} has had sub-classes deleted, whose rows cannot be told here; use a sweep",
            code="needs_superclasses",
        )
    assert source.train is not None
    validate_deleted_names(role, metadata, source, source.train)
    labels = find_source_labels(source, metadata, classes)
    return RowFilter(
        metadata.excluded_from_training, labels, has_content=ledger.is_deleted if ledger else None
    )


def find_source_labels(source: DataSource, metadata: ModelMetadata, classes: Collection[int]) -> list[int]:
    """Returns the labels, as `source` numbers them, that mean one of the model's `classes`."""
    if not classes:
        return []
    samples = RequestSamples.from_train_part(source, metadata)
    in_train = samples.sample_table.labels[np.isin(samples.require_labels(), list(classes))]
    by_name = find_class_indices([metadata.classes[label] for label in classes], source.labels)
    return sorted({*np.unique(in_train).tolist(), *by_name.values()})


def validate_deleted_names(
    role: str, metadata: ModelMetadata, source: DataSource, train: SampleTable
) -> None:
    """Raises `InputError` if the deleted ids or groups of `metadata` cannot be matched in `train`."""
    deleted = metadata.excluded_from_training
    if deleted.groups and train.groups is None:
        raise InputError(
            f"{role} has had groups deleted, and {source.name} has none by which to leave their rows out. "
            "--column group=NAME names their column",
            code="no_groups",
        )
    if deleted.ids and train.ids_are_row_numbers and not deleted.row_numbers_of:
        raise InputError(
            f"{role} has had deleted ids, but {source.name} has none. --column id=NAME names their column",
            code="no_ids",
        )
    if deleted.ids:
        validate_id_space(source, train, metadata, deleted.row_numbers_of, f"{role} has had deleted")


def validate_id_space(
    source: DataSource,
    train: SampleTable,
    metadata: ModelMetadata,
    fingerprint: str | None,
    message_prefix: str,
) -> None:
    """Raises `InputError` if a model's ids could name other rows in `source` than in its training data.

    Args:
        source: The data.
        train: Its training rows.
        metadata: Describes the model.
        fingerprint: If the ids are row numbers, the fingerprint of the file that they number.
        message_prefix: The start of the error message, such as "the list names".
    """
    if train.ids_are_row_numbers and metadata.own_ids:
        raise InputError(
            f"{message_prefix} ids, but {source.name} has none. --column id=NAME names their column",
            code="no_ids",
        )
    if fingerprint is None:
        return
    is_training_file = fingerprint == source.fingerprint()
    if train.ids_are_row_numbers and not is_training_file:
        raise InputError(
            f"{message_prefix} row numbers of the model's training data, and {source.name} is not that file "
            "or has changed since",
            code="stale_row_numbers",
        )
    if is_training_file and (train.ids != train.rows.astype(str)).any():
        raise InputError(
            f"{message_prefix} row numbers of {source.name}, which its id column would contradict",
            code="ambiguous_list",
        )
