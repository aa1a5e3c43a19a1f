"""Reads a model directory through its load.py, and publishes a sweep to export one from."""

import runpy
from pathlib import Path
from unittest.mock import Mock, patch

import torch

from orchestration.commands.run import publisher
from orchestration.commands.run.manifest import build_manifest, write_manifest
from orchestration.store.heartbeats import Heartbeat
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking.location import TrackingBackend
from tests.support.sweeps import run_sweep_in_process

_UNSYNCED_STATE = {"uri": "http://127.0.0.1:9", "experiment": "", "synced": False}


def run_loader_script(directory):
    return runpy.run_path(str(Path(directory, "load.py")))


@torch.no_grad()
def compute_scores(directory, x):
    return run_loader_script(directory)["load"]()(torch.as_tensor(x))


def compute_correct_mask(directory, arrays):
    """Returns whether the model in `directory` predicts each test row of `arrays` correctly."""
    return compute_scores(directory, arrays["test_x"]).argmax(1).numpy() == arrays["test_y"]


def read_directory_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def publish_sweep(sweep, store):
    """Runs `sweep` and writes to `store` what `unlearn run` does, without the report and MLflow."""
    result = run_sweep_in_process({"audits": [], "search": "none", "budgets": {"quick": 3}, **sweep}, store)
    assert not result.scheduler.failures, [failure.reason for failure in result.scheduler.failures.values()]
    directory = SweepDirectory(Store(store), sweep["name"])
    offline_writer = Mock(**{f"{name}.return_value": _UNSYNCED_STATE for name in ("get_state", "finish")})
    with (
        Heartbeat(directory),
        patch.multiple(publisher, MlflowWriter=Mock(return_value=offline_writer), write_report=Mock()),
    ):
        write_manifest(directory, build_manifest(result.plan, directory.store))
        publisher.ResultPublisher(
            result.sweep, directory.store, TrackingBackend(_UNSYNCED_STATE["uri"], None)
        ).finish(None)
    return result
