"""Finds the shards that hold a list's samples or groups, in every version of a data set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from orchestration.store.data_notes import DataNote
from orchestration.store.erasure.id_index import IdIndex
from unlearn_core.checksums import compute_file_digest
from unlearn_core.data.ids.matching import build_ambiguity_error
from unlearn_core.data.ids.sample_lists import ROW_COLUMN, SampleList
from unlearn_core.errors import InputError


@dataclass(frozen=True)
class DataVersion:
    """One version of a data set, with its indexes. It has none if no sweep has indexed it."""

    id: str
    notes: list[DataNote]
    indexes: list[IdIndex]

    @property
    def shards(self) -> set[str]:
        return set(self.notes[0].contents)


@dataclass
class IdSearchResult:
    """The locations of one deletion list's entries in the store."""

    listed: SampleList
    row_numbers_of: list[str] = field(default_factory=list)
    """The versions in which the entries were interpreted as row numbers. All were read from one file."""
    row_counts: Counter[str] = field(default_factory=Counter)
    """For each entry, its maximum row count in any one version."""
    rows: dict[IdIndex, np.ndarray] = field(default_factory=dict)
    """A mask of the listed rows in each index."""
    unsearched: dict[str, set[str]] = field(default_factory=dict)
    """The shards that no index covers, by version. They may contain any entry."""

    @property
    def shards(self) -> set[str]:
        matched_shards = [index.get_shard_digests(row_mask) for index, row_mask in self.rows.items()]
        return set[str]().union(*matched_shards, *self.unsearched.values())


def search_versions(
    deletion_list: SampleList, versions: Sequence[DataVersion], selected_version: DataVersion | None
) -> IdSearchResult:
    """Looks up `deletion_list` in `versions`, and raises `InputError` if it is ambiguous.

    `selected_version` is the version that the user named by its id, if any.
    """
    result = IdSearchResult(deletion_list)
    column = _resolve_column(deletion_list, versions, selected_version)
    indexes = [
        index
        for version in versions
        for index in version.indexes
        if index.get_column(deletion_list.kind) == column
    ]
    if deletion_list.kind == "id" and column is None and indexes:
        fingerprint = _resolve_row_number_source(deletion_list, versions, selected_version)
        indexes = [index for index in indexes if index.header.row_numbers_of == fingerprint]
        result.row_numbers_of = [
            version.id for version in versions if not set(indexes).isdisjoint(version.indexes)
        ]
    if deletion_list.kind == "id":
        _validate_unambiguous(deletion_list, indexes)
    for index in indexes:
        _search_index(result, index)
    searched_shards = {shard_digest for index in indexes for shard_digest in index.header.contents}
    result.unsearched = {
        version.id: version.shards - searched_shards
        for version in versions
        if version.shards - searched_shards
    }
    return result


def _search_index(result: IdSearchResult, index: IdIndex) -> None:
    deletion_list = result.listed
    names = _resolve_entries(deletion_list, index)
    result.rows[index] = row_mask = index.match_rows(deletion_list.kind, names.values())
    counts = Counter(index.get_hashes(deletion_list.kind)[row_mask].tolist())
    for entry, name_hash in zip(names, index.hash_names(names.values()).tolist(), strict=True):
        result.row_counts[entry] = max(result.row_counts[entry], counts[name_hash])


def _resolve_entries(deletion_list: SampleList, index: IdIndex) -> dict[str, str]:
    """Maps each entry of `deletion_list` to the variant of it that `index` contains."""
    candidates = list({name for entry in deletion_list.lines for name in deletion_list.list_spellings(entry)})
    indexed_names = {
        name
        for name, is_indexed in zip(
            candidates, index.match_names(deletion_list.kind, candidates), strict=True
        )
        if is_indexed
    }
    return {
        entry: deletion_list.resolve_entry(entry, indexed_names.__contains__) for entry in deletion_list.lines
    }


