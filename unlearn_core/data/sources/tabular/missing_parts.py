"""Detects tar shards or Parquet parts that the other files' names, or an index file, show to be missing."""

import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from unlearn_core.data.io.filesystem import FileSystem
from unlearn_core.errors import InputError, format_names

_COUNTED_NAME = re.compile(r"(.*?)(\d+)([-_]of[-_](\d+)\b)")
_NUMBERED_NAME = re.compile(r"(.*?)(\d+)((?:\.[a-z]\w*)+)", re.IGNORECASE)
_JSON_INDEX = re.compile(r"(_?info|sizes|.*(index|wids|shards).*)\.json")
_MAX_FIRST_INDEX = 100_000
"""A larger number is an id, as in ImageNet's `n01440764.tar`."""
_MAX_NAMES_SHOWN = 5


class _NamePattern(NamedTuple):
    """The text around the index in the names of one series of files."""

    prefix: str
    suffix: str
    total: int | None


def validate_parts_complete(tree: FileSystem, files: Sequence[str], names: Sequence[str]) -> None:
    """Raises `InputError` if a part is missing.

    Args:
        tree: The directory of the data set.
        files: All files in it.
        names: Those that are parts.
    """
    for problem in itertools.chain(_find_gaps(names), _compare_with_indexes(tree, files, names)):
        raise InputError(
            f"{problem}. Restore what is missing. If the subset is intended, renumber its files without gaps "
            "or an -of-N suffix, and remove any index file",
            code="missing_part",
        )


def _find_gaps(names: Sequence[str]) -> Iterator[str]:
    series: dict[_NamePattern, dict[int, int]] = defaultdict(dict)  # the digit count of each index
    for name in names:
        if match := _COUNTED_NAME.match(name):
            series[_NamePattern(match[1], match[3], int(match[4]))][int(match[2])] = len(match[2])
        elif "=" not in name and (match := _NUMBERED_NAME.fullmatch(name)):  # a partition may skip indices
            series[_NamePattern(match[1], match[3], None)][int(match[2])] = len(match[2])
    all_indices = [index for indices in series.values() for index in indices]
    # One numbering may run through all splits, beginning with the training parts.
    is_shared = len(set(all_indices)) == len(all_indices) and all(
        min(indices) == min(all_indices) for indices in itertools.islice(series.values(), 1)
    )
    for pattern, indices in series.items():
        first, last, width = min(indices), max(indices), min(indices.values())
        is_padded = width > max(2, len(str(first))) and first < _MAX_FIRST_INDEX
        if pattern.total is None and first > 1 and not is_padded:
            continue  # years or ids
        start = 0 if 0 in all_indices or (pattern.total and last < pattern.total) else 1
        if pattern.total and last == pattern.total:
            start = min(first, 1)
        stop = start + pattern.total if pattern.total else last + 1
        present = set(all_indices if is_shared and not pattern.total else indices)
        if missing_count := stop - start - sum(start <= index < stop for index in present):
            missing = (index for index in range(start, stop) if index not in present)
            shown = ", ".join(
                f"{pattern.prefix}{index:0{width}}{pattern.suffix}"
                for index in itertools.islice(missing, _MAX_NAMES_SHOWN)
            )
            yield f"{missing_count:,} of {stop - start:,} numbered files are missing: {shown}"


def _compare_with_indexes(
    filesystem: FileSystem, files: Sequence[str], names: Sequence[str]
) -> Iterator[str]:
    suffixes = tuple({".tar.gz" if name.endswith(".gz") else PurePosixPath(name).suffix for name in names})
    for file in files:
        directory, _, base_name = file.rpartition("/")
        if base_name == "nshards.txt":
            count = sum(PurePosixPath(name).parent == PurePosixPath(directory) for name in names)
            if (declared_count := filesystem.read(file)[0].strip()).isdigit() and count < int(declared_count):
                yield f"{file} states {int(declared_count):,} shards, and there are {count:,}"
            continue
        if _JSON_INDEX.fullmatch(base_name):
            indexed_names = re.findall(r'"([^"{}*]+)"', filesystem.read(file)[0].decode(errors="replace"))
        elif base_name == "_metadata":
            indexed_names = _read_parquet_summary(filesystem, file)
        else:
            continue
        present = {PurePosixPath(name).name for name in names if name.startswith(directory)}
        missing = [
            name
            for name in dict.fromkeys(indexed_names)
            if name.endswith(suffixes) and PurePosixPath(name).name not in present
        ]
        if missing:
            yield f"{file} lists files that are missing: {format_names(missing, _MAX_NAMES_SHOWN)}"


def _read_parquet_summary(filesystem: FileSystem, file: str) -> list[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(io.BytesIO(filesystem.read(file)[0]))
    except (pa.ArrowException, OSError):  # another tool's file of the same name
        return []
    return [metadata.row_group(index).column(0).file_path or "" for index in range(metadata.num_row_groups)]
