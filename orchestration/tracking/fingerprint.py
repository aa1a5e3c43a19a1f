"""Detects that the embedded database is up to date without importing MLflow, which takes seconds."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from orchestration import __version__
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.store.records import hash_json
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking.entries import FinishedRow, SweepSummary

_FINGERPRINT_FILE = "tracked.json"
_VIEW_VERSION = 2
"""Increment this with any change to what is logged, so that finished sweeps are logged again."""
_SQLITE_HEADER_BYTES = 100
"""The header contains SQLite's change counter, which does not depend on the clock's resolution."""


class TrackingFingerprint:
    """A digest of everything that a sweep logs to MLflow, and of the database afterwards.

    Args:
        directory: The sweep's directory, which stores the latest fingerprint.
        database: The SQLite file.
        descriptions: The sweep's metrics.
    """

    def __init__(self, directory: SweepDirectory, database: Path, descriptions: MetricDescriptions) -> None:
        self._directory, self._database, self._descriptions = directory, database, descriptions

    def is_current(self, rows: Sequence[FinishedRow], summary: SweepSummary) -> bool:
        """Returns whether `rows` and `summary` were logged last, and the database is unchanged since."""
        return self._database.exists() and self._directory.read(_FINGERPRINT_FILE) == self._compute_digests(
            rows, summary
        )

    def save(self, rows: Sequence[FinishedRow], summary: SweepSummary) -> None:
        """Records that `rows` and `summary` have just been logged."""
        self._directory.write(_FINGERPRINT_FILE, self._compute_digests(rows, summary))

    def _compute_digests(self, rows: Sequence[FinishedRow], summary: SweepSummary) -> dict[str, str]:
        with self._database.open("rb") as file:
            header = file.read(_SQLITE_HEADER_BYTES).hex()
        file_stat = self._database.stat()
        logged_values = [
            [__version__, _VIEW_VERSION, self._directory.store.location, *map(asdict, self._descriptions)],
            sorted(hash_json(asdict(row)) for row in rows),  # they finish in any order
            [[table.recommendation, table.rows] for table in summary.tables],
            summary.report,
        ]
        database_state = [str(self._database), header, file_stat.st_size, file_stat.st_mtime_ns]
        return {"logged": hash_json(logged_values), "database": hash_json(database_state)}
