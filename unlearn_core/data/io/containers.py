"""Images stored inside container files, such as tar shards and Parquet parts.

Each container is scanned once, for its rows' labels, offsets and digests. A plan needs only the scans, so
the images are read sequentially by the process that decodes them.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import IO, TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import torch

from unlearn_core.data.catalog import split_row_numbers
from unlearn_core.data.dataset_view import InputArray
from unlearn_core.data.images.decoding import preview_image, read_raw_values
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.encoded_images import EncodedImages, FileLoader
from unlearn_core.data.io.filesystem import FileSystem
from unlearn_core.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

OFFSET, LENGTH, DIGEST, KEY = " place", " length", " digest", " key"
"""The columns that every scan has. The leading space avoids collisions with the user's columns."""
_MIN_SHARD_ROWS = 128
"""A shard ends where a container does, unless it would have fewer rows than this."""


class ImageExtractor(Protocol):
    """Reads images at the offsets that a scan found."""

    def extract(
        self, tree: FileSystem, name: str, offsets: np.ndarray, lengths: np.ndarray, is_seekable: bool
    ) -> Iterator[bytes]:
        """Yields the images of the file `name` at ascending `offsets`, of `lengths` bytes.

        `is_seekable` is the scan's finding that one image can be read without reading other bytes.
        """


class Container(ImageExtractor, Protocol):
    """A file format that holds images."""

    @property
    def stored_name(self) -> str:
        """Every option that affects a scan. It enters the names of stored scans, so its form is fixed."""

    def scan(self, tree: FileSystem, name: str, skim: bool) -> "pa.Table":
        """Lists a file's rows, with `ScanBuilder`.

        Args:
            tree: The file system that holds the file.
            name: The file's path in it.
            skim: Whether to skip the images' content, so that their digests are placeholders.
        """


Scanner = Callable[[Container, FileSystem, Sequence[str]], "list[pa.Table]"]
"""Returns the scans of the named files of a file system."""


def scan_in_process(container: Container, filesystem: FileSystem, names: Sequence[str]) -> "list[pa.Table]":
    """Scans the files `names` of `filesystem` in threads of this process."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(lambda name: container.scan(filesystem, name, skim=False), names))


class ScanBuilder:
    """Collects the offset, length and digest of each image of one file, and decodes the first few."""

    def __init__(self, filesystem: FileSystem, name: str, skim: bool) -> None:
        self._version, self._preview_count = f"{name} {filesystem.get_change_token(name)}", 1 if skim else 8
        self._columns: dict[str, list[Any]] = {OFFSET: [], LENGTH: [], DIGEST: []}
        self._sizes: list[tuple[int, int]] = []
        self._is_high_bit_depth = False

    @property
    def needs_content(self) -> bool:
        """Whether the next image's content is needed even with `skim`."""
        return len(self._sizes) < self._preview_count

    def add_image(self, offset: int, length: int, content: bytes | None) -> None:
        """Records the image of `length` bytes at `offset`. `content` is None if it was skipped."""
        hash_input = ascii((self._version, offset)).encode() if content is None else content
        for name, value in (
            (OFFSET, offset),
            (LENGTH, length),
            (DIGEST, hashlib.sha256(hash_input).digest()),
        ):
            self._columns[name].append(value)
        if content is not None and self.needs_content:
            with suppress(InputError):  # it is reported when the data is decoded
                self._sizes.append(preview_image(content, "").size)
                self._is_high_bit_depth |= read_raw_values(content, "") is not None

    def build_table(self, columns: dict[str, Any], **file_metadata: object) -> "pa.Table":
        """Returns the scan.

        Args:
            columns: `KEY`, which names each image within its file, and the columns that have a role.
            file_metadata: JSON values that `read_scan_metadata` returns.
        """
        import pyarrow as pa

        types = {OFFSET: pa.int64(), LENGTH: pa.int64(), DIGEST: pa.binary(32)}
        image_columns = {name: pa.array(values, types[name]) for name, values in self._columns.items()}
        metadata = json.dumps({**file_metadata, "sizes": self._sizes, "is_deep": self._is_high_bit_depth})
        return pa.table({**image_columns, **columns}, metadata={"scan": metadata})


def read_scan_metadata(scan: "pa.Table") -> dict[str, Any]:
    """Returns the file-level metadata of `scan`."""
    return json.loads(scan.schema.metadata[b"scan"])


