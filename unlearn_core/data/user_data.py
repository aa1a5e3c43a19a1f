"""Converts the tensors or `Dataset` that a user passes in Python to a `DatasetView`."""

import pickle
import random
from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from unlearn_core.data.dataset_view import ConcatDatasetView, DatasetView, InputArray
from unlearn_core.data.sharded_array import MAX_RESIDENT_BYTES
from unlearn_core.errors import InputError
from unlearn_core.hardware import count_free_gpu_bytes

LabeledData = tuple[Tensor, Tensor] | Dataset[Any]

_READ_CHUNK_SIZE, _PROBE_COUNT = 256, 32
_FREE_GPU_MEMORY_FRACTION = 0.25


def _to_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} holds a {type(value).__name__} that is not a tensor of numbers", code="invalid_dataset"
        ) from error


def _narrow_float64(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float64 else x  # NumPy's default


def _to_finite_inputs(name: str, value: Any) -> Tensor:
    x = _narrow_float64(_to_tensor(name, value))
    # A NaN input is never classified correctly, so it would count as forgotten.
    if x.is_floating_point() and x.numel() and not torch.stack(x.aminmax()).isfinite().all():
        raise InputError(f"{name} holds inputs that are NaN or infinite", code="not_finite")
    return x


class _DatasetSource:
    """Reads items when a batch needs them, so that the data need not fit in memory."""

    device = torch.device("cpu")

    def __init__(self, name: str, dataset: Any) -> None:
        self._name, self._dataset = name, dataset
        first_input = _to_finite_inputs(name, _read_item(name, dataset, 0)[0])
        self.shape, self.dtype = torch.Size([len(dataset), *first_input.shape]), first_input.dtype

    def read(self, indices: Sequence[int]) -> tuple[Tensor, Sequence[Any]]:
        """Returns the stacked inputs and the labels of the items at `indices`."""
        inputs, labels = zip(
            *(_read_item(self._name, self._dataset, index) for index in indices), strict=True
        )
        if other_shapes := {tensor.shape for tensor in inputs} - {self.shape[1:]}:
            shapes = f"{tuple(self.shape[1:])} and {tuple(other_shapes.pop())}"
            raise InputError(f"the inputs of {self._name} differ in shape: {shapes}", code="invalid_shape")
        return _to_finite_inputs(self._name, torch.stack(inputs)), labels

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self.read(index.tolist())[0]


class _ConcatSource:
    """The concatenated inputs of two views."""

    def __init__(self, first: DatasetView, second: DatasetView) -> None:
        self._rows = ConcatDatasetView(first, second)
        self.device, self.shape = first.device, torch.Size([len(self._rows), *first.input_shape])

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return next(self._rows.iter_batches_at([index.cpu()])).x


def _read_item(name: str, dataset: Any, index: int) -> tuple[Tensor, Any]:
    """Returns the input and the label of `dataset[index]`."""
    item = dataset[index]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"each item of {name} must be a pair (input, label)", code="invalid_dataset")
    return _to_tensor(name, item[0]), _to_tensor(name, item[1]).tolist()


def _get_rng_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _read_dataset(name: str, dataset: Any, device: torch.device) -> tuple[InputArray, list[Any]]:
    """Reads every item once, and returns the inputs and the labels.

    The inputs are kept on `device`, unless they do not fit or `dataset` augments them at random. Then the
    result reads them again in every pass.
    """
    rng_states, source = _get_rng_states(), _DatasetSource(name, dataset)
    byte_count = source.shape.numel() * source.dtype.itemsize
    if byte_count > _get_resident_limit(device) or _get_rng_states() != rng_states:
        return source, [_read_item(name, dataset, index)[1] for index in range(len(dataset))]
    resident, labels = torch.empty(source.shape, dtype=source.dtype, device=device), list[Any]()
    for indices in batched(range(len(dataset)), _READ_CHUNK_SIZE):
        inputs, chunk_labels = source.read(indices)
        resident = resident.to(torch.promote_types(resident.dtype, inputs.dtype))
        resident[indices[0] : indices[-1] + 1] = inputs
        labels += chunk_labels
    # A Dataset with a generator of its own leaves the global ones unchanged, so some items are read again.
    probe = torch.linspace(0, len(dataset) - 1, min(len(dataset), _PROBE_COUNT)).long()
    is_constant = _get_rng_states() == rng_states and source.index_select(0, probe).to(device).equal(
        resident[probe]
    )
    return resident if is_constant else source, labels


def _get_resident_limit(device: torch.device) -> int:
    """Returns the most bytes of one argument's inputs to keep on `device`."""
    if device.type != "cuda":
        return MAX_RESIDENT_BYTES
    return int(_FREE_GPU_MEMORY_FRACTION * count_free_gpu_bytes(device))


def to_dataset_view(name: str, data: LabeledData, device: torch.device) -> DatasetView:
    """Validates a user's labelled data, and returns a view of it.

    Args:
        name: The argument's name, for messages.
        data: A pair of inputs and labels, or a `Dataset` of such pairs.
        device: The device of its batches.
    """
    # A subclass of TensorDataset may transform its items, so it is read like any other Dataset.
    unwrapped: Any = data.tensors[:2] if type(data) is TensorDataset else data
    source: InputArray
    if isinstance(unwrapped, tuple | list) and len(unwrapped) == 2:
        inputs, labels = _narrow_float64(_to_tensor(name, unwrapped[0])), unwrapped[1]
        source = _to_finite_inputs(
            name, inputs.to(device) if inputs.nbytes <= _get_resident_limit(device) else inputs
        )
    elif isinstance(unwrapped, Dataset) and hasattr(unwrapped, "__len__"):
        source, labels = _read_dataset(name, unwrapped, device) if len(unwrapped) else (torch.empty(0), [])
    else:
        raise InputError(
            f"{name} must be a pair of tensors (inputs, labels), or a Dataset with a length",
            code="invalid_dataset",
        )
    labels = _to_tensor(name, labels)
    if not source.shape or not source.shape[0]:
        raise InputError(f"{name} holds no samples", code="no_rows")
    if labels.shape != source.shape[:1] or labels.is_floating_point() or labels.min() < 0:
        raise InputError(
            f"{name} needs one class number for each of its {source.shape[0]} inputs", code="invalid_label"
        )
    return DatasetView.from_array(source, labels.long().to(device))


def concatenate_views(first: DatasetView, second: DatasetView) -> DatasetView:
    """Concatenates `first` and `second`, without copying their inputs."""
    return DatasetView.from_array(_ConcatSource(first, second), torch.cat([first.y, second.y]))
