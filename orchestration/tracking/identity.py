"""Gives a store the id that distinguishes its MLflow runs from other stores'. This imports no MLflow."""

import json
import uuid
from contextlib import suppress
from pathlib import Path

from orchestration.store.backends.blobs import open_blob_store
from orchestration.store.records import Store, hash_json, to_canonical_json
from unlearn_core.errors import InputError

_IDENTITY_DIRECTORY = "identities"


def create_store_id(store: Store) -> str:
    """Returns the store's id at its present location, which is random and is stored on first use."""
    name = f"{_IDENTITY_DIRECTORY}/{hash_json(store.location)[:32]}.json"
    if store.blobs.read(name) is None:
        store.blobs.create(name, to_canonical_json({"id": uuid.uuid4().hex, "location": store.location}))
    return _parse_identity(store, name, store.blobs.read(name))[0]


def read_store_ids(store: Store) -> set[str]:
    """Returns the store's ids: the present one, and those of the locations from which it was moved.

    A location that still holds the same id is the original of a copy, and keeps its runs.
    """
    store_ids = set()
    for name, _ in store.blobs.list_sizes(_IDENTITY_DIRECTORY):
        store_id, location = _parse_identity(store, name, content := store.blobs.read(name))
        is_copy = False
        with suppress(OSError, InputError):
            if location != store.location:
                (original := open_blob_store(location)).check_connection()
                is_copy = original.read(name) == content and not _is_same_directory(location, store.location)
        if not is_copy:
            store_ids.add(store_id)
    return store_ids


def _is_same_directory(first: str, second: str) -> bool:
    return "://" not in first + second and Path(first).samefile(second)


def _parse_identity(store: Store, name: str, content: bytes | None) -> tuple[str, str]:
    try:
        identity = json.loads(content or b"")
        return identity["id"], identity["location"]
    except (ValueError, KeyError, TypeError) as error:
        raise OSError(f"{store.blobs.get_location(name)} is damaged; restore it from a backup") from error
