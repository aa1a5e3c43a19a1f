"""Stores an unfinished job's latest checkpoint, so that it survives the loss of a node or the driver."""

import hashlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from orchestration.store.records import Store, serialize_tensors, to_canonical_json

if TYPE_CHECKING:
    from unlearn_core.training.checkpointer import TrainingCheckpoint


class BlobCheckpointStore:
    """A job's checkpoint is one blob: a line with the checksum, a line of JSON, and then the tensors.

    Args:
        store: The store.
        key: The job's key.
        upstream: The keys that the job reads, which identify the data that a checkpoint derives from.
    """

    def __init__(self, store: Store, key: str, upstream: Sequence[str] = ()) -> None:
        self._blobs, self._name, self._upstream = store.blobs, f"checkpoints/{key}", upstream

    def save(self, checkpoint: "TrainingCheckpoint") -> None:
        state = {"passes": checkpoint.passes, "seconds": checkpoint.seconds, "notes": checkpoint.notes}
        header = to_canonical_json({**state, "upstream": self._upstream})
        body = header + b"\n" + serialize_tensors(checkpoint.tensors)
        self._blobs.write(self._name, hashlib.sha256(body).hexdigest().encode() + b"\n" + body)

    def load_latest(self) -> "TrainingCheckpoint | None":
        """Returns the checkpoint, or None if it is missing or damaged."""
        from safetensors.torch import load

        from unlearn_core.training.checkpointer import TrainingCheckpoint

        checksum, _, body = (self._blobs.read(self._name) or b"").partition(b"\n")
        if checksum != hashlib.sha256(body).hexdigest().encode():
            return None
        header, _, tensors = body.partition(b"\n")
        state = {name: value for name, value in json.loads(header).items() if name != "upstream"}
        return TrainingCheckpoint(**state, tensors=load(tensors))

    def clear(self) -> None:
        self._blobs.delete(self._name)


def parse_checkpoint_upstream(content: bytes) -> list[str]:
    """Returns the upstream keys in a checkpoint's `content`, or an empty list if they are unreadable."""
    try:
        return json.loads(content.split(b"\n", 2)[1])["upstream"]
    except (ValueError, LookupError, TypeError):
        return []
