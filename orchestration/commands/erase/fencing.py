"""Fences off other writers during a removal. `orchestration.store.backends.fence` describes the protocol."""

import errno
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestration.commands.erase.purge import PurgeResult
from orchestration.store.backends.fence import ERASING
from orchestration.store.erasure.cache_purge import purge_temporary_files
from orchestration.store.inventory import StoreInventory


@contextmanager
def fence_writers(
    inventory: StoreInventory, dry_run: bool, free_space: Callable[[], None] = lambda: None
) -> Iterator[tuple[StoreInventory, PurgeResult]]:
    """Yields a snapshot of the store that no other process can add to, and the removal's partial result.

    Args:
        inventory: The snapshot against which the command's input has been validated.
        dry_run: Whether to change nothing.
        free_space: Deletes some of what is to be removed, if the disk cannot take even an empty file.
    """
    store, result = inventory.store, PurgeResult()
    inventory.validate_no_running_sweep()
    if dry_run:
        _cancel_staged_writes(inventory, result, dry_run)
        yield inventory, result
        return
    try:
        store.blobs.set_generation(ERASING)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        free_space()
        store.blobs.set_generation(ERASING)
    store.fence.generation, store.fence.is_eraser = ERASING, True
    try:
        _cancel_staged_writes(inventory, result, dry_run)
        yield StoreInventory(store.location, inventory), result
    finally:
        store.fence.check()  # a concurrent removal that ended first has unblocked writers
        try:
            store.blobs.set_generation(uuid.uuid4().hex)
        except OSError as error:
            print(f"Sweeps cannot use {store.location} until this is run again: {error}", file=sys.stderr)


def _cancel_staged_writes(inventory: StoreInventory, result: PurgeResult, dry_run: bool) -> None:
    store = inventory.store
    remedy = "On S3, allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload."
    with result.record_failure("The store's unfinished uploads", remedy):
        result.unfinished_uploads = store.blobs.cancel_staged_writes(dry_run)
    with result.record_failure("This node's temporary files"):
        result.cached_files += purge_temporary_files(store.location, dry_run)
