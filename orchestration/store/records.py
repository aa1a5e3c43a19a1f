"""Stores write-once JSON records, each with at most one tensor file, and verifies their checksums."""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestration.store.backends.blobs import open_blob_store
from orchestration.store.backends.fence import FencedError
from unlearn_core.checksums import compute_file_digest
from unlearn_core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

STORE_FORMAT = 1
RecordResult = dict[str, Any]
_MAX_FETCH_ATTEMPTS = 10


class RecordKey(str):
    """A record's key, `kind/hash`. The type identifies upstream keys among a stage's fields."""

    __slots__ = ()

    @classmethod
    def from_identity(cls, kind: str, identity: Any) -> "RecordKey":
        return cls(f"{kind}/{hash_json(identity)[:32]}")


class DamagedRecordError(Exception):
    """A required record is missing or has been quarantined, so it must be computed again."""


def get_record_name(key: str, directory: str = "records") -> str:
    """Returns the blob name of the record `key` in `directory`, which is `records` or `damaged`."""
    return f"{directory}/{key}.json"


def parse_record_name(blob_name: str) -> str:
    """Returns the key from which `get_record_name` built `blob_name`."""
    return blob_name.partition("/")[2].removesuffix(".json")


def get_record_kind(key: str) -> str:
    return key.partition("/")[0]


