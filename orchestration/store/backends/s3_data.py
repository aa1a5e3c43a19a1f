"""Reads a user's data on S3: a prefix as a file system, and whole files through the node's cache."""

import io
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, cast

from orchestration.store.backends import s3
from orchestration.store.backends.node_cache import NodeCache
from unlearn_core.data.io.filesystem import is_hidden
from unlearn_core.errors import InputError


@dataclass(frozen=True)
class S3FileSystem:
    """The objects under an S3 prefix. An ETag identifies the content, so a listing shows any change."""

    root: str
    etags: dict[str, str] = field(default_factory=dict)
    readers = 16

    def list_directory(self, directory: str) -> list[str]:
        (_, prefix), names = s3.split_uri(uri := f"{self.root}/{directory}"), []
        for page in s3.list_pages(uri, Delimiter="/"):
            names += [entry["Prefix"].removeprefix(prefix) for entry in page.get("CommonPrefixes", ())]
            names += [entry["Key"].removeprefix(prefix) for entry in page.get("Contents", ())]
        return names

    def walk_files(self, directory: str) -> Iterator[str]:
        _, prefix = s3.split_uri(f"{self.root}/")
        for entry in s3.list_objects(f"{self.root}/{directory}"):
            name = entry["Key"].removeprefix(prefix)
            if not name.endswith("/") and not is_hidden(name):  # skips directory markers
                self.etags[name] = entry["ETag"]
                yield name

    def find_missing(self, names: Sequence[str]) -> list[str]:
        requested_names, (_, prefix) = set(names), s3.split_uri(f"{self.root}/")
        for entry in s3.list_objects(f"{self.root}/"):
            if (name := entry["Key"].removeprefix(prefix)) in requested_names:
                self.etags[name] = entry["ETag"]
        return [name for name in names if name not in self.etags]

    def restrict_to(self, names: Sequence[str]) -> "S3FileSystem":
        return S3FileSystem(self.root, {name: self.etags[name] for name in names if name in self.etags})

    def get_change_token(self, name: str) -> str:
        if name not in self.etags:
            raise FileNotFoundError(f"{self.root}/{name} does not exist")
        return self.etags[name]

    def compute_digest(self, name: str) -> bytes:
        return self.get_change_token(name).encode()

    def read(self, name: str) -> tuple[bytes, bytes]:
        content, etag = s3.get_object(f"{self.root}/{name}")
        return content, etag.encode()

    def open(self, name: str, whole: bool = False) -> BinaryIO:
        """Opens the cached copy of `name`, which `whole` downloads. Without one, each read is a request."""
        remote, cache = _S3ObjectReader(f"{self.root}/{name}", self.get_change_token(name)), NodeCache()
        versioned_uri = f"{remote.uri}#etag={remote.etag}"
        with suppress(FileNotFoundError):  # the cache can evict a copy concurrently
            return (
                cache.get(versioned_uri, remote.download) if whole else cache.get_path(versioned_uri)
            ).open("rb")
        return cast(BinaryIO, remote)


class _S3ObjectReader(io.RawIOBase):
    """A seekable binary file that reads one version of an S3 object."""

    def __init__(self, uri: str, etag: str) -> None:
        self.uri, self.etag, self._position = uri, etag, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (
            offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        byte_range = f"bytes={self._position}-{self._position + count - 1}"
        buffer[:count] = self._read_body(lambda body: body.read(), Range=byte_range)
        self._position += count
        return count

    def download(self, path: Path) -> None:
        """Copies the whole object to `path`, in one request."""

        def copy_body(body: Any) -> None:
            with path.open("wb") as file:
                shutil.copyfileobj(body, file, 2**20)

        self._read_body(copy_body)

    @cached_property
    def _size(self) -> int:
        return s3.call_with_retries(
            self.uri, lambda: s3.get_client().head_object(**s3.to_object_arguments(self.uri))
        )["ContentLength"]

    def _read_body[T](self, consume: Callable[[Any], T], **options: str) -> T:
        def send_request() -> T:
            return consume(
                s3.get_client().get_object(**s3.to_object_arguments(self.uri), IfMatch=self.etag, **options)[
                    "Body"
                ]
            )

        try:
            return s3.call_with_retries(self.uri, send_request)
        except FileExistsError as error:
            raise InputError(
                f"{self.uri} changed while it was being read; run the command again", code="data_changed"
            ) from error


def is_directory(uri: str) -> bool:
    """Whether any object exists under the prefix `uri`."""
    return bool(next(s3.list_pages(f"{uri.rstrip('/')}/", 0, MaxKeys=1)).get("Contents"))


def open_parent_file_system(uri: str) -> tuple[S3FileSystem, str]:
    """Returns a file system that contains only the file `uri`, and the file's name in it."""
    root, _, name = uri.rpartition("/")
    return S3FileSystem(root, {name: get_versioned_uri(uri).rpartition("#etag=")[2]}), name


def open_file_system(uri: str) -> S3FileSystem:
    file_system = S3FileSystem(uri.rstrip("/"))
    s3.check_connection(f"{file_system.root}/")
    if not file_system.list_directory(""):
        raise InputError(f"there is nothing below {file_system.root}/", code="missing_path")
    return file_system


def get_versioned_uri(uri: str, timeout_seconds: float = s3.RETRY_TIMEOUT_SECONDS) -> str:
    """Returns `uri` with its current ETag appended, which is its key in the node's cache."""
    head = s3.call_with_retries(
        uri, lambda: s3.get_client().head_object(**s3.to_object_arguments(uri)), timeout_seconds
    )
    return f"{uri}#etag={head['ETag']}"


def download_file(uri: str) -> tuple[Path, str]:
    """Returns the path of a cached copy of `uri`, and its versioned URI."""

    def download_to(temporary_path: Path) -> None:
        s3.call_with_retries(
            uri,
            lambda: s3.get_client().download_file(
                **s3.to_object_arguments(uri), Filename=str(temporary_path)
            ),
        )
        if get_versioned_uri(uri) != versioned_uri:
            raise InputError(
                f"{uri} changed while it was being read; run the command again", code="data_changed"
            )

    s3.check_connection(uri)
    return NodeCache().get(versioned_uri := get_versioned_uri(uri), download_to), versioned_uri
