"""The interface of a data format, and the conversion of its result to a sweep's catalog."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from unlearn_core.data.catalog import Catalog, SampleTable
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.io.containers import Scanner, scan_in_process
from unlearn_core.data.io.filesystem import FileSystem, LocalFileSystem
from unlearn_core.data.splits import select_holdout
from unlearn_core.errors import InputError

NO_LABEL = -1
"""The value in a sample table's `labels` for an unlabelled row."""


@dataclass(frozen=True)
class DataLocation:
    """The location of a data source.

    At most one of `filesystem` and `file` is set; with neither, `name` names a public data set.
    """

    name: str
    """The path, URI or name, as messages show it."""
    filesystem: FileSystem | None = None
    file: Path | None = None
    version: str | None = None
    """For a downloaded file, text that changes whenever the content does."""
    members: tuple[str, ...] = ()
    """The names in `filesystem` of one file that is not downloaded, or of all that a pattern names."""

    @property
    def is_directory(self) -> bool:
        """Whether the data is all of `filesystem`."""
        return self.filesystem is not None and not self.members


def _open_local_filesystem(root: str) -> FileSystem:
    if "://" in root:
        raise InputError(
            f"its images are at {root}, and this command reads only this machine's files",
            code="unsupported_location",
        )
    return LocalFileSystem(root)


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading data, and the directories that a format may write to."""

    columns: ColumnNames = field(default_factory=ColumnNames)
    """A role in `model_fields_set` was named by the user, so its column must exist."""
    classes: Sequence[str] = ()
    """Those of the model that the data is for, if there is one. None of them is taken for a missing label."""
    tags: Sequence[int] = ()
    """For a multi-label model, the outputs that a request is about. Labels may then be a 0/1 matrix."""
    labels_file: Path | None = None
    """Kaggle's label file, for a flat folder of validation images."""
    downloads: Path = Path("~/.cache/unlearn-sweep")
    scratch: Callable[[], Path] = lambda: Path(tempfile.gettempdir())
    """Returns a directory for a temporary file that is as large as the data."""
    input_kind: Literal["images", "vectors"] | None = None
    """What to read from a table, which may have both. By default its columns decide."""
    scan: Scanner = scan_in_process
    """Lists the rows of tar shards, and of Parquet parts with images."""
    open_filesystem: Callable[[str], FileSystem] = _open_local_filesystem
    """Opens the directory or URI that holds the images that a table names."""


@dataclass(frozen=True, eq=False)
class DataSource:
    """The rows of some data, in the order in which it holds them. Nothing has been decoded yet."""

    name: str
    labels: Sequence[str]
    """The names that the sample tables' `labels` index, in the order of a sweep's classes."""
    train: SampleTable | None
    """The rows that are marked as training data, or all rows if the data marks no parts."""
    test: SampleTable | None
    marks_parts: bool
    """Whether the data itself says which rows are for training and which for testing."""
    fingerprint: Callable[[], str]
    """Identifies the version of the data that its row numbers refer to."""
    width: int | None = None
    """The length of a feature vector, or None for images."""
    side: Callable[[], int] | None = None
    """Measures a typical image's short side."""
    unlabelled_message: str = ""
    """The message for a caller that needs labels, if some rows have `NO_LABEL`."""
    unknown_test_label: str = ""
    """The message for a caller that trains, if the test part has a label that it could not learn."""
    one_id_space: bool = False
    """Whether an id names one row among the training and the test rows together."""
    test_directory: str = ""
    """For an image folder, the prefix with which a list names a test image."""
    is_sequential: bool = False
    """Whether the rows are cheap to read only in the order in which they are stored."""
    superclasses: dict[str, list[str]] | None = None
    warnings: Sequence[str] = ()
    """Messages on each interpretation of the data that the user may not expect."""


class DataFormat(Protocol):
    """A data format is a module with these two functions."""

    def recognises(self, location: DataLocation) -> bool:
        """Whether the data at `location` is in this format."""

    def read(self, location: DataLocation, options: ReadOptions) -> DataSource:
        """Lists the rows at `location`. Invalid data raises `InputError`."""


def encode_labels(texts: Sequence[str | None] | np.ndarray, labels: Sequence[str]) -> np.ndarray:
    """Returns the index in `labels` of each of `texts`, or `NO_LABEL` for None."""
    index_by_label: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
    index_by_label[None] = NO_LABEL
    return np.fromiter((index_by_label[text] for text in texts), np.int64, len(texts))


TEST_FRACTION = 0.2


def build_catalog(source: DataSource) -> Catalog:
    """Returns the catalog of `source`. Without a test split, `TEST_FRACTION` of its rows become one."""
    if any(part is not None and NO_LABEL in part.labels for part in (source.train, source.test)):
        raise InputError(source.unlabelled_message, code="missing_labels")
    if source.unknown_test_label:
        raise InputError(source.unknown_test_label, code="unknown_test_label")
    if source.train is None:
        raise InputError(f"{source.name} has no training part", code="no_training_part")
    train, one_id_space = _sort_by_class(source.train, source), source.one_id_space
    if source.test is None:
        is_test = select_holdout(train.labels, TEST_FRACTION, train.groups, "test")
        if not is_test.any():
            raise InputError(
                f"{source.name} does not divide into a training part and a test part", code="no_test_part"
            )
        train, test, one_id_space = train.select(~is_test), train.select(is_test), True
    else:
        test = _sort_by_class(source.test, source)
    catalog = Catalog(
        source.labels,
        train,
        test,
        width=source.width,
        side=source.side() if source.side else None,
        one_id_space=one_id_space,
        test_directory=source.test_directory,
    )
    return catalog.with_superclasses(source.superclasses) if source.superclasses else catalog


def _sort_by_class(samples: SampleTable, source: DataSource) -> SampleTable:
    """Sorts `samples` by label, unless `source` is sequential: each shard would then read every file."""
    return samples if source.is_sequential else samples.select(np.argsort(samples.labels, kind="stable"))
