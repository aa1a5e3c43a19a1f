"""`unlearn store erase`: deletes the stored copies of some rows, and the models trained on them."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestration.commands.erase.fencing import fence_writers
from orchestration.commands.erase.purge import (
    PurgeResult,
    delete_in_order,
    delete_old_versions,
    delete_tensor_files,
    find_version_logs,
    has_orphaned_data,
    purge_scope,
)
from orchestration.store.data_notes import DataNote, find_other_versions
from orchestration.store.erasure.cache_purge import purge_sources
from orchestration.store.erasure.id_index import IdIndex, list_index_names
from orchestration.store.erasure.id_search import DataVersion, IdSearchResult, search_versions
from orchestration.store.erasure.scope import PurgeScope
from orchestration.store.inventory import StoreInventory
from orchestration.store.records import get_record_kind, to_canonical_json
from orchestration.store.scans import list_scans_of_other_sources
from orchestration.tracking.erasure import validate_tracking
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.errors import InputError, build_unknown_name_error

_COLUMN_ROLES = ("id", "group")
_UNREACHABLE_COPY_MESSAGES = [
    "Copies of these rows under other ids, or in the shards that only other data sets have.",
    "Later runs: a sweep on an unchanged source brings the rows back, unless data.exclude names them.",
]


def erase_rows(
    location: str,
    target: str,
    lists: Sequence[Path],
    columns: Mapping[str, str] | None = None,
    dry_run: bool = False,
    tracking: str | None = None,
) -> dict[str, Any]:
    """Erases the listed samples or groups from every version of a data set, and returns a receipt.

    Args:
        location: The store.
        target: The data set's name, path or URI, or the id of one of its versions.
        lists: CSV files of ids or groups.
        columns: The lists' column for the role `id` or `group`. By default, the data's own names.
        dry_run: Whether to change nothing.
        tracking: An MLflow server or database to clear, in addition to the recorded destinations.
    """
    if not lists:
        raise InputError("give the samples or groups to erase with --ids FILE", code="missing_option")
    inventory = StoreInventory(location)
    validate_tracking(tracking, inventory.store)
    if not inventory.find_notes(target) and not has_orphaned_data(inventory, tracking):
        raise build_unknown_name_error("data set", target, inventory.list_data_names())
    _, _, preliminary_scope = _search_store(inventory, target, lists, columns or {})
    with fence_writers(inventory, dry_run, partial(delete_tensor_files, preliminary_scope)) as (
        inventory,
        result,
    ):
        versions, search_results, scope = _search_store(inventory, target, lists, columns or {})
        _purge_rows(scope, versions, search_results, result, tracking, dry_run)
    entries = [
        entry
        for search_result in search_results
        for entry in _build_receipt_entries(search_result, dry_run, bool(result.failures))
    ]
    document = result.to_document()
    return {
        "store": inventory.store.location,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "searched": [version.id for version in versions],
        "data": sorted({note.id for note in scope.notes}),
        "entries": entries,
        "shards": len(scope.shards),
        "notes": list(
            dict.fromkeys(
                note for search_result in search_results for note in _build_receipt_notes(search_result)
            )
        ),
        **document,
        "complete": document["complete"] and all(entry["status"] != "not_found" for entry in entries),
        "dry_run": dry_run,
    }


def _search_store(
    inventory: StoreInventory, target: str, lists: Sequence[Path], columns: Mapping[str, str]
) -> tuple[list[DataVersion], list[IdSearchResult], PurgeScope]:
    """Returns the versions of `target`, where each list's entries are in them, and what must be deleted."""
    versions = _load_versions(inventory, target)
    selected_version = next((version for version in versions if version.id == target), None)
    column_names = _resolve_columns(inventory, [selected_version] if selected_version else versions, columns)
    search_results = [
        search_versions(deletion_list, versions, selected_version)
        for deletion_list in SampleList.read_all(lists, column_names)
    ]
    for version in versions:
        if restored_shards := _find_restored_shards(inventory, version):
            for search_result in search_results:
                search_result.unsearched.setdefault(version.id, set()).update(restored_shards)
    shards = set[str]().union(*(search_result.shards for search_result in search_results))
    notes = [note for note in inventory.notes.values() if not shards.isdisjoint(note.contents)]
    return versions, search_results, PurgeScope(inventory, shards, notes, deletes_whole_datasets=False)


