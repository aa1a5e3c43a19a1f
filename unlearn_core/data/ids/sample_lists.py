"""Reads a list of samples, or of whole groups of them."""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Literal

import numpy as np

from unlearn_core.data.columns import (
    DEFAULT_IMAGE_COLUMNS,
    ColumnNames,
    convert_to_text,
    suggest_column_option,
)
from unlearn_core.data.io.csv_reader import MissingColumnsError, guess_header, read_columns, read_header
from unlearn_core.errors import InputError, format_names

ListKind = Literal["id", "group"]
DELETION_COLUMNS = ("deleted_kind", "deleted_name")
ROW_COLUMN = "row"
"""The header of a list whose entries are explicitly row numbers."""

_ID_COLUMN_PATTERN = re.compile(r"(?!ticket|request|valid$|paid$).*(id|ids|key|user|group)")


class DeletionListError(InputError):
    """The file is a model folder's `deleted.csv`."""


@dataclass(frozen=True)
class SampleList:
    """The entries of a list, before they are matched to any data."""

    source: str
    """The file's name, for messages."""
    kind: ListKind
    """Whether its entries are the ids of samples, or groups."""
    lines: dict[str, int]
    """Each entry, with the line number of its first occurrence."""
    column: str = ""
    """The column that the entries come from, in lower case."""
    alternative_columns: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """The list's other columns that could be the one that is meant, each with pairs of entry and value."""
    group_column: str = ""
    """The column among `alternative_columns` that holds groups."""

    @classmethod
    def read(cls, path: Path, columns: ColumnNames | None = None) -> "SampleList":
        """Reads a CSV or `.npy` file. The data's own name for ids or groups wins over `id` or `group`.

        Args:
            path: The file.
            columns: The names of the data's columns.
        """
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}", code="unreadable_file") from error
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            return cls._from_array_file(str(path), content)
        with suppress(MissingColumnsError):
            read_columns(content, str(path), DELETION_COLUMNS)
            raise DeletionListError(
                f"{path} lists past deletions, which only data.exclude takes", code="past_deletions"
            )
        columns = columns or ColumnNames()
        group_names = [columns.group.casefold(), "group"]
        id_names = [name for name in (columns.id.casefold(), "id") if name not in group_names]
        image_names = list(dict.fromkeys([columns.image.casefold(), *DEFAULT_IMAGE_COLUMNS]))
        header = _find_header(content, str(path), [*id_names, *group_names], [ROW_COLUMN], image_names)
        group_column = next((name for name in group_names if name in header), "")
        column = next(name for name in (*id_names, *group_names, ROW_COLUMN, *image_names) if name in header)
        other_columns = []
        if column == "id":  # a list often uses this name for its own serial numbers
            other_columns = [
                name for name in header if _ID_COLUMN_PATTERN.fullmatch(name) or name in image_names
            ]
            other_columns = [
                name for name in dict.fromkeys([*other_columns, group_column]) if name not in ("", column)
            ]
        elif column == group_column:  # next to a column of samples, it may only record their owner
            other_columns = [name for name in dict.fromkeys(header) if name not in ("", *group_names)]
        lines, pairs = dict[str, int](), {name: list[tuple[str, str]]() for name in other_columns}
        for line, (entry, *values) in read_columns(content, str(path), [column], other_columns):
            lines.setdefault(entry, line)
            for name, value in zip(other_columns, values, strict=True):
                if value:
                    pairs[name].append((entry, value))
        kind: ListKind = "group" if column == group_column else "id"
        return cls(str(path), kind, lines, column, pairs, group_column)

    @classmethod
    def _from_array_file(cls, source: str, content: bytes) -> "SampleList":
        """Reads a `.npy` file, in which numbers are row numbers and text is ids."""
        try:
            values = np.load(io.BytesIO(content), allow_pickle=False)
        except (ValueError, EOFError, SyntaxError, TokenError) as error:
            raise InputError(
                f"cannot read {source} as an array of row numbers: {error}", code="damaged_file"
            ) from error
        is_text = values.dtype.kind in "US"
        if values.dtype.kind == "b" or (not is_text and values.size > 2 and np.isin(values, (0, 1)).all()):
            raise InputError(
                f"{source} is a mask; save its row numbers, numpy.flatnonzero(mask)",
                code="invalid_row_numbers",
            )
        entries = convert_to_text(source, np.atleast_1d(values.squeeze())).tolist()
        if not is_text and (invalid := [entry for entry in entries if not entry.isdecimal()]):
            raise InputError(
                f"{source} holds {invalid[0]}, and row numbers count from 0", code="invalid_row_numbers"
            )
        return cls(source, "id", dict.fromkeys(entries, 0), "id" if is_text else ROW_COLUMN)

    @classmethod
    def read_all(cls, paths: Sequence[Path], columns: ColumnNames | None = None) -> list["SampleList"]:
        """Reads the lists at `paths`, none of which may be empty."""
        lists = [cls.read(path, columns) for path in paths]
        for sample_list in lists:
            sample_list.validate_not_empty()
        return lists

    def validate_not_empty(self) -> None:
        """Raises `InputError` if the list has no entries."""
        if not self.lines:
            raise InputError(
                f"{self.source} lists no samples, so there is nothing to forget", code="empty_forget_set"
            )

    def list_spellings(self, name: str) -> tuple[str, ...]:
        """Returns the accepted forms of `name`: a path may use backslashes and start with `train/`."""
        relative = name.replace("\\", "/").removeprefix("./")
        return (name, relative, relative.removeprefix("train/")) if self.kind == "id" else (name,)

    def resolve_entry(self, entry: str, is_known: Callable[[str], bool]) -> str:
        """Returns the first spelling of `entry` that `is_known` accepts, or else `entry`."""
        return next(filter(is_known, self.list_spellings(entry)), entry)

    def resolve_entries(self, is_known: Callable[[str], bool]) -> list[str]:
        """Returns the distinct results of `resolve_entry` for all entries."""
        return list(dict.fromkeys(self.resolve_entry(entry, is_known) for entry in self.lines))

    def describe_location(self, entry: str) -> str:
        """Returns the file and line of `entry`, for a message."""
        return f"{self.source}:{self.lines[entry]}" if self.lines[entry] else self.source


def _find_header(content: bytes, source: str, names: list[str], *fallbacks: list[str]) -> list[str]:
    try:
        return read_header(content, source, names)
    except MissingColumnsError as error:
        for fallback_names in fallbacks:
            with suppress(MissingColumnsError):
                return read_header(content, source, fallback_names)
        raise MissingColumnsError(
            f"{error}; its header is {format_names(guess_header(content, source))}. If one column holds the "
            f"ids, {suggest_column_option('id')}; the role of groups is `group`",
            code="missing_column",
        ) from error
