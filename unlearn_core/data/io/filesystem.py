"""Reads the files and images under a root directory. `orchestration` adds a file system for S3."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from unlearn_core.data.io.encoded_images import EncodedImages, FileLoader
from unlearn_core.errors import InputError

IMAGE_EXTENSIONS = frozenset("jpg jpeg jfif jp2 png webp bmp gif tif tiff ppm pgm pbm avif heic heif".split())  # noqa: SIM905


class FileSystem(Protocol):
    """The files under one root.

    Names are relative to the root, with forward slashes. A directory's name ends in a slash.
    """

    @property
    def root(self) -> str:
        """The path or URI, as messages show it."""

    @property
    def readers(self) -> int:
        """How many reads to have in flight for each core."""

    def list_directory(self, directory: str) -> list[str]:
        """Returns the names of the files and directories directly in `directory`."""

    def walk_files(self, directory: str) -> Iterator[str]:
        """Yields the names of all files under `directory`, except hidden ones."""

    def find_missing(self, names: Sequence[str]) -> list[str]:
        """Looks up `names` that `walk_files` has not listed, and returns those that do not exist."""

    def restrict_to(self, names: Sequence[str]) -> "FileSystem":
        """Returns a file system that is small to serialize, and can still read `names`."""

    def get_change_token(self, name: str) -> str:
        """Returns a cheap token that changes whenever the file `name` does."""

    def compute_digest(self, name: str) -> bytes:
        """Returns a hash that identifies the content of the file `name`."""

    def read(self, name: str) -> tuple[bytes, bytes]:
        """Returns the content and the digest of the file `name`."""

    def open(self, name: str, whole: bool = False) -> BinaryIO:
        """Opens the large file `name` for random access. `whole` means that all of it will be read."""


def is_hidden(name: str) -> bool:
    """Whether the path `name`, or any directory in it, is hidden or was added by a macOS archiver."""
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def is_image_name(name: str) -> bool:
    """Whether the path `name` has the extension of an image format."""
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS and "." in name


@dataclass(frozen=True)
class LocalFileSystem:
    """The files under a local directory.

    Paths are plain strings here: a Path for each of a million files costs more than the system call.
    """

    root: str
    readers = 1

    def list_directory(self, directory: str) -> list[str]:
        try:
            with os.scandir(f"{self.root}/{directory}") as entries:
                return [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries]
        except OSError as error:
            raise self._build_read_error(directory, error) from error

    def walk_files(self, directory: str) -> Iterator[str]:
        for name in self.list_directory(directory):
            if is_hidden(name):
                continue
            if name.endswith("/"):
                yield from self.walk_files(directory + name)
            else:
                yield directory + name

    def find_missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not os.path.isfile(f"{self.root}/{name}")]  # noqa: PTH113

    def restrict_to(self, names: Sequence[str]) -> "LocalFileSystem":
        return self

    def get_change_token(self, name: str) -> str:
        """Returns a file's size and times. Its change time moves with each write, and cannot be reset."""
        try:
            status = os.stat(f"{self.root}/{name}")  # noqa: PTH116
        except OSError as error:
            raise self._build_read_error(name, error) from error
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def compute_digest(self, name: str) -> bytes:
        _, digest = self.read(name)
        return digest

    def read(self, name: str) -> tuple[bytes, bytes]:
        try:
            with open(f"{self.root}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                content = file.read()
        except OSError as error:
            raise self._build_read_error(name, error) from error
        return content, hashlib.sha256(content).digest()

    def open(self, name: str, whole: bool = False) -> BinaryIO:
        try:
            return Path(f"{self.root}/{name}").open("rb")
        except OSError as error:
            raise self._build_read_error(name, error) from error

    def _build_read_error(self, name: str, error: OSError) -> InputError:
        return InputError(f"cannot read {Path(self.root, name)}: {error.strerror}", code="unreadable_file")


@dataclass(frozen=True, eq=False)
class ImageFiles(EncodedImages):
    """Image files of a file system. A failure to open one is reported like a failure to decode it."""

    filesystem: FileSystem
    names: Sequence[str]

    @property
    def root(self) -> str:
        return self.filesystem.root

    @property
    def readers(self) -> int:  # type: ignore[override]
        return self.filesystem.readers

    def __len__(self) -> int:
        return len(self.names)

    def describe_location(self, row: int) -> str:
        return f"{self.root}/{self.names[row]}"

    def select_rows(self, rows: np.ndarray) -> "ImageFiles":
        names = self._get_names(rows)
        return ImageFiles(self.filesystem.restrict_to(names), names)

    def iter_loaders(self) -> Iterator[tuple[int, FileLoader]]:
        return ((row, partial(self._load_file, row)) for row in range(len(self)))

    def get_change_token(self) -> str:
        tokens = [
            self.root,
            *((name, _call_or_default(self.filesystem.get_change_token, name, "")) for name in self.names),
        ]
        return hashlib.sha256(ascii(tokens).encode()).hexdigest()

    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]:
        return [
            _call_or_default(self.filesystem.compute_digest, name, ascii(name).encode())
            for name in self._get_names(rows)
        ]

    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray:
        if not isinstance(
            self.filesystem, LocalFileSystem
        ):  # where a digest costs no read, sizes would save nothing
            return np.zeros(len(rows), np.int64)
        sizes = (_call_or_default(os.path.getsize, self.describe_location(row), -1) for row in rows.tolist())
        return np.fromiter(sizes, np.int64, len(rows))

    def _load_file(self, row: int) -> tuple[bytes, bytes]:
        try:
            return self.filesystem.read(self.names[row])
        except (InputError, FileNotFoundError) as error:
            reason = getattr(error.__cause__, "strerror", None) or "it does not exist"
            raise InputError(
                f"{self.describe_location(row)} is not a readable image: {reason}", code="unreadable_image"
            ) from error

    def _get_names(self, rows: np.ndarray) -> list[str]:
        return [self.names[row] for row in rows.tolist()]


def _call_or_default[T](function: Callable[[str], T], name: str, default: T) -> T:
    try:
        return function(name)
    except (InputError, OSError):
        return default
