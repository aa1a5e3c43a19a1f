"""Deletes this node's cached copies of what a scope covers."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestration.store.backends.node_cache import NodeCache
from orchestration.store.data_notes import DataNote
from orchestration.store.erasure.scope import PurgeScope
from orchestration.store.inventory import StoredSweep
from unlearn_core.temporary_directories import delete_directory, find_abandoned_directories


def find_s3_uris(value: Any) -> Iterator[str]:
    """Yields the S3 URIs anywhere in the JSON `value`."""
    if isinstance(value, str) and value.startswith("s3://"):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_s3_uris(item)


def purge_cache(scope: PurgeScope, dry_run: bool) -> tuple[int, list[str]]:
    """Deletes the cached files that `scope` covers.

    Returns their count, and a message about any files that are retained because their origin is unknown.
    """
    cache, inventory = NodeCache(), scope.inventory
    blobs, on_s3 = inventory.store.blobs, inventory.store.location.startswith("s3://")
    scope_uris, other_uris = (
        _collect_download_uris(scope.notes, scope.sweeps),
        _collect_download_uris(scope.other_notes, scope.other_sweeps),
    )
    # A copy of the source can be of any version, so it is deleted even if other versions are retained.
    sources = {note.source for note in scope.notes}
    uris_to_delete = (scope_uris - other_uris) | (scope_uris & sources)
    retained_entries = inventory.get_summaries(scope.retained_keys)
    retained_files = {
        blobs.get_location(entry.tensors["name"]) for entry in retained_entries if entry.tensors
    }

    def should_delete(uri: str) -> bool:
        if uri.startswith(blobs.get_location("tensors/")):
            return uri not in retained_files
        return _is_under_sources(uri, uris_to_delete)

    origins = cache.list_origins()
    paths_to_delete = [path for path, uri in origins.items() if uri and should_delete(uri)]
    unknown_paths, messages = {path for path, uri in origins.items() if uri is None}, []
    if unknown_paths and (scope_uris or on_s3):
        retained_uris = [*retained_files, *_get_versioned_uris(other_uris - uris_to_delete)]
        paths_to_delete += unknown_paths - {cache.get_path(uri) for uri in retained_uris}
    elif unknown_paths:
        messages.append(
            f"{len(unknown_paths):,} files in {cache.root} whose origin is unknown. They can be deleted."
        )
    return _delete_paths(paths_to_delete, cache.delete_path, dry_run), messages


def purge_temporary_files(store_location: str, dry_run: bool) -> int:
    """Deletes this node's temporary files of `store_location` and of killed commands; returns the count."""
    cache = NodeCache()
    file_count = _delete_paths(cache.find_stale_temporary_paths(store_location), cache.delete_path, dry_run)
    return file_count + _delete_paths(find_abandoned_directories(store_location), delete_directory, dry_run)


def purge_sources(notes: Collection[DataNote], dry_run: bool) -> int:
    """Deletes the cached sources of `notes`, which also contain rows that no sweep has read."""
    cache, sources = NodeCache(), set(find_s3_uris([note.source for note in notes]))
    origins = cache.list_origins()
    paths_to_delete = {path for path, uri in origins.items() if uri and _is_under_sources(uri, sources)}
    if sources and None in origins.values():
        paths_to_delete |= origins.keys() & {cache.get_path(uri) for uri in _get_versioned_uris(sources)}
    return _delete_paths(paths_to_delete, cache.delete_path, dry_run)


def _delete_paths(paths: Collection[Path], delete: Callable[[Path], object], dry_run: bool) -> int:
    """Calls `delete` on each of `paths` unless `dry_run` is set, and returns their count."""
    if not dry_run:
        for path in paths:
            delete(path)
    return len(paths)


def _is_under_sources(versioned_uri: str, sources: Collection[str]) -> bool:
    """Whether `versioned_uri` is one of the files in `sources`, or is under one of its directories."""
    uri = versioned_uri.partition("#etag=")[0]
    return "#etag=" in versioned_uri and any(
        uri == source or uri.startswith(f"{source.rstrip('/')}/") for source in sources
    )


def _collect_download_uris(notes: Collection[DataNote], sweeps: Collection[StoredSweep]) -> set[str]:
    note_uris = [[note.source, *note.downloads] for note in notes]
    return set(find_s3_uris([*note_uris, *(sweep.manifest.get("resolved") for sweep in sweeps)]))


def _get_versioned_uris(uris: Collection[str]) -> Iterator[str]:
    from orchestration.store.backends.s3_data import get_versioned_uri

    for uri in uris:
        with suppress(OSError):  # a directory, or a deleted file
            yield get_versioned_uri(uri, timeout_seconds=0)
