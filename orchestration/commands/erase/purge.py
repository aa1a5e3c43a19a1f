"""Deletes what a scope covers from MLflow, this node's cache and the store.

A reference is deleted after the copy that it refers to, so an interrupted purge can be run again.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from orchestration.store import result_cache
from orchestration.store.backends.fence import ERASING, FencedError
from orchestration.store.checkpoints import parse_checkpoint_upstream
from orchestration.store.erasure.cache_purge import purge_cache
from orchestration.store.erasure.scope import PurgeScope
from orchestration.store.inventory import StoredSweep, StoreInventory
from orchestration.store.records import Store, get_record_kind, get_record_name, hash_json, parse_record_name
from orchestration.store.sweeps import find_logs_of_other_versions
from orchestration.tracking.destinations import save_latest_destination
from orchestration.tracking.erasure import MlflowEraser, group_mlmodel_first

_TENSOR_FILE_PATTERN = re.compile(r"tensors/(.+)-[0-9a-f]{16}\.safetensors")


@dataclass
class PurgeResult:
    """What a purge deleted, or in a dry run would delete."""

    sweeps: list[str] = field(default_factory=list)
    records: int = 0
    bytes: int = 0
    mlflow_runs: int = 0
    cached_files: int = 0
    unfinished_uploads: int = 0
    old_versions: int = 0
    """The number of noncurrent objects in a versioned bucket."""
    kept: list[str] = field(default_factory=list)
    """A message for each item that is intentionally retained."""
    not_reached: list[str] = field(default_factory=list)
    """A message for each location that this command cannot clear."""
    failures: list[str] = field(default_factory=list)
    """A message for each location that it failed to clear, so that it must be run again."""

    @contextmanager
    def record_failure(self, subject: str, remedy: str = "Fix that.") -> Iterator[None]:
        """Adds an `OSError` of the block to `failures`, so that all else is still deleted."""
        try:
            yield
        except FencedError:
            raise
        except OSError as error:
            self.failures.append(f"{subject}: {error}. {remedy} Then run this again.")

    def to_document(self) -> dict[str, Any]:
        fields = dict(vars(self))
        failures = list(dict.fromkeys(fields.pop("failures")))
        return {**fields, "not_reached": [*failures, *self.not_reached], "complete": not failures}


def delete_in_order(store: Store, result: PurgeResult, *groups: Collection[str]) -> bool:
    """Deletes the blob `groups` in order, stops at the first failure, and returns whether all succeeded."""
    with result.record_failure("Files of the store"):
        for names in filter(None, groups):
            store.fence.check()
            store.blobs.delete_many(names)
        return True
    return False


def delete_old_versions(store: Store, result: PurgeResult, dry_run: bool) -> None:
    """Deletes a versioned bucket's noncurrent versions of all blobs of `store`, for any data."""
    remedy = (
        "Allow s3:GetBucketVersioning, s3:ListBucketVersions and s3:DeleteObjectVersion, and lift any "
        "object lock or MFA delete."
    )
    with result.record_failure("The bucket's old versions", remedy):
        result.old_versions += store.blobs.delete_old_versions(dry_run)


def delete_tensor_files(scope: PurgeScope) -> None:
    """Frees disk space. The records are retained, so `scope` can be computed again."""
    scope.inventory.store.blobs.delete_many(_list_tensor_files(scope))


def purge_scope(
    scope: PurgeScope,
    result: PurgeResult,
    tracking: str | None,
    dry_run: bool,
    extra_blobs: Mapping[str, int] | None = None,
) -> None:
    """Deletes everything in `scope`, except the data's notes and indexes, which reference the rest.

    Steps that need no free space come first, so that on a full disk they free space for the others.

    Args:
        scope: The data, records and sweeps to delete.
        result: Receives the result.
        tracking: An MLflow server or database to clear, in addition to the recorded destinations.
        dry_run: Whether to change nothing.
        extra_blobs: The name and size of anything else to delete from the store.
    """
    inventory, store = scope.inventory, scope.inventory.store
    mlflow_eraser = MlflowEraser(scope, tracking, dry_run)
    result.sweeps, result.records = (
        [sweep.name for sweep in scope.sweeps],
        len(inventory.get_summaries(scope.keys)),
    )
    files = {**(extra_blobs or {}), **_list_tensor_files(scope), **dict(_find_orphaned_blobs(scope))}
    files.update(find_version_logs(inventory, {note.id for note in scope.notes}))
    for sweep in scope.other_sweeps:
        files.update(_find_stale_files(sweep))
    records = [dict(_list_records(inventory, keys)) for keys in inventory.group_downstream_first(scope.keys)]
    sweep_files = {
        name: size for sweep in scope.sweeps for name, size in sweep.directory.list_blobs().items()
    }
    manifests = [sweep.directory.get_blob_name("manifest.json") for sweep in scope.sweeps]
    can_delete_manifests = False
    with result.record_failure("This node's cache"):
        cached_count, cache_messages = purge_cache(scope, dry_run)
        result.cached_files += cached_count
        result.not_reached += cache_messages
    if not dry_run:
        delete_in_order(store, result, files)
        are_records_deleted = delete_in_order(store, result, *records)
        with result.record_failure("The sweeps' results"):
            for sweep in scope.sweeps:
                save_latest_destination(sweep.directory)
            are_results_deleted = delete_in_order(store, result, sweep_files.keys() - manifests)
            can_delete_manifests = are_records_deleted and are_results_deleted
    mlflow_eraser.erase_runs()
    result.mlflow_runs = mlflow_eraser.run_count
    result.failures += mlflow_eraser.failures
    result.not_reached = [
        *_describe_unreachable_copies(scope),
        *mlflow_eraser.not_reached,
        *result.not_reached,
    ]
    sizes = {
        name: size
        for group in (files, *records, sweep_files, mlflow_eraser.artifacts)
        for name, size in group.items()
    }
    result.bytes = sum(sizes.values())
    if not dry_run:
        delete_in_order(store, result, *group_mlmodel_first(mlflow_eraser.artifacts))
        if can_delete_manifests:
            delete_in_order(store, result, manifests, mlflow_eraser.cleared_destinations)
        store.blobs.prune_directories(["sweeps", "mlflow/artifacts"])
    delete_old_versions(store, result, dry_run)


