"""Caches a sweep's results in a few large blobs, so that a resume need not read each record from S3.

The records are authoritative. A cached result is used only if the listing shows its record, unmodified since
it was cached. Both times come from the store's clock. A long run also finds the missing records with one
listing, since a request for each would leave its workers idle.
"""

import gzip
import json
import time
import uuid
import zlib
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from orchestration.store.records import (
    RecordResult,
    get_record_kind,
    get_record_name,
    parse_record_name,
    to_canonical_json,
)
from orchestration.store.sweeps import SweepDirectory

RESULT_CACHE_DIRECTORY = "recap"
RESULTS_PER_PART = 1000
_CLOCK_TOLERANCE_SECONDS = 2.0
"""S3 gives times in whole seconds."""
_MAX_LISTED_PER_RESULT = 20
"""In a store with many more records than the sweep has, reading them one by one is quicker than a listing."""
_MISSES_BEFORE_LISTING, _MAX_LISTED_KEYS = 500, 100_000
_MAX_RECENT_RESULTS = 20_000


class _CachedResult(NamedTuple):
    known_at: float
    """When the record was seen to hold this result."""
    result: bytes


class ResultCache:
    """Reads a sweep's results from the cache where possible, and caches those that it reads individually."""

    def __init__(self, directory: SweepDirectory) -> None:
        self._directory, self._store = directory, directory.store
        self._unsaved: dict[str, _CachedResult] = {}
        self._loaded_results = self._load_valid_results()
        self._cached_keys = set(self._loaded_results)
        self._recent = OrderedDict[str, bytes]()
        self._miss_counts = Counter[str]()
        self._keys_by_kind: dict[str, set[str]] = {}
        """For some kinds, every stored key. A worker finds any that another driver has added since."""

    def get_many(self, keys: Sequence[str]) -> dict[str, RecordResult]:
        """Returns the results of those keys that are stored, as `Store.get_many` does."""
        cached = {key: self._loaded_results[key] for key in keys if key in self._loaded_results}
        cached.update({key: zlib.decompress(self._recent[key]) for key in keys if key in self._recent})
        uncached_keys = [key for key in keys if key not in cached and self._may_be_stored(key)]
        fetched = self._store.get_many(uncached_keys)
        self._count_misses(get_record_kind(key) for key in uncached_keys if key not in fetched)
        self.add_results({key: result for key, result in fetched.items() if key not in self._cached_keys})
        return {**{key: json.loads(result) for key, result in cached.items()}, **fetched}

    def _may_be_stored(self, key: str) -> bool:
        stored_keys = self._keys_by_kind.get(get_record_kind(key))
        return stored_keys is None or key in stored_keys

    def _count_misses(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            self._miss_counts[kind] += 1
            if self._miss_counts[kind] == _MISSES_BEFORE_LISTING:
                listing = self._store.blobs.list_write_times(f"records/{kind}")
                keys = {parse_record_name(name) for name, _ in islice(listing, _MAX_LISTED_KEYS)}
                if len(keys) < _MAX_LISTED_KEYS:
                    self._keys_by_kind[kind] = keys

    def mark_stored(self, keys: Iterable[str]) -> None:
        """Adds the newly stored `keys` to the cached listings."""
        for key in keys:
            self._keys_by_kind.get(get_record_kind(key), set()).add(key)

    def add_computed(self, results: Mapping[str, RecordResult], mutable_keys: Container[str]) -> None:
        """Adds `results` that a worker has just stored, and keeps the latest in memory for repeated reads.

        `mutable_keys` are not kept in memory, since a run may find them damaged and recompute them.
        """
        self.mark_stored(results)
        for key, result in results.items():
            if key not in mutable_keys:
                self._recent[key] = zlib.compress(to_canonical_json(result), 1)
        while len(self._recent) > _MAX_RECENT_RESULTS:
            self._recent.popitem(last=False)
        self.add_results(results)

    def discard_loaded_results(self) -> None:
        """Discards the results loaded from blobs, since records can change once workers are running."""
        self._loaded_results = {}

    def add_results(self, results: Mapping[str, RecordResult]) -> None:
        """Buffers currently stored `results`, and saves them once they fill a part."""
        now = time.monotonic()
        self._unsaved.update(
            {key: _CachedResult(now, to_canonical_json(result)) for key, result in results.items()}
        )
        self._cached_keys.update(results)
        self.save()

    def save(self) -> None:
        """Writes each full part, if the store may be written. A part that is lost only slows a resume."""
        while self._store.writable and len(self._unsaved) >= RESULTS_PER_PART:
            part = {key: self._unsaved.pop(key) for key in list(islice(self._unsaved, RESULTS_PER_PART))}
            now = time.monotonic()
            lines = [
                b"%s %.3f %s" % (key.encode(), now - known_at, result)
                for key, (known_at, result) in part.items()
            ]
            with suppress(OSError):
                name = self._directory.get_blob_name(f"{RESULT_CACHE_DIRECTORY}/{uuid.uuid4().hex}.gz")
                self._store.blobs.write(name, gzip.compress(b"\n".join(lines), compresslevel=1))

    def _load_valid_results(self) -> dict[str, bytes]:
        blobs, cached_results = self._store.blobs, dict[str, _CachedResult]()
        parts = dict(blobs.list_write_times(self._directory.get_blob_name(RESULT_CACHE_DIRECTORY)))
        with ThreadPoolExecutor(blobs.readers) as pool:
            for written_at, content in zip(parts.values(), pool.map(blobs.read, parts), strict=True):
                for key, cached in _parse_part(content or b"", written_at):
                    cached_results[key] = max(cached, cached_results.get(key, cached))
        write_times: dict[str, float] = {}
        for kind in set(map(get_record_kind, cached_results)):
            write_times.update(
                islice(
                    blobs.list_write_times(f"records/{kind}"), _MAX_LISTED_PER_RESULT * len(cached_results)
                )
            )
        return {
            key: cached.result
            for key, cached in cached_results.items()
            if write_times.get(get_record_name(key), float("inf"))
            <= cached.known_at + _CLOCK_TOLERANCE_SECONDS
        }


def _parse_part(part: bytes, written_at: float) -> Iterator[tuple[str, _CachedResult]]:
    """Yields the key and cached result of each line of `part`, or nothing if gzip's checksum fails."""
    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
        for line in gzip.decompress(part).splitlines():
            key, age, result = line.split(b" ", 2)
            yield key.decode(), _CachedResult(written_at - float(age), result)
