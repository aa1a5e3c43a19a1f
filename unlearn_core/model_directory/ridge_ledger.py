"""Records which rows a ridge head was fitted to, as salted hashes.

The table is immutable, and a request reads and verifies only the pages that it needs, so its time does not
depend on the table's size. The numbers of removed entries are stored separately.
"""

import hashlib
import secrets
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.errors import InputError

_ROWS_PER_PAGE = 256
_HELD_OUT_NUMBER = -1


class LedgerEntry(NamedTuple):
    """The ledger's record of one row of the data."""

    number: int
    """Its index among the training rows, or negative if it was held out."""
    content: int
    """The hash of its features and label."""


class RowIdentifiers(NamedTuple):
    """The names by which a list can refer to a row."""

    id: str | None
    group: str | None


def _create_hasher(salt: bytes, kind: str, content: bytes) -> hashlib.blake2b:
    return hashlib.blake2b(content, digest_size=8, key=salt, person=kind.encode())


def _digest_to_int(hasher: hashlib.blake2b) -> int:
    return int.from_bytes(hasher.digest(), "little", signed=True)


def _compute_hash(salt: bytes, kind: str, content: bytes) -> int:
    return _digest_to_int(_create_hasher(salt, kind, content))


def _serialize_rows(rows: DatasetView) -> Iterator[tuple[bytes, int]]:
    """Yields each row's features as bytes, with its label."""
    for batch in rows.batches():
        vectors = (batch.x.cpu() + 0.0).numpy().astype("<f4")  # the sum turns −0 into 0
        for vector, label in zip(vectors, batch.y.tolist(), strict=True):
            yield vector.tobytes(), label


def _hash_rows(salt: bytes, rows: DatasetView) -> Iterator[tuple[int, int]]:
    """Yields the hash of each row's features alone, and that of its features and label."""
    for vector, label in _serialize_rows(rows):
        hasher = _create_hasher(salt, "row", vector)
        feature_hash = _digest_to_int(hasher)
        hasher.update(label.to_bytes(4, "little"))
        yield feature_hash, _digest_to_int(hasher)


