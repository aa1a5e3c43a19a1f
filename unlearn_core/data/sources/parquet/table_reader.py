"""Reads the columns of one Parquet file, or of a folder of parts, as those of one table."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unlearn_core.data.catalog import SHARD_ROWS
from unlearn_core.data.io.filesystem import FileSystem
from unlearn_core.data.sources.parquet.arrow_file import ARROW_SUFFIXES, ArrowFile
from unlearn_core.data.sources.tabular.labels import has_hidden_labels
from unlearn_core.data.sources.tabular.part_files import PartFiles
from unlearn_core.data.sources.tabular.table_columns import concatenate_columns, translate_arrow_errors
from unlearn_core.errors import InputError

_UNNAMED_INDEX, _STORED_INDEX = "index", "__index_level_0__"


@contextmanager
def open_parquet(
    filesystem: FileSystem, name: str, whole: bool = False, display_name: str = ""
) -> Iterator[Any]:
    """Yields pyarrow's `ParquetFile`, or an `ArrowFile` if `name` has its extension.

    Args:
        filesystem: Holds the file.
        name: The file's path in it.
        whole: Whether all of it will be read.
        display_name: Replaces `name` in messages.
    """
    import pyarrow.parquet as pq

    is_arrow = name.lower().endswith(ARROW_SUFFIXES)
    with filesystem.open(name, whole or is_arrow) as file, translate_arrow_errors(display_name or name):
        yield (
            ArrowFile(file)
            if is_arrow
            else pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20 if whole else 0)
        )


def list_row_group_sizes(file: Any) -> list[int]:
    """Returns the row count of each row group of `file`, which `open_parquet` yielded."""
    if isinstance(file, ArrowFile):
        return file.row_group_sizes
    return [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]


def _find_null_fields(file: Any) -> set[str]:
    """Returns the paths of the struct fields, such as `image.bytes`, that are null in the first row group."""
    has_struct = any(hasattr(field.type, "names") for field in file.schema_arrow)
    if not (has_struct and any(list_row_group_sizes(file)[:1])):
        return set()
    if isinstance(file, ArrowFile):
        table = file.read(file.schema_arrow.names).slice(0, file.row_group_sizes[0]).flatten()
        return {name for name in table.column_names if table[name].null_count == len(table)}
    group = file.metadata.row_group(0)
    chunks = map(group.column, range(group.num_columns))
    return {
        chunk.path_in_schema
        for chunk in chunks
        if chunk.statistics and chunk.statistics.null_count == group.num_rows
    }


def read_hub_features(schema: Any) -> dict[str, Any]:
    """Returns the column descriptions that Hugging Face's `datasets` wrote in `schema`, if any."""
    try:
        features = (
            json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
        )
        return {name: feature for name, feature in (features or {}).items() if isinstance(feature, dict)}
    except (ValueError, AttributeError) as error:
        raise InputError(
            "the metadata that Hugging Face's datasets wrote in it is damaged", code="damaged_file"
        ) from error


