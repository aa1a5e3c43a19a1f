"""`unlearn store rm`: deletes a data set with everything derived from it, or a sweep's files."""

from pathlib import Path
from typing import Any

from orchestration.commands.erase.fencing import fence_writers
from orchestration.commands.erase.purge import (
    PurgeResult,
    delete_in_order,
    delete_old_versions,
    delete_tensor_files,
    has_orphaned_data,
    purge_scope,
)
from orchestration.store.data_notes import DataNote, find_other_versions
from orchestration.store.erasure.id_index import list_index_names
from orchestration.store.erasure.scope import PurgeScope
from orchestration.store.inventory import StoredSweep, StoreInventory
from orchestration.store.records import get_record_kind
from orchestration.store.scans import list_scans, list_scans_of_other_sources
from orchestration.tracking.destinations import save_latest_destination
from orchestration.tracking.erasure import validate_tracking
from unlearn_core.errors import InputError, build_unknown_name_error


def remove_target(
    location: str, target: str, dry_run: bool = False, tracking: str | None = None
) -> dict[str, Any]:
    """Removes a data set or a sweep, and reports what was deleted, retained and unreachable.

    Args:
        location: The store.
        target: A version's id; a data set's name, path or URI, for every version; or a sweep's name.
        dry_run: Whether to change nothing.
        tracking: An MLflow server or database to clear, in addition to the recorded destinations.
    """
    inventory = StoreInventory(location)
    notes = inventory.find_notes(target)
    version_ids = sorted({note.id for note in notes})
    sweep = next((sweep for sweep in inventory.sweeps if sweep.name == target), None)
    if notes and sweep:
        raise InputError(
            f"{target!r} is both a sweep and a data set; for the data, give its id: {', '.join(version_ids)}",
            code="ambiguous_target",
        )
    validate_tracking(tracking, inventory.store)
    source = target if "://" in target else str(Path(target).expanduser().resolve())
    known_names = [*inventory.list_data_names(), *(sweep.name for sweep in inventory.sweeps)]
    # A run that ends during planning leaves only scans.
    is_known = bool(notes or sweep or list_scans(inventory.store, source))
    if not is_known and not has_orphaned_data(inventory, tracking):
        raise build_unknown_name_error("data set or sweep", target, known_names)

    def free_space() -> None:
        if notes:
            delete_tensor_files(_build_scope(inventory, notes))

    with fence_writers(inventory, dry_run, free_space) as (fenced_inventory, result):
        if sweep:
            _remove_sweep(sweep, result, dry_run)
        else:
            notes = fenced_inventory.find_notes(target)
            _remove_data(_build_scope(fenced_inventory, notes), source, result, tracking, dry_run)
    if not is_known:
        result.failures.append(
            f"The store has no data set or sweep {target!r}, so only what earlier removals left was deleted."
        )
    return {"data": sorted({note.id for note in notes}), **result.to_document(), "dry_run": dry_run}


def _remove_sweep(sweep: StoredSweep, result: PurgeResult, dry_run: bool) -> None:
    store, files, manifest = (
        sweep.directory.store,
        sweep.directory.list_blobs(),
        sweep.directory.get_blob_name("manifest.json"),
    )
    result.sweeps, result.bytes = [sweep.name], sum(files.values())
    result.kept = ["The sweep's data, models and MLflow runs. Remove the data set to remove those."]
    if not dry_run:
        save_latest_destination(sweep.directory)
        delete_in_order(store, result, files.keys() - {manifest}, [manifest])
        store.blobs.prune_directories(["sweeps"])
    delete_old_versions(store, result, dry_run)


def _build_scope(inventory: StoreInventory, notes: list[DataNote]) -> PurgeScope:
    """Returns the scope of `notes`, without the shards that other data shares."""
    other_notes = [note for note in inventory.notes.values() if note not in notes]
    shards = {shard_digest for note in notes for shard_digest in note.contents}
    return PurgeScope(
        inventory,
        shards.difference(*(note.contents for note in other_notes)),
        notes,
        deletes_whole_datasets=bool(notes),
    )


def _remove_data(
    scope: PurgeScope, source: str, result: PurgeResult, tracking: str | None, dry_run: bool
) -> None:
    inventory, store, notes = scope.inventory, scope.inventory.store, scope.notes
    retained_sources = {note.source for note in scope.other_notes} - {
        source,
        *(note.source for note in notes),
    }
    purge_scope(scope, result, tracking, dry_run, list_scans_of_other_sources(store, retained_sources))
    result.kept = _describe_retained(
        scope, {shard_digest for note in notes for shard_digest in note.contents} - set(scope.shards)
    )
    if not dry_run and not result.failures:  # after a failure, the notes let the same command run again
        indexes = [
            name for version in {note.id for note in notes} for name in list_index_names(store, version)
        ]
        delete_in_order(
            store, result, indexes, [name for name, note in inventory.notes.items() if note in notes]
        )
        delete_old_versions(store, result, dry_run)


def _describe_retained(scope: PurgeScope, shared_shards: set[str]) -> list[str]:
    """Returns a message for each item that is retained because other data shares it."""
    inventory, messages = scope.inventory, []
    retained_keys = {
        key
        for key in inventory.include_descendants(inventory.find_shard_records(shared_shards))
        if key in inventory.entries
    }
    retained_keys -= scope.keys
    if shared_shards:
        other_labels = {note.label for note in scope.other_notes if shared_shards & set(note.contents)}
        messages.append(
            f"{len(shared_shards):,} of its shards, and {len(retained_keys):,} records made with them, "
            f"because they are shared with {', '.join(sorted(other_labels))}."
        )
    id_lists = {key for key in retained_keys if get_record_kind(key) == "names"}
    for sweep in scope.other_sweeps:
        if id_lists & sweep.keys and any(
            id_lists & sweep.keys & deleted_sweep.keys for deleted_sweep in scope.sweeps
        ):
            messages.append(f"A list of ids, because it is shared with the sweep {sweep.name!r}.")
    if checkpoints := scope.shared_checkpoints:
        messages.append(
            "Your own checkpoint, because it is shared with "
            f"{', '.join(scope.find_dependent_versions(checkpoints))}."
        )
    if versions := {note.id for note in find_other_versions(list(scope.notes), scope.other_notes)}:
        messages.append(f"Other versions of this data, which were not named: {', '.join(sorted(versions))}.")
    return messages
