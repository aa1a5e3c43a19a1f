"""Resolves the paths and S3 URIs in a sweep file.

Functions take the file's `root` node and the `keys` of the path, so that errors are located at its line.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from orchestration.config.document import ConfigNode, KeyPath
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.io.brace_patterns import is_brace_pattern, split_brace_pattern
from unlearn_core.data.io.filesystem import FileSystem, ImageFiles, LocalFileSystem
from unlearn_core.data.sources import DataLocation, ReadOptions, open_source, resolve_location
from unlearn_core.errors import InputError, build_unknown_name_error

_PATTERN_KEYS = ("table", "webdataset", "check")


def resolve_path_or_uri(root: ConfigNode, keys: KeyPath) -> str:
    """Returns the S3 URI at `keys`, or the absolute path, which must exist unless it is a brace pattern."""
    node, _ = root.find_deepest(keys)
    if node.value.startswith("s3://"):
        return node.value
    path = (node.base_directory / Path(node.value).expanduser()).resolve()
    if not (path.exists() or (is_brace_pattern(node.value) and keys[-1] in _PATTERN_KEYS)):
        parent = next(parent for parent in path.parents if parent.is_dir())
        siblings = [entry.name for entry in parent.iterdir()]
        suggestion = (
            f" ({build_unknown_name_error('name', path.relative_to(parent).parts[0], siblings)})"
            if siblings
            else ""
        )
        raise root.create_error(keys, f"{path} does not exist{suggestion}", code="missing_path")
    return str(path)


@contextmanager
def locate_read_errors(root: ConfigNode, keys: KeyPath) -> Iterator[None]:
    """Reports an `InputError` or `OSError` in the block as an error at the line of `keys`."""
    try:
        with root.locate_errors(*keys):
            yield
    except OSError as error:
        raise root.create_error(keys, str(error), code="unreadable_data") from error


def resolve_local_file(root: ConfigNode, keys: KeyPath) -> tuple[Path, str | None]:
    """Returns the file at `keys` as a local path, and its version if it was downloaded from S3."""
    if not (location := resolve_path_or_uri(root, keys)).startswith("s3://"):
        return Path(location), None
    from orchestration.store.backends.s3_data import download_file

    with locate_read_errors(root, keys):
        return download_file(location)


def open_file_system(location: str) -> FileSystem:
    """Opens the local or S3 directory at `location`."""
    if "://" not in location:
        return LocalFileSystem(location)
    if not location.startswith("s3://"):
        raise InputError(f"images must be on disk or on S3, not at {location}", code="unsupported_location")
    from orchestration.store.backends import s3_data

    return s3_data.open_file_system(location)


def list_adjacent_images(table_path: Path, columns: ColumnNames) -> list[Path]:
    """Returns the images that `table_path` references under its directory, which must ship with it."""
    if not table_path.is_file():
        return []
    with suppress(InputError):  # its images may be accessible only from the cluster
        source = open_source(
            resolve_location(table_path), ReadOptions(columns, input_kind="images", scan=_reject_scan)
        )
        reader = next(part.reader for part in (source.train, source.test) if part is not None)
        if isinstance(reader, ImageFiles):
            files = (Path(reader.describe_location(row)) for row in range(len(reader)))
            return [file for file in files if file.is_relative_to(table_path.parent) and file.is_file()]
    return []


def _reject_scan(*_: object) -> NoReturn:
    raise InputError("the table embeds its images, and references no image files", code="embedded_images")


def resolve_data_location(
    root: ConfigNode, keys: KeyPath, is_directory: bool, download: bool
) -> DataLocation:
    """Returns the location of the data at `keys`.

    Args:
        root: The sweep file.
        keys: The location of the data's path in it.
        is_directory: Whether it must be a directory. If False, it may also be a file.
        download: Whether a single S3 file is copied to this node, instead of being read by workers.
    """
    path_or_uri = resolve_path_or_uri(root, keys)
    if not path_or_uri.startswith("s3://"):
        return (
            DataLocation(path_or_uri, filesystem=LocalFileSystem(path_or_uri))
            if is_directory
            else resolve_location(Path(path_or_uri))
        )
    from orchestration.store.backends import s3_data

    with locate_read_errors(root, keys):
        if is_brace_pattern(path_or_uri):
            directory, names = split_brace_pattern(path_or_uri)
            return DataLocation(path_or_uri, filesystem=open_file_system(directory), members=names)
        if is_directory or s3_data.is_directory(path_or_uri):
            return DataLocation(path_or_uri, filesystem=open_file_system(path_or_uri))
        if download or path_or_uri.lower().endswith(".npz"):
            path, version = s3_data.download_file(path_or_uri)
            return DataLocation(path_or_uri, file=path, version=version)
        file_system, name = s3_data.open_parent_file_system(path_or_uri)
        return DataLocation(path_or_uri, filesystem=file_system, members=(name,))