def read_schema_class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the class names of each integer column for which the metadata of `schema` lists them."""
    features = read_hub_features(schema)
    return {
        column: [str(name) for name in feature["names"]]
        for column, feature in features.items()
        if feature.get("_type") == "ClassLabel" and feature.get("names") and column in schema.names
    }


class ParquetFooter(NamedTuple):
    """The metadata of one Parquet part."""

    rows: int
    columns: list[str]
    class_names: dict[str, list[str]]
    ranges: dict[str, list[int]]
    """The start, stop and step of each evenly spaced index, which pandas keeps in the metadata."""

    @classmethod
    def from_file(cls, file: Any) -> "ParquetFooter":
        schema, row_count, ranges = file.schema_arrow, sum(list_row_group_sizes(file)), {}
        for index in (schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index.get("kind") == "range":
                bounds = [index["start"], index["stop"], index["step"]]
                name = _UNNAMED_INDEX if index["name"] is None else str(index["name"])
                # pyarrow keeps the metadata when it filters a table, so the range may be stale.
                if len(range(*bounds)) == row_count and name not in schema.names:
                    ranges[name] = bounds
        has_index = _UNNAMED_INDEX in schema.names
        names = [_UNNAMED_INDEX if name == _STORED_INDEX and not has_index else name for name in schema.names]
        return cls(row_count, list(dict.fromkeys([*names, *ranges])), read_schema_class_names(schema), ranges)

    def read_column(self, file: Any, name: str) -> Any:
        """Reads the column `name` of `file`. An index that pandas stored counts as a column."""
        import pyarrow as pa

        if name in file.schema_arrow.names:
            return file.read([name]).column(0)
        if name == _UNNAMED_INDEX and _STORED_INDEX in file.schema_arrow.names:
            return file.read([_STORED_INDEX]).column(0)
        if name in self.ranges:
            return pa.chunked_array([np.arange(*self.ranges[name])])
        return pa.chunked_array([pa.nulls(self.rows)])


class ParquetFiles:
    """The parts of one table. Only the first is opened until the others are needed."""

    def __init__(self, parts: PartFiles) -> None:
        self.parts = parts
        with self.open(parts.names[0]) as file:
            self.first, self.schema = ParquetFooter.from_file(file), file.schema_arrow
            self.null_fields = _find_null_fields(file)
        self.names = list(dict.fromkeys([*self.first.columns, *parts.parse_partitions()]))

    def open(self, name: str, whole: bool = False) -> Any:
        """Returns a context manager that yields the part `name`."""
        return open_parquet(
            self.parts.filesystem, name, whole, display_name="" if self.parts.is_directory else "it"
        )

    @cached_property
    def footers(self) -> list[ParquetFooter]:
        """Each part's footer. A caller that has them already may set this."""
        footers = [self.first]
        for name in self.parts.names[1:]:
            with self.open(name) as file:
                footers.append(ParquetFooter.from_file(file))
        return footers

    @property
    def lengths(self) -> list[int]:
        return [footer.rows for footer in self.footers]

    @property
    def row_number_columns(self) -> list[str]:
        """The default index that pandas gives any table, which carries no information."""
        is_default_index = all(
            footer.ranges.get(_UNNAMED_INDEX) == [0, footer.rows, 1] for footer in self.footers
        )
        return [_UNNAMED_INDEX] if is_default_index else []

    def validate_role_columns(self, role_columns: list[str]) -> None:
        """Raises `InputError` if a later part has one of `role_columns` that the first lacks."""
        missing = {name.casefold() for name in role_columns} - {name.casefold() for name in self.names}
        for name, footer in zip(self.parts.names, self.footers, strict=True):
            if extra_columns := [column for column in footer.columns if column.casefold() in missing]:
                raise InputError(
                    f"{name} has the column {extra_columns[0]}, and {self.parts.names[0]} does not",
                    code="part_mismatch",
                )

    def get_class_names(self, column: str | None) -> list[str] | None:
        """Returns the class names of the integer `column`, on which all parts must agree."""
        names = self.first.class_names.get(column or "")
        for name, footer in zip(self.parts.names, self.footers, strict=True):
            if column in footer.columns and footer.class_names.get(column or "") != names:
                raise InputError(
                    f"{name} and {self.parts.names[0]} list different classes for {column}",
                    code="part_mismatch",
                )
        return names

    def has_labels(self, column: str, name: str) -> bool:
        """Whether the part `name` may have labels in `column`, of which only that column is read."""
        values = set[str | None]()
        with self.open(name) as file:
            if column not in file.schema_arrow.names:
                return column not in self.first.columns  # a partition
            for group in range(len(list_row_group_sizes(file))):
                for batch in file.iter_batches(SHARD_ROWS, [group], [column], use_threads=False):
                    values.update(None if value is None else str(value) for value in batch[0].to_pylist())
                if not has_hidden_labels(np.array(list(values), object)):
                    return True
        return False

    def describe_location(self, row: int) -> str:
        """Returns the part and local row number of the table's `row`, for a message."""
        starts = np.cumsum([0, *self.lengths])
        part_index = int(np.searchsorted(starts, row, "right")) - 1
        return f"row {row - starts[part_index]}" + (
            f" of {self.parts.names[part_index]}" * self.parts.is_directory
        )

    def read_column(self, name: str) -> Any:
        """Reads the column `name` of all the parts."""
        if name not in self.first.columns:
            return self._build_partition_column(name)
        arrays = []
        for part, footer in zip(self.parts.names, self.footers, strict=True):
            with self.open(part) as file:
                arrays.append(footer.read_column(file, name))
        return concatenate_columns(name, arrays)

    def _build_partition_column(self, name: str) -> Any:
        import pyarrow as pa

        return pa.chunked_array(
            [
                pa.array(self.parts.parse_partitions()[name]).take(
                    np.repeat(np.arange(len(self.lengths)), self.lengths)
                )
            ]
        )
