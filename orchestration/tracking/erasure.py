"""Deletes the MLflow runs and artifacts derived from some data, wherever its sweeps were tracked."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from orchestration.environment import NO_TELEMETRY, override_environment
from orchestration.store import heartbeats
from orchestration.store.erasure.scope import PurgeScope
from orchestration.store.records import Store, hash_json
from orchestration.store.redaction import strip_credentials
from orchestration.tracking.destinations import TrackingDestination, list_destinations
from orchestration.tracking.identity import read_store_ids
from orchestration.tracking.location import ARTIFACTS_DIRECTORY, TrackingBackend, get_cache_directory_name
from orchestration.tracking.model_files import ENTRY_SCRIPT, MLMODEL_FILE
from orchestration.tracking.writer import MLFLOW_CLIENT_ENVIRONMENT, silence_client_loggers
from unlearn_core.errors import InputError

if TYPE_CHECKING:
    from orchestration.tracking.logged_runs import LoggedRun, MlflowRunRepository

_CHECKSUM_PATTERN = re.compile(r"[0-9a-f]{64}")
_TABLE_PATTERN = re.compile(rf"{ARTIFACTS_DIRECTORY}/\w+/artifacts/(trials|by_epoch|by_alpha)\.json")
_REPORT_OR_MODEL_PATTERN = re.compile(rf"{ARTIFACTS_DIRECTORY}/\w+/artifacts/(report\.html|model/.+)")


def validate_tracking(tracking_uri: str | None, store: Store) -> TrackingBackend | None:
    """Returns the tracking that `--tracking` or `MLFLOW_TRACKING_URI` names, or raises `InputError`."""
    if not (tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")):
        return None
    tracking = TrackingBackend.resolve(tracking_uri, store)
    if tracking_uri and tracking.sqlite_file and not tracking.sqlite_file.exists():
        raise InputError(f"there is no MLflow database at {tracking.sqlite_file}", code="missing_database")
    return tracking


class MlflowEraser:
    """Deletes the runs derived from some data, and lists the store's artifacts for the caller to delete.

    Args:
        scope: The data, records and sweeps that are being deleted.
        tracking_uri: A server or database to clear, in addition to the store's recorded destinations.
        dry_run: Whether to only report what would be deleted.
    """

    def __init__(self, scope: PurgeScope, tracking_uri: str | None, dry_run: bool) -> None:
        self._scope, self._store, self._dry_run = scope, scope.inventory.store, dry_run
        self._explicit_tracking = validate_tracking(tracking_uri, self._store)
        self._destinations = list_destinations(
            self._store, [sweep.directory for sweep in scope.inventory.sweeps]
        )
        self._sweeps_to_delete = {sweep.name for sweep in scope.sweeps}
        self._other_sweeps = {sweep.name: sweep for sweep in scope.other_sweeps}
        self._store_ids = read_store_ids(self._store)
        self._dead_sweeps = {
            sweep.name for sweep in scope.sweeps if heartbeats.get_status(sweep.directory)["state"] == "dead"
        }
        """The sweeps whose driver may only be suspended, with a request to MLflow in flight."""
        self._retained_run_ids: set[str] = set()
        self._deleted_run_ids: set[str] = set()
        self.artifacts: dict[str, int] = {}
        """The size of each blob to delete, by name."""
        self.cleared_destinations: list[str] = []
        """The blob names of the destinations that no longer contain any run of their sweep."""
        self.not_reached: list[str] = []
        self.failures: list[str] = []

    @property
    def run_count(self) -> int:
        """The number of runs to delete."""
        return len(self._deleted_run_ids)

    def erase_runs(self) -> None:
        """Clears every reachable destination, and records each unreachable one."""
        silence_client_loggers()
        with override_environment({**MLFLOW_CLIENT_ENVIRONMENT, **NO_TELEMETRY}):
            for tracking in self._iterate_backends():
                try:
                    self._clear_backend(tracking)
                except Exception as error:  # MLflow, its database drivers and its S3 client share no base
                    self._record_failure(tracking, error)
        self._select_artifacts()

    def _iterate_backends(self) -> Iterator[TrackingBackend]:
        """Yields each tracking backend that this machine can try, once."""
        external = [self._explicit_tracking] if self._explicit_tracking else []
        directories = list(TrackingBackend.get_embedded_directories(self._store))
        for destination in self._destinations:
            database = TrackingBackend(destination.uri, None).sqlite_file
            if not (destination.embedded and database):
                external.append(TrackingBackend(destination.uri, None))
            elif database.parent.name == get_cache_directory_name(self._store.location) and database.exists():
                directories.append(database.parent)
            elif database.parent.name != "mlflow":
                self._record_missing_database(destination.uri)
            elif destination.sweep in self._sweeps_to_delete:  # it is in the store, wherever the store is now
                self.cleared_destinations.append(destination.blob_name)
        embedded = [
            TrackingBackend.from_directory(directory)
            for directory in directories
            if (directory / "mlflow.db").exists()
        ]
        seen_addresses = set()
        for tracking in (*embedded, *external):
            if tracking.canonical_uri in seen_addresses:
                continue
            seen_addresses.add(tracking.canonical_uri)
            if tracking.sqlite_file and not tracking.sqlite_file.exists():
                self._record_missing_database(tracking.canonical_uri)
            else:
                yield tracking

    def _record_missing_database(self, uri: str) -> None:
        message = (
            f"The MLflow database {uri}, which is not here. It holds settings and scores, but no models."
        )
        if message not in self.not_reached:
            self.not_reached.append(message)

    def _find_destinations(self, tracking: TrackingBackend) -> list[TrackingDestination]:
        return [
            destination for destination in self._destinations if destination.uri == tracking.canonical_uri
        ]

    def _record_failure(self, tracking: TrackingBackend, error: Exception) -> None:
        cause = strip_credentials(f"{type(error).__name__}: {error}").splitlines()[0][:200]
        backend_destinations = self._find_destinations(tracking)
        version_ids = {note.id for note in self._scope.notes}
        has_data = any(
            destination.connected and not version_ids.isdisjoint(destination.data)
            for destination in backend_destinations
        )
        if not (has_data or tracking.embedded or tracking is self._explicit_tracking):
            self.not_reached.append(
                f"MLflow at {tracking.display_uri} ({cause}). Nothing shows that this data was ever logged "
                "there."
            )
            return
        remedy = "Run this again when it answers, with --tracking if its URI needs a password."
        if backend_destinations and not tracking.embedded:
            files = ", ".join(
                self._store.blobs.get_location(destination.blob_name) for destination in backend_destinations
            )
            remedy += f" If it is gone for good, first delete {files}."
        self.failures.append(f"MLflow at {tracking.display_uri} could not be cleared ({cause}). {remedy}")

    def _clear_backend(self, tracking: TrackingBackend) -> None:
        from orchestration.tracking.logged_runs import MlflowRunRepository

        repository = MlflowRunRepository(tracking)
        runs = repository.list_runs()
        should_delete = (
            self._should_delete_embedded_run if tracking.embedded else self._should_delete_shared_run
        )
        runs_to_delete = [run for run in runs if should_delete(run)]
        retained_runs = [run for run in runs if not should_delete(run)]
        # A copied store holds copies of the artifacts of its original's runs, which those runs do not need.
        self._retained_run_ids.update(
            run.id
            for run in retained_runs
            if not run.store_id or self._is_from_this_store(run) or self._is_in_store(run)
        )
        self._deleted_run_ids.update(run.id for run in runs_to_delete)
        if foreign_runs := [run for run in retained_runs if self._scope.keys & run.splits]:
            self.not_reached.append(
                f"{len(foreign_runs):,} runs at {tracking.display_uri} that another store made from the same "
                "data."
            )
        if tracking.is_server and runs_to_delete:
            self.not_reached.append(
                f"The settings and scores of {len(runs_to_delete):,} runs at {tracking.display_uri}: a "
                "server only marks runs as deleted, until `mlflow gc --backend-store-uri DATABASE "
                "--tracking-uri SERVER` and the SQL in docs/store.md run there. Their models and reports do "
                "go, but for any old versions in a bucket that only the server can reach."
            )
        elif runs_to_delete and not tracking.sqlite_file:
            self.not_reached.append(
                f"The logs, backups and unvacuumed pages of the database {tracking.display_uri}."
            )
        self._delete_runs(tracking, repository, runs_to_delete, retained_runs)
        if not self._dry_run:
            still_tracked = {run.experiment for run in retained_runs} | self._other_sweeps.keys()
            still_tracked |= set() if tracking.embedded else self._dead_sweeps
            self.cleared_destinations += [
                destination.blob_name
                for destination in self._find_destinations(tracking)
                if destination.sweep not in still_tracked
            ]

    def _delete_runs(
        self,
        tracking: TrackingBackend,
        repository: "MlflowRunRepository",
        runs_to_delete: list["LoggedRun"],
        retained_runs: list["LoggedRun"],
    ) -> None:
        # A report covers all the data that its sweep had at the time, whichever run holds it.
        affected_experiments = {run.experiment for run in runs_to_delete}
        sibling_runs = [run for run in retained_runs if run.experiment in affected_experiments]
        stale_report_runs = [
            run for run in sibling_runs if self._has_outdated_report(run, bool(tracking.embedded))
        ]
        store_run_ids = {
            run.id
            for run in (*runs_to_delete, *stale_report_runs)
            if tracking.embedded or self._is_in_store(run)
        }
        for run in runs_to_delete:
            if run.id in store_run_ids and not self._is_in_store(run) and run.may_have_artifacts:
                self.not_reached.append(f"{run.artifact_uri}, which belongs to the store's earlier location.")
        if self._dry_run:
            return
        for run in stale_report_runs:
            self._store.blobs.delete(f"{ARTIFACTS_DIRECTORY}/{run.id}/artifacts/report.html")
            repository.delete_report(run, with_file=run.id not in store_run_ids)
        for run in runs_to_delete:
            if run.id in store_run_ids:
                self._delete_from_store(run.id)
            else:
                repository.delete_artifacts(run)
        repository.delete_runs(runs_to_delete)

    def _delete_from_store(self, run_id: str) -> None:
        files = dict(self._store.blobs.list_sizes(f"{ARTIFACTS_DIRECTORY}/{run_id}"))
        self.artifacts.update(files)
        for names in group_mlmodel_first(files):
            self._store.blobs.delete_many(names)

    def _is_in_store(self, run: "LoggedRun") -> bool:
        return run.artifact_location.startswith(self._store.blobs.get_location(ARTIFACTS_DIRECTORY) + "/")

    def _should_delete_embedded_run(self, run: "LoggedRun") -> bool:
        """Whether to delete `run` from the embedded database: if its sweep or any input is not retained."""
        return run.experiment in self._sweeps_to_delete or not self._scope.retained_keys >= run.splits

    def _should_delete_shared_run(self, run: "LoggedRun") -> bool:
        """Whether to delete `run` from a backend that other stores may share, which requires evidence."""
        if run.store_id is not None:
            return self._is_from_this_store(run) and self._should_delete_embedded_run(run)
        if self._scope.keys.isdisjoint(run.splits):
            return self._is_from_this_store(run) and run.experiment in self._sweeps_to_delete
        # If the store has moved, an earlier release's runs name the old location, and only their sweep tells.
        sweeps = self._sweeps_to_delete | {destination.sweep for destination in self._destinations}
        return self._is_from_this_store(run) or run.experiment in sweeps

    def _is_from_this_store(self, run: "LoggedRun") -> bool:
        return run.store_id in self._store_ids if run.store_id else run.stores == {self._store.location}

    def _has_outdated_report(self, run: "LoggedRun", is_embedded: bool) -> bool:
        if run.report is None or not (is_embedded or self._is_from_this_store(run)):
            return False
        sweep = self._other_sweeps.get(run.experiment)
        current_report = (
            self._store.blobs.read(sweep.directory.get_blob_name("report.html")) if sweep else None
        )
        return current_report is None or run.report != hash_json(current_report.decode())

    def _select_artifacts(self) -> None:
        """Adds the blobs to delete to `artifacts`, even those of a database that is remote or deleted."""
        by_run: dict[str, dict[str, int]] = defaultdict(dict)
        for name, size in self._store.blobs.list_sizes(ARTIFACTS_DIRECTORY):
            by_run[name.removeprefix(f"{ARTIFACTS_DIRECTORY}/").partition("/")[0]][name] = size
        for run_id, files in by_run.items():
            if run_id in self._retained_run_ids:
                continue
            if run_id in self._deleted_run_ids or (
                _are_product_artifacts(files) and not self._belongs_to_retained_sweep(files)
            ):
                self.artifacts.update(files)

    def _belongs_to_retained_sweep(self, files: Collection[str]) -> bool:
        """Decides by the model receipt in `files`, which has the sweep's name and the original's checksum."""
        if all(map(_TABLE_PATTERN.fullmatch, files)):  # they hold only settings and scores
            return bool(self._scope.other_notes)
        name = next((name for name in files if name.endswith("/model/receipt.json")), None)
        text = (self._store.blobs.read(name) or b"").decode(errors="replace") if name else ""
        try:
            sweep = self._other_sweeps[json.loads(text)["source"]["sweep"]]
        except (ValueError, KeyError, TypeError):
            return False
        original_checksums = {
            entry.tensors["sha256"]
            for entry in self._scope.inventory.get_summaries(sweep.keys)
            if entry.tensors
        }
        return not original_checksums.isdisjoint(_CHECKSUM_PATTERN.findall(text))


def _are_product_artifacts(files: Collection[str]) -> bool:
    """Whether `files` are artifacts that this product logs. A user's run in its experiment has others."""
    names = {name.rpartition("/")[2] for name in files}
    if MLMODEL_FILE in names and ENTRY_SCRIPT not in names:
        return False
    return all(_TABLE_PATTERN.fullmatch(name) or _REPORT_OR_MODEL_PATTERN.fullmatch(name) for name in files)


def group_mlmodel_first(names: Collection[str]) -> tuple[list[str], list[str]]:
    """Orders `names` so that the remainder of an interrupted removal is still recognized as the product's."""
    mlmodel_names = [name for name in names if name.endswith(f"/{MLMODEL_FILE}")]
    return mlmodel_names, [name for name in names if not name.endswith(f"/{MLMODEL_FILE}")]