@dataclass(frozen=True, eq=False)
class RidgeLedger:
    """Finds a ridge head's rows by id, group or content, and records which of them have been removed."""

    salt: bytes
    table: np.ndarray
    """[m, 3] int64, sorted: the hash of an id, a group, a content or a feature vector, and an entry."""
    pages: np.ndarray
    """[pages, 2] the first hash and the CRC-32 of each page of the table."""
    removed: frozenset[int]
    """The numbers of the entries that have been subtracted from the head."""
    has_feature_keys: bool = True
    """Whether `table` finds a row by its features alone. Those of the first two releases do not."""

    @classmethod
    def from_datasets(
        cls,
        datasets: Sequence[DatasetView],
        identifiers: Sequence[RowIdentifiers],
        held_out: Iterable[RowIdentifiers],
    ) -> "RidgeLedger":
        """Builds the ledger of a head, with its entries numbered in the order of the rows.

        Args:
            datasets: The features and labels that the head was fitted to.
            identifiers: The id and group of each of those rows.
            held_out: The ids and groups of the validation and test rows.
        """
        salt = secrets.token_bytes(16)

        def generate_name_records(
            row_identifiers: RowIdentifiers, entry: LedgerEntry
        ) -> Iterator[tuple[int, int, int]]:
            for kind, name in row_identifiers._asdict().items():
                if name is not None:
                    yield _compute_hash(salt, kind, name.encode()), *entry

        def generate_records() -> Iterator[tuple[int, int, int]]:
            hashes = (pair for rows in datasets for pair in _hash_rows(salt, rows))
            for number, (row_identifiers, (feature_hash, content)) in enumerate(
                zip(identifiers, hashes, strict=True)
            ):
                yield content, number, content
                yield feature_hash, number, content
                yield from generate_name_records(row_identifiers, LedgerEntry(number, content))
            for row_identifiers in held_out:
                yield from generate_name_records(row_identifiers, LedgerEntry(_HELD_OUT_NUMBER, 0))

        table = np.fromiter(generate_records(), np.dtype(("<i8", 3)))
        table = table[table[:, 0].argsort(kind="stable")]
        pages = [
            (table[offset, 0], zlib.crc32(table[offset : offset + _ROWS_PER_PAGE].data))
            for offset in range(0, len(table), _ROWS_PER_PAGE)
        ]
        return cls(salt, table, np.array(pages, dtype=np.int64), frozenset())

    @classmethod
    def from_state_dict(cls, table: np.ndarray, state: dict[str, Tensor]) -> "RidgeLedger":
        """Rebuilds a stored ledger from `table` and `state`, the result of `to_state_dict`."""
        removed = frozenset(state["removed"].tolist())
        salt, pages = state["salt"].numpy().tobytes(), state["pages"].numpy()
        return cls(salt, table, pages, removed, "has_feature_keys" in state)

    def to_state_dict(self) -> dict[str, Tensor]:
        """Returns the tensors to store beside the table."""
        return {
            "salt": torch.tensor(list(self.salt), dtype=torch.uint8),
            "pages": torch.tensor(self.pages),
            "removed": torch.tensor(sorted(self.removed), dtype=torch.long),
            **({"has_feature_keys": torch.tensor(True)} if self.has_feature_keys else {}),
        }

    def mark_removed(self, entry_numbers: Iterable[int]) -> "RidgeLedger":
        """Returns a copy with `entry_numbers` added to `removed`."""
        return replace(self, removed=self.removed.union(entry_numbers))

    def hash_contents(self, rows: DatasetView) -> list[int]:
        """Returns the hash of each row's features and label."""
        return [content for _, content in _hash_rows(self.salt, rows)]

    def select_present(self, entries: Iterable[LedgerEntry]) -> list[LedgerEntry]:
        """Returns those of `entries` that are neither held out nor removed."""
        return [entry for entry in entries if entry.number >= 0 and entry.number not in self.removed]

    def find_contents_by_features(self, rows: DatasetView, class_count: int) -> Iterator[list[int]]:
        """Yields, for each of `rows`, the content hashes in the table with its features and any label."""
        if self.has_feature_keys:
            find_contents = cache(lambda key: list({entry.content for entry in self.find_entries(key)}))
            yield from (find_contents(feature_hash) for feature_hash, _ in _hash_rows(self.salt, rows))
            return
        labels = [label.to_bytes(4, "little") for label in range(class_count)]
        for vector, _ in _serialize_rows(rows):
            feature_hasher, digests = _create_hasher(self.salt, "row", vector), []
            for label in labels:  # the features are hashed once, however many classes there are
                (content_hasher := feature_hasher.copy()).update(label)
                digests.append(content_hasher.digest())
            contents = np.frombuffer(b"".join(digests), "<i8")
            yield contents[self.has_keys(contents)].tolist()

    def has_keys(self, keys: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns a mask of the `keys` in the table. Unlike `find_entries`, it verifies no page."""
        column, queries = np.asarray(self.table)[:, 0], np.asarray(keys, dtype=np.int64)
        return column[column.searchsorted(queries).clip(max=len(column) - 1)] == queries

    def find_by_name(self, kind: str, name: str) -> list[LedgerEntry]:
        """Returns the entries that have `name`, where `kind` is `id` or `group`."""
        return self.find_entries(_compute_hash(self.salt, kind, name.encode()))

    def find_entries(self, key: int) -> list[LedgerEntry]:
        """Returns the entries under `key`, removed ones included, and verifies each page that it reads."""
        entries, first_keys = list[LedgerEntry](), self.pages[:, 0]
        for page_index in range(max(0, bisect_left(first_keys, key) - 1), bisect_right(first_keys, key)):
            page = np.ascontiguousarray(
                self.table[page_index * _ROWS_PER_PAGE : (page_index + 1) * _ROWS_PER_PAGE]
            )
            if zlib.crc32(page.tobytes()) != self.pages[page_index, 1]:
                raise InputError(
                    f"the model folder's ledger is damaged: page {page_index} fails its CRC-32",
                    code="damaged_model",
                )
            entries += (LedgerEntry(*record) for record in page[page[:, 0] == key, 1:].tolist())
        return entries
