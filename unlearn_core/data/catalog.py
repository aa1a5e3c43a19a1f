"""Describes a data set's classes, labels, ids and shards, without decoding any sample."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch

from unlearn_core.data.class_names import ClassNameIndex
from unlearn_core.data.dataset_view import InputArray
from unlearn_core.data.images.decoding import resize_image_array
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.errors import InputError

SHARD_ROWS = 2048
_MIN_SHARD_ROWS, _TARGET_SHARD_COUNT = 256, 32
LazyColumn = Callable[[], np.ndarray | None]
"""Reads a column as text, with an entry for each row of its reader. Returns None if that is impossible."""


class Shard(Protocol):
    """Consecutive rows of a split, small enough to send to a worker and read at once."""

    def __len__(self) -> int: ...

    def get_change_token(self) -> str | None:
        """Returns a cheap token that changes with the content, or None if `compute_digest` is cheap."""

    def compute_digest(self) -> str:
        """Returns a hash of the content, which enters the keys of results."""

    def read(self, pixels: ImagePreprocessing | None) -> tuple[np.ndarray, str]:
        """Returns images [n, side, side, 3] as uint8 or features [n, d], and the digest of what was read.

        Args:
            pixels: The preprocessing that decides the images' size, or None for features.
        """


class SampleReader(Protocol):
    """Reads the content of samples. Each method takes source row numbers `rows`, and keeps their order."""

    def split_into_shards(self, rows: np.ndarray) -> Sequence[Shard]:
        """Splits `rows` into shards, for a sweep's workers."""

    def load_inputs(self, rows: np.ndarray, pixels: ImagePreprocessing | None) -> InputArray:
        """Returns `rows` for use in this process: vectors, or images sized for `pixels`."""

    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]:
        """Returns a digest of the content of each of `rows`, which identical copies share."""

    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray:
        """Returns a size for each of `rows`, equal for copies and much cheaper than a digest."""


