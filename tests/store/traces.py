"""Fills stores with small sweeps, and searches every byte of them for rows, ids and weights."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load
from typer.testing import CliRunner

import orchestration
from orchestration.cli import app
from orchestration.commands.export.query import RunQuery, export_matching_run
from orchestration.store.backends import s3
from tests.support.sweeps import run_sweep_in_process
from tests.support.vectors import generate_six_clusters


def generate_grouped_table(seed, train_each=60, test_seed=None):
    """Returns the columns of a table in which each group has five rows of one class."""
    train_arrays, test_arrays = (
        generate_six_clusters(cluster_seed, 8, 3, train_each, 10)
        for cluster_seed in (seed, test_seed or seed)
    )
    order = np.argsort(train_arrays["train_y"], kind="stable")
    vectors = np.concatenate([train_arrays["train_x"][order], test_arrays["test_x"]])
    return {
        "vector": list(vectors),
        "label": train_arrays["classes"][
            np.concatenate([train_arrays["train_y"][order], test_arrays["test_y"]])
        ].tolist(),
        "id": [f"photo-{seed}-{row:05}" for row in range(len(vectors))],
        "group": [f"person-{seed}-{row // 5:04}" for row in range(len(vectors))],
        "split": ["train"] * len(order) + ["test"] * 60,
    }


def write_table(path, columns, without=()):
    table = pa.table(columns)
    pq.write_table(
        table.take([row for row in range(len(table)) if row not in without]), path, compression="none"
    )
    return path


def write_list(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def build_ridge_sweep(name, source, **overrides):
    return {
        "name": name,
        "data": {"features": str(source)},
        "model": {"head": "ridge"},
        "forget": [{"classes": ["bee"]}],
        "budgets": {"quick": 1},
        "methods": ["exact"],
        "retrain": False,
        "search": None,
        "audits": [],
        "precision": "float32",
        **overrides,
    }


def populate_store(sweep, store, tracking=None):
    """Runs a sweep with real MLflow. All work is done beforehand, so that Ray is not needed."""
    run_sweep_in_process(sweep, store)
    results = orchestration.run(sweep, store=store, tracking=tracking)
    assert results["complete"]
    return results


def run_store_command(store, *arguments, as_json=True):
    """Runs `unlearn store` with `arguments`. Returns the exit code and the output."""
    argv = ["store", *map(str, arguments), "--store", str(store), *["--json"] * as_json]
    process = CliRunner().invoke(app, argv, catch_exceptions=False)
    return process.exit_code, json.loads(process.stdout) if as_json else process.stdout


def can_export(store, sweep, output_directory, method="exact"):
    receipt = export_matching_run(str(store), sweep, RunQuery(method), output_directory)
    return not receipt.problems and (output_directory / "model.safetensors").exists()


def read_all_files(*locations):
    """Returns the bytes of each file in `locations` (directories or S3 prefixes) and the node cache."""
    files = {}
    for location in map(str, (*locations, os.environ["UNLEARN_CACHE_DIR"])):
        if location.startswith("s3://"):
            uris = [
                f"s3://{s3.split_uri(location)[0]}/{s3_object['Key']}"
                for s3_object in s3.list_objects(f"{location}/")
            ]
            files.update({uri: s3.get_object(uri)[0] for uri in uris})
            files.update(read_old_versions(location))
        else:
            files.update(
                {str(path): path.read_bytes() for path in Path(location).rglob("*") if path.is_file()}
            )
    return {name: content for name, content in files.items() if not name.endswith("/generation")}


def read_old_versions(uri):
    bucket, prefix = s3.split_uri(f"{uri}/")
    pages = s3.get_client().get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix)
    return {
        f"s3://{bucket}/{version}/{key}": s3.get_client()
        .get_object(Bucket=bucket, Key=key, VersionId=version)["Body"]
        .read()
        for key, version in filter(None, pages.search("Versions[?!IsLatest].[Key, VersionId]"))
        if not key.endswith("/generation")
    }


def find_files_containing(files, *patterns):
    """Returns the names of the `files` that contain any of `patterns`, which are bytes or strings."""
    encoded_patterns = [pattern.encode() if isinstance(pattern, str) else pattern for pattern in patterns]
    return sorted(
        name for name, content in files.items() if any(pattern in content for pattern in encoded_patterns)
    )


def extract_weight_signatures(files):
    """Returns the first 256 bytes of the tensor with most distinct values of each model in `files`."""
    models = [
        load(content)
        for name, content in files.items()
        if name.endswith("model.safetensors")
        or any(f"/tensors/{kind}/" in name for kind in ("model", "final", "unlearned"))
    ]
    # `load` gives tensors in no fixed order, so the names must break ties.
    largest = [
        max(map(tensors.get, sorted(tensors)), key=lambda tensor: len(np.unique(tensor)))
        for tensors in models
    ]
    return {tensor.tobytes()[:256] for tensor in largest}
