"""WebDataset: tar shards whose names give their split, with each image's label in a `.cls` or `.json`."""

import posixpath
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unlearn_core.data.class_names import find_class_indices, normalise_accents
from unlearn_core.data.columns import parse_labels, suggest_column_option
from unlearn_core.data.io.containers import ContainerImages, read_scan_metadata
from unlearn_core.data.io.csv_reader import decode_text
from unlearn_core.data.io.filesystem import FileSystem, LocalFileSystem
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions
from unlearn_core.data.sources.tabular.part_files import SPLIT_NAMES, PartFiles, has_parts
from unlearn_core.data.sources.tabular.source_builder import Table, build_source_from_table
from unlearn_core.data.sources.tabular.table_columns import TableColumns, concatenate_columns, find_roles
from unlearn_core.data.sources.webdataset.tar_reader import IMAGE_EXTENSIONS, TarImages, is_tar_file
from unlearn_core.errors import InputError, prefix_errors

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_CLASS_NAMES_FILE = "classnames.txt"
_DEFAULT_LABEL_FIELDS = ("cls", "class", "label")
_KEY_FIELD = "__key__"
"""WebDataset's word for a sample's name, with which it is the id even beside a field `id`."""
_ROLES = ("label", "id", "group", "split")


def recognises(location: DataLocation) -> bool:
    if has_parts(location, _SUFFIXES):
        return True
    if location.file:
        return is_tar_file(LocalFileSystem(str(location.file.parent)), location.file.name)
    return bool(
        location.filesystem and location.members and is_tar_file(location.filesystem, location.members[0])
    )


def read(location: DataLocation, options: ReadOptions) -> DataSource:
    with prefix_errors(location.name):
        return _read_source(location, options)


def _read_source(location: DataLocation, options: ReadOptions) -> DataSource:
    if options.input_kind == "vectors":
        raise InputError(
            "tar shards hold images, and vectors need a .npz or Parquet file", code="needs_vectors"
        )
    parts, column_names = PartFiles.from_location(location, _SUFFIXES), options.columns
    requested_fields = sorted(
        {*_DEFAULT_LABEL_FIELDS, *(getattr(column_names, role).lower() for role in _ROLES)}
    )
    extension = (
        column_names.image.lower().removeprefix(".") if "image" in column_names.model_fields_set else None
    )
    container = TarImages(extension, tuple(requested_fields))
    warnings: list[str] = []
    if not parts.parse_partitions() and "split" not in column_names.model_fields_set:
        label_fields = [column_names.label.lower()] * column_names.is_explicit("label") + list(
            _DEFAULT_LABEL_FIELDS
        )
        parts = parts.drop_hidden_test_parts(
            partial(container.has_labels, parts.filesystem, label_fields), warnings, location.name
        )
    scans = options.scan(container, parts.filesystem, parts.names)
    images = ContainerImages.from_scans(container, parts.filesystem, parts.names, scans)
    if not len(images):
        expected = extension or ", ".join(IMAGE_EXTENSIONS)
        raise InputError(
            f"it holds no images: no tar member has the extension {expected}; "
            f"{suggest_column_option('image')}",
            code="no_images",
        )
    names = list(dict.fromkeys(name for scan in scans for name in read_scan_metadata(scan)["names"]))
    roles = find_roles(column_names, [*names, column_names.image, _KEY_FIELD], "image", {})
    if roles.get("id") == _KEY_FIELD:
        del roles["id"]
    # A .cls is the label by convention, and JSON beside it often holds the class's name as `label`.
    default_label_fields = [name for name in _DEFAULT_LABEL_FIELDS if name in names]
    if default_label_fields and not (column_names.is_explicit("label") and "label" in roles):
        roles["label"] = default_label_fields[0]

    def read_column(name: str) -> Any:
        import pyarrow as pa

        if name not in requested_fields:
            raise InputError(f"{name} was not read", code="unread_member")
        texts = concatenate_columns(name, [scan[name] for scan in scans])
        return pa.chunked_array([parse_labels(texts.to_pylist())]) if name == roles.get("label") else texts

    columns = TableColumns(names, roles, len(images), read_column, images.describe_location)
    splits = columns.read_texts("split")
    if splits is None:
        lengths, partition_values = (
            [len(scan) for scan in scans],
            parts.parse_partitions().get(column_names.split),
        )
        splits = (
            np.repeat(np.array([str(value) for value in partition_values], object), lengths)
            if partition_values
            else parts.infer_splits(lengths)
        )
    id_origin = None
    if (ids := columns.read_texts("id")) is None:
        ids, id_origin = _derive_ids(images, warnings)
    else:
        warnings.append(f"The ids of {location.name} are each sample's {roles['id']}, and not its key.")
    source = build_source_from_table(
        location,
        options,
        Table.from_columns(images, columns, ids, id_origin=id_origin),
        columns,
        splits,
        classes=_read_class_names(parts.filesystem, options),
        warnings=warnings,
    )
    unlabelled_message = (
        "it needs labels: a .cls file for each image, or `label` in its .json. For another field, "
        + suggest_column_option("label")
    )
    return replace(source, unlabelled_message=f"{location.name}: {unlabelled_message}")


def _read_class_names(tree: FileSystem, options: ReadOptions) -> list[str] | None:
    """Returns the lines of `classnames.txt`, which lies beside the shards or beside their split's directory.

    Returns None if the numbers already are the outputs of a model, whose own names then apply.
    """
    parent, directory = posixpath.split(tree.root)
    if _CLASS_NAMES_FILE not in tree.list_directory(""):
        if directory.lower() not in SPLIT_NAMES:
            return None
        if _CLASS_NAMES_FILE not in (tree := options.open_filesystem(parent or ".")).list_directory(""):
            return None
    text = decode_text(tree.read(_CLASS_NAMES_FILE)[0], _CLASS_NAMES_FILE)
    names = [normalise_accents(line.strip()) for line in text.rstrip().splitlines()]
    if "" in names or not names:
        raise InputError(
            f"{_CLASS_NAMES_FILE} has an empty line; each line must name one class",
            code="invalid_class_list",
        )
    if options.classes and all(name.isdecimal() for name in options.classes):
        return None
    indices = find_class_indices(names, options.classes)
    is_in_order = all(names[index : index + 1] == [name] for name, index in indices.items())
    return None if is_in_order and len(names) == len(options.classes) > len(indices) else names


def _derive_ids(images: ContainerImages, warnings: list[str]) -> tuple[np.ndarray, str]:
    """Returns the ids and their origin: the keys of `images`, prefixed by the shard's name if any repeats."""
    ids = [normalise_accents(key) for key in images.keys.tolist()]
    if len(set(ids)) == len(ids):
        return np.array(ids, dtype=object), _KEY_FIELD
    ids = [f"{images.names[file]}/{key}" for file, key in zip(images.file.tolist(), ids, strict=True)]
    warnings.append(f"The shards in {images.root} repeat their keys, so an id is written as {ids[0]}.")
    return np.array(ids, dtype=object), f"shard/{_KEY_FIELD}"
