"""The blob store for S3, on AWS or any compatible endpoint."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from orchestration.store.backends import s3_deletion
from orchestration.store.backends.fence import GENERATION_BLOB, Fence
from orchestration.store.backends.node_cache import NodeCache
from orchestration.store.backends.s3 import (
    CONNECTION_COUNT,
    call_with_retries,
    check_connection,
    get_client,
    get_object,
    list_objects,
    list_pages,
    split_uri,
    to_object_arguments,
)

_STORE_BLOB_PATTERN = re.compile(
    r"(records|tensors|checkpoints|damaged|probes|row-numbers|ids|scans|sweeps|mlflow/artifacts)/.+"
    r"|(data|tracking|identities)/[0-9a-f]{32}\.json",
    re.DOTALL,
)


def is_store_blob(name: str) -> bool:
    """Whether `name` is one of the store's blobs, and not a user's file under the same prefix."""
    return _STORE_BLOB_PATTERN.fullmatch(name) is not None


_MIN_PART_BYTES, _MAX_PART_COUNT = 8 * 2**20, 10_000


class S3BlobStore:
    """A blob store under an S3 prefix, whose files are cached on this node."""

    readers = CONNECTION_COUNT

    def __init__(self, uri: str) -> None:
        self._uri, self._cache = uri.rstrip("/"), NodeCache(uri.rstrip("/"))
        _, self._prefix = split_uri(f"{self._uri}/")
        self.fence = Fence(self._uri, self.read)

    def get_location(self, name: str = "") -> str:
        return f"{self._uri}/{name}" if name else self._uri

    def check_connection(self) -> None:
        check_connection(self.get_location("format.json"))

    def read(self, name: str) -> bytes | None:
        try:
            return get_object(self.get_location(name))[0]
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        self._upload_multipart(name, len(content), lambda offset, size: content[offset : offset + size])

    def create(self, name: str, content: bytes) -> bool:
        try:
            self._upload_multipart(
                name, len(content), lambda offset, size: content[offset : offset + size], "*"
            )
        except FileExistsError:
            return False
        return True

    def delete(self, name: str) -> None:
        self._cache.evict(self.get_location(name))
        self._call_operation(name, get_client().delete_object)

    def delete_many(self, names: Collection[str]) -> None:
        for name in names:
            self._cache.evict(self.get_location(name))
        s3_deletion.delete_objects(self._uri, ({"Key": self._prefix + name} for name in names))

    def delete_old_versions(self, dry_run: bool) -> int:
        return s3_deletion.delete_old_versions(f"{self._uri}/", is_store_blob, dry_run)

    def list_sizes(self, directory: str) -> Iterator[tuple[str, int]]:
        for entry in list_objects(self.get_location(f"{directory}/")):
            yield entry["Key"].removeprefix(self._prefix), entry["Size"]

    def list_write_times(self, directory: str) -> Iterator[tuple[str, float]]:
        for entry in list_objects(self.get_location(f"{directory}/")):
            yield entry["Key"].removeprefix(self._prefix), entry["LastModified"].timestamp()

    def create_temporary_path(self) -> Path:
        return self._cache.create_temporary_path()

    def upload(self, name: str, file: Path) -> None:
        def read_part(offset: int, size: int) -> bytes:
            with file.open("rb") as stream:
                stream.seek(offset)
                return stream.read(size)

        self._upload_multipart(name, file.stat().st_size, read_part)
        self._cache.put(self.get_location(name), file)

    def fetch(self, name: str, refresh: bool = False) -> Path | None:
        if refresh:
            self._cache.evict(self.get_location(name))
        try:
            return self._cache.get(
                self.get_location(name),
                lambda temporary_path: self._call_operation(
                    name, get_client().download_file, Filename=str(temporary_path)
                ),
            )
        except FileNotFoundError:
            return None

    def prune_directories(self, directories: Iterable[str]) -> None:
        pass

    def set_generation(self, generation: str) -> None:
        self._call_operation(GENERATION_BLOB, get_client().put_object, Body=generation.encode())

    def cancel_staged_writes(self, dry_run: bool) -> int:
        uploads = [
            (name, upload_id) for name, upload_id in self.list_unfinished_uploads() if is_store_blob(name)
        ]
        for name, upload_id in () if dry_run else uploads:
            with suppress(FileNotFoundError):  # its writer has just completed or aborted it
                self._call_operation(name, get_client().abort_multipart_upload, UploadId=upload_id)
        return len(uploads)

    def list_unfinished_uploads(self) -> Iterator[tuple[str, str]]:
        """Yields the name and id of each multipart upload that was neither completed nor aborted."""
        # The whole bucket is listed, because MinIO takes a prefix here for an object's full name.
        bucket_uri = f"s3://{split_uri(self._uri)[0]}"
        for page in list_pages(bucket_uri, operation="ListMultipartUploads"):
            for upload in page.get("Uploads", ()):
                if upload["Key"].startswith(self._prefix):
                    yield upload["Key"].removeprefix(self._prefix), upload["UploadId"]

    def _upload_multipart(
        self,
        name: str,
        size: int,
        read_part: Callable[[int, int], bytes],
        if_none_match: str | None = None,
        retry: bool = True,
    ) -> None:
        """Writes a blob of any size as a multipart upload, which unlike `PutObject` an erasure can abort.

        Args:
            name: The blob's name.
            size: Its length in bytes.
            read_part: Returns its content, given an offset and a length.
            if_none_match: With `*`, `FileExistsError` is raised if the blob exists.
            retry: Whether to start again if the upload disappears without an erasure.
        """
        uses_checksums = get_client().meta.config.request_checksum_calculation == "when_supported"
        checksum = {"ChecksumAlgorithm": "CRC32"} if uses_checksums else {}
        upload_id = self._call_operation(name, get_client().create_multipart_upload, **checksum)["UploadId"]
        request = partial(self._call_operation, name, UploadId=upload_id)
        part_size = max(_MIN_PART_BYTES, -(-size // _MAX_PART_COUNT))

        def upload_part(index: int) -> dict[str, Any]:
            body = read_part(index * part_size, part_size)
            response = request(get_client().upload_part, PartNumber=index + 1, Body=body, **checksum)
            identity = {key: response[key] for key in ("ETag", "ChecksumCRC32") if key in response}
            return {"PartNumber": index + 1, **identity}

        try:
            self.fence.check()
            with ThreadPoolExecutor(CONNECTION_COUNT // 2) as pool:
                parts = list(pool.map(upload_part, range(max(1, -(-size // part_size)))))
            condition = {"IfNoneMatch": if_none_match} if if_none_match else {}
            request(get_client().complete_multipart_upload, MultipartUpload={"Parts": parts}, **condition)
        except BaseException as error:
            abort = partial(
                get_client().abort_multipart_upload, **to_object_arguments(self.get_location(name))
            )
            with suppress(OSError):
                call_with_retries(self.get_location(name), partial(abort, UploadId=upload_id), 0)
            if not (isinstance(error, FileNotFoundError) and retry):
                raise
            # The upload was aborted, or it was completed by a request whose response was lost.
            self.fence.check()
            self._upload_multipart(name, size, read_part, if_none_match, retry=False)

    def _call_operation(self, name: str, operation: Callable[..., Any], **options: Any) -> Any:
        return call_with_retries(
            self.get_location(name),
            partial(operation, **to_object_arguments(self.get_location(name)), **options),
        )
