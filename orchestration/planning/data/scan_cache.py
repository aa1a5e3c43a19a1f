"""Scans each tar shard and Parquet part once, on a worker, and caches the result in the store."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from orchestration.planning.data.parallel import ParallelMap, map_with_progress
from orchestration.store.records import Store
from orchestration.store.scans import (
    FEATURES_SUFFIX,
    delete_other_versions,
    delete_scans_of_files,
    get_features_name,
    get_scan_name,
    read_scan,
    write_scan,
)
from unlearn_core.data.catalog import Shard
from unlearn_core.data.io.containers import Container, ContainerImages
from unlearn_core.data.io.filesystem import FileSystem
from unlearn_core.errors import InputError
from unlearn_core.models.architecture import Architecture

if TYPE_CHECKING:
    import pyarrow as pa


_MAX_SEPARATELY_SCANNED_FILES = 8
"""For no more files than this, starting the workers once more takes longer than reading the files again."""


@dataclass(eq=False)
class UnscannedFiles(Exception):
    """Interrupts planning, so that these files are scanned in the pass that extracts their features."""

    source: str
    container: Container
    filesystem: FileSystem
    scan_names: dict[str, str]
    """The blob for the scan of each file."""


class ScanCache:
    """The scans that one plan needs.

    Args:
        store: Each new scan is written to it immediately, so that a killed run loses few.
        parallel_map: Runs the missing scans.
        dry_run: Whether to write nothing, and to skip the images of files that have no stored scan.
    """

    def __init__(self, store: Store, parallel_map: ParallelMap, dry_run: bool) -> None:
        self._store, self._parallel_map, self._dry_run = store, parallel_map, dry_run
        self.unhashed_sources: set[str] = set()
        """The sources whose digests are placeholders, which match no stored result."""
        self.deferred_sources: set[str] = set()
        """The sources whose many new files raise `UnscannedFiles`, once, and are not scanned here."""
        self._scan_names: dict[tuple[str, str], str] = {}
        """By root and file name."""
        self._features_names: set[str] = set()

    def scan_files(
        self, source: str, container: Container, file_system: FileSystem, file_names: Sequence[str]
    ) -> "list[pa.Table]":
        """Implements `Scanner` once `source`, the data's path or URI, is bound."""
        stamps = [file_system.get_change_token(name) for name in file_names]
        blob_names = [
            get_scan_name(source, *name_and_stamp, container.stored_name)
            for name_and_stamp in zip(file_names, stamps, strict=True)
        ]
        with ThreadPoolExecutor(self._store.blobs.readers) as pool:
            scans = list(pool.map(partial(read_scan, self._store), blob_names))
        missing_indices = [index for index, scan in enumerate(scans) if scan is None]
        if len(missing_indices) > _MAX_SEPARATELY_SCANNED_FILES and source in self.deferred_sources:
            self.deferred_sources.remove(source)
            raise UnscannedFiles(
                source,
                container,
                file_system,
                {file_names[index]: blob_names[index] for index in missing_indices},
            )
        calls = [
            partial(
                container.scan, file_system.restrict_to([file_names[index]]), file_names[index], self._dry_run
            )
            for index in missing_indices
        ]
        if missing_indices and self._dry_run:
            self.unhashed_sources.add(source)
        elif missing_indices:
            self._store.create()
        for index, scan in zip(
            missing_indices, map_with_progress(self._parallel_map, calls, f"Scanning {source}"), strict=True
        ):
            if file_system.get_change_token(file_names[index]) != stamps[index]:
                raise InputError(
                    f"{file_names[index]} changed while it was being read; run the command again",
                    code="data_changed",
                )
            scans[index] = scan
            if not self._dry_run:
                write_scan(self._store, blob_names[index], scan)
        if not self._dry_run:
            kept_names = delete_other_versions(self._store, source, blob_names)
            self._features_names |= {name for name in kept_names if name.endswith(FEATURES_SUFFIX)}
            self._scan_names |= {
                (file_system.root, file): name for file, name in zip(file_names, blob_names, strict=True)
            }
        return scans

    def find_scanned_features(
        self, shard: Shard, architecture: Architecture, weights_key: str
    ) -> tuple[str, ...]:
        """Returns the blobs with the features of the files of `shard`, if their scan left one for each."""
        if not (self._features_names and isinstance(shard, ContainerImages)):
            return ()
        names = tuple(
            get_features_name(self._scan_names[shard.root, name], architecture, weights_key)
            for name in shard.names
        )
        return names if self._features_names.issuperset(names) else ()

    def delete_scanned_features(self) -> None:
        """Deletes the features that scans left, once all feature records have been written."""
        with ThreadPoolExecutor(self._store.blobs.readers) as pool:
            list(pool.map(self._store.blobs.delete, self._features_names))
        self._features_names = set()

    def delete_scans(self, source: str, files: Sequence[str]) -> None:
        """Deletes the scans of `files`, because they name excluded rows, which the store must not keep."""
        if files and not self._dry_run:
            delete_scans_of_files(self._store, source, files)
