"""Builds a `DataSource` from the vectors or images, labels and ids that a tabular format has read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from unlearn_core.checksums import compute_file_digest
from unlearn_core.data.catalog import LazyColumn, SampleTable
from unlearn_core.data.columns import suggest_column_option
from unlearn_core.data.ids.near_misses import find_near_identical_pair
from unlearn_core.data.io.containers import ContainerImages
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions, encode_labels
from unlearn_core.data.sources.tabular.labels import (
    describe_hidden_labels,
    find_unlabelled_marker,
    has_hidden_labels,
    resolve_label_names,
)
from unlearn_core.data.sources.tabular.part_files import SPLIT_NAMES
from unlearn_core.data.sources.tabular.table_columns import TableColumns
from unlearn_core.data.sources.tabular.vector_reader import VectorReader
from unlearn_core.errors import InputError, build_unknown_name_error


@dataclass(frozen=True, eq=False)
class Table:
    """Vectors or images that stay on disk, and their other columns as text, with an entry for each row."""

    content: VectorReader | EncodedImages
    labels: np.ndarray | None
    labels_are_numbers: bool
    ids: np.ndarray | None
    groups: np.ndarray | None
    other_columns: Mapping[str, LazyColumn] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    id_origin: str | None = None
    """As in a `SampleTable`."""

    @classmethod
    def from_columns(
        cls,
        content: VectorReader | EncodedImages,
        columns: TableColumns,
        ids: np.ndarray | None,
        ignored: Collection[str] = (),
        id_origin: str | None = None,
    ) -> "Table":
        """Reads the labels and groups from `columns`. `other_columns` omits those in `ignored`."""
        groups, other_columns = columns.read_texts("group"), columns.get_other_columns(ignored)
        return cls(content, *columns.read_labels(), ids, groups, other_columns, id_origin=id_origin)


@dataclass(frozen=True, eq=False)
class TableSplit:
    """The rows of a table that are for training, or for testing."""

    table: Table
    rows: np.ndarray

    @classmethod
    def from_table(cls, table: Table) -> "TableSplit":
        """Returns all the rows of `table`."""
        return cls(table, np.arange(len(table.content)))

    @property
    def labels(self) -> np.ndarray:
        """[n] each row's label as text, or None."""
        return np.full(len(self.rows), None) if self.table.labels is None else self.table.labels[self.rows]

    def drop_label(self, label: str) -> "TableSplit | None":
        """Returns the rows whose label is not `label`, or None if there are none."""
        rows = self.rows[self.labels != label]
        return TableSplit(self.table, rows) if len(rows) else None


def build_source_from_table(
    location: DataLocation,
    options: ReadOptions,
    table: Table,
    columns: TableColumns,
    splits: np.ndarray | None,
    *,
    classes: list[str] | None = None,
    warnings: Sequence[str] = (),
    fingerprint: Callable[[], str] | None = None,
    holds_out_validation: bool = False,
) -> DataSource:
    """Builds the source for data whose training and test rows are in one table.

    Args:
        location: The location of the data.
        options: The user's read options.
        table: Its rows.
        columns: Its columns, for messages.
        splits: Each row's split, if it has any.
        classes: The class names that it lists, which integer labels index.
        warnings: The format's messages on how it interpreted the data.
        fingerprint: Identifies the version of a table of vectors.
        holds_out_validation: Whether validation rows join a test split.
    """
    all_warnings, train, test = [*warnings, *table.warnings], TableSplit.from_table(table), None
    parts = (
        (train, test)
        if splits is None
        else _split_table(table, splits, columns, location.name, all_warnings, holds_out_validation)
    )
    for part in parts:
        if part and table.labels is not None and len(unlabelled_rows := part.rows[part.labels == None]):  # noqa: E711
            raise InputError(
                f"{columns.describe_row(unlabelled_rows[0])} has no {columns.roles['label']}",
                code="missing_value",
            )
    missing_column_error = build_unknown_name_error("column", options.columns.label, columns.names)
    return build_source_from_splits(
        location,
        options,
        *parts,
        marks_parts=splits is not None,
        why_unlabelled=f"it needs labels, and has an {missing_column_error}; "
        f"{suggest_column_option('label')}",
        warnings=all_warnings,
        classes=classes if table.labels_are_numbers else None,
        fingerprint=fingerprint,
    )


