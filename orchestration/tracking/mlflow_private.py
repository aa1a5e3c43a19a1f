"""Every private or undocumented interface of MLflow that the product uses.

A new release of MLflow may change any of them, so each has a test in `tests/store/test_mlflow_private.py`.
MLflow is imported only inside the functions, because it takes seconds and reads its settings at import.
"""

import json
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

CLASSIC_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Without these tags, MLflow's pages take an experiment for one on language models."""
DATASET_USE_TAG = "mlflow.data.context"
"""The tag that says whether a run used a data set for training or for testing."""
NAME_TAG, NOTE_TAG = "mlflow.runName", "mlflow.note.content"
"""The tags that hold a run's name, and the description of a run or an experiment."""
_NAME_COLUMN, _NAME_WIDTH = "attributes.`Run Name`", 330
_VIEW = "unlearn"
VIEW_TAG = f"mlflow.sharedViewState.{_VIEW}"
"""The experiment's tag that holds a saved view of its table of runs."""


def build_saved_view(
    tags: Sequence[str], metrics: Sequence[str], params: Sequence[str], order_by: str
) -> str:
    """Returns a value for `VIEW_TAG`.

    Args:
        tags: The tags that get a column. They come last.
        metrics: The metrics that get a column, from left to right.
        params: The parameters that get a column.
        order_by: The tag whose lowest value comes first.
    """
    names_by_kind = {"metrics": metrics, "params": params, "tags": tags}
    columns = [f"{kind}.`{name}`" for kind, names in names_by_kind.items() for name in names]
    return json.dumps(
        {
            "selectedColumns": columns,
            "columnOrder": [_NAME_COLUMN, *columns],
            "columnWidths": {_NAME_COLUMN: _NAME_WIDTH},
            "orderByKey": f"tags.`{order_by}`",
            "orderByAsc": True,
        }
    )


def get_runs_page_url(server_url: str, experiment_id: str) -> str:
    """Returns the URL of an experiment's table of runs on a server, in the view that `VIEW_TAG` holds."""
    query = f"workflowType=machine_learning&viewStateShareKey={_VIEW}"
    return f"{server_url.rstrip('/')}/#/experiments/{experiment_id}/runs?{query}"


def get_artifact_link(experiment_id: str, run_id: str, file: str) -> str:
    """Returns a link from any of MLflow's pages to one of a run's files."""
    return f"#/experiments/{experiment_id}/runs/{run_id}/artifacts/{file}"


def check_server_health(server_url: str, timeout_seconds: float) -> None:
    """Raises an error unless `server_url` responds within `timeout_seconds`.

    A client cannot set a timeout for one call. The user's credentials and certificates apply.
    """
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    credentials = get_default_host_creds(server_url)
    http_request(credentials, "/health", "GET", max_retries=0, timeout=timeout_seconds, raise_on_status=False)


def replace_tables(
    client: "MlflowClient", run_id: str, tables: Mapping[str, Sequence[dict[str, Any]]]
) -> None:
    """Logs a run's tables in the format of `log_table`, which itself would append to earlier copies.

    Args:
        client: The client to log with.
        run_id: The run.
        tables: For the name of each artifact, the values of each row by column.
    """
    for file, rows in tables.items():
        columns = list(dict.fromkeys(name for row in rows for name in row))
        data = [[row.get(name) for name in columns] for row in rows]
        client.log_dict(run_id, {"columns": columns, "data": data}, file)
    artifact_entries = [{"path": file, "type": "table"} for file in tables]
    client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(artifact_entries))


def write_model_metadata(
    file: Path, entry_script: str, requirements: Sequence[str], input_shape: Sequence[int], output_count: int
) -> None:
    """Writes the description and environment of a model that is loaded from code.

    `mlflow.pyfunc.save_model` would write the same, but it needs an empty directory, runs the model's code
    and records the absolute path of the script.

    Args:
        file: The path of the description. The other files go beside it.
        entry_script: The name of the script in that directory which calls `set_model`.
        requirements: The packages that the script needs, as pip names them.
        input_shape: The shape of one float32 input, for the signature.
        output_count: The number of scores for each input.
    """
    import numpy as np
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import Schema, TensorSpec
    from mlflow.utils.environment import _PythonEnv

    file.with_name("requirements.txt").write_text("".join(f"{requirement}\n" for requirement in requirements))
    _PythonEnv.current().to_yaml(file.with_name("python_env.yaml"))
    inputs, outputs = (
        Schema([TensorSpec(np.dtype("float32"), (-1, *shape))]) for shape in (input_shape, [output_count])
    )
    signature = ModelSignature(inputs, outputs)
    # This leaves validation to `predict`. MLflow's own would refuse PIL images and float64 arrays.
    signature._is_signature_from_type_hint = True
    model = Model(signature=signature)
    pyfunc.add_to_model(
        model, "mlflow.pyfunc.loaders.code_model", python_env="python_env.yaml", model_code_path=entry_script
    )
    model.save(str(file))


