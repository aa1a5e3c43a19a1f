"""Finds the files that a data set is divided into, and parses splits and partitions from their names."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import unquote

import numpy as np

from unlearn_core.data.io.filesystem import FileSystem, LocalFileSystem, is_hidden, is_image_name
from unlearn_core.data.sources.base import DataLocation
from unlearn_core.data.sources.tabular.labels import describe_hidden_labels
from unlearn_core.data.sources.tabular.missing_parts import validate_parts_complete
from unlearn_core.errors import InputError, format_names

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
}
_SPLIT_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])")
_IGNORED_PART = re.compile(r"_temporary/|(^|/)cache-[^/]*\.arrow$")
"""Spark's unfinished work, and the intermediate results of Hugging Face's `datasets`."""
_COMPRESSION_SUFFIXES = (".xz", ".bz2", ".zst", ".lz4")
_MAX_SEARCH_DEPTH, _MAX_DIRECTORIES_PER_LEVEL = 3, 6


def has_parts(location: DataLocation, suffixes: tuple[str, ...]) -> bool:
    """Whether `location` is a file with one of `suffixes`, or a directory of such files and no images."""
    if not location.is_directory:
        names = [location.name] if location.file else location.members
        return bool(names) and all(name.lower().endswith(suffixes) for name in names)
    assert location.filesystem
    has_match = False
    for name in _sample_files(location.filesystem, "", _MAX_SEARCH_DEPTH):
        if "/" in name and is_image_name(name):  # an archive is often next to its extracted files
            return False
        has_match = has_match or name.lower().endswith(suffixes)
    return has_match


def has_shard_sidecars(location: DataLocation) -> bool:
    """Whether `location` has a Parquet file beside a tar shard of the same stem, as img2dataset writes."""
    if not (location.filesystem and location.is_directory):
        return False
    names = set(_sample_files(location.filesystem, "", _MAX_SEARCH_DEPTH))
    return any(name.endswith(".tar") and f"{name.removesuffix('.tar')}.parquet" in names for name in names)


def _sample_files(filesystem: FileSystem, directory: str, depth: int) -> Iterator[str]:
    """Yields the files of the first few directories, since listing a million images would take minutes."""
    names = sorted(name for name in filesystem.list_directory(directory) if name and not is_hidden(name))
    yield from (directory + name for name in names if not name.endswith("/"))
    for name in [name for name in names if name.endswith("/")][: _MAX_DIRECTORIES_PER_LEVEL if depth else 0]:
        yield from _sample_files(filesystem, directory + name, depth - 1)


@dataclass(frozen=True)
class PartFiles:
    """The files of a data set, with those for training first."""

    filesystem: FileSystem
    names: list[str]
    is_directory: bool

    @classmethod
    def from_location(cls, location: DataLocation, suffixes: tuple[str, ...]) -> "PartFiles":
        """Returns the files that `location` names, or else those in it with one of `suffixes`."""
        if location.file:
            return cls(LocalFileSystem(str(location.file.parent)), [location.file.name], is_directory=False)
        assert location.filesystem
        if location.members:
            names = sorted(location.members, key=_get_part_order)
            if len(names) > 1 and (missing := location.filesystem.find_missing(names)):
                raise InputError(
                    f"{len(missing):,} of its {len(names):,} files are missing: {format_names(missing)}",
                    code="missing_part",
                )
            return cls(location.filesystem, names, len(names) > 1)
        files = [name for name in location.filesystem.walk_files("") if not _IGNORED_PART.search(name)]
        _validate_not_versioned_table(location.filesystem, files)
        names = [name for name in files if name.lower().endswith(suffixes)]
        unsupported_suffixes = tuple(
            {suffixes[0] + suffix for suffix in _COMPRESSION_SUFFIXES} - set(suffixes)
        )
        if compressed_files := [name for name in files if name.lower().endswith(unsupported_suffixes)]:
            raise InputError(
                f"{format_names(compressed_files)} cannot be read as they are; decompress them",
                code="compressed_parts",
            )
        if not names:
            raise InputError(f"it holds no {suffixes[0]} files", code="no_parts")
        names.sort(key=_get_part_order)
        validate_parts_complete(location.filesystem, files, names)
        return cls(location.filesystem, names, True)

    def infer_splits(self, lengths: Sequence[int]) -> np.ndarray | None:
        """Returns each row's split as the files' names give it, or None if they give none.

        Args:
            lengths: The number of rows in each file.
        """
        splits_per_file = [parse_splits(name) for name in self.names]
        if not (self.is_directory and any(splits_per_file)):
            return None
        for name, splits in zip(self.names, splits_per_file, strict=True):
            if len(splits) != 1:
                raise InputError(
                    f"the name of {name} does not say which one of train, validation and test it is for, as "
                    "those of other files do. Rename it, or move it out of the folder",
                    code="ambiguous_split",
                )
        if len(directories := sorted({_get_dataset_directory(name) for name in self.names})) > 1:
            raise InputError(
                f"it holds several data sets, in {format_names(directories)}; give the folder of one",
                code="several_datasets",
            )
        return np.repeat(np.array([splits.pop() for splits in splits_per_file], dtype=object), lengths)

    def drop_hidden_test_parts(
        self, has_labels: Callable[[str], bool], warnings: list[str], source: str
    ) -> "PartFiles":
        """Returns the files without a test split whose labels are withheld, so that it is never scanned.

        Args:
            has_labels: Cheaply checks the file with a name.
            warnings: Receives a message if files are dropped.
            source: The data's name, for that message.
        """
        test_names = [name for name in self.names if parse_splits(name) == {"test"}]
        names = [name for name in self.names if parse_splits(name) in ({"train"}, {"validation"})]
        if not (test_names and names) or len(test_names) + len(names) < len(self.names):
            return self
        if has_labels(test_names[0]) or not has_labels(names[0]):
            return self
        with ThreadPoolExecutor(self.filesystem.readers) as pool:
            if any(pool.map(has_labels, test_names[1:])):
                return self
        warnings.append(
            describe_hidden_labels(source, any(parse_splits(name) == {"validation"} for name in names))
        )
        return replace(self, names=names)

    def parse_partitions(self) -> dict[str, list[str | None]]:
        """Returns each file's value in the columns that directories such as `label=cat/` define."""
        partitions_per_file = [
            dict(part.split("=", 1) for part in name.split("/")[:-1] if "=" in part) for name in self.names
        ]
        return {
            column: [_decode_partition_value(partitions.get(column)) for partitions in partitions_per_file]
            for column in dict.fromkeys(column for partitions in partitions_per_file for column in partitions)
        }


