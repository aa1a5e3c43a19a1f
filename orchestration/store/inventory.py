"""Reads a store's contents and the dependency graph of its records."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from orchestration.store import heartbeats
from orchestration.store.data_notes import DataNote, read_notes
from orchestration.store.records import (
    Store,
    get_record_kind,
    get_record_name,
    parse_record_name,
    to_canonical_json,
)
from orchestration.store.sweeps import SweepDirectory, list_sweep_names
from unlearn_core.errors import InputError

_KEY_PATTERN = re.compile(rb'"([a-z_]+/[0-9a-f]{32})"')
_SHARD_DIGEST_PATTERN = re.compile(rb'"content":"([0-9a-f]{64})"')
_NON_RECORD_DIRECTORIES = ("checkpoints", "damaged", "drafts", "probes", "ids", "scans", "sweeps", "mlflow")


def find_keys(text: bytes) -> frozenset[str]:
    """Returns the record keys in the JSON `text`, even if it is malformed."""
    return frozenset(key.decode() for key in _KEY_PATTERN.findall(text))


@dataclass(frozen=True)
class RecordSummary:
    """The summary of a record that passes its checksum."""

    upstream: frozenset[str]
    shard_digest: str | None
    """The digest of the shard that it was made from."""
    record_bytes: int
    tensors: dict[str, Any] | None
    """The name, checksum and size of its file."""
    is_users_checkpoint: bool

    @property
    def size(self) -> int:
        return self.record_bytes + (self.tensors["bytes"] if self.tensors else 0)


@dataclass(frozen=True)
class StoredSweep:
    """A sweep as its directory in the store describes it."""

    directory: SweepDirectory
    data: frozenset[str]
    """The ids of the versions of data that its latest run used."""
    keys: frozenset[str]
    """The records that its manifest names."""
    manifest: dict[str, Any]

    @classmethod
    def read(cls, store: Store, name: str) -> "StoredSweep":
        directory = SweepDirectory(store, name)
        manifest = directory.read("manifest.json") or {}
        return cls(
            directory, frozenset(manifest.get("data", ())), find_keys(to_canonical_json(manifest)), manifest
        )

    @property
    def name(self) -> str:
        return self.directory.name


class StoreInventory:
    """A snapshot of a whole store: its records, files, data notes and sweeps.

    Args:
        location: The store's path or URI.
        previous: An earlier snapshot, whose `store` is used and whose unchanged records are not read again.
    """

    def __init__(self, location: str, previous: "StoreInventory | None" = None) -> None:
        self.store: Store = previous.store if previous else Store(location, writable=False)
        self._previous_entries: dict[str, RecordSummary] = previous.entries if previous else {}
        store = self.store
        store.check()
        if store.blobs.read("format.json") is None:
            raise InputError(f"there is no store at {store.location}", code="missing_store")
        # Files are listed first, so that one added by a running sweep is not reported as orphaned or missing.
        self.files = dict(store.blobs.list_sizes("tensors"))
        record_sizes = dict(store.blobs.list_sizes("records"))
        keys = [parse_record_name(name) for name in record_sizes]
        with ThreadPoolExecutor(store.blobs.readers) as pool:
            entries = dict(zip(keys, pool.map(self._read_summary, keys, record_sizes.values()), strict=True))
        self.entries: dict[str, RecordSummary] = {key: entry for key, entry in entries.items() if entry}
        self.unreadable = [key for key, entry in entries.items() if not entry]
        self.damaged = dict(store.blobs.list_sizes("damaged"))
        self.notes = read_notes(store)
        self.sweeps = [StoredSweep.read(store, name) for name in list_sweep_names(store)]
        self.upstream = {key: entry.upstream for key, entry in self.entries.items()}
        self.shard_digests = {
            key: entry.shard_digest for key, entry in self.entries.items() if entry.shard_digest
        }
        self._link_damaged_records()
        self._downstream: dict[str, list[str]] = defaultdict(list)
        for key, upstream in self.upstream.items():
            for upstream_key in upstream:
                self._downstream[upstream_key].append(key)

    def _read_summary(self, key: str, size: int) -> RecordSummary | None:
        previous_entry = self._previous_entries.get(key)
        if (
            previous_entry
            and previous_entry.record_bytes == size
            and (not previous_entry.tensors or previous_entry.tensors["name"] in self.files)
        ):
            return previous_entry
        if (record := self.store.get_record(key)) is None:
            return None
        inputs = record["inputs"]
        is_user_checkpoint = get_record_kind(key) == "start" and bool(
            "folder" in inputs or inputs["architecture"]["backbone"].get("own")
        )
        return RecordSummary(
            find_keys(to_canonical_json(inputs)),
            inputs.get("content"),
            size,
            record["tensors"],
            is_user_checkpoint,
        )

    def _link_damaged_records(self) -> None:
        """Recovers the upstream keys and shard digests of damaged records, to keep the graph connected."""
        for name in (*self.damaged, *(get_record_name(key) for key in self.unreadable)):
            key = parse_record_name(name)
            if key in self.entries:
                continue
            text = self.store.blobs.read(name) or b""
            if upstream := find_keys(text) - {key}:
                self.upstream[key] = upstream
            if content := _SHARD_DIGEST_PATTERN.search(text):
                self.shard_digests[key] = content[1].decode()

    def find_notes(self, target: str) -> list[DataNote]:
        """Returns the notes of each version whose id, name, path or URI is `target`."""
        aliases = {target, target.rstrip("/"), str(Path(target).expanduser().resolve())}
        notes = self.notes.values()
        version_ids = {note.id for note in notes if aliases & {note.id, note.source.rstrip("/")}}
        return [note for note in notes if note.id in version_ids]

    def list_data_names(self) -> list[str]:
        return [name for note in self.notes.values() for name in (note.source, note.id)]

    def find_shard_records(self, shard_digests: Collection[str]) -> set[str]:
        """Returns the keys of the records that were computed directly from `shard_digests`."""
        return {key for key, shard_digest in self.shard_digests.items() if shard_digest in shard_digests}

    def include_descendants(self, keys: Iterable[str]) -> set[str]:
        return _find_reachable(keys, self._downstream)

    def include_ancestors(self, keys: Iterable[str]) -> set[str]:
        return _find_reachable(keys, self.upstream)

    def find_derived_keys(self, notes: Collection[DataNote]) -> set[str]:
        """Returns the keys of all records derived from `notes`, including those that other data shares."""
        shard_digests = {shard_digest for note in notes for shard_digest in note.contents}
        return self.include_descendants(
            self.find_shard_records(shard_digests).union(*(note.splits for note in notes))
        )

    def group_downstream_first(self, keys: Collection[str]) -> list[list[str]]:
        """Groups `keys` in reverse topological order, so that an interrupted removal can find the rest."""
        graph = {key: self.upstream.get(key, ()) for key in keys}
        sorter, groups = TopologicalSorter(graph), []
        sorter.prepare()
        while ready := sorter.get_ready():
            groups.append(sorted(key for key in ready if key in graph))
            sorter.done(*ready)
        return groups[::-1]

    def get_summaries(self, keys: Iterable[str]) -> list[RecordSummary]:
        return [self.entries[key] for key in keys if key in self.entries]

    def validate_no_running_sweep(self) -> None:
        for sweep in self.sweeps:
            if heartbeats.get_status(sweep.directory)["state"] == "running":
                raise InputError(
                    f"the sweep {sweep.name!r} is running in this store; stop it first", code="sweep_running"
                )

    def build_listing(self) -> dict[str, Any]:
        """Returns what `unlearn store ls` prints."""
        versions: dict[tuple[str, str], list[DataNote]] = defaultdict(list)
        for note in self.notes.values():
            versions[note.source, note.id].append(note)
        data = []
        for (source, version), notes in sorted(versions.items()):
            derived = self.get_summaries(self.find_derived_keys(notes))
            sizes = {"records": len(derived), "bytes": sum(entry.size for entry in derived)}
            data.append({"id": version, "source": source, "rows": notes[0].rows, **sizes})
        sweeps = [
            {
                "name": sweep.name,
                "state": heartbeats.get_status(sweep.directory)["state"],
                "data": sorted(sweep.data),
            }
            for sweep in self.sweeps
        ]
        kinds = self._summarize_by_kind()
        return {
            "store": self.store.location,
            "bytes": sum(kind["bytes"] for kind in kinds),
            "data": data,
            "sweeps": sweeps,
            "kinds": kinds,
        }

    def _summarize_by_kind(self) -> list[dict[str, Any]]:
        counts, sizes = Counter[str](), Counter[str]()
        for key, entry in self.entries.items():
            counts[get_record_kind(key)] += 1
            sizes[get_record_kind(key)] += entry.size
        for directory in _NON_RECORD_DIRECTORIES:
            for _, size in self.store.blobs.list_sizes(directory):
                counts[directory] += 1
                sizes[directory] += size
        return [{"kind": kind, "count": counts[kind], "bytes": size} for kind, size in sizes.most_common()]


def _find_reachable(keys: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    visited = set(keys)
    stack = list(visited)
    while stack:
        for key in edges.get(stack.pop(), ()):
            if key not in visited:
                visited.add(key)
                stack.append(key)
    return visited
