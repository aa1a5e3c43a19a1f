"""Each node has a bounded cache of files from S3. Its workers share it, so a file is downloaded once."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from unlearn_core.errors import InputError
from unlearn_core.temporary_directories import active_guards, check_guards, get_cache_root


class NodeCache:
    """An LRU cache of files whose URIs have immutable content.

    Args:
        store_location: The store whose erasures delete the temporary files, as those of `active_guards` do.
    """

    def __init__(self, store_location: str | None = None) -> None:
        self.root = get_cache_root() / "s3"
        self._store_locations = [store_location] if store_location else []

    def create_temporary_path(self) -> Path:
        """Returns an unused path, whose name contains the process id and a hash of each store's location."""
        locations = [*self._store_locations, *(guard.location for guard in active_guards)]
        name = "-".join([str(os.getpid()), uuid.uuid4().hex, *sorted(set(map(_hash_location, locations)))])
        return self._create_directory("drafts") / name

    def get(self, uri: str, download: Callable[[Path], None]) -> Path:
        """Returns the cached copy of `uri`. On a miss, `download` is first called with a path to write."""
        path = self.get_path(uri)
        with FileLock(self._create_directory("locks") / path.name[:2]):
            try:
                os.utime(path)
            except FileNotFoundError:
                temporary_path = self.create_temporary_path()
                try:
                    download(temporary_path)
                    check_guards()
                    self.put(uri, temporary_path)
                finally:
                    temporary_path.unlink(missing_ok=True)
        return path

    def put(self, uri: str, file: Path) -> None:
        """Moves `file` into the cache and evicts older files. It is kept even if it exceeds the capacity."""
        name = self.get_path(uri).name
        (self._create_directory("origins") / name).write_text(uri, encoding="utf-8")
        new_path = file.replace(self._create_directory("files") / name)
        entries = []
        for path in new_path.parent.iterdir():
            with suppress(FileNotFoundError):
                entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        used_bytes = sum(size for _, size, _ in entries)
        max_bytes = self._get_max_bytes(used_bytes)
        for _, size, path in sorted(entries):
            if used_bytes > max_bytes and path != new_path:
                self.delete_path(path)  # existing memory maps stay valid
                used_bytes -= size

    def evict(self, uri: str) -> None:
        self.delete_path(self.get_path(uri))

    def delete_path(self, path: Path) -> None:
        """Deletes `path`, which is a cached file, a temporary file or a temporary directory."""
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
        (self.root / "origins" / path.name).unlink(missing_ok=True)

    def get_path(self, uri: str) -> Path:
        return self.root / "files" / hashlib.sha256(uri.encode()).hexdigest()

    def list_origins(self) -> dict[Path, str | None]:
        """Returns each cached file, with its URI where that is known."""
        uri_by_path: dict[Path, str | None] = {}
        for path in self.root.glob("files/*"):
            uri_by_path[path] = None
            with suppress(FileNotFoundError):
                uri = (self.root / "origins" / path.name).read_text(encoding="utf-8", errors="replace")
                uri_by_path[path] = uri if self.get_path(uri) == path else None
        return uri_by_path

    def find_stale_temporary_paths(self, store_location: str) -> list[Path]:
        """Returns the temporary paths of terminated processes, and all those of `store_location`."""
        return [
            path
            for path in self.root.glob("drafts/*")
            if _hash_location(store_location) in path.name or not _is_running(path.name.partition("-")[0])
        ]

    def _get_max_bytes(self, used_bytes: int) -> float:
        """Returns UNLEARN_CACHE_GB in bytes, or else half of the free disk space plus `used_bytes`."""
        gigabytes = os.environ.get("UNLEARN_CACHE_GB")
        try:
            return (
                float(gigabytes) * 1e9 if gigabytes else (shutil.disk_usage(self.root).free + used_bytes) / 2
            )
        except ValueError as error:
            raise InputError(
                f"UNLEARN_CACHE_GB must be a number, not {gigabytes!r}", code="invalid_value"
            ) from error

    def _create_directory(self, name: str) -> Path:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds training data
        (self.root / name).mkdir(exist_ok=True)
        return self.root / name


def _hash_location(store_location: str) -> str:
    return hashlib.sha256(os.fsencode(store_location)).hexdigest()[:16]


def _is_running(process_id: str) -> bool:
    try:
        os.kill(int(process_id), 0)  # signal 0 only checks that the process exists
    except (ValueError, OverflowError, ProcessLookupError):
        return False
    except PermissionError:  # the process belongs to another user
        pass
    return True
