"""Logs rows as MLflow runs. Logging is idempotent: a repeat or a crash leaves exactly one run per row."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.schema.results import SCORE_METRIC, ResultRow
from orchestration.store.backends.fence import FencedError
from orchestration.store.records import Store, hash_json
from orchestration.tracking import labels, logged_runs, mlflow_private, run_files
from orchestration.tracking.entries import FinishedRow, FinishedTable, SplitInput, SweepSummary
from orchestration.tracking.identity import create_store_id, read_store_ids
from orchestration.tracking.labels import RowRanking
from orchestration.tracking.location import ARTIFACTS_DIRECTORY, TrackingBackend, get_artifacts_uri
from orchestration.tracking.logged_runs import REPORT_TAG, ROW_TAG, STORE_TAG, LoggedRun, MlflowRunRepository
from orchestration.tracking.mlflow_private import NAME_TAG, NOTE_TAG
from orchestration.tracking.run_data import MlflowRunData

_CONTENT_TAG, _MODEL_TAG = "unlearn.content", "unlearn.model"
_FIRST_START_TAG = "unlearn.started"
"""A run's first start time, which it has only if it has been moved to the top since."""
_TEXT_DIGEST_TAGS = {NAME_TAG: "unlearn.name", NOTE_TAG: "unlearn.note"}
"""For each text that users can edit, the tag with the digest of what the product last wrote there."""
_LEADING_METRICS = ("residual", "test_retain_acc", "test_forget_acc", "cost", SCORE_METRIC)
_TAG_COLUMNS, _PARAM_COLUMNS = ("verdict_reason", "rank"), ("lr", "epochs")


