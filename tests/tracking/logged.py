"""Reads a sweep's runs back from real MLflow."""

import json
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import ViewType

NOTE_TAG = "mlflow.note.content"


class ExperimentReader:
    """Reads the MLflow experiment of the sweep that returned `results`."""

    def __init__(self, results):
        assert results["tracking"]["synced"], results["tracking"]
        self.results, self.uri = results, results["tracking"]["uri"]
        self.client = MlflowClient(self.uri)
        self.experiment = self.client.get_experiment_by_name(results["sweep"]).experiment_id

    def list_runs(self, view=ViewType.ACTIVE_ONLY, **options):
        return self.client.search_runs([self.experiment], run_view_type=view, **options)

    def get_single_run(self, **filters):
        """Returns the only run whose tags and parameters match `filters`."""
        (run,) = [
            run for run in self.list_runs() if filters.items() <= (run.data.params | run.data.tags).items()
        ]
        return run

    def list_artifact_paths(self, run):
        return {artifact.path for artifact in self.client.list_artifacts(run.info.run_id)}

    def download_artifact(self, run, path):
        return Path(self.client.download_artifacts(run.info.run_id, path))

    def read_logged_table(self, run, file):
        table = json.loads(self.download_artifact(run, file).read_text())
        return [dict(zip(table["columns"], line, strict=True)) for line in table["data"]]

    def get_metric_curve(self, run, name):
        return {point.step: point.value for point in self.client.get_metric_history(run.info.run_id, name)}
