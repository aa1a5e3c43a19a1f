"""A Parquet file, or a folder of parts: vectors or images, with optional labels, ids, groups and splits."""

import hashlib
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from unlearn_core.data.columns import DEFAULT_IMAGE_COLUMNS
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions
from unlearn_core.data.sources.parquet.embedded_images import (
    build_embedded_image_table,
    can_contain_files,
    has_embedded_files,
    has_stable_ids,
)
from unlearn_core.data.sources.parquet.table_reader import ParquetFiles
from unlearn_core.data.sources.tabular.image_paths import build_path_table
from unlearn_core.data.sources.tabular.part_files import PartFiles, has_parts, has_shard_sidecars
from unlearn_core.data.sources.tabular.source_builder import Table, build_source_from_table
from unlearn_core.data.sources.tabular.table_columns import (
    TableColumns,
    find_roles,
    is_list_type,
    translate_arrow_errors,
)
from unlearn_core.data.sources.tabular.vector_reader import VectorReader, compute_block_rows, has_magic_bytes
from unlearn_core.errors import InputError, prefix_errors

_SUFFIXES = (".parquet", ".parq", ".pq")


def recognises(location: DataLocation) -> bool:
    return has_magic_bytes(location, b"PAR1") or (
        location.filesystem is not None
        and has_parts(location, _SUFFIXES)
        and not has_shard_sidecars(location)
    )


def read(location: DataLocation, options: ReadOptions, suffixes: tuple[str, ...] = _SUFFIXES) -> DataSource:
    with prefix_errors(location.name), translate_arrow_errors():
        return _read_source(location, options, suffixes)


def _read_source(location: DataLocation, options: ReadOptions, suffixes: tuple[str, ...]) -> DataSource:
    files, warnings = ParquetFiles(PartFiles.from_location(location, suffixes)), list[str]()
    content_role = "image" if _has_images(files, options) else "vector"
    candidates = {
        "label": list(files.first.class_names),
        content_role: _find_candidate_columns(files, content_role),
    }
    roles = find_roles(options.columns, files.names, content_role, candidates)
    if content_role == "image" and has_embedded_files(files, roles["image"]):
        if "label" in roles and "split" not in roles and has_stable_ids(files, roles):
            files.parts = files.parts.drop_hidden_test_parts(
                partial(files.has_labels, roles["label"]), warnings, location.name
            )
        table, columns = build_embedded_image_table(files, roles, options)
    else:
        columns = TableColumns(
            files.names, roles, sum(files.lengths), files.read_column, files.describe_location
        )
        if content_role == "image":
            table = build_path_table(
                location, options, columns, _read_paths(files, columns), files.row_number_columns
            )
        else:
            vectors = _build_vector_reader(location, options, files, columns)
            table = Table.from_columns(vectors, columns, vectors.ids, files.row_number_columns)
    files.validate_role_columns(
        [name for role, name in options.columns if role in ("label", "id", "group", "split")]
    )
    splits = columns.read_texts("split")
    return build_source_from_table(
        location,
        options,
        table,
        columns,
        files.parts.infer_splits(files.lengths) if splits is None else splits,
        warnings=warnings,
        classes=files.get_class_names(roles.get("label")),
        fingerprint=cache(partial(_compute_fingerprint, files.parts)) if content_role == "vector" else None,
    )


def _has_images(files: ParquetFiles, options: ReadOptions) -> bool:
    """Whether to read `files` as images. A table of vectors with their source paths is not."""
    columns, explicit_roles = options.columns, options.columns.model_fields_set
    if options.input_kind:
        lacks_vectors = options.input_kind == "vectors" and not _find_candidate_columns(files, "vector")
        if lacks_vectors and any(can_contain_files(field.type) for field in files.schema):
            raise InputError(
                "it holds images and no vectors; a sweep names such a table in data.table",
                code="needs_vectors",
            )
        return options.input_kind == "images"
    if explicit_roles & {"vector", "image"}:
        return "vector" not in explicit_roles
    names = {name.casefold() for name in files.names}
    if columns.vector.casefold() in names:
        return False
    if any(can_contain_files(field.type) and field.name.casefold() != "id" for field in files.schema):
        return not any(_is_list_of_numbers(field.type, floats=True) for field in files.schema) or (
            columns.image.casefold() in names
        )
    return not _find_candidate_columns(files, "vector") and bool(
        columns.image.casefold() in names or _find_candidate_columns(files, "image")
    )


