"""Feature vectors in a file, read a block at a time so that the file need not fit in memory."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unlearn_core.data.catalog import SHARD_ROWS, InMemoryArray, hash_array, hash_rows
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.sources.base import DataLocation
from unlearn_core.errors import InputError, prefix_errors

_BLOCK_BYTES, _MAX_IN_MEMORY_BYTES = 2**25, 2**28


def compute_block_rows(row_bytes: int) -> int:
    """Returns the number of rows of `row_bytes` to read at once."""
    return max(1, _BLOCK_BYTES // max(1, row_bytes))


def has_magic_bytes(location: DataLocation, magic: bytes, offset: int = 0) -> bool:
    """Whether `location` is a file that has the bytes `magic` at `offset`."""
    if location.file is None:
        return False
    with location.file.open("rb") as file:
        return file.read(offset + len(magic))[offset:] == magic


@dataclass(frozen=True, eq=False)
class VectorReader:
    """The reader of one array or column of vectors."""

    location: DataLocation
    name: str
    """The name of the array or column."""
    rows: int
    """The number of vectors."""
    width: int
    raw_blocks: Callable[[], Iterator[np.ndarray]]
    """Reads all the vectors in order, a block [n, width] at a time, in whatever type the file has."""
    ids: np.ndarray | None
    """Each row's id, for messages."""
    scratch: Callable[[], Path]
    """Returns a directory for a large temporary file."""

    @cached_property
    def change_token(self) -> str:
        """A cheap token that changes whenever the file does."""
        if self.location.version:
            return self.location.version
        assert self.location.file
        status = self.location.file.stat()
        return f"{self.location.file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def __len__(self) -> int:
        return self.rows

    def split_into_shards(self, rows: np.ndarray) -> list["_VectorShard"]:
        split_vectors = _SplitVectors(self, rows, self.change_token)
        starts = range(0, len(rows), SHARD_ROWS)
        return [_VectorShard(split_vectors, start, min(start + SHARD_ROWS, len(rows))) for start in starts]

    def load_inputs(self, rows: np.ndarray, pixels: ImagePreprocessing | None) -> torch.Tensor:
        return torch.from_numpy(self.gather_rows(rows))

    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.full(len(rows), self.width)

    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]:
        digests = [b""] * len(rows)
        for indices, block in self._iter_selected_blocks(rows):
            for index, digest in zip(indices.tolist(), hash_rows(block), strict=True):
                digests[index] = digest
        return digests

    def gather_rows(self, rows: np.ndarray) -> np.ndarray:
        """Reads `rows` in one pass over the file. A large result is mapped from a temporary file."""
        values = None
        for indices, block in self._iter_selected_blocks(rows):
            if values is None:
                values = self._allocate_array(len(rows), block.dtype)
            values[indices] = block
        assert values is not None
        return values

    def _iter_selected_blocks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the indices in `rows` and the values of the selected rows of each block."""
        index_by_row, start = np.full(self.rows, -1), 0
        index_by_row[rows] = np.arange(len(rows))
        with prefix_errors(self.location.name):
            for raw_block in self.raw_blocks():
                indices = index_by_row[start : start + len(raw_block)]
                yield indices[indices >= 0], self._convert_block(raw_block, start)[indices >= 0]
                start += len(raw_block)
            if start != self.rows:
                raise InputError(
                    f"{self.name} ends after {start:,} of its {self.rows:,} rows", code="damaged_file"
                )

    def _convert_block(self, block: np.ndarray, start: int) -> np.ndarray:
        """Returns `block` as float32, or as float16 if it was saved so. Rejects NaN and infinity."""
        with np.errstate(over="ignore"):
            block = block if block.dtype == np.float16 else block.astype(np.float32, copy=False)
        invalid_rows = np.flatnonzero(~np.isfinite(block).all(axis=1))
        if len(invalid_rows):
            row = start + invalid_rows[0]
            id_suffix = "" if self.ids is None else f" (id {self.ids[row]!r})"
            raise InputError(f"row {row} of {self.name}{id_suffix} holds NaN or infinity", code="not_finite")
        return block

    def _allocate_array(self, row_count: int, dtype: np.dtype[Any]) -> np.ndarray:
        byte_count = row_count * self.width * dtype.itemsize
        if byte_count <= _MAX_IN_MEMORY_BYTES:
            return np.empty((row_count, self.width), dtype)
        directory = self.scratch()
        if (
            shutil.disk_usage(directory).free < byte_count
        ):  # a mapped write to a full disk would kill the process
            raise OSError(f"sorting {self.location.name} needs {byte_count / 1e9:.1f} GB free in {directory}")
        with tempfile.TemporaryFile(dir=directory) as file:
            return np.memmap(file, dtype, "w+", shape=(row_count, self.width))


@dataclass(frozen=True, eq=False)
class _SplitVectors:
    """The rows of one split, which are read when the first of its shards needs them."""

    vectors: VectorReader
    rows: np.ndarray
    file_stamp: str

    @cached_property
    def values(self) -> np.ndarray:
        return self.vectors.gather_rows(self.rows)


@dataclass(frozen=True, eq=False)
class _VectorShard:
    gathered: _SplitVectors
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the values, so it needs no access to the file."""
        return InMemoryArray, (self._load_values().values,)

    def get_change_token(self) -> str:
        rows = self.gathered.rows[self.start : self.stop]
        identity = (self.gathered.file_stamp, self.gathered.vectors.name, hash_array(rows))
        return hashlib.sha256(ascii(identity).encode()).hexdigest()

    def compute_digest(self) -> str:
        return self._load_values().compute_digest()

    def read(self, pixels: ImagePreprocessing | None) -> tuple[np.ndarray, str]:
        return self._load_values().read(None)

    def _load_values(self) -> InMemoryArray:
        return InMemoryArray(np.asarray(self.gathered.values[self.start : self.stop]))
