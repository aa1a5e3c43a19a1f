"""Labelled samples as methods receive them: cheap views of one resident or memory-mapped array."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, batched, pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from unlearn_core.data.images.preprocessing import ImagePreprocessing, apply_augmentation
from unlearn_core.data.prefetch import prefetch_batches

# Input values in one inference batch. On a CPU, activations that fit the cache run about twice as fast. On a
# GPU a network takes the batch in chunks, by the size of its activations.
_MAX_BATCH_VALUE_COUNTS = {"cpu": 400_000, "cuda": 40_000_000}


class InputArray(Protocol):
    """The inputs of some samples: a tensor, or anything that gathers rows as a tensor does."""

    @property
    def shape(self) -> Any: ...

    @property
    def device(self) -> torch.device: ...

    def index_select(self, dim: int, index: Tensor) -> Tensor: ...


class ReadOnlyArray:
    """A base for input arrays that only read, so that another thread may gather from them."""


class Batch(NamedTuple):
    """Inputs that are ready for a network, with their labels."""

    x: Tensor
    y: Tensor
    positions: Tensor
    """Each sample's index in the view that the batch came from."""


@dataclass(frozen=True, eq=False)
class DatasetView:
    """A view of labelled samples. Selecting from it copies no inputs."""

    source: InputArray
    index: Tensor
    """[n] each sample's row in `source`."""
    y: Tensor
    """[n] labels, or [n, C] soft targets. Batches arrive on this tensor's device."""
    pixels: ImagePreprocessing | None = None
    """The preprocessing, if `source` holds images as uint8."""

    @classmethod
    def from_array(
        cls, source: InputArray, y: Tensor, pixels: ImagePreprocessing | None = None
    ) -> "DatasetView":
        """Returns a view of all the rows of `source`.

        Args:
            source: The inputs.
            y: A label for each of them.
            pixels: The preprocessing, if they are images [n, side, side, 3] as uint8.
        """
        return cls(source, torch.arange(len(y), device=y.device), y, pixels)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def device(self) -> torch.device:
        return self.y.device

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input as a network gets it."""
        return self.pixels.input_shape if self.pixels else tuple(self.source.shape[1:])

    @property
    def chunk_size(self) -> int:
        """The number of samples to read and preprocess at once on this device."""
        max_value_count = _MAX_BATCH_VALUE_COUNTS.get(self.device.type, _MAX_BATCH_VALUE_COUNTS["cuda"])
        return min(max(max_value_count // torch.Size(self.input_shape).numel(), 8), 8192)

    def select(self, selection: Tensor | slice) -> "DatasetView":
        """Returns the samples at `selection`, which is a mask, a tensor of indices or a slice."""
        return replace(self, index=self.index[selection], y=self.y[selection])

    def relabel(self, y: Tensor) -> "DatasetView":
        """Returns the same samples with the labels or soft targets `y`."""
        return replace(self, y=y)

    def sample(self, count: int, generator: torch.Generator) -> "DatasetView":
        """Returns at most `count` samples, drawn without replacement and left in their present order."""
        if count >= len(self):
            return self
        return self.select(torch.randperm(len(self), generator=generator)[:count].sort().values)

    def sample_per_class(self, count: int, generator: torch.Generator) -> "DatasetView":
        """Returns at most `count` samples of each class, left in their present order."""
        return self.select(rank_in_class(self.y.cpu(), generator) < count)

    def get_batch(self, positions: Tensor, augmentation_params: Tensor | None = None) -> Batch:
        """Reads and preprocesses one batch.

        Args:
            positions: [B] indices into this view.
            augmentation_params: [B, 3] for each image, from `draw_augmentation_params`.
        """
        x = self.source.index_select(0, self.index[positions].to(self.source.device))
        return self._preprocess_batch(x.to(self.device), positions, augmentation_params)

    def _preprocess_batch(self, x: Tensor, positions: Tensor, augmentation_params: Tensor | None) -> Batch:
        if self.pixels:
            x = self.pixels.to_inputs(
                x if augmentation_params is None else apply_augmentation(x, augmentation_params)
            )
        elif x.dtype == torch.float16:
            x = x.float()
        return Batch(x, self.y[positions], positions)

    def iter_batches_at(
        self, batches: Sequence[Tensor], augmentation_params: Tensor | None = None
    ) -> Iterator[Batch]:
        """Yields the batches at the given indices.

        Args:
            batches: The indices of each batch. They are copied to the device together, so it never waits.
            augmentation_params: [n, 3] for each sample of this view, from `draw_augmentation_params`.
        """
        order = torch.cat(list(batches)).to(self.device)
        augmentation_params = None if augmentation_params is None else augmentation_params.to(self.device)
        yield from self._iter_batches(order, [0, *accumulate(map(len, batches))], augmentation_params)

    def _iter_batches(
        self, order: Tensor, starts: Sequence[int], augmentation_params: Tensor | None = None
    ) -> Iterator[Batch]:
        """Yields the samples at `order`, in batches that span consecutive `starts`."""
        gather, index = partial(self.source.index_select, 0), self.index[order].to(self.source.device)
        indices = (index[start:end] for start, end in pairwise(starts))
        is_on_host = self.source.device.type == "cpu" and self.device.type != "cpu"
        # A user's Dataset may draw random numbers or hold an open file, so it stays in the calling thread.
        if is_on_host and len(starts) > 2 and isinstance(self.source, Tensor | ReadOnlyArray):
            inputs = prefetch_batches(gather, indices, self.device)
        else:
            inputs = (gather(rows).to(self.device) for rows in indices)
        for x, (start, end) in zip(inputs, pairwise(starts), strict=True):
            positions = order[start:end]
            yield self._preprocess_batch(
                x, positions, None if augmentation_params is None else augmentation_params[positions]
            )

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Yields all samples in order, without augmentation. The default batch size suits inference."""
        size = size or self.chunk_size
        return self._iter_batches(
            torch.arange(len(self), device=self.device), range(0, len(self) + size, size)
        )

    def compute_bounds(self) -> tuple[Tensor, Tensor]:
        """Returns the minimum and maximum input: black and white for images, otherwise the observed."""
        if self.pixels:
            return self.pixels.compute_bounds(self.device)
        return torch.stack([torch.stack(batch.x.aminmax()) for batch in self.batches()]).aminmax()


