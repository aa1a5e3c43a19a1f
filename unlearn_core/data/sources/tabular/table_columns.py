"""Finds the column that plays each role in a table, and reads columns as text."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from unlearn_core.data.catalog import LazyColumn
from unlearn_core.data.columns import ColumnNames, convert_to_text, suggest_column_option
from unlearn_core.errors import InputError, build_unknown_name_error


def find_roles(
    columns: ColumnNames,
    names: Sequence[str],
    content_role: str,
    candidates_by_role: Mapping[str, Sequence[str]],
) -> dict[str, str]:
    """Returns the column for each role that has one.

    Args:
        columns: The names that the user set, and the defaults.
        names: The table's columns.
        content_role: The role that the table must have: `vector` or `image`.
        candidates_by_role: Fallback columns. One is used if it is the only one and no name matches.
    """
    roles, unused_role = {}, "image" if content_role == "vector" else "vector"
    for role, expected_name in columns:
        matches = [name for name in names if name.casefold() == expected_name.casefold()]
        if len(matches) > 1 and expected_name not in matches:
            raise InputError(
                f"{expected_name!r} could mean the column {' or '.join(map(repr, matches))}",
                code="ambiguous_column",
            )
        if matches and role != unused_role:
            roles[role] = expected_name if expected_name in matches else matches[0]
    for role, candidates in candidates_by_role.items():
        unassigned = [name for name in candidates if name not in roles.values()]
        if role not in roles and role not in columns.model_fields_set and len(unassigned) == 1:
            roles[role] = unassigned[0]
    for role in (content_role, *sorted(columns.model_fields_set - {unused_role})):
        if role not in roles:
            raise InputError(
                f"{build_unknown_name_error('column', getattr(columns, role), names)}; "
                f"{suggest_column_option(role)}",
                code="missing_column",
            )
    return roles


@dataclass(frozen=True, eq=False)
class TableColumns:
    """The columns of a table, which are read lazily."""

    names: Sequence[str]
    roles: Mapping[str, str]
    """The column for each role that has one."""
    rows: int
    read_column: Callable[[str], Any]
    """Returns a column as a chunked array of pyarrow."""
    describe_row: Callable[[int], str] = "row {}".format
    """Returns a row's location, for a message."""

    def read_texts(self, role: str) -> np.ndarray | None:
        """Returns each row's value for `role`, or None if no column has it. Every row needs a value."""
        if role not in self.roles:
            return None
        name = self.roles[role]
        values, is_present = self._read_values(name)
        if not is_present.all():
            raise InputError(
                f"{self.describe_row(np.flatnonzero(~is_present)[0])} has no {name}", code="missing_value"
            )
        return convert_to_text(name, values, self.rows, unique=role == "id")

    def read_labels(self) -> tuple[np.ndarray | None, bool]:
        """Returns each row's label or None, and whether they were numbers."""
        if "label" not in self.roles:
            return None, False
        values, is_present = self._read_values(self.roles["label"])
        return self._to_nullable_text(self.roles["label"], values, is_present), values.dtype.kind in "fiu"

    def get_other_columns(self, excluded: Collection[str] = ()) -> dict[str, LazyColumn]:
        """Returns the columns that have no role, except `excluded`."""
        unused = [name for name in self.names if name not in (*self.roles.values(), *excluded)]
        return {name: cache(partial(self._read_other_column, name)) for name in unused}

    def _read_other_column(self, name: str) -> np.ndarray | None:
        try:
            with translate_arrow_errors():
                return self._to_nullable_text(name, *self._read_values(name))
        except InputError:
            return None

    def _to_nullable_text(self, name: str, values: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        texts = np.full(self.rows, None)
        texts[is_present] = convert_to_text(name, values)
        return texts

    def _read_values(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the non-null values of the column `name`, and a mask of the rows that have one."""
        import pyarrow as pa
        import pyarrow.compute as pc

        column = self.read_column(name)
        if (
            is_list_type(column.type)
            and pc.all(pc.equal(pc.list_value_length(column), 1), skip_nulls=False).as_py()
        ):
            column = pc.list_flatten(column)
        if pa.types.is_nested(column.type):
            raise InputError(
                f"{name} must hold one value in each row, not {column.type}", code="invalid_column_type"
            )
        if len(column) != self.rows:
            raise InputError(
                f"{name} has {len(column):,} of its {self.rows:,} rows, so the file is damaged",
                code="damaged_file",
            )
        if column.type in (pa.string_view(), pa.binary_view()):  # which pyarrow cannot filter
            column = column.cast(pa.large_string() if column.type == pa.string_view() else pa.large_binary())
        is_present = ~pc.is_null(column, nan_is_null=True).to_numpy()
        column = column.filter(is_present)
        if isinstance(column.type, pa.BaseExtensionType):  # such as UUID
            return np.array(column.to_pylist(), dtype=object), is_present
        return column.to_numpy(), is_present


def is_list_type(data_type: Any) -> bool:
    """Whether the pyarrow `data_type` is any kind of list."""
    return hasattr(data_type, "value_field")


def concatenate_columns(name: str, parts: Sequence[Any]) -> Any:
    """Concatenates the chunked arrays `parts` of the column `name`, whose types may differ in width."""
    import pyarrow as pa

    tables = [pa.table({name: part}) for part in parts]
    try:
        return pa.concat_tables(tables, promote_options="permissive").column(0)
    except pa.ArrowException as error:
        type_names = " and ".join(sorted({str(part.type) for part in parts}))
        raise InputError(
            f"{name} has different types in its files: {type_names}", code="part_mismatch"
        ) from error


@contextmanager
def translate_arrow_errors(name: str = "it") -> Iterator[None]:
    """Converts pyarrow's failure to read the file `name` to `InputError`."""
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, StopIteration) as error:
        raise InputError(
            f"cannot read {name}, so it may be damaged: {error!s:.200}", code="damaged_file"
        ) from error