def _find_restored_shards(inventory: StoreInventory, version: DataVersion) -> set[str]:
    """Returns the erased shards of which the store holds copies or models again, though no index has them.

    A backup or an earlier release, which checks no fence, can have written those.
    """
    erased = [set(index.header.erased_shards) for index in version.indexes]
    stored = set(inventory.shard_digests.values())
    restored = set.intersection(*erased) & stored if erased else set()
    missing_splits = {key for note in version.notes for key in note.splits} - inventory.upstream.keys()
    if inventory.get_summaries(inventory.include_descendants(missing_splits)):
        restored |= version.shards - stored
    return restored


def _purge_rows(
    scope: PurgeScope,
    versions: Sequence[DataVersion],
    search_results: Sequence[IdSearchResult],
    result: PurgeResult,
    tracking: str | None,
    dry_run: bool,
) -> None:
    """Deletes `scope`. Even if it is empty, earlier removals' orphaned blobs and old versions are deleted."""
    inventory, notes = scope.inventory, [note for version in versions for note in version.notes]
    # Scans and cached sources also hold the rows that no sweep has read.
    sources = {note.source for note in (*notes, *scope.notes)}
    blobs = list_scans_of_other_sources(
        inventory.store, {note.source for note in inventory.notes.values()} - sources
    )
    if scope.shards:  # even a run that left the rows out may name them in its log
        blobs |= find_version_logs(inventory, {version.id for version in versions})
    else:
        result.cached_files += purge_sources(notes, dry_run)
    purge_scope(scope, result, tracking, dry_run, blobs)
    if not scope.shards:
        return
    result.not_reached += _UNREACHABLE_COPY_MESSAGES
    result.kept += _describe_retained_exclusions(scope, versions, search_results)
    if checkpoints := scope.shared_checkpoints:
        result.failures.append(
            "Your own checkpoint, which may have been trained on these rows, stays in the store because "
            f"it is used with {', '.join(scope.find_dependent_versions(checkpoints))}. To be rid of it, "
            "remove that data with `unlearn store rm`."
        )
    if not dry_run and not result.failures:  # after a failure, the indexes let the command run again
        with result.record_failure("The hashes of the rows' ids"):
            _delete_from_indexes(scope, search_results, result)
        delete_old_versions(inventory.store, result, dry_run)


def _load_versions(inventory: StoreInventory, target: str) -> list[DataVersion]:
    target_notes = inventory.find_notes(target)
    notes_by_version: dict[str, list[DataNote]] = {}
    for note in (*target_notes, *find_other_versions(target_notes, list(inventory.notes.values()))):
        notes_by_version.setdefault(note.id, []).append(note)
    return [
        DataVersion(version, notes, _load_indexes(inventory, version))
        for version, notes in sorted(notes_by_version.items())
    ]


def _load_indexes(inventory: StoreInventory, version: str) -> list[IdIndex]:
    """Returns a version's indexes, or none at all if any is damaged, since that may be the one needed."""
    indexes = [IdIndex.read(inventory.store, name) for name in list_index_names(inventory.store, version)]
    intact_indexes = [index for index in indexes if index]
    return intact_indexes if len(intact_indexes) == len(indexes) else []


