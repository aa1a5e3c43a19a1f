"""Image files inside a Parquet column: as plain bytes, or beside their paths as Hugging Face stores them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from unlearn_core.data.catalog import SHARD_ROWS
from unlearn_core.data.class_names import normalise_accents
from unlearn_core.data.io.containers import KEY, ContainerImages, ScanBuilder, read_scan_metadata
from unlearn_core.data.io.filesystem import FileSystem
from unlearn_core.data.sources.base import ReadOptions
from unlearn_core.data.sources.parquet.table_reader import (
    ParquetFiles,
    ParquetFooter,
    list_row_group_sizes,
    open_parquet,
)
from unlearn_core.data.sources.tabular.source_builder import Table
from unlearn_core.data.sources.tabular.table_columns import TableColumns, concatenate_columns
from unlearn_core.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_ROWS = 64


def can_contain_files(data_type: Any) -> bool:
    """Whether the pyarrow `data_type` is variable-length binary, or a struct with a field `bytes`."""
    import pyarrow as pa

    if pa.types.is_struct(data_type):
        return "bytes" in data_type.names
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def has_embedded_files(files: ParquetFiles, column: str) -> bool:
    """Whether `column` holds the images themselves, and not only their paths."""
    if column not in files.schema.names or not can_contain_files(files.schema.field(column).type):
        return False
    return f"{column}.bytes" not in files.null_fields


def has_stable_ids(files: ParquetFiles, roles: Mapping[str, str]) -> bool:
    """Whether the rows have ids or paths. Row numbers would change if a part were left out."""
    data_type = files.schema.field(roles["image"]).type
    has_paths = (
        "path" in getattr(data_type, "names", ()) and f"{roles['image']}.path" not in files.null_fields
    )
    return "id" in roles or has_paths


@dataclass(frozen=True)
class ParquetImages:
    """The `Container` for a Parquet file. An image's offset is its row number."""

    image: str
    """The column of images."""
    kept: tuple[str, ...]
    """The columns that play the other roles."""
    version: int = 1

    @property
    def stored_name(self) -> str:
        return f"ParquetImages(image={self.image!r}, kept={self.kept!r}, version={self.version})"

    def scan(self, tree: FileSystem, name: str, skim: bool) -> "pa.Table":
        import pyarrow as pa

        builder = ScanBuilder(tree, name, skim)
        with open_parquet(tree, name, whole=not skim) as file:
            footer = ParquetFooter.from_file(file)
            if self.image not in footer.columns:
                raise InputError(f"{name} has no column {self.image}", code="missing_column")
            contents = self._iter_contents(file, list(range(len(list_row_group_sizes(file)))))
            for row in range(footer.rows):
                content = next(contents) if builder.needs_content or not skim else None
                builder.add_image(row, len(content or b""), content)
            data_type, keys = file.schema_arrow.field(self.image).type, pa.nulls(footer.rows, pa.string())
            if pa.types.is_struct(data_type) and "path" in data_type.names:
                keys = file.read([f"{self.image}.path"]).flatten().column(0).cast(pa.string())
            columns = {column: footer.read_column(file, column) for column in self.kept}
        return builder.build_table({KEY: keys, **columns}, footer=footer)

    def extract(
        self, tree: FileSystem, name: str, offsets: np.ndarray, lengths: np.ndarray, is_seekable: bool
    ) -> Iterator[bytes]:
        with open_parquet(tree, name) as file:
            row_counts = list_row_group_sizes(file)
            if max(row_counts) <= SHARD_ROWS:
                yield from self._read_rows(file, row_counts, offsets)
                return
        # A larger group would be fetched again for each shard in it, and would have to fit in memory.
        with open_parquet(tree, name, whole=True) as file:
            yield from self._read_rows(file, row_counts, offsets)

    def _read_rows(self, file: Any, row_counts: list[int], offsets: np.ndarray) -> Iterator[bytes]:
        starts = np.cumsum([0, *row_counts])
        groups = np.searchsorted(starts, offsets, "right") - 1
        for group in np.unique(groups).tolist():
            contents, row, content = self._iter_contents(file, [group]), starts[group] - 1, b""
            for offset in offsets[groups == group].tolist():
                while row < offset:
                    row, content = row + 1, next(contents)
                yield content

    def _iter_contents(self, file: Any, groups: list[int]) -> Iterator[bytes]:
        import pyarrow as pa

        is_struct = pa.types.is_struct(file.schema_arrow.field(self.image).type)
        column = f"{self.image}.bytes" if is_struct else self.image
        for group in groups:
            for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
                values = batch.column(0).flatten()[0] if is_struct else batch.column(0)
                yield from (content or b"" for content in values.to_pylist())


def build_embedded_image_table(
    files: ParquetFiles, roles: Mapping[str, str], options: ReadOptions
) -> tuple[Table, TableColumns]:
    """Scans the parts of `files`. With no column of ids, the image paths are the ids if unique."""
    role_columns = sorted(
        {name for role, name in roles.items() if role != "image" and name in files.first.columns}
    )
    container, parts = ParquetImages(roles["image"], tuple(role_columns)), files.parts
    scans = options.scan(container, parts.filesystem, parts.names)
    files.footers = [ParquetFooter(*read_scan_metadata(scan)["footer"]) for scan in scans]
    images = ContainerImages.from_scans(container, parts.filesystem, parts.names, scans)

    def read_column(name: str) -> Any:
        return (
            concatenate_columns(name, [scan[name] for scan in scans])
            if name in role_columns
            else files.read_column(name)
        )

    columns = TableColumns(files.names, roles, len(images), read_column, files.describe_location)
    ids = columns.read_texts("id")
    id_origin = "image paths" if ids is None else None
    if ids is None and all(images.keys):
        paths = [normalise_accents(path) for path in images.keys.tolist()]
        ids = np.array(paths, dtype=object) if len(set(paths)) == len(paths) else None
    return Table.from_columns(images, columns, ids, files.row_number_columns, id_origin), columns
