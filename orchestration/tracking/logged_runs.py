"""Reads and deletes the runs that this product wrote to one MLflow server or database."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from sqlalchemy import NullPool, create_engine

from orchestration.store.backends.s3_deletion import delete_old_versions
from orchestration.tracking.location import TrackingBackend, check_tracking_connection
from orchestration.tracking.mlflow_private import hard_delete_runs, open_artifact_repository

ROW_TAG = "unlearn.row"
"""The tag that marks a run as this product's, and says which row it stands for."""
REPORT_TAG = "unlearn.report"
"""The tag that holds the digest of a run's report."""
STORE_TAG = "unlearn.store"
"""The tag that holds the id of the store that logged a run."""


@dataclass(frozen=True)
class LoggedRun:
    """The attributes of an MLflow run that decide whether it is deleted with some data."""

    id: str
    experiment: str
    splits: frozenset[str]
    """The keys of the splits that it read."""
    stores: frozenset[str]
    """The locations of the first stores that logged those splits, since MLflow merges equal data sets."""
    store_id: str | None
    """None for a run of an earlier release."""
    artifact_uri: str
    report: str | None
    """The digest of the report that it holds."""
    is_deleted: bool

    @classmethod
    def from_mlflow_run(cls, run: Run, experiment: str) -> "LoggedRun":
        """Converts MLflow's `run`, which belongs to the experiment named `experiment`."""
        datasets = (
            [dataset_input.dataset for dataset_input in run.inputs.dataset_inputs] if run.inputs else []
        )
        record_uris = [
            json.loads(dataset.source)["uri"] for dataset in datasets if "/records/split/" in dataset.source
        ]
        parts = [uri.removesuffix(".json").rpartition("/records/") for uri in record_uris]
        return cls(
            run.info.run_id,
            experiment,
            frozenset(key for _, _, key in parts),
            frozenset(store for store, _, _ in parts),
            run.data.tags.get(STORE_TAG),
            run.info.artifact_uri,
            run.data.tags.get(REPORT_TAG),
            run.info.lifecycle_stage == "deleted",
        )

    @property
    def artifact_location(self) -> str:
        """The path of its artifacts if they are on disk, and otherwise their URI."""
        if self.artifact_uri.startswith("file://"):
            return unquote(self.artifact_uri.removeprefix("file://"))
        return self.artifact_uri

    @property
    def may_have_artifacts(self) -> bool:
        """Whether its artifacts are remote, or in a directory that exists."""
        return "://" in self.artifact_location or Path(self.artifact_location).exists()


class MlflowRunRepository:
    """A connection to one server or database, for a removal."""

    def __init__(self, tracking: TrackingBackend) -> None:
        check_tracking_connection(tracking)
        if not tracking.is_server:  # MLflow itself would retry a refused login for minutes
            with create_engine(tracking.uri, poolclass=NullPool).connect():
                pass
        self._tracking, self._client = tracking, MlflowClient(tracking.uri)

    def list_runs(self) -> list[LoggedRun]:
        """Returns every run of this product's, including those that MLflow has marked as deleted."""
        client, runs = self._client, list[LoggedRun]()
        for experiment in iterate_search_results(partial(client.search_experiments, ViewType.ALL)):
            filter_string = f"tags.`{ROW_TAG}` != ''"
            mlflow_runs = iterate_search_results(
                partial(client.search_runs, [experiment.experiment_id], filter_string, ViewType.ALL)
            )
            runs += [LoggedRun.from_mlflow_run(run, experiment.name) for run in mlflow_runs]
        return runs

    def delete_artifacts(self, run: LoggedRun) -> None:
        """Deletes all of a run's files, and raises `OSError` if any is left."""
        artifacts = open_artifact_repository(run.artifact_uri, self._tracking.uri)
        if artifacts.list_artifacts():
            artifacts.delete_artifacts()
            if artifacts.list_artifacts():  # MLflow ignores S3's refusal to delete an object
                raise OSError(f"the files at {run.artifact_uri} were not deleted")
        if run.artifact_uri.startswith("s3://") and "MLFLOW_S3_ENDPOINT_URL" not in os.environ:
            delete_old_versions(f"{run.artifact_uri}/", lambda _: True, dry_run=False)

    def delete_report(self, run: LoggedRun, with_file: bool) -> None:
        """Deletes the report tag of `run`, so that the sweep's next run logs a new report.

        `with_file` also deletes the report's file.
        """
        if with_file:
            open_artifact_repository(run.artifact_uri, self._tracking.uri).delete_artifacts("report.html")
        if not run.is_deleted:
            self._client.delete_tag(run.id, REPORT_TAG)

    def delete_runs(self, runs: Sequence[LoggedRun]) -> None:
        """Permanently deletes `runs` from a database. On a server it can only mark them as deleted."""
        if self._tracking.is_server:
            for run in runs:
                if not run.is_deleted:
                    self._client.delete_run(run.id)
            return
        hard_delete_runs(self._client, [run.id for run in runs])
        if file := self._tracking.sqlite_file:
            _vacuum_database(file)


def iterate_search_results(search: Callable[..., Any]) -> Iterator[Any]:
    """Yields the items of every page of `search`, which is one of the client's search methods."""
    page_token = None
    while True:
        page = search(page_token=page_token)
        yield from page
        if not (page_token := page.token):
            return


def _vacuum_database(database: Path) -> None:
    """Rewrites the file, because SQLite leaves deleted rows in its free pages and its log."""
    with closing(sqlite3.connect(database, timeout=20, isolation_level=None)) as connection:
        try:
            connection.execute("VACUUM")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            # The journal and the temporary copy are each as large as the database.
            connection.executescript("PRAGMA journal_mode = MEMORY; PRAGMA temp_store = MEMORY; VACUUM")
        busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if busy:
        raise OSError(f"{database} is in use, so its log could not be emptied")