@dataclass(frozen=True, eq=False)
class ContainerImages(EncodedImages):
    """Images inside container files of one format. Each array has an entry for each image."""

    container: ImageExtractor
    filesystem: FileSystem
    names: Sequence[str]
    """The files."""
    seekable: Sequence[bool]
    """For each file, whether one image can be read without reading other bytes."""
    file: np.ndarray
    """Indices into `names`."""
    offsets: np.ndarray
    lengths: np.ndarray
    hashes: np.ndarray
    """[n, 32] uint8."""
    keys: np.ndarray
    """Each image's name within its file, or None."""
    seen_sizes: Sequence[tuple[int, int]] = ()
    may_be_deep: bool = False
    rehashes: bool = True
    """Whether loaders hash what they read. If not, the caller must check that the files are as scanned."""

    @classmethod
    def from_scans(
        cls, container: Container, filesystem: FileSystem, names: Sequence[str], scans: "Sequence[pa.Table]"
    ) -> Self:
        def concatenate_column(name: str) -> np.ndarray:
            return np.concatenate([scan[name].to_numpy() for scan in scans])

        scan_metadata = [read_scan_metadata(scan) for scan in scans]
        hashes = b"".join(b"".join(scan[DIGEST].to_pylist()) for scan in scans)
        return cls(
            container,
            filesystem,
            names,
            # Scans of earlier releases lack the entry.
            [
                metadata.get("is_seekable", name.lower().endswith(".tar"))
                for name, metadata in zip(names, scan_metadata, strict=True)
            ],
            np.repeat(np.arange(len(scans)), [len(scan) for scan in scans]),
            concatenate_column(OFFSET),
            concatenate_column(LENGTH),
            np.frombuffer(hashes, np.uint8).reshape(-1, 32),
            concatenate_column(KEY),
            [(width, height) for metadata in scan_metadata for width, height in metadata["sizes"]],
            any(metadata["is_deep"] for metadata in scan_metadata),
        )

    @property
    def root(self) -> str:
        return self.filesystem.root

    def __len__(self) -> int:
        return len(self.file)

    def describe_location(self, row: int) -> str:
        return f"{self.keys[row] or f'row {self.offsets[row]}'} in {self.root}/{self.names[self.file[row]]}"

    def select_rows(self, rows: np.ndarray) -> Self:
        used_file_indices, file_indices = np.unique(self.file[rows], return_inverse=True)
        names = [self.names[file_index] for file_index in used_file_indices.tolist()]
        arrays = {name: getattr(self, name)[rows] for name in ("offsets", "lengths", "hashes", "keys")}
        seekable = [self.seekable[file_index] for file_index in used_file_indices.tolist()]
        filesystem = self.filesystem.restrict_to(names)
        return replace(
            self,
            filesystem=filesystem,
            names=names,
            seekable=seekable,
            file=file_indices,
            seen_sizes=(),
            **arrays,
        )

    def split_into_shards(self, rows: np.ndarray) -> list[Self]:
        """Keeps each container's `rows` together, so that a worker reads one range of a file."""
        if not len(rows):
            return []
        max_rows, boundaries = len(split_row_numbers(rows)[0]), [0]
        for start in (np.flatnonzero(np.diff(self.file[rows])) + 1).tolist():
            if start - boundaries[-1] >= _MIN_SHARD_ROWS:
                boundaries.append(start)
        runs = (rows[start:stop] for start, stop in pairwise([*boundaries, len(rows)]))
        return [
            self.select_rows(part) for run in runs for part in np.array_split(run, -(-len(run) // max_rows))
        ]

    def get_change_token(self) -> None:
        return None

    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]:
        return [digest.tobytes() for digest in self.hashes[rows]]

    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray:
        return self.lengths[rows]

    @cached_property
    def typical_sizes(self) -> list[tuple[int, int]]:
        return list(self.seen_sizes) or super().typical_sizes

    def load_inputs(self, rows: np.ndarray, pixels: ImagePreprocessing | None) -> InputArray:
        if all(self.seekable):
            return super().load_inputs(rows, pixels)
        selected = self.select_rows(rows)
        return EncodedImages.load_inputs(
            replace(selected, container=_SpooledContainer(selected)), np.arange(len(rows)), pixels
        )

    def iter_chunks(self, row_count: int) -> Iterator[tuple[np.ndarray, EncodedImages]]:
        order, loaders = np.lexsort((self.offsets, self.file)), self.iter_loaders()
        for start in range(0, len(order), row_count):
            chunk = self.select_rows(rows := order[start : start + row_count])
            if not all(self.seekable):  # each worker would read the file up to its chunk
                contents = {
                    (self.names[self.file[row]], self.offsets[row]): load()[0]
                    for row, load in islice(loaders, len(rows))
                }
                chunk = replace(chunk, container=_InMemoryContainer(contents))
            yield rows, chunk

    def iter_loaders(self) -> Iterator[tuple[int, FileLoader]]:
        order = np.lexsort((self.offsets, self.file))
        for rows in filter(len, np.split(order, np.flatnonzero(np.diff(self.file[order])) + 1)):
            name, is_seekable = self.names[self.file[rows[0]]], self.seekable[self.file[rows[0]]]
            contents = self.container.extract(
                self.filesystem, name, self.offsets[rows], self.lengths[rows], is_seekable
            )
            for row, content in zip(rows.tolist(), contents, strict=True):
                yield row, partial(self._attach_digest, row, content)

    def _attach_digest(self, row: int, content: bytes) -> tuple[bytes, bytes]:
        return content, hashlib.sha256(content).digest() if self.rehashes else self.hashes[row].tobytes()


@dataclass(frozen=True)
class _InMemoryContainer:
    """Images that have been extracted, by file name and offset."""

    contents: dict[tuple[str, int], bytes]

    def extract(
        self, tree: FileSystem, name: str, offsets: np.ndarray, lengths: np.ndarray, is_seekable: bool
    ) -> Iterator[bytes]:
        return (self.contents[name, offset] for offset in offsets.tolist())


class _SpooledContainer:
    """Makes non-seekable containers seekable, by copying `images` to an anonymous temporary file."""

    def __init__(self, images: ContainerImages) -> None:
        self._images, self._spans = images, dict[tuple[str, int], tuple[int, int]]()

    @cached_property
    def _file(self) -> IO[bytes]:
        images, file = self._images, tempfile.TemporaryFile()  # noqa: SIM115
        for row, load in images.iter_loaders():
            self._spans[images.names[images.file[row]], images.offsets[row]] = (
                file.tell(),
                file.write(load()[0]),
            )
        return file

    def extract(
        self, tree: FileSystem, name: str, offsets: np.ndarray, lengths: np.ndarray, is_seekable: bool
    ) -> Iterator[bytes]:
        file = self._file
        for offset in offsets.tolist():
            start, length = self._spans[name, offset]
            file.seek(start)
            yield file.read(length)

    def __del__(self) -> None:
        if "_file" in vars(self):
            self._file.close()
