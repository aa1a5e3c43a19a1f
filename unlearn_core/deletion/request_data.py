"""Opens and validates a request's data, and maps its labels to the model's classes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from unlearn_core.data.catalog import Catalog, SampleTable
from unlearn_core.data.class_names import build_class_index
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.ids.duplicates import find_identical_rows
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.data.io.brace_patterns import is_brace_pattern
from unlearn_core.data.io.unreadable_images import (
    drop_unreadable_images,
    find_unreadable_in_process,
    report_all_unreadable,
)
from unlearn_core.data.sources import DataSource, ReadOptions, open_source, resolve_location
from unlearn_core.data.sources.base import NO_LABEL
from unlearn_core.data.sources.image_folder import DIRECTORY_COLUMN
from unlearn_core.errors import InputError, build_unknown_name_error, format_names
from unlearn_core.hardware import select_device
from unlearn_core.metrics.preprocessing_mismatch import find_preprocessing_mismatch, select_sample
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata


def resolve_columns(metadata: ModelMetadata, overrides: Mapping[str, str]) -> ColumnNames:
    """Returns the name of the column for each role.

    Args:
        metadata: Holds the training table's column names, which are optional in this data.
        overrides: The names from --column, by role. These columns must exist.
    """
    if unknown_roles := sorted(overrides.keys() - ColumnNames.model_fields.keys()):
        raise build_unknown_name_error("column role", unknown_roles[0], ColumnNames.model_fields)
    return ColumnNames.from_overrides(metadata.columns, overrides)


def open_source_for_model(
    path: Path,
    metadata: ModelMetadata,
    columns: ColumnNames,
    skip_unreadable: bool = False,
    tags: Sequence[int] = (),
) -> DataSource:
    """Opens the data at `path`, and checks that its width matches the model's input.

    Args:
        path: The file or directory.
        metadata: Describes the model.
        columns: What `resolve_columns` returned.
        skip_unreadable: Whether to decode every image first, and leave out those that cannot be read.
        tags: For a multi-label model, the outputs that the request is about.
    """
    input_kind: Literal["vectors"] | None = None if metadata.pixels else "vectors"
    source = open_source(
        resolve_location(path),
        ReadOptions(columns, classes=metadata.classes, tags=tags, input_kind=input_kind),
    )
    width = (metadata.network.inputs if metadata.network else None) or metadata.width
    if source.width not in (None, width):
        raise InputError(
            f"{path}: its vectors have {source.width} values, and the model takes {width}",
            code="width_mismatch",
        )
    return _drop_unreadable_images(source) if skip_unreadable else source


def _drop_unreadable_images(source: DataSource) -> DataSource:
    parts = {name: part for name in ("train", "test") if (part := getattr(source, name)) is not None}
    prefixes = [source.test_directory if name == "test" and not source.one_id_space else "" for name in parts]
    readable, warnings = drop_unreadable_images(
        source.name, list(parts.values()), prefixes, find_unreadable_in_process
    )
    changes: dict[str, Any] = dict(zip(parts, readable, strict=True))
    return replace(source, warnings=[*source.warnings, *warnings], **changes)


def report_all_unreadable_images(
    paths: Iterable[Path | None], metadata: ModelMetadata, column_overrides: Mapping[str, str]
) -> AbstractContextManager[None]:
    """Returns a context manager that extends an unreadable-image error to all such images in `paths`.

    `column_overrides` holds the names from --column, by role.
    """

    def open_listings() -> Iterator[SampleTable]:
        for path in dict.fromkeys(
            path for path in paths if path and (path.exists() or is_brace_pattern(str(path)))
        ):
            source = open_source_for_model(path, metadata, resolve_columns(metadata, column_overrides))
            yield from (part for part in (source.train, source.test) if part is not None)

    return report_all_unreadable(open_listings, find_unreadable_in_process, "--skip-unreadable")


def build_name_index(source: DataSource) -> SampleNameIndex:
    """Returns the index of the names of the training rows and any test rows of `source`."""
    if source.train is None or source.test is None:
        listing = source.train or source.test
        assert listing
        return SampleNameIndex(source.name, listing, None, None)
    catalog = Catalog(
        source.labels,
        source.train,
        source.test,
        one_id_space=source.one_id_space,
        test_directory=source.test_directory,
    )
    return SampleNameIndex.from_catalog(source.name, catalog)


@dataclass(frozen=True, eq=False)
class RequestSamples:
    """A selection of a data source's rows, with labels mapped to one model's classes."""

    source: DataSource
    sample_table: SampleTable
    metadata: ModelMetadata

    @classmethod
    def from_train_part(cls, source: DataSource, metadata: ModelMetadata) -> "RequestSamples":
        """Selects the training part of `source`, or all its rows if it has no such part."""
        listing = source.test if source.train is None else source.train
        assert listing is not None
        return cls(source, listing, metadata)

    @classmethod
    def from_whole_table(cls, source: DataSource, metadata: ModelMetadata) -> "RequestSamples":
        """Selects the same rows as `from_train_part`, and the test part too where one table holds both.

        In an extract of a table, the rows that are marked for validation look like a test part.
        """
        train, test = source.train, source.test
        if train is None or test is None or train.reader is not test.reader:
            return cls.from_train_part(source, metadata)
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(train, name), getattr(test, name)])
            for name in ("rows", "labels", "ids", "groups")
            if getattr(train, name) is not None
        }
        return cls(source, replace(train, **columns).select(columns["rows"].argsort()), metadata)

    @classmethod
    def from_test_part(cls, source: DataSource, metadata: ModelMetadata) -> "RequestSamples":
        """Selects the test part of `source`, or all its rows if it marks no parts; never training rows."""
        listing = source.test if source.marks_parts else source.train
        if listing is None:
            raise InputError(
                f"--check needs data that the model was not trained on, and {source.name} holds no labelled "
                "rows but those that it marks as training data",
                code="no_unseen_rows",
            )
        return cls(source, listing, metadata)

    def __len__(self) -> int:
        return len(self.sample_table)

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def row_names(self) -> SampleNameIndex:
        return SampleNameIndex(self.name, self.sample_table, None, None)

    @property
    def has_model_ids(self) -> bool:
        """Whether the data's ids are the model's. Row numbers are so only in its training file."""
        return (
            not self.sample_table.ids_are_row_numbers
            or self.metadata.row_numbers_of == self.source.fingerprint()
        )

    def select(self, selection: np.ndarray) -> "RequestSamples":
        return replace(self, sample_table=self.sample_table.select(selection))

    def drop_duplicates_of(self, other: "RequestSamples") -> "RequestSamples":
        """Returns these samples without any that is identical to one in `other`."""
        duplicate_indices = [
            index
            for match in find_identical_rows(self.sample_table, other.sample_table)
            for index in match.requested_indices
        ]
        return self.select(~np.isin(np.arange(len(self)), duplicate_indices))

    def to_dataset(self, labels: np.ndarray | None = None) -> DatasetView:
        """Returns the inputs with `labels`, which default to the data's own."""
        pixels = None if self.source.width else self.metadata.pixels
        labels = self.require_labels() if labels is None else labels
        return DatasetView.from_array(
            self.sample_table.reader.load_inputs(self.sample_table.rows, pixels),
            torch.from_numpy(labels),
            pixels,
        )

    def require_labels(self) -> np.ndarray:
        """Returns the labels, or raises `InputError` if the data has none."""
        if self.labels is None:
            raise InputError(
                f"{self.name} needs labels: a folder for each class, named as the model's are; an array y; "
                "or a column label. --column label=NAME names another",
                code="missing_labels",
            )
        return self.labels

    @cached_property
    def labels(self) -> np.ndarray | None:
        """[n] the model's class for each row, or None. Subdirectories are labels if any has a class name."""
        names, has_vectors = build_class_index(self.metadata.classes), self.source.width is not None
        is_image_directory = not has_vectors and DIRECTORY_COLUMN in self.sample_table.other_columns
        used_labels = [label for label in np.unique(self.sample_table.labels).tolist() if label != NO_LABEL]
        class_indices, problems = np.full(len(self.source.labels), NO_LABEL), []
        for label in used_labels:
            try:
                class_indices[label] = names.find_index(self.source.labels[label], by_position=has_vectors)
            except InputError as error:
                problems.append(error)
        if not used_labels or (is_image_directory and len(problems) == len(used_labels)):
            return None
        if problems:
            raise InputError(f"{self.name}: {problems[0]}", code=problems[0].code)
        if NO_LABEL in self.sample_table.labels:
            raise InputError(self.source.unlabelled_message, code="missing_labels")
        return class_indices[self.sample_table.labels]

    def select_classes(
        self, classes: Sequence[int], is_unlabelled: bool
    ) -> tuple["RequestSamples", np.ndarray]:
        """Returns the rows of `classes`, with their labels. Data without labels is all of the one class.

        `is_unlabelled` is the user's statement, with --unlabelled, that all rows are of one class.
        """
        if self.labels is None and len(classes) == 1:
            if not is_unlabelled:
                self._validate_no_label_column()
            return self, np.full(len(self), classes[0])
        labels, names = self.require_labels(), self.metadata.classes
        if is_unlabelled:
            raise InputError(
                f"--unlabelled is for data without labels, and {self.name} has labels",
                code="inapplicable_option",
            )
        for label in classes:
            if label not in labels:
                present_names = format_names(
                    [names[present_label] for present_label in np.unique(labels).tolist()]
                )
                raise InputError(
                    f"{self.name} holds no {names[label]!r}; its labels are {present_names}",
                    code="missing_class",
                )
        mask = np.isin(labels, classes)
        return self.select(mask), labels[mask]

    def _validate_no_label_column(self) -> None:
        """Raises `InputError` if a column, or the subdirectories, of unlabelled data could hold labels."""
        hint = "If every row is of the class to forget, add --unlabelled"
        for column in sorted(self.sample_table.other_columns):
            values = self.sample_table.read_other_column(column)
            distinct = sorted(set() if values is None else set(values.tolist()) - {None})
            if column == DIRECTORY_COLUMN and self.source.width is None:
                if len(distinct) > 1:
                    raise InputError(
                        f"{self.name} has the sub-folders {format_names(distinct)}, and none is named for a "
                        f"class of the model, which has {format_names(self.metadata.classes)}. {hint}",
                        code="unmatched_directories",
                    )
            elif (
                values is None
                or 1 < len(distinct) <= len(self.metadata.classes)
                or self._has_multiple_class_names(distinct)
            ):
                raise InputError(
                    f"{self.name} has no labels under the usual name, and its column {column!r} could hold "
                    f"them. If it does, add --column label={column}. {hint}",
                    code="ambiguous_column",
                )

    def _has_multiple_class_names(self, values: Sequence[str]) -> bool:
        """Whether `values`, though more numerous than the model's classes, name several of those."""
        names, class_indices = build_class_index(self.metadata.classes), set()
        for value in values[:1000]:
            with suppress(InputError):
                class_indices.add(None if value.isdecimal() else names.find_index(value, by_position=False))
        return len(class_indices - {None}) > 1


def validate_preprocessing(
    model_directory: ModelDirectory, samples: RequestSamples, deleted_classes: Collection[int]
) -> None:
    """Raises `InputError` if labelled images show that an imported model's preprocessing is wrong.

    Args:
        model_directory: The model. One from a sweep was trained with its preprocessing, or checked.
        samples: Any data that the command was given.
        deleted_classes: The classes that the model no longer predicts.
    """
    pixels = samples.metadata.pixels
    if not (model_directory.imported and pixels) or model_directory.metadata.task == "multi-label":
        return
    if samples.source.width or samples.labels is None:
        return
    model, sample = (
        model_directory.model.clone().to(select_device()),
        select_sample(samples.sample_table, samples.labels, deleted_classes),
    )
    if mismatch := find_preprocessing_mismatch(model, pixels, *sample):
        raise InputError(
            mismatch.format_message(model_directory.metadata.classes, is_imported=True),
            code="preprocessing_mismatch",
        )
