"""Stores the features that a ridge head was fitted to, so that any hardware subtracts identical values.

They are in shards of a few megabytes. A request rewrites only the shards that hold its rows, which it
zeroes, and hard-links the others from the input directory.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.errors import InputError
from unlearn_core.model_directory.metadata import FEATURES_DIRECTORY

_VALUES_PER_SHARD = 2**20


@dataclass(frozen=True, eq=False)
class StoredFeatures:
    """The features of each entry of a ledger, in the order of the entries' numbers."""

    parts: Sequence[Path | DatasetView]
    """For each shard, a file of the input directory, or rows that have yet to be written."""
    starts: np.ndarray
    """The number of each shard's first entry."""
    erased: frozenset[int] = frozenset()
    """The entries that are to be overwritten when this is written."""

    @classmethod
    def from_datasets(cls, datasets: Sequence[DatasetView]) -> "StoredFeatures":
        """Divides the rows of `datasets`, in order, into shards."""
        rows_per_shard = max(1, _VALUES_PER_SHARD // datasets[0].input_shape[0])
        shards = [
            rows.select(slice(offset, offset + rows_per_shard))
            for rows in datasets
            for offset in range(0, len(rows), rows_per_shard)
        ]
        return cls(shards, np.cumsum([0, *map(len, shards[:-1])]))

    @classmethod
    def from_directory(cls, model_directory: Path, hashes: Mapping[str, str]) -> "StoredFeatures | None":
        """Finds the shards among `hashes` in `model_directory`. Returns None if it has none or lacks any."""
        paths = sorted(model_directory / name for name in hashes if name.startswith(f"{FEATURES_DIRECTORY}/"))
        if not paths or not all(path.is_file() for path in paths):
            return None
        return cls(paths, np.array([int(path.stem) for path in paths]))

    def read_features(self, entry_numbers: np.ndarray) -> np.ndarray:
        """Returns the features [n, d] of `entry_numbers`, which must not be empty."""
        shard_indices, features = self._find_shard_indices(entry_numbers), np.empty(0, np.float32)
        for shard_index in np.unique(shard_indices).tolist():
            values, in_shard = self._read_shard(shard_index), shard_indices == shard_index
            if not features.size:
                features = np.empty((len(entry_numbers), values.shape[1]), np.float32)
            features[in_shard] = values[entry_numbers[in_shard] - self.starts[shard_index]]
        return features

    def mark_erased(self, entry_numbers: Collection[int]) -> "StoredFeatures":
        return replace(self, erased=self.erased.union(entry_numbers))

    def write(self, directory: Path) -> dict[str, Path]:
        """Writes new and changed shards to `directory`, and returns the others' paths by relative name."""
        (directory / FEATURES_DIRECTORY).mkdir()
        erased, unchanged = np.array(sorted(self.erased), dtype=np.int64), {}
        shard_indices = self._find_shard_indices(erased)
        for shard_index, (shard, start) in enumerate(zip(self.parts, self.starts.tolist(), strict=True)):
            name, erased_in_shard = (
                f"{FEATURES_DIRECTORY}/{start:010}.npy",
                erased[shard_indices == shard_index],
            )
            if isinstance(shard, Path) and not len(erased_in_shard):
                unchanged[name] = shard
                continue
            values = np.array(self._read_shard(shard_index))
            values[erased_in_shard - start] = 0
            with np.errstate(over="ignore"):
                half_precision = values.astype(np.float16)
            np.save(directory / name, half_precision if (half_precision == values).all() else values)
        return unchanged

    def _find_shard_indices(self, entry_numbers: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(entry_numbers, side="right") - 1

    def _read_shard(self, shard_index: int) -> np.ndarray:
        shard = self.parts[shard_index]
        if isinstance(shard, DatasetView):
            return next(shard.batches(len(shard))).x.cpu().numpy()
        try:
            return np.load(shard, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{shard} is damaged", code="damaged_model") from error