def describe_joined_splits(name: str) -> str:
    """Returns the warning for the data `name`, whose validation and test splits are both held out."""
    return f"{name} has a validation split and a test split, which together are its test part."


def _split_table(
    table: Table,
    splits: np.ndarray,
    columns: TableColumns,
    name: str,
    warnings: list[str],
    holds_out_validation: bool,
) -> tuple[TableSplit | None, TableSplit | None]:
    """Returns the training and test splits. Validation rows replace a missing or unlabelled test split."""
    normalized = {raw_name: raw_name.strip().casefold() for raw_name in set(splits.tolist())}
    if unknown_splits := sorted(
        raw_name for raw_name in normalized if normalized[raw_name] not in SPLIT_NAMES
    ):
        row_location = columns.describe_row(np.flatnonzero(splits == unknown_splits[0])[0])
        raise InputError(
            f"{row_location} has an "
            f"{build_unknown_name_error('split', normalized[unknown_splits[0]], SPLIT_NAMES)}",
            code="invalid_split",
        )
    names = np.array([SPLIT_NAMES[normalized[raw_name]] for raw_name in splits.tolist()])
    training, test, validation = (names == split_name for split_name in ("train", "test", "validation"))
    if test.any() and table.labels is not None and has_hidden_labels(table.labels[test]):
        warnings.append(describe_hidden_labels(name, bool(validation.any())))
        test = validation
    elif test.any() and holds_out_validation:
        if validation.any():
            warnings.append(describe_joined_splits(name))
        test |= validation
    elif test.any():
        if validation.any() and isinstance(table.content, EncodedImages):
            warnings.append(f"{name} has a test split, so its validation split counts as training data.")
        training |= validation
    else:
        test = validation
    train_split, test_split = (
        TableSplit(table, np.flatnonzero(mask)) if mask.any() else None for mask in (training, test)
    )
    return train_split, test_split