def _resolve_columns(
    inventory: StoreInventory, versions: Sequence[DataVersion], overrides: Mapping[str, str]
) -> ColumnNames:
    """Returns the columns in `overrides`, and for other roles the data's column if all `versions` agree."""
    for role in overrides:
        if role not in _COLUMN_ROLES:
            raise build_unknown_name_error("role", role, _COLUMN_ROLES)
    version_ids = {version.id for version in versions}
    sweeps = [sweep for sweep in inventory.sweeps if version_ids & sweep.data]
    column_configs = [
        variant["data"]["columns"] for sweep in sweeps for variant in sweep.manifest["resolved"]
    ]
    names = {}
    for role in _COLUMN_ROLES:
        candidates = {index.get_column(role) for version in versions for index in version.indexes} - {None}
        candidates = candidates or {columns[role] for columns in column_configs}
        if len(candidates) == 1:
            names[role] = candidates.pop()
    if len(image_columns := {columns.get("image") for columns in column_configs} - {None}) == 1:
        names["image"] = image_columns.pop()
    return ColumnNames.model_validate({**names, **overrides})


def _build_receipt_entries(
    search_result: IdSearchResult, dry_run: bool, has_failures: bool
) -> Iterator[dict[str, Any]]:
    for entry in search_result.listed.lines:
        row_count = search_result.row_counts[entry]
        if not row_count and not search_result.unsearched:
            status = "not_found"
        elif has_failures:
            status = "incomplete"
        elif not row_count:
            status = "unconfirmed"
        else:
            status = "would_erase" if dry_run else "erased"
        yield {"kind": search_result.listed.kind, "name": entry, "status": status, "rows": row_count}


def _build_receipt_notes(search_result: IdSearchResult) -> Iterator[str]:
    source = search_result.listed.source
    if search_result.row_numbers_of:
        yield (
            f"{source} was read as row numbers, from 0, of version "
            f"{' and '.join(search_result.row_numbers_of)}."
        )
    for version, shards in search_result.unsearched.items():
        yield (
            f"No index says where the entries of {source} are in version {version}, "
            f"so all {len(shards):,} shards that could hold them go."
        )


def _describe_retained_exclusions(
    scope: PurgeScope, versions: Sequence[DataVersion], search_results: Sequence[IdSearchResult]
) -> Iterator[str]:
    """Yields a message for each sweep that excluded the rows, and stores their ids as exclusions."""
    version_ids, store = {version.id for version in versions}, scope.inventory.store
    names = {
        name
        for search_result in search_results
        for entry in search_result.listed.lines
        for name in search_result.listed.list_spellings(entry)
    }
    for sweep in scope.other_sweeps:
        if version_ids.isdisjoint(sweep.data):
            continue
        id_lists = b"".join(
            to_canonical_json(store.get(key)) for key in sweep.keys if get_record_kind(key) == "names"
        )
        warnings = " ".join((sweep.directory.read("results.json") or {}).get("warnings", ()))
        if any(to_canonical_json(name) in id_lists or repr(name) in warnings for name in names):
            yield (
                f"Some of the ids, but none of their rows, in what the sweep {sweep.name!r} and its models "
                "in MLflow record as left out."
            )


def _delete_from_indexes(
    scope: PurgeScope, search_results: Sequence[IdSearchResult], result: PurgeResult
) -> None:
    """Deletes the erased rows from the indexes, and the notes of versions that have no shard left."""
    inventory, store = scope.inventory, scope.inventory.store
    retained_shards = {
        shard_digest for key, shard_digest in inventory.shard_digests.items() if key not in scope.keys
    }
    empty_version_ids = {note.id for note in scope.notes if retained_shards.isdisjoint(note.contents)}
    for index in {index for search_result in search_results for index in search_result.rows}:
        row_mask = np.logical_or.reduce(
            [search_result.rows[index] for search_result in search_results if index in search_result.rows]
        )
        if row_mask.any():
            index.drop_rows(row_mask).write(store)
            store.blobs.delete(index.name)
    indexes = [name for version in empty_version_ids for name in list_index_names(store, version)]
    notes = [name for name, note in inventory.notes.items() if note.id in empty_version_ids]
    delete_in_order(store, result, indexes, notes)
