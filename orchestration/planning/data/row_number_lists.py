"""Records which version of a data file each list of row numbers was written for.

A row number refers to another row as soon as the file changes. The store records each applied list under
the base names of the list and of the file, because their directories differ between submitted jobs.
"""

import json
from pathlib import PurePosixPath

from orchestration.store.records import Store, hash_json, to_canonical_json
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.data.sources import DataSource
from unlearn_core.errors import InputError

_BLOB_PREFIX = "row-numbers"


class RowNumberListRegistry:
    """Validates lists of row numbers against the store's records, and collects new records for `save`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved_blobs: dict[str, bytes] = {}

    def validate_list(self, sample_list: SampleList, data: DataSource) -> None:
        """Rejects `sample_list` if any of its row numbers was applied to another version of `data`."""
        file_names = [PurePosixPath(name).name for name in (sample_list.source, data.name)]
        prefix = f"{_BLOB_PREFIX}/{hash_json(file_names)[:32]}"
        for name, _ in self._store.blobs.list_sizes(prefix):
            previous_record = json.loads(self._store.blobs.read(name) or b"null")
            if (
                previous_record
                and previous_record["data"] != data.fingerprint()
                and sample_list.lines.keys() & previous_record["rows"]
            ):
                raise build_stale_list_error(
                    sample_list, data, "If it was written for the new file, save it under a new name"
                )
        record = {"data": data.fingerprint(), "rows": sorted(filter(str.isdecimal, sample_list.lines))}
        self._unsaved_blobs[f"{prefix}/{hash_json(record)[:32]}.json"] = to_canonical_json(record)

    def save(self) -> None:
        """Writes a record for each validated list."""
        for name, content in self._unsaved_blobs.items():
            self._store.blobs.create(name, content)


def build_stale_list_error(sample_list: SampleList, data: DataSource, remedy: str) -> InputError:
    """Returns the error for a `sample_list` of row numbers that predates the current version of `data`.

    `remedy` is a sentence that says what to do, with no full stop.
    """
    return InputError(
        f"{sample_list.source} holds row numbers of an earlier version of {data.name}, and they would now "
        f"mean other rows. {remedy}. A column of ids in the data avoids this",
        code="stale_row_numbers",
    )