def set_start_time(client: "MlflowClient", run_id: str, start_time: int) -> None:
    """Changes when a run started and keeps its duration, which MLflow has no interface for.

    Args:
        client: A client of a database, and not of a server.
        run_id: A run that has ended.
        start_time: Its new start, in milliseconds.
    """
    from mlflow.store.tracking.dbmodels.models import SqlRun

    with client._tracking_client.store.ManagedSessionMaker(read_only=False) as session:
        run = session.get(SqlRun, run_id)
        run.start_time, run.end_time = start_time, start_time + run.end_time - run.start_time


def set_artifact_uri(client: "MlflowClient", run_id: str, artifact_uri: str) -> None:
    """Changes where one run keeps its artifacts, which MLflow derives from its experiment.

    Args:
        client: A client of a database, and not of a server.
        run_id: A run that has no artifacts yet.
        artifact_uri: The new URI.
    """
    from mlflow.store.tracking.dbmodels.models import SqlRun

    with client._tracking_client.store.ManagedSessionMaker(read_only=False) as session:
        session.get(SqlRun, run_id).artifact_uri = artifact_uri


def create_tables(database: Path) -> None:
    """Makes a SQLite file with MLflow's tables. Its migrations run in memory, which halves their time."""
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import StaticPool, create_engine

    with closing(sqlite3.connect(":memory:")) as memory, closing(sqlite3.connect(database)) as file:
        _initialize_tables(create_engine("sqlite://", creator=lambda: memory, poolclass=StaticPool))
        memory.backup(file)


def relocate_artifacts(database: Path, directory: str, new_uri: str) -> None:
    """Changes where experiments and their runs keep artifacts, which MLflow has no interface for.

    Args:
        database: MLflow's SQLite file.
        directory: Only the experiments whose artifact location ends in this directory are changed.
        new_uri: The URI of the new location.
    """
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    # MLflow caches each run's artifact location by run id, and a copied store has the same ids.
    _artifact_repos_cache.clear()
    where_clause = "WHERE artifact_location LIKE '%/' || :directory AND artifact_location != :uri"
    parameters = {"directory": directory, "uri": new_uri}
    with closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        connection.execute(
            "UPDATE runs SET artifact_uri = :uri || '/' || run_uuid || '/artifacts' "
            f"WHERE experiment_id IN (SELECT experiment_id FROM experiments {where_clause})",
            parameters,
        )
        connection.execute(f"UPDATE experiments SET artifact_location = :uri {where_clause}", parameters)


def open_artifact_repository(artifact_uri: str, tracking_uri: str) -> "ArtifactRepository":
    """Returns a run's artifacts as an object that can delete them, which a client cannot.

    Args:
        artifact_uri: The run's artifact URI.
        tracking_uri: The server or database that holds the run.
    """
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(artifact_uri, tracking_uri=tracking_uri)


def hard_delete_runs(client: "MlflowClient", run_ids: Sequence[str]) -> None:
    """Deletes runs as `mlflow gc` does, and also their links to data sets and the data sets left unread.

    Args:
        client: A client of a database, and not of a server.
        run_ids: The runs.
    """
    from mlflow.store.tracking.dbmodels.models import SqlDataset, SqlInput, SqlInputTag

    database = client._tracking_client.store
    for run_id in run_ids:
        database._hard_delete_run(run_id)
    with database.ManagedSessionMaker(read_only=False) as session:
        datasets = set()
        for run_id in run_ids:
            for link in session.query(SqlInput).filter_by(destination_id=run_id).all():
                datasets.add(link.source_id)
                session.query(SqlInputTag).filter_by(input_uuid=link.input_uuid).delete()
            session.query(SqlInput).filter_by(destination_id=run_id).delete()
        for dataset in datasets:
            if session.query(SqlInput).filter_by(source_id=dataset).first() is None:
                session.query(SqlDataset).filter_by(dataset_uuid=dataset).delete()
