"""An engineer's own network and training script for CIFAR-10, for `benchmarks.forget_time`."""

import os
from collections.abc import Sized

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

EPOCHS, BATCH_SIZE = int(os.environ.get("BENCHMARK_EPOCHS", "60")), 256


def build_network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train(model: nn.Module, dataset: Dataset, seed: int) -> None:
    """Trains with SGD, a one-cycle schedule, flips and shifts. The data stays on the model's device."""
    assert isinstance(dataset, Sized)
    torch.manual_seed(seed)
    device = next(model.parameters()).device
    x, y = (torch.cat(parts).to(device) for parts in zip(*DataLoader(dataset, 1000), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, EPOCHS * (len(x) // BATCH_SIZE))
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x))[: len(x) // BATCH_SIZE * BATCH_SIZE].view(-1, BATCH_SIZE):
            top, left, flip = torch.randint(5, (2,)).tolist() + torch.randint(2, (1,)).tolist()
            batch = F.pad(x[rows], (2, 2, 2, 2))[:, :, top : top + 32, left : left + 32]
            optimizer.zero_grad()
            F.cross_entropy(model(batch.flip(3) if flip else batch), y[rows]).backward()
            optimizer.step()
            schedule.step()
