"""Joins the stored shards of a split into one array."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from unlearn_core.data.dataset_view import InputArray, ReadOnlyArray

MAX_RESIDENT_BYTES = 2**30
"""Data up to this size is kept whole on the device."""


class ShardedArray(ReadOnlyArray):
    """An array too large for memory, whose shards are loaded only when a row of theirs is read."""

    device = torch.device("cpu")

    def __init__(
        self, load: Callable[[int], Tensor], lengths: Sequence[int], row_shape: Sequence[int]
    ) -> None:
        self._load = cache(load)
        self._starts = torch.tensor([0, *lengths]).cumsum(0)
        self.shape = torch.Size([sum(lengths), *row_shape])

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        index, order = index.sort()
        shard_indices, counts = (torch.bucketize(index, self._starts, right=True) - 1).unique(
            return_counts=True
        )
        chunks = [
            self._load(shard_index).index_select(0, rows - self._starts[shard_index])
            for shard_index, rows in zip(shard_indices.tolist(), index.split(counts.tolist()), strict=True)
        ]
        return torch.cat(chunks)[order.argsort()]


def join_shards(
    load: Callable[[int], Tensor], lengths: Sequence[int], row_shape: Sequence[int], device: torch.device
) -> InputArray:
    """Returns all shards as one array: resident on `device` if it is small, and otherwise lazy.

    Args:
        load: Returns the shard at an index.
        lengths: The number of rows of each shard.
        row_shape: The shape of one row: [side, side, 3] for an image, or [d] for features.
        device: The device of a resident array.
    """
    is_image = len(row_shape) == 3
    if sum(lengths) * torch.Size(row_shape).numel() * (1 if is_image else 4) > MAX_RESIDENT_BYTES:
        return ShardedArray(load, lengths, row_shape)
    array = torch.cat([load(shard_index) for shard_index in range(len(lengths))]).to(device)
    return array if is_image else array.float()
