"""The blob store interface, and its implementation for a local or shared directory."""

import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from orchestration.store.backends.fence import GENERATION_BLOB, Fence
from unlearn_core.errors import InputError
from unlearn_core.permissions import create_private_directory

_TEMPORARY_BLOB_PATTERN = re.compile(r"drafts/[0-9a-f]{32}")


class BlobStore(Protocol):
    """Stores blobs under names such as `records/KEY.json`. Writes are atomic."""

    readers: int
    """The useful number of concurrent small reads."""
    fence: Fence
    """Every write is checked against it, and raises `FencedError` after an erasure."""

    def check_connection(self) -> None:
        """Raises `OSError` without retrying if the backend is unreachable."""

    def get_location(self, name: str = "") -> str:
        """Returns the path or URI of the blob `name`, or by default of the root."""

    def read(self, name: str) -> bytes | None:
        """Returns the content of the blob `name`, or None if it does not exist."""

    def write(self, name: str, content: bytes) -> None:
        """Writes `content` to the blob `name`, overwriting any existing blob."""

    def create(self, name: str, content: bytes) -> bool:
        """Writes `content` only if the blob `name` does not exist, and returns whether it was written."""

    def delete(self, name: str) -> None:
        """Deletes the blob `name`, if it exists."""

    def delete_many(self, names: Collection[str]) -> None:
        """Tries to delete all `names` in any order, and then raises `OSError` if any deletion failed."""

    def delete_old_versions(self, dry_run: bool) -> int:
        """Deletes a versioned bucket's noncurrent object versions, and returns their count."""

    def list_sizes(self, directory: str) -> Iterator[tuple[str, int]]:
        """Yields the name and size of each blob under `directory`."""

    def list_write_times(self, directory: str) -> Iterator[tuple[str, float]]:
        """Yields the name of each blob under `directory`, and its write time by the store's clock."""

    def create_temporary_path(self) -> Path:
        """Returns an unused local path for a file that `upload` will take."""

    def upload(self, name: str, file: Path) -> None:
        """Moves the local `file` into the store as the blob `name`."""

    def fetch(self, name: str, refresh: bool = False) -> Path | None:
        """Returns a local copy of `name`, or None if it is missing. `refresh` bypasses the cache."""

    def prune_directories(self, directories: Iterable[str]) -> None:
        """Deletes empty directories under `directories`, whose names would outlast the deleted data."""

    def set_generation(self, generation: str) -> None:
        """Writes the generation that fences compare with, without checking `fence`."""

    def cancel_staged_writes(self, dry_run: bool) -> int:
        """Deletes all uncommitted writes, so that they fail, and returns their count."""


class LocalBlobStore:
    """A blob store in a local or shared directory. It needs hard links, which make `create` atomic."""

    readers = 1

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.fence = Fence(self.get_location(), self.read)

    def check_connection(self) -> None:
        pass

    def get_location(self, name: str = "") -> str:
        return str(self.root / name)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        temporary_path = self.create_temporary_path()
        try:
            temporary_path.write_bytes(content)
            self.upload(name, temporary_path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def create(self, name: str, content: bytes) -> bool:
        temporary_path, target = self.create_temporary_path(), self._prepare_path(name)
        try:
            temporary_path.write_bytes(content)
            self._commit(os.link, temporary_path, target)
        except FileExistsError:
            return False
        finally:
            temporary_path.unlink(missing_ok=True)
        return True

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def delete_many(self, names: Collection[str]) -> None:
        errors = []
        for name in names:
            try:
                self.delete(name)
            except OSError as error:
                errors.append(error)
        if errors:
            raise OSError(f"{len(errors):,} files could not be deleted: {errors[0]}")

    def delete_old_versions(self, dry_run: bool) -> int:
        return 0

    def list_sizes(self, directory: str) -> Iterator[tuple[str, int]]:
        for path in sorted((self.root / directory).rglob("*")):
            with suppress(FileNotFoundError):  # a temporary file can be renamed concurrently
                if path.is_file():
                    yield path.relative_to(self.root).as_posix(), path.stat().st_size

    def list_write_times(self, directory: str) -> Iterator[tuple[str, float]]:
        return ((name, (self.root / name).stat().st_mtime) for name, _ in self.list_sizes(directory))

    def create_temporary_path(self) -> Path:
        return self._prepare_path(f"drafts/{uuid.uuid4().hex}")

    def upload(self, name: str, file: Path) -> None:
        self._commit(os.replace, file, self._prepare_path(name))

    def fetch(self, name: str, refresh: bool = False) -> Path | None:
        return path if (path := self.root / name).is_file() else None

    def prune_directories(self, directories: Iterable[str]) -> None:
        for directory in directories:
            for path in sorted((self.root / directory).rglob("*"), reverse=True):
                with suppress(OSError):  # a file, or a non-empty directory
                    path.rmdir()

    def set_generation(self, generation: str) -> None:
        temporary_path = self.root / f"{GENERATION_BLOB}.{uuid.uuid4().hex}"  # mkdir needs a free block
        try:
            temporary_path.write_text(generation)
            temporary_path.replace(self.root / GENERATION_BLOB)
        finally:
            temporary_path.unlink(missing_ok=True)

    def cancel_staged_writes(self, dry_run: bool) -> int:
        staged_names = [
            name for name, _ in self.list_sizes("drafts") if _TEMPORARY_BLOB_PATTERN.fullmatch(name)
        ]
        if not dry_run:
            self.delete_many(staged_names)
        return len(staged_names)

    def _commit(self, publish: Callable[[Path, Path], None], temporary_path: Path, target: Path) -> None:
        """Checks `fence` while `temporary_path` exists, and then calls `publish`."""
        self.fence.check()
        try:
            publish(temporary_path, target)
        except FileNotFoundError:
            self.fence.check()
            raise

    def _prepare_path(self, name: str) -> Path:
        if not self.root.is_dir():
            create_private_directory(self.root)
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def open_blob_store(location: str) -> BlobStore:
    """Returns the blob store at `location`, a directory or an `s3://` prefix, without accessing it."""
    if location.startswith("s3://"):
        from orchestration.store.backends.s3_blobs import S3BlobStore

        return S3BlobStore(location)
    if "://" in location:
        raise InputError(
            f"a store is a folder or s3://BUCKET/PREFIX, not {location.partition(':')[0]}://...",
            code="unsupported_location",
        )
    return LocalBlobStore(Path(location))
