"""Reads named columns of a CSV file, as a spreadsheet saves it."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from unlearn_core.data.class_names import normalise_accents
from unlearn_core.errors import InputError

_SEPARATORS = ",;\t|"
CsvRows = Iterator[tuple[int, list[str]]]
"""Each row of a file, as its line number and its cells."""


class MissingColumnsError(InputError):
    """No row of the file is a header with the required column names."""


def _parse_rows(text: str, separator: str) -> CsvRows:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True
    )
    return ((reader.line_num, [cell.strip() for cell in row]) for row in reader)


class _CsvHeader(NamedTuple):
    line: int
    cells: list[str]
    """In lower case."""
    original_cells: list[str]
    later_lines: CsvRows


def decode_text(content: bytes, source: str) -> str:
    """Returns the text of the file `source`, which must be UTF-8."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text; save it as CSV UTF-8", code="not_utf8") from error


def _find_header(content: bytes, source: str, name_sets: Sequence[Sequence[str]]) -> _CsvHeader:
    """Returns the first row of `content` that, with any separator, holds one of `name_sets` in full."""
    text = decode_text(content, source)
    headers = []
    for separator in _SEPARATORS:
        lines = _parse_rows(text, separator)
        with suppress(csv.Error):
            for line, raw_cells in lines:
                cells = [cell.casefold() for cell in raw_cells]
                if any(all(name.casefold() in cells for name in names) for names in name_sets):
                    headers.append(_CsvHeader(line, cells, raw_cells, lines))
                    break
    if not headers:
        expected = " or ".join(" and ".join(names) for names in name_sets)
        raise MissingColumnsError(f"{source} has no column named {expected}", code="missing_column")
    return min(headers, key=lambda header: header.line)


def guess_header(content: bytes, source: str) -> list[str]:
    """Returns the first of the widest leading rows, for a message about a missing column."""
    text, rows = decode_text(content, source), list[list[str]]()
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            rows += (list(filter(None, cells)) for _, cells in islice(_parse_rows(text, separator), 10))
    return max(rows, key=len, default=[])


def read_header(content: bytes, source: str, names: Sequence[str]) -> list[str]:
    """Returns the first row that holds one of `names`, in lower case. A later such cell is data."""
    return _find_header(content, source, [[name] for name in dict.fromkeys(names)]).cells


def read_columns(content: bytes, source: str, names: Sequence[str], optional: Sequence[str] = ()) -> CsvRows:
    """Yields each row's line and its cells in these columns, skipping empty rows and any above the header.

    Args:
        content: The file's bytes.
        source: The file's name, for messages.
        names: The columns in which every row must have a value.
        optional: Further columns of the header, whose cells follow those and may be empty.
    """
    line, header, _, lines = _find_header(content, source, [names])
    for name in names:
        if header.count(name.casefold()) > 1:
            raise InputError(f"{source}:{line}: two columns are named {name}", code="repeated_column")
    return _select_cells(_iter_padded_rows(lines, source, header), source, header, names, optional)


def read_table(
    content: bytes, source: str, names: Sequence[str]
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Returns the header that holds one of `names` in any letter case, and the rows that follow it."""
    _, _, header, lines = _find_header(content, source, [[name] for name in dict.fromkeys(names)])
    return header, list(_iter_padded_rows(lines, source, header))


def _iter_padded_rows(lines: CsvRows, source: str, header: list[str]) -> CsvRows:
    """Yields the non-empty `lines`, each padded to the length of `header`."""
    line = 1
    try:
        for line, cells in lines:
            if any(cells[len(header) :]):
                raise InputError(
                    f"{source}:{line}: this row has more cells than the header; quote values that hold a "
                    "comma",
                    code="extra_cells",
                )
            if any(cells):
                yield line, cells + [""] * (len(header) - len(cells))
    except csv.Error as error:
        raise InputError(f"{source}: after line {line}: {error}", code="invalid_csv") from error


def _select_cells(
    rows: CsvRows, source: str, header: list[str], names: Sequence[str], optional: Sequence[str]
) -> CsvRows:
    columns = [header.index(name.casefold()) for name in (*names, *optional)]
    for line, cells in rows:
        values = [normalise_accents(cells[column]) for column in columns]
        if "" in values[: len(names)]:
            raise InputError(
                f"{source}:{line}: this row has no {names[values.index('')]}", code="missing_value"
            )
        yield line, values