def has_orphaned_data(inventory: StoreInventory, tracking: str | None) -> bool:
    """Whether an earlier removal was interrupted, or has left copies that belong to no data of the store."""
    scope, result = PurgeScope(inventory, (), (), deletes_whole_datasets=False), PurgeResult()
    purge_scope(scope, result, tracking, dry_run=True)
    was_interrupted = inventory.store.fence.pin_generation() == ERASING
    return bool(
        was_interrupted or result.mlflow_runs or result.old_versions or any(_find_orphaned_blobs(scope))
    )


def find_version_logs(inventory: StoreInventory, version_ids: set[str]) -> dict[str, int]:
    """Returns the size of each log of any sweep that may quote `version_ids`, by blob name.

    That includes a log whose data has no note in the store, since nothing else would ever delete it.
    """
    other_version_ids = {note.id for note in inventory.notes.values()} - version_ids
    return {
        name: size
        for sweep in inventory.sweeps
        for name, size in find_logs_of_other_versions(sweep.directory, other_version_ids)
    }


def _list_tensor_files(scope: PurgeScope) -> dict[str, int]:
    entries = scope.inventory.get_summaries(scope.keys)
    return {entry.tensors["name"]: entry.tensors["bytes"] for entry in entries if entry.tensors}


def _list_records(inventory: StoreInventory, keys: Iterable[str]) -> Iterator[tuple[str, int]]:
    for key in keys:
        if entry := inventory.entries.get(key):
            yield get_record_name(key), entry.record_bytes
        elif key in inventory.unreadable:
            yield get_record_name(key), 0
        if (name := get_record_name(key, "damaged")) in inventory.damaged:
            yield name, inventory.damaged[name]


def _find_orphaned_blobs(scope: PurgeScope) -> Iterator[tuple[str, int]]:
    """Yields the blobs that no intact record references, unless they are known to be of retained data."""
    inventory, blobs = scope.inventory, scope.inventory.store.blobs
    referenced_files = {entry.tensors["name"] for entry in inventory.entries.values() if entry.tensors}
    for name, size in inventory.files.items():
        if name not in referenced_files and not _is_retained_tensor_file(scope, name):
            yield name, size
    # Shards are hashed before their unreadable images are left out, and no note names them in that form.
    known_shards = {shard_digest for note in inventory.notes.values() for shard_digest in note.contents}
    for key, entry in inventory.entries.items():
        if get_record_kind(key) == "digest" and inventory.shard_digests.get(key) not in known_shards:
            yield get_record_name(key), entry.record_bytes
    unreadable = {get_record_name(key): 0 for key in inventory.unreadable}
    for name, size in (unreadable | inventory.damaged).items():
        key = parse_record_name(name)
        if key not in scope.keys and key not in scope.retained_keys:
            yield name, size
    for name, size in blobs.list_sizes("checkpoints"):
        key = name.removeprefix("checkpoints/")
        upstream = parse_checkpoint_upstream(blobs.read(name) or b"")
        if key not in scope.retained_keys and not (upstream and scope.retained_keys.issuperset(upstream)):
            yield name, size


def _is_retained_tensor_file(scope: PurgeScope, name: str) -> bool:
    match = _TENSOR_FILE_PATTERN.fullmatch(name)
    return match is not None and match[1] in scope.retained_keys


def _find_stale_files(sweep: StoredSweep) -> Iterator[tuple[str, int]]:
    """Yields the layouts, report and cached results that a retained `sweep` may have from earlier data.

    `unlearn report` regenerates the first two, and a run regenerates the cache.
    """
    directory = sweep.directory
    current_layouts = {
        f"umap/{hash_json(point_sets)[:32]}.json"
        for point_sets in _iterate_point_sets(directory.read("details.json") or {})
    }
    results = directory.read("results.json") or {}
    has_report = results.get("complete") or "stopped" in results
    for name, size in directory.list_blobs().items():
        file = name.removeprefix(directory.get_blob_name(""))
        is_old_layout = file.startswith("umap/") and file not in current_layouts
        if (
            is_old_layout
            or file.startswith(f"{result_cache.RESULT_CACHE_DIRECTORY}/")
            or (file == "report.html" and not has_report)
        ):
            yield name, size


def _iterate_point_sets(details: dict[str, Any]) -> Iterable[list[Any]]:
    """Yields the pairs of samples, before and after a method, that a report can lay out."""
    for table in details.get("tables", ()):
        samples = [cell["views"]["features"] for cell in table["cells"] if cell["views"].get("features")]
        yield from ([samples[0]["points"], after["points"]] for after in samples[1:])


def _describe_unreachable_copies(scope: PurgeScope) -> list[str]:
    sources = ", ".join(sorted({note.source for note in scope.notes}))
    return [
        f"The source itself{sources and f' ({sources})'}, and your own lists and checkpoint files.",
        "Exported model folders and reports, and backups and replicas of the store.",
        "Other nodes' caches: delete UNLEARN_CACHE_DIR on each machine that read this data from S3.",
    ]
