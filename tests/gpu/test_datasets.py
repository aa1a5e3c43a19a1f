"""A user's Dataset is read once and kept on the device, unless it is too large or augments at random."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, StackDataset

from unlearn_core.data import user_data
from unlearn_core.errors import InputError

ROW_COUNT = 600


class CountingDataset(Dataset):
    def __init__(self, get_offset=lambda index: 0):
        self.get_offset, self.read_count = get_offset, 0

    def __len__(self):
        return ROW_COUNT

    def __getitem__(self, index):
        self.read_count += 1
        return torch.full((4,), float(index + self.get_offset(index))), index % 3


def count_reads_in_pass(dataset, device):
    rows = user_data.to_dataset_view("retain", dataset, device)
    dataset.read_count = 0
    inputs = torch.cat([batch.x for batch in rows.batches(64)])
    assert inputs.device == device and inputs[:, 0].floor().tolist() == list(range(ROW_COUNT))
    assert rows.y.tolist() == [index % 3 for index in range(ROW_COUNT)]
    return dataset.read_count


def test_constant_dataset_is_read_once(gpu):
    dataset = CountingDataset()
    assert user_data.to_dataset_view("retain", dataset, gpu).source.device == gpu
    assert dataset.read_count <= ROW_COUNT + 33, "each item, the first for its shape, and the 32 probes"
    assert count_reads_in_pass(dataset, gpu) == 0


def test_large_dataset_is_read_in_every_pass(gpu, monkeypatch):
    monkeypatch.setattr(user_data, "_get_resident_limit", lambda device: 16 * ROW_COUNT - 1)
    assert count_reads_in_pass(CountingDataset(), gpu) == ROW_COUNT


PRIVATE_GENERATOR = random.Random(0)
AUGMENTATIONS = {
    "torch": lambda index: 0.5 * float(torch.rand(()) < 0.001),
    "numpy": lambda index: 0.5 * (np.random.rand() < 0.001),
    "one class only": lambda index: 0.5 * (index == 5 and random.random() < 0.001),
    "private generator": lambda index: 0.5 * (PRIVATE_GENERATOR.random() < 0.5),
}


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmenting_dataset_is_read_in_every_pass(name):
    assert count_reads_in_pass(CountingDataset(AUGMENTATIONS[name]), torch.device("cpu")) == ROW_COUNT


def test_integer_first_item_does_not_truncate_later_items():
    inputs = [torch.tensor([1]), *[torch.tensor([1.5])] * 300]
    rows = user_data.to_dataset_view("retain", StackDataset(inputs, [0] * 301), torch.device("cpu"))
    assert next(rows.batches()).x[:, 0].tolist() == [1, *[1.5] * 300]


def test_nan_input_is_refused():
    dataset = CountingDataset(lambda index: float("nan") if index == 400 else 0)
    with pytest.raises(InputError, match="NaN"):
        user_data.to_dataset_view("retain", dataset, torch.device("cpu"))
