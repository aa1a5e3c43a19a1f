"""Caches what planning computes from the data: digests, unreadable images and duplicates."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from orchestration.planning.data.parallel import ParallelMap, map_in_threads, map_with_progress
from orchestration.store.records import RecordKey, RecordResult, Store, hash_json
from unlearn_core.data.catalog import Catalog, InMemoryArray, SampleReader, SampleTable, Shard, hash_array
from unlearn_core.data.content import (
    DIGEST_DTYPE,
    NO_DIGEST,
    ContentComparer,
    compute_content_digests,
    decode_digests,
    encode_digests,
)
from unlearn_core.data.ids.duplicates import find_identical_rows
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.encoded_images import EncodedImages, combine_digests

_NEAR_SEARCH_VERSION = 1
"""Increment when the results of `find_near_duplicates` change."""


class ContentCache:
    """Reads the data only for results that are not in the store.

    Args:
        store: Holds the results of earlier runs.
        parallel_map: Decodes images on workers.
        dry_run: Whether to decode no image, so that only stored duplicates are found.
    """

    def __init__(self, store: Store, parallel_map: ParallelMap, dry_run: bool = False) -> None:
        self._store, self._parallel_map, self._dry_run = store, parallel_map, dry_run
        self._row_digests: dict[SampleReader, tuple[np.ndarray, np.ndarray]] = {}
        """For each row number of a reader, its content digest and whether that is known."""
        self._shard_digests: dict[SampleTable, list[str]] = {}
        self._short_image_digests: dict[str, np.ndarray] = {}
        """The 64-bit digest of each image, keyed by shard digest."""
        self._unsaved_records: dict[RecordKey, tuple[str, RecordResult]] = {}
        """Maps the key of each new record to its shard digest and its result."""

    def get_shard_digests(self, listing: SampleTable) -> list[str]:
        """Returns the digest of each shard of `listing`. Unchanged files are not read again."""
        if listing not in self._shard_digests:
            stamps = [shard.get_change_token() for shard in listing.shards]
            stored_results = self._store.get_many(
                [RecordKey.from_identity("digest", stamp) for stamp in stamps if stamp]
            )
            self._shard_digests[listing] = [
                self._get_shard_digest(*shard_and_stamp, stored_results)
                for shard_and_stamp in zip(listing.shards, stamps, strict=True)
            ]
        return self._shard_digests[listing]

    def count_test_duplicates(self, catalog: Catalog) -> int:
        """Counts the test rows of `catalog` that are identical to a training row."""
        shard_digests = [self.get_shard_digests(catalog.train), self.get_shard_digests(catalog.test)]
        if all(
            shard_digest in self._short_image_digests
            for split_digests in shard_digests
            for shard_digest in split_digests
        ):
            train, test = (
                np.concatenate([self._short_image_digests[shard_digest] for shard_digest in split_digests])
                for split_digests in shard_digests
            )
            return int(np.isin(test, train).sum())
        key = RecordKey.from_identity("digest", {"copies": hash_json(shard_digests)})
        if (result := self._get_cached_result(key)) is None:
            result = {
                "copies": sum(
                    len(matches.requested_indices)
                    for matches in find_identical_rows(catalog.test, catalog.train)
                )
            }
            self._unsaved_records[key] = shard_digests[0][0], result
        return result["copies"]

    def find_unreadable_images(self, listing: SampleTable) -> dict[int, str]:
        """Decodes each image of `listing` once, and returns an error message for each index that fails."""
        shards = [shard for shard in listing.shards if isinstance(shard, EncodedImages)]
        if len(shards) < len(listing.shards):
            return {}

        def check_shards(indices: list[int]) -> Iterator[tuple[RecordResult, bool]]:
            calls = [shards[index].find_unreadable for index in indices]
            for errors in map_with_progress(self._parallel_map, calls, "Checking every image"):
                yield {"errors": errors} if errors else {"readable": True}, not errors

        results = self._get_shard_results(listing, "readable", check_shards)
        return {
            offset + row: message
            for offset, result in zip(accumulate(map(len, shards), initial=0), results, strict=False)
            for row, message in result.get("errors", {}).items()
        }

    def compute_row_digests(self, listing: SampleTable) -> np.ndarray:
        """Returns each row's content digest. Workers decode the shards whose digests are not stored."""
        reader = listing.reader
        digests, is_known = self._row_digests.get(reader, (np.empty(0, DIGEST_DTYPE), np.empty(0, bool)))
        padding = (0, max(0, int(listing.rows.max(initial=0)) + 1 - len(digests)))
        digests, is_known = self._row_digests[reader] = np.pad(digests, padding), np.pad(is_known, padding)
        if not is_known[listing.rows].all():
            digests[listing.rows], is_known[listing.rows] = self._load_row_digests(listing), True
        return digests[listing.rows]

    def find_near_pairs(
        self, queries: SampleTable, corpus: SampleTable, pixels: ImagePreprocessing | None
    ) -> list[tuple[int, int]]:
        """Returns `ContentComparer.find_near_pairs`, from the store if these rows were searched before."""
        query_digests = compute_content_digests(queries.reader, queries.rows)
        input_digests = [hash_array(query_digests), hash_array(self.compute_row_digests(corpus))]
        key = RecordKey.from_identity("digest", {"near": input_digests, "version": _NEAR_SEARCH_VERSION})
        if (result := self._get_cached_result(key)) is None:
            if self._dry_run:
                return []
            result = {"pairs": ContentComparer(pixels).find_near_pairs(queries, corpus)}
            self._unsaved_records[key] = input_digests[1], result
        return [(query, row) for query, row in result["pairs"]]

    def _load_row_digests(self, listing: SampleTable) -> np.ndarray:
        def hash_shards(indices: list[int]) -> Iterator[tuple[RecordResult, bool]]:
            calls = [partial(_compute_shard_digests, listing.shards[index]) for index in indices]
            if not isinstance(listing.reader, EncodedImages):
                arrays = map_in_threads(calls)
            elif self._dry_run:
                arrays = (np.full(len(listing.shards[index]), NO_DIGEST, DIGEST_DTYPE) for index in indices)
            else:
                arrays = map_with_progress(self._parallel_map, calls, "Hashing every decoded image")
            for digests in arrays:
                yield {"decoded": encode_digests(digests)}, NO_DIGEST not in digests

        results = self._get_shard_results(listing, "decoded", hash_shards)
        return np.concatenate([decode_digests(result["decoded"]) for result in results])

    def _get_shard_results(
        self,
        listing: SampleTable,
        key_field: str,
        compute: Callable[[list[int]], Iterator[tuple[RecordResult, bool]]],
    ) -> list[RecordResult]:
        """Returns a result for each shard of `listing`, cached under `key_field` and the shard's digest.

        `compute` takes the indices of the missing shards, and yields each one's result and whether all its
        files were readable. Only then is it cached, since a file may become readable without changing.
        """
        shard_digests = self.get_shard_digests(listing)
        keys = [RecordKey.from_identity("digest", {key_field: digest}) for digest in shard_digests]
        cached = self._store.get_many(keys) | {key: entry[1] for key, entry in self._unsaved_records.items()}
        results = {index: cached[key] for index, key in enumerate(keys) if key in cached}
        missing_indices = [index for index in range(len(keys)) if index not in results]
        for index, (result, is_readable) in zip(missing_indices, compute(missing_indices), strict=True):
            results[index] = result
            if is_readable:
                self._unsaved_records[keys[index]] = shard_digests[index], result
        return [results[index] for index in range(len(keys))]

    def save(self) -> None:
        """Writes the unsaved records to the store."""
        for key, (shard_digest, result) in self._unsaved_records.items():
            self._store.put(key, {"content": shard_digest}, result)

    def _get_cached_result(self, key: RecordKey) -> RecordResult | None:
        return self._unsaved_records[key][1] if key in self._unsaved_records else self._store.get(key)

    def _get_shard_digest(
        self, shard: Shard, stamp: str | None, stored_results: dict[str, dict[str, Any]]
    ) -> str:
        """Returns the digest of `shard`, from `stored_results` if they have an entry for `stamp`."""
        if (result := stored_results.get(key := RecordKey.from_identity("digest", stamp))) is None:
            result = _hash_shard(shard)
            if stamp and stamp == shard.get_change_token():
                self._unsaved_records[key] = result["digest"], result
        if "rows" in result:
            self._short_image_digests[result["digest"]] = np.frombuffer(b64decode(result["rows"]), np.uint64)
        return result["digest"]


