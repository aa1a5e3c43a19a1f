"""Finds damaged records, and deletes the descendants of a damaged model once it has been replaced."""

from itertools import chain
from typing import Any

from orchestration.store.inventory import StoreInventory
from orchestration.store.records import Store, get_record_name, parse_record_name
from unlearn_core.checksums import compute_file_digest


def verify_store(location: str, repair: bool) -> dict[str, Any]:
    """Verifies every record and file. `repair` quarantines damaged ones, for the next run to recompute."""
    inventory = StoreInventory(location)
    damaged = dict.fromkeys(inventory.unreadable, "its record fails its checksum")
    for key, entry in inventory.entries.items():
        if not entry.tensors:
            continue
        checksum = inventory.store.read_file(entry.tensors["name"], compute_file_digest, refresh=True)
        if checksum is None:
            damaged[key] = "its tensors are missing"
        elif checksum != entry.tensors["sha256"]:
            damaged[key] = "its tensors fail their checksum"
    if repair:
        writable_store = Store(location)
        for key in damaged:
            writable_store.quarantine_record(key)
    return {
        "records": len(inventory.entries) + len(inventory.unreadable),
        "damaged": [{"key": key, "problem": problem} for key, problem in damaged.items()],
        "repaired": repair,
    }


def delete_stale_descendants(store: Store) -> bool:
    """Deletes the descendants of damaged models that were replaced with different weights.

    Returns whether there was such a model. A key identifies a model's inputs and not its bytes, and training
    is not bitwise reproducible on a GPU or across CPU types.
    """
    replaced_models = {}
    for name, _ in store.blobs.list_sizes("damaged"):
        key = parse_record_name(name)
        record = store.get_record(key) if key.startswith(("model/", "projection/")) else None
        if record and record["tensors"]["sha256"].encode() not in (store.blobs.read(name) or b""):
            replaced_models[key] = name
    if not replaced_models:
        return False
    inventory = StoreInventory(store.location)
    for key in chain(
        *inventory.group_downstream_first(
            inventory.include_descendants(replaced_models) - replaced_models.keys()
        )
    ):
        if entry := inventory.entries.get(key):
            store.blobs.delete(get_record_name(key))
            if entry.tensors:
                store.blobs.delete(entry.tensors["name"])
    for name in replaced_models.values():
        store.blobs.delete(name)
    return True
