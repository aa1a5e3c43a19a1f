"""A CSV or JSON Lines file of images' paths, with optional labels, ids, groups and splits."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from unlearn_core.data.class_names import normalise_accents
from unlearn_core.data.columns import parse_labels
from unlearn_core.data.io.filesystem import ImageFiles
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions
from unlearn_core.data.sources.tabular.image_paths import build_path_table
from unlearn_core.data.sources.tabular.part_files import SPLIT_NAMES, parse_splits
from unlearn_core.data.sources.tabular.source_builder import build_source_from_table
from unlearn_core.data.sources.tabular.table_columns import TableColumns
from unlearn_core.data.sources.tabular.text_table import TEXT_TABLE_SUFFIXES, TextTable, find_text_roles
from unlearn_core.errors import InputError, format_names, prefix_errors

_ONE_HOT_COLUMN = "one-hot label"


def recognises(location: DataLocation) -> bool:
    is_file = location.file or len(location.members) == 1
    return bool(is_file) and location.name.lower().endswith(TEXT_TABLE_SUFFIXES)


def read(location: DataLocation, options: ReadOptions) -> DataSource:
    if options.input_kind == "vectors":
        raise InputError(
            f"{location.name}: a CSV file lists images, and vectors need a .npz or Parquet file",
            code="needs_vectors",
        )
    if location.filesystem:
        content = location.filesystem.read(location.members[0])[0]
    else:
        assert location.file
        content = location.file.read_bytes()
    table = TextTable.from_content(location.name, content, options.columns)
    with prefix_errors(location.name):
        return build_source(location, options, {PurePosixPath(location.name).name: table})


def build_source(
    location: DataLocation,
    options: ReadOptions,
    files: Mapping[str, TextTable],
    has_class_directories: bool = False,
) -> DataSource:
    """Reads `files` as one table.

    Args:
        location: The one file, or a directory, whose paths then give the splits.
        options: The user's read options.
        files: The tables by their paths in that directory.
        has_class_directories: Whether the images' directories are the labels, if no column is.
    """
    origins = [name for name, file in files.items() for _ in file.rows]
    columns = _concatenate_files(files, options, origins, location.is_directory)
    table = build_path_table(
        location, options, columns, columns.read_column(columns.roles["image"]), origins=origins
    )
    splits, images = columns.read_texts("split"), table.content
    # A split column means the same whether the table or its directory is named.
    holds_out_validation = location.is_directory and splits is None
    if location.is_directory:
        assert isinstance(images, ImageFiles)
        paths = [
            posixpath.relpath(images.describe_location(row), location.name) for row in range(len(images))
        ]
        splits = _infer_splits(origins, paths) if splits is None else splits
        if has_class_directories and table.labels is None:
            table = replace(table, labels=_get_class_directories(paths, splits is not None))
    warnings = []
    if columns.roles.get("label") == _ONE_HOT_COLUMN and table.labels is not None:
        class_names = format_names(sorted(set(table.labels.tolist()) - {None}))
        warnings.append(f"The labels of {location.name} were read from the one-hot columns {class_names}.")
    return build_source_from_table(
        location,
        options,
        table,
        columns,
        splits,
        warnings=warnings,
        holds_out_validation=holds_out_validation,
    )


def _concatenate_files(
    files: Mapping[str, TextTable], options: ReadOptions, origins: list[str], is_directory: bool
) -> TableColumns:
    """Returns the columns of all `files`, with one column of labels in place of any one-hot columns."""
    import pyarrow as pa

    names = list(dict.fromkeys(name for file in files.values() for name in file.names))
    roles, lines = (
        find_text_roles(options.columns, names),
        [line for file in files.values() for line in file.lines],
    )
    one_hot_labels: dict[str, list[str]] = {}
    if "label" not in roles and not options.tags:
        for file_name, file in files.items():
            if decoded := file.decode_one_hot(list(roles.values()), f" of {file_name}" * is_directory):
                one_hot_labels[file_name], class_columns = decoded
                names = [name for name in names if name not in set(map(str.casefold, class_columns))]
    if one_hot_labels:
        roles["label"] = _ONE_HOT_COLUMN

    @cache
    def read_column(name: str) -> Any:
        is_label, texts = name == roles.get("label"), list[str | None]()
        for file_name, file in files.items():
            texts += (
                one_hot_labels[file_name]
                if is_label and file_name in one_hot_labels
                else file.read_cells(name)
            )
        return pa.chunked_array([pa.array(parse_labels(texts) if is_label else texts)])

    def describe_row(row: int) -> str:
        return f"line {lines[row]}" + f" of {origins[row]}" * is_directory

    return TableColumns(names, roles, len(lines), read_column, describe_row)


def _infer_splits(origins: list[str], paths: list[str]) -> np.ndarray | None:
    """Returns each row's split by the name of its table, or else by its image's top directory."""
    splits_by_file = {name: parse_splits(name) for name in set(origins)}
    if all(len(splits) == 1 for splits in splits_by_file.values()):
        return np.array([next(iter(splits_by_file[name])) for name in origins], object)
    splits_by_directory = {
        name: parse_splits(name) for name in {path.rpartition("/")[0].partition("/")[0] for path in paths}
    }
    if all(len(splits) == 1 for splits in splits_by_directory.values()):
        return np.array([next(iter(splits_by_directory[path.partition("/")[0]])) for path in paths], object)
    return None


def _get_class_directories(paths: list[str], has_splits: bool) -> np.ndarray:
    labels = []
    for path in paths:
        directories = path.split("/")[:-1]
        if has_splits and directories and directories[0].lower() in SPLIT_NAMES:
            del directories[0]
        labels.append(normalise_accents(directories[0]) if directories else None)
    return np.array(labels, object)