def build_source_from_splits(
    location: DataLocation,
    options: ReadOptions,
    train: TableSplit | None,
    test: TableSplit | None,
    *,
    marks_parts: bool,
    why_unlabelled: str,
    warnings: list[str],
    classes: list[str] | None = None,
    fingerprint: Callable[[], str] | None = None,
) -> DataSource:
    """Builds the source for data that is already divided into `train` and `test`.

    Args:
        location: The file.
        options: The user's read options.
        train: Its training rows, or all rows if it defines no splits.
        test: Its test rows.
        marks_parts: Whether the file itself defines the splits.
        why_unlabelled: The error message for a caller that needs labels, if there are none.
        warnings: The format's messages on how it interpreted the file.
        classes: The class names that the file lists, which integer labels index.
        fingerprint: Identifies the version of its vectors, if the file's hash does not.
    """
    unlabelled_label = find_unlabelled_marker(_collect_labels(train, test), _collect_labels(train))
    if unlabelled_label and unlabelled_label not in options.classes:
        count = sum(int((part.labels == unlabelled_label).sum()) for part in (train, test) if part)
        warnings.append(
            f"{count:,} rows of {location.name} have the label {unlabelled_label}, which was read as no "
            "label, so they are left out. If it is a class, give it another label."
        )
        train, test = train and train.drop_label(unlabelled_label), test and test.drop_label(unlabelled_label)
    first_split = train or test
    if first_split is None:
        raise InputError("none of its rows has a label", code="missing_labels")
    has_two_tables = train is not None and test is not None and train.table is not test.table
    content, test_content = first_split.table.content, (test or first_split).table.content
    if (
        isinstance(content, VectorReader)
        and isinstance(test_content, VectorReader)
        and content.width != test_content.width
    ):
        raise InputError(
            f"{content.name} has {content.width} columns and {test_content.name} has {test_content.width}",
            code="width_mismatch",
        )
    raw_labels = _list_raw_labels(train, test, classes)
    unknown_test_label = ""
    if (
        has_two_tables
        and classes is None
        and (unknown_labels := _collect_labels(test) - _collect_labels(train))
    ):
        problem = build_unknown_name_error("label", min(unknown_labels), _collect_labels(train))
        unknown_test_label = f"{location.name}: its test part has an {problem}"
    labels = classes or raw_labels
    if isinstance(content, EncodedImages):
        labels = resolve_label_names(
            labels, first_split.table.labels_are_numbers, classes is not None, options.classes, warnings
        )
        fingerprint = cache(content.compute_digest)
    elif fingerprint is None:
        assert location.file
        fingerprint = cache(partial(compute_file_digest, location.file))
    for column_name, values in (("labels", labels), ("groups", first_split.table.groups)):
        if values is not None and (similar_pair := find_near_identical_pair(values)):
            warnings.append(
                f"{location.name} has the {column_name} {similar_pair[0]!r} and {similar_pair[1]!r}, which "
                "count as two."
            )
    return DataSource(
        name=location.name,
        labels=labels,
        train=_build_sample_table(train, raw_labels) if train else None,
        test=_build_sample_table(test, raw_labels) if test else None,
        marks_parts=marks_parts,
        fingerprint=fingerprint,
        width=content.width if isinstance(content, VectorReader) else None,
        side=content.compute_typical_side if isinstance(content, EncodedImages) else None,
        is_sequential=isinstance(content, ContainerImages),
        unlabelled_message=f"{location.name}: {why_unlabelled}",
        unknown_test_label=unknown_test_label,
        one_id_space=not has_two_tables or _have_distinct_ids(train, test),
        warnings=warnings,
    )


def _collect_labels(*parts: TableSplit | None) -> set[str]:
    return {label for part in parts if part for label in set(part.labels.tolist())} - {None}


def _list_raw_labels(
    train: TableSplit | None, test: TableSplit | None, classes: list[str] | None
) -> list[str]:
    """Returns the labels as the table spells them, in the order of the classes."""
    parts = [part for part in (train, test) if part and part.table.labels is not None]
    are_numbers = all(part.table.labels_are_numbers for part in parts)
    if classes is None:
        return sorted(_collect_labels(train, test), key=int if are_numbers else str)
    raw_labels = [str(index) for index in range(len(classes))] if are_numbers else classes
    for part in parts:
        if unknown_labels := sorted(_collect_labels(part) - set(raw_labels)):
            content = part.table.content
            name = (
                content.name[:-1] + "y"
                if isinstance(content, VectorReader) and content.name.endswith("x")
                else "it"
            )
            raise InputError(
                f"{name} has an {build_unknown_name_error('label', unknown_labels[0], raw_labels)}",
                code="invalid_label",
            )
    return raw_labels


def _build_sample_table(part: TableSplit, raw_labels: list[str]) -> SampleTable:
    table, rows = part.table, part.rows
    return SampleTable(
        reader=table.content,
        rows=rows,
        labels=encode_labels(part.labels, raw_labels),
        ids=rows.astype(str).astype(object) if table.ids is None else table.ids[rows],
        groups=None if table.groups is None else table.groups[rows],
        ids_are_row_numbers=table.ids is None,
        other_columns=table.other_columns,
        id_origin=table.id_origin,
    )


def _have_distinct_ids(train: TableSplit | None, test: TableSplit | None) -> bool:
    if not (train and test) or train.table.ids is None or test.table.ids is None:
        return False
    return set(train.table.ids.tolist()).isdisjoint(test.table.ids.tolist())
