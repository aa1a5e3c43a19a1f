"""Uploads a run's model and report."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run

from orchestration.store.backends.node_cache import NodeCache
from orchestration.store.records import Store
from orchestration.tracking.entries import FinishedTable
from orchestration.tracking.location import ARTIFACTS_DIRECTORY, get_artifacts_uri
from orchestration.tracking.model_files import MLMODEL_FILE, add_mlflow_files

MODEL_ARTIFACT, REPORT_ARTIFACT = "model", "report.html"


def log_model(client: MlflowClient, store: Store, run: Run, table: FinishedTable) -> list[str]:
    """Logs the recommended model of `table`, and returns any problems that prevented that.

    It is stored among the artifacts of `run`, so deleting those deletes the model.
    """
    assert table.recommended
    with _create_staging_directory(store) as staging_directory:
        if problems := table.write_model(
            table.recommended, staging_directory / MODEL_ARTIFACT, add_mlflow_files
        ):
            return problems
        files = [path for path in (staging_directory / MODEL_ARTIFACT).rglob("*") if path.is_file()]
        # MLmodel is uploaded last, so that a partial upload is neither loaded nor treated as a user's model.
        for file in sorted(files, key=lambda path: path.name == MLMODEL_FILE):
            _upload_artifact(client, store, run, staging_directory, file)
    return []


def log_report(client: MlflowClient, store: Store, run: Run, report: str) -> None:
    """Logs the HTML `report`, replacing any earlier report of `run`."""
    with _create_staging_directory(store) as staging_directory:
        (staging_directory / REPORT_ARTIFACT).write_text(report, encoding="utf-8")
        _upload_artifact(client, store, run, staging_directory, staging_directory / REPORT_ARTIFACT)


def _upload_artifact(client: MlflowClient, store: Store, run: Run, root: Path, file: Path) -> None:
    """Uploads `file` under its path from `root`. Into the store it is written as a blob, which is fenced."""
    path, run_id = file.relative_to(root), run.info.run_id
    if run.info.artifact_uri == f"{get_artifacts_uri(store)}/{run_id}/artifacts":
        store.blobs.write(f"{ARTIFACTS_DIRECTORY}/{run_id}/artifacts/{path.as_posix()}", file.read_bytes())
    else:
        store.fence.check()
        client.log_artifact(run_id, str(file), path.parent.as_posix() if path.parent.name else None)


@contextmanager
def _create_staging_directory(store: Store) -> Iterator[Path]:
    """Yields a directory in the node's cache, where a removal finds it if the driver is killed or paused."""
    directory = NodeCache(store.location).create_temporary_path()
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