class CachedContentComparer(ContentComparer):
    """A `ContentComparer` that caches its results in `content_cache`."""

    def __init__(self, pixels: ImagePreprocessing | None, content_cache: ContentCache) -> None:
        super().__init__(pixels)
        self._content_cache = content_cache

    def compute_digests(self, listing: SampleTable) -> np.ndarray:
        return self._content_cache.compute_row_digests(listing)

    def find_near_pairs(self, queries: SampleTable, corpus: SampleTable) -> list[tuple[int, int]]:
        return self._content_cache.find_near_pairs(queries, corpus, self.pixels)


def _compute_shard_digests(shard: Shard) -> np.ndarray:
    reader = shard if isinstance(shard, EncodedImages) else InMemoryArray(shard.read(None)[0])
    return compute_content_digests(reader, np.arange(len(shard)))


def _hash_shard(shard: Shard) -> RecordResult:
    """Hashes `shard`. It adds a 64-bit digest for each image, so that duplicate search reads none again."""
    if not isinstance(shard, EncodedImages):
        return {"digest": shard.compute_digest()}
    digests = shard.compute_row_digests(np.arange(len(shard)))
    short_digests = b"".join(
        hashlib.blake2b(image_digest, digest_size=8).digest() for image_digest in digests
    )
    return {"digest": combine_digests(digests), "rows": b64encode(short_digests).decode()}