class ConcatDatasetView:
    """The concatenation of several views, which may have different sources."""

    def __init__(self, *parts: DatasetView) -> None:
        self._parts = [part for part in parts if len(part)]
        self.device, self.chunk_size = parts[0].device, parts[0].chunk_size

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def iter_batches_at(
        self, batches: Sequence[Tensor], augmentation_params: Tensor | None = None
    ) -> Iterator[Batch]:
        """Yields batches as `DatasetView.iter_batches_at` does."""
        streams_per_batch: list[list[Iterator[Batch]]] = [[] for _ in batches]
        start = 0
        for part in self._parts:
            end = start + len(part)
            local_batches = [batch[(batch >= start) & (batch < end)] - start for batch in batches]
            part_params = None if augmentation_params is None else augmentation_params[start:end]
            stream = _offset_positions(
                part.iter_batches_at([indices for indices in local_batches if len(indices)], part_params),
                start,
            )
            for streams, positions in zip(streams_per_batch, local_batches, strict=True):
                if len(positions):
                    streams.append(stream)
            start = end
        ends = torch.tensor(list(accumulate(map(len, self._parts))))
        # Concatenating the parts sorts a batch by part, and these permutations undo that.
        orders = [
            torch.bucketize(batch, ends, right=True).argsort(stable=True).argsort() for batch in batches
        ]
        device_orders = torch.cat(orders).to(self.device).split([len(order) for order in orders])
        for streams, order in zip(streams_per_batch, device_orders, strict=True):
            part_batches = [next(stream) for stream in streams]
            yield Batch(*(torch.cat(tensors)[order] for tensors in zip(*part_batches, strict=True)))


def _offset_positions(batches: Iterator[Batch], offset: int) -> Iterator[Batch]:
    for batch in batches:
        yield Batch(batch.x, batch.y, batch.positions + offset)


def split_into_batches(positions: Tensor, batch_size: int) -> list[Tensor]:
    """Splits `positions` into batches of `batch_size`, with no batch under half of that unless it is alone.

    A few rows give a noisy gradient and noisy batch-norm statistics, so a short remainder is evened out with
    the batch before it. Batch norm needs two rows, so with a `batch_size` of 2 the last batch may have 3.
    """
    batches = list(positions.split(batch_size))
    if len(batches) > 1 and len(batches[-1]) < min(batch_size, max(2, batch_size / 2)):
        tail = torch.cat(batches[-2:])
        batches[-2:] = tail.tensor_split(min(2, len(tail) // 2))
    return batches


def read_in_chunks(
    rows: DatasetView | ConcatDatasetView,
    batches: Sequence[Tensor],
    augmentation_params: Tensor | None = None,
) -> Iterator[Batch]:
    """Yields what `rows.iter_batches_at` does, but preprocesses several `batches` at once."""
    chunks = list(batched(batches, max(1, rows.chunk_size // max(1, len(batches[0])))))
    prepared_chunks = rows.iter_batches_at([torch.cat(chunk) for chunk in chunks], augmentation_params)
    for chunk, prepared in zip(chunks, prepared_chunks, strict=True):
        for start, end in pairwise(accumulate(map(len, chunk), initial=0)):
            yield Batch(*(tensor[start:end] for tensor in prepared))


def rank_in_class(labels: Tensor, generator: torch.Generator) -> Tensor:
    """Returns each row's rank [n] in a random permutation of the rows with the same `labels` value."""
    shuffled = torch.randperm(len(labels), generator=generator)
    order = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    ranks = torch.empty_like(order)
    ranks[order] = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    return ranks
