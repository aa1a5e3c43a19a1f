"""Each sweep has a directory in the store for its manifest, latest results, report and logs."""

import json
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from orchestration.store.records import Store, hash_json


def to_directory_name(name: str) -> str:
    """Returns `name` if it is valid on every file system, or else a sanitized form with a hash."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,79}", name):
        return name
    return f"{re.sub(r'[^a-z0-9]+', '-', name.lower()).strip('-')[:60] or 'sweep'}.{hash_json(name)[:12]}"


def _parse_json(content: bytes | None) -> dict[str, Any] | None:
    """Parses `content`. Returns None if it is missing or damaged, since these files can be regenerated."""
    try:
        return json.loads(content or b"null")
    except ValueError:
        return None


def list_sweep_names(store: Store) -> list[str]:
    """Returns the names of the sweeps in `store`, from `name.json` or else from the manifest."""
    names = []
    for directory in {
        name.split("/")[1] for name, _ in store.blobs.list_sizes("sweeps") if name.count("/") > 1
    }:
        for file in ("name.json", "manifest.json"):
            if content := _parse_json(store.blobs.read(f"sweeps/{directory}/{file}")):
                names.append(content["name"])
                break
    return sorted(names)


class SweepDirectory:
    """One sweep's directory. A *file* name is relative to it, and a *blob* name to the store's root."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name, self._prefix = store, name, f"sweeps/{to_directory_name(name)}"

    def get_blob_name(self, file: str) -> str:
        return f"{self._prefix}/{file}"

    def get_location(self, file: str) -> str:
        return self.store.blobs.get_location(self.get_blob_name(file))

    def list_files(self, directory: str) -> list[str]:
        return [
            name.removeprefix(self.get_blob_name(""))
            for name, _ in self.store.blobs.list_sizes(self.get_blob_name(directory))
        ]

    def list_blobs(self) -> dict[str, int]:
        """Returns each blob's size by name. The manifest is last, because it identifies the others' data."""
        sizes = self.store.blobs.list_sizes(self._prefix)
        return dict(sorted(sizes, key=lambda blob: blob[0] == self.get_blob_name("manifest.json")))

    def read(self, file: str) -> dict[str, Any] | None:
        """Returns the parsed JSON of `file`, or None if it is missing or damaged."""
        return _parse_json(self.store.blobs.read(self.get_blob_name(file)))

    def write(self, file: str, content: Mapping[str, object] | str) -> None:
        text = content if isinstance(content, str) else json.dumps(content, allow_nan=False)
        self.store.blobs.write(self.get_blob_name(file), text.encode())


MAX_LOG_COUNT = 20
_LOG_HEADER_PREFIX = "Versions of data:"


class LogFile:
    """The stored log of one run. Creating one deletes the oldest, so a sweep has at most `MAX_LOG_COUNT`.

    A log can quote the user's data, so its first line lists `version_ids`. A removal can then find it even
    after the sweep has changed to other data.

    Args:
        directory: The sweep's directory.
        version_ids: The ids of the data versions that the run uses.
    """

    def __init__(self, directory: SweepDirectory, version_ids: Collection[str]) -> None:
        self._directory, self._header = directory, " ".join([_LOG_HEADER_PREFIX, *sorted(version_ids)])
        self._name = f"logs/{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:4]}.log"
        self.location = directory.get_location(self._name)
        for name in sorted(directory.list_files("logs"), reverse=True)[MAX_LOG_COUNT - 1 :]:
            directory.store.blobs.delete(directory.get_blob_name(name))

    def write(self, text: str) -> None:
        """Replaces the whole log, since S3 cannot append."""
        self._directory.write(self._name, f"{self._header}\n{text}")


def find_logs_of_other_versions(
    directory: SweepDirectory, version_ids: set[str]
) -> Iterator[tuple[str, int]]:
    """Yields the blob name and size of each log that may quote data outside `version_ids`."""
    blobs = directory.store.blobs
    for name, size in list(blobs.list_sizes(directory.get_blob_name("logs"))):
        header = (blobs.read(name) or b"").partition(b"\n")[0].decode(errors="replace")
        if not (
            header.startswith(_LOG_HEADER_PREFIX)
            and version_ids.issuperset(header.removeprefix(_LOG_HEADER_PREFIX).split())
        ):
            yield name, size
