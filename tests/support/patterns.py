"""Data in which a model learns a class's features only by training on it, as with photographs."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F

from unlearn_core.audits.base import AuditInputs
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.splits import Request, Split
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.training.recipes import Recipe, train_model

CLASSES, TRAINING_ROWS, UNSEEN_ROWS = 6, 1800, 900
VECTOR_ARCHITECTURE = Architecture(backbone=None, width=192, classes=CLASSES, neck=24)
IMAGE_ARCHITECTURE = Architecture(
    backbone=Backbone(
        name="small-cnn", pretrained=False, pixels=ImagePreprocessing(size=8), precision="float32"
    ),
    width=128,
    classes=CLASSES,
)


@cache
def generate_patterns(signal=0.3):
    """Returns inputs [n, 192] and labels: unit noise plus `signal` times a pattern for each class."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(TRAINING_ROWS + UNSEEN_ROWS) % CLASSES
    class_patterns = F.normalize(torch.randn(CLASSES, 192, generator=generator)) * 192**0.5
    return signal * class_patterns[y] + torch.randn(len(y), 192, generator=generator), y


def write_patterns_sweep(directory):
    """Writes a features file in `directory`, and returns a sweep config that forgets one class."""
    x, y = (tensor.numpy() for tensor in generate_patterns(signal=0.2))
    np.savez(directory / "patterns.npz", train_x=x[:-300], train_y=y[:-300], test_x=x[-300:], test_y=y[-300:])
    return {
        "name": "patterns",
        "data": {"features": "patterns.npz", "validation": 1 - TRAINING_ROWS / 2400},
        "model": {"neck": 24, "projection": "none", "train": {"epochs": 12, "lr": 5e-3, "batch_size": 64}},
        "forget": [{"classes": [2]}],
        "search": "none",
    }


def build_pattern_splits(architecture, signal=0.3):
    x, y = generate_patterns(signal)
    full_split = Split(
        DatasetView.from_array(x.view(-1, 3, 8, 8) if architecture.backbone else x, y),
        y,
        is_training_split=True,
    )
    is_training_row = torch.arange(len(y)) < TRAINING_ROWS
    return full_split.select(is_training_row), full_split.select(~is_training_row)


def train_pattern_model(architecture, rows, seed=0, **options):
    model, start = architecture.build(seed), "scratch" if architecture.backbone else "frozen"
    defaults = (
        {"epochs": 6, "batch_size": 64}
        if architecture.backbone
        else {"epochs": 12, "lr": 5e-3, "batch_size": 64}
    )
    train_model(
        model, rows, Recipe(**{**defaults, **options}).fill_defaults("sfx-ce", 128, start, len(rows)), seed
    )
    return model


@cache
def build_class_audit_inputs(architecture):
    rows, unseen = build_pattern_splits(architecture)
    # With the default recipe, a CPU's rounding moves the network's accuracy on one class from 0.65 to 0.84.
    options = {"epochs": 10, "lr": 0.4, "weight_decay": 0.005} if architecture.backbone else {}
    original = train_pattern_model(architecture, rows.rows, **options)
    return AuditInputs(Request("classes", (2,)), rows, unseen, original, learns_features=True)


def split_pattern_tensors():
    x, y = generate_patterns(0.2)
    return (x[:TRAINING_ROWS], y[:TRAINING_ROWS]), (x[TRAINING_ROWS:], y[TRAINING_ROWS:])


def small_network():
    return torch.nn.Sequential(torch.nn.Linear(192, 24), torch.nn.ReLU(), torch.nn.Linear(24, CLASSES))


def train_plain_module(factory, x, y, seed):
    """Trains `factory()` on `x` and `y` with a plain PyTorch loop."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = factory()
        optimizer = torch.optim.Adam(module.parameters(), 5e-3)
        for batch in torch.randint(len(y), (250, 64)):
            optimizer.zero_grad()
            F.cross_entropy(module(x[batch]), y[batch]).backward()
            optimizer.step()
    return module.eval()
