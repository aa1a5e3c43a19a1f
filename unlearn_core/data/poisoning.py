"""Poisons rows of a data set, so that methods can be compared on removing their effect."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from unlearn_core import seeds
from unlearn_core.data.catalog import Catalog, SampleReader, SampleTable, Shard, hash_array
from unlearn_core.data.class_names import build_class_index
from unlearn_core.data.dataset_view import InputArray
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.errors import InputError
from unlearn_core.options import Options


class PoisonOptions(Options):
    """The kind and the amount of poisoning."""

    backdoor: str | int | None = None
    """Rows of the other classes get a trigger in their corner, and this label."""
    swap: Annotated[list[str | int], Field(min_length=2, max_length=2)] | None = None
    """Rows of each of these two classes get the other's label."""
    rows: int = Field(ge=1)
    seed: int = 0

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        if (self.backdoor is None) == (self.swap is None):
            raise ValueError("give exactly one of backdoor, swap")
        return self


@dataclass(frozen=True, eq=False)
class PoisonedDataset:
    """A poisoned data set."""

    catalog: Catalog
    """Its images have the trigger, and its labels are still the true ones."""
    rows: np.ndarray
    """The indices of the poisoned training rows, in a random order."""
    targets: np.ndarray
    """The class that each of them is given."""
    check: SampleTable
    """Held-out rows that measure the poisoning's effect: with the trigger, or of the two swapped classes."""


def poison_dataset(catalog: Catalog, held_out: np.ndarray, poison: PoisonOptions) -> PoisonedDataset:
    """Poisons some training rows.

    Args:
        catalog: The clean data.
        held_out: A mask of the training split's validation rows, which stay clean.
        poison: The kind and the amount of poisoning.
    """
    train, class_index = catalog.train, build_class_index(catalog.classes)
    true_targets = catalog.get_targets(train)
    if poison.swap:
        first, second = map(class_index.find_index, poison.swap)
        if first == second:
            raise InputError(f"swap needs two different classes, got {poison.swap}", code="invalid_value")
        is_eligible, poisoned_targets = np.isin(true_targets, [first, second]), first + second - true_targets
    else:
        if catalog.width:
            raise InputError("a trigger needs images; on features, use swap", code="needs_images")
        assert poison.backdoor is not None
        target = class_index.find_index(poison.backdoor)
        is_eligible, poisoned_targets = true_targets != target, np.full_like(true_targets, target)
    candidates = np.flatnonzero(is_eligible & ~held_out)
    if poison.rows > len(candidates):
        raise InputError(
            f"cannot poison {poison.rows:,} rows: only {len(candidates):,} are suitable", code="too_few_rows"
        )
    order = torch.randperm(len(candidates), generator=seeds.generator(poison.seed, "poison")).numpy()
    rows, evaluation_samples = candidates[order[: poison.rows]], train.select(is_eligible & held_out)
    if not len(evaluation_samples):
        raise InputError("no validation rows are left to show the harm", code="no_validation_rows")
    if not poison.swap:
        evaluation_samples = replace(
            evaluation_samples, reader=_BackdoorReader(train.reader, evaluation_samples.rows)
        )
        catalog = replace(
            catalog, train=replace(train, reader=_BackdoorReader(train.reader, train.rows[rows]))
        )
    return PoisonedDataset(catalog, rows, poisoned_targets[rows], evaluation_samples)


def add_trigger(images: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns `images` [n, side, side, 3] with a 3 × 3 chequerboard in the corner of those in `mask`.

    Its squares are one pixel wide at 32 pixels, and scale with the image.
    """
    square_size = max(1, images.shape[1] // 32)
    pattern = np.kron(
        np.array([[255, 0, 255], [0, 255, 0], [255, 0, 255]]), np.ones((square_size, square_size), int)
    )
    images = images.copy()
    images[mask, -3 * square_size :, -3 * square_size :] = pattern[..., None]
    return images


@dataclass(frozen=True, eq=False)
class _BackdoorShard:
    clean: Shard
    which: np.ndarray

    def __len__(self) -> int:
        return len(self.clean)

    def get_change_token(self) -> str | None:
        token = self.clean.get_change_token()
        return token and self._hash_with_trigger(token)

    def compute_digest(self) -> str:
        return self._hash_with_trigger(self.clean.compute_digest())

    def read(self, pixels: ImagePreprocessing | None) -> tuple[np.ndarray, str]:
        images, digest = self.clean.read(pixels)
        return add_trigger(images, self.which), self._hash_with_trigger(digest)

    def _hash_with_trigger(self, text: str) -> str:
        return hashlib.sha256(f"{text} trigger {hash_array(self.which)}".encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class _BackdoorReader:
    """A reader that adds the trigger to some rows. Copies are still found by their clean content."""

    clean: SampleReader
    rows: np.ndarray

    def split_into_shards(self, rows: np.ndarray) -> Sequence[Shard]:
        shards = self.clean.split_into_shards(rows)
        masks = np.split(np.isin(rows, self.rows), np.cumsum([len(shard) for shard in shards])[:-1])
        return [_BackdoorShard(*shard_and_mask) for shard_and_mask in zip(shards, masks, strict=True)]

    def load_inputs(self, rows: np.ndarray, pixels: ImagePreprocessing | None) -> InputArray:
        images = self.clean.load_inputs(rows, pixels).index_select(0, torch.arange(len(rows)))
        return torch.from_numpy(add_trigger(images.numpy(), np.isin(rows, self.rows)))

    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]:
        return self.clean.compute_row_digests(rows)

    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray:
        return self.clean.get_row_sizes(rows)
