"""Maps column roles to column names, and converts a column's values to text."""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unlearn_core.data.class_names import normalise_accents
from unlearn_core.errors import InputError
from unlearn_core.options import Options

DEFAULT_IMAGE_COLUMNS = (
    "image",
    "image_path",
    "img",
    "img_path",
    "path",
    "file",
    "file_name",
    "filename",
    "file_path",
    "filepath",
)
"""By default, the column of paths is the only column with one of these names."""

_INTEGER_PATTERN = re.compile(r"(0|-?[1-9]\d{0,17})(?:[.,]0+)?")
_MISSING_VALUE_PATTERN = re.compile(r"#.*|n/?a|nan|<na>|null|none|[-?.]", re.IGNORECASE)


class ColumnNames(Options):
    """The name of the column or array for each role. Matching is case-insensitive."""

    vector: str = "vector"
    image: str = "image"
    label: str = "label"
    id: str = "id"
    group: str = "group"
    split: str = "split"
    _remembered: frozenset[str] = frozenset()

    @classmethod
    def from_overrides(cls, optional: Mapping[str, Any], required: Mapping[str, Any]) -> "ColumnNames":
        """Returns names of which those in `required` must exist, and those in `optional` may."""
        columns = cls.model_construct(set(required), **{**optional, **required})
        columns._remembered = frozenset(optional)
        return columns

    def is_explicit(self, role: str) -> bool:
        """Whether the name for `role` was set explicitly, and so overrides a format's default."""
        return role in self.model_fields_set or role in self._remembered


def suggest_column_option(role: str) -> str:
    """Returns the end of a message about a missing column, which names the options that map `role`."""
    return f"name it with --column {role}=NAME, or in a sweep with data.columns.{role}"


def parse_labels(texts: Sequence[str | None]) -> Sequence[str | int | None]:
    """Returns `texts` as integers if all are integers, and otherwise unchanged.

    Among integers, a marker such as `NA` is a missing label. A table with missing values often stores 3
    as 3.0.
    """
    numbers: dict[str | None, int | None] = {None: None}
    for text in set(filter(None, texts)):
        if match := _INTEGER_PATTERN.fullmatch(text):
            numbers[text] = int(match[1])
        elif _MISSING_VALUE_PATTERN.fullmatch(text):
            numbers[text] = None
        else:
            return texts
    return [numbers[text] for text in texts] if set(numbers.values()) != {None} else texts


def convert_to_text(
    name: str, values: np.ndarray, row_count: int | None = None, unique: bool = False
) -> np.ndarray:
    """Converts a column to text, reading 3.0 as 3.

    Args:
        name: The column's name, for messages.
        values: One value for each row.
        row_count: The required number of rows, if any.
        unique: Whether a repeated value is an error.
    """
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or (row_count is not None and len(values) != row_count):
        raise InputError(
            f"{name} has shape {values.shape}; it must hold one value for each row", code="invalid_shape"
        )
    if values.dtype.kind == "f":
        values = _convert_to_integers(name, values)
    raw_values = values.tolist()
    distinct = set(raw_values)  # a million labels are a thousand strings
    format_value = _select_formatter(distinct)
    text_by_value = {value: normalise_accents(format_value(value)) for value in distinct}
    row_texts = [text_by_value[value] for value in raw_values]
    if unique and len(set(text_by_value.values())) < len(row_texts):
        ((repeated, count),) = Counter(row_texts).most_common(1)
        raise InputError(f"{name} holds {repeated!r} {count} times", code="repeated_id")
    return np.array(row_texts, dtype=object)


def _convert_to_integers(name: str, values: np.ndarray) -> np.ndarray:
    """Casts `values` to int64. Rejects fractions, and floats large enough to have been rounded."""
    max_exact_integer = 2 ** (np.finfo(values.dtype).nmant + 1)
    invalid_rows = np.flatnonzero(~(np.abs(values) <= max_exact_integer) | (values != np.floor(values)))
    if len(invalid_rows):
        raise InputError(
            f"{name} must hold whole numbers or text, but row {invalid_rows[0]} is {values[invalid_rows[0]]}",
            code="invalid_column_type",
        )
    return values.astype(np.int64)


def _select_formatter(values: set[Any]) -> Callable[[Any], str]:
    """Returns one formatter for all `values`. Unprintable bytes become a UUID or hexadecimal."""
    if not values or not all(isinstance(value, bytes) for value in values):
        return str
    if all(value.decode(errors="surrogateescape").isprintable() for value in values):
        return bytes.decode
    if all(len(value) == 16 for value in values):
        return lambda value: str(uuid.UUID(bytes=value))
    return bytes.hex
