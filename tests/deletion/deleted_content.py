"""Data sets whose rows are told apart by content, for the tests of guarantees."""

import numpy as np
import torch
from PIL import Image
from torch import nn

CLASSES = ["blue", "green", "red"]


SIDE, TRAIN_COUNT, TEST_COUNT = 16, 40, 24


NETWORKS = """
from torch import nn

def build_for_images():
    layers = nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 3)
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), *layers)
"""


FRESH = ("--method=fresh", "--set=epochs=8", "--set=lr_scale=1", "--max-drop=0.5", "--json")


def fit(network, x, y):
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network


def draw_photo(random, label):
    """A smooth texture that no other photo shares, tinted with its class's colour."""
    coarse = Image.fromarray(random.integers(0, 150, (6, 6), np.uint8))
    texture = np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC)).clip(0, 150)
    return (texture[..., None] + 100 * (np.arange(3) == 2 - label)).astype(np.uint8)


def read_pixels(*paths):
    return {Image.open(path).convert("RGB").tobytes() for path in paths}


def forget(command, model, data, *arguments, out):
    return command(
        "forget", model, f"--data={data}", f"--retain={data}", *FRESH, *arguments, f"--out={out}"
    ).json


def get_statuses(receipt):
    return {entry["name"]: entry["status"] for entry in receipt["ids"]}


class VectorTable:
    """A data set of vectors that changes between requests. A row is [id, group, label, vector]."""

    def __init__(self, seed):
        self.random, self.counter = np.random.default_rng(seed), iter(range(10**6))
        self.centers = 3 * self.random.normal(size=(4, 24))
        self.test, self.rows, self.erased = [self.draw_row() for _ in range(120)], [], []
        self.rows = [self.draw_row(f"user-{index // 8}") for index in range(320)]

    def create_name(self):
        return f"name{next(self.counter)}x"

    def draw_row(self, group=None):
        label = int(self.random.integers(4))
        vector = (self.centers[label] + self.random.normal(size=24)).astype(np.float32)
        return [self.create_name(), group or self.create_name(), label, vector]

    def sample_rows(self, rows, count):
        return [rows[index] for index in self.random.permutation(len(rows))[:count]]

    def mutate(self, deleted_rows):
        """Renames, relabels, duplicates, extends and erases, always including some deleted rows."""
        for row in [*self.sample_rows(deleted_rows, 12), *self.sample_rows(self.rows, 30)]:
            copy = [self.create_name(), self.create_name(), int(self.random.integers(4)), row[3]]
            match self.random.integers(4):
                case 0:
                    row[:2] = copy[:2]
                case 1:
                    row[2] = copy[2]
                case 2:
                    self.rows.append([*copy[:2], row[2], row[3]])
                case _:
                    self.rows = [other for other in self.rows if other is not row]
                    self.erased.append(row)
        self.rows += [self.draw_row() for _ in range(10)]

    def save(self):
        arrays = {
            f"{part}_{column}": np.array([row[index] for row in rows])
            for part, rows in (("train", self.rows), ("test", self.test))
            for index, column in enumerate(("ids", "groups", "y", "x"))
        }
        np.savez("table.npz", **arrays)
        return arrays


def create_sweep(forget_section, **sections):
    return {
        "name": "s",
        "data": {"features": "table.npz"},
        "model": {"train": {"epochs": 8, "lr": 0.01, "batch_size": 32}},
        "forget": [forget_section],
        "methods": {"fresh": {"lr_scale": 1}},
        "max_damage": {"overall": 1, "each_class": 1},
        **sections,
    }
