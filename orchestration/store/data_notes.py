"""Data notes list the shards of each version of a data set, so that its derived records can be found."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath

from orchestration.store.records import Store, hash_json, to_canonical_json

_NOTE_NAME_PATTERN = re.compile(r"data/[0-9a-f]{32}\.json")
_SUBMITTED_PATH_PATTERN = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/(?:files/)?(.*)")


@dataclass(frozen=True)
class DataNote:
    """Describes one version of a data set as one sweep used it. A version can have several notes."""

    id: str
    source: str
    """The data's name, path or URI."""
    rows: int
    contents: Sequence[str]
    """The digest of each shard."""
    splits: Sequence[str]
    """The keys of the splits that were made of those shards."""
    downloads: Sequence[str] = ()
    """The S3 files that the sweep names, of which nodes keep copies."""

    @property
    def label(self) -> str:
        return f"{self.source} ({self.id})"

    def write(self, store: Store) -> None:
        note = asdict(self)
        store.blobs.create(f"data/{hash_json(note)[:32]}.json", to_canonical_json(note))


def compute_version_id(shard_digests: Sequence[str]) -> str:
    return hash_json(shard_digests)[:12]


def read_notes(store: Store) -> dict[str, DataNote]:
    """Returns every note, by the name of its blob."""
    notes = {}
    for name, _ in store.blobs.list_sizes("data"):
        if _NOTE_NAME_PATTERN.fullmatch(name) and (content := store.blobs.read(name)) is not None:
            try:
                notes[name] = DataNote(**json.loads(content))
            except (ValueError, TypeError) as error:
                raise OSError(
                    f"{store.blobs.get_location(name)} is damaged; delete it, and run its sweep to rewrite it"
                ) from error
    return notes


def is_same_source(first: str, second: str) -> bool:
    """Returns whether the names, paths or URIs `first` and `second` can be the same source.

    A file that is uploaded with a submitted job is in a new directory each time, so only its path relative to
    that directory is compared.
    """
    matches = [_SUBMITTED_PATH_PATTERN.fullmatch(source) for source in (first, second)]
    if not any(matches):
        return first.rstrip("/") == second.rstrip("/")
    if "://" in first + second:
        return False
    paths = [match[1] if match else source for match, source in zip(matches, (first, second), strict=True)]
    shorter, longer = sorted((PurePosixPath(path).parts for path in paths), key=len)
    return longer[len(longer) - len(shorter) :] == shorter


def find_other_versions(selected: Sequence[DataNote], notes: Sequence[DataNote]) -> list[DataNote]:
    """Returns the `notes` that are transitively linked to `selected` by the same source or version id."""
    connected, remaining = list(selected), [note for note in notes if note not in selected]
    for current in connected:  # breadth-first search: the list grows during iteration
        neighbors = [
            note for note in remaining if note.id == current.id or is_same_source(note.source, current.source)
        ]
        connected += neighbors
        remaining = [note for note in remaining if note not in neighbors]
    return connected[len(selected) :]