def to_canonical_json(value: Any) -> bytes:
    """Serializes `value` in the canonical JSON form from which keys and checksums are computed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def hash_json(value: Any) -> str:
    """Returns the hexadecimal SHA-256 of the canonical JSON of `value`."""
    return hashlib.sha256(to_canonical_json(value)).hexdigest()


class Store:
    """Reads and writes the records at one location.

    Args:
        location: A directory, or `s3://BUCKET/PREFIX`.
        writable: Whether to quarantine damaged records. Either way, they are treated as missing.
        generation: The erasure generation that the work began in. By default, `check` reads it.
    """

    def __init__(self, location: str | Path, writable: bool = True, generation: str | None = None) -> None:
        self.blobs = open_blob_store(str(location))
        self.fence = self.blobs.fence
        self.fence.generation = generation
        self.location, self.writable = self.blobs.get_location(), writable
        self._verified: set[tuple[str, int]] = set()

    def check(self) -> None:
        """Raises `InputError` if the store is unreachable or its format is not `STORE_FORMAT`."""
        with self._translate_os_errors():
            self.blobs.check_connection()
            content = self.blobs.read("format.json")
            self.fence.pin_generation()
        try:
            stored_format = json.loads(content)["format"] if content is not None else STORE_FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.blobs.get_location('format.json')} does not state a store format",
                code="damaged_store",
            ) from error
        if stored_format != STORE_FORMAT:
            raise InputError(
                f"the store at {self.location} has format {stored_format}; this release reads format "
                f"{STORE_FORMAT}",
                code="unsupported_version",
            )

    def create(self) -> None:
        """Makes the store writable, and initializes it if it is new."""
        with self._translate_os_errors():
            self.blobs.create("format.json", to_canonical_json({"format": STORE_FORMAT}))
        self.writable = True

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except FencedError:
            raise
        except OSError as error:
            raise InputError(
                f"cannot use {self.location} as the store: {error.strerror or error}", code="unusable_store"
            ) from error

    def get_record(self, key: str) -> dict[str, Any] | None:
        """Returns the record `key` with its inputs and tensor file, or None if it is missing or damaged."""
        content = self.blobs.read(get_record_name(key))
        if content is None:
            return None
        try:
            envelope = json.loads(content)
            if envelope["checksum"] == hash_json(envelope["record"]) and envelope["record"]["key"] == key:
                return envelope["record"]
        except (ValueError, KeyError, TypeError):
            pass
        self.quarantine_record(key)
        return None

    def get(self, key: str) -> RecordResult | None:
        """Returns the result of the record `key`, or None if it is missing or damaged."""
        record = self.get_record(key)
        return record and record["result"]

    def get_many(self, keys: Sequence[str]) -> dict[str, RecordResult]:
        """Returns the results of those `keys` that are stored."""
        with ThreadPoolExecutor(self.blobs.readers) as pool:
            results = (pool.map if self.blobs.readers > 1 else map)(self.get, keys)
            return {key: result for key, result in zip(keys, results, strict=True) if result is not None}

    def require(self, key: str) -> RecordResult:
        """Returns the result of the record `key`, or raises `DamagedRecordError`."""
        if (result := self.get(key)) is None:
            raise DamagedRecordError(key)
        return result

    def put(
        self, key: str, inputs: Any, result: RecordResult, tensors: Mapping[str, "Tensor"] | None = None
    ) -> RecordResult:
        """Stores a record, and returns the stored result, which is another writer's if that one came first.

        Args:
            key: The record's key.
            inputs: All that decides the result, as JSON values.
            result: The result, as JSON values.
            tensors: Any tensors to keep with it.
        """
        tensor_file = self._upload_tensors(key, tensors) if tensors else None
        record = json.loads(
            to_canonical_json({"key": key, "inputs": inputs, "result": result, "tensors": tensor_file})
        )
        content = to_canonical_json({"checksum": hash_json(record), "record": record})
        while not self.blobs.create(get_record_name(key), content):
            if existing_record := self.get_record(key):
                if tensor_file and existing_record["tensors"] != tensor_file:
                    self.blobs.delete(tensor_file["name"])
                return existing_record["result"]
        return record["result"]

    def load_tensors(self, key: str) -> dict[str, "Tensor"]:
        """Returns the memory-mapped tensors of the record `key`, or raises `DamagedRecordError`.

        A file's checksum is verified the first time that this process opens it.
        """
        from safetensors.torch import load_file

        record = self.get_record(key)
        if record is None:
            raise DamagedRecordError(key)
        name, checksum = record["tensors"]["name"], record["tensors"]["sha256"]

        def load_if_intact(path: Path) -> dict[str, "Tensor"] | None:
            file_id = name, path.stat().st_ino
            if file_id not in self._verified and compute_file_digest(path) != checksum:
                return None
            self._verified.add(file_id)
            return load_file(path)

        for refresh in (False, True):  # a node's cached copy may be the damaged one
            if (tensors := self.read_file(name, load_if_intact, refresh)) is not None:
                return tensors
        self.quarantine_record(key)
        raise DamagedRecordError(key)

    def is_intact(self, key: str) -> bool:
        """Returns whether the record `key` and its tensors exist and pass their checksums."""
        try:
            self.load_tensors(key)
        except DamagedRecordError:
            return False
        return True

    def read_file[T](self, name: str, read: Callable[[Path], T], refresh: bool) -> T | None:
        """Calls `read` on a local copy of the blob `name`. Returns None if the blob does not exist.

        The node's cache can evict the copy concurrently, in which case it is fetched again.
        """
        for _ in range(_MAX_FETCH_ATTEMPTS):
            if (path := self.blobs.fetch(name, refresh)) is None:
                return None
            try:
                return read(path)
            except FileNotFoundError:
                continue
            except RuntimeError as error:  # torch raises this when it maps a deleted file
                if os.strerror(errno.ENOENT) not in str(error):
                    raise
        raise OSError(f"the cache keeps dropping {name} before it can be read; raise UNLEARN_CACHE_GB")

    def _upload_tensors(self, key: str, tensors: Mapping[str, "Tensor"]) -> dict[str, Any]:
        temporary_path = self.blobs.create_temporary_path()
        try:
            temporary_path.write_bytes(serialize_tensors(tensors))
            checksum, size = compute_file_digest(temporary_path), temporary_path.stat().st_size
            name = f"tensors/{key}-{checksum[:16]}.safetensors"
            self.blobs.upload(name, temporary_path)
        finally:
            temporary_path.unlink(missing_ok=True)
        return {"name": name, "sha256": checksum, "bytes": size}

    def quarantine_record(self, key: str) -> None:
        """Moves the record `key` to `damaged/`, so that it is computed again.

        Its tensors remain: a writer of the same content replaces them, and `store rm` deletes any others.
        """
        if self.writable and (content := self.blobs.read(get_record_name(key))) is not None:
            self.blobs.write(get_record_name(key, "damaged"), content)
            self.blobs.delete(get_record_name(key))


def serialize_tensors(tensors: Mapping[str, "Tensor"]) -> bytes:
    """Returns `tensors` in the safetensors format, which cannot contain code."""
    import torch
    from safetensors.torch import save

    cpu_tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return save(cpu_tensors)