class SweepExperiment:
    """One sweep's experiment, which is made or restored if need be.

    Args:
        tracking: The server, or a database that exists already.
        name: The sweep's name.
        store: The sweep's store, which holds the artifacts unless a server does.
        descriptions: The sweep's metrics, whose main ones are the default columns of the table of runs.
    """

    def __init__(
        self, tracking: TrackingBackend, name: str, store: Store, descriptions: MetricDescriptions
    ) -> None:
        self._tracking, self._client, self._store, self._name = (
            tracking,
            MlflowClient(tracking.uri),
            store,
            name,
        )
        # An embedded database holds no other store's runs.
        self._store_tags = {} if tracking.embedded else {STORE_TAG: create_store_id(store)}
        self._store_ids = set() if tracking.embedded else read_store_ids(store)
        self.id = _open_experiment(self._client, tracking, name, get_artifacts_uri(store), descriptions)
        self._written_runs: list[Run] = []
        """The runs that have been given data since the last check of the store's fence."""
        self._existing_runs = self._list_runs_by_row()
        """The pre-existing runs of each row that has not been logged again yet."""
        self._logged_rows: dict[str, FinishedRow] = {}

    @contextmanager
    def roll_back_if_fenced(self) -> Iterator[None]:
        """Checks the store's fence around a block, and deletes the runs that it wrote if an erasure began.

        MLflow has no conditional write, so the erasure may have missed those.
        """
        self._store.fence.check()
        self._written_runs = []
        try:
            yield
        finally:
            try:
                self._store.fence.raise_if_fenced()
            except FencedError:
                repository = MlflowRunRepository(self._tracking)
                for run in self._written_runs:
                    with suppress(MlflowException):  # the erasure has deleted it
                        repository.delete_artifacts(LoggedRun.from_mlflow_run(run, self._name))
                    with suppress(MlflowException):
                        repository.delete_runs([LoggedRun.from_mlflow_run(run, self._name)])
                raise

    def log_row(self, finished_row: FinishedRow) -> None:
        """Logs `finished_row` as one run. Parameters are immutable, so a changed row replaces its run."""
        row_id, run_data = _compute_row_id(finished_row.row), MlflowRunData.from_row(finished_row)
        content_digest = hash_json([asdict(run_data), [split.digest for split in finished_row.inputs]])
        existing_runs = self._existing_runs.pop(row_id, [])
        reusable_run = next(
            (run for run in existing_runs if _can_represent(run, finished_row, run_data, content_digest)),
            None,
        )
        for run in existing_runs:
            if run is not reusable_run:
                self._clear_ranking(run)
                self._delete_run(run)
        self._logged_rows[row_id] = finished_row
        if reusable_run is None:
            tags = {**labels.build_tags(finished_row, None), ROW_TAG: row_id, _CONTENT_TAG: content_digest}
            editable_tags = _build_editable_tags(finished_row, None)
            tags.update(
                {_TEXT_DIGEST_TAGS[key]: hash_json(text) for key, text in editable_tags.items()},
                **editable_tags,
            )
            self._log_run_data(self._create_run(tags), finished_row, run_data)
        elif reusable_run.data.tags.get(_CONTENT_TAG) != content_digest or not _has_ended(reusable_run):
            self._log_run_data(reusable_run, finished_row, run_data)
            self._client.set_tag(reusable_run.info.run_id, _CONTENT_TAG, content_digest)

    def close(self, summary: SweepSummary) -> None:
        """Deletes stale runs, ranks the others, and logs the models and the report of `summary`."""
        runs = self._deduplicate_runs()
        rankings = self._build_rankings(summary, runs)
        summary_row_ids = [row_id for row_id, ranking in rankings.items() if ranking.is_summary_row]
        # Old labels are removed first, so that a failed upload cannot leave a stale one.
        for row_id, run in runs.items():
            if row_id not in self._logged_rows:
                self._clear_ranking(run)
            elif row_id not in summary_row_ids:
                self._set_labels(run, self._logged_rows[row_id], rankings.get(row_id))
        for row_id in summary_row_ids:
            ranking, run = rankings[row_id], runs[row_id]
            note = self._log_model(run, ranking.table) if ranking.is_recommended else ""
            self._set_labels(run, self._logged_rows[row_id], ranking, note)
        if summary_row_ids:
            self._move_report(runs, rankings[summary_row_ids[0]].report_run, summary.report)
        if not self._tracking.is_server:
            self._move_to_top(
                [runs[row_id] for row_id in summary_row_ids if rankings[row_id].is_recommended], runs
            )

    def _create_run(self, tags: dict[str, str]) -> Run:
        run = self._client.create_run(self.id, tags={**tags, **self._store_tags})
        suffix = f"/{run.info.run_id}/artifacts"
        store_uri = get_artifacts_uri(self._store) + suffix
        is_in_a_store = run.info.artifact_uri.endswith(f"/{ARTIFACTS_DIRECTORY}{suffix}")
        if is_in_a_store and run.info.artifact_uri != store_uri and not self._tracking.is_server:
            # The experiment's artifact location is in the store that logged to it first.
            mlflow_private.set_artifact_uri(self._client, run.info.run_id, store_uri)
            return self._client.get_run(run.info.run_id)
        return run

    def _is_from_this_store(self, run: Run) -> bool:
        """Whether this store logged the run. For a run of an earlier release, its data sets decide."""
        if ROW_TAG not in run.data.tags or self._tracking.embedded:
            return ROW_TAG in run.data.tags
        if STORE_TAG in run.data.tags:
            return run.data.tags[STORE_TAG] in self._store_ids
        return LoggedRun.from_mlflow_run(run, self._name).stores <= {self._store.location}

    def _build_rankings(self, summary: SweepSummary, runs: dict[str, Run]) -> dict[str, RowRanking]:
        if not summary.tables:
            return {}
        # The report is megabytes long and the same for all tables, so one run holds it.
        recommended = (table.recommended for table in summary.tables if table.recommended)
        report_run_id = runs[_compute_row_id(next(recommended, summary.tables[0].rows[0]))].info.run_id
        link = mlflow_private.get_artifact_link(self.id, report_run_id, run_files.REPORT_ARTIFACT)
        return {
            _compute_row_id(row): RowRanking(table, table_index, row, report_run_id, link)
            for table_index, table in enumerate(summary.tables)
            for row in table.rows
        }

    def _log_model(self, run: Run, table: FinishedTable) -> str:
        """Logs the model of `table` if `run` lacks it, and returns a note for the run's description."""
        run_id = run.info.run_id
        if _MODEL_TAG not in run.data.tags:
            self._written_runs.append(run)
            if problems := run_files.log_model(self._client, self._store, run, table):
                return labels.escape_markdown(" ".join(["This run holds no model.", *problems]))
            self._client.set_tag(run_id, _MODEL_TAG, run_files.MODEL_ARTIFACT)
        load_statement = f'mlflow.pyfunc.load_model("runs:/{run_id}/{run_files.MODEL_ARTIFACT}")'
        return (
            "This run holds that model and its receipt, under Artifacts: "
            f"{labels.format_inline_code(load_statement)}"
        )

    def _move_report(self, runs: dict[str, Run], report_run_id: str, report: str) -> None:
        for run in runs.values():
            run_id, logged_digest = run.info.run_id, run.data.tags.get(REPORT_TAG)
            if run_id == report_run_id and logged_digest != hash_json(report):
                # The tag is set first, because a removal looks for reports only in tagged runs.
                self._client.set_tag(run_id, REPORT_TAG, "unfinished")
                self._written_runs.append(run)
                run_files.log_report(self._client, self._store, run, report)
                self._client.set_tag(run_id, REPORT_TAG, hash_json(report))
            elif run_id != report_run_id and logged_digest:
                artifacts = mlflow_private.open_artifact_repository(run.info.artifact_uri, self._tracking.uri)
                artifacts.delete_artifacts(run_files.REPORT_ARTIFACT)
                self._client.delete_tag(run_id, REPORT_TAG)

    def _move_to_top(self, recommended: list[Run], runs: dict[str, Run]) -> None:
        """Gives the `recommended` runs the latest start times, which MLflow lists first by default."""
        latest_first = sorted(runs.values(), key=lambda run: -run.info.start_time)
        if [run.info.run_id for run in latest_first[: len(recommended)]] == [
            run.info.run_id for run in recommended
        ]:
            return
        for start_time, run in enumerate(reversed(recommended), latest_first[0].info.start_time + 1):
            self._client.set_tag(run.info.run_id, _FIRST_START_TAG, _get_original_start_time(run))
            mlflow_private.set_start_time(self._client, run.info.run_id, start_time)

    def _set_labels(
        self, run: Run, finished_row: FinishedRow, ranking: RowRanking | None, model_note: str = ""
    ) -> None:
        tags = {**self._store_tags, **labels.build_tags(finished_row, ranking)}
        self._update_tags(
            run, tags, _build_editable_tags(finished_row, ranking, model_note), labels.OPTIONAL_TAGS
        )

    def _clear_ranking(self, run: Run) -> None:
        """Removes the rank and any recommendation from `run`, which matches no current row of the sweep."""
        editable_tags = {}
        if "best" in run.data.tags or "answer" in run.data.tags:
            editable_tags = {
                NAME_TAG: labels.strip_marker(run.info.run_name or ""),
                NOTE_TAG: labels.STALE_RUN_DESCRIPTION,
            }
        self._update_tags(run, {}, editable_tags, labels.RANKING_TAGS)

    def _update_tags(
        self, run: Run, tags: dict[str, str], editable_tags: dict[str, str], optional_keys: tuple[str, ...]
    ) -> None:
        """Writes only the changed tags, and preserves any of `editable_tags` that a user has edited."""
        current_tags = run.data.tags
        for key, text in editable_tags.items():
            written_digest = current_tags.get(_TEXT_DIGEST_TAGS[key])
            # The first release wrote every name and no description, and kept no digests.
            if (
                hash_json(current_tags.get(key)) == written_digest
                if written_digest
                else key == NAME_TAG or not current_tags.get(key)
            ):
                tags = {**tags, key: text, _TEXT_DIGEST_TAGS[key]: hash_json(text)}
        if changed_tags := [
            RunTag(key, value) for key, value in tags.items() if current_tags.get(key) != value
        ]:
            self._client.log_batch(run.info.run_id, tags=changed_tags)
        for key in optional_keys:
            if key in current_tags and key not in tags:
                self._client.delete_tag(run.info.run_id, key)

    def _deduplicate_runs(self) -> dict[str, Run]:
        """Deletes killed drivers' unfinished runs and concurrent drivers' duplicates; returns the rest."""
        for runs in self._existing_runs.values():
            for run in runs:
                if not _has_ended(run):
                    self._delete_run(run)
        retained_runs = {}
        for row_id, runs in self._list_runs_by_row().items():
            if ended_runs := [run for run in runs if _has_ended(run)]:
                retained_runs[row_id] = ended_runs[0]
            for run in ended_runs[1:]:
                if run.data.tags[_CONTENT_TAG] == ended_runs[0].data.tags[_CONTENT_TAG]:
                    with suppress(MlflowException):  # the other driver may be doing the same
                        self._delete_run(run)
        return retained_runs

    def _list_runs_by_row(self) -> dict[str, list[Run]]:
        """Returns the runs of each row, oldest first."""
        runs: dict[str, list[Run]] = {}
        all_runs = logged_runs.iterate_search_results(partial(self._client.search_runs, [self.id]))
        for run in sorted(filter(self._is_from_this_store, all_runs), key=_get_original_start_time):
            runs.setdefault(run.data.tags[ROW_TAG], []).append(run)
        return runs

    def _delete_run(self, run: Run) -> None:
        if not _has_ended(run):
            self._client.set_terminated(run.info.run_id, "KILLED")
        self._client.delete_run(run.info.run_id)

    def _log_run_data(self, run: Run, finished_row: FinishedRow, run_data: MlflowRunData) -> None:
        self._written_runs.append(run)
        run_id, logged_inputs = run.info.run_id, run.inputs.dataset_inputs if run.inputs else []
        digests = {dataset_input.dataset.digest for dataset_input in logged_inputs}
        if inputs := [
            _to_dataset_input(split) for split in finished_row.inputs if split.digest not in digests
        ]:
            self._client.log_inputs(run_id, inputs)
        # With the run's own time, a metric that is logged again is the same entry and not a second one.
        points = [*((name, 0, value) for name, value in run_data.results.items()), *run_data.points]
        metrics = [Metric(name, value, _get_original_start_time(run), step) for name, step, value in points]
        self._client.log_batch(run_id, metrics, [Param(*item) for item in run_data.params.items()])
        if run_data.tables:
            mlflow_private.replace_tables(self._client, run_id, run_data.tables)
        status = "FAILED" if finished_row.row["status"] == "failed" else "FINISHED"
        self._client.set_terminated(run_id, status, run.info.start_time + round(1000 * run_data.seconds))


