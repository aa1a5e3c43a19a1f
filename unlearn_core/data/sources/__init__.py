"""Opens users' data for every command. Each format has a module or package of its own."""

from collections.abc import Sequence
from pathlib import Path

from unlearn_core.data.io.brace_patterns import is_brace_pattern, split_brace_pattern
from unlearn_core.data.io.filesystem import LocalFileSystem
from unlearn_core.data.sources import (
    arrow,
    csv_table,
    image_folder,
    labels_file,
    named,
    npz,
    parquet,
    webdataset,
)
from unlearn_core.data.sources.base import DataFormat, DataLocation, DataSource, ReadOptions
from unlearn_core.errors import InputError

__all__ = ["FORMATS", "DataLocation", "DataSource", "ReadOptions", "open_source", "resolve_location"]

FORMATS: dict[str, DataFormat] = {
    "image folder": image_folder,
    "npz": npz,
    "Parquet": parquet,
    "CSV": csv_table,
    "webdataset": webdataset,
    "Arrow": arrow,
    "labels file": labels_file,
    "named": named,
}


def resolve_location(path: Path) -> DataLocation:
    """Returns the location of the local file or directory `path`, which may be a brace pattern."""
    if is_brace_pattern(str(path)) and not path.exists():
        directory, names = split_brace_pattern(str(path))
        return DataLocation(str(path), filesystem=LocalFileSystem(directory), members=names)
    if not path.exists():
        raise InputError(f"{path} does not exist", code="missing_path")
    if path.is_dir():
        return DataLocation(str(path), filesystem=LocalFileSystem(str(path)))
    return DataLocation(str(path), file=path)


def open_source(
    location: DataLocation, options: ReadOptions | None = None, directory_formats: Sequence[str] = ()
) -> DataSource:
    """Lists the rows of a data source, in any supported format.

    Args:
        location: The location of the data.
        options: The user's read options.
        directory_formats: The keys in `FORMATS` that a directory may have. The last needs no detection.
    """
    # An image folder has no signature, so it is tried after every other format.
    formats = sorted(FORMATS.values(), key=lambda format: format is image_folder)
    is_restricted = directory_formats and location.is_directory
    if is_restricted:
        formats = [FORMATS[name] for name in directory_formats]
    try:
        for format in formats:
            if (is_restricted and format is formats[-1]) or format.recognises(location):
                return format.read(location, options or ReadOptions())
    except OSError as error:
        raise InputError(
            f"cannot read {location.name}: {error.strerror or error}", code="unreadable_file"
        ) from error
    raise InputError(
        f"{location.name}: this is not a .npz or Parquet file, an .arrow, .csv or .jsonl table "
        "or a .tar shard",
        code="unsupported_format",
    )