def _find_candidate_columns(files: ParquetFiles, role: str) -> list[str]:
    if role == "vector":
        return [field.name for field in files.schema if is_list_type(field.type)]
    binary_columns = [field.name for field in files.schema if can_contain_files(field.type)]
    return binary_columns or [name for name in files.names if name.casefold() in DEFAULT_IMAGE_COLUMNS]


def _read_paths(files: ParquetFiles, columns: TableColumns) -> Any:
    """Returns the column of paths, which Hugging Face's `datasets` keeps beside empty bytes."""
    import pyarrow as pa
    import pyarrow.compute as pc

    name = columns.roles["image"]
    paths = files.read_column(name)
    if can_contain_files(paths.type):
        paths = pc.struct_field(paths, "path")
    if pa.types.is_nested(paths.type):
        raise InputError(
            f"{name} must hold an image file or its path in each row, not {paths.type}",
            code="invalid_column_type",
        )
    return paths


def _compute_fingerprint(parts: PartFiles) -> str:
    digests = []
    for name in parts.names:
        with parts.filesystem.open(name, whole=True) as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if parts.is_directory else digests[0]


def _build_vector_reader(
    location: DataLocation, options: ReadOptions, files: ParquetFiles, columns: TableColumns
) -> VectorReader:
    name, parts = columns.roles["vector"], files.parts
    if not (
        columns.rows and name in files.schema.names and _is_list_of_numbers(files.schema.field(name).type)
    ):
        raise InputError(f"{name} must hold a list of numbers in each row", code="invalid_column_type")
    with files.open(parts.names[np.flatnonzero(files.lengths)[0]], whole=True) as file:
        width = len(next(file.iter_batches(1, columns=[name])).column(0)[0].as_py() or ())
    if parts.is_directory:
        change_tokens = ascii(
            [
                parts.filesystem.root,
                *((part_name, parts.filesystem.get_change_token(part_name)) for part_name in parts.names),
            ]
        )
        location = DataLocation(location.name, version=hashlib.sha256(change_tokens.encode()).hexdigest())
    read_blocks = partial(_iter_blocks, files, name, width)
    return VectorReader(
        location, name, columns.rows, width, read_blocks, columns.read_texts("id"), options.scratch
    )


def _iter_blocks(files: ParquetFiles, name: str, width: int) -> Iterator[np.ndarray]:
    import pyarrow.compute as pc

    start = 0
    for part in files.parts.names:
        with files.open(part, whole=True) as file:
            if name not in file.schema_arrow.names:
                raise InputError(f"{part} has no column {name}", code="missing_column")
            for batch in file.iter_batches(compute_block_rows(8 * width), columns=[name], use_threads=False):
                lengths = pc.list_value_length(batch.column(0)).fill_null(0).to_numpy()
                if len(invalid_rows := np.flatnonzero((lengths != width) | (lengths == 0))):
                    raise InputError(
                        f"{files.describe_location(start + invalid_rows[0])} of {name} has "
                        f"{lengths[invalid_rows[0]]} values, and row 0 has {width}",
                        code="width_mismatch",
                    )
                start += len(batch)
                yield batch.column(0).flatten().to_numpy(zero_copy_only=False).reshape(len(batch), width)


def _is_list_of_numbers(data_type: Any, floats: bool = False) -> bool:
    import pyarrow as pa

    if not is_list_type(data_type):
        return False
    return pa.types.is_floating(data_type.value_type) or (
        pa.types.is_integer(data_type.value_type) and not floats
    )