def _get_part_order(name: str) -> tuple[bool, str]:
    return parse_splits(name) != {"train"}, name


def _validate_not_versioned_table(filesystem: FileSystem, files: Sequence[str]) -> None:
    """Rejects a Delta, Hudi or Iceberg table, whose `files` still hold rows that its log has deleted."""
    has_log = not {"_delta_log/", ".hoodie/"}.isdisjoint(filesystem.list_directory(""))
    if has_log or any(name.startswith("metadata/") and name.endswith(".metadata.json") for name in files):
        raise InputError(
            "it is a Delta, Hudi or Iceberg table, whose files can hold rows that were deleted from it. "
            "Write its current rows to a new folder, and give that",
            code="transactional_table",
        )


def _decode_partition_value(text: str | None) -> str | None:
    return None if text in (None, "__HIVE_DEFAULT_PARTITION__") else unquote(text or "")


def parse_splits(name: str) -> set[str]:
    """Returns the splits in the last component of the path `name` that mentions any."""
    for part in reversed(name.lower().split("/")):
        if "=" not in part and (matches := _SPLIT_PATTERN.findall(part)):
            return {SPLIT_NAMES[match] for match in matches}
    return set()


def _get_dataset_directory(name: str) -> str:
    """Returns the directory of `name`, up to the first component that names a split or a column."""
    parts = []
    for part in PurePosixPath(name).parent.parts:
        if "=" in part or _SPLIT_PATTERN.search(part.lower()):
            break
        parts.append(part)
    return "/".join(parts) or "."
