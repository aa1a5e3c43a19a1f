"""Stores the scans of tar shards and Parquet parts, which hold every row's id, group and label.

Scans are not records: they cover rows that a sweep excludes, and any removal from their source deletes them.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from orchestration.store.records import Store, hash_json

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import Tensor

    from unlearn_core.models.architecture import Architecture

SCAN_DIRECTORY = "scans"
FEATURES_SUFFIX = ".features.parquet"


def get_scan_name(source: str, file: str, version: object, read_options: str) -> str:
    """Returns the blob name for the scan of this `version` of `file` in `source`, with `read_options`."""
    stem = "-".join(map(_hash_value, (file, version, read_options)))
    return f"{_get_scan_directory(source)}/{stem}.parquet"


def get_features_name(scan_name: str, architecture: "Architecture", weights_key: str) -> str:
    """Returns the blob name for the features that were extracted in the same pass as the scan `scan_name`."""
    backbone_hash = _hash_value([architecture.model_dump(mode="json"), weights_key])
    return f"{scan_name.rpartition('-')[0]}-{backbone_hash}{FEATURES_SUFFIX}"


def write_scanned_features(
    store: Store, name: str, digests: Sequence[bytes], features: "Tensor", seconds: float
) -> None:
    """Stores the float16 `features` [n, d] of the images with `digests`, and the backbone's `seconds`."""
    import pyarrow as pa

    columns = {"digest": digests, "features": [row.tobytes() for row in features.cpu().numpy()]}
    write_scan(store, name, pa.table(columns, metadata={"scan": str(seconds / len(digests))}))


def read_scanned_features(
    store: Store, names: Sequence[str], digests: Sequence[bytes]
) -> "tuple[Tensor, float] | None":
    """Returns the features of `digests` and the backbone's seconds, or None if the blobs `names` lack any."""
    import torch

    rows: dict[bytes, tuple[bytes, float]] = {}
    for name in names:
        if (table := read_scan(store, name)) is not None:
            row_seconds = float(table.schema.metadata[b"scan"])
            rows |= {
                digest: (values, row_seconds)
                for digest, values in zip(
                    table["digest"].to_pylist(), table["features"].to_pylist(), strict=True
                )
            }
    if not rows.keys() >= set(digests):
        return None
    features = torch.frombuffer(bytearray().join(rows[digest][0] for digest in digests), dtype=torch.float16)
    return features.view(len(digests), -1), sum(rows[digest][1] for digest in digests)


def delete_other_versions(store: Store, source: str, current_names: Collection[str]) -> list[str]:
    """Deletes the blobs of `source` whose file and version match no `current_names`. Returns the rest."""
    versions, kept_names = {name.rpartition("-")[0] for name in current_names}, []
    for name in list_scans(store, source):
        if name.rpartition("-")[0] in versions:
            kept_names.append(name)
        else:
            store.blobs.delete(name)
    return kept_names


def delete_scans_of_files(store: Store, source: str, files: Collection[str]) -> None:
    hashes = set(map(_hash_value, files))
    for name in list_scans(store, source):
        if name.rpartition("/")[2].partition("-")[0] in hashes:
            store.blobs.delete(name)


def read_scan(store: Store, name: str) -> "pa.Table | None":
    """Returns a stored scan, or None if it is missing or damaged."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if (content := store.blobs.read(name)) is None:
        return None
    try:
        scan = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(
            use_threads=False
        )
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        return None
    return scan if b"scan" in (scan.schema.metadata or {}) else None


def write_scan(store: Store, name: str, scan: "pa.Table") -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(scan, file := pa.BufferOutputStream(), write_page_checksum=True, write_statistics=False)
    store.blobs.write(name, file.getvalue().to_pybytes())


def list_scans(store: Store, source: str) -> dict[str, int]:
    """Returns the size of each scan of `source`, by blob name."""
    return dict(store.blobs.list_sizes(_get_scan_directory(source)))


def list_scans_of_other_sources(store: Store, sources: Collection[str]) -> dict[str, int]:
    """Returns the size of each scan that belongs to none of `sources`, by blob name.

    That includes those of a run that ended before it wrote its data note, since nothing else references them.
    """
    excluded_directories = {_get_scan_directory(source) for source in sources}
    return {
        name: size
        for name, size in store.blobs.list_sizes(SCAN_DIRECTORY)
        if name.rpartition("/")[0] not in excluded_directories
    }


def _get_scan_directory(source: str) -> str:
    return f"{SCAN_DIRECTORY}/{_hash_value(source.rstrip('/'))}"


def _hash_value(value: object) -> str:
    return hash_json(value)[:32]
