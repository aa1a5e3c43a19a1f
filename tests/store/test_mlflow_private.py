"""MLflow's private and undocumented interfaces still do what the product relies on."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, ViewType
from mlflow.models import Model
from mlflow.utils import mlflow_tags

import orchestration
from orchestration.tracking import mlflow_private
from orchestration.tracking.location import to_sqlite_uri


@pytest.fixture
def database(blank_database, tmp_path):
    return Path(shutil.copy(blank_database, tmp_path))


@pytest.fixture
def client(database):
    return MlflowClient(to_sqlite_uri(database))


@pytest.fixture
def experiment(client, tmp_path):
    return client.create_experiment("mine", (tmp_path / "old/artifacts").as_uri())


def query_column(database, query):
    with closing(sqlite3.connect(database)) as connection:
        return [value for (value,) in connection.execute(query)]


def test_schema_has_all_tables_that_client_creates(blank_database, database, client):
    tables_query = "SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY name"
    client.create_run(client.create_experiment("mine", "file:///unused"))
    assert "runs" in query_column(blank_database, tables_query)
    assert query_column(database, tables_query) == query_column(blank_database, tables_query)


def test_artifacts_are_repointed_only_for_given_directory(database, client, experiment, tmp_path):
    other = client.create_experiment("other", (tmp_path / "elsewhere").as_uri())
    before = [client.create_run(experiment_id).info for experiment_id in (experiment, other)]
    mlflow_private.relocate_artifacts(database, "artifacts", (tmp_path / "new/artifacts").as_uri())
    for run in (*before, client.create_run(experiment).info):
        client.log_text(run.run_id, "text", "note.txt")
        expected_directory = "new/artifacts" if run.experiment_id == experiment else "elsewhere"
        assert (tmp_path / expected_directory / run.run_id / "artifacts/note.txt").exists()
    assert not (tmp_path / "old").exists()


def test_artifacts_can_be_deleted_individually_or_all(database, client, experiment):
    run = client.create_run(experiment).info
    for name in ("report.html", "model/weights.txt"):
        client.log_text(run.run_id, "text", name)
    artifacts = mlflow_private.open_artifact_repository(run.artifact_uri, to_sqlite_uri(database))
    artifacts.delete_artifacts("report.html")
    assert [artifact.path for artifact in artifacts.list_artifacts()] == ["model"]
    artifacts.delete_artifacts()
    assert client.list_artifacts(run.run_id) == []


def test_deleting_run_preserves_only_shared_datasets(database, client, experiment):
    deleted_run, retained_run = (client.create_run(experiment).info.run_id for _ in range(2))
    for run, name in ((deleted_run, "own"), (deleted_run, "shared"), (retained_run, "shared")):
        client.log_inputs(run, [DatasetInput(Dataset(name, name, "local", "{}"), [InputTag("of", run)])])
    mlflow_private.hard_delete_runs(client, [deleted_run])
    assert [run.info.run_id for run in client.search_runs([experiment], run_view_type=ViewType.ALL)] == [
        retained_run
    ]
    assert query_column(database, "SELECT name FROM datasets") == ["shared"]
    assert query_column(database, "SELECT destination_id FROM inputs") == [retained_run]
    assert query_column(database, "SELECT value FROM input_tags") == [retained_run]


def test_replace_tables_is_idempotent_and_matches_log_table(client, experiment):
    replaced_run, reference_run = (client.create_run(experiment).info for _ in range(2))
    for _ in range(2):
        mlflow_private.replace_tables(client, replaced_run.run_id, {"t.json": [{"a": 1, "b": "x"}, {"a": 2}]})
    client.log_table(reference_run.run_id, {"a": [1, 2], "b": ["x", None]}, "t.json")

    def read_logged_table(run):
        tag = client.get_run(run.run_id).data.tags[mlflow_tags.MLFLOW_LOGGED_ARTIFACTS]
        return json.loads(tag), json.loads(
            Path(run.artifact_uri.removeprefix("file://"), "t.json").read_text()
        )

    assert read_logged_table(replaced_run) == read_logged_table(reference_run)


def test_changing_start_time_preserves_duration(client, experiment):
    run = client.create_run(experiment, start_time=1000).info.run_id
    client.set_terminated(run, end_time=1250)
    mlflow_private.set_start_time(client, run, 9000)
    info = client.get_run(run).info
    assert (info.start_time, info.end_time) == (9000, 9250)


def test_model_description_matches_mlflow(tmp_path):
    entry = tmp_path / "entry.py"
    entry.write_text(
        "import mlflow\n"
        "class Same(mlflow.pyfunc.PythonModel):\n"
        "    def predict(self, context, model_input, params=None): return model_input\n"
        "mlflow.models.set_model(Same())\n"
    )
    mlflow.pyfunc.save_model(tmp_path / "theirs", python_model=str(entry), pip_requirements=["mlflow"])
    mlflow_private.write_model_metadata(tmp_path / "MLmodel", entry.name, ["mlflow"], (3,), 2)
    actual, expected = (
        Model.load(directory).flavors["python_function"] for directory in (tmp_path, tmp_path / "theirs")
    )
    assert actual["loader_module"] == expected["loader_module"]
    assert actual["env"].items() <= expected["env"].items() and actual.keys() <= expected.keys()
    assert (tmp_path / "python_env.yaml").read_text() == (tmp_path / "theirs/python_env.yaml").read_text()


def test_tag_names_match_mlflow():
    assert mlflow_private.NAME_TAG == mlflow_tags.MLFLOW_RUN_NAME
    assert mlflow_private.NOTE_TAG == mlflow_tags.MLFLOW_RUN_NOTE
    assert mlflow_private.DATASET_USE_TAG == mlflow_tags.MLFLOW_DATASET_CONTEXT


def test_mlflow_ui_bundle_contains_saved_view_names():
    """That a browser then shows the columns is tested in `tests/tracking/test_pages.py`."""
    query = mlflow_private.get_runs_page_url("http://127.0.0.1:9", "1").partition("?")[2]
    (experiment_tag,) = mlflow_private.CLASSIC_EXPERIMENT_TAGS.items()
    missing_names = {
        *experiment_tag,
        *re.split("[=&]", query.rpartition("=")[0]),
        mlflow_private.VIEW_TAG.rpartition(".")[0],
        *json.loads(mlflow_private.build_saved_view([], [], [], "score")),
    }
    for script in Path(mlflow.__file__).parent.glob("server/js/build/static/js/*.js"):
        content = script.read_bytes()
        missing_names = {name for name in missing_names if name.encode() not in content}
    assert not missing_names


def test_only_one_module_uses_mlflow_private_api():
    private_api_pattern = re.compile(r"mlflow\.(store|utils|tracking\._)|client\._|\"mlflow\.(?!db\")[a-z]")
    sources = Path(orchestration.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private_api_pattern.search(path.read_text())] == [
        "mlflow_private.py"
    ]