def _resolve_column(
    deletion_list: SampleList, versions: Sequence[DataVersion], selected_version: DataVersion | None
) -> str | None:
    """Returns the data's column that the entries are values of, or None for row numbers or no index."""
    candidates = [selected_version] if selected_version and selected_version.indexes else versions
    columns = {index.get_column(deletion_list.kind) for version in candidates for index in version.indexes}
    if deletion_list.kind == "group":
        if columns == {None} and all(version.indexes for version in versions):
            raise InputError(
                f"{deletion_list.source} lists groups, but the stored data has none", code="no_groups"
            )
        columns.discard(None)
        columns = columns or {deletion_list.column}
    if deletion_list.column == ROW_COLUMN:
        if columns and None not in columns:
            raise InputError(
                f"{deletion_list.source} lists row numbers, but the stored data has ids; list those",
                code="row_numbers_for_ids",
            )
        return None
    if len(columns) > 1 and (deletion_list.column == "id" or deletion_list.column not in columns):
        alternatives = " or ".join(
            sorted(f"the column {column}" if column else "row numbers" for column in columns)
        )
        raise InputError(
            f"{deletion_list.source} is ambiguous: in the stored versions, {deletion_list.kind}s are "
            f"{alternatives}. Name the version that it is about by its id, from `unlearn store ls`",
            code="ambiguous_version",
        )
    return deletion_list.column if len(columns) > 1 else next(iter(columns), None)


def _resolve_row_number_source(
    deletion_list: SampleList, versions: Sequence[DataVersion], selected_version: DataVersion | None
) -> str | None:
    """Returns the fingerprint of the file that the row numbers refer to, or None if it has no index."""
    candidates = [selected_version] if selected_version else versions
    fingerprints = {index.header.row_numbers_of for version in candidates for index in version.indexes} - {
        None
    }
    sources = sorted({note.source for version in candidates for note in version.notes})
    ids = ", ".join(version.id for version in versions)
    remedy = f"In place of the source, give the id of the version that the numbers refer to: {ids}"
    if selected_version and len(fingerprints) < 2:
        return next(iter(fingerprints), None)
    if selected_version:
        reason, remedy = "its rows have been in several orders", "Remove it whole with `unlearn store rm`"
    elif len(fingerprints) > 1 or not all(version.indexes for version in versions):
        reason = "the store holds several versions of it"
    elif fingerprints != set(map(_compute_current_fingerprint, sources)) - {None}:
        reason = "it may have changed since it was read"
    else:
        return fingerprints.pop()
    raise InputError(
        f"{sources[0]} has no ids, so {deletion_list.source} lists row numbers, and {reason}. {remedy}",
        code="ambiguous_version",
    )


def _compute_current_fingerprint(source: str) -> str | None:
    """Returns the current fingerprint of `source`, a named data set or a local file."""
    if "/" not in source:
        return source
    return compute_file_digest(Path(source)) if Path(source).is_file() else None


def _validate_unambiguous(deletion_list: SampleList, indexes: Sequence[IdIndex]) -> None:
    for index in indexes:
        header = index.header
        if header.id_column is None and header.other_columns and deletion_list.column != ROW_COLUMN:
            raise InputError(
                f"{deletion_list.source} could mean row numbers of data that was read without ids, or values "
                f"of its columns {', '.join(header.other_columns)}. Head the list `{ROW_COLUMN}` for row "
                "numbers, or remove the whole data set with `unlearn store rm`",
                code="ambiguous_list",
            )
        for other_column, pairs in deletion_list.alternative_columns.items():
            if pairs and (problem := _find_column_conflict(deletion_list, other_column, pairs, index)):
                raise build_ambiguity_error(deletion_list, other_column, problem)


def _find_column_conflict(
    deletion_list: SampleList, other_column: str, pairs: Sequence[tuple[str, str]], index: IdIndex
) -> str | None:
    """Returns why `other_column` makes the ids of `deletion_list` ambiguous, or None if it does not."""
    names = _resolve_entries(deletion_list, index)
    ids, values = [names[entry] for entry, _ in pairs], [value for _, value in pairs]
    if other_column in index.header.other_columns:
        return "the store cannot check one against the other"
    if other_column != deletion_list.group_column or index.header.group_column is None:
        both_are_ids = ids != values and index.match_names("id", values).all()
        return "both hold ids of the stored data" if both_are_ids else None
    row_mask = index.match_rows("id", ids)
    group_by_id = dict(zip(index.ids[row_mask].tolist(), index.groups[row_mask].tolist(), strict=True))
    id_hashes, group_hashes = index.hash_names(ids).tolist(), index.hash_names(values).tolist()
    for name, value, id_hash, group_hash in zip(ids, values, id_hashes, group_hashes, strict=True):
        if group_by_id.get(id_hash, group_hash) != group_hash:
            return f"in the stored data the id {name!r} does not go with {value!r}"
    if not group_by_id and index.match_names("group", values).all():
        return f"only {other_column} matches the stored data"
    return None
