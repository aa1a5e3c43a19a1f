"""Maps salted hashes of sample ids and groups to shards, so that erasure does not need the source."""

import hashlib
import io
import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np

from orchestration.store.data_notes import compute_version_id
from orchestration.store.records import Store, hash_json, to_canonical_json

if TYPE_CHECKING:
    from unlearn_core.data.catalog import Catalog
    from unlearn_core.data.columns import ColumnNames

_MISSING_NAME_HASH = 0
"""The placeholder hash of a row that has no id, or no group."""


@dataclass(frozen=True)
class IdIndexHeader:
    contents: list[str]
    """The digest of each shard."""
    id_column: str | None
    """The column that the ids came from, or None where they are row numbers."""
    group_column: str | None
    """The column that the groups came from, or None where there are no groups."""
    other_columns: list[str]
    row_numbers_of: str | None
    """Where ids are row numbers, the fingerprint of the file that they count in."""
    salt: str
    erased_shards: Sequence[str] = ()
    """The digests of the shards whose rows are no longer all in the index."""


@dataclass(frozen=True, eq=False)
class IdIndex:
    """The index of one version of a data set. Each array has an element for each row."""

    name: str
    """The name of its blob."""
    header: IdIndexHeader
    shard: np.ndarray
    """Positions in the header's `contents`."""
    ids: np.ndarray
    groups: np.ndarray

    @classmethod
    def read(cls, store: Store, name: str) -> "IdIndex | None":
        """Returns the index in the blob `name`, or None if it fails the archive's checksums."""
        try:
            with np.load(io.BytesIO(store.blobs.read(name) or b""), allow_pickle=False) as arrays:
                header = IdIndexHeader(**json.loads(arrays["header"].tobytes()))
                return cls(name, header, arrays["shard"], arrays["ids"], arrays["groups"])
        except (BadZipFile, ValueError, KeyError, EOFError, NotImplementedError):
            return None

    def write(self, store: Store) -> None:
        fields = asdict(self.header)
        if not self.header.erased_shards:
            del fields["erased_shards"]
        header, file = np.frombuffer(to_canonical_json(fields), np.uint8), io.BytesIO()
        np.savez(file, header=header, shard=self.shard, ids=self.ids, groups=self.groups)
        store.blobs.write(self.name, file.getvalue())

    def get_column(self, kind: str) -> str | None:
        return self.header.id_column if kind == "id" else self.header.group_column

    def get_hashes(self, kind: str) -> np.ndarray:
        return self.ids if kind == "id" else self.groups

    def hash_names(self, names: Iterable[str]) -> np.ndarray:
        return _hash_names(names, self.header.salt)

    def match_names(self, kind: str, names: Iterable[str]) -> np.ndarray:
        """Returns a mask of the `names` that some row has as its `kind`, which is `id` or `group`."""
        return np.isin(self.hash_names(names), self.get_hashes(kind))

    def match_rows(self, kind: str, names: Iterable[str]) -> np.ndarray:
        """Returns a mask of the rows whose `kind`, which is `id` or `group`, is in `names`."""
        return np.isin(self.get_hashes(kind), self.hash_names(names))

    def get_shard_digests(self, row_mask: np.ndarray) -> set[str]:
        return {self.header.contents[index] for index in np.unique(self.shard[row_mask]).tolist()}

    def drop_rows(self, row_mask: np.ndarray) -> "IdIndex":
        """Returns a copy without the rows in `row_mask`.

        It has a new name, so that a sweep that restores the rows writes a complete index again.
        """
        name = f"{self.name.rpartition('/')[0]}/{secrets.token_hex(16)}.npz"
        header = replace(
            self.header, erased_shards=sorted({*self.header.erased_shards, *self.get_shard_digests(row_mask)})
        )
        return replace(
            self,
            name=name,
            header=header,
            shard=self.shard[~row_mask],
            ids=self.ids[~row_mask],
            groups=self.groups[~row_mask],
        )


def list_index_names(store: Store, version: str) -> list[str]:
    """Returns the blob names of the indexes of `version`, one for each assignment of ids and groups."""
    return [name for name, _ in store.blobs.list_sizes(f"ids/{version}")]


@dataclass(frozen=True)
class _RowIdentifiers:
    """The ids and groups of the training rows and of the test rows. A part without any has None."""

    id_column: str | None
    group_column: str | None
    ids: list[list[str] | None]
    groups: list[list[str] | None]

    @classmethod
    def from_catalog(cls, catalog: "Catalog", columns: "ColumnNames") -> "_RowIdentifiers":
        train, test = catalog.train, catalog.test
        return cls(
            None if train.ids_are_row_numbers else train.id_origin or columns.id.casefold(),
            None if train.groups is None else columns.group.casefold(),
            [None if part is None else part.tolist() for part in (train.ids, catalog.get_test_ids())],
            [None if part is None else part.tolist() for part in (train.groups, test.groups)],
        )

    def get_index_name(self, version: str) -> str:
        return f"ids/{version}/{hash_json(vars(self))[:32]}.npz"


def has_same_ids(store: Store, version: str, catalog: "Catalog", columns: "ColumnNames") -> bool:
    """Returns whether the stored `version` has exactly the ids and groups of `catalog`, in order."""
    return _RowIdentifiers.from_catalog(catalog, columns).get_index_name(version) in list_index_names(
        store, version
    )


def write_index(
    store: Store,
    catalog: "Catalog",
    columns: "ColumnNames",
    shard_digests: list[str],
    compute_fingerprint: Callable[[], str],
) -> None:
    """Writes the id index of `catalog`, unless it exists."""
    train, test = catalog.train, catalog.test
    identifiers, version = _RowIdentifiers.from_catalog(catalog, columns), compute_version_id(shard_digests)
    if (name := identifiers.get_index_name(version)) in list_index_names(store, version):
        return
    header = IdIndexHeader(
        shard_digests,
        identifiers.id_column,
        identifiers.group_column,
        other_columns=sorted(column.casefold() for column in train.other_columns),
        row_numbers_of=compute_fingerprint() if train.ids_are_row_numbers else None,
        salt=secrets.token_hex(16),
    )

    def hash_parts(parts: Sequence[list[str] | None]) -> np.ndarray:
        return np.concatenate(
            [
                np.full(len(table), _MISSING_NAME_HASH, np.uint64)
                if part is None
                else _hash_names(part, header.salt)
                for table, part in zip((train, test), parts, strict=True)
            ]
        )

    lengths = [len(shard) for table in (train, test) for shard in table.shards]
    shard = np.repeat(np.arange(len(lengths), dtype=np.uint32), lengths)
    IdIndex(name, header, shard, hash_parts(identifiers.ids), hash_parts(identifiers.groups)).write(store)


def _hash_names(names: Iterable[str], salt: str) -> np.ndarray:
    """Hashes `names` to 64 bits. A collision, one in 10¹³ at a million rows, only erases an extra shard."""
    salt_bytes = bytes.fromhex(salt)
    digests = (
        hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8, salt=salt_bytes).digest()
        for name in names
    )
    return np.frombuffer(b"".join(digests), "<u8")