def split_row_numbers(rows: np.ndarray) -> list[np.ndarray]:
    """Splits `rows` into shards.

    A shard is one worker's job, so a small split gets smaller shards, or most cores would be idle. The
    boundaries enter the keys of stored results, and must not change.
    """
    shard_size = min(SHARD_ROWS, max(_MIN_SHARD_ROWS, 2 ** (len(rows) // _TARGET_SHARD_COUNT).bit_length()))
    return [rows[start : start + shard_size] for start in range(0, len(rows), shard_size)]


def hash_array(values: np.ndarray) -> str:
    """Returns a hash of the dtype, shape and content of `values`."""
    digest = hashlib.sha256(f"{values.dtype.str}{values.shape}".encode())
    digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()


def hash_rows(values: np.ndarray) -> list[bytes]:
    """Returns a digest of each row of `values`, independent of float width and of the sign of zero."""
    values = values.astype(np.float32) + 0.0 if values.dtype.kind == "f" else values
    return [hashlib.sha256(row).digest() for row in np.ascontiguousarray(values)]


@dataclass(frozen=True, eq=False)
class InMemoryArray:
    """An array in memory, which implements both `Shard` and `SampleReader`."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def split_into_shards(self, rows: np.ndarray) -> list["InMemoryArray"]:
        return [InMemoryArray(self.values[shard]) for shard in split_row_numbers(rows)]

    def load_inputs(self, rows: np.ndarray, pixels: ImagePreprocessing | None) -> InputArray:
        values, _ = InMemoryArray(self.values[rows]).read(pixels)
        return torch.from_numpy(values)

    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]:
        return hash_rows(self.values[rows])

    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros(len(rows), np.int64)

    def get_change_token(self) -> None:
        return None

    def compute_digest(self) -> str:
        return hash_array(self.values)

    def read(self, pixels: ImagePreprocessing | None) -> tuple[np.ndarray, str]:
        values = resize_image_array(self.values, pixels) if pixels else self.values
        return values, self.compute_digest()


@dataclass(frozen=True, eq=False)
class SampleTable:
    """The labels and ids of some rows of a data source, with the reader of their content."""

    reader: SampleReader
    rows: np.ndarray
    """The row numbers in the source. This and each array below has an entry for each row."""
    labels: np.ndarray
    """Each row's index in the `labels` of its catalog or data source."""
    ids: np.ndarray
    groups: np.ndarray | None = None
    """The group that each row belongs to, such as a user's id."""
    ids_are_row_numbers: bool = False
    """Whether the source gives no ids, so that `ids` is `rows` as text."""
    other_columns: Mapping[str, LazyColumn] = field(default_factory=dict)
    """The columns that play no role. One of them may hold the ids or labels that the user intended."""
    id_origin: str | None = None
    """What the ids are, such as paths, where a table has no column of them. Other versions may differ."""

    def select(self, selection: np.ndarray) -> "SampleTable":
        """Returns the rows at `selection`, which is a mask or an array of indices."""
        groups = None if self.groups is None else self.groups[selection]
        return replace(
            self,
            rows=self.rows[selection],
            labels=self.labels[selection],
            ids=self.ids[selection],
            groups=groups,
        )

    def sample(self, count: int, generator: torch.Generator) -> "SampleTable":
        """Returns at most `count` rows, drawn with `generator` and kept in their order."""
        return self.select(torch.randperm(len(self), generator=generator)[:count].sort().values.numpy())

    def read_other_column(self, name: str) -> np.ndarray | None:
        """Returns these rows' values in `other_columns[name]`, or None if they are not scalars."""
        values = self.other_columns[name]()
        return None if values is None else values[self.rows]

    @cached_property
    def shards(self) -> Sequence[Shard]:
        """These rows in order, divided for a sweep's workers."""
        return self.reader.split_into_shards(self.rows)

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Catalog:
    """A data set's training and test rows. Sorted by label, as most are, a class lies in few shards."""

    labels: Sequence[str]
    """The names that samples carry: classes, or sub-classes where there are super-classes."""
    train: SampleTable
    test: SampleTable
    width: int | None = None
    """The length of a feature vector, or None for images."""
    side: int | None = None
    """A typical image's short side, or None for features."""
    outputs: Sequence[str] = ()
    """The model's classes, where they differ from the labels."""
    output_of_label: Sequence[int] = ()
    """For each label, its index in `outputs`."""
    has_subclasses: bool = False
    one_id_space: bool = False
    """Whether an id names one row among the training and the test rows together."""
    test_directory: str = ""
    """For an image folder, the prefix with which a list names a test image."""

    @property
    def classes(self) -> Sequence[str]:
        """The names of the model's classes, in the order of its outputs."""
        return self.outputs or self.labels

    def get_test_ids(self) -> np.ndarray | None:
        """Returns the ids by which a list names the test rows, or None if it cannot name them."""
        if self.one_id_space:
            return self.test.ids
        return self.test_directory + self.test.ids if self.test_directory else None

    def get_targets(self, samples: SampleTable) -> np.ndarray:
        """Returns the index of the model's class for each row of `samples`."""
        if not self.outputs:
            return samples.labels
        return np.array(self.output_of_label, dtype=np.int64)[samples.labels]

    def with_superclasses(self, groups: Mapping[str, Sequence[str | int]]) -> "Catalog":
        """Returns the catalog with super-classes as the model's classes, and its labels as sub-classes.

        Args:
            groups: The labels that each super-class holds. Every label must be in exactly one.
        """
        names, output_of_label = ClassNameIndex("sub-class", self.labels), dict[int, int]()
        outputs = sorted(groups)
        for output_index, name in enumerate(outputs):
            if not groups[name]:
                raise InputError(f"the super-class {name!r} is empty", code="empty_superclass")
            for label in map(names.find_index, groups[name]):
                if output_of_label.setdefault(label, output_index) != output_index:
                    raise InputError(
                        f"{self.labels[label]!r} is in both {outputs[output_of_label[label]]!r} and {name!r}",
                        code="overlapping_superclasses",
                    )
        if unassigned_labels := [
            name for label, name in enumerate(self.labels) if label not in output_of_label
        ]:
            raise InputError(
                f"no super-class holds {', '.join(map(repr, unassigned_labels[:10]))}",
                code="missing_superclass",
            )
        mapping = [output_of_label[label] for label in range(len(self.labels))]
        return replace(self, outputs=outputs, output_of_label=mapping, has_subclasses=True)

    def with_outputs(self, outputs: ClassNameIndex) -> "Catalog":
        """Returns the catalog for a trained model that defines its classes.

        Args:
            outputs: The model's classes in order, of which the data may hold only some.
        """
        output_indices = [outputs.find_index(name, by_position=False) for name in self.classes]
        if len(set(output_indices)) < len(output_indices):
            repeated_index = next(
                output_index for output_index in output_indices if output_indices.count(output_index) > 1
            )
            raise InputError(
                f"two of the data's classes both mean {outputs.names[repeated_index]!r}",
                code="ambiguous_class",
            )
        mapping = [output_indices[target] for target in self.output_of_label] or output_indices
        return replace(self, outputs=outputs.names, output_of_label=mapping)


def concatenate_tables(tables: Sequence[SampleTable], id_prefix: str) -> SampleTable:
    """Concatenates sample tables that share one label space, and assigns new ids.

    Args:
        tables: The tables, which may have different readers.
        id_prefix: Each row's id is this, followed by its index.
    """
    readers = list(dict.fromkeys(table.reader for table in tables))
    reader = _ConcatReader(
        readers,
        np.concatenate([np.full(len(table), readers.index(table.reader)) for table in tables]),
        np.concatenate([table.rows for table in tables]),
    )
    rows = np.arange(len(reader.rows))
    ids = np.array([f"{id_prefix}{row}" for row in rows.tolist()], dtype=object)
    return SampleTable(reader, rows, np.concatenate([table.labels for table in tables]), ids)


@dataclass(frozen=True, eq=False)
class _ConcatReader:
    readers: Sequence[SampleReader]
    origins: np.ndarray
    """For each row, the index of its reader."""
    rows: np.ndarray
    """For each row, its number in that reader."""

    def split_into_shards(self, rows: np.ndarray) -> Sequence[Shard]:
        return [
            shard
            for reader, source_rows in self._split_by_reader(rows)
            for shard in reader.split_into_shards(source_rows)
        ]

    def load_inputs(self, rows: np.ndarray, pixels: ImagePreprocessing | None) -> InputArray:
        arrays = [
            reader.load_inputs(source_rows, pixels) for reader, source_rows in self._split_by_reader(rows)
        ]
        return torch.cat([array.index_select(0, torch.arange(array.shape[0])) for array in arrays])

    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]:
        return [
            digest
            for reader, source_rows in self._split_by_reader(rows)
            for digest in reader.compute_row_digests(source_rows)
        ]

    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [reader.get_row_sizes(source_rows) for reader, source_rows in self._split_by_reader(rows)]
        )

    def _split_by_reader(self, rows: np.ndarray) -> Iterator[tuple[SampleReader, np.ndarray]]:
        """Yields the reader and the source row numbers of each run of `rows` that has one reader."""
        for run in filter(len, np.split(rows, np.flatnonzero(np.diff(self.origins[rows])) + 1)):
            yield self.readers[self.origins[run[0]]], self.rows[run]
