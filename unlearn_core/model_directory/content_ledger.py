"""Salted digests of the rows that were deleted from a model, and the manifest of those it was trained on.

With them a deleted row is recognised under any name or label, after its source has been erased.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypedDict

import numpy as np
from safetensors.numpy import load, save

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.content import (
    DIGEST_DTYPE,
    NO_DIGEST,
    compute_name_digests,
    match_digests,
    truncate_digests,
)
from unlearn_core.data.ids.deletion_lists import DeletionList

DIGESTS_FILE = "digests.safetensors"
CONTENT_COLUMN = 0
_NAME_COLUMNS = {"id": 1, "group": 2, "class": 3}
MANIFEST_WIDTH = 1 + len(_NAME_COLUMNS)


class ManifestSummary(TypedDict):
    """What a receipt says of the rows that a model was trained on."""

    sha256: str
    """Covers their salted content and classes, in any order and under any names."""
    rows: int
    added: int | None
    gone: int | None
    """Both count rows by content, and are None if the previous version has no manifest."""


def build_manifest(listing: SampleTable, digests: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """Returns the unsalted digests [n, 4] of each row's content, id, group and class.

    Args:
        listing: The rows, whose labels index `class_names`.
        digests: Their content digests.
        class_names: The model's classes.
    """
    manifest = np.full((len(listing), MANIFEST_WIDTH), NO_DIGEST, DIGEST_DTYPE)
    manifest[:, CONTENT_COLUMN] = digests
    if not listing.ids_are_row_numbers:
        manifest[:, _NAME_COLUMNS["id"]] = compute_name_digests("id", listing.ids.tolist())
    if listing.groups is not None:
        manifest[:, _NAME_COLUMNS["group"]] = compute_name_digests("group", listing.groups.tolist())
    manifest[:, _NAME_COLUMNS["class"]] = compute_name_digests("class", class_names)[listing.labels]
    return manifest


def select_content(
    manifest: np.ndarray,
    names: DeletionList,
    hash_names: Callable[[str, Sequence[str]], np.ndarray] = compute_name_digests,
) -> np.ndarray:
    """Returns the content digests of the rows of `manifest` that have one of `names`."""
    masks = [
        np.isin(manifest[:, column], hash_names(kind, names.get_names(kind)))
        for kind, column in _NAME_COLUMNS.items()
    ]
    return manifest[np.logical_or.reduce(masks), CONTENT_COLUMN]


def _create_empty_digests() -> np.ndarray:
    return np.empty(0, DIGEST_DTYPE)


@dataclass(frozen=True, eq=False)
class ContentLedger:
    """The content of `digests.safetensors`. Its arrays hold salted digests, and its methods take unsalted."""

    salt: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    deleted: np.ndarray = field(default_factory=_create_empty_digests)
    """The content of each deleted row."""
    recorded_names: np.ndarray = field(default_factory=_create_empty_digests)
    """The deleted names whose rows are in `deleted`. Any other can be matched by name only."""
    manifest: np.ndarray | None = None
    """[n, 4] as `build_manifest` gives, or None if the training rows are unknown.

    For a ridge head its indices are the entries of the head's ledger, and a removed row is all zeros.
    """

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = load(content)
        salt = arrays["salt"].tobytes()
        return cls(salt, arrays["deleted"], arrays["recorded_names"], arrays.get("manifest"))

    @classmethod
    def from_directory(cls, model_directory: Path) -> Self | None:
        """Reads the ledger in `model_directory`, or returns None if it has none."""
        path = model_directory / DIGESTS_FILE
        return cls.from_bytes(path.read_bytes()) if path.is_file() else None

    def to_bytes(self) -> bytes:
        arrays = {
            "salt": np.frombuffer(self.salt, np.uint8),
            "deleted": self.deleted,
            "recorded_names": self.recorded_names,
        }
        return save(arrays if self.manifest is None else {**arrays, "manifest": self.manifest})

    def is_deleted(self, digests: np.ndarray) -> np.ndarray:
        """Returns a mask of the content `digests` that belong to deleted rows."""
        if not len(self.deleted):
            return np.zeros(len(digests), bool)
        return match_digests(self._apply_salt(digests), self.deleted)

    def with_deletion(self, names: DeletionList, digests: np.ndarray | None = None) -> Self:
        """Returns the ledger with `digests`, and the manifest's rows that have `names`, as deleted."""
        deleted = [self.deleted] if digests is None else [self.deleted, self._apply_salt(digests)]
        if self.manifest is not None:
            deleted.append(select_content(self.manifest, names, self._hash_names))
        return replace(self, deleted=np.unique(np.concatenate(deleted)))

    def with_recorded_names(self, names: DeletionList) -> Self:
        """Returns the ledger with `names` marked as having all their rows in `deleted`."""
        recorded = [self._hash_names(kind, names.get_names(kind)) for kind in _NAME_COLUMNS]
        return replace(self, recorded_names=np.unique(np.concatenate([self.recorded_names, *recorded])))

    def select_deleted_since(self, previous: Self) -> Self:
        """Returns the ledger with only the deleted rows that `previous` lacks."""
        return replace(self, deleted=np.setdiff1d(self.deleted, previous.deleted))

    def find_unrecorded_names(self, names: DeletionList) -> list[str]:
        """Returns those of `names` whose rows have no digests."""
        return [
            name
            for kind in (*_NAME_COLUMNS, "subclass")
            for name, is_recorded in zip(
                names.get_names(kind),
                np.isin(self._hash_names(kind, names.get_names(kind)), self.recorded_names),
                strict=True,
            )
            if not is_recorded
        ]

    def count_trained_rows(self, kind: str, names: Sequence[str]) -> list[int]:
        """Returns how many rows of the manifest have each of `names`, which are all of one `kind`."""
        if self.manifest is None:
            return [0] * len(names)
        column, keys = np.sort(self.manifest[:, _NAME_COLUMNS[kind]]), self._hash_names(kind, names)
        return (column.searchsorted(keys, "right") - column.searchsorted(keys)).tolist()

    def is_in_manifest(self, digests: np.ndarray) -> np.ndarray:
        """Returns a mask of the content `digests` that the model is known to have been trained on."""
        if self.manifest is None:
            return np.zeros(len(digests), bool)
        return match_digests(self._apply_salt(digests), self.manifest[:, CONTENT_COLUMN])

    def is_relabelled(self, digests: np.ndarray, class_digests: np.ndarray) -> np.ndarray:
        """Returns a mask of the rows whose content `digests` the manifest has under another class too."""
        if self.manifest is None:
            return np.zeros(len(digests), bool)
        contents, classes = self.manifest[:, CONTENT_COLUMN], self.manifest[:, _NAME_COLUMNS["class"]]
        salted = self._apply_salt(digests)
        has_moved = ~np.isin(contents ^ classes, salted ^ self._apply_salt(class_digests))
        return match_digests(salted, contents[has_moved])

    def find_deleted_in_manifest(self) -> list[int]:
        """Returns the index of each row of the manifest that has deleted content."""
        if self.manifest is None:
            return []
        return np.flatnonzero(match_digests(self.manifest[:, CONTENT_COLUMN], self.deleted)).tolist()

    def with_manifest(self, manifest: np.ndarray | None) -> Self:
        """Returns the ledger of a model that was trained on the rows of `manifest` alone."""
        return replace(self, manifest=None if manifest is None else self._apply_salt(manifest))

    def with_added_rows(self, manifest: np.ndarray) -> Self:
        """Returns the ledger after further training on the rows of `manifest`."""
        if self.manifest is None:
            return self
        added = self._apply_salt(manifest)
        is_new = ~np.isin(added[:, CONTENT_COLUMN], self.manifest[:, CONTENT_COLUMN])
        return replace(self, manifest=np.concatenate([self.manifest, added[is_new]]))

    def without_rows(self, indices: Iterable[int]) -> Self:
        """Returns the ledger after the manifest's rows at `indices` were subtracted from a ridge head."""
        if self.manifest is None:
            return self
        manifest, removed = self.manifest.copy(), list(indices)
        deleted = np.union1d(self.deleted, manifest[removed, CONTENT_COLUMN])
        manifest[removed] = NO_DIGEST
        return replace(self, deleted=deleted, manifest=manifest)

    def summarize_manifest(self, previous: "ContentLedger | None") -> ManifestSummary | None:
        """Describes the manifest, and its difference from that of the `previous` version of the model."""
        if (rows := self._get_trained_rows()) is None:
            return None
        checksum = hashlib.sha256(np.sort(rows[:, CONTENT_COLUMN] ^ rows[:, _NAME_COLUMNS["class"]]).data)
        summary = ManifestSummary(sha256=checksum.hexdigest(), rows=len(rows), added=None, gone=None)
        if previous and (earlier_rows := previous._get_trained_rows()) is not None:
            contents, earlier_contents = rows[:, CONTENT_COLUMN], earlier_rows[:, CONTENT_COLUMN]
            summary["added"] = int(np.isin(contents, earlier_contents, invert=True).sum())
            summary["gone"] = int(np.isin(earlier_contents, contents, invert=True).sum())
        return summary

    def _get_trained_rows(self) -> np.ndarray | None:
        return None if self.manifest is None else self.manifest[self.manifest.any(axis=1)]

    def _hash_names(self, kind: str, names: Sequence[str]) -> np.ndarray:
        return self._apply_salt(compute_name_digests(kind, names))

    def _apply_salt(self, digests: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(digests, return_inverse=True)
        salted = truncate_digests(
            hashlib.sha256(self.salt + digest.to_bytes(DIGEST_DTYPE.itemsize, "little")).digest()
            for digest in distinct.tolist()
        )
        return np.where(digests == NO_DIGEST, digests, salted[inverse].reshape(digests.shape))