def _open_experiment(
    client: MlflowClient,
    tracking: TrackingBackend,
    name: str,
    artifacts_uri: str,
    descriptions: MetricDescriptions,
) -> str:
    """Creates or restores the experiment `name`, sets its saved view and description, and returns its id."""
    if tracking.embedded:
        # MLflow keeps absolute paths, so a store that has been moved or copied would go on writing models
        # to its old location, where no removal finds them.
        mlflow_private.relocate_artifacts(tracking.embedded / "mlflow.db", ARTIFACTS_DIRECTORY, artifacts_uri)
    if client.get_experiment_by_name(name) is None:
        location = None if tracking.is_server else artifacts_uri
        try:
            client.create_experiment(name, location, mlflow_private.CLASSIC_EXPERIMENT_TAGS)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another driver may have created it
                raise
    experiment = client.get_experiment_by_name(name)
    assert experiment
    if experiment.lifecycle_stage == "deleted":  # its name cannot be used for a new one
        client.restore_experiment(experiment.experiment_id)
    main_metrics = (metric.name for metric in descriptions.get_main_columns() if metric.unit != "seconds")
    metrics = list(dict.fromkeys([*_LEADING_METRICS, *main_metrics]))
    view = mlflow_private.build_saved_view(_TAG_COLUMNS, metrics, _PARAM_COLUMNS, order_by="order")
    if experiment.tags.get(mlflow_private.VIEW_TAG) != view:
        client.set_experiment_tag(experiment.experiment_id, mlflow_private.VIEW_TAG, view)
    if NOTE_TAG not in experiment.tags:
        client.set_experiment_tag(experiment.experiment_id, NOTE_TAG, labels.EXPERIMENT_DESCRIPTION)
    return experiment.experiment_id


