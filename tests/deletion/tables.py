"""A small table of users' rows, a ridge head exported from it, and the reference refit."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from orchestration.commands.export.query import RunQuery, export_matching_run

from .folders import publish_sweep

ROW_COUNT, TRAINING_ROW_COUNT = 120, 100
LABELS = np.arange(ROW_COUNT) % 3
VECTORS = (np.random.default_rng(0).normal(size=(ROW_COUNT, 4)) + 3 * np.eye(4)[LABELS]).astype(np.float32)
SPLITS = ["train"] * TRAINING_ROW_COUNT + ["test"] * (ROW_COUNT - TRAINING_ROW_COUNT)


def write_table(path, vectors=VECTORS, **columns):
    columns = {"vector": list(vectors), "label": LABELS, "split": SPLITS, **columns}
    pq.write_table(pa.table({name: values for name, values in columns.items() if values is not None}), path)
    return Path(path)


def write_list(path, header, *entries):
    Path(path).write_text("\n".join([header, *map(str, entries)]) + "\n")
    return Path(path).absolute()


def build_ridge_sweep(table, **data):
    return {
        "name": "rows",
        "data": {"features": str(Path(table).absolute()), **data},
        "model": {"head": "ridge"},
        "forget": [{"classes": [2]}],
        "methods": ["exact"],
        "retrain": False,
    }


def export_ridge_model(table, out="model", **data):
    """Exports the original, and returns the row numbers that it was trained on."""
    store = f"{out}-store"
    inputs = publish_sweep(build_ridge_sweep(table, **data), store).plan.models[0].dataset
    export_matching_run(store, "rows", RunQuery("original"), Path(out))
    return sorted(inputs.catalog.train.rows[inputs.splits[0].rows.index.numpy()].tolist())


def is_refit(directory, rows, vectors=VECTORS, labels=LABELS):
    """Returns whether `directory` holds NumPy's ridge solution on exactly `rows`."""
    z = np.c_[vectors[rows].astype(np.float64), np.ones(len(rows))]
    expected = np.linalg.solve(z.T @ z + np.eye(z.shape[1]), z.T @ np.eye(3)[labels[rows]])
    weights = load_file(Path(directory, "model.safetensors"))
    return np.allclose(np.c_[weights["weight"], weights["bias"]].T, expected, atol=1e-6, rtol=0)


def exclude_rows(rows, *excluded_rows):
    return [row for row in rows if row not in excluded_rows]
