"""Keeps the store's results and report, and MLflow, up to date as cells finish."""

import time
from dataclasses import dataclass
from typing import Self, cast

from orchestration import JSON_SCHEMA_VERSION
from orchestration.commands.run.tracked_rows import build_finished_rows, build_finished_table
from orchestration.planning.cells import Cell
from orchestration.report.html.page import write_report
from orchestration.results.details import build_table_details
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.notes import collect_notes, join_diagnoses
from orchestration.results.ranking import RankedTable
from orchestration.results.recommendation import build_recommendation
from orchestration.results.schema.details import SweepDetails, TableDetails
from orchestration.results.schema.results import JobCounts, SweepResults
from orchestration.search.state import Status, TableState
from orchestration.search.workflows import SweepState
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking.destinations import save_latest_destination
from orchestration.tracking.entries import SweepSummary
from orchestration.tracking.location import TrackingBackend
from orchestration.tracking.writer import MlflowWriter
from unlearn_core.pipeline.verdict_names import AUDIT_RULES_VERSION

_SAVE_INTERVAL_SECONDS = 10


@dataclass(frozen=True)
class _TableSnapshot:
    """A table's results, which are valid until the status of one of its cells changes."""

    statuses: list[Status]
    ranked: RankedTable
    details: TableDetails

    @classmethod
    def from_table(cls, table: TableState) -> Self:
        ranked = RankedTable(table)
        return cls(_get_statuses(table), ranked, build_table_details(ranked))


class ResultPublisher:
    """Publishes one run of a sweep. Call `publish_updates` periodically, and then `finish` or `abort`.

    Args:
        sweep: The sweep's state, which its workflows go on changing.
        store: The store, which must already hold the sweep's manifest.
        tracking: The MLflow server or database.
    """

    def __init__(self, sweep: SweepState, store: Store, tracking: TrackingBackend) -> None:
        self._sweep, self._store = sweep, store
        self._directory = SweepDirectory(store, sweep.plan.name)
        save_latest_destination(self._directory)
        descriptions = MetricDescriptions.from_registry()
        descriptions.write(self._directory)
        self._writer = MlflowWriter(
            tracking, sweep.plan.name, store, descriptions, not sweep.scheduler.finished
        )
        self._sent_cells: set[Cell] = set()
        self._snapshots: dict[TableState, _TableSnapshot] = {}
        self._saved_at, self._has_changed = time.monotonic(), False
        if not sweep.scheduler.finished:
            self._save_results()

    def publish_updates(self) -> None:
        """Sends newly finished rows to MLflow, and every few seconds saves the results if they changed."""
        self._send_finished_rows()
        if self._has_changed and time.monotonic() - self._saved_at > _SAVE_INTERVAL_SECONDS:
            self._save_results()

    def finish(self, stop_reason: str | None) -> SweepResults:
        """Saves the results and the report, waits for MLflow, and returns the results.

        Args:
            stop_reason: Why the run was stopped early, if it was.
        """
        self._send_finished_rows()
        results = self._save_results(stop_reason or "some work failed")
        tables = [
            build_finished_table(self._directory, recommendation, snapshot.ranked.rows)
            for snapshot, recommendation in zip(
                self._snapshots.values(), results["recommendations"], strict=True
            )
            if "pending" not in snapshot.statuses
        ]
        results["tracking"] = self._writer.finish(SweepSummary(tables, write_report(self._directory)))
        self._directory.write("results.json", results)
        return results

    def abort(self) -> None:
        """Ends MLflow's writer without saving any more results."""
        self._writer.finish(SweepSummary())

    def _send_finished_rows(self) -> None:
        """Sends each row to MLflow once it can no longer change, when its baselines have finished too."""
        for state in self._sweep.cells:
            if state.cell in self._sent_cells:
                continue
            if any(cell_state.status == "pending" for cell_state in (state, *state.table.baselines)):
                continue
            self._sent_cells.add(state.cell)
            self._has_changed = True
            for finished_row in build_finished_rows(state, self._store):
                self._writer.add_row(finished_row)

    def _save_results(self, stop_reason: str | None = None) -> SweepResults:
        for table in self._sweep.tables:
            if table not in self._snapshots or self._snapshots[table].statuses != _get_statuses(table):
                self._snapshots[table] = _TableSnapshot.from_table(table)
        results = self._build_results(stop_reason)
        self._directory.write(
            "details.json", SweepDetails(tables=[snapshot.details for snapshot in self._snapshots.values()])
        )
        self._directory.write("results.json", results)
        self._saved_at, self._has_changed = time.monotonic(), False
        return results

    def _build_results(self, stop_reason: str | None) -> SweepResults:
        """Returns the current results. They have the key `stopped` only if `stop_reason` is set."""
        plan, scheduler = self._sweep.plan, self._sweep.scheduler
        tables = [snapshot.ranked for snapshot in self._snapshots.values()]
        rows = [row for table in tables for row in table.rows]
        has_all_rows = not any(row["status"] in ("failed", "pending") for row in rows)
        diagnosis = join_diagnoses(self._sweep)
        results: SweepResults = {
            "schema": JSON_SCHEMA_VERSION,
            "audit_rules": AUDIT_RULES_VERSION,
            "sweep": plan.name,
            "complete": has_all_rows and not diagnosis,
            "report": self._directory.get_location("report.html"),
            "tracking": self._writer.get_state(),
            "work": cast(JobCounts, scheduler.get_job_counts()),
            "busy": dict(scheduler.busy_seconds),
            "notes": collect_notes(self._sweep),
            "warnings": plan.warnings,
            "recommendations": [
                build_recommendation(table, plan.name, self._store.location) for table in tables
            ],
            "rows": rows,
        }
        if stop_reason and not results["complete"]:
            reasons = [None if has_all_rows else stop_reason, diagnosis]
            results["stopped"] = "; and ".join(reason for reason in reasons if reason)
        return results


def _get_statuses(table: TableState) -> list[Status]:
    return [state.status for state in table.cells]