def _can_represent(run: Run, finished_row: FinishedRow, run_data: MlflowRunData, content_digest: str) -> bool:
    """Returns whether `run` can represent `finished_row`, even if an earlier release logged less data."""
    tags = run.data.tags
    if tags.get(_CONTENT_TAG) == content_digest:
        return True
    has_same_data = tags.get("data_version", finished_row.data_version) == finished_row.data_version
    return has_same_data and run_data.is_consistent_with(run.data.params, run.data.metrics)


def _build_editable_tags(
    finished_row: FinishedRow, ranking: RowRanking | None, model_note: str = ""
) -> dict[str, str]:
    description = labels.build_description(finished_row, ranking, model_note)
    return {NAME_TAG: labels.build_run_name(finished_row, ranking), NOTE_TAG: description}


def _has_ended(run: Run) -> bool:
    return run.info.status != "RUNNING"


def _get_original_start_time(run: Run) -> int:
    return int(run.data.tags.get(_FIRST_START_TAG, run.info.start_time))


def _compute_row_id(row: ResultRow) -> str:
    return hash_json([row["model"], row["axes"], row["scenario"], row["method"], row["budget"]])


def _to_dataset_input(split: SplitInput) -> DatasetInput:
    source_type = "s3" if split.uri.startswith("s3:") else "local"
    dataset = Dataset(split.name, split.digest, source_type, json.dumps({"uri": split.uri}))
    return DatasetInput(dataset, [InputTag(mlflow_private.DATASET_USE_TAG, split.use)])
