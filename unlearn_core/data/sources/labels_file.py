"""A directory whose images are labelled by files beside them, as from Kaggle, Roboflow and Hugging Face.

The files are one in each split's directory (`train/metadata.jsonl`), one for each split (`train.csv`), or one
for all images. Together they are read as one table of paths.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from unlearn_core.data.class_names import find_class_indices, normalise_accents
from unlearn_core.data.io.filesystem import FileSystem, is_hidden, is_image_name
from unlearn_core.data.sources import csv_table
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions
from unlearn_core.data.sources.tabular.part_files import SPLIT_NAMES, parse_splits
from unlearn_core.data.sources.tabular.text_table import TEXT_TABLE_SUFFIXES, TextTable
from unlearn_core.errors import InputError, format_names, prefix_errors

_CONVENTIONAL_NAME = re.compile(r"(metadata|_classes|labels)\.\w+")
_STORAGE_DIRECTORY = re.compile(r"(?<![a-z])(images?|imgs?|photos?|jpe?gs?|png|parts?)(?![a-z])")
"""Directories that all have such a word in their names, as `images_part_1` does, are not classes."""
_CELL_BOUNDARY = re.compile(r'[,;|\t\r\n"/\\]')


def recognises(location: DataLocation) -> bool:
    return bool(
        location.filesystem
        and location.is_directory
        and find_labels_files(location.filesystem, ReadOptions())
    )


def read(location: DataLocation, options: ReadOptions) -> DataSource:
    filesystem = location.filesystem
    assert filesystem
    names = find_labels_files(filesystem, options)
    if options.input_kind == "vectors":
        raise InputError(
            f"{location.name} holds images, and vectors need a .npz or Parquet file", code="needs_vectors"
        )
    if len(names) > 1 and not all(len(parse_splits(name)) == 1 for name in names):
        raise InputError(
            f"{location.name} has several files that list its images: {format_names(names)}. Give the one "
            "to read as the data, in a sweep as data.table",
            code="ambiguous_labels_file",
        )
    names.sort(key=lambda name: (parse_splits(name) != {"train"}, name))
    tables = {
        name: TextTable.from_content(f"{location.name}/{name}", filesystem.read(name)[0], options.columns)
        for name in names
    }
    with prefix_errors(location.name):
        source = csv_table.build_source(
            location, options, tables, _has_class_directories(filesystem, options)
        )
    return replace(source, test_directory="test/")


def find_labels_files(filesystem: FileSystem, options: ReadOptions) -> list[str]:
    """Returns the files that label the images. Class directories win, unless `options` names a column."""
    names = list_tables(filesystem)
    if not names or "ILSVRC/" in filesystem.list_directory(""):  # Kaggle's ImageNet has class directories
        return []
    has_class_directories = _has_class_directories(filesystem, options)
    requested_columns = {
        getattr(options.columns, role).casefold()
        for role in ("image", "label", "group", "split")
        if options.columns.is_explicit(role)
    }
    if has_class_directories and not requested_columns:
        return []
    stems = {_get_stem(name) for name in filesystem.walk_files("") if is_image_name(name)}

    def is_labels_file(name: str) -> bool:
        if name.endswith(".parquet"):
            return True
        text = filesystem.read(name)[0].replace(b"\0", b"").decode("utf-8-sig", "replace")  # or UTF-16
        cells = {cell.strip() for cell in _CELL_BOUNDARY.split(text.casefold())}
        if has_class_directories and requested_columns.isdisjoint(cells):
            return False
        is_conventional = _CONVENTIONAL_NAME.fullmatch(PurePosixPath(name).name.lower())
        return bool(is_conventional) or not stems.isdisjoint(map(_get_stem, cells))

    names = list(filter(is_labels_file, names)) if stems else []
    return [name for name in names if "/" in name] or names


def list_tables(filesystem: FileSystem) -> list[str]:
    """Returns the files in the root and in the splits' directories that could be labels files."""
    directories = [name for name in filesystem.list_directory("") if name.lower()[:-1] in SPLIT_NAMES]
    return sorted(
        directory + name
        for directory in ("", *filter(lambda name: name.endswith("/"), directories))
        for name in filesystem.list_directory(directory)
        if (name.lower().endswith(TEXT_TABLE_SUFFIXES) or name == "metadata.parquet")
        and not is_hidden(name)
        and "submission" not in name.lower()  # Kaggle's example of answers, whose labels are arbitrary
    )


def _has_class_directories(filesystem: FileSystem, options: ReadOptions) -> bool:
    """Whether the directories of the training images look like classes, and match the model's if known."""
    names = _list_directories(filesystem, "")
    splits = sorted(
        (name for name in names if name.lower() in SPLIT_NAMES),
        key=lambda name: parse_splits(name) != {"train"},
    )
    if splits and (subdirectories := _list_directories(filesystem, f"{splits[0]}/")):
        names = subdirectories
    elif len(splits) > 1:
        return False
    if options.classes:
        return bool(find_class_indices(names, options.classes))
    return len(names) > 1 and not all(
        _STORAGE_DIRECTORY.search(name.lower()) or name in splits for name in names
    )


def _list_directories(filesystem: FileSystem, directory: str) -> Sequence[str]:
    names = filesystem.list_directory(directory)
    return [name[:-1] for name in names if name.endswith("/") and not is_hidden(name)]


def _get_stem(name: str) -> str:
    name = normalise_accents(name.rpartition("/")[2].casefold())
    return name.rpartition(".")[0] if is_image_name(name) else name
