"""Exact deletion by user: its distance from a refit, and its time as the training set grows.

    python benchmarks/deletion_exact.py FEATURES.npz [--requests 100] [--sizes 5000 50000 500000]

Each user owns ten rows. A size above the file's repeats its rows, each time with a little noise.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.deletion.forget import apply_deletion
from unlearn_core.deletion.options import ForgetOptions
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.model_directory.ridge_ledger import RidgeLedger, RowIdentifiers
from unlearn_core.model_directory.stored_features import StoredFeatures
from unlearn_core.models.architecture import Architecture
from unlearn_core.models.classifier import Classifier
from unlearn_core.training.recipes import Recipe, train_model

ROWS_PER_USER = 10


def fit_model(architecture: Architecture, rows: DatasetView) -> Classifier:
    model = architecture.build(0)
    train_model(model, rows, Recipe(), 0)
    return model


def delete_users(
    architecture: Architecture, x: Tensor, y: Tensor, user_count: int, root: Path
) -> tuple[Classifier, float]:
    """Deletes the first `user_count` users in turn. Returns the model, and the median CPU seconds of each."""
    rows, owners = (
        DatasetView.from_array(x, y),
        [RowIdentifiers(str(row), str(row // ROWS_PER_USER)) for row in range(len(y))],
    )
    metadata = ModelMetadata.from_architecture(
        architecture, [str(label) for label in range(architecture.classes)]
    )
    ledger, retained_rows = (
        RidgeLedger.from_datasets([rows], owners, []),
        StoredFeatures.from_datasets([rows]),
    )
    ModelDirectory(metadata, fit_model(architecture, rows), ledger, kept=retained_rows).write(
        root / "0", Receipt("export")
    )
    seconds = []
    for user in range(user_count):
        user_rows = slice(user * ROWS_PER_USER, (user + 1) * ROWS_PER_USER)
        np.savez(root / "data.npz", x=x[user_rows].numpy(), y=y[user_rows].numpy())
        (root / "users.csv").write_text(f"group\n{user}\n")
        start_time = time.process_time()
        receipt = apply_deletion(
            root / str(user), ForgetOptions(root / "data.npz", ids=[root / "users.csv"]), root / str(user + 1)
        )
        seconds.append(time.process_time() - start_time)
        assert [(entry.status, entry.rows) for entry in receipt.ids] == [("removed", ROWS_PER_USER)]
        shutil.rmtree(root / str(user))
    return ModelDirectory.from_path(root / str(user_count)).model, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path)
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs="+", default=[5_000, 50_000, 500_000])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    file = np.load(arguments.features)
    x, y, test_x, test_y = (
        torch.from_numpy(file[name]) for name in ("train_x", "train_y", "test_x", "test_y")
    )
    architecture = Architecture(
        backbone=None, width=x.shape[1], classes=int(y.max()) + 1, head="ridge", ridge=1.0
    )
    for neck in (None, 2048):
        scores = fit_model(architecture.model_copy(update={"neck": neck}), DatasetView.from_array(x, y)).over(
            DatasetView.from_array(test_x, test_y)
        )
        print(f"neck {neck}: test accuracy {(scores.argmax(1) == test_y).double().mean():.2%}")
    for size in arguments.sizes:
        order = torch.randperm(max(size, len(y)))[:size] % len(y)
        sample_x, sample_y = x[order], y[order]
        for block in sample_x.split(10_000) if size > len(y) else ():
            block += torch.randn(block.shape) * 0.01
        with tempfile.TemporaryDirectory() as temporary_directory:
            model, seconds = delete_users(
                architecture, sample_x, sample_y, arguments.requests, Path(temporary_directory)
            )
        deleted_count = arguments.requests * ROWS_PER_USER
        updated_head, refitted_head = (
            model.head,
            fit_model(
                architecture, DatasetView.from_array(sample_x[deleted_count:], sample_y[deleted_count:])
            ).head,
        )
        print(
            f"{size:>9,} rows: {seconds * 1000:.0f} ms a request; from a refit "
            f"{(updated_head.compute_solution() - refitted_head.compute_solution()).abs().max():.1e} in "
            f"float64, {(updated_head.weight - refitted_head.weight).abs().max():.1e} in the float32 weights"
        )


if __name__ == "__main__":
    main()
