"""Parses one labels file, which is CSV, JSON Lines or a small Parquet file, into cells of text."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from unlearn_core.data.columns import DEFAULT_IMAGE_COLUMNS, ColumnNames, suggest_column_option
from unlearn_core.data.io.csv_reader import MissingColumnsError, decode_text, guess_header, read_table
from unlearn_core.data.sources.tabular.table_columns import find_roles, translate_arrow_errors
from unlearn_core.errors import InputError, build_unknown_name_error, format_names

TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class TextTable:
    """The cells of one file."""

    header: Sequence[str]
    lines: Sequence[int]
    """Each row's line number."""
    rows: Sequence[Sequence[Any]]
    """A cell is text, which is empty if it is missing, or else a nested JSON value."""

    @classmethod
    def from_content(cls, name: str, content: bytes, columns: ColumnNames) -> Self:
        """Parses the file `name`. In CSV, the header is the first row that names the column of images."""
        if name.lower().endswith((".jsonl", ".ndjson")):
            return cls._from_records(_parse_json_lines(name, content))
        if name.lower().endswith(".parquet"):
            import pyarrow.parquet as pq

            with translate_arrow_errors(name):
                return cls._from_records(dict(enumerate(pq.read_table(io.BytesIO(content)).to_pylist(), 1)))
        defaults = () if "image" in columns.model_fields_set else DEFAULT_IMAGE_COLUMNS
        try:
            header, rows = read_table(content, name, [columns.image, *defaults])
        except MissingColumnsError as error:
            problem = build_unknown_name_error("column", columns.image, guess_header(content, name))
            raise InputError(
                f"{name}: {problem}; {suggest_column_option('image')}", code="missing_column"
            ) from error
        return cls(header, [line for line, _ in rows], [cells for _, cells in rows])

    @classmethod
    def _from_records(cls, records: Mapping[int, Mapping[str, Any]]) -> Self:
        header = list(dict.fromkeys(key for record in records.values() for key in record))
        rows = [[_to_cell(record.get(key)) for key in header] for record in records.values()]
        return cls(header, list(records), rows)

    @property
    def names(self) -> list[str]:
        """The distinct column names, in lower case."""
        return [name for name in dict.fromkeys(map(str.casefold, self.header)) if name]

    def read_cells(self, name: str) -> list[str | None]:
        """Returns the column `name`, with None for an empty cell or if the file lacks the column."""
        indices = [index for index, cell in enumerate(self.header) if cell.casefold() == name]
        if len(indices) > 1:
            raise InputError(f"two columns are named {name}", code="repeated_column")
        cells = [row[indices[0]] if indices else "" for row in self.rows]
        for line, cell in zip(self.lines, cells, strict=True):
            if not isinstance(cell, str):
                raise InputError(
                    f"line {line}: {name} must be one value, not {cell!r:.60}", code="invalid_column_type"
                )
        return [cell or None for cell in cells]

    def decode_one_hot(self, excluded: Sequence[str], line_suffix: str) -> tuple[list[str], list[str]] | None:
        """Returns each row's class and the class columns, if most rows have exactly one 1 in those.

        Args:
            excluded: The names of the columns that have a role, in lower case.
            line_suffix: Follows a line number in messages.
        """
        flags_by_index = {}
        for index, name in enumerate(self.header):
            if name and name.casefold() not in excluded:
                flags = [_parse_flag(str(row[index])) for row in self.rows]
                if -1 not in flags:
                    flags_by_index[index] = flags
        if len(flags_by_index) < 2:
            return None
        classes = [self.header[index] for index in flags_by_index]
        matrix = np.array(list(flags_by_index.values()), bool).T
        invalid_rows = np.flatnonzero(matrix.sum(axis=1) != 1)
        if 2 * len(invalid_rows) >= len(matrix):
            return None
        if len(set(classes)) < len(classes):
            raise InputError(
                f"two columns are named {max(classes, key=classes.count)}", code="repeated_column"
            )
        for row in invalid_rows[:1]:
            marked = format_names([classes[index] for index in np.flatnonzero(matrix[row])]) or "no class"
            raise InputError(
                f"line {self.lines[row]}{line_suffix} marks {marked}, but one-hot labels need one 1 in "
                f"each row. If one column holds the labels, {suggest_column_option('label')}",
                code="not_one_hot",
            )
        return [classes[index] for index in matrix.argmax(axis=1)], classes


def find_text_roles(columns: ColumnNames, names: Sequence[str]) -> dict[str, str]:
    """Returns the column for each role that has one among `names`, which are in lower case."""
    candidates = {"image": [name for name in names if name in DEFAULT_IMAGE_COLUMNS]}
    return find_roles(columns, names, "image", candidates)


@lru_cache(maxsize=64)
def _parse_flag(text: str) -> int:
    """Returns 1 or 0 for any spelling of those, and -1 for other `text`. An empty cell is 0."""
    text = {"": "0", "false": "0", "true": "1"}.get(text.casefold(), text.replace(",", "."))
    with suppress(ValueError):
        return {0.0: 0, 1.0: 1}.get(float(text), -1)
    return -1


def _parse_json_lines(name: str, content: bytes) -> dict[int, dict[str, Any]]:
    records = {}
    for line, text in enumerate(io.StringIO(decode_text(content, name), newline=None), 1):
        if not text.strip():
            continue
        try:
            records[line] = json.loads(text, object_pairs_hook=_build_record)
        except ValueError as error:
            raise InputError(
                f"{name}:{line}: this line is not one JSON object: {error}", code="invalid_json"
            ) from error
        if not isinstance(records[line], dict):
            raise InputError(f"{name}:{line}: this line is not one JSON object", code="invalid_json")
    return records


def _build_record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("it repeats a key")
    return record


def _to_cell(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, list | dict):
        return value
    if value is None or value != value:  # pandas writes a missing number as NaN
        return ""
    is_exact_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return str(int(value) if is_exact_integer else value).strip()
