"""Matches the entries of a sample list to a data set's rows, and rejects an ambiguous list."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

import numpy as np

from unlearn_core.data.catalog import Catalog, SampleTable
from unlearn_core.data.ids.near_misses import NearMissIndex
from unlearn_core.data.ids.sample_lists import ROW_COLUMN, ListKind, SampleList
from unlearn_core.errors import InputError, build_unknown_name_error

_MAX_SUGGESTION_CANDIDATES = 5000
_MIN_DISTINCT_FRACTION = 0.9
"""A column in which this fraction of the values is distinct could be the ids."""


@dataclass(frozen=True)
class ListMatch:
    """The entries of a list, divided by whether the data holds them."""

    listed: SampleList
    matched: list[str]
    """In the data's own spelling."""
    missing: list[str]


class SampleNameIndex:
    """The ids and groups by which a list can name the rows of some data.

    Args:
        source: The data's name, for messages.
        train: Its training rows.
        test: Its test rows, if it has any.
        test_ids: The ids by which a list names the test rows, or None if it cannot name them.
        test_folder: For an image folder, the prefix with which a list names a test image.
    """

    def __init__(
        self,
        source: str,
        train: SampleTable,
        test: SampleTable | None,
        test_ids: np.ndarray | None,
        test_folder: str = "",
    ) -> None:
        self.source, self._train, self._test, self._test_ids = source, train, test, test_ids
        self._test_folder = test_folder

    @classmethod
    def from_catalog(cls, source: str, catalog: Catalog) -> "SampleNameIndex":
        return cls(source, catalog.train, catalog.test, catalog.get_test_ids(), catalog.test_directory)

    @property
    def listings(self) -> tuple[SampleTable, SampleTable]:
        """The training rows and the test rows, which may be none."""
        return self._train, self._train.select(np.empty(0, np.int64)) if self._test is None else self._test

    def select_names(self, masks: Sequence[np.ndarray]) -> set[tuple[str, str]]:
        """Returns the kind and the name of each id and group of the training and test rows in `masks`."""
        return {
            (kind, name)
            for kind in get_args(ListKind)
            for column, mask in zip(self._get_columns(kind), masks, strict=True)
            if column is not None
            for name in column[mask].tolist()
        }

    def match_list(self, sample_list: SampleList) -> ListMatch:
        """Looks up each entry of `sample_list`. Raises `InputError` if the list is ambiguous."""
        if sample_list.kind == "group" and self._train.groups is None:
            raise InputError(
                f"{sample_list.source} lists groups, but {self.source} has none", code="no_groups"
            )
        self.validate_unambiguous(sample_list)
        known_names = self.get_names(sample_list.kind)
        missing = [
            entry for entry in sample_list.lines if known_names.isdisjoint(sample_list.list_spellings(entry))
        ]
        return ListMatch(
            sample_list,
            [name for name in sample_list.resolve_entries(known_names.__contains__) if name in known_names],
            missing,
        )

    def get_names(self, kind: ListKind) -> set[str]:
        """Returns all the data's ids or all its groups, as `kind` selects."""
        return self._ids if kind == "id" else self._groups

    def get_masks(self, kind: ListKind, names: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns masks of the training rows and the test rows whose `kind` is one of `names`."""
        requested_names = set(names)
        train, test = self._get_columns(kind)

        def build_mask(column: np.ndarray | None, row_count: int) -> np.ndarray:
            if column is None:
                return np.zeros(row_count, bool)
            return np.fromiter((name in requested_names for name in column.tolist()), bool, row_count)

        return build_mask(train, len(self._train)), build_mask(test, len(self._test or ()))

    def validate_all_matched(self, match: ListMatch) -> None:
        """Raises `InputError` if `match` has a missing entry."""
        self.validate_no_near_misses(match)
        if match.missing:
            sample_list, entry = match.listed, match.missing[0]
            suggestions = _find_adjacent_names(
                sample_list.list_spellings(entry)[-1], self.get_names(sample_list.kind)
            )
            raise InputError(
                f"{sample_list.describe_location(entry)}: "
                f"{build_unknown_name_error(sample_list.kind, entry, suggestions)}",
                code="unknown_entry",
            )

    def validate_no_near_misses(self, match: ListMatch) -> None:
        """Raises `InputError` if a missing entry of `match` resembles a name in the data."""
        if not match.missing:
            return
        sample_list = match.listed
        other_kind: ListKind = "group" if sample_list.kind == "id" else "id"
        # A number is often both an id and a group, so that proves nothing about what was meant.
        are_numbers = all(entry.isdecimal() for entry in match.missing)
        if not (match.matched or are_numbers) and set(match.missing) <= self.get_names(other_kind):
            raise InputError(
                f"{sample_list.source} lists {sample_list.kind}s, but its entries are {other_kind}s of "
                f"{self.source}; name its column {other_kind}",
                code="wrong_list_column",
            )
        near_misses = NearMissIndex(sorted(self.get_names(sample_list.kind)), self._test_folder)
        for entry in match.missing:
            if (nearest_name := near_misses.find_original(entry)) is not None:
                raise InputError(
                    f"{sample_list.describe_location(entry)}: unknown {sample_list.kind} {entry!r}; the "
                    f"nearest is {nearest_name!r}, which differs only as lost zeros, letter case, a number's "
                    "format or a path's start would make it. Write it as the data does, or take it off the "
                    "list if it is another one",
                    code="near_miss",
                )

    def validate_unambiguous(self, sample_list: SampleList) -> None:
        """Raises `InputError` if another column, of `sample_list` or the data, could be meant."""
        if sample_list.kind == "group":
            self._validate_group_members(sample_list)
            return
        if sample_list.column == ROW_COLUMN and not self._train.ids_are_row_numbers:
            raise InputError(
                f"{sample_list.source} lists row numbers, but {self.source} has ids; list those",
                code="row_numbers_for_ids",
            )
        for column, pairs in sample_list.alternative_columns.items():
            if conflict := self._find_conflict(sample_list, column, pairs):
                raise build_ambiguity_error(sample_list, column, conflict)
        if self._train.ids_are_row_numbers and sample_list.column != ROW_COLUMN:
            for column in sorted(self._train.other_columns):
                self._validate_row_numbers(sample_list, column)

    def _validate_group_members(self, sample_list: SampleList) -> None:
        """Rejects a `sample_list` of groups that also names some, but not all, of their samples."""
        if not sample_list.alternative_columns:
            return
        group_by_id = self._get_values_by_id(sample_list.group_column, is_group=True) or {}
        id_list = replace(sample_list, kind="id")
        for column, pairs in sample_list.alternative_columns.items():
            group_id_pairs = [
                (group, id_list.resolve_entry(value, group_by_id.__contains__)) for group, value in pairs
            ]
            members = [name for group, name in group_id_pairs if group_by_id.get(name) == group]
            if 2 * len(members) > len(group_id_pairs):
                groups = {group_by_id[name] for name in members}
                if sum(group in groups for group in group_by_id.values()) > len(set(members)):
                    raise build_ambiguity_error(
                        sample_list, column, "those groups hold more samples than it names"
                    )

    def _find_conflict(
        self, sample_list: SampleList, column: str, pairs: Sequence[tuple[str, str]]
    ) -> str | None:
        """Returns why `column` of `sample_list` conflicts with its ids, or None if it does not."""
        value_by_id = self._get_values_by_id(column, is_group=column == sample_list.group_column)
        if value_by_id is None and is_mostly_known(pairs, self._groups.__contains__):
            value_by_id = self._get_values_by_id(column, is_group=True)
        if value_by_id is None:
            differs = any(entry != value for entry, value in pairs)
            if differs and is_mostly_known(pairs, self._ids.__contains__):
                return f"both hold ids of {self.source}"
            return None
        values = set(value_by_id.values())
        for entry, value in pairs:
            data_value = value_by_id.get(sample_list.resolve_entry(entry, value_by_id.__contains__))
            if data_value is not None and data_value != value:
                return f"in {self.source} the id {entry!r} goes with {data_value!r}, and not with {value!r}"
        if values.issuperset(value for _, value in pairs) and pairs and not self._contains_any(sample_list):
            return f"only {column} matches {self.source}"
        return None

    def _contains_any(self, sample_list: SampleList) -> bool:
        return any(name in self._ids for name in sample_list.resolve_entries(self._ids.__contains__))

    def _validate_row_numbers(self, sample_list: SampleList, column: str) -> None:
        """Rejects a `sample_list` of row numbers that could also be values of the data's `column`."""
        value_by_row_number = self._get_values_by_id(column, is_group=False) or {}
        row_number_by_value = {
            value: number for number, value in value_by_row_number.items() if value is not None
        }
        if not row_number_by_value or len(row_number_by_value) < _MIN_DISTINCT_FRACTION * len(
            value_by_row_number
        ):
            return
        has_id_name = column.casefold().endswith(("id", "ids", "index"))
        looks_like_ids = has_id_name and all(value.isdecimal() for value in row_number_by_value)
        for entry in sample_list.lines:
            is_ambiguous = (
                row_number_by_value[entry] != entry if entry in row_number_by_value else looks_like_ids
            )
            if is_ambiguous:
                raise InputError(
                    f"{sample_list.source} could mean row numbers of {self.source}, which has no column of "
                    f"ids, or values of its column {column!r}. Name that as the id column in the sweep "
                    f"(data.columns: {{id: {column}}}), or head the list `{ROW_COLUMN}` for row numbers",
                    code="ambiguous_list",
                )

    def _get_values_by_id(self, column: str, is_group: bool) -> dict[str, str] | None:
        """Returns each row's value in `column` by id, or None if the data has no such column."""
        value_by_id: dict[str, str] = {}
        for samples, ids in ((self._train, self._train.ids), (self._test, self._test_ids)):
            if samples is None or ids is None:
                continue
            values = samples.groups if is_group else None
            names = [name for name in samples.other_columns if name.casefold() == column.casefold()]
            if values is None and names:
                values = samples.read_other_column(names[0])
            if values is not None:
                value_by_id.update(zip(ids.tolist(), values.tolist(), strict=True))
        return value_by_id or None

    def _get_columns(self, kind: ListKind) -> tuple[np.ndarray | None, np.ndarray | None]:
        if kind == "id":
            return self._train.ids, self._test_ids
        return self._train.groups, None if self._test is None else self._test.groups

    def _collect_names(self, kind: ListKind) -> set[str]:
        return {name for column in self._get_columns(kind) if column is not None for name in column.tolist()}

    @cached_property
    def _ids(self) -> set[str]:
        return self._collect_names("id")

    @cached_property
    def _groups(self) -> set[str]:
        return self._collect_names("group")


def is_mostly_known(pairs: Sequence[tuple[str, str]], is_known: Callable[[str], bool]) -> bool:
    """Whether `is_known` accepts at least half the values of `pairs`. Real lists have a few misses."""
    return bool(pairs) and 2 * sum(is_known(value) for _, value in pairs) >= len(pairs)


def build_ambiguity_error(sample_list: SampleList, other_column: str, conflict: str) -> InputError:
    """Returns the error for a `sample_list` in which `other_column` may be the intended one."""
    return InputError(
        f"{sample_list.source} is ambiguous: it could mean its column {sample_list.column} or its column "
        f"{other_column}, and {conflict}. Keep only the column that names what is to go",
        code="ambiguous_list",
    )


def _find_adjacent_names(name: str, known_names: Collection[str]) -> list[str]:
    """Returns the `known_names` that sort next to `name`: searching a million would take minutes."""
    ordered = sorted({*known_names, name}, key=str.casefold)
    index, radius = ordered.index(name), _MAX_SUGGESTION_CANDIDATES // 2
    return [candidate for candidate in ordered[max(0, index - radius) : index + radius] if candidate != name]
