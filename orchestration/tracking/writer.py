"""Writes to MLflow in a background thread, so that a slow or unavailable server never blocks the sweep."""

import logging
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.schema.results import TrackingState
from orchestration.store.records import Store
from orchestration.store.redaction import strip_credentials
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking import database
from orchestration.tracking.destinations import TrackingDestination, save_destination
from orchestration.tracking.entries import FinishedRow, SweepSummary
from orchestration.tracking.fingerprint import TrackingFingerprint
from orchestration.tracking.location import TrackingBackend, check_tracking_connection
from orchestration.tracking.mlflow_private import get_runs_page_url

if TYPE_CHECKING:
    from orchestration.tracking.experiment import SweepExperiment

# By default a client retries a server that is down for about four minutes.
MLFLOW_CLIENT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def silence_client_loggers() -> None:
    """Hides the messages about migrations and retries that MLflow's dependencies log."""
    for logger_name in ("alembic", "urllib3"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)


class MlflowWriter:
    """Logs queued rows in order, in a separate thread. `get_state` reports a failure; nothing is raised.

    Args:
        tracking: The MLflow server or database.
        experiment: The sweep's name.
        store: The sweep's store.
        descriptions: The descriptions of the sweep's metrics.
        has_work: Whether the sweep has jobs to run. If not, MLflow may be up to date already.
    """

    def __init__(
        self,
        tracking: TrackingBackend,
        experiment: str,
        store: Store,
        descriptions: MetricDescriptions,
        has_work: bool,
    ) -> None:
        self._tracking, self._directory = tracking, SweepDirectory(store, experiment)
        self._descriptions, self._has_work = descriptions, has_work
        self._rows: list[FinishedRow] = []
        self._summary = SweepSummary()
        self._queue: queue.SimpleQueue[FinishedRow | SweepSummary] = queue.SimpleQueue()
        self._state = TrackingState(uri=tracking.display_uri, experiment=experiment, synced=False)
        self._thread = threading.Thread(target=self._run_thread, name="mlflow", daemon=True)
        self._thread.start()

    def add_row(self, finished_row: FinishedRow) -> None:
        """Queues a row."""
        self._queue.put(finished_row)

    def finish(self, summary: SweepSummary) -> TrackingState:
        """Waits until all has been logged, and returns the final state.

        Args:
            summary: The finished tables, all of whose rows must have been added.
        """
        self._queue.put(summary)
        self._thread.join()
        return self.get_state()

    def get_state(self) -> TrackingState:
        """Returns the `tracking` part of the results, as it is now."""
        return self._state.copy()

    def _run_thread(self) -> None:
        try:
            self._log_all()
        except Exception as error:  # the store has all results, and the next run logs them
            logging.getLogger(__name__).warning("MLflow could not be brought up to date.", exc_info=True)
            message = strip_credentials(f"{type(error).__name__}: {error}")
            self._state["reason"] = message.splitlines()[0][:300]
        else:
            self._state["synced"] = True

    def _log_all(self) -> None:
        database_path = self._tracking.sqlite_file if self._tracking.embedded else None
        fingerprint = (
            TrackingFingerprint(self._directory, database_path, self._descriptions) if database_path else None
        )
        rows: Iterable[FinishedRow] = self._consume_queue()
        if fingerprint and not self._has_work:
            rows = list(rows)
            if fingerprint.is_current(rows, self._summary):
                save_destination(
                    self._directory.store, TrackingDestination.from_sweep(self._directory, self._tracking)
                )
                return
        experiment = self._open_experiment()
        for row in rows:
            with experiment.roll_back_if_fenced():
                experiment.log_row(row)
        with experiment.roll_back_if_fenced():
            experiment.close(self._summary)
        if fingerprint:
            fingerprint.save(self._rows, self._summary)

    def _consume_queue(self) -> Iterator[FinishedRow]:
        """Yields the rows as they are queued, and stores them and the summary that follows them."""
        while isinstance(entry := self._queue.get(), FinishedRow):
            self._rows.append(entry)
            yield entry
        self._summary = entry

    def _open_experiment(self) -> "SweepExperiment":
        from orchestration.tracking.experiment import SweepExperiment  # MLflow takes seconds to import

        silence_client_loggers()
        self._directory.store.fence.check()
        database.create_database(self._tracking)
        check_tracking_connection(self._tracking)
        store = self._directory.store
        experiment = SweepExperiment(self._tracking, self._directory.name, store, self._descriptions)
        save_destination(store, TrackingDestination.from_sweep(self._directory, self._tracking))
        if self._tracking.uri.startswith("http"):
            self._state["url"] = get_runs_page_url(self._tracking.display_uri, experiment.id)
        return experiment
